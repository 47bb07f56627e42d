"""What the emulator does for libraries other than torch. `make libraries` runs the real ones."""

import ctypes
import json
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from support import memleak as command
from support import write

import memleak
from memleak.emulator import deepspeed_kernels
from memleak.emulator.notes import Omission, read_omissions

pytestmark = pytest.mark.emulator
runtime = ctypes.CDLL(None)


def allocate_managed(size):
    address = ctypes.c_void_p()
    assert runtime.cudaMallocManaged(ctypes.byref(address), ctypes.c_size_t(size), 1) == 0
    return address


def test_managed_memory_is_counted_apart_and_may_exceed_the_card():
    free, total = torch.cuda.mem_get_info()
    held = allocate_managed(2 * total)
    try:
        result = memleak.check(lambda: torch.ones(4, device="cuda"), steps=32)
        assert free - torch.cuda.mem_get_info()[0] <= 2**21
    finally:
        runtime.cudaFree(held)
    assert result.verdict == "pass"
    assert (result.metrics["managed_bytes"], result.metrics["peak_bytes"]) == (2 * total, 16)


def test_managed_memory_that_grows_is_a_finding_with_its_line():
    kept = []

    def step():
        torch.ones(4, device="cuda")
        kept.append(allocate_managed(4096))

    result = memleak.check(step, steps=64)
    for address in kept:
        runtime.cudaFree(address)
    (finding,) = result.findings
    assert finding.message.startswith("Managed memory on cuda:0") and finding.per_step == 4096
    line = allocate_managed.__code__.co_firstlineno + 2
    assert any(f"test_libraries.py:{line}. It counts as managed_bytes" in note for note in result.notes)
    assert finding.sites[0].line == line


@pytest.mark.parametrize(("decouples", "optimizer"), [(0, torch.optim.Adam), (1, torch.optim.AdamW)])
def test_the_stand_in_for_deepspeeds_adam_steps_as_torch_does_and_allocates_nothing(decouples, optimizer):
    deepspeed_kernels.adapt(module := ModuleType("fused_adam"))
    update = module.FusedAdamBuilder().load().multi_tensor_adam
    expected = torch.randn(50, requires_grad=True)
    reference = optimizer([expected], lr=0.1, weight_decay=0.3)
    state = [[expected.detach().cuda()], *([torch.zeros(50, device="cuda")] for _ in range(2))]
    for step in (1, 2, 3):
        expected.grad = torch.randn(50)
        reference.step()
        grad = expected.grad.cuda()
        with memleak.measure("cuda") as usage:
            update(2048, None, [[grad], *state], 0.1, 0.9, 0.999, 1e-8, step, decouples, 1, 0.3)
        assert usage.peak_bytes == 0
    torch.testing.assert_close(state[0][0].cpu(), expected.detach())


def test_a_kernel_in_python_that_launches_through_ctypes_gets_the_values_of_its_cpu_kernel():
    library, before = torch.library.Library("bitsandbytes", "FRAGMENT"), read_omissions()
    library.define("doubled_for_a_test(Tensor values) -> Tensor")
    values = torch.arange(4.0, device="cuda")  # between the definition and the kernels, as in bitsandbytes

    def on_card(values):
        runtime.cuLaunchKernel(b"doubled")
        return torch.empty_like(values)

    library.impl("doubled_for_a_test", on_card, "CUDA")
    library.impl("doubled_for_a_test", lambda values: 2 * values, "CompositeExplicitAutograd")
    runtime.memleak_emulator_wrap_kernels()
    assert torch.ops.bitsandbytes.doubled_for_a_test(values).tolist() == [0, 2, 4, 6]
    assert not read_omissions() - before


def test_a_safetensors_header_loads_without_its_data_but_a_damaged_file_does_not(tmp_path):
    path, before = tmp_path / "model.safetensors", read_omissions()
    save_file({"weight": torch.ones(3, 5, dtype=torch.bfloat16)}, path)
    whole = path.read_bytes()
    assert load_file(path, device="cuda")["weight"].sum().item() == 15 and not read_omissions() - before
    path.write_bytes(whole[:-1])
    with pytest.raises(SafetensorError):
        load_file(path)
    path.write_bytes(whole[:-30])
    weight = load_file(path, device="cuda")["weight"]
    assert (weight.shape, weight.dtype, weight.is_cuda) == ((3, 5), torch.bfloat16, True)
    assert {kind for kind, _ in read_omissions() - before} == {Omission.UNKNOWN_READ}


@pytest.mark.slow
def test_transformers_loads_a_model_too_large_for_the_host_from_headers(tmp_path):
    script = """
        import json, pathlib, resource, torch
        from transformers import AutoModelForCausalLM, LlamaConfig

        config = LlamaConfig(hidden_size=8192, intermediate_size=28672, num_hidden_layers=40,
                             num_attention_heads=64, num_key_value_heads=8, vocab_size=128256)
        config.save_pretrained(".")
        with torch.device("meta"):
            tensors = AutoModelForCausalLM.from_config(config).state_dict()
        header, end = {"__metadata__": {"format": "pt"}}, 0
        for name, tensor in tensors.items():
            start, end = end, end + 2 * tensor.numel()
            header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        pathlib.Path("model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)

        options = {"dtype": torch.bfloat16, "use_kernels": False}  # which would be downloaded
        model = AutoModelForCausalLM.from_pretrained(".", device_map="cuda", **options)
        on_host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(json.dumps([end, torch.cuda.memory_allocated(), on_host]))
    """
    done = command("emulate", sys.executable, write(tmp_path / "load.py", script), cwd=tmp_path)
    assert done.code == 0, done.err
    weights, on_card, on_host = json.loads(done.out)
    assert weights > 70e9 and on_card == pytest.approx(weights, rel=1e-4) and on_host < 3 * 2**30
    assert "have only their header" in done.err


@pytest.mark.slow
@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_trl_takes_steps_on_a_model_that_is_too_large_to_compute(tmp_path, method):
    pytest.importorskip("trl")
    script = Path(__file__).parents[3] / "upstream/examples/trl_trainers.py"
    done = command(
        "emulate",
        "--gpu",
        "h100",
        "--gpus",
        1,
        sys.executable,
        script,
        method,
        "--checkpointing",
        "--steps",
        2,
        cwd=tmp_path,
    )
    assert done.code == 0 and "operations are skipped" in done.err, done.err
    assert "takes a shape" not in done.err and "reads a value" not in done.err
    assert ("made-up indices" in done.err) == (method == "grpo")
    assert method != "grpo" or "'completions/clipped_ratio': '1'" in done.out  # none ended early
