"""Following a value from its line alone, as on a Python that gives no columns."""

import ast

import pytest

from memleak.emulator.uses import Use, Value, fate_on_line


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("print(loss.item())", Use.NONE),
        ("assert loss.item() < 9", Use.CHECK),
        ("if mask.any(): pass", Use.BRANCH),
        ("x[:count]", Use.SHAPE),
        ("y = x[:count]", Use.SHAPE),
        ("y = torch.zeros(count)", Use.SHAPE),
        ("n = count.item()\nx.view(n, -1)", Use.SHAPE),
        ("n = count.item()\nif other: n = 1\nx[:n]", Use.SHAPE),
        ("n = count.item()\nn = 1\nx[:n]", Use.NONE),
        ("a, b = count.item(), 2\nx[:b]", Use.NONE),
        ("f(count.item())\ndef f(n): return f(n)", Use.NONE),
    ],
)
def test_the_use_of_a_read_on_the_first_line(source, expected):
    assert fate_on_line(ast.parse(source), 1, Value(is_integer=True), may_be_index=True).use == expected
