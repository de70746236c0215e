"""A process's descendants, and the part that each plays."""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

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
