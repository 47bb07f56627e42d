"""Logs what a program does to files, and takes it back. Nothing here imports torch."""
