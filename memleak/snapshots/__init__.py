"""CUDA allocator snapshots, live or saved. Nothing here imports torch."""
