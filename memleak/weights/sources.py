"""Finds a model's small files: its config, and those of its tokenizer and processor."""

import os
from fnmatch import fnmatch
from pathlib import Path

from memleak.system.errors import UsageError

CONFIG = "config.json"
_SMALL_FILES = [
    CONFIG, "generation_config.json", "*processor_config.json", "chat_template.*",
    "tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json", "normalizer.json",
    "vocab.*", "merges.txt", "tokenizer.model*", "s*piece*.model", "spm.model", "*.spm",
    "*.tiktoken",
]  # fmt: skip


def small_files(source: str) -> dict[str, Path]:
    """Return them by the names that they have in a model's folder. The config is always among them."""
    path = Path(source)
    if os.path.isfile(path):
        return {CONFIG: path}
    folder = path if source and os.path.isdir(path) else _download(source)
    files = {
        file.name: file
        for file in sorted(folder.iterdir())
        if file.is_file() and any(fnmatch(file.name, pattern) for pattern in _SMALL_FILES)
    }
    if CONFIG not in files:
        raise UsageError(f"{source} has no {CONFIG}. For a pipeline or an adapter, name the model in it.")
    return files


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(name)
    except ValueError:
        raise UsageError(f"There is no file or folder {name!r}, and it is not a model's name.") from None
    if name.endswith(".json"):
        raise UsageError(f"There is no file {name}.")
    try:
        return Path(snapshot_download(name, allow_patterns=_SMALL_FILES, ignore_patterns="*/*"))
    except Exception as error:  # each version has its own HTTP library, and passes on that one's errors
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"There is no folder {name}, and the Hub did not give a model of that name. "
            f"A gated one needs `hf auth login`. {reason}"
        ) from None
