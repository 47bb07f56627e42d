import gzip
import io
import os
import pickle
import random
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from checkpoint import samples
from checkpoint.samples import number, run, sliced, write_zip
from safetensors.torch import save, save_file

import memleak
from memleak.checkpoints import limits
from memleak.checkpoints.inspection import inspect_folder
from memleak.checkpoints.publishing import compact_path
from memleak.checkpoints.unpickler import Call, Global, load_inert
from memleak.settings import Settings


def saved(state, **options):
    buffer = io.BytesIO()
    torch.save(state, buffer, **options)
    return buffer.getvalue()


def refusal(path):
    with pytest.raises(memleak.UsageError) as caught:
        memleak.inspect_checkpoint(path)
    assert str(caught.value).isprintable()
    return str(caught.value)


ZIP, LEGACY = saved(sliced(8)), saved(sliced(8), _use_new_zipfile_serialization=False)
SAFETENSORS = save({"w": torch.ones(100)})
BAD_FILES = {
    "half a zip": (ZIP[:4000], "truncated"),
    "nearly a zip": (ZIP[:-5], "truncated"),
    "legacy in its pickle": (LEGACY[:200], "truncated"),
    "legacy in its data": (LEGACY[:-1], "truncated"),
    "safetensors in its header": (SAFETENSORS[:30], "truncated"),
    "safetensors in its data": (SAFETENSORS[:-1], "truncated"),
    "safetensors shape": (SAFETENSORS.replace(b"[100]", b"[200]"), "needs 800 bytes and its storage has 400"),
    "safetensors length": ((2**31).to_bytes(8, "little") + SAFETENSORS[8:], "over the limit"),
    "empty": (b"", "empty"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
    "html": (b"\n<!DOCTYPE html><title>404</title>", "HTML"),
    "gzip": (gzip.compress(ZIP), "unpack it first"),
    "zeros": (bytes(1000), "not a torch or safetensors checkpoint"),
}


@pytest.mark.parametrize(("data", "cause"), BAD_FILES.values(), ids=BAD_FILES)
def test_bad_file_exits_2_and_the_others_are_still_inspected(tmp_path, data, cause):
    (tmp_path / "model.pt").write_bytes(data)
    (tmp_path / "good.pt").write_bytes(ZIP)
    code, (bad, good), _ = run("inspect", tmp_path / "model.pt", tmp_path / "good.pt")
    assert (code, bad["verdict"], good["verdict"]) == (2, "error", "pass")
    assert cause in bad["reason"].removeprefix(f"Cannot read {tmp_path}")
    assert [result.reason for result in inspect_folder(tmp_path, Settings())] == [None, bad["reason"]]
    code, _, shown = run("compact", tmp_path / "model.pt", tmp_path / "out.pt")
    assert (code, shown.count("\n"), (tmp_path / "out.pt").exists()) == (2, 1, False)


def test_paths_that_are_no_checkpoint(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    np.savez(tmp_path / "arrays.npz", np.ones(2))
    (tmp_path / "plain").write_bytes(pickle.dumps([1]))
    assert "No such file" in refusal(tmp_path / "absent")
    assert "not a regular file" in refusal(tmp_path / "pipe")
    assert "without a data.pkl" in refusal(tmp_path / "arrays.npz")
    assert "plain pickle" in refusal(tmp_path / "plain")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            {"offset": 1793},
            "model.row is a view outside its storage: it needs 8,196 bytes and the storage has 8,192",
        ),
        ({"offset": -1}, "negative or damaged offset"),
        ({"data/0": bytes(100)}, "needs 8,192 bytes and its record has 100"),
        ({"data/0": None}, "record archive/data/0, with model.row, is missing"),
    ],
)
def test_storage_that_does_not_hold_its_view(tmp_path, change, cause):
    records = samples.records_of(io.BytesIO(ZIP)) | change
    records["data.pkl"] = records["data.pkl"].replace(number(768), number(records.pop("offset", 768)))
    assert cause in refusal(
        write_zip(tmp_path / "bad", {name: data for name, data in records.items() if data})
    )


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"N" + b"\x85" * 100_000, "1,000 levels of nesting"),
        (b"(" * 100_000, "1,000 levels of nesting"),
        (b"\x8e" + (2**62).to_bytes(8, "little"), "ends early"),
        (b"h\x05N", "damaged near byte"),
        (b"NQ", "not a torch storage"),
    ],
    ids=["deep tuple", "deep marks", "huge string", "unknown memo", "foreign reference"],
)
def test_absurd_pickles_are_refused(tmp_path, body, cause):
    assert cause in refusal(write_zip(tmp_path / "bad", {"data.pkl": b"\x80\x02" + body + b"."}))


@pytest.mark.parametrize(
    "body",
    [b"Nr\xff\xff\xff\x7f", b"}N" + b"2\x86" * 200 + b"Ns"],
    ids=["huge memo index", "key of 2**200 leaves"],
)
def test_pickles_that_would_exhaust_the_standard_unpickler(tmp_path, body):
    assert memleak.inspect_checkpoint(write_zip(tmp_path / "odd", {"data.pkl": b"\x80\x02" + body + b"."})).ok


