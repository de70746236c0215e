"""One GPU's history: the lifetime and the call stack of each block and segment. Times are event numbers."""

import re
from array import array
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from trainkit.inject.frames import Frame, is_model_code, is_user_file

_NATIVE_FILE = re.compile(r"^\?*$|\.(c|cc|cpp|cxx|h|hpp|cu|cuh|inc|tcc|S|so[.0-9]*|dll)$")  # ??, Ops.cpp, libc.so.6
# The MmBackward0 of "torch::autograd::generated::MmBackward0::apply"
_USEFUL_NATIVE_FRAME = re.compile(r"\w+Backward\d*(?=::apply)|AccumulateGrad|emptyCache")
_LONGEST_TEXT = 300

Stack = tuple[Frame, ...]  # innermost first; files have forward slashes, and C++ frames have none

BEFORE = -1  # the time of whatever existed before the trace began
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
    flushes: int = 0  # times that a full GPU made the allocator release its cache
    contradictions: int = 0  # events that disagree with the others or with the final segments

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


class StackTable:
    """Numbers the distinct stacks. Number 0 is the empty one.

    PyTorch shares one dict between all uses of a frame, so identity finds most repeats without reading them.
    """

    def __init__(self) -> None:
        self._numbers: dict[Stack, int] = {(): 0}
        self._by_identity: dict[tuple[int, ...], int] = {}
        self._frames: dict[tuple[str, int, str], Frame | None] = {}

    def number(self, frames: list[dict[str, Any]] | None) -> int:
        """`frames` must stay alive for as long as this table is in use."""
        if not frames:
            return 0
        identity = tuple(map(id, frames))
        number = self._by_identity.get(identity)
        if number is None:
            stack = tuple(filter(None, map(self._frame, frames)))
            number = self._by_identity[identity] = self._numbers.setdefault(stack, len(self._numbers))
        return number

    def stacks(self) -> list[Stack]:
        return list(self._numbers)

    def _frame(self, raw: dict[str, Any]) -> Frame | None:
        key = raw.get("filename", ""), raw.get("line", 0), raw.get("name", "")
        if key not in self._frames:
            file, line, function = key
            if line and not _NATIVE_FILE.search(file):
                file = _tidy(file.replace("\\", "/"))
                self._frames[key] = Frame(file, int(line), _tidy(function), "", is_user_file(file))
            else:
                useful = _USEFUL_NATIVE_FRAME.search(function[:_LONGEST_TEXT])
                self._frames[key] = Frame("", 0, useful[0], "", False) if useful else None
        return self._frames[key]


def _tidy(text: str) -> str:
    return "".join(char if char.isprintable() and char != "`" else "?" for char in text[-_LONGEST_TEXT:])


def name_of(frame: Frame) -> str:
    if not frame.file:
        return frame.function
    return f"{'/'.join(frame.file.split('/')[-2:])}:{frame.line} in {frame.function}"


def site(stack: Stack) -> Frame | None:
    """The innermost line outside torch and Python itself, or else the innermost frame."""
    outside = (frame for frame in stack if frame.file and is_model_code(frame.file))
    return next(outside, stack[0] if stack else None)


def own_line(stack: Stack) -> Frame | None:
    """The innermost line that is in no installed library."""
    return next((frame for frame in stack if frame.is_user), None)


def empties_cache(stack: Stack) -> bool:
    return any(frame.function in ("empty_cache", "emptyCache") for frame in stack)


def in_module(stack: Stack) -> bool:
    """Whether this ran while a module was being called or moved, where a loop may be over its layers."""
    return any(frame.file.endswith("torch/nn/modules/module.py") for frame in stack)


def in_optimizer(stack: Stack) -> bool:
    return any(frame.function == "wrapper" and frame.file.endswith("torch/optim/optimizer.py") for frame in stack)
