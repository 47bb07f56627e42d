"""Plain data that every other layer shares, and its JSON form. Nothing here imports torch."""

from collections.abc import Callable

__version__ = "0.1.0"
describe: Callable[[object], str] = repr  # a result as text; the package puts its renderer here
