"""Readings of a job's processes from outside: what each process is called, what it costs, and which are kept."""

from contextlib import suppress
from dataclasses import replace

import psutil

from trainkit.meters import tree
from trainkit.meters.samples import ProcessSample, TreeSample

MOST_SAMPLES = 400


def keep_sample(samples: list[TreeSample], sample: TreeSample) -> None:
    """Append, and when the list is full keep only the lowest and highest total of each stretch of time."""
    samples.append(sample)
    if len(samples) <= MOST_SAMPLES:
        return
    first, *middle, last = samples
    width = (last.time - first.time) / (MOST_SAMPLES // 4) or 1.0
    stretches: dict[int, list[TreeSample]] = {}
    for each in middle:
        stretches.setdefault(int((each.time - first.time) / width), []).append(each)
    kept = {id(s): s for part in stretches.values() for s in (min(part, key=_total), max(part, key=_total))}
    samples[:] = [first, *sorted(kept.values(), key=lambda each: each.time), last]


def _total(sample: TreeSample) -> int:
    return sample.total_bytes


def standalone(sample: TreeSample) -> TreeSample:
    """What a forked job would cost alone: all of the main process's anonymous memory, and what each child adds.

    PSS would split PyTorch's own pages with the warm server, so that merely forking a worker raised the total.
    """
    if sample.method != "pss" or not sample.processes or any(p.private_bytes is None for p in sample.processes):
        return sample
    main, *children = sample.processes
    whole = main.rss_bytes - (main.mapped_bytes or 0)
    # Pages that the main process has since rewritten or freed are shared among the children alone.
    by_pss = sum(process.own_bytes or 0 for process in sample.processes)
    unclaimed = max(0, by_pss - whole - sum(child.private_bytes or 0 for child in children))
    children = [replace(child, own_bytes=(child.private_bytes or 0) + unclaimed // len(children)) for child in children]
    return replace(sample, processes=[replace(main, own_bytes=whole), *children])


def with_ranks(sample: TreeSample, ranks: dict[int, int]) -> TreeSample:
    """From outside, the ranks that `mp.spawn` or Lightning start look like workers. `ranks` is by process id."""
    processes = []
    for process in sample.processes:
        if process.pid in ranks:
            process = replace(process, label=f"rank {ranks[process.pid]}")
        elif process.parent in ranks and not process.label.startswith("rank"):
            process = replace(process, label=f"rank {ranks[process.parent]} {process.label}")
        processes.append(process)
    return replace(sample, processes=processes)


class Labeller:
    """Names processes by their part in a distributed job."""

    def __init__(self) -> None:
        self._ranks: dict[int, str | None] = {}
        self._workers: dict[int, str] = {}

    def labelled(self, sample: TreeSample) -> TreeSample:
        processes = sample.processes
        self._ranks = {each.pid: self._ranks.get(each.pid) or _rank_of(each.pid) for each in processes}
        self._workers = {each.pid: self._workers[each.pid] for each in processes if each.pid in self._workers}
        labels: dict[int, str] = {}
        for each in processes:  # parents come first
            rank = self._ranks[each.pid]
            if rank is not None and (each.is_root or rank != self._ranks.get(each.parent)):
                labels[each.pid] = f"rank {rank}"
            elif each.is_root:
                labels[each.pid] = each.label if sum(p.is_root for p in processes) > 1 else "main"
            else:
                labels[each.pid] = self._workers[each.pid] = self._child_label(each, labels.get(each.parent, ""))
        return replace(sample, processes=[replace(each, label=labels[each.pid]) for each in processes])

    def _child_label(self, process: ProcessSample, parent: str) -> str:
        role = "helper" if "helper" in process.label else "worker" if _is_forked_or_spawned(process) else "child"
        prefix = f"{parent if parent.startswith('rank') else ''} {role} ".lstrip()
        if (label := self._workers.get(process.pid, "")).startswith(prefix):
            return label
        taken = set(self._workers.values())
        return next(label for number in range(len(taken) + 1) if (label := f"{prefix}{number}") not in taken)


def _rank_of(pid: int) -> str | None:
    """The rank that torchrun or MPI gave a process. Nothing else in its environment is kept."""
    with suppress(psutil.Error, OSError):
        variables = psutil.Process(pid).environ()
        names = ("RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK")
        return next((variables[name] for name in names if variables.get(name, "").isdigit()), None)
    return None


def _is_forked_or_spawned(process: ProcessSample) -> bool:
    with suppress(psutil.Error):
        return tree.is_forked_or_spawned(psutil.Process(process.pid))
    return True
