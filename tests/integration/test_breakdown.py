"""`measure(breakdown=True)`, against the arithmetic and against torch's MemTracker."""

import copy
import pickle
import runpy
import types

import pytest
import torch
from against_memtracker import mem_tracker
from support import WORKLOADS
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import memleak

net = types.SimpleNamespace(**runpy.run_path(str(WORKLOADS / "transformer.py")))
VARIANTS = ["plain", "autocast", "checkpointing", "lora"]
MIB = 2**20


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


def explain(device, build, steps=2, **options):
    """Measure set-up and some steps. `build` returns the step, which keeps the model alive."""
    with memleak.measure(device, **{"breakdown": True} | options) as usage:
        step = build()
        for _ in range(steps):
            step()
    if found := usage.breakdown:
        views = (found.categories.values(), *([row.bytes for row in v] for v in (found.modules, found.sites)))
        assert {found.bytes, *map(sum, views)} == {usage.peak_bytes}
        levels = list(map(sum, zip(*found.timeline.categories.values(), strict=True)))
        assert levels[found.timeline.peak] == max(levels) == usage.peak_bytes
    return usage


def source_of(breakdown, text):
    return sum(site.bytes for site in breakdown.sites if text in site.source)


@pytest.mark.parametrize("variant", VARIANTS)
def test_weights_and_optimizer_state_equal_the_arithmetic_and_the_peak_is_unchanged(device, variant):
    usage = explain(device, lambda: net.training(device, variant)[2])
    plain = explain(device, lambda: net.training(device, variant)[2], breakdown=False)
    assert (plain.peak_bytes, plain.breakdown) == (usage.peak_bytes, None)
    weights = list(net.training("cpu", variant)[0].parameters())
    trained = [weight.nbytes for weight in weights if weight.requires_grad]
    counters = 4 * len(trained) if device == "cpu" else 0  # AdamW keeps its step counts on the host
    expected = {"parameters": sum(weight.nbytes for weight in weights), "gradients": sum(trained)}
    assert (
        usage.breakdown.categories.items() >= (expected | {"optimizer": 2 * sum(trained) + counters}).items()
    )
    assert usage.breakdown.phase == "backward"


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_categories_agree_with_memtracker(device, variant):
    ours = explain(device, lambda: net.training(device, variant)[2]).breakdown
    model, optimizer, step = net.training(device, variant)
    step()
    tracker = mem_tracker()
    tracker.track_external(model, optimizer)
    with tracker:
        step()
    (peak,) = [row for place, row in tracker.get_tracker_snapshot("peak").items() if place.type == device]
    theirs = {getattr(kind, "value", kind): size for kind, size in peak.items()}
    names = {"parameters": "Parameter", "gradients": "Gradient", "optimizer": "Optstate"}
    names |= {"activations": "Activation", "temporaries": "Temp"}
    errors = {
        name: round((ours.categories[name] - theirs[kind]) / ours.bytes, 4) for name, kind in names.items()
    }
    print(device, variant, ours.bytes, theirs["Total"], errors)
    assert max(map(abs, errors.values())) < 0.01, errors


def test_repeated_layers_are_folded_and_lines_have_their_bytes(device):
    found = explain(device, lambda: net.train(device)).breakdown
    inner = net.LAYERS * net.BATCH * net.POSITIONS * 4 * net.WIDTH * 4
    assert {row.name: row.bytes for row in found.modules}["blocks.*.mlp"] == inner  # what GELU returns
    activations = [
        part for part in found.parts if part.category == "activations" and "gelu" in part.site.source
    ]
    assert {part.module: part.site.bytes for part in activations} == {
        "blocks.*.mlp": inner,
        "blocks.*.mlp.up": inner,
    }


class Picker(nn.Module):
    def forward(self, rows):
        first = rows[0]  # a view, whose gradient is as large as all rows
        return first.sum()


def test_what_backward_allocates_has_the_forward_line_and_module(device):
    def build():
        model = nn.ModuleDict({"picker": Picker()})
        rows = torch.zeros(256, 1024, device=device, requires_grad=True)
        return lambda: model["picker"](rows).backward()

    found = explain(device, build).breakdown
    parts = {(p.category, p.module): p.site.bytes for p in found.parts if p.site.source.startswith("first =")}
    assert parts == {("gradients", "picker"): MIB, ("temporaries", "picker"): MIB}


def test_a_model_that_is_gone_by_the_end_of_the_block_is_still_sorted(device):
    with memleak.measure(device, breakdown=True) as usage:
        net.train(device)()
    assert usage.breakdown.categories["parameters"] == 731_904
    assert "blocks.*.mlp" in [row.name for row in usage.breakdown.modules]


def test_older_tensors_that_go_count_below_zero_and_blocks_nest(device):
    older = torch.zeros(MIB, dtype=torch.uint8, device=device)
    with memleak.measure(device, breakdown=True) as outer:
        del older
        with memleak.measure(device, breakdown=True) as inner:
            torch.zeros(3 * MIB, dtype=torch.uint8, device=device)
        assert outer.breakdown.bytes == 2 * MIB
    assert (inner.breakdown.bytes, outer.breakdown.sites[-1].bytes) == (3 * MIB, -MIB)


