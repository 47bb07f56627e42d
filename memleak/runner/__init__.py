"""Loads a workload, steps it, isolates it, launches ranks and watches scripts."""
