import pytest
import torch

collect_ignore = ["corpus", "workloads"]


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
