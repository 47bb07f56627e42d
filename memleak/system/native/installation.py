"""The installed torch, read from its files, because the emulator must be loaded before torch is."""

import functools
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
        """Return the folders of CUDA's headers that pip installs with torch, the best first."""
        folders = _package_folders("nvidia", "*/include")
        folders += _package_folders("triton", "backends/nvidia/include")
        major = (self.cuda or 0) // 1000
        # Structures differ between major versions, so the first cuda.h must be of torch's own.
        matching = [folder for folder in folders if _cuda_number(folder) // 1000 == major]
        if not matching or not any((folder / "crt/host_defines.h").exists() for folder in folders):
            raise BuildError(f"CUDA {major}'s headers were not found. Install torch with its dependencies")
        return list(dict.fromkeys([*matching, *folders]))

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


def _cuda_number(folder: Path) -> int:
    header = folder / "cuda.h"
    found = re.search(rb"#define CUDA_VERSION (\d+)", header.read_bytes()) if header.exists() else None
    return int(found[1]) if found else 0
