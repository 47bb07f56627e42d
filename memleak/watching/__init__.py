"""`memleak watch`: judges a script with no change to it, in the script's own process."""
