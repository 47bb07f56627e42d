"""Reads checkpoints without loading them, measures their bloat and removes it."""
