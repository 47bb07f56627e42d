"""Child processes are followed, however they were started."""

import pytest
from support import WORKLOADS, measured, only_finding, write

SCRIPT = WORKLOADS / "families.py"
slow = pytest.mark.slow


def watch(*arguments):
    return measured("watch", SCRIPT, *arguments).result


def assert_is_the_datasets_cache(result):
    finding = only_finding(result)
    assert (
        finding["process"].startswith("DataLoader worker")
        and "1 more with the same finding" in finding["message"]
    )
    assert (finding["resource"], finding["per_step"]) == ("tensor", 2 * 12004)
    assert finding["sites"][0]["source"] == "self.decoded[index] = torch.zeros(3001)"
    assert "decoded (dict" in finding["retainers"][0]
    assert {series["process"] for series in result["series"]} == {None, finding["process"]}


@pytest.mark.parametrize("method", ["fork", *(pytest.param(m, marks=slow) for m in ("forkserver", "spawn"))])
def test_a_leak_in_loader_workers_is_one_finding_with_its_line(method):
    assert_is_the_datasets_cache(watch("loader", method))


@slow
def test_run_follows_them_too():
    assert_is_the_datasets_cache(measured("run", f"{SCRIPT}:scenario").result)


@slow
def test_workers_that_restart_each_epoch_are_no_leak():
    result = watch("restarted")
    assert result["verdict"] == "pass", result["reason"] or result["findings"]
    assert any("restarted regularly" in note for note in result["notes"])


@slow
def test_pages_that_are_copied_from_the_parent_are_told_apart():
    finding = only_finding(watch("copying", "list"))
    assert finding["resource"] == "copied" and "reference count" in finding["hint"]
    assert finding["per_step"] == pytest.approx(128 * 1057, rel=0.2)
    assert [site["source"] for site in finding["sites"]] == ["return len(self.texts[index])"]


@slow
def test_copied_pages_have_their_line_when_a_batch_is_too_large_to_trace_whole():
    finding = only_finding(watch("copying_in_large_batches"))
    assert [site["source"] for site in finding["sites"]] == ["return len(self.texts[index])"]


@slow
def test_the_same_data_in_an_array_passes():
    result = watch("copying", "array")
    assert result["verdict"] == "pass", result["reason"] or result["findings"]


@slow
def test_a_pool_worker_that_keeps_python_objects():
    finding = only_finding(watch("pool"))
    assert (finding["process"], finding["resource"]) == ("ForkPoolWorker-1", "python")
    assert finding["per_step"] == pytest.approx(20_000, rel=0.02)
    assert finding["sites"][0]["source"] == "kept.append(bytearray(20_000))"


def test_a_parent_without_steps_is_judged_by_its_worker():
    result = watch("server")
    finding = only_finding(result)
    assert (result["counted"], result["steps"]) == ("forward calls of Linear", 295)
    assert (finding["process"], finding["per_step"]) == ("Server", 12004)


@slow
def test_another_program_is_measured_from_outside():
    finding = only_finding(watch("program"))
    assert finding["process"].startswith("python") and finding["sites"] == []
    assert finding["per_step"] == pytest.approx(200_000, rel=0.1)


def test_a_pool_that_a_child_starts_late_is_no_doubt(tmp_path):
    """torch.compile's helper does that whenever it has finished its own imports."""
    script = """
        import subprocess, time, memleak, torch
        pool = "read _; sleep 60 & sleep 60 & echo started; read _; kill $(jobs -p)"
        helper = subprocess.Popen(["bash", "-c", pool], stdin=-1, stdout=-1, bufsize=0)
        for step in range(100):
            torch.zeros(8), time.sleep(0.01)
            if step == 80:
                helper.stdin.write(b"\\n")
                helper.stdout.readline()
            memleak.step()
    """
    result = measured("watch", write(tmp_path / "job.py", script)).result
    assert result["verdict"] == "pass", result["reason"]


@slow
def test_processes_that_pile_up_below_a_fork_server_are_a_leak(tmp_path):
    script = """
        import multiprocessing, time
        if __name__ == "__main__":
            import memleak, torch
            context = multiprocessing.get_context("forkserver")
            for step in range(45):
                context.Process(target=time.sleep, args=[600], daemon=True).start()
                memleak.step()
    """
    result = measured("watch", write(tmp_path / "job.py", script)).result
    assert ("process", 1) in [(one["resource"], one["per_step"]) for one in result["findings"]]


@pytest.mark.slow
def test_pages_that_the_parent_has_copied_are_not_held_against_its_worker(tmp_path):
    """torch's table of shared tensors fills at first, and its diagnosis touches every object."""
    job = """
    import torch

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 230

        def __getitem__(self, index):
            return torch.randn(8), torch.tensor(index), torch.ones(8)

    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    for batch, *_ in torch.utils.data.DataLoader(Rows(), num_workers=1):
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    """
    assert measured("watch", write(tmp_path / "job.py", job)).result["findings"] == []
