"""Finds workloads by their targets, and runs each in a process of its own."""
