"""Says whether a job fits a card, the largest value that does, and what would make it fit."""
