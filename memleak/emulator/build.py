"""Builds the emulator against the installed torch, once, and caches it."""

import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from memleak.emulator import stubs
from memleak.system.errors import UsageError
from memleak.system.native.cache import cache_folder, ensure_built, key_of
from memleak.system.native.compiler import BuildError, MissingTool, compile_library, find_compiler
from memleak.system.native.installation import Installation, installed_torch, library_version
from memleak.system.native.symbols import WORKSPACE_FUNCTIONS, find_functions

DRIVER = "libmemleak-driver.so"
NO_CARD = "no-card"  # has a driver for the real cuDNN, which from 9.28 does not load without one
_HERE = Path(__file__).parent
_CUDA_BUILD = "pip install --force-reinstall torch, from PyPI. It needs no GPU and no driver"


def build_emulator() -> Path:
    """Return the folder that holds the emulator's libraries, or raise with the cure."""
    try:
        torch = installed_torch()
        if not torch.cuda or torch.cuda < 12_000:
            raise UsageError(
                f"The emulated GPU needs a CUDA 12 or 13 build of torch, which {torch.version} is not. "
                f"Run {_CUDA_BUILD}."
            )
        sources = sorted([*_HERE.glob("*/*.cpp"), *_HERE.glob("*/*.h"), _HERE / "stubs.py", Path(__file__)])
        # The driver offers what the installed libraries do, so one built without them would not do for all.
        name = f"emulator-{key_of(sources)}-{len(torch.nvidia_libraries())}"
        folder = cache_folder().absolute() / name
        with ThreadPoolExecutor() as pool:
            builds = [
                pool.submit(ensure_built, folder / DRIVER, lambda output: _build_driver(torch, output)),
                pool.submit(ensure_built, folder / "values.so", lambda output: _build_values(torch, output)),
            ]
        for build in builds:
            build.result()
    except BuildError as error:
        cure = " Install g++ and binutils, or set CXX." if isinstance(error, MissingTool) else ""
        raise UsageError(f"Cannot build the emulated GPU: {error}.{cure}") from None
    except OSError as error:
        raise UsageError(
            f"Cannot keep the emulated GPU in {cache_folder()}: {error.strerror or error}. "
            "Set MEMLEAK_CACHE_DIR to a folder that can be written."
        ) from None
    return folder


def _build_driver(torch: Installation, output: Path) -> None:
    """One library stands for all of NVIDIA's, and is linked to under each of their names.

    It also depends on each name. The loader then knows it by all of them, and never looks for the real
    libraries, which torch's own search path would find first.
    """
    find_compiler()
    headers = torch.cuda_headers()
    interface = stubs.read_interface(torch)
    with tempfile.TemporaryDirectory(prefix="memleak-build-") as name:
        work = Path(name)
        (work / "stubs.cpp").write_text(stubs.write_stubs(interface.functions, headers))
        (work / "versions").write_text("".join(f"{version} {{}};\n" for version in interface.versions))
        (work / "empty.cpp").touch()
        compile_library(work / "empty.so", work / "empty.cpp")
        (work / "no_card.cpp").write_text(stubs.write_driver_without_card(torch))
        (output.parent / NO_CARD).mkdir(exist_ok=True)
        compile_library(output.parent / NO_CARD / "libcuda.so.1", work / "no_card.cpp")
        for soname in interface.sonames:
            (work / soname).symlink_to("empty.so")
        compile_library(
            output,
            "-O1",
            *sorted(_HERE.glob("driver/*.cpp")),
            work / "stubs.cpp",
            *(f"-I{folder}" for folder in [_HERE / "driver", *headers]),
            *(f"-D{macro}={number}" for macro, number in _numbers(torch).items()),
            f"-DWORKSPACE_FUNCTIONS={_workspace_functions(torch)}",
            f"-Wl,--version-script={work / 'versions'},-soname,{DRIVER}",
            "-Wl,-Bsymbolic,--no-as-needed,--disable-new-dtags,-rpath,$ORIGIN",
            f"-L{work}",
            *(f"-l:{soname}" for soname in interface.sonames),
            *("-ldl", "-pthread"),
        )
    for soname in interface.sonames:
        link = output.with_name(soname)
        link.unlink(missing_ok=True)
        link.symlink_to(DRIVER)


def _numbers(torch: Installation) -> dict[str, int]:
    """torch checks each library's version against the one that it was built with."""
    pins = " ".join(metadata.requires("torch") or ())
    numbers = {"CUDA_NUMBER": torch.cuda or 0, "CUBLAS_NUMBER": (torch.cuda or 0) * 10}
    for library, header in {"cudnn": "cudnn_version.h", "nccl": "nccl.h"}.items():
        pin = re.search(rf"nvidia-{library}-cu\d+ ?\(?==(\d+)\.(\d+)\.(\d+)", pins)
        version = tuple(map(int, pin.groups())) if pin else library_version(header, library.upper())
        if version is None:
            raise BuildError(
                f"torch {torch.version} does not say which {library} it needs. Run {_CUDA_BUILD}"
            )
        numbers[f"{library.upper()}_NUMBER"] = 10_000 * version[0] + 100 * version[1] + version[2]
    return numbers | {"TORCH_CUDA_BYTES": (torch.folder / "lib/libtorch_cuda.so").stat().st_size}


def _workspace_functions(torch: Installation) -> str:
    functions = find_functions(torch.folder / "lib/libtorch_cuda.so", WORKSPACE_FUNCTIONS)
    return ",".join(f"{{{function.start},{function.stop}}}" for function in functions or [range(0)])


def _build_values(torch: Installation, output: Path) -> None:
    # torch has no public way, in every version, to get at the kernel that an override replaces.
    flags = (
        "-O2",
        "-fno-access-control",
        f"-I{_HERE / 'driver'}",
        *torch.flags("c10", "c10_cuda", "torch_cpu"),
    )
    headers = (f"-I{folder}" for folder in torch.cuda_headers())
    compile_library(output, _HERE / "values/operators.cpp", *headers, *flags)
