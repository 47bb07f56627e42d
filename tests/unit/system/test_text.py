import pytest

from memleak.system.text import printable


@pytest.mark.parametrize(
    ("text", "shown"),
    [("a\x1b[2J\n", r"a\x1b[2J\n"), ("\u202e\udc80", r"\u202e\udc80"), ("größe 模型 \\", "größe 模型 \\")],
)
def test_only_what_could_act_on_a_terminal_is_spelled_out(text, shown):
    assert printable(text) == shown


def test_long_text_keeps_its_ends():
    assert printable("a" * 50 + "z" * 50, 20) == "a" * 10 + "..." + "z" * 7
