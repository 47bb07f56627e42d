"""Refuses uploads to the Hugging Face Hub from a run whose files will be taken back. No upload can be."""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import MethodType, ModuleType
from typing import Any

import wrapt

from memleak.settings import UNDO_LOG

# Between releases, these have sent data without going through one another.
_UPLOADS = (
    *("create_commit", "preupload_lfs_files", "upload_file", "upload_folder", "upload_large_folder"),
    *("upload_attachment", "batch_bucket_files"),
)
_REFUSAL = (
    "memleak refused an upload to the Hugging Face Hub. The weights of this run are not real, because the "
    "emulator skipped operations or `memleak fit` cut it short. Switch the upload off, or pass --write-files."
)


@functools.cache
def guard_uploads() -> None:
    """Take effect once the program has imported huggingface_hub. children.h calls it as that begins."""
    wrapt.register_post_import_hook(_guard, "huggingface_hub.hf_api")


def _guard(module: ModuleType) -> None:
    originals = {vars(module.HfApi)[name]: name for name in _UPLOADS if name in vars(module.HfApi)}
    for name in originals.values():
        wrapt.wrap_function_wrapper(module.HfApi, name, _unless_inexact)
    # The package's functions are methods that were bound before, and the program may have imported them.
    for names in [vars(one) for one in list(sys.modules.values()) if type(one) is ModuleType]:
        for key, value in list(names.items()):
            if type(value) is MethodType and value.__self__ is module.api and value.__func__ in originals:
                names[key] = getattr(module.api, originals[value.__func__])


def _unless_inexact(upload: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    flag = Path(os.environ.get(UNDO_LOG, os.devnull), "inexact")
    if flag.exists() and flag.read_bytes() == b"1":
        raise RuntimeError(_REFUSAL)
    return upload(*args, **kwargs)
