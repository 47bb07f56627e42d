"""What each series of a capture measures, and the traits by which it is judged and diagnosed."""

import enum
from dataclasses import dataclass
from typing import Literal, NamedTuple

from memleak.model.results import Kind, Resource

KIB, MIB = 1024, 1024**2
# Steady growth fails here, which gives windows and caches time to fill.
PATIENCE = 1024
# For noisy series, and for native caches: oneDNN alone keeps 1,024 kernels, one for each shape it meets.
LONG_PATIENCE = 4096
PLAIN_RATE = KIB  # a log of numbers that grows by less is only noted
EXPANDABLE = "PYTORCH_ALLOC_CONF=expandable_segments:True"


def fragmentation_hint(expandable_setting: str | None) -> str:
    return (
        f"Try {expandable_setting}, or pad inputs to fewer shapes."
        if expandable_setting
        else "Pad inputs to fewer shapes."
    )


class Limit(NamedTuple):
    """The growth that is no leak."""

    per_step: float = 0
    total: float = 0
    settling: int = 32  # steps that must follow a lone rise, before it counts as a one-off


NO_GROWTH = Limit()


class Method(enum.Enum):
    """How growth is diagnosed."""

    NONE = enum.auto()
    BLOCKS = enum.auto()  # by the stacks of the allocator's blocks
    GARBAGE = enum.auto()  # by what the cycle collector finds
    HEAP = enum.auto()  # by weighing names, and by tracing Python's allocations
    PAGES = enum.auto()  # by the buffers that are only partly resident, and then as a counter
    COPIES = enum.auto()  # by the lines that touch a parent's pages
    COUNTER = enum.auto()  # by reading it between lines


@dataclass(frozen=True, eq=False)
class SeriesKind:
    """One without a `resource` is only evidence about others, or is only shown."""

    name: str
    resource: Resource | None = None
    subject: str = ""
    method: Method = Method.NONE
    finding: Kind = "growth"
    unit: Literal["bytes", "count"] = "bytes"
    limit: Limit = NO_GROWTH
    unsettled: Limit | None = None  # what a pass allows in the end, where it never quite settles
    patience: int = PATIENCE
    must_settle: bool = True  # doubt about it stands in the way of a pass
    is_covered: bool = False  # a pass states its bound
    counted_by: "SeriesKind | None" = None  # the series that counts its blocks or objects
    hint: str | None = None

    @property
    def is_heap(self) -> bool:
        return self.method is Method.HEAP

    @property
    def takes_room(self) -> bool:
        return self.resource in ("tensor", "python", "native", "resident")


_BY_NAME: dict[str, SeriesKind] = {}


def _add(kind: SeriesKind) -> SeriesKind:
    return _BY_NAME.setdefault(kind.name, kind)


def kind_of(name: str) -> SeriesKind:
    return _BY_NAME.get(name) or SeriesKind(name)


