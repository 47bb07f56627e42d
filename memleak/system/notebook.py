"""The IPython shell that this process runs in, if any."""

import sys
from typing import Any


def running_shell() -> Any:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def cell_name(file: str) -> str | None:
    """Return `In[7]` for the temporary file name under which a cell was compiled."""
    describe = getattr(
        getattr(running_shell(), "compile", None), "format_code_name", None
    )  # old IPythons lack it
    label = describe(file) if describe else None
    return str(label[1]) if label else None
