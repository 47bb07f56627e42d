"""Memory that does not grow and does not go: `retained_bytes`, `holders` and `memleak_freed`."""

import json

import pytest
from support import WORKLOADS, measured, only_finding, python

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(scope="module", params=DEVICES)
def results(request):
    return measured("run", "--device", request.param, WORKLOADS / "staying.py").by_function


@pytest.mark.parametrize("name", ["dropped", "freed_on_closing"])
def test_what_goes_with_the_workload_is_not_retained(results, name):
    assert (results[name]["verdict"], results[name]["metrics"]["retained_bytes"]) == ("pass", 0)
    assert results[name]["holders"] == []


def test_a_model_that_a_cache_pins_is_a_note_with_its_holder(results):
    result = results["pinned_by_a_cache"]
    assert (result["verdict"], result["metrics"]["retained_bytes"]) == ("pass", 2 * 2**20)
    assert any("2 MiB of tensors remained" in note and "Model.scale" in note for note in result["notes"])


def test_a_limit_makes_it_a_finding_with_its_line_and_holder(results):
    finding = only_finding(results["scratch"])
    assert finding["value"] == finding["sites"][0]["bytes"] == 12004
    assert finding["sites"][0]["source"].startswith('SCRATCH["last"] =')
    assert finding["retainers"][0].startswith("staying.SCRATCH")


def test_a_cache_with_no_bound_is_noted_though_its_keys_were_few(results):
    assert results["few_keys"]["verdict"] == "pass"
    assert any("MASKS" in note and "no bound" in note for note in results["few_keys"]["notes"])


@pytest.mark.parametrize("device", DEVICES)
def test_holders_names_what_was_allocated_before_memleak_was_imported(device):
    code = """
        import json, sys, torch

        device = sys.argv[1]
        model = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False, device=device) for _ in range(4)))
        optimizer = torch.optim.SGD(model.parameters())
        outputs = [torch.zeros(1024, device=device) for _ in range(10)]
        view = outputs[0][:2]
        del model

        def main():
            local = torch.zeros(512, device=device)
            import memleak
            return memleak.holders()

        result = main()
        print(json.dumps([result.device, result.metrics, [[one.path, one.bytes] for one in result.holders]]))
    """
    where, metrics, holders = python(code, device)
    assert where.startswith(device)
    assert metrics["resident_bytes"] == sum(size for _, size in holders) == 2**20 + 40_960 + 2048
    assert holders[0][0].startswith("optimizer") and holders[0][1] == 2**20
    assert holders[1][0].startswith("outputs")
    assert [size for path, size in holders if "local" in path] == [2048]


def test_holders_tells_a_graph_s_parameters_from_what_it_saved():
    code = """
        import json, torch, memleak

        spent = torch.nn.Linear(256, 256, bias=False)(torch.zeros(1, 256)).sum()
        spent.backward()
        waiting = torch.zeros(1, requires_grad=True).expand(4096).exp().sum()
        print(json.dumps([[one.path, one.bytes] for one in memleak.holders().holders]))
    """
    largest = [(path.split(" -> "), size) for path, size in python(code)[:2]]
    assert [(path[0], path[-1], size) for path, size in largest] == [
        ("spent", "parameters and gradients", 2 * 256 * 256 * 4),
        ("waiting", "saved tensors", 4096 * 4 + 4),
    ]


def test_the_freed_marker(pytester):
    pytester.makepyfile("""
        import pytest, torch

        pytestmark = pytest.mark.memleak_freed
        KEPT, RUNS = [], []

        @pytest.fixture
        def weights():
            return torch.zeros(5000)

        def test_locals_and_cycles_go(weights):
            RUNS.append(1)
            loop = [weights + 1]
            loop.append(loop)

        def test_the_body_ran_once():
            assert RUNS == [1]

        def test_kept():
            KEPT.append(torch.zeros(3001))

        @pytest.mark.memleak_freed(limit="12 KiB")
        def test_within_its_limit():
            KEPT.append(torch.zeros(3001))

        def test_replaced():
            KEPT.clear()
            KEPT.append(torch.zeros(3001))
    """)
    done = pytester.runpytest_subprocess(
        "--strict-markers", "--memleak-device=cpu", "--memleak-json=out.json"
    )
    done.assert_outcomes(passed=3, failed=2)
    results = json.loads((pytester.path / "out.json").read_text())["results"]
    failed = {result["name"].rpartition("::")[2]: result for result in results if result["findings"]}
    assert failed.keys() == {"test_kept", "test_replaced"}
    for finding in map(only_finding, failed.values()):
        assert (finding["metric"], finding["value"]) == ("retained_bytes", 12004)
        assert finding["sites"][0]["source"] == "KEPT.append(torch.zeros(3001))"
        assert ".KEPT (list" in finding["retainers"][0]


def test_a_tensor_is_found_in_a_large_collection_of_plain_data():
    code = """
    import json, memleak, torch

    class Row:
        table = torch.ones(1001)

        def __init__(self):
            self.fields = {"values": [1.5]}

    rows, records = [Row() for _ in range(500)], [{"id": [number]} for number in range(25_000)]
    records[20_000]["id"].append(torch.ones(2001))
    del Row
    print(json.dumps([[one.path.partition(" ")[0], one.bytes] for one in memleak.holders("cpu").holders]))
    """
    assert python(code) == [["records", 8004], ["rows", 4004]]
