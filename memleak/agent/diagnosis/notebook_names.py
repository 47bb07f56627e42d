"""The names by which the user of IPython knows what holds a tensor."""

import sys

from memleak.agent.diagnosis.walk import Root
from memleak.system.notebook import running_shell

OUTPUT, TRACEBACK = "Out[", "sys.last_traceback"


def notebook_roots() -> list[list[Root]]:
    """Return groups of roots, to be searched in turn: variables, outputs, and the last error.

    IPython has many names for each output and error, such as `_`, and the shortest path would go by those.
    """
    if (shell := running_shell()) is None:
        return []
    names, hidden, missing = dict(shell.user_ns), shell.user_ns_hidden, object()
    variables = [(name, value) for name, value in names.items() if hidden.get(name, missing) is not value]
    outputs = [(f"{OUTPUT}{number}]", value) for number, value in list(names.get("_oh", {}).items())]
    return [variables, outputs, [(TRACEBACK, getattr(sys, "last_traceback", None))]]
