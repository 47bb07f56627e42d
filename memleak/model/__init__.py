"""Plain data that every other layer shares, and its JSON form. Nothing here imports torch."""
