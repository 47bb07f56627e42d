"""Takes this machine's folders out of a report that is to be shared."""

import dataclasses
import os
import re
import sysconfig
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
# The user's own lines stay as they are, and the rest are numbers or paths that programs open.
_UNCHANGED = ("source", "series", "timeline", "history", "set_aside", "output")
_START = r"(?<![\w./~\]>)-])"
_INSTALLED = re.compile(r"^.*/(site|dist)-packages/")
_SOURCE_FILE = re.compile(rf'(?<=File ")/[^"\n]+(?=")|{_START}(/[^\s/"\':]+)+\.py\b')


class Shortener:
    """Gives a path from the working folder, the project or its package."""

    def __init__(self) -> None:
        try:
            self._here = Path.cwd()
        except OSError:  # it was deleted
            self._here = Path(os.sep)
        folders = (self._here, *self._here.parents)
        project = next((one for one in folders if (one / "pyproject.toml").is_file()), self._here)
        self._library = os.path.join(sysconfig.get_path("stdlib"), "")
        self._own = os.path.join(project, "") if project.parent != project else "\0"
        starts = {Path(os.path.expanduser("~")): "~/", project: f"{os.path.relpath(project, self._here)}/"}
        starts |= {self._here: ""}
        self._starts = {f"{folder}/": short for folder, short in starts.items() if folder.parent != folder}
        longest_first = sorted(self._starts, key=len, reverse=True)
        self._folder = re.compile(f"{_START}({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def source_file(self, file: str) -> str:
        if not os.path.isabs(file) or _INSTALLED.match(file):
            return _INSTALLED.sub("", file) if os.path.isabs(file) else file
        if file.startswith(self._library):
            return file.removeprefix(self._library)
        if file.startswith(self._own):
            return os.path.relpath(file, self._here)
        top = os.path.dirname(file)
        while os.path.isfile(os.path.join(top, "__init__.py")) and top != os.sep:
            top = os.path.dirname(top)
        return os.path.relpath(file, top)

    def text(self, text: str) -> str:
        text = _SOURCE_FILE.sub(lambda found: self.source_file(found[0]), text)
        return self._folder.sub(lambda found: self._starts[found[1]], text)

    def apply(self, value: T) -> T:
        """Return a report, or any part of one, with every path in it shortened."""
        return self._apply(value, "")  # type: ignore[no-any-return]

    def _apply(self, value: Any, name: str) -> Any:
        if isinstance(value, str):
            return (
                value if "/" not in value else self.source_file(value) if name == "file" else self.text(value)
            )
        if isinstance(value, list):
            return [self._apply(item, name) for item in value]
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            names = (field.name for field in dataclasses.fields(value) if field.name not in _UNCHANGED)
            return dataclasses.replace(value, **{one: self._apply(getattr(value, one), one) for one in names})
        return value
