"""What a capture holds besides its samples. These are saved as JSON, so their names are a file format."""

import enum
from dataclasses import dataclass, field, replace
from pathlib import Path

from memleak.capture.kinds import EXPANDABLE
from memleak.model.breakdown import Breakdown
from memleak.model.results import UNDECIDED, Holder, Resource, Result
from memleak.model.site import Site
from memleak.settings import Settings

_GIVING_UP_SECONDS = 10


class Role(enum.Enum):
    """What a measured process is to memleak."""

    WORKLOAD = "workload"  # memleak takes its steps, and ends it
    SCRIPT = "script"  # it runs for as long as it likes, and is left its GPU peak counters
    TRAINER = "trainer"  # a child that runs a model
    HELPER = "helper"  # a child that serves batches or tasks
    EVALUATION = "evaluation"  # a stretch of a script, which is recorded as a child is

    @property
    def runs_by_itself(self) -> bool:
        return self is not Role.WORKLOAD


@dataclass(frozen=True)
class Plan:
    """What a process is to measure, and how its result is judged."""

    name: str
    settings: Settings
    subject: str = "The workload"  # in sentences about it
    role: Role = Role.WORKLOAD
    step_on: str | None = None
    rank: int | None = None
    checkpoints: Path | None = None  # where it saves them
    snapshot: Path | None = None
    explains_peaks: bool = False
    keeps_levels: bool = False  # from the warm-up if need be, since the result is saved
    pass_seconds: float | None = None  # after which a few flat steps are enough
    expected: list[str] = field(default_factory=list)
    own_limits: list[str] = field(default_factory=list)  # metrics that it must measure
    shared_limits: list[str] = field(default_factory=list)  # metrics that some job of the command must
    environment: dict[str, str] = field(default_factory=dict)
    emulated_card: str | None = None
    has_reduced_card: bool = False  # it is a run of `fit`, which speaks of the card itself, and lets it fill
    command: str | None = None  # what to type after `memleak fit`, to run the same job on the same card
    is_command: bool = False  # it is no Python, and only starts the programs that are measured
    is_attached: bool = False  # memleak came when it was running, and leaves it running
    counts_requests: bool = False  # and seconds, where nothing else can be counted

    @property
    def draft(self) -> Result:
        """Its result before anything is measured."""
        draft = Result(self.name, UNDECIDED)
        return (
            replace(draft, emulated=True, gpu=self.emulated_card, values=None)
            if self.emulated_card
            else draft
        )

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


@dataclass(frozen=True)
class Buffer:
    """Memory that was allocated at once, and becomes resident as it is written."""

    size: int
    resident: int


@dataclass
class Lines:
    """Where growth is allocated."""

    sites: list[Site] = field(default_factory=list)
    per_step: float = 0  # the growth at `sites`
    ignored_sites: list[Site] = field(default_factory=list)
    ignored_per_step: float = 0
    traced_steps: int = 0  # in which they gained their bytes
    is_rate_better: bool = False  # than that of the series


@dataclass
class Holders:
    """What keeps growth alive."""

    retainers: list[str] = field(default_factory=list)
    is_named: bool = False  # some retainer starts at a name
    named_at: int = 0  # the step at which the retainers were found
    hint: str | None = None
    bound: Bound | None = None
    buffer: Buffer | None = None
    is_cache: bool = False  # a table with no bound holds it
    local_depth: int = 0  # how far down the stack the locals are that hold all of it, or 0
    is_library_local: bool = False
    graph_nodes: int = 0  # of the autograd graph that a kept tensor has
    is_plain: bool | None = None  # it is numbers, strings and their containers; None if that is not known
    is_afresh: bool = False  # arrays are replaced by larger ones that were not filled from them


@dataclass
class Evidence:
    """What the diagnosis of one suspect found."""

    lines: Lines = field(default_factory=Lines)
    holders: Holders = field(default_factory=Holders)
    has_compared: bool = False  # what each name holds, before and after some of the growth
    kept_at: Site | None = None  # the line that stores a tensor with a graph
    resource: Resource | None = None  # where the diagnosis knows better than the series
    failure: str | None = None


@dataclass
class Pile:
    """Tensors that a run of forward calls or of steps gathered, whether or not they were freed again."""

    device: str
    evidence: Evidence
    place: str | None  # of the calls, if they came between two optimizer steps
    calls: int = 0
    size: int = 0
    has_set_peak: bool = False
    is_freed: bool = False
    awaits_backward: bool = False  # it holds graphs, and none of them has had a backward pass


