"""Reads the snapshots of CUDA's allocator."""
