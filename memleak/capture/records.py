"""What a capture holds besides its samples. These are saved as JSON, so their names are a file format."""

import enum
from dataclasses import dataclass, field
from pathlib import Path

from memleak.model.results import Holder, Resource, Result, Site
from memleak.settings import Settings


@dataclass(frozen=True)
class Plan:
    """What a process is to measure, and how its result is judged."""

    name: str
    settings: Settings
    subject: str = "The workload"  # in sentences about it
    is_script: bool = False  # it runs for as long as it likes, and is left its GPU peak counters
    step_on: str | None = None
    rank: int | None = None
    checkpoints: Path | None = None  # where it saves them
    snapshot: Path | None = None
    explains_peaks: bool = False
    pass_seconds: float | None = None  # after which a few flat steps are enough
    expected: list[str] = field(default_factory=list)
    own_limits: list[str] = field(default_factory=list)  # metrics that it must measure
    shared_limits: list[str] = field(default_factory=list)  # metrics that some job of the command must
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def own_snapshot(self) -> Path | None:
        """Each rank has one of its own."""
        if self.snapshot is None or self.rank is None:
            return self.snapshot
        return self.snapshot.with_stem(f"{self.snapshot.stem}-rank{self.rank}")


class Stop(enum.Enum):
    """Why measuring stopped."""

    SETTLED = "settled"  # more steps would not change the verdict
    STEPS = "steps"  # as many as were asked for
    TIME = "time"
    MOST_STEPS = "most steps"
    GROWTH = "growth"  # too much to wait any longer
    DANGER = "danger"  # a resource is about to run out
    PEER = "peer"  # another rank stopped
    ENDED = "ended"
    INTERRUPTED = "interrupted"
    FAILED = "failed"


@dataclass(frozen=True)
class Bound:
    """A container that holds the growth, and will stop growing."""

    container: str
    items: int
    capacity: int


@dataclass
class Evidence:
    """What the diagnosis of one suspect found."""

    sites: list[Site] = field(default_factory=list)
    retainers: list[str] = field(default_factory=list)
    is_named: bool = False  # some retainer starts at a name
    named_at: int = 0  # the step at which the retainers were found
    hint: str | None = None
    bound: Bound | None = None
    is_cache: bool = False  # a table with no bound holds it
    local_depth: int = 0  # how far down the stack the locals are that hold all of it, or 0
    is_library_local: bool = False
    graph_nodes: int = 0  # of the autograd graph that a kept tensor has
    kept_at: Site | None = None  # the line that stores such a tensor
    is_plain: bool | None = None  # it is numbers, strings and their containers; None if that is not known
    resource: Resource | None = None  # where the diagnosis knows better than the series
    per_step: float = 0  # the growth at `sites`
    traced_steps: int = 0  # in which they gained their bytes
    is_one_off: bool = False  # they rose once, and the other lines that climb have been seen to fall
    is_rate_better: bool = False  # than that of the series
    ignored_sites: list[Site] = field(default_factory=list)
    ignored_per_step: float = 0
    failure: str | None = None


@dataclass(frozen=True)
class Failure:
    """An exception that ended the workload."""

    description: str  # such as "raised ValueError: bad batch"
    traceback: str
    time: float
    is_out_of_memory: bool
    is_in_collective: bool
    lacks_gpu: bool = False
    is_exit: bool = False


@dataclass(frozen=True)
class Child:
    """Who a child process is."""

    name: str  # such as "DataLoader worker 1"
    role: str  # equal for children that do the same work
    started: int  # monotonic nanoseconds
    is_helper: bool = True  # it serves batches or tasks, and runs no model
    # An evaluation is recorded as a child, too. This many frames of its stack were there in training.
    shared_depth: int | None = None


@dataclass
class Status:
    """What a measured process says of itself. It is written again whenever the process checks in."""

    facts: Result  # a draft with the device, the probe, notes, and findings that need no series
    doubts: list[str] = field(default_factory=list)  # what it could not measure
    is_refused: bool = False  # it never started, and `facts` is its result
    child: Child | None = None
    generation: int = 0  # how often its count of steps has started again
    may_end: bool = False  # by itself, and take its local names with it
    taken: int = 0  # steps, with warm-up and those of the diagnosis
    seconds: float = 0  # less those of the first compilations
    own_seconds: float = 0  # those that went into diagnoses
    counts_calls: bool = False  # its steps are forward calls, which a library may make in a loop of its own
    reviewed_at: int = 0
    room: dict[str, int] = field(default_factory=dict)  # free bytes by device, and "host"
    room_step: int = 0  # at which that was read
    danger: str | None = None
    has_grown_plenty: bool = False
    is_diagnosing: bool = False
    examined_at: dict[str, int] = field(default_factory=dict)  # by a suspect's key
    evidence: dict[str, Evidence] = field(default_factory=dict)
    peak_sites: dict[str, list[Site]] = field(default_factory=dict)  # by metric
    last_bytes: dict[str, int] = field(default_factory=dict)  # by device, when the workload ended by itself
    holders: list[Holder] = field(default_factory=list)  # of what stayed when it was dropped
    caches: list[str] = field(default_factory=list)  # those of them that have no bound
    stop: Stop | None = None
    has_ended: bool = False  # it takes no more steps
    failure: Failure | None = None
    fault: str | None = None  # of memleak's own, which ended the measuring

    @property
    def is_helper(self) -> bool:
        return self.child is not None and self.child.is_helper

    @property
    def is_evaluation(self) -> bool:
        return self.child is not None and self.child.shared_depth is not None


class Cause(enum.Enum):
    """What ended a process."""

    NOTHING = "nothing"  # it still runs
    ITSELF = "itself"  # or a signal that memleak did not send
    TIMEOUT = "timeout"
    START_UP = "start-up"  # the fork server hung before it could start the process
    INTERRUPT = "interrupt"
    SUPERVISOR = "supervisor"  # the job was over, or another rank had failed
    MEMORY = "memory"
    LOST = "lost"  # memleak's own processes were killed


@dataclass(frozen=True)
class Ending:
    """How a process ended, as its supervisor saw it."""

    cause: Cause
    time: float = 0
    exit_code: int = 0  # negative for a signal
    stack: list[tuple[str, int, str]] = field(default_factory=list)  # innermost first
    output: str = ""
    fault: str | None = None  # of the supervisor's, which ended the measuring
