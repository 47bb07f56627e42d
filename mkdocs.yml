site_name: memleak
site_description: A memory regression harness for PyTorch
use_directory_urls: false  # so that site/index.html opens without a server
strict: true
exclude_docs: "*.py"
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
plugins: [search, offline]
markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }
nav:
  - Start: index.md
  - Guides:
      - leaks.md
      - out-of-memory.md
      - fit.md
      - ci.md
      - peaks.md
      - checkpoints.md
      - running.md
      - notebooks.md
  - Reference:
      - reference.md
      - watch.md
      - scenarios.md
      - pytest.md
      - reports.md
      - emulator.md
      - ranks.md
      - files.md
      - devices.md
  - How it works:
      - verdicts.md
      - scoreboard.md
      - scoreboard-rows.md
      - benchmarks.md
      - comparison.md
      - upstream.md
      - architecture.md
