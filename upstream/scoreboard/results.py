"""The emulated peaks of the last run, by table and row, as reports/fidelity.json keeps them."""

import json

from environments import ROOT
from scoreboard.tables import Row, Table

from memleak.system.files import updating, write_text

PATH = ROOT / "reports" / "fidelity.json"


def read() -> dict[str, dict[str, int]]:
    return json.loads(PATH.read_text(encoding="utf-8")) if PATH.exists() else {}


def record(table: Table, row: Row, peak: int) -> None:
    """Store one row at once, so that a long run can be stopped, and two tables can run side by side."""
    with updating(PATH):
        stored = read()
        peaks = stored.get(table.name, {}) | {row.name: peak}
        stored[table.name] = {one.name: peaks[one.name] for one in table.rows() if one.name in peaks}
        write_text(PATH, json.dumps(dict(sorted(stored.items())), indent=1) + "\n")
