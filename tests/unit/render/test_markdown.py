import pytest
from markdown_it import MarkdownIt
from render import samples
from render.samples import healthy, leaking, report

from memleak.model.results import Table
from memleak.render import markdown
from memleak.system.text import printable


def tokens_of(*results):
    blocks = MarkdownIt("commonmark").enable("table").parse(markdown.render(report(*results)))
    return [token for block in blocks for token in (block.children or [block])]


def contents(tokens, kind):
    return [token.content for token in tokens if token.type == kind]


def test_the_worst_outcome_leads_and_a_failure_is_explained():
    lines = markdown.render(report(healthy(), leaking())).splitlines()
    assert lines[0] == "## ❌ memleak: 1 failed, 1 passed"
    assert "| ❌ FAIL | `train.py:faulty` | `cpu` | 128 | 548 MiB | ▁▂▃▄▅▆▇█ |" in lines
    assert "allocated at   train.py:31   512 MiB   loss = criterion(model(x), y)" in lines


def test_only_expected_results_are_folded_away():
    before, folded = markdown.render(report(leaking("a", ok=True), leaking("b"))).split("<details>")
    assert "### FAIL `b`" in before
    assert "### CAUGHT `a`" in folded


def test_a_gate_run_shows_the_baseline():
    assert "| `peak` | 10 MiB | 8 MiB | +25.0% |" in markdown.render(report(samples.regressed()))


def test_user_text_is_only_ever_code():
    tokens = tokens_of(samples.awkward())
    assert not {token.type for token in tokens} & {"html_inline", "html_block", "link_open", "em_open"}
    assert "@" not in "".join(contents(tokens, "text"))
    assert printable(samples.AWKWARD) in contents(tokens, "code_inline")
    (fence,) = contents(tokens, "fence")
    assert "\n```\n</pre>" in fence


@pytest.mark.parametrize("name", ["a|b", r"a\|b", "`", "``a` ", " a ", "ends\\", "<b>"])
def test_a_cell_reads_back_unchanged(name):
    tokens = tokens_of(healthy(name, tables=[Table("T", ["n"], [[1], [name]])]))
    assert contents(tokens, "code_inline").count(name) == 3  # the verdict table, the heading and the table


def test_a_page_too_long_for_github_keeps_the_worst_results():
    passes = [healthy(f"passes-{number}", notes=["é" * 3000]) for number in range(200)]
    errors = [healthy(f"breaks-{n}", verdict="error", ok=False, reason="é" * 3000) for n in range(200)]
    text = markdown.render(report(*passes, *errors, leaking("last")))
    assert 2**19 < len(text.encode()) <= 2**20
    assert text.startswith("## ❌ memleak: 1 failed, 200 ended in an error, 200 passed\n\nShortened to fit")
    assert text.index("FAIL | `last`") < text.index("`breaks-0`") < text.index("`passes-0`")
    assert text.index("### FAIL `last`") < text.index("### ERROR `breaks-0`")
    assert "### PASS" not in text


def test_one_huge_result_is_clipped_and_leaves_room_for_the_next():
    huge = leaking(
        "huge", notes=["first" + "é" * 2**19 + "last"], tables=[Table("T", ["n"], [["x" * 2**20]])]
    )
    text = markdown.render(report(huge, leaking("next")))
    assert len(text.encode()) <= 2**20 and text.count("```") == 4
    assert all(part in text for part in ("firsté", "[...]", "élast", "### FAIL `next`"))


def test_rows_alone_can_be_too_many():
    text = markdown.render(report(*(healthy(f"{number}{'x' * 4000}") for number in range(300)), leaking()))
    assert len(text.encode()) <= 2**20 and "FAIL | `train.py:faulty`" in text
