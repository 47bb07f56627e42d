"""Writes the folder: the model's small files, and the header of its weights."""

import contextlib
import json
import os
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from memleak.system.errors import UsageError
from memleak.system.files import reading
from memleak.weights.sources import CONFIG, small_files

if TYPE_CHECKING:
    import torch

_WEIGHTS = "model.safetensors"
# `from_pretrained` would take the new file in place of these.
_OTHER_WEIGHTS = ("*.safetensors", "*.index.json", "pytorch_model*.bin", "*.gguf")
_DTYPE_KEYS = ("dtype", "torch_dtype")
_FLOATS = ("bfloat16", "float16", "float32", "float64")
_TYPE_NAMES = {
    "bool": "BOOL", "uint8": "U8", "int8": "I8", "int16": "I16", "int32": "I32", "int64": "I64",
    "bfloat16": "BF16", "float16": "F16", "float32": "F32", "float64": "F64", "complex64": "C64",
}  # fmt: skip


@dataclass(frozen=True)
class Made:
    architecture: str
    dtype: str
    tensors: int
    data_bytes: int


def make_weights(source: str, folder: Path, dtype: str | None) -> Made:
    """Fill a folder, which may be the source's own. A failure leaves it as it was."""
    if find_spec("transformers") is None:
        raise UsageError(
            "Weights are made with transformers, which is not installed. Run pip install transformers."
        )
    try:
        _refuse_weights(folder)
        paths = small_files(source)
        settings = _read_config(paths[CONFIG])
        files = {name: path.read_bytes() for name, path in paths.items()}
        own = next((settings[key] for key in _DTYPE_KEYS if settings.get(key) in _FLOATS), "float32")
        if dtype and dtype != own:  # `from_pretrained` goes by the config
            settings = _with_dtype(settings, dtype) | {"dtype": dtype}
            files[CONFIG] = json.dumps(settings, indent=2).encode() + b"\n"
        files = _missing_from(folder, files)

        from memleak.weights.tensors import build_model, saved_tensors

        model = build_model(settings, dtype or own)
        tensors = saved_tensors(model)
        _publish(folder, files | {_WEIGHTS: _header_of(tensors)})
    except OSError as error:
        raise UsageError(f"Cannot make {folder}: {error}.") from None
    return Made(type(model).__name__, dtype or own, len(tensors), sum(one.nbytes for one in tensors.values()))


def _refuse_weights(folder: Path) -> None:
    if os.path.lexists(folder) and not folder.is_dir():
        raise UsageError(f"Cannot write into {folder}: it is not a folder.")
    if found := next((path for pattern in _OTHER_WEIGHTS for path in folder.glob(pattern)), None):
        raise UsageError(f"{folder} already has weights, {found.name}. Choose another folder.")


def _read_config(path: Path) -> dict[str, Any]:
    with reading(path):
        content = path.read_bytes()
    try:
        settings = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"Cannot read {path}: it is not JSON. {error}.") from None
    if not isinstance(settings, dict):
        raise UsageError(f"Cannot read {path}: it is not a model's config.")
    return settings


def _with_dtype(settings: dict[str, Any], dtype: str) -> dict[str, Any]:
    """The parts of a model, such as its vision tower, name their own."""
    return {
        key: _with_dtype(value, dtype) if isinstance(value, dict) else dtype if key in _DTYPE_KEYS else value
        for key, value in settings.items()
    }


def _missing_from(folder: Path, files: dict[str, bytes]) -> dict[str, bytes]:
    missing = {name: data for name, data in files.items() if not os.path.lexists(folder / name)}
    for name in sorted(files.keys() - missing.keys()):
        if not (folder / name).is_file() or (folder / name).read_bytes() != files[name]:
            raise UsageError(f"{folder / name} exists, and would have to change. Choose another folder.")
    return missing


def _header_of(tensors: "dict[str, torch.Tensor]") -> bytes:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):  # so all are aligned
        start, end = end, end + tensor.nbytes
        type_name = _TYPE_NAMES.get(str(tensor.dtype).removeprefix("torch."))
        if type_name is None:
            raise UsageError(f"Cannot describe {name}, which is of the type {tensor.dtype}.")
        entries[name] = {"dtype": type_name, "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _publish(folder: Path, files: dict[str, bytes]) -> None:
    """A new folder appears whole. One that exists gets whole files, and the weights last."""
    is_new = not folder.exists()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".weights-", dir=folder.parent if is_new else folder) as name:
        staged = Path(name, "folder")  # unlike its parent, it gets the usual mode
        staged.mkdir()
        for file, data in files.items():
            (staged / file).write_bytes(data)
        if is_new:
            staged.rename(folder)
            return
        with contextlib.ExitStack() as undo:
            for file in files:
                (folder / file).touch(exist_ok=False)  # claims the name, which another may have taken by now
                undo.callback((folder / file).unlink)
                (staged / file).replace(folder / file)
            undo.pop_all()
