"""Which name has gained heap, and what kind of data it has gained."""

import mmap

import numpy as np
import pytest
import torch

from memleak.agent.diagnosis.buffers import extents_of, resident_bytes
from memleak.agent.diagnosis.lines import changes_by_line
from memleak.agent.diagnosis.weights import add_growing_holders, weigh
from memleak.capture.records import Evidence

MIB = 2**20


def growth_of(kept, change):
    def workload():
        return kept

    before, evidence = weigh(workload, into_libraries=False), Evidence()
    change(kept)
    return add_growing_holders(evidence, before, workload, least=10_000), evidence.holders


@pytest.mark.parametrize(
    ("item", "is_plain"),
    [(lambda n: {"step": n, "loss": n / 3}, True), (lambda n: lambda: n, False), (ValueError, False)],
)
def test_a_log_is_told_from_a_pile_of_objects(item, is_plain):
    kept = {"settings": ["a"] * 500, "history": [item(n) for n in range(20)]}
    growth, holders = growth_of(kept, lambda kept: kept["history"].extend(map(item, range(500))))
    assert holders.retainers == ["kept['history'] (list, 520 items)"] and growth.is_plain == is_plain


def test_a_large_holder_that_stays_as_it_is_is_not_named():
    assert growth_of([bytes(MIB)], lambda kept: None)[1].retainers == []


def samples(count, seed):
    return np.random.default_rng(seed).random(count)


@pytest.mark.parametrize(
    ("longer", "is_afresh"),
    [
        (lambda old: samples(8000, 1), True),
        (lambda old: torch.from_numpy(samples(8000, 1)), True),
        (lambda old: np.concatenate([old, samples(4000, 1)]), False),
        (lambda old: np.concatenate([samples(4000, 1), old]), False),
        (lambda old: np.hstack([old.reshape(40, 100), samples(4000, 1).reshape(40, 100)]), False),
        (lambda old: [old, samples(4000, 1)], False),
    ],
)
def test_a_larger_array_is_told_from_a_longer_copy(longer, is_afresh):
    _, holders = growth_of({"batch": samples(4000, 0)}, lambda kept: kept.update(batch=longer(kept["batch"])))
    assert holders.is_named and holders.is_afresh == is_afresh


@pytest.mark.parametrize(
    "wrap", [lambda memory: memory, lambda memory: torch.frombuffer(memory, dtype=torch.uint8)]
)
def test_only_the_pages_that_were_written_are_resident(wrap):
    memory = mmap.mmap(-1, 64 * MIB, mmap.MAP_PRIVATE)
    memory[: 8 * MIB] = b"1" * 8 * MIB
    (extent,) = extents_of(wrap(memory))
    assert extent.size == 64 * MIB and resident_bytes(extent) == pytest.approx(8 * MIB, abs=2 * MIB)


def test_a_counter_is_blamed_on_the_line_that_moves_it():
    kept = []
    tracing = changes_by_line(100, kept.__len__, 10, until=lambda: len(kept) == 3)
    next(tracing)
    with pytest.raises(StopIteration) as end:
        while True:
            kept.append(0)
            tracing.send(True)
    steps, changes = end.value.value
    (((file, _, _),),) = +changes
    assert (steps, file, changes.total()) == (3, __file__, 3)
