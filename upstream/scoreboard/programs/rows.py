"""How a program is given its rows, and hands back their peaks."""

import json
import sys


def measure_each(measure):
    """The one argument is a JSON list of settings. Each peak is printed in bytes, on a line of its own."""
    for settings in json.loads(sys.argv[1]):
        print(f"\npeak: {measure(**settings)}", flush=True)
