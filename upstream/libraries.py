"""Run each library's example on the emulated card: what `make libraries` runs."""

from dataclasses import dataclass
from functools import partial

import click
from checks import FLOAT32, clean, exactly, planted_leak, show_table
from environments import Run, memleak

CARD = ("--gpu", "h100")
FLOAT16, INT64 = 2, 8
LOGITS = 16 * 100  # batch, classes
ACCELERATE = ("memleak", "emulate", *CARD, "--gpus", "2", "accelerate", "launch", "--multi_gpu")


@dataclass(frozen=True)
class Example:
    """A script of examples/, which leaks when it is given --keep-outputs."""

    library: str
    command: str
    kept_bytes: int  # a step
    ranks: int = 1
    launcher: tuple[str, ...] = ()
    managed_bytes: int | None = None
    cards: int | None = None
    values: str = "exact"

    def watch(self, label: str, *more: str) -> Run:
        script, *arguments = self.command.split()
        ranks = ("--ranks", str(self.ranks)) if self.ranks > 1 else ()
        cards = ("--gpus", str(self.cards)) if self.cards else ()
        options = () if self.launcher else (*CARD, *ranks, *cards)
        path = f"upstream/examples/{script}"
        return memleak(label, "watch", *options, path, *arguments, *more, launcher=self.launcher)


EXAMPLES = {
    "trainer": Example("transformers Trainer, peft LoRA", "trainer_lora.py", 4 * 16 * 256 * FLOAT32),
    # Two answers of twelve tokens, in four forward calls.
    "generate": Example("transformers generate", "generate.py", 2 * 12 * INT64 // 4),
    "device-map": Example("transformers device_map", "device_map.py", 2 * 8 * 256 * FLOAT32, cards=2),
    # These models are too large to compute. GRPO alone goes by what the emulator makes up: its tokens.
    "sft": Example("TRL SFTTrainer", "trl_trainers.py sft", 512 * FLOAT32, values="partial"),
    "dpo": Example("TRL DPOTrainer", "trl_trainers.py dpo", 512 * FLOAT32, values="partial"),
    # Its native heap takes some 200 steps to level off.
    "grpo": Example(
        "TRL GRPOTrainer", "trl_trainers.py grpo --steps 300", 512 * FLOAT32, values="unknown-read"
    ),
    "accelerate": Example("accelerate", "accelerate_loop.py", LOGITS * FLOAT32),
    "accelerate-launch": Example("accelerate launch", "accelerate_loop.py", LOGITS * FLOAT32, 2, ACCELERATE),
    "lightning": Example("Lightning", "lightning_classifier.py", LOGITS * FLOAT32),
    "torchvision": Example("torchvision", "torchvision_resnet.py", 4 * 10 * FLOAT32),
    "ddp": Example("DDP", "data_parallel.py ddp", LOGITS * FLOAT32, 2),
    "fsdp2": Example("FSDP2", "data_parallel.py fsdp2", LOGITS * FLOAT32, 2),
    **{
        f"zero{stage}": Example(f"DeepSpeed ZeRO-{stage}", f"deepspeed_zero.py {stage}", LOGITS * FLOAT16, 2)
        for stage in (1, 2, 3)
    },
    "8bit": Example("bitsandbytes Linear8bitLt, Adam8bit", "bitsandbytes_8bit.py Adam8bit", LOGITS * FLOAT16),
    "paged": Example(
        "bitsandbytes PagedAdamW8bit",
        "bitsandbytes_8bit.py PagedAdamW8bit",
        LOGITS * FLOAT16,
        managed_bytes=2 * 1024 * 100,  # two moments, of a byte for each weight
    ),
}


def check(name: str) -> str:
    example = EXAMPLES[name]
    as_it_is = example.watch(f"library-{name}")
    keeping = example.watch(f"library-{name}-keep-outputs", "--keep-outputs")
    metrics = clean(as_it_is, example.ranks)
    exactly("Managed bytes", metrics.get("managed_bytes"), example.managed_bytes)
    for result in (*as_it_is.results, *keeping.results):
        exactly("Device and values", (result["device"][:4], result["values"]), ("cuda", example.values))
    leak = planted_leak(keeping, example.command.split()[0], example.kept_bytes)
    return f"Clean over {as_it_is.results[0]['steps']} steps. With the leak: {leak}"


@click.command()
@click.argument("rows", nargs=-1, type=click.Choice(list(EXAMPLES)))
def main(rows: tuple[str, ...]) -> None:
    """Install the libraries under .envs/ and check the given rows, or all. Exit 1 if one does not hold."""
    show_table((EXAMPLES[row].library, partial(check, row)) for row in rows or EXAMPLES)


if __name__ == "__main__":
    main()
