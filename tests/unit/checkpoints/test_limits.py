"""Limits refuse before the work that they are there to spare. benchmarks/test_limits.py times them."""

import io
import json
import pickletools
import zipfile

import pytest
import torch
from checkpoint.samples import records_of, write_index, write_zip
from safetensors.torch import save_file

import memleak
from memleak.checkpoints import footprint, inspection, limits, lookahead, unpickler
from memleak.checkpoints.limits import Unreadable
from memleak.checkpoints.lookahead import look_ahead

TENSORS = {f"w{index}": torch.ones(1) for index in range(40)}


def forbid(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: pytest.fail(f"{name} was reached"))


def refusal(path):
    with pytest.raises(memleak.UsageError) as caught:
        memleak.inspect_checkpoint(path)
    return str(caught.value)


@pytest.mark.parametrize("metadata", [None, {"note": '"data_offsets":'}])
def test_the_tensor_limit_is_exact_for_safetensors(tmp_path, monkeypatch, metadata):
    save_file(TENSORS, tmp_path / "file", metadata)
    monkeypatch.setattr(limits, "MAX_TENSORS", 40)
    assert memleak.inspect_checkpoint(tmp_path / "file").ok
    monkeypatch.setattr(limits, "MAX_TENSORS", 39)
    forbid(monkeypatch, json, "loads")
    assert "39 tensors" in refusal(tmp_path / "file")


def test_it_holds_for_a_header_in_another_style(tmp_path, monkeypatch):
    entries = {name: {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]} for name in TENSORS}
    header = json.dumps(entries, separators=(",", " : ")).encode()
    (tmp_path / "file").write_bytes(len(header).to_bytes(8, "little") + header)
    monkeypatch.setattr(limits, "MAX_TENSORS", 39)
    assert "39 tensors" in refusal(tmp_path / "file")


@pytest.mark.parametrize(
    ("limit", "cause"), [("MAX_TENSORS", "39 tensors"), ("MAX_JSON_VALUES", "39 values")]
)
def test_an_index_is_refused_unparsed(tmp_path, monkeypatch, limit, cause):
    index = write_index(tmp_path, {"a.safetensors": TENSORS}, save_file)
    monkeypatch.setattr(limits, limit, 39)
    forbid(monkeypatch, json, "loads")
    assert cause in refusal(index)


def test_a_zip_directory_is_refused_unparsed(tmp_path, monkeypatch):
    torch.save(TENSORS, tmp_path / "file")
    monkeypatch.setattr(limits, "MAX_TENSORS", 20)
    forbid(monkeypatch, zipfile, "ZipInfo")
    assert "20 tensors" in refusal(tmp_path / "file")


def test_tangled_views_are_refused_before_they_are_written_out(tmp_path, monkeypatch):
    base = torch.zeros(10_000)
    torch.save([base[::step] for step in (2, 3, 5, 7, 11, 13, 17, 19)], tmp_path / "file")
    assert memleak.inspect_checkpoint(tmp_path / "file").metrics["tensor_bytes"]
    monkeypatch.setattr(limits, "MAX_OVERLAP_STEPS", 2000)
    forbid(monkeypatch, footprint.Counter, "_written_out")
    assert "2,000 steps" in refusal(tmp_path / "file")


def test_a_long_pickle_is_refused_before_its_end_is_interpreted(monkeypatch):
    monkeypatch.setattr(unpickler, "_LOOK_AHEAD_AT", 2**14)
    forbid(monkeypatch, unpickler._Machine, "_dict")
    with pytest.raises(Unreadable, match="100,000 instructions"):
        unpickler.load_inert(io.BytesIO(b"N0" * 10_000 + b"(d" + b"N0" * 50_000), max_instructions=100_000)


@pytest.mark.parametrize("protocol", range(6))
def test_looking_ahead_counts_tensors_exactly_and_never_too_many_instructions(monkeypatch, protocol):
    strings = ["Q" * size for size in (1, 255, 256, 400, 70_000 if protocol else 0)]
    torch.save([strings, 81, 2**70, 0.5, TENSORS], saved := io.BytesIO(), pickle_protocol=protocol)
    data = records_of(saved)["data.pkl"]
    instructions, stream = len(list(pickletools.genops(data))), io.BytesIO(data + b"Q" * 100)
    monkeypatch.setattr(lookahead, "CHUNK_BYTES", 300)
    monkeypatch.setattr(limits, "MAX_TENSORS", 40)
    look_ahead(stream, 0, 0, 0, instructions)
    assert stream.tell() == 0
    with pytest.raises(Unreadable, match="40 tensors"):
        look_ahead(stream, 0, 1, 0, instructions)


@pytest.mark.parametrize("pair", [b"N0", b"h\x01K\x01", b"j....0", b"G........r...."])
@pytest.mark.parametrize("count", [5119, 5120, 5121, 5122])
def test_looking_ahead_is_at_most_one_run_short_in_any_form(pair, count):
    look_ahead(io.BytesIO(pair * count + b"."), 0, 0, 0, 2 * count)
    with pytest.raises(Unreadable, match="instructions"):
        look_ahead(io.BytesIO(pair * count + b"."), 0, 0, 0, 2 * count - 1024)


def test_looking_ahead_loses_no_instructions_between_chunks(monkeypatch):
    monkeypatch.setattr(lookahead, "CHUNK_BYTES", 5000)
    with pytest.raises(Unreadable, match="instructions"):
        look_ahead(io.BytesIO(b"M.." * 100_000), 0, 0, 0, 98_900)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_sound_pickle_reads_on_after_the_look_ahead(tmp_path, monkeypatch, compression):
    torch.save([list(range(20_000)), "x" * 2**17, TENSORS], saved := io.BytesIO())
    monkeypatch.setattr(unpickler, "_LOOK_AHEAD_AT", 2**14)
    monkeypatch.setattr(lookahead, "CHUNK_BYTES", 5000)
    monkeypatch.setattr(limits, "MAX_PICKLE_BYTES", 100_000)  # of which the long string is no part
    path = write_zip(tmp_path / "file", records_of(saved), compression)
    assert memleak.inspect_checkpoint(path).metrics["tensor_bytes"] == 160


def test_running_out_of_memory_is_one_line(tmp_path, monkeypatch):
    torch.save(TENSORS, tmp_path / "file")
    monkeypatch.setattr(inspection, "judge", lambda *_: bytes(2**62))
    assert "not enough memory" in refusal(tmp_path / "file")
