"""The cards that can be emulated."""

import dataclasses
from dataclasses import dataclass

from memleak.model.units import format_bytes, parse_size
from memleak.system.errors import UsageError, suggest

MIB = 1 << 20
MAX_CAPACITY = 16 << 40
MAX_CARDS = 64  # kMaxDevices in the driver


@dataclass(frozen=True)
class Card:
    name: str
    product: str
    capacity: int  # the lowest that CUDA was seen to report, which is less than nvidia-smi's figure
    capability: str
    multiprocessors: int
    source: str  # a public printout of that capacity

    @property
    def description(self) -> str:
        """The name, with the capacity where that is not the card's own."""
        is_stock = self.capacity == CARDS[self.name].capacity
        return self.name if is_stock else f"{self.name} with {format_bytes(self.capacity)}"


_ACHATBOT = (
    "github.com/ai-bot-pro/achatbot/blob/298019b35ebdd32d4ec0daae998b2308099ba77c"
    "/deploy/modal/src/llm/vllm/vlm/skywork_r1v.py"
)
_TABLE = [
    ("t4", "Tesla T4", 14_909, "7.5", 40, "github.com/Zheng-Chong/CatVTON/issues/133"),
    ("l4", "NVIDIA L4", 22_491, "8.9", 58, "github.com/bottlerocket-os/bottlerocket-kernel-kit/pull/139"),
    ("l40s", "NVIDIA L40S", 45_486, "8.9", 142, "github.com/stepfun-ai/Step-Video-T2V/issues/8"),
    ("a10g", "NVIDIA A10G", 22_587, "8.6", 80,
     "github.com/meta-pytorch/torchcodec/blob/e7cd67306320c4f675f59031e5f23e0867eb1511"
     "/main/generated_examples/decoding/basic_cuda_example.md"),
    ("a6000", "NVIDIA RTX A6000", 48_676, "8.6", 84, "github.com/google-research/semivl/issues/18"),
    ("a100-40gb", "NVIDIA A100-SXM4-40GB", 40_339, "8.0", 108,
     "github.com/bottlerocket-os/bottlerocket/pull/3873"),
    ("a100-80gb", "NVIDIA A100-SXM4-80GB", 81_251, "8.0", 108,
     "gist.github.com/gengwg/3520df2ebf8872e5ee4818367e3a4122"),
    ("h100", "NVIDIA H100 80GB HBM3", 81_089, "9.0", 132,
     "github.com/dudeperf3ct/dudeperf3ct.github.io/blob/30f9cbde8e242203695e79676e16e63091b25ef2"
     "/content/posts/distributed_communication_part1.md"),
    ("h100-96gb", "NVIDIA H100", 97_269, "9.0", 132, "github.com/pytorch/torchtitan/pull/2510"),
    ("h200", "NVIDIA H200", 143_156, "9.0", 132, _ACHATBOT),
    ("b200", "NVIDIA B200", 182_642, "10.0", 148, _ACHATBOT),
    ("rtx3090", "NVIDIA GeForce RTX 3090", 24_268, "8.6", 82,
     "github.com/huggingface/transformers/blob/0db25542f2190e3dd1e402c477fa713ed516d655"
     "/docs/source/ja/main_classes/deepspeed.md"),
    ("rtx4090", "NVIDIA GeForce RTX 4090", 24_207, "8.9", 128,
     "github.com/levipereira/yolov9-qat/blob/05e820364ad25cfe273fc85a3dbed9a835207b0d/README.md"),
    ("rtx5090", "NVIDIA GeForce RTX 5090", 32_117, "12.0", 170,
     "github.com/aikitoria/open-gpu-kernel-modules/issues/1"),
]  # fmt: skip
CARDS = {
    name: Card(name, product, mib * MIB, capability, multiprocessors, f"https://{source}")
    for name, product, mib, capability, multiprocessors, source in _TABLE
}


def parse_card(text: str) -> Card:
    """Read `h100`, in any letter case, or `h100:40GiB` for another capacity."""
    name, colon, size = (part.strip() for part in text.partition(":"))
    if name.lower() not in CARDS:
        variants = [repr(known) for known in CARDS if known.startswith(f"{name.lower()}-")]
        advice = f"Did you mean {' or '.join(variants)}?" if variants else suggest(name.lower(), CARDS)
        raise UsageError(f"unknown card {name!r}. {advice} `memleak emulate --list` shows them all.")
    card = CARDS[name.lower()]
    if not colon:
        return card
    capacity = int(parse_size(size))
    if not 2 * MIB <= capacity <= MAX_CAPACITY:
        raise UsageError(f"{size!r} is not a capacity from 2 MiB to 16 TiB, as in {card.name}:40GiB.")
    return dataclasses.replace(card, capacity=capacity)
