import io
import os
import signal
import subprocess
import sys
import zipfile

import pytest
import torch
from checkpoint import samples
from checkpoint.samples import Pair, assert_same_state, assortment, run, sharing, sliced
from hypothesis import given, settings
from safetensors import safe_open
from safetensors.torch import save_file

import memleak
from memleak.checkpoints import gather, rewriting, staging
from memleak.checkpoints.footprint import Footprint
from memleak.checkpoints.publishing import compact_path
from memleak.settings import Settings


@pytest.fixture
def source(tmp_path):
    torch.save({"half": torch.randn(200_000)[:100_000]}, tmp_path / "in.pt")
    return tmp_path / "in.pt"


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def tensors_in(state):
    return [leaf for leaf in samples.leaves(state) if isinstance(leaf, torch.Tensor)]


@pytest.mark.parametrize("protocol", [1, 2, 4, 5])
@pytest.mark.parametrize("is_zip", [True, False])
def test_everything_but_the_waste_is_kept(tmp_path, protocol, is_zip):
    state = assortment()
    if not is_zip:  # torch cannot load its own legacy files with these dtypes
        del state["fp8"], state["uint16"]
    torch.save(state, tmp_path / "in", pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    before = (tmp_path / "in").read_bytes()
    code, (result,), _ = run("compact", tmp_path / "in", tmp_path / "out")
    assert (code, result["metrics"]["wasted_bytes"]) == (0, 0)
    loaded = torch.load(tmp_path / "out", weights_only=False)
    assert_same_state(loaded, state)
    assert loaded["model"]._metadata == {"": {"version": 2}}
    assert sharing(tensors_in(loaded)) == sharing(tensors_in(state))
    assert (tmp_path / "in").read_bytes() == before


@pytest.mark.parametrize("mmap", [False, True])
def test_output_is_aligned_and_loads_with_weights_only(tmp_path, mmap):
    state = assortment()
    torch.save(state, tmp_path / "in")
    run("compact", tmp_path / "in", tmp_path / "out")
    with torch.serialization.safe_globals([Pair]):
        loaded = torch.load(tmp_path / "out", weights_only=True, mmap=mmap)
    assert_same_state(loaded, state)
    assert {tensor.untyped_storage().data_ptr() % 64 for tensor in tensors_in(loaded)} == {0}
    assert zipfile.ZipFile(tmp_path / "out").testzip() is None


@given(samples.random_views(itemsizes=(2,)) | samples.random_slices())
@settings(max_examples=100, deadline=None, derandomize=True)
def test_random_views_keep_values_and_sharing(tmp_path_factory, case):
    folder, tensors = tmp_path_factory.getbasetemp(), samples.tensors_of(*case)
    torch.save(tensors, folder / "random.pt")
    compact_path(folder / "random.pt", folder / "random-small.pt", Settings())
    loaded = torch.load(folder / "random-small.pt")
    assert all(map(torch.equal, loaded, tensors))
    assert sharing(loaded) == sharing(tensors)


@pytest.mark.parametrize("axes", [((7, 5),), ((5, 4), (40, 9)), ((5, 30), (9000, 3)), ((2, 3), (3, 50))])
def test_gathering_in_small_chunks(monkeypatch, axes):
    monkeypatch.setattr(gather, "CHUNK_BYTES", 100)
    data = os.urandom(20_000)
    view = samples.View(
        11, (*(count for _, count in axes[::-1]), 3), (*(step for step, _ in axes[::-1]), 1), 1
    )
    expected = bytes(data[address] for address in samples.addresses(view))
    assert b"".join(gather.gather(io.BytesIO(data), Footprint(11, 3, axes))) == expected


def test_unknown_classes_come_through_and_are_not_run(tmp_path):
    row = torch.randn(100, 100)[5]
    state = {"held": samples.Holder(samples.Wrapper(row)), "trap": samples.Marker(tmp_path / "ran")}
    torch.save(state, tmp_path / "in")
    code, (result,), _ = run("compact", tmp_path / "in", tmp_path / "out")
    assert (code, result["metrics"]["wasted_bytes"], (tmp_path / "ran").exists()) == (0, 0, False)
    loaded = torch.load(tmp_path / "out", weights_only=False)
    loaded["trap"].close()
    assert torch.equal(loaded["held"].value.inner, row)


@pytest.mark.filterwarnings("ignore")
def test_torchscript_with_constants(tmp_path):
    constant = torch.randn(300, 300)[:4, 7]

    class Shifted(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + constant

    model = Shifted(4, 4, bias=False)
    model.weight = torch.nn.Parameter(torch.randn(100, 4)[10:14])
    torch.jit.save(torch.jit.trace(model, torch.ones(4)), tmp_path / "in")
    result = memleak.inspect_checkpoint(tmp_path / "in")
    assert (result.metrics["tensor_bytes"], result.metrics["wasted_bytes"]) == (80, 361_600 - 80)
    assert [line.split()[0] for line in result.findings[0].retainers] == ["constants.0", "weight"]
    code, (compacted,), _ = run("compact", tmp_path / "in", tmp_path / "out")
    assert (code, compacted["metrics"]["wasted_bytes"]) == (0, 0)
    assert torch.equal(torch.jit.load(tmp_path / "out")(torch.ones(4)), model(torch.ones(4)))


def test_safetensors_keeps_its_metadata(tmp_path):
    save_file({"a": torch.arange(5), "b": torch.ones(3).half()}, tmp_path / "in", metadata={"note": "é"})
    assert run("compact", tmp_path / "in", tmp_path / "out")[0] == 0
    with safe_open(tmp_path / "out", "pt") as loaded:
        assert (loaded.metadata(), loaded.get_tensor("a").tolist()) == ({"note": "é"}, [0, 1, 2, 3, 4])


def test_overlap_that_cannot_shrink_is_reported(tmp_path):
    matrix = torch.randn(200, 200)
    torch.save([matrix[0], matrix[:, 0]], tmp_path / "in")
    code, (result,), _ = run("compact", tmp_path / "in", tmp_path / "out")
    assert (code, "Clone them" in result["findings"][0]["hint"]) == (1, True)


def test_layout_that_other_objects_share_is_refused(tmp_path):
    column, strides = torch.ones(10, 10)[:, 0], (10,)

    class Custom:
        def __reduce__(self):
            function, args = column.__reduce_ex__(2)
            return function, (*args[:3], strides, *args[4:])

    torch.save({"column": Custom(), "also": strides}, tmp_path / "in")
    code, _, shown = run("compact", tmp_path / "in", tmp_path / "out")
    assert (code, "without running the file's code" in shown, list(files_in(tmp_path))) == (2, True, ["in"])


def test_damaged_data_is_not_given_a_fresh_checksum(tmp_path):
    torch.save(torch.full((100,), 65, dtype=torch.uint8), tmp_path / "in")
    (tmp_path / "in").write_bytes((tmp_path / "in").read_bytes().replace(b"A" * 100, b"B" * 100))
    code, _, shown = run("compact", tmp_path / "in", tmp_path / "out")
    assert (code, "checksum is wrong" in shown) == (2, True)


@pytest.mark.parametrize("alias", [None, os.symlink, os.link])
def test_input_is_never_the_output(source, alias):
    target = source.with_name("alias") if alias else source
    if alias:
        alias(source, target)
    before = files_in(source.parent)
    code, _, shown = run("compact", source, target)
    assert (code, "same file" in shown, files_in(source.parent)) == (2, True, before)


@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_wrong_output_fails_verification(tmp_path, monkeypatch, has_unnamed_files):
    if not has_unnamed_files:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    torch.save(sliced(), tmp_path / "in")
    assert run("compact", tmp_path / "in", tmp_path / "out")[0] == 0
    before = files_in(tmp_path)
    monkeypatch.setattr(
        rewriting, "gather", lambda stream, part: gather.gather(stream, part._replace(start=0))
    )
    code, _, shown = run("compact", tmp_path / "in", tmp_path / "out")
    assert (code, "model.row differs" in shown, files_in(tmp_path)) == (2, True, before)


def compact_in_child(source, preamble):
    script = f"{preamble}\nfrom memleak.cli import main\nmain(['compact', 'in.pt', 'out.pt'])"
    return subprocess.run(
        [sys.executable, "-B", "-c", script], cwd=source.parent, capture_output=True, text=True
    )


def test_full_disk_leaves_the_input_and_an_older_output(source):
    assert compact_in_child(source, "").returncode == 0
    before = files_in(source.parent)
    child = compact_in_child(
        source, "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
    )
    assert (child.returncode, child.stderr) == (2, "memleak: Cannot write out.pt: File too large.\n")
    assert files_in(source.parent) == before


def test_kill_while_writing_leaves_nothing(source):
    try:
        os.close(os.open(source.parent, os.O_TMPFILE | os.O_RDWR))
    except (AttributeError, OSError):
        pytest.skip("this file system has no unnamed files")
    before = files_in(source.parent)
    preamble = """
import os
from memleak.checkpoints import rewriting
def gather(stream, part):
    yield bytes(100_000)
    os.kill(os.getpid(), 9)
rewriting.gather = gather
"""
    assert compact_in_child(source, preamble).returncode == -signal.SIGKILL
    assert files_in(source.parent) == before


KILLED_IN_THE_LAST_FILE = """
import os, sys
from memleak.checkpoints import publishing
from memleak.cli import main
if sys.argv[1] == "named":
    del os.O_TMPFILE
verified = []
def verify(*_):
    if verified or os.path.isfile(sys.argv[2]):
        os.kill(os.getpid(), 9)
    verified.append(True)
publishing.verify = verify
main(["compact", *sys.argv[2:]])
"""


def killed_compaction(files, source, target):
    done = subprocess.run([sys.executable, "-c", KILLED_IN_THE_LAST_FILE, files, source, target])
    assert done.returncode == -signal.SIGKILL


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in" / "inner").mkdir(parents=True)
    (tmp_path / "in" / "run.sh").write_text("true")
    (tmp_path / "in" / "run.sh").chmod(0o750)
    for name in ("a.pt", "inner/b.pt"):
        torch.save(sliced(), tmp_path / "in" / name)
    return tmp_path / "in"


def test_kill_while_writing_a_folder_leaves_nothing(folder, tmp_path):
    if not (unnamed := staging.open_unnamed(tmp_path)):
        pytest.skip("this file system has no unnamed files")
    unnamed.close()
    killed_compaction("unnamed", folder, tmp_path / "out")
    assert os.listdir(tmp_path) == ["in"]


@pytest.mark.parametrize("part", ["", "a.pt"], ids=["folder", "file"])
def test_without_unnamed_files_the_next_run_clears_up_after_a_kill(folder, tmp_path, monkeypatch, part):
    killed_compaction("named", folder / part, tmp_path / "out")
    assert len(list(tmp_path.glob(".out.*"))) == 1
    monkeypatch.delattr(os, "O_TMPFILE")
    assert run("compact", folder / part, tmp_path / "out")[0] == 0
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]


def test_the_work_of_a_live_run_is_not_cleared_up(folder, tmp_path):
    with staging.staged(tmp_path / "out") as other:
        other.mkdir()
        assert run("compact", folder, tmp_path / "out")[0] == 0
        assert other.exists()
    assert (tmp_path / "out" / "run.sh").read_text() == "true"
    assert (tmp_path / "out" / "run.sh").stat().st_mode & 0o777 == 0o750
