import pytest
import torch

from memleak.kernels.state_copy import clone_or_move, clone_then_move, copy_once


@pytest.mark.parametrize("copy", [clone_then_move, clone_or_move, copy_once])
def test_copies_reload_equal_and_own_their_storage(tmp_path, copy):
    flat = torch.arange(100.0)
    state = {"square": flat[:16].view(4, 4), "turned": flat[:16].view(4, 4).T, "strided": flat[20::7]}
    torch.save(copy(state, "cpu"), tmp_path / "state.pt")
    loaded = torch.load(tmp_path / "state.pt")
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)
    assert [tensor.untyped_storage().nbytes() for tensor in loaded.values()] == [64, 64, 48]


@pytest.mark.parametrize(("copy", "storages"), [(clone_then_move, 2), (clone_or_move, 2), (copy_once, 1)])
def test_only_copy_once_keeps_tied_weights_tied(copy, storages):
    weight = torch.rand(8, 4)
    copied = copy({"embedding": weight.detach(), "head": weight.detach()}, "cpu")
    pointers = {tensor.data_ptr() for tensor in copied.values()}
    assert len(pointers) == storages
    assert weight.data_ptr() not in pointers
