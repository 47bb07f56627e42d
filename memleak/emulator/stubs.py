"""Generates the functions of NVIDIA's libraries that the driver does not write by hand.

Each does one of four things, chosen by its name: nothing, make a handle, stand for a kernel, or
report that no workspace is needed. Every other call is refused, by name.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from memleak.system.native.compiler import run_tool
from memleak.system.native.installation import Installation

_SONAME = re.compile(r"lib(cu(?!tlass)|nv|nccl)\S+")
_FUNCTION = re.compile(
    r"_*(cuda|cu[A-Z]|cublas|cudnn|cufft|cupti|curand|cusolver|cusparse|nccl|nvrtc|nvshmem)\w+"
)
_OPENED_BY_NAME = ("libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1")

_MATH = "(cublas|cudnn(?!Backend)|cufft|cusolver|cusparse)"
_MAKES_HANDLE = re.compile(
    rf"{_MATH}(?!CreateIdentityPermutation)\w*[cC]reate\w*|cuModuleLoad\w*|nvrtcCreateProgram|cudaLibraryLoadData"
)
# These set options, give back what holds no memory here, or wait for work that is already done.
_DOES_NOTHING = re.compile(
    rf"{_MATH}(?!Set(Matrix|Vector)(Async)?(_64)?$)\w*([dD]estroy|Set[A-Z]|DescriptorInit|RestoreDropout)\w*"
    r"|cublasLtMatmulAlgoInit|cusparseLtInit"
    r"|__cuda(InitModule|(Push|Pop)CallConfiguration|Register\w+|Unregister\w+)"
    r"|cu(da)?(Device|Ctx|Stream|Event)(Synchronize|Query|WaitEvent)\w*"
    r"|cu(da)?(Func|Kernel)Set\w+|cu(da)?(Module|Library)Unload|cu(da)?Profiler(Start|Stop)|cuCtxSetLimit"
    r"|cudaThreadExchangeStreamCaptureMode|cudaDeviceEnablePeerAccess|cudaDeviceSetGraphMemAttribute"
    r"|cudaMemPool(SetAccess|TrimTo)|cuMemSetAccess|cuTensorMapEncode\w+|cuDevicePrimaryCtxRelease\w*"
    r"|cu(da)?Mem(Advise|PrefetchAsync)\w*"
    r"|nvrtc(AddNameExpression|CompileProgram|DestroyProgram)|nccl(CommFinalize|CommRegister|CommDeregister)"
)
_ASKS_FOR_SIZE = re.compile(
    r"cusolver\w+_bufferSize\w*|cusparse\w+_(bufferSize\w*|workEstimation)|cufft\w*(MakePlan|GetSize)\w*"
    r"|cudnn(Get\w+(Workspace|ReserveSpace)Size\w*|DropoutGetStatesSize)"
)
_SIZE_PARAMETER = re.compile(
    r"(size_t|int|int64_t)\s*\*\s*(lwork\w*|p?bufferSize\w*|workSize|workspaceInBytes\w*|sizeInBytes)",
    re.IGNORECASE,
)
_RUNS_KERNEL = re.compile(rf"{_MATH}(?!\w*(Get[A-Z](?!atrix|ector)|_bufferSize|Size))\w+")
# Asking these changes no memory, and their callers expect refusals.
_ONLY_OBSERVES = re.compile(r"nvml|cupti|cuLogs")
# What each library calls "not supported".
_ERRORS = {"cublas": 15, "cudnn": 3000, "cufft": 16, "cupti": 27, "cusolver": 9, "cusparse": 10, "nccl": 5,
           "nvml": 3, "nvrtc": 11, "": 801}  # fmt: skip
_NO_DEVICE = 100


@dataclass(frozen=True)
class Interface:
    """What the stand-in must offer for torch, and the extensions beside it, to load."""

    sonames: list[str]
    versions: list[str]
    functions: list[str]


def read_interface(torch: Installation) -> Interface:
    listing = _symbols(torch.folder.glob("lib/*.so"))
    needed = set(re.findall(r"\(NEEDED\).*\[(\S+)\]", listing))
    sonames = {name for name in needed if _SONAME.fullmatch(name)}
    imported = re.findall(r" UND (\w+)(?:@(\S+))?", listing)
    listing = _symbols(path for path in torch.nvidia_libraries() if path.name in sonames)
    exported = re.findall(r" FUNC +\w+ +\w+ +\d+ (\w+)(?:@@(\S+))?", listing)
    symbols = [(name, version) for name, version in imported + exported if _FUNCTION.fullmatch(name)]
    # The driver and NVML come with no wheel, and are looked up by name at run time.
    headers = [torch.cuda_headers()[0] / "cuda.h", torch.folder / "include/c10/cuda/driver_api.h"]
    text = "".join(path.read_text(errors="replace") for path in headers if path.exists())
    looked_up = re.findall(
        r"(?:CUDAAPI |#define \w+ +(?:__CUDA_API_\w+\()?|_\()(cu[A-Z]\w+|nvml[A-Z]\w+)", text
    )
    return Interface(
        sonames=sorted({*sonames, *_OPENED_BY_NAME}),
        versions=sorted({version for _, version in symbols if version}),
        functions=sorted({*(name for name, _ in symbols), *looked_up}),
    )


def write_driver_without_card(torch: Installation) -> str:
    """Return C++ for the calls of the driver that the real cuDNN links to. Each says that there is no GPU."""
    listing = _symbols(path for path in torch.nvidia_libraries() if path.name.startswith("libcudnn"))
    names = sorted(set(re.findall(r" UND (cu[A-Z]\w+)", listing)))
    return "".join(f'extern "C" int {name}() {{ return {_NO_DEVICE}; }}\n' for name in names)


def _symbols(libraries: Iterable[Path]) -> str:
    paths = list(libraries)
    return run_tool(["readelf", "--wide", "--dynamic", "--dyn-syms", *paths], "readelf") if paths else ""


def write_stubs(functions: Iterable[str], header_folders: Iterable[Path]) -> str:
    """Return C++ that defines each function weakly, so that one written by hand takes its place."""
    parameters = _size_queries(header_folders)
    lines = ['#include "emulator.h"']
    for name in functions:
        declared, body = _definition(name, parameters.get(name, []))
        lines.append(f'extern "C" __attribute__((weak)) int {name}({declared}) {{ {body} }}')
    return "\n".join(lines) + "\n"


def _definition(name: str, parameters: list[str]) -> tuple[str, str]:
    """Return the parameters and the body of one function."""
    sizes = {at: found[1] for at, text in enumerate(parameters) if (found := _SIZE_PARAMETER.search(text))}
    if sizes:
        declared = (
            f"{sizes[at]}* p{at}"
            if at in sizes
            else "double"
            if re.match(r"(float|double) +\w", text)
            else "void*"
            for at, text in enumerate(parameters)
        )
        zeroing = "".join(f"if (p{at}) *p{at} = 0; " for at in sizes)
        return ", ".join(declared), f"{zeroing}return memleak_emulator_no_workspace(__func__);"
    if _MAKES_HANDLE.fullmatch(name):
        return "void** handle", "return memleak_emulator_create(handle);"
    if _DOES_NOTHING.fullmatch(name):
        return "", "return 0;"
    if _RUNS_KERNEL.fullmatch(name) and not _ASKS_FOR_SIZE.fullmatch(name):
        return "", "return memleak_emulator_launch(__func__);"
    error = next(number for prefix, number in _ERRORS.items() if name.startswith(prefix))
    if _ONLY_OBSERVES.match(name):
        return "", f"return {error};"
    return "", f"return memleak_emulator_refuse(__func__, {error});"


def _size_queries(folders: Iterable[Path]) -> dict[str, list[str]]:
    """Return the parameters of each function that asks for a workspace's size, from its declaration."""
    queries: dict[str, list[str]] = {}
    for header in (path for folder in folders for path in sorted(folder.glob("cu[dfs]*.h"))):
        if not header.name.startswith("cuda"):
            text = re.sub(r"/\*.*?\*/|//[^\n]*", "", header.read_text(errors="replace"), flags=re.DOTALL)
            for name, parameters in re.findall(r"\b(cu\w+)\s*\(([^()]*)\)\s*;", text):
                if _ASKS_FOR_SIZE.fullmatch(name):
                    queries.setdefault(name, [part.strip() for part in parameters.split(",")])
    return queries
