import gc

import pytest

from memleak.agent.probes.collector import Collector
from memleak.agent.probes.not_plain import NotPlainCounter


@pytest.fixture
def counter():
    collector, counter = Collector(lambda callback: callback), NotPlainCounter()
    gc.disable()
    yield counter
    gc.enable()
    collector.close()


def test_it_counts_functions_and_exceptions_but_no_data(counter):
    counter.skip()
    kept = [(lambda: None, ValueError(), {"loss": [0.5]}) for _ in range(50)]
    total = counter.read()  # not in the assertion, which would keep the bound method
    assert total == 2 * len(kept)


def test_what_a_freeze_hides_is_no_fall(counter):
    counter.skip()
    kept = [lambda: None for _ in range(50)]
    totals = [counter.read()]
    gc.collect()
    totals.append(counter.read())
    kept.append(lambda: None)
    totals.append(counter.read())
    assert totals == [50, None, 51]


def test_own_objects_are_left_out(counter):
    counter.skip()
    kept = [lambda: None for _ in range(50)]
    counter.leave_out(30)
    total = counter.read()
    assert total == len(kept) - 30
