"""Compares results with a baseline, or with each other."""
