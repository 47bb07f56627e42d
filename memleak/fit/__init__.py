"""Searches for the largest value that fits a card."""
