"""What runs in the measured process. It records and follows instructions, and decides nothing."""
