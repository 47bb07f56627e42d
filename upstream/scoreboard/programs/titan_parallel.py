"""Spreads a stage of titan_model.py over the cards, with torchtitan's choices and in its order."""

import collections

import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, parallel
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts
from torchao import float8
from torchao.float8 import float8_tensor_parallel as float8_parallel

aten = torch.ops.aten
ALWAYS_SAVED = {aten._scaled_dot_product_flash_attention.default, aten.abs.default, aten.max.default}


def use_float8(stage):
    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True)
    float8.convert_to_float8_training(stage.blocks, config=config)


def split_tensors(stage, mesh):
    """Every published run with tensor parallelism has Float8 too."""
    by_position, plan = Shard(1), {}
    if stage.embedding:
        plan["embedding"] = parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=by_position)
    if stage.head:
        plan["norm"] = parallel.SequenceParallel()
        plan["head"] = parallel.ColwiseParallel(
            input_layouts=by_position, output_layouts=Shard(-1), use_local_output=False
        )
    for index in range(len(stage.blocks)):
        block = f"blocks.{index}"
        for name in ("before_attention", "before_mlp"):
            plan[f"{block}.{name}"] = parallel.SequenceParallel()
        for name, rest in (("attention", (None,)), ("mlp", ())):
            plan[f"{block}.{name}"] = float8_parallel.PrepareFloat8ModuleInput(
                input_layouts=(by_position, *rest), desired_input_layouts=(Replicate(), *rest)
            )
        for name in ("attention.query", "attention.key", "attention.value", "mlp.gate", "mlp.up"):
            plan[f"{block}.{name}"] = float8_parallel.Float8ColwiseParallel()
        for name in ("attention.out", "mlp.down"):
            plan[f"{block}.{name}"] = float8_parallel.Float8RowwiseParallel(output_layouts=by_position)
    parallel.parallelize_module(stage, mesh, plan)


def _save_every_other_product():
    products = collections.Counter()

    def policy(context, operator, *args, **kwargs):
        saved = operator in ALWAYS_SAVED
        if operator == aten.mm.default:
            products[context.is_recompute] += 1
            saved = products[context.is_recompute] % 2 == 1
        return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def wrap_blocks(stage, checkpointing, compiled):
    options = {"selective": {"context_fn": _save_every_other_product}, "full": {}}[checkpointing]
    for index, block in enumerate(stage.blocks):
        block = checkpoint_wrapper(block, preserve_rng_state=False, **options)
        stage.blocks[index] = torch.compile(block, fullgraph=True) if compiled else block


def shard(stage, mesh, pipelined):
    """A pipeline keeps its weights gathered. Otherwise only the last block does."""
    options = {"mesh": mesh, "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
    for block in stage.blocks:
        fully_shard(block, reshard_after_forward=not pipelined and block is not stage.blocks[-1], **options)
    fully_shard(stage, reshard_after_forward=not pipelined, **options)
