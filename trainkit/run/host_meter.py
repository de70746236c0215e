"""Measures the host memory of a process and its descendants, and compares it with the limits that apply to them."""

import os
import shutil
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

import psutil

from trainkit.run.samples import HostLimits, ProcessSample, TreeSample, has_pss, private_bytes, read_rollup
from trainkit.units import GiB, MiB

_KERNEL_LISTS_CHILDREN = os.path.exists(f"/proc/self/task/{os.getpid()}/children")


def walk(roots: Iterable[int]) -> list[tuple[int, int]]:
    """`(pid, parent)` for every descendant of `roots`, parents first."""
    # psutil reads every process on the machine to answer this, which is slow on a shared server.
    parents = list(roots)
    children_of = _listed_children if _KERNEL_LISTS_CHILDREN else _children_by_parent(parents).__getitem__
    found: list[tuple[int, int]] = []
    seen = set(parents)
    for parent in parents:
        for pid in sorted(set(children_of(parent)) - seen):
            seen.add(pid)
            parents.append(pid)
            found.append((pid, parent))
    return found


def _listed_children(pid: int) -> list[int]:
    children: list[int] = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError):
                children += map(int, Path(f"/proc/{pid}/task/{thread}/children").read_bytes().split())
    return children


def _children_by_parent(roots: list[int]) -> defaultdict[int, list[int]]:
    """On Windows an orphan keeps its parent's id, which may be given to one of ours. A child is never the older."""
    children = defaultdict(list)
    for root in roots:
        with suppress(psutil.Error):
            for process in psutil.Process(root).children(recursive=True):  # it compares only with the root's age
                with suppress(psutil.Error):
                    if parent := process.parent():  # and this with the parent's
                        children[parent.pid].append(process.pid)
    return children


def is_janitor(process: psutil.Process) -> bool:
    """Whether this is a helper that removes shared memory and semaphores once their users have gone."""
    with suppress(psutil.Error):
        command = " ".join(process.cmdline())
        return "multiprocessing.resource_tracker" in command or "torch_shm_manager" in command
    return False


def is_forked_or_spawned(process: psutil.Process) -> bool:
    """True for multiprocessing's children, and False for a program that was started as a shell starts Python."""
    with suppress(psutil.Error):
        command = process.cmdline()
        return command == psutil.Process(process.ppid()).cmdline() or "multiprocessing" in " ".join(command)
    return True


def role_of(process: psutil.Process) -> str:
    return "helper" if is_janitor(process) else "worker" if is_forked_or_spawned(process) else "child"


def rank_of(process: psutil.Process) -> str | None:
    """The rank that torchrun or MPI gave a process. Nothing else in its environment is kept."""
    with suppress(psutil.Error, OSError):
        variables = process.environ()
        names = ("RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK")
        return next((variables[name] for name in names if variables.get(name, "").isdigit()), None)
    return None


SAMPLING_SHARE = 0.02  # reading PSS walks the page tables, and stalls a process that is allocating
LONGEST_PAUSE = 5.0


