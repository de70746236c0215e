"""Host memory of a process tree, and the limits that it runs into."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

import psutil

from trainkit.meters import tree
from trainkit.meters.proc import has_pss, private_bytes, read_rollup
from trainkit.meters.samples import HostLimits, ProcessSample, TreeSample

SAMPLING_SHARE = 0.02  # reading PSS walks the page tables, and stalls a process that is allocating
LONGEST_PAUSE = 5.0


class TreeSampler:
    """Reads `roots` and their descendants from outside. It never signals or attaches to them."""

    def __init__(self, roots: dict[int, str]) -> None:
        self._roots = roots
        self._labels = dict(roots)
        self._has_pss = has_pss()
        self._cost = 0.0

    def sample(self) -> TreeSample:
        started = time.thread_time()
        members = [(pid, 0) for pid in self._roots] + tree.walk(self._roots)
        self._labels = {pid: self._labels[pid] for pid, _ in members if pid in self._labels} | self._roots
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
        for pid in [*self._roots, *(pid for pid, _ in tree.walk(self._roots))]:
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
        label = self._labels.get(pid) or self._new_label(process, parent)
        is_root = pid in self._roots
        parent = process.ppid() if is_root else parent
        threads, files = process.num_threads(), memory.shared if self._has_pss else None
        return ProcessSample(
            pid, parent, label, is_root, own, rss, shared, descriptors, threads, files, private
        ), mapped

    def _new_label(self, process: psutil.Process, parent: int) -> str:
        role = "helper" if tree.is_janitor(process) else "worker"
        owner = self._labels.get(parent, "").removeprefix("main")
        names = (f"{owner} {role} {number}".strip() for number in count())
        taken = set(self._labels.values())
        self._labels[process.pid] = next(name for name in names if name not in taken)
        return self._labels[process.pid]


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
