"""Finds the steps of programs that know nothing of memleak: scripts, and child processes."""