def test_the_phases_of_an_optimizer_and_of_a_save(device, tmp_path):
    class Saved:
        def __reduce__(self):
            torch.zeros(MIB, device=device)
            return list, ()

    def build():
        weight = torch.zeros(MIB, device=device, requires_grad=True)
        weight.grad = torch.zeros_like(weight)
        return torch.optim.Adam([weight]).step

    assert explain(device, build).breakdown.phase == "optimizer"
    assert explain(device, lambda: lambda: torch.save(Saved(), tmp_path / "a.pt")).breakdown.phase == "save"


def test_the_model_can_be_pickled_copied_and_compiled_whole():
    model, inputs, graphs = nn.Sequential(nn.Linear(64, 64), nn.ReLU()), torch.ones(8, 64), []
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    expected, pickled = compiled(inputs), len(pickle.dumps(model))
    with memleak.measure("cpu", breakdown=True) as usage:
        assert torch.equal(compiled(inputs), expected) and torch.equal(copy.deepcopy(model)(inputs), expected)
        assert len(pickle.dumps(model)) == pytest.approx(pickled, abs=8)  # it has addresses as text
    assert len(graphs) == 1 and usage.breakdown.bytes == usage.peak_bytes > 0


@pytest.mark.cuda
def test_the_parts_of_reserved_memory_add_up():
    with memleak.measure("cuda", breakdown=True) as usage:
        kept = torch.zeros(MIB + 1, dtype=torch.uint8, device="cuda")
    assert sum(usage.breakdown.reserved.values()) == torch.cuda.memory_reserved()
    assert usage.breakdown.reserved["rounding"] == 511 and kept.numel()


def upcast_logits(device, is_fixed):
    head = nn.Linear(16, 4096, device=device, dtype=torch.bfloat16)
    hidden, targets = head.weight.new_zeros(128, 16), torch.zeros(128, dtype=torch.long, device=device)
    return lambda: F.cross_entropy(head(hidden) if is_fixed else head(hidden).float(), targets).backward()


def math_attention(device, is_fixed):
    heads = torch.zeros(1, 2, 512, 16, device=device, requires_grad=True)

    def step():
        with sdpa_kernel(
            [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION] if is_fixed else SDPBackend.MATH
        ):
            F.scaled_dot_product_attention(heads, heads, heads).sum().backward()

    return step


def layers(device):
    return nn.Sequential(*(nn.Sequential(nn.Linear(128, 128, device=device), nn.Tanh()) for _ in range(16)))


def foreach(device, is_fixed):
    model = layers(device)
    optimizer = torch.optim.AdamW(model.parameters(), **{"fused" if is_fixed else "foreach": True})
    return lambda: (model(torch.zeros(1, 128, device=device)).sum().backward(), optimizer.step())


def early_gradients(device, is_fixed):
    model = layers(device)

    def step():
        if is_fixed:
            model.zero_grad()
        loss = model(torch.zeros(128, 128, device=device)).sum()
        model.zero_grad()
        loss.backward()

    return step


def grad_mode(device, is_fixed):
    model = layers(device)

    def step():
        model(torch.zeros(1, 128, device=device)).sum().backward()
        with torch.set_grad_enabled(not is_fixed):
            model(torch.zeros(1024, 128, device=device))

    return step


def test_logits_that_a_name_holds_stay_when_their_upcast_copy_goes(device):
    def build(dtype):
        head = nn.Linear(16, 4096, device=device, dtype=torch.bfloat16)
        hidden, targets = head.weight.new_zeros(128, 16), torch.zeros(128, dtype=torch.long, device=device)

        def step():
            logits = head(hidden).to(dtype)
            F.cross_entropy(logits, targets).backward()

        return step

    before, after = (
        explain(device, lambda: build(torch.float)),
        explain(device, lambda: build(torch.bfloat16)),
    )
    (advice,) = before.breakdown.advice
    assert advice.saves_bytes == pytest.approx(before.peak_bytes - after.peak_bytes, rel=0.05)


@pytest.mark.parametrize("build", [upcast_logits, math_attention, foreach, early_gradients, grad_mode])
def test_advice_saves_what_it_says_and_goes_once_it_is_followed(device, build):
    before, after = (explain(device, lambda: build(device, is_fixed)) for is_fixed in (False, True))  # noqa: B023
    (advice,) = before.breakdown.advice
    assert (advice.kind, after.breakdown.advice) == (build.__name__.replace("_", "-"), [])
    print(advice, before.peak_bytes - after.peak_bytes)
    assert advice.saves_bytes == pytest.approx(before.peak_bytes - after.peak_bytes, rel=0.15)
    assert advice.file.endswith("test_breakdown.py")