class TreeSampler:
    """Reads `roots` and their descendants from outside. It never signals or attaches to them."""

    def __init__(self, roots: dict[int, str]) -> None:
        self._roots = roots
        self._labels: dict[int, str] = {}
        self._ranks: dict[int, str | None] = {}
        self._has_pss = has_pss()
        self._cost = 0.0

    def sample(self) -> TreeSample:
        started = time.thread_time()
        members = [(pid, 0) for pid in self._roots] + walk(self._roots)
        self._labels = {pid: self._labels[pid] for pid, _ in members if pid in self._labels}
        self._ranks = {pid: self._ranks.get(pid) for pid, _ in members}
        processes, mapped_shared = [], 0
        counted_files: set[tuple[int, int]] = set()
        for pid, parent in members:
            with suppress(psutil.Error, OSError):  # it ended while we were reading
                process, mapped = self._read(pid, parent, counted_files)
                if process.rss_bytes:
                    processes.append(process)
                    mapped_shared += mapped
        # Shared memory may be held by a descriptor, by a mapping, or by both. Count the larger view once.
        unlisted = mapped_shared - sum(process.shared_bytes or 0 for process in processes)
        if unlisted > 0:
            processes[0] = replace(processes[0], shared_bytes=(processes[0].shared_bytes or 0) + unlisted)
        self._cost = time.thread_time() - started
        return TreeSample(time.time(), processes, "pss" if self._has_pss else "rss")

    def pause(self, shortest: float) -> float:
        """How long to wait before the next sample, for sampling to stay a small share of the time."""
        return max(shortest, min(LONGEST_PAUSE, self._cost / SAMPLING_SHARE))

    def summed_rss(self) -> int:
        """Nearly free to read, and good only for noticing fast growth."""
        total = 0
        for pid in [*self._roots, *(pid for pid, _ in walk(self._roots))]:
            with suppress(psutil.Error):
                total += psutil.Process(pid).memory_info().rss
        return total

    def _read(self, pid: int, parent: int, counted_files: set[tuple[int, int]]) -> tuple[ProcessSample, int]:
        process = psutil.Process(pid)
        memory = process.memory_info()
        rss = memory.rss
        own: int | None = None if self._has_pss else rss
        shared, descriptors, private, mapped = None, None, None, 0
        with suppress(PermissionError, psutil.AccessDenied):
            if self._has_pss:
                rollup = read_rollup(pid)
                own, mapped = rollup.get("Pss_Anon", rollup.get("Pss")), rollup.get("Pss_Shmem", 0)
                private = private_bytes(rollup)
                shared, descriptors = _read_descriptors(pid, counted_files)
            else:
                descriptors = process.num_fds() if psutil.POSIX else None
        is_root, threads = pid in self._roots, process.num_threads()
        parent, files = process.ppid() if is_root else parent, memory.shared if self._has_pss else None
        label = self._label(process, parent)
        sample = ProcessSample(pid, parent, label, is_root, own, rss, shared, descriptors, threads, files, private)
        return sample, mapped

    def _label(self, process: psutil.Process, parent: int) -> str:
        """By its part in the job. It is asked at each sample, since a fork may go on to run another program."""
        pid = process.pid
        rank = self._ranks[pid] = self._ranks.get(pid) or rank_of(process)
        if pid in self._roots:
            label = f"rank {rank}" if rank and self._roots[pid] == "main" else self._roots[pid]
        elif rank and rank != self._ranks.get(parent):
            label = f"rank {rank}"
        else:
            owner = self._labels.get(parent, "")
            prefix = f"{owner} {role_of(process)} " if owner.startswith("rank") else f"{role_of(process)} "
            taken = {label for other, label in self._labels.items() if other != pid}
            names = chain([self._labels.get(pid, "")], (f"{prefix}{number}" for number in count()))
            label = next(name for name in names if name.startswith(prefix) and name not in taken)
        self._labels[pid] = label
        return label


def _read_descriptors(pid: int, counted_files: set[tuple[int, int]]) -> tuple[int, int]:
    """Bytes of shared memory held open and not yet counted, and the number of descriptors.

    PSS misses shared memory that a process holds but has not read, such as a kept batch from a worker.
    """
    shared = 0
    descriptors = os.listdir(f"/proc/{pid}/fd")
    for descriptor in descriptors:
        path = f"/proc/{pid}/fd/{descriptor}"
        with suppress(FileNotFoundError):
            if os.readlink(path).startswith(("/dev/shm/", "/memfd:")):
                status = os.stat(path)
                if (status.st_dev, status.st_ino) not in counted_files:
                    counted_files.add((status.st_dev, status.st_ino))
                    shared += status.st_blocks * 512
    return shared, len(descriptors)


def limits(pid: int | None = None) -> HostLimits:
    """The limits that apply to `pid`, or to this process."""
    pid = pid or os.getpid()
    memory = psutil.virtual_memory()
    cgroups = [found for found in _cgroup_limits(pid) if found[0] < memory.total]
    shm = descriptor_limit = None
    with suppress(OSError):
        shm = shutil.disk_usage("/dev/shm")
    with suppress(psutil.Error, AttributeError):  # psutil has rlimit on Linux and FreeBSD only
        descriptor_limit = psutil.Process(pid).rlimit(psutil.RLIMIT_NOFILE)[0]
    return HostLimits(
        total_bytes=memory.total,
        available_bytes=memory.available,
        cgroup_limit_bytes=min((limit for limit, _ in cgroups), default=None),
        cgroup_available_bytes=min((left for _, left in cgroups), default=None),
        shm_total_bytes=shm.total if shm else None,
        shm_available_bytes=shm.free if shm else None,
        descriptor_limit=descriptor_limit,
    )


