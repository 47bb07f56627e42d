"""`memleak fit`: finds the largest value of a parameter that runs on a card, or within a limit."""
