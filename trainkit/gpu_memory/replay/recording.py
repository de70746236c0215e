"""One device's history, as lifetimes of blocks and segments. Times are event numbers."""

from array import array
from dataclasses import dataclass, field
from functools import cached_property, partial

from trainkit.gpu_memory.replay.recording_replay_snapshot_stacks import Stack

BEFORE = -1  # the birth of what was already there when the trace began
NEVER = 1 << 62

# Among the calls, n allocates block n and ~n frees it. These two codes are above every block's number.
EMPTY_CACHE, FAILURE = NEVER, NEVER + 1

column = partial(array, "q")  # a million events fit in tens of megabytes


@dataclass
class Blocks:
    """One column per property, indexed by the block's number."""

    address: "array[int]" = field(default_factory=column)
    requested: "array[int]" = field(default_factory=column)
    stack: "array[int]" = field(default_factory=column)
    born: "array[int]" = field(default_factory=column)
    freed: "array[int]" = field(default_factory=column)
    reusable: "array[int]" = field(default_factory=column)  # later than `freed` if another stream was using it
    size: "array[int]" = field(default_factory=column)
    lane: "array[int]" = field(default_factory=column)

    def add(self, address: int, requested: int, stack: int, born: int) -> int:
        self.address.append(address)
        self.requested.append(requested)
        self.stack.append(stack)
        self.born.append(born)
        self.freed.append(NEVER)
        self.reusable.append(NEVER)
        return len(self.born) - 1

    def held_at(self, event: int) -> list[int]:
        """The blocks that are in use or pending just after `event`."""
        born = self.born
        return [number for number, reusable in enumerate(self.reusable) if event < reusable and born[number] <= event]


@dataclass(frozen=True)
class Extent:
    """A segment, or some pages of an expandable one."""

    address: int
    size: int
    lane: int  # a stream within a memory pool; lanes do not share memory
    small: bool
    expandable: bool
    born: int = BEFORE
    released: int = NEVER

    @property
    def end(self) -> int:
        return self.address + self.size


@dataclass(frozen=True)
class Failure:
    """An allocation that raised an out-of-memory error."""

    event: int
    size: int
    device_free: int | None
    lane: int
    stack: int


@dataclass
class Recording:
    device: int
    conf: str
    stacks: list[Stack] = field(default_factory=list)
    blocks: Blocks = field(default_factory=Blocks)
    extents: list[Extent] = field(default_factory=list)
    private_lanes: set[int] = field(default_factory=set)  # those of CUDA graphs and `MemPool`s
    failures: list[Failure] = field(default_factory=list)
    calls: "array[int]" = field(default_factory=column)  # what the program asked of the allocator
    allocated: "array[int]" = field(default_factory=column)  # at the start, then after each event
    reserved: "array[int]" = field(default_factory=column)
    optimizer_steps: list[int] = field(default_factory=list)  # the events at which annotated steps ended
    flushes: int = 0  # times that a full card made the allocator release its cache
    contradictions: int = 0  # events that do not square with the others or with the final segments

    @property
    def events(self) -> int:
        return len(self.reserved) - 1

    @property
    def starts_mid_run(self) -> bool:
        return self.reserved[0] > 0

    def allocated_at(self, event: int) -> int:
        return self.allocated[event + 1]

    def reserved_at(self, event: int) -> int:
        return self.reserved[event + 1]

    @cached_property
    def peak_allocated(self) -> int:
        return max(self.allocated)

    @cached_property
    def peak_reserved(self) -> int:
        return max(self.reserved)

    @cached_property
    def peak_event(self) -> int:
        """When the most memory was allocated."""
        return self.allocated.index(self.peak_allocated) - 1

    @cached_property
    def reserved_peak_event(self) -> int:
        """When the most memory was reserved, counted from the allocation that needed it."""
        event = self.reserved.index(self.peak_reserved) - 1
        return min(event + 1, self.events - 1) if event != BEFORE else event
