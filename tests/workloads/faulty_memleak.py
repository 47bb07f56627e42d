"""Runs memleak with a fault. The arguments are a function, the call of it that fails, and a command."""

import pkgutil
import sys

from memleak.cli import main

place, _, name = sys.argv.pop(1).rpartition(".")
owner, calls_left = pkgutil.resolve_name(place), int(sys.argv.pop(1))
original = getattr(owner, name)


def faulty(*args, **kwargs):
    global calls_left
    calls_left -= 1
    if calls_left <= 0:
        raise ZeroDivisionError("injected")
    return original(*args, **kwargs)


setattr(owner, name, faulty)
main()
