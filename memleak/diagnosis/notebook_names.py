"""The names by which the user of IPython knows a cell, and what holds a tensor."""

import sys
from typing import Any

from memleak.diagnosis.walk import Root

OUTPUT, TRACEBACK = "Out[", "sys.last_traceback"


def _shell() -> Any:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def cell_name(file: str) -> str | None:
    """Return `In[7]` for the temporary file name under which a cell was compiled."""
    describe = getattr(getattr(_shell(), "compile", None), "format_code_name", None)  # old IPythons lack it
    label = describe(file) if describe else None
    return str(label[1]) if label else None


def notebook_roots() -> list[list[Root]]:
    """Return groups of roots, to be searched in turn: variables, outputs, and the last error.

    IPython has many names for each output and error, such as `_`, and the shortest path would go by those.
    """
    if (shell := _shell()) is None:
        return []
    names, hidden, missing = dict(shell.user_ns), shell.user_ns_hidden, object()
    variables = [(name, value) for name, value in names.items() if hidden.get(name, missing) is not value]
    outputs = [(f"{OUTPUT}{number}]", value) for number, value in list(names.get("_oh", {}).items())]
    return [variables, outputs, [(TRACEBACK, getattr(sys, "last_traceback", None))]]
