"""Allocation sites and retainer paths, for a run that looks wrong."""