@pytest.mark.parametrize(
    ("limit", "cause"),
    [
        ("MAX_TENSORS", "50 tensors"),
        ("MAX_PICKLE_BYTES", "50 bytes"),
        ("MAX_INSTRUCTIONS", "50 instructions"),
        ("MAX_STACK", "50 unfinished objects"),
    ],
)
def test_each_limit_is_enforced(tmp_path, monkeypatch, limit, cause):
    records = samples.records_of(io.BytesIO(saved(list(torch.ones(1000, 1)))))
    path = write_zip(tmp_path / "many", records, zipfile.ZIP_DEFLATED)
    assert memleak.inspect_checkpoint(path).ok
    monkeypatch.setattr(limits, limit, 50)
    assert cause in refusal(path)


def test_long_pickle_passes_only_if_it_is_mostly_arrays(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PICKLE_BYTES", 500_000)
    monkeypatch.setattr(limits, "MAX_INSTRUCTIONS_AMONG_ARRAYS", 20_000)
    torch.save(np.zeros(100_000), tmp_path / "array")
    torch.save([None] * 800_000, tmp_path / "objects")
    assert memleak.inspect_checkpoint(tmp_path / "array").ok
    assert "20,000 instructions" in refusal(tmp_path / "objects")


def test_small_file_cannot_inflate_to_a_huge_pickle(tmp_path):
    path = write_zip(tmp_path / "bomb", {"data.pkl": b"N0" * 2**20 + b"N."}, zipfile.ZIP_DEFLATED)
    assert "100-fold compression" in refusal(path)


@pytest.mark.parametrize("protocol", range(6))
def test_plain_pickles_load_as_they_were(protocol):
    shared = [1, -2, 2**70, 0.5, True, None]
    value = {
        "segments": [{"text": "é\n", (1, "a"): shared, "again": shared}],
        "tuples": ((), (1,), (1, 2, 3, 4)),
    }
    assert load_inert(io.BytesIO(pickle.dumps(value, protocol))).root == value
    call = load_inert(io.BytesIO(pickle.dumps(range(3), protocol, fix_imports=False))).root
    assert (type(call), call.function, call.args) == (Call, Global("builtins.range"), (0, 3, 1))


def mutated(data, rng):
    changed = bytearray(data)
    for _ in range(rng.choice((1, 1, 1, 2, 8))):
        at, kind = rng.randrange(len(changed) + 1), rng.random()
        if kind < 0.6:
            changed[at : at + 1] = rng.randbytes(1)
        elif kind < 0.75:
            changed[at : at + 4] = rng.choice((b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", bytes(4)))
        elif kind < 0.85:
            other = rng.randrange(len(changed) + 1)
            changed[at:at] = changed[other : other + rng.randrange(1, 30)]
        elif kind < 0.95:
            del changed[at : at + rng.randrange(1, 8)]
        else:
            del changed[at:]
    return bytes(changed)


def write_seed(kind, folder):
    """Write a sound checkpoint, and return its file to damage, the bytes and a way to put them back."""
    torch.manual_seed(0)
    base = torch.ones(4, 6)
    state = {"a": base[:, 1], "b": [base[1:3, 2:], base[0].as_subclass(samples.Tagged)], "n": np.ones(2)}
    path = folder / "model.pt"
    if kind in ("pickle 2", "pickle 5"):
        records = samples.records_of(io.BytesIO(saved(state, pickle_protocol=int(kind[-1]))))
        return records["data.pkl"], lambda data: write_zip(path, records | {"data.pkl": data})
    if kind in ("metadata", "distcp"):
        path = samples.save_distributed({"a": base, "n": 1}, folder) / ".metadata"
        path = path if kind == "metadata" else folder / "__0_0.distcp"
    elif kind == "index":
        path = samples.write_index(folder, {"a.safetensors": {"a": base}}, save_file)
    elif kind == "safetensors":
        save_file({"a": base, "b": torch.ones(2, dtype=torch.int8)}, path)
    elif kind == "deflated":
        write_zip(path, samples.records_of(io.BytesIO(saved(state))), zipfile.ZIP_DEFLATED)
    else:
        options = {"pickle_protocol": int(kind[-1]), "_use_new_zipfile_serialization": "zip" in kind}
        path.write_bytes(saved(state, **options))
    return path.read_bytes(), path.write_bytes


FUZZED = (
    "zip 2",
    "deflated",
    "pickle 2",
    "pickle 5",
    "legacy 0",
    "legacy 2",
    "safetensors",
    "index",
    "metadata",
    "distcp",
)


def is_plain(line):
    """A zip name may decode to a no-break space, which is text, though Python does not call it printable."""
    return line.replace("\xa0", " ").isprintable()


@pytest.mark.parametrize("kind", FUZZED)
def test_mutated_files_give_a_result_or_one_line(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    (tmp_path / "in").mkdir()
    data, write = write_seed(kind, tmp_path / "in")
    rng, refused = random.Random(kind), 0
    tracemalloc.start()
    try:
        for _ in range(int(os.environ.get("MEMLEAK_FUZZ_ROUNDS", 100))):
            write(mutated(data, rng))
            tracemalloc.reset_peak()
            for result in inspect_folder(tmp_path / "in", Settings()):
                assert is_plain(result.reason) if result.bad_input else result.metrics["wasted_bytes"] >= 0
                refused += result.bad_input
            try:
                compact_path(tmp_path / "in" / "model.pt", tmp_path / "out.pt", Settings())
            except memleak.UsageError as error:
                assert is_plain(str(error))
            assert tracemalloc.get_traced_memory()[1] < 16 * 2**20
    finally:
        tracemalloc.stop()
    assert refused > 10
