from dataclasses import replace

from memleak.model.history import History, Mark, Track
from memleak.model.results import Report, Result
from memleak.render import html

HOURS = [3600.0 * hour for hour in range(24)]
GROWING = Track("<b>job.py", "resident", "host", HOURS, [2**30 * (1 + hour) for hour in range(24)])
HISTORY = History(0, 24 * 3600, [GROWING], [Mark("save", 12 * 3600)])
RESULT = Result("job.py", "pass", ok=True, history=HISTORY)


def test_the_text_has_a_curve_with_each_mark_below_its_moment():
    title, _, curve, saves = str(RESULT).splitlines()[-4:]
    assert title.strip() == "Memory in the 24 hours from 1970-01-01 00:00:00 UTC"
    assert curve.endswith("█  24 GiB   24 GiB") and saves.index("^") == curve.index("▁") + 12


def test_a_short_job_has_no_table():
    assert "Memory in" not in str(replace(RESULT, history=replace(HISTORY, seconds=59)))


def test_the_page_draws_it_and_keeps_a_name_as_text():
    page = html.render(Report({}, [RESULT]))
    assert "Resident memory over time" in page and "&lt;b&gt;job.py" in page and "<b>job.py" not in page
    assert '<title>save</title><line x1="50.0%"' in page
