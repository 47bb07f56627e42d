"""Remake report.png from a saved result. Needs Chromium on PATH.

cd examples
memleak watch --gpu t4 --breakdown --json peak.json train.py
python ../docs/images/capture.py peak.json
"""

import argparse
import runpy
import tempfile
from pathlib import Path

from memleak.model.documents import load_report
from memleak.render import html

HERE = Path(__file__).resolve().parent
BROWSER = runpy.run_path(str(HERE.parents[1] / "tests" / "helpers" / "render" / "browser.py"))
WIDTH = 1200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("result", type=Path, help="a file written by --json")
    parser.add_argument("--height", type=int, default=1390, help="pixels of the page to show")
    parser.add_argument("--out", type=Path, default=HERE / "report.png", help="the picture to write")
    options = parser.parse_args()
    if not BROWSER["CHROMIUM"]:
        parser.error("chromium is not on PATH")
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder, "page.html")
        page.write_text(html.render(load_report(options.result)), encoding="utf-8")
        flags = [f"--screenshot={options.out.resolve()}", f"--window-size={WIDTH},{options.height}"]
        BROWSER["open_page"](page, *flags, "--force-device-scale-factor=1.5")
    print(f"Wrote {options.out}")


if __name__ == "__main__":
    main()
