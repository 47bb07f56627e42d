"""Reads the captures of running jobs, instructs them, and judges them however they end."""