@dataclass(frozen=True)
class Idle:
    """Tensors that no operator was given in some steps."""

    device: str
    holders: list[Holder]
    live_bytes: int  # of all tensors
    first_step: int
    last_step: int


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
class Shortage:
    """A moment at which a device's memory ran out, or the host's was about to."""

    device: str  # or "host"
    step: tuple[int, int]  # the generation, and the last step that was measured
    request: int | None
    site: Site | None
    capacity: int  # the most that the process could have had
    free: int = 0
    unused: int = 0  # what the allocator held of that, between its blocks
    rise: int = 0  # over the last step's end, with the request. It is 0 outside the code of a step
    usual_rise: int = 0  # the most of any earlier step, or 0 if there were too few
    others: list[Holder] = field(default_factory=list)  # the processes that share the device
    holders: list[Holder] = field(default_factory=list)
    breakdown: Breakdown | None = None
    handled: int = 0  # bytes that the traceback of an earlier exception held
    in_graphs: int = 0  # bytes that autograd graphs held
    is_outside_step: bool = False  # steps have been taken, and this is other code

    def is_last_event(self, progress: "Progress", step: int) -> bool:
        """Say whether no step has come since. A few seconds may, while the program gives up."""
        generation, then = self.step
        if progress.counts_seconds:
            return step - (then if generation == progress.generation else 0) <= _GIVING_UP_SECONDS
        return self.step == (progress.generation, step)


@dataclass(frozen=True)
class Program:
    """Who a process is that a command or a script has started."""

    started: int  # monotonic nanoseconds
    parent: str | None  # the name of the folder of the measured process that started it


@dataclass(frozen=True)
class Child:
    """Who a child process is."""

    name: str  # such as "DataLoader worker 1"
    group: str  # equal for children that do the same work
    started: int  # monotonic nanoseconds
    shared_depth: int | None = None  # the frames of an evaluation's stack that were there in training


@dataclass
class Progress:
    """How far a process has come."""

    generation: int = 0  # how often its count of steps has started again
    taken: int = 0  # steps, with warm-up and those of the diagnosis
    seconds: float = 0  # less those of the first compilations
    cpu_seconds: float = 0
    reviewed_at: int = 0
    is_sampled: bool = True  # every counter was just read, as a review needs
    may_end: bool = False  # by itself, and take its local names with it
    has_ended: bool = False  # it takes no more steps
    counts_calls: bool = False  # its steps are forward calls, which a library may make in a loop of its own
    serves: bool = False  # it has no optimizer, so it may well have no end
    counts_seconds: bool = False
    stepless_seconds: int = 0  # of work since the last step, once that is far more than a step takes
    runs_on: bool = False  # after its measuring has ended, until it is stopped


@dataclass
class Room:
    """What is left for growth."""

    free: dict[str, int] = field(default_factory=dict)  # bytes by device, and "host"
    step: int = 0  # at which that was read
    danger: str | None = None
    is_too_little: bool = False  # to let what is growing go on until it is sure


@dataclass
class Diagnoses:
    """All that was looked into so far."""

    is_busy: bool = False
    seconds: float = 0
    examined_at: dict[str, int] = field(default_factory=dict)  # by a suspect's key
    evidence: dict[str, Evidence] = field(default_factory=dict)
    peak_sites: dict[str, list[Site]] = field(default_factory=dict)  # by metric
    piles: list[Pile] = field(default_factory=list)
    idle: Idle | None = None


@dataclass
class Remains:
    """What a workload left."""

    last_bytes: dict[str, int] = field(default_factory=dict)  # by device, when it ended by itself
    holders: list[Holder] = field(default_factory=list)  # of what stayed when it was dropped
    caches: list[str] = field(default_factory=list)  # those of them that have no bound


@dataclass
class Status:
    """What a measured process says of itself. It is written again whenever the process checks in."""

    facts: Result  # a draft with the device, the probe, notes, and findings that need no series
    doubts: list[str] = field(default_factory=list)  # what it could not measure
    is_refused: bool = False  # it never started, and `facts` is its result
    child: Child | None = None
    program: Program | None = None
    progress: Progress = field(default_factory=Progress)
    room: Room = field(default_factory=Room)
    diagnoses: Diagnoses = field(default_factory=Diagnoses)
    remains: Remains = field(default_factory=Remains)
    stop: Stop | None = None
    failure: Failure | None = None
    shortage: Shortage | None = None  # the latest
    fault: str | None = None  # of memleak's own, which ended the measuring
    expandable_setting: str | None = EXPANDABLE  # what switches expandable segments on, unless they are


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
    OPERATOR = (
        "operator"  # memleak stopped it as an operator would, since it had been measured for long enough
    )
    UNKNOWN = "unknown"  # it is another's child, and ended without Python's usual exit


@dataclass(frozen=True)
class Ending:
    """How a process ended, as its supervisor saw it."""

    cause: Cause
    time: float = 0
    exit_code: int = 0  # negative for a signal
    stack: list[tuple[str, int, str]] = field(default_factory=list)  # innermost first
    output: str = ""
    fault: str | None = None  # of the supervisor's, which ended the measuring
    has_job_failed: bool = False  # the command that started it has
    has_kernel_killed: bool | None = None  # some process for want of memory, while the job ran
    unarmed: str | None = None  # why a process of the command was not measured, though it had torch
