"""Reads, measures and compacts checkpoints, without executing them."""
