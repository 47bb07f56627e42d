"""Plain data that every other layer shares, and its JSON form. Nothing here imports torch."""

__version__ = "0.2.0"
