"""Records the moment at which memory runs out."""
