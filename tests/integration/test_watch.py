"""`memleak watch` on a script that knows nothing of it."""

import json
import sys

import pytest
from support import WORKLOADS, measured, memleak, only_finding, run, write

SCRIPT = WORKLOADS / "training_script.py"


def watch(*habits, flags=(), **options):
    return measured("watch", "--warmup", 0, *flags, SCRIPT, *habits, **options)


def assert_is_the_planted_leak(result, per_step=12004):
    finding = only_finding(result)
    assert finding["per_step"] == per_step
    assert finding["sites"][0]["source"] == "kept.append(torch.zeros(3001))"
    assert "kept (list" in finding["retainers"][0]


def test_the_script_runs_as_it_would_alone_and_epochs_raise_no_alarm(tmp_path):
    bare = run([sys.executable, SCRIPT, "--steps", "x"])
    watched = memleak("watch", "--json", tmp_path / "out.json", SCRIPT, "--steps", "x")
    assert (watched.code, watched.out) == (0, bare.out) and bare.out.startswith("__main__")
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert (result["steps"], result["counted"]) == (175, "optimizer steps")


@pytest.mark.parametrize("habit", ["in-backward", "fork", "compile"])
@pytest.mark.slow
def test_a_leak_is_found_with_one_step_per_forward_call(habit):
    done = watch(habit, "leak")
    assert (done.code, done.result["steps"]) == (1, 180)
    assert_is_the_planted_leak(done.result)


@pytest.mark.slow
def test_spawned_loader_workers_run():
    done = watch("spawn")
    assert (done.result["steps"], done.result["verdict"]) == (180, "pass") and "__main__" in done.err


def test_steps_stops_the_script():
    done = watch("leak", flags=["--steps", 40])
    assert (done.result["steps"], done.result["counted"]) == (
        40,
        "optimizer steps",
    ) and "__main__" not in done.err


@pytest.mark.parametrize("habit", ["ctrl-c", "oom"])
@pytest.mark.slow
def test_an_interrupted_or_exhausted_script_is_still_diagnosed(habit):
    done = watch(habit, "leak")
    result = done.result
    assert (done.code, result["steps"]) == (1, 170)
    if habit == "oom":  # for which the leak is far too small to be the cause
        shortage = result["findings"].pop(0)
        assert (shortage["kind"], shortage["value"], shortage["cause"]) == (
            "out_of_memory",
            2**60,
            "large_input",
        )
    assert_is_the_planted_leak(result)


@pytest.mark.parametrize(
    ("habit", "cause"), [("raise", "raised ValueError"), ("exit", "sys.exit(7)"), ("hang", "timed out")]
)
@pytest.mark.slow
def test_the_scripts_failure_is_its_own(habit, cause):
    done = watch(habit, flags=["--timeout", 12] if habit == "hang" else [])
    assert (done.code, done.result["verdict"], done.result["steps"]) == (3, "error", 170)
    assert cause in done.result["reason"]
    assert "in misbehave" in done.result["traceback"] and "memleak/agent" not in done.result["traceback"]


def test_steps_can_be_marked_by_hand():
    result = watch("by-hand", "leak").result
    assert (result["steps"], result["counted"]) == (90, "calls of memleak.step()")
    assert_is_the_planted_leak(result, per_step=24008)


@pytest.mark.parametrize(
    ("name", "steps"), [("train_batch", 180), ("Head", 260), ("torch.nn.functional:mse_loss", 180)]
)
@pytest.mark.slow
def test_step_on_picks_a_function_or_a_module(name, steps):
    result = watch(flags=["--step-on", name]).result
    assert (result["steps"], result["counted"]) == (steps, f"calls of {name}")


def test_inference_counts_the_outermost_model_and_runs_as_a_module(tmp_path):
    write(
        tmp_path / "serving" / "__main__.py",
        """
        import torch
        from torch import nn
        nn.Linear(2, 2)(torch.zeros(2))
        model, squash, answers = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), nn.Softmax(0), []
        with torch.inference_mode():
            for _ in range(100):
                answers.append(squash(model(torch.zeros(8))))
        """,
    )
    result = measured("watch", "-m", "serving", cwd=tmp_path).result
    finding = only_finding(result)
    assert (result["counted"], finding["per_step"]) == ("forward calls of Sequential", 32)
    assert finding["retainers"][0].startswith("answers (list, 100 items)")


