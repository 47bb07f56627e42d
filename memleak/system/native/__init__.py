"""Builds memleak's C++ libraries, and keeps them."""
