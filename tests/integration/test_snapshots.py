"""`memleak inspect` on CUDA allocator snapshots."""

import os
import pickle

import pytest
from support import ROOT, memleak

RECORDED = ROOT.parent / "shared" / "data" / "snapshots"


def inspect(*arguments):
    return memleak("inspect", "--json", "-", *arguments)


@pytest.mark.skipif(not RECORDED.is_dir(), reason="the public snapshots are not here")
@pytest.mark.parametrize(
    ("name", "totals", "top_line", "is_fragmented"),
    [
        ("no_history", (109051904, 90861056, 18190848), "without a stack)", False),
        ("oom_2023_old_schema", (11844714496, 11840159744, 4554752), "pytorch_backend.py:190", False),
        ("train_adamw_small", (4238344192, 3072871424, 179811328), "optimizer.py:75", False),
        ("train_windows_cached", (14180941824, 1377753600, 1029776896), "model.py:39", False),
        ("train_ctx1024_split", (25178406912, 6874481152, 6721355264), "nsys_profile.py:144", True),
    ],
)
def test_snapshots_recorded_on_real_gpus(name, totals, top_line, is_fragmented):
    done = inspect(RECORDED / f"{name}.pickle")
    metrics = done.result["metrics"]
    assert (metrics["reserved_bytes"], metrics["allocated_bytes"], metrics["inactive_split_bytes"]) == totals
    assert done.result["tables"][0]["rows"][0][0].endswith(top_line)
    assert (done.code, [f["kind"] for f in done.result["findings"]]) == (
        is_fragmented,
        ["fragmentation"] * is_fragmented,
    )


def save(path, lines, **segment):
    frames = [{"filename": "/env/site-packages/torch/nn/linear.py", "line": 5, "name": "forward"}]
    blocks = [
        {
            "size": 1024,
            "requested_size": 1000,
            "state": "active_allocated",
            "frames": [*frames, {"filename": "t.py", "line": line, "name": "f"}],
        }
        for line in lines
    ]
    blocks += [
        {"size": 512, "requested_size": 9, "state": state} for state in ("inactive", "active_pending_free")
    ]
    path.write_bytes(pickle.dumps({"segments": [{"device": 0, "address": 0, "blocks": blocks, **segment}]}))
    return path


def test_since_shows_what_grew(tmp_path):
    result = inspect(
        save(tmp_path / "b", [1, 1, 1, 2, 2, 2]), "--since", save(tmp_path / "a", [1, 1, 1, 2])
    ).result
    assert result["tables"][0]["rows"] == [["t.py:2", "f", 2000]]
    assert (
        result["metrics"].items()
        >= {"allocated_bytes": 6144, "active_bytes": 6656, "inactive_split_bytes": 512}.items()
    )


def test_expandable_segments_have_no_gaps(tmp_path):
    assert (
        inspect(save(tmp_path / "a", [1], is_expandable=True)).result["metrics"]["inactive_split_bytes"] == 0
    )


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize("content", [{"segments": [Trap()]}, {"segments": [{"device": 0}]}, [1, 2], Trap()])
def test_other_pickles_exit_2_and_are_never_run(tmp_path, content):
    (tmp_path / "a.pickle").write_bytes(pickle.dumps(content))
    done = memleak("inspect", "a.pickle", cwd=tmp_path)
    assert done.code == 2 and "Traceback" not in done.err
    assert not (tmp_path / "sprung").exists()
