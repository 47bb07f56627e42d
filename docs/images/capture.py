"""Remake terminal.png and report.png from a saved result. Needs Chromium on PATH.

cd examples
memleak watch --gpu t4 --json leak.json train.py
memleak watch --gpu t4 --breakdown --json peak.json train.py
python ../docs/images/capture.py leak.json --page-result peak.json
"""

import argparse
import io
import os
import runpy
import tempfile
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import TerminalTheme
from rich.text import Text

from memleak.model.documents import load_report
from memleak.model.results import Report
from memleak.render import html, terminal

HERE = Path(__file__).resolve().parent
BROWSER = runpy.run_path(str(HERE.parents[1] / "tests" / "helpers" / "render" / "browser.py"))
COLUMNS, LINE_HEIGHT, MARGIN, TERMINAL_WIDTH, PAGE_WIDTH = 80, 19, 20, 716, 1200
ANSI_COLOURS = ["171b23", "ff8589", "4ccf96", "f0b84e", "7aaeff", "d79bf5", "5fd0e0", "e4e8ef"]


class Terminal(io.StringIO):
    def isatty(self) -> bool:
        return True


def terminal_page(report: Report) -> tuple[str, int]:
    """Return what an 80-column terminal would show, as HTML, and its height in pixels."""
    os.environ.update(COLUMNS=str(COLUMNS), NO_COLOR="", TERM="xterm")
    screen = Terminal()
    terminal.show(report, screen)
    console = Console(file=io.StringIO(), record=True, width=COLUMNS)
    console.print(Text.from_ansi(screen.getvalue().rstrip()), soft_wrap=True)
    colours = [tuple(bytes.fromhex(colour)) for colour in ANSI_COLOURS]
    layout = (
        f'<!doctype html><meta charset="utf-8"><body style="margin: {MARGIN}px; background: {{background}}">'
        f"<pre style=\"margin: 0; color: {{foreground}}; font: 14px/{LINE_HEIGHT}px 'DejaVu Sans Mono', "
        'monospace">{code}</pre>'
    )
    theme = TerminalTheme(colours[0], colours[-1], colours)
    page = console.export_html(theme=theme, code_format=layout, inline_styles=True)
    return page, screen.getvalue().count("\n") * LINE_HEIGHT + 2 * MARGIN


def photograph(page: str, picture: Path, width: int, height: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "page.html")
        file.write_text(page, encoding="utf-8")
        size = f"--window-size={width},{height}"
        BROWSER["open_page"](
            file, f"--screenshot={picture.resolve()}", size, "--force-device-scale-factor=1.5"
        )
    print(f"Wrote {picture}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("result", type=Path, help="a file written by --json")
    parser.add_argument("--page-result", type=Path, help="another result, for report.png alone")
    parser.add_argument("--page-height", type=int, default=1390, help="pixels of the page to show")
    parser.add_argument("--out", type=Path, default=HERE, help="the folder for the pictures")
    options = parser.parse_args()
    if not BROWSER["CHROMIUM"]:
        parser.error("chromium is not on PATH")
    options.out.mkdir(parents=True, exist_ok=True)
    screen, height = terminal_page(load_report(options.result))
    photograph(screen, options.out / "terminal.png", TERMINAL_WIDTH, height)
    page = html.render(load_report(options.page_result or options.result))
    photograph(page, options.out / "report.png", PAGE_WIDTH, options.page_height)


if __name__ == "__main__":
    main()
