"""Measures one rank of a Llama 3.1 pre-training as torchtitan does: its most reserved bytes."""

import contextlib
import gc

import titan_parallel
import torch
import torch.distributed as dist
from rows import measure_each
from titan_model import SIZES, WORDS, Stage
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import loss_parallel
from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

POSITIONS, STEPS = 8192, 3


def loss_of(logits, labels):
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def layers_of(size, stages):
    """Layers that are left over go to the stages after the first."""
    each, left = divmod(SIZES[size][2], stages)
    return [each + (1 <= index <= left) for index in range(stages)]


def pipeline(stages, count, mesh, width, batch):
    """The shapes are given, since torch would ask the stage before for them."""
    micro, group = batch // mesh["pp"].size(), mesh["pp"].get_group()
    with torch.device("meta"):
        tokens = torch.empty(micro, POSITIONS, dtype=torch.long)
        hidden = torch.empty(micro, POSITIONS // mesh["tp"].size(), width, dtype=torch.bfloat16)
        logits = torch.empty(micro, POSITIONS, WORDS, dtype=torch.bfloat16)
    parts = [
        pipelining.PipelineStage(
            stage,
            index,
            count,
            torch.device("cuda"),
            input_args=tokens if stage.embedding else hidden,
            output_args=logits if stage.head else hidden,
            group=group,
        )
        for index, stage in stages.items()
    ]
    if len(parts) == 1:
        return pipelining.Schedule1F1B(parts[0], group.size(), loss_fn=loss_of)
    return pipelining.ScheduleInterleaved1F1B(parts, group.size(), loss_fn=loss_of)


def measure(size, batch, checkpointing, compiled=False, float8=False, tp=1, pp=1, stages_per_rank=1):
    dist.init_process_group("nccl")
    shape = (pp, dist.get_world_size() // pp // tp, tp)
    mesh = init_device_mesh("cuda", shape, mesh_dim_names=("pp", "dp", "tp"))
    layers, stages = layers_of(size, pp * stages_per_rank), {}
    for index in range(mesh["pp"].get_local_rank(), len(layers), pp):
        with torch.device("meta"):
            stage = Stage(size, layers[index], POSITIONS, first=index == 0, last=index == len(layers) - 1)
        if float8:
            titan_parallel.use_float8(stage)
        if tp > 1:
            titan_parallel.split_tensors(stage, mesh["tp"])
        titan_parallel.wrap_blocks(stage, checkpointing, compiled)
        titan_parallel.shard(stage, mesh["dp"], pipelined=pp > 1)
        stages[index] = stage.to_empty(device="cuda")
    schedule = pipeline(stages, len(layers), mesh, SIZES[size][0], batch) if pp > 1 else None
    optimizers = [torch.optim.AdamW(stage.parameters(), foreach=True) for stage in stages.values()]
    parameters = [parameter for stage in stages.values() for parameter in stage.parameters()]

    gc.disable()  # torchtitan collects only every fiftieth step
    for _ in range(STEPS):
        torch.cuda.reset_peak_memory_stats()
        tokens, labels = (torch.randint(WORDS, (batch, POSITIONS)).cuda() for _ in range(2))
        for optimizer in optimizers:
            optimizer.zero_grad()
        with loss_parallel() if tp > 1 else contextlib.nullcontext():
            if schedule is None:
                loss_of(stages[0](tokens), labels).backward()
            elif len(layers) - 1 in stages:
                schedule.step(target=labels, losses=[])
            else:
                schedule.step(*([tokens] if 0 in stages else []))
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        for optimizer, stage in zip(optimizers, stages.values(), strict=True):
            optimizer.step()
            if float8:
                precompute_float8_dynamic_scale_for_fsdp(stage)
    return torch.cuda.max_memory_reserved()


if __name__ == "__main__":
    measure_each(measure)
