"""The entry point that torch calls as it is imported. It does nothing outside a job that memleak started.

It lies outside the package, so that a user's own `memleak.py` cannot break `import torch`.
"""

import os


def on_import() -> None:
    if "MEMLEAK_JOB" in os.environ:
        try:
            from memleak.agent.steps.arming import arm

            arm()
        except Exception as error:  # torch would fail to import
            os.write(2, os.fsencode(f"memleak: Process {os.getpid()} is not measured: {error!r}\n"))
