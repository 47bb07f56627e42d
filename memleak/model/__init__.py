"""Plain data that every other layer shares, and its JSON form. Nothing here imports torch."""

from collections.abc import Callable

__version__ = "0.2.0"
describe: Callable[..., str] = repr  # a result as text; render/text.py puts its own here
embed: Callable[..., str | None] = lambda result: None  # noqa: E731  # as HTML, from render/notebook.py