def _cgroup_limits(
    pid: int, proc: Path = Path("/proc"), root: Path = Path("/sys/fs/cgroup")
) -> Iterator[tuple[int, int]]:
    """`(limit, bytes left)` for the process's memory cgroup and each one above it, in version 1 or 2."""
    try:
        memberships = [line.split(":", 2) for line in (proc / str(pid) / "cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in memberships:
        if not controllers:
            mount, limit_file, usage_file, prefix = root, "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            mount, limit_file, usage_file = root / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes"
            prefix = "total_"
        else:
            continue
        relative = Path(path.lstrip("/"))
        for folder in (mount / part for part in (relative, *relative.parents)):
            with suppress(OSError, ValueError):  # "max" means no limit
                limit = int((folder / limit_file).read_text())
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                page_cache = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                yield limit, max(0, limit - int((folder / usage_file).read_text()) + page_cache)


DEFAULT_SHARE = 0.9
FASTEST_GROWTH_PER_SECOND = 8 * GiB
SHORTEST_CHECK, LONGEST_CHECK = 0.02, 0.5
# While a job is young its curve has few points, so memory on the move is sampled more often.
NOTABLE_CHANGE, NOTABLE_SHARE, EARLY_SAMPLE_FACTOR, YOUNG_SECONDS = 4 * MiB, 0.03, 5, 15
LATE_SAMPLE_FACTOR = 3  # an older job's curve has its shape, and every sample stalls the job a little


class MemoryGuard:
    """Decides when to sample a job, so that it can be ended before the machine runs out of memory."""

    def __init__(self, roots: dict[int, str], limit: int | None, sample_seconds: float | None) -> None:
        self._sampler = TreeSampler(roots)
        self._sample_seconds = sample_seconds
        self._reserve = 0
        if limit is None:
            usable = limits().usable_bytes
            limit = int(usable * DEFAULT_SHARE)
            self._reserve = (usable - limit) // 2
        self.limit = limit
        self.exceeded = False
        self.total = self._rss_then = 0
        self._young_until = time.monotonic() + YOUNG_SECONDS
        self._next_check = time.monotonic() + SHORTEST_CHECK
        self._next_sample = self._next_early_sample = time.monotonic() + (sample_seconds or float("inf"))

    @property
    def due(self) -> float:
        return min(self._next_check, self._next_sample)

    def look(self) -> TreeSample | None:
        """Take a full sample if one is due, or if the cheap figure says that the limit may be near."""
        now = time.monotonic()
        if now < self.due:
            return None
        rss = self._sampler.summed_rss()
        estimate = self.total + rss - self._rss_then
        if 0 < self._reserve < estimate and (left := limits().usable_bytes) < self._reserve:
            self.limit = min(self.limit, max(self._reserve, estimate + left - self._reserve))  # others took the room
        sample = None
        is_young = now < self._young_until
        has_moved = is_young and abs(rss - self._rss_then) > max(NOTABLE_CHANGE, NOTABLE_SHARE * self.total)
        if now >= self._next_sample or (has_moved and now >= self._next_early_sample) or estimate > self.limit:
            sample = self.sample()
            estimate, self._rss_then = self.total, rss
        wait = (self.limit - estimate) / FASTEST_GROWTH_PER_SECOND
        longest = self._sample_seconds if is_young and self._sample_seconds else LONGEST_CHECK
        self._next_check = time.monotonic() + max(SHORTEST_CHECK, min(longest, wait))
        return sample

    def holds_little(self) -> bool:
        return self._sampler.summed_rss() < self.limit / 10

    def sample(self) -> TreeSample:
        sample = self._sampler.sample()
        self.total = sample.total_bytes
        self.exceeded = self.exceeded or self.total > self.limit
        if self._sample_seconds is not None:
            pause = self._sampler.pause(self._sample_seconds)
            if time.monotonic() > self._young_until:
                pause = max(pause, min(LONGEST_PAUSE, LATE_SAMPLE_FACTOR * pause))
            self._next_sample = time.monotonic() + pause
            self._next_early_sample = time.monotonic() + max(self._sample_seconds, pause / EARLY_SAMPLE_FACTOR)
        return sample
