"""Indices that the emulator makes up for scores that it did not compute, and what follows from them."""

import json
import sys

import pytest
import torch
from support import memleak as command
from support import write
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from memleak.emulator.notes import Omission, describe, read_omissions, values_of

pytestmark = pytest.mark.emulator
STEERED = (Omission.UNKNOWN_SHAPE, Omission.UNKNOWN_READ)


def unknown(*shape):
    return torch.ones(2**25, device="cuda")[: torch.Size(shape).numel()].view(shape).clone()


PICKS = {
    "topk": lambda x: x.topk(2).indices,
    "the first of topk": lambda x: x.topk(2).indices[:, 0],
    "topk down": lambda x: x.T.topk(3, dim=0).indices.T,
    "argmax": lambda x: x.argmax(-1),
    "argmin": lambda x: x.argmin(1, keepdim=True),
    "max": lambda x: x.max(1).indices,
    "min": lambda x: x.T.min(0).indices,
    "max into": lambda x: torch.max(x, 1, out=(x.new_empty(0), x.new_empty(0).long()))[1],
    "sort": lambda x: x.sort(descending=True).indices[:, :2],
    "argsort": lambda x: x.argsort(stable=True)[:, -1],
    "kthvalue": lambda x: x.kthvalue(3).indices,
    "median": lambda x: x.median(1).indices,
    "mode": lambda x: x.mode().indices,
    "multinomial": lambda x: x.softmax(1).multinomial(2),
    "categorical": lambda x: torch.distributions.Categorical(logits=x).sample(),
}


@pytest.mark.parametrize("width", [8, 60])
@pytest.mark.parametrize("name", PICKS)
def test_every_position_is_picked_equally_often(omitted, name, width):
    picked = PICKS[name](unknown(6 * width, width))
    assert not omitted(Omission.PLAUSIBLE)
    rows = picked.reshape(6 * width, -1).tolist()
    assert all(len(set(row)) == len(row) for row in rows)
    assert torch.tensor(rows).flatten().bincount().tolist() == [6 * len(rows[0])] * width
    assert omitted(Omission.PLAUSIBLE) and not omitted(*STEERED)


def test_picks_from_one_number_from_none_and_from_all_axes_are_in_range():
    assert unknown().argmax().item() == unknown().sort().indices.item() == 0
    assert unknown(0, 4).topk(2).indices.shape == (0, 2)
    assert 0 <= unknown(3, 5).argmax().item() < 15


COUNTS = {
    "where": lambda chosen: [len(torch.where(chosen == expert)[0]) for expert in range(8)],
    "mask": lambda chosen: [len(unknown(64, 2)[chosen == expert]) for expert in range(8)],
    "one_hot": lambda chosen: F.one_hot(chosen, 8).sum((0, 1)).tolist(),
    "bincount": lambda chosen: chosen.flatten().bincount().tolist(),
    "histc": lambda chosen: chosen.flatten().sort().values.int().histc(8, 0, 7).tolist(),
    "cumsum": lambda chosen: F.one_hot(chosen.flatten()).float().cumsum(0)[-1].tolist(),
    "unique": lambda chosen: chosen.unique(return_counts=True)[1].tolist(),
    "scatter": lambda chosen: chosen.new_zeros(64, 8).scatter(1, chosen, 1).sum(0).tolist(),
    "split": lambda chosen: [len(x) for x in unknown(128).split(chosen.flatten().bincount().tolist())],
    "repeats": lambda chosen: [len(unknown(8).repeat_interleave(chosen.flatten().bincount())) // 8] * 8,
}


@pytest.mark.parametrize("name", COUNTS)
def test_what_is_derived_from_made_up_indices_agrees_with_them(omitted, name):
    before = read_omissions()
    assert COUNTS[name](unknown(64, 8).topk(2).indices) == [16] * 8
    (line,) = omitted(Omission.PLAUSIBLE)
    assert line.endswith(f"test_made_up.py:{COUNTS[name].__code__.co_firstlineno}") and not omitted(*STEERED)
    omissions = read_omissions() - before
    assert values_of(omissions) == "unknown-read"
    assert any("made up" in note and line in note for note in describe(omissions))


def test_indices_are_carried_past_the_size_limit_of_a_large_model(omitted):
    weights = torch.empty(2**30, device="cuda")
    table = F.one_hot(unknown(4096, 64).topk(4).indices, 64)
    assert table.nbytes > 4 * 2**20 and table.sum((0, 1)).tolist() == [256] * 64
    assert not omitted(*STEERED)
    del weights


def test_an_unknown_value_spoils_made_up_indices(omitted):
    scores, chosen = unknown(64, 8).topk(2)
    ((chosen == 3) & (scores > 0.1)).nonzero()
    assert omitted(Omission.UNKNOWN_SHAPE) and not omitted(Omission.PLAUSIBLE)


@pytest.mark.parametrize("pick", [lambda x: x.argmax(1), lambda x: x.softmax(1).multinomial(1)[:, 0]])
def test_a_checkpoint_routes_the_same_way_again(pick):
    def route(x):
        chosen = pick(x)
        return sum(x[chosen == expert].square().sum() for expert in range(8))

    checkpoint(route, unknown(13, 8).requires_grad_(), use_reentrant=False).backward()


def test_decoding_keeps_away_from_the_special_tokens_at_the_ends_of_a_vocabulary():
    logits = unknown(4, 256)
    drawn = {token for _ in range(300) for token in logits.softmax(1).multinomial(1).flatten().tolist()}
    assert len(drawn) > 128
    assert all(16 <= token < 240 for token in [*drawn, *logits.argmax(1).tolist()])


@pytest.mark.slow
def test_transformers_routes_and_generates_to_the_end_with_no_values(tmp_path):
    pytest.importorskip("transformers")
    script = """
        import json, torch
        from transformers import AutoModelForCausalLM, MixtralConfig, Qwen2MoeConfig

        sizes = dict(vocab_size=256, hidden_size=64, intermediate_size=64, num_hidden_layers=2,
                     num_attention_heads=2, num_key_value_heads=2, num_experts_per_tok=2, eos_token_id=2)
        qwen = dict(num_experts=8, moe_intermediate_size=64, shared_expert_intermediate_size=64)
        tokens, experts, lengths = torch.randint(3, 256, (2, 16)).cuda(), [], []
        for config in (MixtralConfig(**sizes), Qwen2MoeConfig(**sizes, **qwen)):
            with torch.device("cuda"):
                model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
            rows = []
            hook = model.model.layers[1].mlp.experts.act_fn.register_forward_hook
            with hook(lambda module, inputs, output: rows.append(len(output))):
                model(tokens, labels=tokens).loss.backward()
            experts.append(rows)
            model.set_experts_implementation("grouped_mm")
            model.bfloat16()(tokens, labels=tokens).loss.backward()
        for options in ({}, {"do_sample": True, "top_p": 0.9}):
            lengths.append(model.generate(tokens[:1], max_new_tokens=40, pad_token_id=0, **options).shape[1])
        print(json.dumps([experts, lengths]))
    """
    job = write(tmp_path / "job.py", script)
    done = command("emulate", "--gpu", "h100", "--values", "none", sys.executable, job, cwd=tmp_path)
    assert done.code == 0, done.err
    assert json.loads(done.out) == [[[8] * 8] * 2, [56, 56]]
    assert (
        "made-up indices" in done.err and "takes a shape" not in done.err and "reads a value" not in done.err
    )
