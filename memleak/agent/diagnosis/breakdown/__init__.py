"""What a peak is made of, from a journal of each step's blocks."""
