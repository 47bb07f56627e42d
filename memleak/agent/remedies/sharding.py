"""Shards the model with FSDP2. The process is then the first rank of a job whose other ranks do not run."""

from typing import Any

import torch
import torch.distributed as dist
import wrapt
from torch import nn
from torch.optim import Optimizer

from memleak.agent.probes.collector import all_objects
from memleak.agent.remedies.program import Program, kinds_of, repeated_blocks
from memleak.emulator import absent_peers
from memleak.emulator.launch import ranks_in_job
from memleak.model.remedies import CARD_COUNT, SHARD

_LAUNCH = f"and start it with torchrun on {CARD_COUNT} cards, each with a batch of this size"


def shard(program: Program) -> None:
    def change_arguments(options: Any) -> None:
        if options.fsdp or options.deepspeed:
            program.withdraw(SHARD)
        elif program.offer(
            SHARD, f'TrainingArguments(..., fsdp=True, fsdp_config={{"version": 2}}), {_LAUNCH}'
        ):
            options.fsdp, options.fsdp_config = True, {"version": 2}

    def make_optimizer(make: Any, _: object, arguments: Any, keywords: Any) -> None:
        given = dict(zip(("params", "defaults"), arguments, strict=False)) | keywords
        if program.framework != "transformers" and not isinstance(given["params"], torch.Tensor):
            given["params"] = _sharded(program, list(given["params"]))
        make(**given)

    if SHARD in program.wanted:  # torch may have been imported before this process was made a rank
        absent_peers.adapt(dist.distributed_c10d)
    elif ranks_in_job():
        program.on_model.append(
            lambda _: None if program.framework == "transformers" else program.withdraw(SHARD)
        )
    program.on_arguments.append(change_arguments)
    wrapt.wrap_function_wrapper(Optimizer, "__init__", make_optimizer)


def _sharded(program: Program, given: list[Any]) -> list[Any]:
    """Shard the models that an optimizer is to train, and return its argument with their new parameters."""
    groups = [one if isinstance(one, dict) else {"params": [one]} for one in given]
    for group in groups:
        group["params"] = (
            [group["params"]] if isinstance(group["params"], torch.Tensor) else [*group["params"]]
        )
    replaced: dict[int, nn.Parameter] = {}
    models = _models_with({id(one) for group in groups for one in group["params"]})
    if program.framework == "lightning":  # which never calls its module, so no hook of that would run
        models = [child for model in models for child in model.children()]
    for model in models:
        if blocks := list(repeated_blocks(model, may_be_layers=True)):
            calls = f"torch.distributed.fsdp.fully_shard() on each {kinds_of(blocks)} and then on the model"
            how = f"{calls}, before the optimizer is made, {_LAUNCH}"
            if program.framework == "lightning":
                strategy = "Trainer(..., strategy=ModelParallelStrategy())"
                how = f"{calls} in configure_model(), with {strategy}, {_LAUNCH}"
            if program.offer(SHARD, how):
                replaced |= _shard_model(model, blocks)
    for group in groups:
        group["params"] = [replaced.get(id(one), one) for one in group["params"]]
    return [
        one if isinstance(one, dict) else group["params"][0] for one, group in zip(given, groups, strict=True)
    ]


def _models_with(parameters: set[int]) -> list[nn.Module]:
    modules = [one for one in all_objects() if issubclass(type(one), nn.Module) and "_modules" in vars(one)]
    children = {id(child) for module in modules for child in module.children()}
    roots = (module for module in modules if id(module) not in children)
    return [root for root in roots if any(id(one) in parameters for one in root.parameters())]


def _shard_model(model: nn.Module, blocks: list[nn.Module]) -> dict[int, nn.Parameter]:
    """Return the new parameters by the `id` of the old."""
    from torch.distributed.fsdp import fully_shard

    if not dist.is_initialized():
        dist.init_process_group("nccl")
    names = {name: id(one) for name, one in model.named_parameters()}
    for module in (*blocks, model):
        fully_shard(module)
    return {names[name]: one for name, one in model.named_parameters()}
