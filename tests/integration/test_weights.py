"""`memleak weights`, held against what transformers itself saves."""

import json
import os
import sys

import pytest
from click.testing import CliRunner
from safetensors import SafetensorError, safe_open
from support import files_in, needs_emulator, write
from support import memleak as command

from memleak.cli import main
from memleak.weights import making

LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = {"model_type": "llama", "vocab_size": 100, **LAYERS}
CONFIGS = {
    "LlamaForCausalLM": LLAMA | {"tie_word_embeddings": True, "torch_dtype": "bfloat16"},
    "MixtralForCausalLM": LLAMA | {"model_type": "mixtral", "num_key_value_heads": 2},  # saved unfused
    "BertForMaskedLM": LLAMA | {"model_type": "bert"},
    "BertForTokenClassification": LLAMA
    | {"model_type": "bert", "architectures": ["BertForTokenClassification"]},
    "T5ForConditionalGeneration": {
        "model_type": "t5",
        "vocab_size": 100,
        "d_model": 16,
        "d_ff": 16,
        "num_layers": 1,
    },
    "ResNetModel": {"model_type": "resnet", "hidden_sizes": [8], "depths": [1]},  # with counts in its buffers
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "source/config.json", json.dumps(LLAMA))


def weights(*arguments):
    return CliRunner().invoke(main, ["weights", *map(str, arguments)])


def described(path):
    data = path.read_bytes()
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return {name: (entry.get("dtype"), entry.get("shape")) for name, entry in header.items()}


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_the_header_is_that_of_a_real_save(tmp_path, name):
    import transformers

    done = weights(write(tmp_path / "any.json", json.dumps(CONFIGS[name])), "made")
    assert done.exit_code == 0 and name in done.output, done.output
    config = transformers.AutoConfig.from_pretrained("made")
    getattr(transformers, name)._from_config(config).save_pretrained("real")
    made, real = tmp_path / "made/model.safetensors", tmp_path / "real/model.safetensors"
    assert described(made) == described(real)
    with pytest.raises(SafetensorError):  # nothing can take it for real weights
        safe_open(made, "pt")


@pytest.mark.slow
@needs_emulator
def test_the_emulator_loads_every_tensor_in_the_type_that_was_asked_for(tmp_path):
    write(
        tmp_path / "source/config.json",
        json.dumps(CONFIGS["MixtralForCausalLM"] | {"torch_dtype": "float32"}),
    )
    assert weights("source", "made", "--dtype", "bfloat16").exit_code == 0
    script = """
        import torch
        from transformers import AutoModelForCausalLM

        options = {"output_loading_info": True, "use_kernels": False}
        model, report = AutoModelForCausalLM.from_pretrained("made", **options)
        assert not any(report.values()) and model.cuda().dtype == torch.bfloat16, report
    """
    done = command(
        "emulate", "--gpu", "t4", sys.executable, write(tmp_path / "load.py", script), cwd=tmp_path
    )
    assert done.code == 0, done.err


@pytest.mark.slow
def test_only_the_small_files_are_copied_and_a_folder_can_get_its_own_weights(tmp_path):
    for name in ("tokenizer.json", "tokenizer.model", "notes.txt", "modeling.py"):
        write(tmp_path / "source" / name, name)
    before = set(os.listdir("source"))
    assert weights("source", "source").exit_code == 0
    assert set(os.listdir("source")) == before | {"model.safetensors"}
    write(tmp_path / "source/model.safetensors.index.json", "{}")
    assert weights("source", "deep/made").exit_code == 0
    assert sorted(os.listdir("deep/made")) == [
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer.model",
    ]
    assert os.listdir("deep") == ["made"]


@pytest.mark.slow
def test_the_hub_is_asked_for_small_files_alone(tmp_path, monkeypatch):
    from huggingface_hub.utils import filter_repo_objects

    small = ["config.json", "tokenizer.json"]
    large = [
        "model.safetensors",
        "model.safetensors.index.json",
        "pytorch_model.bin",
        "original/tokenizer.model",
    ]

    def download(name, **patterns):
        if name != "someone/model":
            raise OSError("Not found.")
        assert list(filter_repo_objects(small + large, **patterns)) == small
        return tmp_path / "source"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert weights("someone/model", "made").exit_code == 0
    done = weights("someone/other", "other")
    assert done.exit_code == 2 and "did not give a model" in done.output and not os.path.exists("other")


def assert_refused(tmp_path, arguments, message):
    before = files_in(tmp_path)
    done = weights(*arguments)
    assert done.exit_code == 2 and message in done.output, done.output
    assert files_in(tmp_path) == before


@pytest.mark.parametrize(
    ("present", "arguments", "message"),
    [
        ("made/model.safetensors", ["source", "made"], "already has weights"),
        ("made/pytorch_model.bin", ["source", "made"], "already has weights"),
        ("made/config.json", ["source", "made"], "would have to change"),
        ("made", ["source", "made"], "not a folder"),
        ("other", ["source", "source", "--dtype", "float16"], "would have to change"),
        ("other", ["source", "made", "--dtype", "int4"], "'int4' is not one of"),
        ("other", ["other", "made"], "not JSON"),
        ("other", ["missing.json", "made"], "There is no file"),
        ("other", ["./missing/model", "made"], "There is no file or folder"),
        ("empty/other", ["empty", "made"], "has no config.json"),
    ],
)
def test_bad_arguments_change_nothing(tmp_path, present, arguments, message):
    write(tmp_path / present, "precious")
    assert_refused(tmp_path, arguments, message)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ([], "not a model's config"),
        ({}, "no model_type"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "runs no code"),
        (LLAMA | {"quantization_config": {"quant_method": "awq"}}, "quantized"),
        (LLAMA | {"hidden_size": "wide"}, "cannot build a model"),
    ],
)
def test_a_bad_config_is_explained(tmp_path, config, message):
    assert_refused(tmp_path, [write(tmp_path / "bad.json", json.dumps(config)), "made"], message)


def test_without_transformers_it_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setattr(making, "find_spec", lambda _: None)
    assert_refused(tmp_path, ["source", "made"], "pip install transformers")


def test_a_name_that_is_taken_meanwhile_undoes_the_rest(tmp_path):
    write(tmp_path / "made/model.safetensors", "precious")
    with pytest.raises(FileExistsError):
        making._publish(tmp_path / "made", {"config.json": b"{}", "model.safetensors": b""})
    assert [path.read_text() for path in (tmp_path / "made").iterdir()] == ["precious"]
