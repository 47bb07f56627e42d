"""A capture in, findings and a verdict out, and when to stop. Nothing here imports torch."""
