"""Drives the watch of a job from outside: one that is already running, or a command that is started here."""

import shlex
import time
from contextlib import suppress
from dataclasses import replace

import psutil

from trainkit.errors import BadInput, require_count
from trainkit.messages import crashes
from trainkit.meters import host, tree
from trainkit.meters.samples import ProcessSample, TreeSample
from trainkit.observers.heap.records import USUAL_SECONDS
from trainkit.report import Report
from trainkit.report.exhibits import Listing
from trainkit.runner.records import Job
from trainkit.runner.relay import Relay
from trainkit.runner.session import Session
from trainkit.verbs.watch.diagnosis import from_outside
from trainkit.verbs.watch.reporting import curves, outside_report
from trainkit.verbs.watch.thinning import keep_sample

_SHORTEST_PAUSE = 0.1
_WANTED_SAMPLES = 3 * from_outside.FEWEST_SAMPLES  # a large tree is slow to read, and so is read seldom
_PUBLISH_SECONDS = 2.0
_YOUNG_SECONDS = 5.0  # a process no older than this is still starting up


def readable_process(pid: object) -> psutil.Process:
    number = require_count("pid", pid, most=2**31 - 1)
    try:
        process = psutil.Process(number)
        if process.status() == psutil.STATUS_ZOMBIE:
            raise BadInput(f"Process {number} has already ended")
        if not process.memory_info().rss:
            raise BadInput(f"Process {number} is a kernel thread, and has no memory of its own")
        if host.has_pss():
            host.read_rollup(number)
    except (psutil.NoSuchProcess, ProcessLookupError, FileNotFoundError):
        raise BadInput(f"There is no process {number}. In a container, use the id that `ps` shows inside it.") from None
    except (psutil.AccessDenied, PermissionError):
        raise BadInput(f"Not permitted to read process {number}. Run trainkit as the user who started it.") from None
    return process


def attach(process: psutil.Process, seconds: float | None, session: Session) -> Report:
    """Reads /proc and nothing else: the job is never signalled, paused or traced."""
    sampler, watched = host.TreeSampler({process.pid: "main"}), _Watched(session)
    saw_start = time.time() - process.create_time() < _YOUNG_SECONDS
    limits, deadline = host.limits(process.pid), time.monotonic() + (seconds or USUAL_SECONDS)
    session.status(f"Watching process {process.pid}")
    ending = ""
    longest_pause = seconds / _WANTED_SAMPLES if seconds else host.LONGEST_PAUSE
    while not ending and (time.monotonic() < deadline or (not seconds and len(watched.samples) < _WANTED_SAMPLES)):
        sample = sampler.sample()
        if not any(each.is_root for each in sample.processes) or not process.is_running():
            ending = f"Process {process.pid} ended during the watch."
            break
        session.history.add(watched.add(sample))
        limits = host.limits(process.pid)
        if session.stopping.wait(min(sampler.pause(_SHORTEST_PAUSE), longest_pause)):
            ending = "The watch was stopped, and the job runs on."
    seen = from_outside.diagnose(watched.samples, saw_start, saw_end=ending.startswith("Process"))
    return outside_report.build(watched.samples, seen, limits, ending, [])


def start(job: Job, relay: Relay, session: Session) -> Report:
    watched = _Watched(session)
    session.status(shlex.join(job.command))
    limits = host.limits()
    with relay.console() as console:
        record = session.run(replace(job, console=console), on_sample=watched.add, on_output=relay.write)
    was_cut = record.ending in ("timeout", "stopped")  # its time being up is no failure of the command's
    failures = [] if was_cut else crashes.diagnose(record)
    session.failed = bool(failures)
    seen = from_outside.diagnose(watched.samples, saw_start=True, saw_end=True)
    used = max((sample.total_bytes for sample in watched.samples), default=0)
    limits = replace(
        limits,
        available_bytes=limits.available_bytes - used,
        cgroup_available_bytes=limits.cgroup_available_bytes and limits.cgroup_available_bytes - used,
    )
    report = outside_report.build(watched.samples, seen, limits, "The command was then ended." * was_cut, failures)
    report.facts["exit_code"] = record.ranks[0].exit_code
    if output := record.ranks[0].output.strip():
        report.exhibits.append(Listing(output, "Output", folded=not failures))
    return report


class _Watched:
    """The samples so far, with processes labelled by their part in a distributed job."""

    def __init__(self, session: Session) -> None:
        self.samples: list[TreeSample] = []
        self._session = session
        self._ranks: dict[int, str | None] = {}
        self._workers: dict[int, str] = {}
        self._published = time.monotonic()

    def add(self, sample: TreeSample) -> TreeSample:
        sample = replace(sample, processes=self._labelled(sample.processes))
        keep_sample(self.samples, sample)
        if time.monotonic() - self._published > _PUBLISH_SECONDS:
            self._published = time.monotonic()
            if counts := curves.counts([(s.time - self.samples[0].time, s) for s in self.samples], "seconds", []):
                self._session.publish(Report("watch", "inconclusive", "Still watching.", exhibits=[*counts]))
        return sample

    def _labelled(self, processes: list[ProcessSample]) -> list[ProcessSample]:
        self._ranks = {each.pid: self._ranks.get(each.pid) or _rank_of(each.pid) for each in processes}
        self._workers = {each.pid: self._workers[each.pid] for each in processes if each.pid in self._workers}
        labels: dict[int, str] = {}
        for each in processes:  # parents come first
            rank = self._ranks[each.pid]
            if rank is not None and (each.is_root or rank != self._ranks.get(each.parent)):
                labels[each.pid] = f"rank {rank}"
            elif each.is_root:
                labels[each.pid] = "main"
            else:
                labels[each.pid] = self._workers[each.pid] = self._child_label(each, labels.get(each.parent, ""))
        return [replace(each, label=labels[each.pid]) for each in processes]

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
