import pytest
import torch

from memleak.emulator.notes import read_omissions


@pytest.fixture
def omitted():
    """Gives the subjects of some kinds of note since the test began."""
    before = read_omissions()
    yield lambda *kinds: [subject for other, subject in read_omissions() - before if other in kinds]
    torch.cuda.empty_cache()
