"""Finds the steps of a workload, a script or a child process."""
