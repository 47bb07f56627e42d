"""Finds the lines that allocate what stays, and the names that hold it."""
