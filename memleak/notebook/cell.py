"""Runs the body of a cell magic as IPython would have run the cell."""

import ast
from collections.abc import Callable
from typing import Any


def cell_number(shell: Any) -> int:
    """Return the number of the running cell, as `Out` will have it."""
    return int(shell.displayhook.prompt_count)


def compile_cell(shell: Any, body: str) -> Callable[[], object]:
    """Return a function that runs the body, and returns the value that the cell is to show."""
    # The first line stands for the magic's own, so that line numbers are those of the cell.
    source = f"# %%memleak\n{shell.transform_cell(body)}"
    file = shell.compile.cache(source, cell_number(shell))
    tree = shell.transform_ast(shell.compile.ast_parse(source, file))
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    statements = shell.compile(tree, file, "exec")
    expression = shell.compile(ast.Expression(last.value), file, "eval") if last else None
    is_silenced = last is not None and _text_after(last, source).startswith(b";")

    def run() -> object:
        __tracebackhide__ = True
        exec(statements, shell.user_global_ns, shell.user_ns)
        value = eval(expression, shell.user_global_ns, shell.user_ns) if expression else None
        return None if is_silenced else value

    return run


def _text_after(node: ast.stmt, source: str) -> bytes:
    lines = source.encode().splitlines()  # columns count bytes
    number = node.end_lineno or 0
    return lines[number - 1][node.end_col_offset :].strip() if 0 < number <= len(lines) else b""
