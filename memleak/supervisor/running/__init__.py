"""Reaches a process that is already running."""
