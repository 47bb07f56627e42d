"""A program under `watch` computes, compiles and writes the same as without it."""

import json
import sys

import pytest
from support import WORKLOADS, measured, memleak, only_finding, run, write

SCRIPT = WORKLOADS / "observes_itself.py"
EAGER = [
    "pickling_and_copying",
    "fused_inference",
    "generators",
    "heap_search",
    "torchscript",
    "fx",
    "signals",
]
COMPILED = ["fullgraph", "compiled_module", "compiled_optimizer", "aot_eager", "cond", "export"]
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("programs", "flags"),
    [
        pytest.param([*EAGER, "fullgraph", "ending"], [], id="eager"),
        pytest.param(COMPILED, [], id="compiled", marks=slow),
        pytest.param(["by-hand", "fullgraph", "generators"], [], id="by hand", marks=slow),
        pytest.param(["fullgraph", "compiled_module"], ["--step-on", "Linear"], id="step-on", marks=slow),
        pytest.param([*EAGER, *COMPILED], ["--breakdown"], id="breakdown", marks=slow),
        pytest.param(["workers", "spawn"], [], id="children", marks=slow),
    ],
)
def test_the_program_sees_no_difference(tmp_path, programs, flags):
    bare = run([sys.executable, SCRIPT, *programs])
    watched = memleak("watch", "--json", tmp_path / "out.json", *flags, SCRIPT, *programs)
    assert len(bare.out.splitlines()) == len(set(programs) - {"by-hand"}), bare.err
    assert watched.out.splitlines() == bare.out.splitlines(), watched.err
    assert "Measuring stops" not in watched.err
    assert (
        flags[:1] == ["--step-on"]
        or json.loads((tmp_path / "out.json").read_text())["results"][0]["steps"] > 40
    )


@slow
@pytest.mark.parametrize("program", ["fullgraph", "compiled_optimizer", "aot_eager", "torchscript"])
def test_the_steps_of_compiled_code_are_still_counted(program):
    result = measured("watch", "--warmup", 0, SCRIPT, program).result
    assert (result["steps"], result["counted"]) == (48, "optimizer steps")


@slow
def test_without_a_compiler_the_steps_are_found_too(tmp_path):
    environment = {"CXX": "false", "MEMLEAK_CACHE_DIR": str(tmp_path)}
    result = measured("watch", "--warmup", 0, SCRIPT, "generators", env=environment).result
    assert (result["steps"], result["probe"], only_finding(result)["per_step"]) == (48, "python", 40)


@slow
def test_a_data_set_of_tensors_is_summed_up_and_does_not_hide_the_holder(tmp_path):
    script = """
        import memleak, torch
        data, kept = [torch.ones(2) for _ in range(50_000)], []
        for step in range(100):
            kept.append(torch.ones(100))
            data[step] = torch.ones(2)
            memleak.step()
    """
    result = measured("watch", "--breakdown", write(tmp_path / "many.py", script)).result
    assert only_finding(result)["retainers"][0].startswith("kept (list")
    by_line = {site["line"]: site["bytes"] for site in result["breakdown"]["sites"] if site["bytes"]}
    assert by_line == {2: 8 * 49_901, 4: 400 * 100, 5: 8 * 100}


def test_the_collector_is_as_the_script_set_it_once_torch_is_imported(tmp_path):
    script = """
        import gc, memleak
        gc.set_threshold(900)
        import torch._dynamo
        print(gc.get_threshold()[0])
        for _ in range(40):
            memleak.step()
    """
    assert memleak("watch", write(tmp_path / "train.py", script)).out == "900\n"
