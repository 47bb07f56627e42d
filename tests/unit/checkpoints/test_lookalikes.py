import bz2
import gzip
import io
import lzma
import pickle
import tarfile
import zipfile

import pytest
import torch
from checkpoint.samples import run
from safetensors.torch import save

import memleak
from memleak.checkpoints.saves import with_saved_checkpoints
from memleak.model.results import Result
from memleak.settings import Settings


def saved(**options):
    torch.save(torch.ones(4), buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def tar_of(name, mode):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        archive.addfile(tarfile.TarInfo(name))
    return buffer.getvalue()


def zip_of(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, "")
    return buffer.getvalue()


ZIP = saved()
ALIKE = {
    "last.pt.gz": (gzip.compress(ZIP), "unpack it"),
    "last.safetensors.zst": (b"\x28\xb5\x2f\xfd" + bytes(20), "unpack it"),
    "step1": (gzip.compress(ZIP), "unpack it"),
    "step2.bz2": (bz2.compress(saved(_use_new_zipfile_serialization=False)), "unpack it"),
    "step3.xz": (lzma.compress(save({"w": torch.ones(4)})), "unpack it"),
    "run.tar": (tar_of("run/last.ckpt", "w"), "unpack it"),
    "run.tgz": (tar_of("run/pytorch_model.bin", "w:gz"), "unpack it"),
    "run.zip": (zip_of("run/last.pth"), "unpack it"),
    "plain.pt": (pickle.dumps({"a": 1}), "plain pickle"),
    "llama.gguf": (b"GGUF" + bytes(20), "not a torch or safetensors checkpoint"),
    "model.bin": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "good.pt").write_bytes(ZIP)
    return tmp_path / "in"


@pytest.mark.parametrize("name", ALIKE)
def test_it_is_named_wherever_a_folder_is_inspected(folder, name):
    data, cause = ALIKE[name]
    (folder / name).write_bytes(data)
    code, (good, unread), shown = run("inspect", folder)
    assert (code, good["verdict"], unread["verdict"]) == (0, "pass", "skipped")
    assert unread["name"] == str(folder / name) and cause in unread["reason"] and name in shown
    assert memleak.inspect_checkpoint(folder).notes[-1] == f"{folder / name}: {unread['reason']}"
    result, doubts = with_saved_checkpoints(Result("train", "pass"), folder, Settings())
    assert (result.notes[-1], doubts) == (f"{name}: {unread['reason']}", [])
    (folder / "good.pt").unlink()
    code, (result,), _ = run("inspect", folder)
    assert code == 2 and name in result["reason"] and cause in result["reason"]


def test_compact_copies_it_and_says_so(folder, tmp_path):
    (folder / "last.pt.gz").write_bytes(data := gzip.compress(ZIP))
    code, results, _ = run("compact", folder, tmp_path / "out")
    assert (code, [result["verdict"] for result in results]) == (0, ["pass", "skipped"])
    assert (tmp_path / "out" / "last.pt.gz").read_bytes() == data


def test_a_link_is_named_only_if_it_leads_to_other_checkpoints(folder, tmp_path):
    (tmp_path / "old.pt").write_bytes(ZIP)
    (folder / "earlier").symlink_to(tmp_path)
    (folder / "latest").symlink_to(folder)
    assert [result["name"] for result in run("inspect", folder)[1][1:]] == [str(folder / "earlier")]


def test_other_archives_are_not_named(folder):
    (folder / "train.log.gz").write_bytes(gzip.compress(b"saved last.pt\n"))
    (folder / "cut.gz").write_bytes(gzip.compress(ZIP)[:12])
    (folder / "images.tar").write_bytes(tar_of("cat.jpg", "w"))
    (folder / "code.zip").write_bytes(zip_of("train.py"))
    assert len(run("inspect", folder)[1]) == 1
