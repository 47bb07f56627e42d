import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
from checkpoint import samples
from checkpoint.samples import Holder, Tagged, Wrapper, sliced
from safetensors.torch import save_file

import memleak
from memleak.checkpoints import streams

PUBLIC = Path(__file__).parents[4] / "shared" / "data" / "checkpoints"


def sizes(path):
    metrics = memleak.inspect_checkpoint(path).metrics
    return metrics["tensor_bytes"], metrics["wasted_bytes"]


def saved_sizes(state, tmp_path, **options):
    torch.save(state, tmp_path / "state", **options)
    return sizes(tmp_path / "state")


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="the public checkpoints are not here")
@pytest.mark.parametrize(
    ("name", "tensor_bytes"),
    [
        ("lpips_v0.0_alex.pth", 4608),
        ("lpips_v0.1_alex.pth", 4608),
        ("facenet_pnet.pt", 26528),
        ("gopickle_float32_proto1.pt", 16),
        ("gopickle_float32_proto4.pt", 16),
        ("gopickle_float32_proto2_zip.pt", 16),
        ("gopickle_float32_proto5_zip.pt", 16),
        ("candle_fortran_tensor_3d.pth", 192),
        ("candle_test_with_key.pt", 64),
        ("candle_jfk-codes.safetensors", 13248),
    ],
)
def test_public_checkpoints(name, tensor_bytes, tmp_path):
    assert sizes(PUBLIC / name) == (tensor_bytes, 0)
    assert samples.run("compact", PUBLIC / name, tmp_path / "again")[0] == 0
    assert sizes(tmp_path / "again") == (tensor_bytes, 0)


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("is_zip", [True, False])
def test_every_protocol_of_both_formats(tmp_path, protocol, is_zip):
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip}
    assert saved_sizes(sliced(), tmp_path, **options) == (1024, 255 * 1024)
    result = memleak.inspect_checkpoint(tmp_path / "state")
    assert result.metrics["file_bytes"] == (tmp_path / "state").stat().st_size
    assert result.findings[0].retainers[0].startswith("model.row (float32, shape [256])")


def test_zip_without_checksums(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        assert saved_sizes(sliced(), tmp_path) == (1024, 255 * 1024)
    finally:
        torch.serialization.set_crc32_options(True)
    assert samples.run("compact", tmp_path / "state", tmp_path / "out")[0] == 0


def test_zip64_is_measured_without_reading_its_data(tmp_path, monkeypatch):
    side, read, pread = 40_000, [], streams.os.pread
    with torch.serialization.skip_data():  # leaves a hole in the file, and the memory untouched
        storage = torch.UntypedStorage.from_file(str(tmp_path / "backing"), True, 4 * side * side)
        column = torch.empty(0).set_(storage, 5, (side,), (side,))
        torch.save({"column": column, "after": torch.ones(4)}, tmp_path / "huge.pt")
    monkeypatch.setattr(streams.os, "pread", lambda *args: read.append(args[1]) or pread(*args))
    assert sizes(tmp_path / "huge.pt") == (4 * side + 16, 4 * side * (side - 1))
    assert sum(read) < 100_000


def test_zip_compressed_by_another_tool(tmp_path):
    torch.save(sliced(), tmp_path / "plain")
    path = samples.write_zip(
        tmp_path / "packed", samples.records_of(tmp_path / "plain"), zipfile.ZIP_DEFLATED
    )
    assert sizes(path) == (1024, 255 * 1024)


def test_record_that_no_tensor_names_is_waste(tmp_path):
    torch.save(torch.ones(4), tmp_path / "plain")
    records = samples.records_of(tmp_path / "plain") | {"data/9": bytes(100_000)}
    result = memleak.inspect_checkpoint(samples.write_zip(tmp_path / "extra", records))
    assert result.metrics["wasted_bytes"] == 100_000
    assert "storage 9 (97.66 KiB) belongs to no tensor" in result.findings[0].retainers


def test_legacy_module_with_its_source(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 2))
    assert saved_sizes(model, tmp_path, _use_new_zipfile_serialization=False) == (40, 0)


def test_safetensors_whatever_its_suffix(tmp_path):
    tensors = {
        "half": torch.ones(3, 4, dtype=torch.bfloat16),
        "mask": torch.ones(5, dtype=torch.bool),
        "fp8": torch.ones(6).to(torch.float8_e5m2),
        "scalar": torch.tensor(1),
        "empty": torch.ones(0, 3),
    }
    save_file(tensors, tmp_path / "weights.pt", metadata={"format": "pt"})
    assert sizes(tmp_path / "weights.pt") == (24 + 5 + 6 + 8, 0)


def test_every_dtype_of_the_safetensors_library(tmp_path):
    def file_of(code, nbytes):
        header = json.dumps({"w": {"dtype": code, "shape": [8], "data_offsets": [0, nbytes]}}).encode()
        return len(header).to_bytes(8, "little") + header + bytes(nbytes)

    with pytest.raises(safetensors.SafetensorError) as refusal:
        safetensors.deserialize(file_of("NONE", 8))
    codes = re.findall(r"`(\w+)`", str(refusal.value).partition("expected one of")[2])
    assert {"BOOL", "F8_E4M3", "U64"} <= set(codes)
    for code in codes:
        bits = 8 if code == "BOOL" else int(re.search(r"\d+", code)[0])
        safetensors.deserialize(data := file_of(code, bits))  # so the library agrees with the size
        (tmp_path / code).write_bytes(data)
        assert sizes(tmp_path / code) == (bits, 0)


