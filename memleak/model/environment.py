"""The versions that a report was made with."""

import platform
import sys
from importlib import metadata

from memleak.model import __version__


def torch_version() -> str:
    """Return torch's version without importing it."""
    if "torch" in sys.modules:
        return str(sys.modules["torch"].__version__)
    try:
        return metadata.version("torch")
    except metadata.PackageNotFoundError:
        return "not installed"


def describe_environment() -> dict[str, str]:
    versions = {"memleak": __version__, "torch": torch_version(), "python": platform.python_version()}
    return versions | {"platform": f"{platform.system()} {platform.machine()}"}
