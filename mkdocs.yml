site_name: memleak
site_description: A memory regression harness for PyTorch
strict: true
exclude_docs: "*.py"
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: readthedocs
  highlightjs: false  # it would load a script from another site
markdown_extensions:
  - toc: { permalink: true }
extra_css: [tables.css]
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