FLOAT8 = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")


@pytest.mark.parametrize(
    "name", [*(f"float8_{kind}" for kind in FLOAT8), "float4_e2m1fn_x2", "complex64", "uint16", "bool"]
)
def test_safetensors_dtypes_have_torch_s_names(tmp_path, name):
    if not hasattr(torch, name):
        pytest.skip(f"this torch has no {name}")
    save_file({"w": torch.zeros(16, dtype=torch.uint8).view(getattr(torch, name))}, tmp_path / "file")
    assert memleak.inspect_checkpoint(tmp_path / "file").tables[0].rows[0][:2] == ["w", name]


def test_gap_in_safetensors_is_waste(tmp_path):
    header = json.dumps({"w": {"dtype": "F32", "shape": [2], "data_offsets": [8, 16]}}).encode()
    (tmp_path / "gaps").write_bytes(len(header).to_bytes(8, "little") + header + bytes(20))
    assert sizes(tmp_path / "gaps") == (8, 12)
    samples.run("compact", tmp_path / "gaps", tmp_path / "out")
    assert sizes(tmp_path / "out") == (8, 0)


def _tagged():
    tensor = torch.ones(100)[:10].as_subclass(Tagged)
    tensor.extra = torch.ones(50)[:5]
    return tensor


def _tied():
    weight = torch.ones(100)
    return {"embed": weight, "head": weight.detach(), "turned": weight.view(10, 10).t()}


def _cyclic():
    state = {"w": torch.ones(100)[:10]}
    state["self"] = [state]
    return state


def _storage_and_view():
    base = torch.ones(100, dtype=torch.uint8)
    return [base[:1], base.untyped_storage()]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (_tied, (400, 0)),
        (_tagged, (60, 540)),
        (_cyclic, (40, 360)),
        (_storage_and_view, (100, 0)),
        (lambda: Wrapper(torch.ones(100)[:10]), (40, 360)),
        (lambda: Holder({torch.ones(100)[:10]: {torch.ones(2)}}), (48, 360)),
        (lambda: torch.nn.Parameter(torch.ones(100)[::2]), (200, 200)),
        (lambda: torch.ones(100, dtype=torch.uint32)[:10], (40, 360)),
        (lambda: torch.ones(100, dtype=torch.complex128)[:10], (160, 1440)),
        (lambda: torch.ones(100)[:0], (0, 400)),
        (lambda: torch.ones(100, device="meta"), (0, 0)),
        (lambda: torch.eye(4).to_sparse(), (2 * 4 * 8 + 4 * 4, 0)),
        (lambda: torch.eye(4).to_sparse_csr().clone(), (5 * 8 + 4 * 8 + 4 * 4, 0)),
        (
            lambda: torch.sparse_csr_tensor(torch.arange(5), torch.arange(8)[:4], torch.ones(4), (4, 4)),
            (5 * 8 + 4 * 8 + 4 * 4, 4 * 8),
        ),
        (lambda: samples.quantised()[:2], (32, 62 * 16)),
        (lambda: torch.quantize_per_tensor(torch.rand(10), 0.1, 0, torch.quint4x2), (5, 0)),
        (lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]), (20 + 3 * 16, 0)),
        (
            lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
            (20 + 24, 0),
        ),
    ],
)
def test_kinds_of_tensor(tmp_path, make, expected):
    assert saved_sizes(make(), tmp_path) == expected


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_numpy_arrays_are_shown_and_not_read(tmp_path, protocol, monkeypatch):
    state = {"replay": np.zeros(2**19), "w": torch.ones(4)}
    torch.save(state, tmp_path / "state", pickle_protocol=protocol)
    read, pread = [], streams.os.pread
    monkeypatch.setattr(streams.os, "pread", lambda *args: read.append(args[1]) or pread(*args))
    result = memleak.inspect_checkpoint(tmp_path / "state")
    assert result.metrics["tensor_bytes"] == 16
    assert result.tables[0].rows[0] == ["replay", "numpy", 1, 2**22, 0]
    assert "4 MiB is NumPy arrays" in result.notes[0]
    assert sum(read) < 200_000


def test_nothing_is_imported_or_called(tmp_path):
    torch.save(
        {"w": Holder(torch.ones(4)), "trap": samples.Marker(tmp_path / "ran"), "a": np.ones(2)},
        tmp_path / "in",
    )
    script = """
import sys
from memleak.cli import main
for args in (["inspect", "in", "--duplicates"], ["compact", "in", "out"]):
    try:
        main(args)
    except SystemExit as stop:
        assert stop.code == 0
print("imported:", sorted({"torch", "numpy", "checkpoint"} & set(sys.modules)))
"""
    shown = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert shown.stdout.endswith("imported: []\n")
    assert not (tmp_path / "ran").exists()
