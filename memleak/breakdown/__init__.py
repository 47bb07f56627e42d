"""What a peak is made of. It runs in the measured process, and only when asked."""
