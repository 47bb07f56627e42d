"""An inner suite for the plugin's tests. Each name says how the test should end."""

import asyncio
import logging
import os
import unittest
import warnings

import pytest
import torch

KEPT = []
SLICE = torch.zeros(100_000)[:10]
RUNS = []
leak_check = pytest.mark.memleak(steps=32)


@pytest.fixture
def history():
    return []


@pytest.fixture
def training():
    model = torch.nn.Linear(32, 32)
    return model, torch.optim.Adam(model.parameters())


@pytest.mark.memleak
def test_adam(training):
    model, optimizer = training
    optimizer.zero_grad()
    model(torch.randn(4, 32)).sum().backward()
    optimizer.step()


@pytest.mark.memleak
def test_leak_fails(history):
    history.append(torch.zeros(100))


@pytest.mark.memleak
def test_chatter(caplog, monkeypatch, record_property):
    print("x" * 5000)
    logging.getLogger("training").warning("tensor %s", torch.zeros(100))
    warnings.simplefilter("always")
    warnings.warn("deprecated " * 50, DeprecationWarning, stacklevel=1)
    monkeypatch.setenv("SOME_SETTING", "y" * 2000)
    monkeypatch.setattr(os, "sep", os.sep)
    record_property("note", "z" * 500)
    assert len(caplog.records) == 1


@pytest.mark.memleak
def test_capsys_and_recwarn(capsys, recwarn):
    print("x" * 5000)
    warnings.warn("once", UserWarning, stacklevel=1)
    assert len(recwarn) == 1


@leak_check
def test_second_run_fails(tmp_path):
    (tmp_path / "logs").mkdir()


@leak_check
def test_own_error_fails():
    raise ValueError


@leak_check
def test_skips():
    pytest.skip("on purpose")


@pytest.mark.xfail(strict=True)
@leak_check
def test_xfail_skips():
    KEPT.append(torch.zeros(100))


@pytest.mark.memleak(stpes=32)
def test_unknown_argument_fails():
    pass


@pytest.mark.memleak(steps=4)
def test_too_short_fails():
    pass


@pytest.mark.memleak(steps=32, limits={"peak_bytes": 100})
def test_limit_fails():
    torch.zeros(100)


@pytest.mark.memleak_peak("1 KiB")
@pytest.mark.parametrize("case", ["fails", pytest.param("passes", marks=pytest.mark.memleak_peak("4 KB"))])
def test_peak(case):
    assert case not in RUNS
    RUNS.append(case)
    torch.zeros(1000)


@pytest.mark.memleak_peak("1 MiB")
@pytest.mark.memleak_peak(100)
def test_two_peaks_fails():
    torch.zeros(1000)


@leak_check
@pytest.mark.memleak_peak(100)
@pytest.mark.memleak_checkpoint
def test_stacked_fails(tmp_path):
    KEPT.append(torch.zeros(100))
    torch.save(SLICE, tmp_path / "slice.pt")


@pytest.mark.memleak_checkpoint
def test_checkpoint(tmp_path):
    torch.save(torch.zeros(100_000), tmp_path / "whole.pt")


@pytest.mark.memleak_checkpoint
def test_bloat_fails(tmp_path):
    torch.save(torch.zeros(100_000)[:10], tmp_path / "slice.pt")


@pytest.mark.memleak_checkpoint
def test_nothing_saved_fails(tmp_path):
    pass


@pytest.mark.memleak_checkpoint
def test_no_tmp_path_fails():
    pass


@pytest.mark.asyncio
@pytest.mark.memleak
async def test_async():
    await asyncio.wait_for(asyncio.sleep(0), 10)


@pytest.mark.asyncio
@leak_check
async def test_async_leak_fails():
    await asyncio.sleep(0)
    KEPT.append(torch.zeros(100))


def test_fixture(memleak_probe):
    assert memleak_probe.check(lambda: KEPT.append(torch.zeros(1)), steps=32).verdict == "fail"
    with memleak_probe.measure():
        torch.zeros(10)


@leak_check
class TestWithUnittest(unittest.TestCase):
    def setUp(self):
        self.kept = []

    def test_unittest(self):
        for size in (1, 2):
            with self.subTest(size=size):
                self.assertEqual(len(torch.zeros(size)), size)

    def test_unittest_leak_fails(self):
        self.kept.append(torch.zeros(100))

    def test_unittest_own_error_fails(self):
        self.assertEqual(1, 2)

    @unittest.skip("on purpose")
    def test_unittest_skips(self):
        pass


@leak_check
class TestIsolated(unittest.IsolatedAsyncioTestCase):
    async def test_isolated(self):
        await asyncio.sleep(0)

    async def test_isolated_leak_fails(self):
        KEPT.append(torch.zeros(100))


@leak_check
def test_raises_as_expected():
    with pytest.raises(RuntimeError):
        torch.zeros(2) @ torch.zeros(3)
