"""`python -m memleak` is the same as `memleak`."""

from memleak.cli import main

if __name__ == "__main__":
    main(prog_name="memleak")
