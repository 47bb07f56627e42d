"""Checkpoints and CUDA snapshots on disk: reading, measuring and compacting them."""
