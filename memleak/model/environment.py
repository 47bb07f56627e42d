"""The versions that a report was made with."""

import platform

from memleak.model import __version__
from memleak.system.native.compiler import BuildError
from memleak.system.native.installation import installed_torch


def torch_version() -> str:
    """Return torch's version without importing it."""
    try:
        return installed_torch().version
    except BuildError:
        return "not installed"


def describe_environment() -> dict[str, str]:
    versions = {"memleak": __version__, "torch": torch_version(), "python": platform.python_version()}
    return versions | {"platform": f"{platform.system()} {platform.machine()}"}
