"""Series and metrics in, findings out. Nothing here imports torch."""