BLOCKS, GENERATIONS, TURNOVER, OLDEST, PINNED_BLOCKS, NOT_PLAIN, RETRIES, OOMS = (
    _add(SeriesKind(name, unit="count"))
    for name in (
        "blocks",
        "generations",
        "turnover",
        "oldest",
        "pinned_blocks",
        "not_plain",
        "retries",
        "ooms",
    )
)
# Tensor bytes less those that were seen to be newly computed, the highest peak so far, and two of a GPU.
CARRIED, PEAK, ALLOCATED, WHOLE_GPU = (
    _add(SeriesKind(name)) for name in ("carried", "peak", "allocated", "whole_gpu")
)
TENSOR = _add(
    SeriesKind(
        "tensor", "tensor", "Tensor memory on {device}", Method.BLOCKS, is_covered=True, counted_by=BLOCKS
    )
)
PINNED = _add(
    SeriesKind(
        "pinned",
        "tensor",
        "Pinned host memory",
        counted_by=PINNED_BLOCKS,
        hint="Pinned tensors are kept, such as batches from a DataLoader with pin_memory=True.",
    )
)
COLLECTED = _add(
    SeriesKind(
        "collected",
        "tensor",
        "Tensor memory in reference cycles on {device}",
        Method.GARBAGE,
        "cycle",
        must_settle=False,
    )
)
# Under a large framework a heap keeps creeping, and an import may come at any step.
_CREEPING = Limit(PLAIN_RATE, 64 * KIB, settling=0)
PYTHON = _add(
    SeriesKind(
        "python",
        "python",
        "Memory in Python objects",
        Method.HEAP,
        # A logged number takes 32 bytes, and a few of those a step are ordinary. A kept function takes 160.
        limit=Limit(128, KIB),
        unsettled=_CREEPING,
        is_covered=True,
        counted_by=NOT_PLAIN,
    )
)
NATIVE = _add(
    SeriesKind(
        "native",
        "native",
        "The native heap",
        Method.HEAP,
        # One autograd node takes about 500 bytes. malloc's own caches move the total by a few KiB.
        limit=Limit(256, 16 * KIB),
        unsettled=_CREEPING,
        patience=LONG_PATIENCE,
        is_covered=True,
    )
)
RESIDENT = _add(
    SeriesKind(
        "resident",
        "resident",
        "Resident memory",
        Method.PAGES,
        limit=Limit(KIB, 4 * MIB),  # two huge pages
        must_settle=False,
        is_covered=True,
        hint="No allocator counts this. Look for mappings that stay open, or for small kept objects that pin "
        "the holes in malloc's heap, which jemalloc or MALLOC_MMAP_THRESHOLD_=65536 avoids.",
    )
)
SHARED = _add(
    SeriesKind(
        "shared",
        "native",
        "Shared memory",
        Method.COUNTER,
        hint="Release each shared tensor or segment when done with it, or clone() what you need to keep.",
    )
)
COPIED = _add(
    SeriesKind(
        "copied",
        "copied",
        "Memory that is copied from the parent",
        Method.COPIES,
        # The interpreter's own objects, and the holes in the heap that a child fills, come to less than this.
        limit=Limit(total=32 * MIB),
        hint="A forked child copies each page that it writes to, and in Python reading an object writes its "
        "reference count. Keep the dataset in tensors, NumPy or Arrow arrays, "
        "not in a list or dict of objects.",
    )
)
# Of a child that records nothing, as /proc shows it. Its allocator's caches are part of it.
PRIVATE = _add(SeriesKind("private", "native", "Private memory", limit=Limit(4 * KIB, 16 * MIB)))
FD = _add(
    SeriesKind(
        "fd",
        "fd",
        "The number of open descriptors",
        Method.COUNTER,
        unit="count",
        hint="Close the files opened here. A tensor from a DataLoader worker holds a descriptor too: "
        "clone() it.",
    )
)
THREAD = _add(
    SeriesKind(
        "thread",
        "thread",
        "The number of threads",
        Method.COUNTER,
        unit="count",
        hint="Signal the thread to stop and join it, or start it once and reuse it.",
    )
)
PROCESS = _add(
    SeriesKind(
        "process",
        "process",
        "The number of child processes",
        Method.COUNTER,
        unit="count",
        hint="End and join the process. A DataLoader's workers live as long as its iterator.",
    )
)
CHECKPOINT = _add(
    SeriesKind(
        "checkpoint",
        "checkpoint",
        "The checkpoint {device}",
        limit=Limit(32, 256),  # a loss history adds 9 bytes a value, and zip records are padded to 64
        hint="Each save holds more than the last. `memleak inspect` shows a checkpoint's bytes by key.",
    )
)
DRIVER = _add(
    SeriesKind(
        "driver",
        "native",
        "Memory on {device} outside torch's allocator",
        # The driver hands out 2 MiB pages, and loads kernels whenever they are first used.
        limit=Limit(total=4 * MIB),
        must_settle=False,
        hint="Look at what allocates without torch: NCCL communicators, extensions, paged optimizers.",
    )
)
MANAGED = _add(
    SeriesKind(
        "managed",
        "native",
        "Managed memory on {device}",
        Method.COUNTER,
        hint="bitsandbytes never frees the state of a paged optimizer, so make the optimizer once.",
    )
)
PRIVATE_POOL = _add(
    SeriesKind(
        "private_pool",
        "tensor",
        "Memory in private pools on {device}",
        Method.COUNTER,
        hint="Each CUDA graph that is kept has a pool. Capture once, pad inputs to fewer shapes, or "
        "share a pool with torch.cuda.graph_pool_handle().",
    )
)
STRANDED, GAPS = (
    _add(SeriesKind(name, "tensor", subject, finding="fragmentation", must_settle=False))
    for name, subject in (
        ("stranded", "Reserved but unused memory on {device}"),
        ("inactive_split", "Memory in unusable gaps on {device}"),
    )
)
