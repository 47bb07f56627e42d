import os
import signal

import pytest
import torch

from memleak.emulator.launch import current_emulation
from memleak.system.native.cache import cache_folder

# pytester gives each test a new home folder, in which everything would be compiled again.
os.environ["MEMLEAK_CACHE_DIR"] = str(cache_folder())

# `nohup` and `&` ignore these, and the tests' processes would inherit that. A handler is not inherited.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)

collect_ignore = ["corpus", "workloads"]
INSIDE = "runs in `pytest --memleak-gpu h100`, the second half of `make test`"


def pytest_runtest_setup(item):
    if item.get_closest_marker("emulator") and not current_emulation():
        pytest.skip(INSIDE)
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip(f"needs a GPU, or {INSIDE}")
