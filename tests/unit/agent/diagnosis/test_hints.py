from collections import deque

import pytest
import torch

from memleak.agent.diagnosis.hints import hint_for
from memleak.agent.diagnosis.paths import PathWriter

KEPT = torch.zeros(1)


@pytest.mark.parametrize(
    ("collection", "cure"),
    [
        ([KEPT] * 20, "bound it with deque"),
        (dict.fromkeys(range(20), KEPT), "drop its oldest keys"),
        (deque([KEPT] * 20, maxlen=10**9), "Lower it"),
    ],
)
def test_the_cure_fits_the_collection(collection, cure):
    assert cure in hint_for(PathWriter().write("kept", [collection, KEPT]), {})
