"""The installed torch, read from its files, because the emulator must be loaded before torch is."""

import functools
import os
import platform
import re
import runpy
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from memleak.system.native.compiler import BuildError

_OLD_ABI_SYMBOL = b"_ZN3c105ErrorC1ENS_14SourceLocationESs"  # c10::Error, from a std::string of before C++11


@dataclass(frozen=True)
class Installation:
    folder: Path
    version: str
    commit: str
    cuda: int | None  # as CUDA_VERSION numbers it: 13000 for 13.0

    @property
    def identity(self) -> str:
        """What a library that is built against this torch depends on."""
        return f"{self.version} {self.commit} {self.cuda} {platform.machine()} {platform.libc_ver()}"

    @property
    def roots(self) -> list[Path]:
        return [self.folder, Path(sys.prefix)]  # conda keeps torch's headers in the prefix

    def flags(self, *libraries: str) -> list[str]:
        """Return the compiler's flags for code that uses these libraries of torch's."""
        c10 = next((path for root in self.roots for path in root.glob("lib/libc10.*")), None)
        has_new_abi = c10 is None or _OLD_ABI_SYMBOL not in c10.read_bytes()
        flags = [f"-D_GLIBCXX_USE_CXX11_ABI={int(has_new_abi)}"]
        flags += [f"-I{root / 'include'}" for root in self.roots]
        flags += [f"-L{root / 'lib'}" for root in self.roots]
        return [*flags, *(f"-l{library}" for library in libraries)]

    def cuda_headers(self) -> list[Path]:
        """Return the folders of CUDA's headers, the best first: those that pip installs with torch."""
        folders = _package_folders("nvidia", "*/include")
        folders += _package_folders("triton", "backends/nvidia/include")
        major = (self.cuda or 0) // 1000
        # Structures differ between major versions, so the first cuda.h must be of torch's own.
        matching = [folder for folder in folders if _cuda_number(folder) // 1000 == major]
        if not any((folder / "driver_types.h").exists() for folder in matching):
            toolkit = [folder for folder in _toolkit_folders() if _cuda_number(folder) // 1000 == major]
            matching = [*toolkit[:1], *matching]
        folders = list(dict.fromkeys([*matching, *folders]))
        if not matching or not any((folder / "crt/host_defines.h").exists() for folder in folders):
            cure = "Install torch with its dependencies, or set CUDA_HOME"
            raise BuildError(f"CUDA {major}'s headers were not found. {cure}")
        return folders

    def nvidia_libraries(self) -> list[Path]:
        return [path for folder in _package_folders("nvidia", "*/lib") for path in sorted(folder.iterdir())]


@functools.cache
def installed_torch() -> Installation:
    if not (folders := _package_folders("torch", "version.py")):
        raise BuildError("torch is not installed")
    facts = runpy.run_path(str(folders[0]))
    cuda = None
    if facts.get("cuda"):
        major, minor = facts["cuda"].split(".")[:2]
        cuda = 1000 * int(major) + 10 * int(minor)
    return Installation(folders[0].parent, facts["__version__"], facts["git_version"], cuda)


def _package_folders(package: str, pattern: str) -> list[Path]:
    spec = find_spec(package)
    places = spec.submodule_search_locations if spec else None
    return [path for place in places or () for path in sorted(Path(place).glob(pattern))]


def _toolkit_folders() -> list[Path]:
    """Return where a toolkit may have its headers, as in NVIDIA's images and under conda."""
    named = (os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"))
    homes = map(Path, [*filter(None, named), sys.prefix, "/usr/local/cuda"])
    return [
        folder for home in homes for folder in (home / "include", *sorted(home.glob("targets/*/include")))
    ]


def library_version(header: str, macro: str) -> tuple[int, ...] | None:
    """Return the version of a library that is installed beside the toolkit, from its header."""
    for path in (folder / header for folder in (*_toolkit_folders(), Path("/usr/include"))):
        text = path.read_bytes() if path.is_file() else b""
        if len(parts := re.findall(rf"#define {macro}_(?:MAJOR|MINOR|PATCH\w*) +(\d+)".encode(), text)) == 3:
            return tuple(map(int, parts))
    return None


def _cuda_number(folder: Path) -> int:
    header = folder / "cuda.h"
    found = re.search(rb"#define CUDA_VERSION (\d+)", header.read_bytes()) if header.exists() else None
    return int(found[1]) if found else 0
