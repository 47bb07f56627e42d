import gc
import weakref

import torch

from memleak.agent.diagnosis.retainers import add_retainers
from memleak.agent.diagnosis.weights import weigh
from memleak.capture.records import Evidence
from memleak.system.garbage import collector_paused
from memleak.system.stacks import Block


def retainers_of(addresses):
    evidence = Evidence()
    add_retainers(evidence, [Block(address, 4, ()) for address in addresses], None, count_grows=True)
    return evidence.holders.retainers


def test_a_search_keeps_nothing_alive():
    gc.collect()
    with collector_paused():
        kept = [torch.zeros(1)]
        tensor = weakref.ref(kept[0])
        assert "kept (list" in retainers_of([kept[0].data_ptr()])[0]
        del kept
        assert tensor() is None


def test_weighing_a_generator_keeps_none_of_its_locals():
    def steps():
        while True:
            output = torch.zeros(1)
            yield weakref.ref(output)

    generator = steps()
    first = next(generator)
    weigh(generator, into_libraries=False)
    next(generator)
    assert first() is None