def test_saved_checkpoints_are_inspected_wherever_the_script_goes(tmp_path):
    (tmp_path / "saves").mkdir()
    done = memleak("watch", "--checkpoints", "saves", "--json", "out.json", SCRIPT, "save", cwd=tmp_path)
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert (done.code, only_finding(result)["kind"], result["metrics"]["wasted_bytes"]) == (
        1,
        "checkpoint_bloat",
        399_960,
    )


@pytest.mark.parametrize(
    ("command", "arguments", "advice"),
    [
        ("watch", [], "`--gpu t4` before the target"),
        ("watch", ["--steps=50"], "--steps was passed to gpu.py"),
        ("run", [], "use `memleak watch`"),
    ],
)
def test_an_ordinary_mistake_in_the_command_gets_its_cure(tmp_path, command, arguments, advice):
    script = "import argparse, torch; argparse.ArgumentParser().parse_args(); torch.ones(1).cuda()"
    write(tmp_path / "gpu.py", script)
    done = measured(command, "gpu.py", *arguments, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    notes = done.result["notes"]
    assert done.code == 3 and advice in notes[0] and len(notes) == 1 + (command == "run")


def test_an_option_that_the_script_has_itself_is_not_misplaced(tmp_path):
    script = """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--steps")
        raise ValueError(parser.parse_args())
        """
    result = measured("watch", write(tmp_path / "own.py", script), "--steps", "5").result
    assert result["verdict"] == "error" and not any("was passed to" in note for note in result["notes"])


def test_the_input_of_the_call_that_is_under_way_is_no_holder(tmp_path):
    script = """
        import torch

        model, kept = torch.nn.Linear(256, 10).requires_grad_(False), []
        for _ in range(60):
            kept.append(model(torch.randn(64, 256)).argmax(1))
    """
    finding = only_finding(measured("watch", write(tmp_path / "infer.py", script)).result)
    assert finding["per_step"] == 512 and [path.split()[0] for path in finding["retainers"]] == ["kept"]


def test_a_script_without_steps_gets_no_verdict(tmp_path):
    done = measured("watch", write(tmp_path / "idle.py", "print('hello')\n"))
    assert (done.code, done.result["verdict"]) == (3, "inconclusive") and "--step-on" in done.result["reason"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["training_scirpt.py"], "Did you mean 'training_script.py'"),
        (["--step-on", "train_bacth", SCRIPT], "Did you mean 'train_batch'"),
    ],
)
def test_bad_usage_exits_2(arguments, message):
    done = memleak("watch", *arguments, cwd=WORKLOADS)
    assert done.code == 2 and message in done.err


@pytest.mark.slow
def test_its_own_memory_stays_bounded_over_a_million_steps(tmp_path):
    script = """
        import memleak, psutil, torch
        for step in range(1_000_000):
            memleak.step()
            if step == 20_000:
                before = psutil.Process().memory_info().rss
        assert psutil.Process().memory_info().rss - before < 4 * 2**20
    """
    result = measured("watch", write(tmp_path / "long.py", script)).result
    assert (result["verdict"], result["steps"]) == ("pass", 999_995)
    assert max(len(series["steps"]) for series in result["series"]) <= 4096


def test_the_name_of_a_function_does_not_hide_its_log(tmp_path):
    script = """
        import memleak, torch
        def run():
            history = []
            for step in range(600):
                history.append({"step": step, "loss": step / 7})
                memleak.step()
        run()
    """
    result = measured("watch", write(tmp_path / "log.py", script)).result
    assert result["verdict"] == "pass" and "run(): history" in result["notes"][0]


@pytest.mark.slow
def test_a_model_that_is_rebuilt_for_each_step_is_counted_and_its_cycle_named(tmp_path):
    script = """
        import torch
        class Store:
            def __init__(self, owner, **fields):
                self.owner = owner
                self.__dict__.update(fields)
        class Block(torch.nn.Identity):
            def __init__(self):
                super().__init__()
                self.store = Store(self, table=torch.ones(512))
        for _ in range(60):
            Block()(1)
    """
    result = measured("watch", write(tmp_path / "rebuilt.py", script)).result
    assert result["steps"] == 55 and ".owner" in only_finding(result)["retainers"][0]


@pytest.mark.slow
def test_layers_that_a_loop_calls_in_turn_are_one_step(tmp_path):
    script = """
        import torch
        layers = [torch.nn.Identity() for _ in range(6)]
        for _ in range(100):
            for layer in layers:
                layer(1)
    """
    result = measured("watch", write(tmp_path / "layers.py", script)).result
    assert (result["verdict"], result["steps"]) == ("pass", 100)  # the first pass is the warm-up
