"""The settings of CUDA's caching allocator."""

import os
import re
import sys

from packaging.version import Version

# torch reads only the first of these that is set.
_OLD_VARIABLE, _VARIABLE = _VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_FIRST_WITH_VARIABLE = (2, 10)


def allocator_settings() -> str:
    """Return them as they are written in the environment. Only a newer torch tells of later changes."""
    read = getattr(sys.modules["torch"]._C, "_accelerator_getAllocatorSettings", str)
    return read() or next((os.environ[name] for name in _VARIABLES if name in os.environ), "")


def set_allocator_settings(settings: str) -> None:
    torch = sys.modules["torch"]
    getattr(torch._C, "_accelerator_setAllocatorSettings", torch.cuda.memory._set_allocator_settings)(
        settings
    )
    os.environ[_OLD_VARIABLE] = settings  # for `allocator_settings` under an older torch


def expandable_setting() -> str | None:
    """Return the variable that switches expandable segments on and keeps the rest, or None if they are on."""
    settings = [one for one in re.sub(r"\s", "", allocator_settings()).split(",") if one]
    if "expandable_segments:True" in settings:
        return None
    is_old = Version(sys.modules["torch"].__version__).release < _FIRST_WITH_VARIABLE
    others = (one for one in settings if not one.startswith("expandable_segments"))
    value = ",".join([*others, "expandable_segments:True"])
    return f"{_OLD_VARIABLE if is_old or _OLD_VARIABLE in os.environ else _VARIABLE}={value}"
