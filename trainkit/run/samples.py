"""Memory readings as plain data, where None means unknown. It needs no psutil, so it can run inside any job."""

import mmap
import os
from dataclasses import dataclass, replace
from pathlib import Path


@dataclass(frozen=True)
class ProcessSample:
    pid: int
    parent: int
    label: str  # "rank 0", "rank 0 worker 1"; a replacement worker takes over a label that has become free
    is_root: bool
    own_bytes: int | None  # its fair share of anonymous memory (Pss_Anon); RSS where there is no PSS
    rss_bytes: int
    shared_bytes: int | None  # shared memory that it holds and no process before it in the sample does
    descriptors: int | None
    threads: int
    mapped_bytes: int | None = None  # the part of RSS that is mapped files and shared memory; Linux only
    private_bytes: int | None = None  # anonymous memory that it shares with no other process


@dataclass(frozen=True)
class TreeSample:
    """One reading of some processes and all their descendants."""

    time: float  # time.time()
    processes: list[ProcessSample]
    method: str  # "pss", or "rss" where the platform has no PSS

    @property
    def shared_bytes(self) -> int | None:
        known = [process.shared_bytes for process in self.processes if process.shared_bytes is not None]
        return sum(known) if known else None

    @property
    def total_bytes(self) -> int:
        """With PSS, what the tree really costs. A process whose PSS is unreadable counts at its RSS."""
        own = sum(p.rss_bytes if p.own_bytes is None else p.own_bytes for p in self.processes)
        return own + (self.shared_bytes or 0)

    @property
    def summed_rss_bytes(self) -> int:
        return sum(process.rss_bytes for process in self.processes)

    @property
    def most_descriptors(self) -> int | None:
        """The limit is for each process."""
        return max((process.descriptors for process in self.processes if process.descriptors), default=None)

    def standalone(self) -> "TreeSample":
        """What a forked job would cost alone: all of the main process's anonymous memory, and what each child adds.

        PSS would split PyTorch's own pages with the warm server, so that merely forking a worker raised the total.
        """
        if self.method != "pss" or not self.processes or any(p.private_bytes is None for p in self.processes):
            return self
        main, *children = self.processes
        whole = main.rss_bytes - (main.mapped_bytes or 0)
        # Pages that the main process has since rewritten or freed are shared among the children alone.
        by_pss = sum(process.own_bytes or 0 for process in self.processes)
        unclaimed = max(0, by_pss - whole - sum(child.private_bytes or 0 for child in children))
        children = [replace(c, own_bytes=(c.private_bytes or 0) + unclaimed // len(children)) for c in children]
        return replace(self, processes=[replace(main, own_bytes=whole), *children])

    def with_ranks(self, ranks: dict[int, int]) -> "TreeSample":
        """From outside, the ranks that `mp.spawn` or Lightning start look like workers. `ranks` is by process id."""
        processes = []
        for process in self.processes:
            if process.pid in ranks:
                process = replace(process, label=f"rank {ranks[process.pid]}")
            elif process.parent in ranks and not process.label.startswith("rank"):
                process = replace(process, label=f"rank {ranks[process.parent]} {process.label}")
            processes.append(process)
        return replace(self, processes=processes)


@dataclass(frozen=True)
class CudaSample:
    """One process's use of one device."""

    time: float
    allocated_bytes: int
    reserved_bytes: int
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    nvml_process_bytes: int | None  # NVML hides this in some containers and on Windows
    nvml_device_bytes: int | None  # every process on the GPU


@dataclass(frozen=True)
class HostLimits:
    total_bytes: int
    available_bytes: int
    cgroup_limit_bytes: int | None  # None also when there is no limit
    cgroup_available_bytes: int | None
    shm_total_bytes: int | None
    shm_available_bytes: int | None
    descriptor_limit: int | None

    @property
    def usable_bytes(self) -> int:
        """What a new job can take before the machine or the cgroup runs out."""
        if self.cgroup_available_bytes is None:
            return self.available_bytes
        return min(self.available_bytes, self.cgroup_available_bytes)


def has_pss() -> bool:
    return os.path.exists("/proc/self/smaps_rollup") and not os.environ.get("TRAINKIT_NO_PSS")


def read_rollup(pid: int) -> dict[str, int]:
    rows = (line.split() for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:])
    return {row[0].rstrip(":"): int(row[1]) * 1024 for row in rows}


def private_bytes(rollup: dict[str, int]) -> int:
    # Private_Dirty also counts shared memory that no other process has mapped yet.
    return min(rollup["Private_Dirty"], rollup.get("Pss_Anon", rollup["Pss"]))


def anonymous_bytes() -> int:
    """This process's RSS, less mapped files and shared memory."""
    with open("/proc/self/statm", "rb") as file:
        _, resident, mapped, *_ = file.read().split()
    return (int(resident) - int(mapped)) * mmap.PAGESIZE
