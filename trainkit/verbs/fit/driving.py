"""The order of `fit`'s jobs: trace, fall back on real values, measure if there is room, and explore."""

from dataclasses import replace
from typing import Any

from trainkit.allocator.cards import ASSUMED_CONTEXT
from trainkit.messages import crashes
from trainkit.meters import cuda, host
from trainkit.observers.frames import Crash
from trainkit.report import Finding, Report
from trainkit.runner.records import Job, JobRecord
from trainkit.runner.run import Run
from trainkit.runner.session import Session
from trainkit.units import format_bytes
from trainkit.verbs.fit import jobs, obstacles
from trainkit.verbs.fit.accounting import replay
from trainkit.verbs.fit.diagnosis import report_on
from trainkit.verbs.fit.records import Device, Evidence, Largest, Settings

_HEADROOM = 1.1  # over the predicted peak, before a card that others may be using is tried
_SAME_ROOM = 1.05
_CONFIRMING_SECONDS = 60


def drive(settings: Settings, measure: bool, search: bool, timeout: float | None, session: Session) -> Report:
    return _Driver(session, Evidence(settings), timeout).work(measure, search)


def on_device(settings: Settings, device: Device) -> Settings:
    """With what the caller left open taken from this machine's card."""
    context = device.context if device.context and settings.context == ASSUMED_CONTEXT else settings.context
    chip = settings.chip or device.chip
    if settings.chip is None and settings.capacity not in (None, device.total):
        chip = replace(chip, name="")  # its kernels, on a card of another size
    return replace(settings, capacity=settings.capacity or device.total, context=context, chip=chip)


def survey(outer: Session) -> Device | None:
    """This machine's card. It has a run of its own, so that none of the user's code is loaded."""
    found: list[Device | None] = [None]

    def ask(session: Session) -> Report:
        found[0] = session.run(Job(jobs.survey, process_group=False, sample_seconds=None), shown=False).ranks[0].result
        return Report("fit", "healthy", "")

    if cuda.cards():
        Run(ask, verb="fit").wait_within(outer)
    return found[0]


def why_not_measured(settings: Settings, device: Device | None, measure: bool) -> str:
    if not measure:
        return "`measure` is off"
    if device is None:
        return "there is no CUDA device"
    if device.allocator != "native":
        return f"trainkit measures and models only PyTorch's native allocator, and `backend:{device.allocator}` is set"
    if settings.shard:
        return "sharding takes several ranks"
    if settings.chip and settings.chip.capability[0] != device.chip.capability[0]:
        return f"{device.chip.name} runs other kernels than {settings.card}"
    return ""


def why_no_search(evidence: Evidence, search: bool, stopped: bool) -> str:
    if evidence.settings.capacity is None:
        return 'no card was named: pass `gpu="T4"` or `gpu="24GiB"`'
    if not search:
        return "`search` is off"
    if evidence.obstacle or not evidence.trace:
        return "the step cannot be traced on shapes alone: try sizes with `batch_size`"
    return "the search was stopped" if stopped else "the search did not finish"


def has_host_room(size: int) -> bool:
    return 2 * size < host.limits().usable_bytes  # the model as built, and the tracer's copy or the gradients


class _Driver:
    def __init__(self, session: Session, evidence: Evidence, timeout: float | None) -> None:
        self._session, self._evidence, self._timeout = session, evidence, timeout
        self._weight_bytes = 0

    def work(self, measure: bool, search: bool) -> Report:
        evidence = self._evidence
        device = survey(self._session) if measure or evidence.settings.capacity is None else None
        evidence.not_measured = why_not_measured(evidence.settings, device, measure)
        if device and (evidence.settings.capacity is None or not evidence.not_measured):
            evidence.settings = on_device(evidence.settings, device)
        device = None if evidence.not_measured else device

        self._session.status("tracing the steps on shapes")
        record = self._run("predicting.predict", False, search and device is None)
        if device and self._has_room(device) and (findings := self._measure(device)):
            return self._failed(obstacles.without_figures(findings))
        if device and search and evidence.trace and not evidence.obstacle:
            self._publish()
            record = self._run("predicting.predict", False, True)
        if evidence.obstacle and not (evidence.trace or evidence.measurement):
            record = self._compute_on_host() or record

        if not (evidence.trace or evidence.measurement):
            return self._failed(self._without_a_trace(record))
        evidence.largest = evidence.largest or Largest(
            None, why_no_search(evidence, search, record.ending == "stopped")
        )
        return report_on(evidence)

    def _has_room(self, device: Device) -> bool:
        evidence = self._evidence
        if evidence.trace is None:
            return not self._session.stopping.is_set()  # only trying can tell
        predicted = replay(evidence.trace, evidence.settings)
        whole_card = evidence.settings.capacity == device.total
        needed = predicted.peak_allocated if whole_card else predicted.peak_reserved
        if predicted.failure:
            evidence.not_measured = "the job is predicted not to fit"
        elif needed * _HEADROOM > device.free:
            evidence.not_measured = f"{device.chip.name} has only {format_bytes(device.free)} free"
        return not evidence.not_measured

    def _measure(self, device: Device) -> list[Finding]:
        """Adds the measurement to the evidence, or returns what went wrong."""
        evidence, settings = self._evidence, self._evidence.settings
        self._session.status(f"measuring on {device.chip.name}")
        record = self._run("measuring.measure", on_cuda=True)
        measurement = record.ranks[0].result
        if measurement is None:
            evidence.not_measured = "the measuring process did not finish"
            return crashes.diagnose(record)
        if measurement.context is not None:
            evidence.settings = replace(settings, context=measurement.context)
        if measurement.error and (device.free + evidence.settings.context) * _SAME_ROOM < (settings.capacity or 0):
            # That says nothing about a card with more room than this one had.
            evidence.not_measured = f"it ran out of the {format_bytes(device.free)} that {device.chip.name} had free"
            evidence.settings = settings
        else:
            evidence.measurement = measurement
        return []

    def _compute_on_host(self) -> JobRecord | None:
        obstacle = self._evidence.obstacle
        assert obstacle is not None
        if not has_host_room(obstacle.host_bytes):
            return None
        self._evidence.tried_on_host = True
        self._session.status("shapes depend on values, so the forward passes run on the CPU")
        return self._run("predicting.predict", True, False)

    def _without_a_trace(self, record: JobRecord) -> Report:
        findings, crash = crashes.diagnose(record), record.ranks[0].crash
        if crash is None:
            evidence = self._evidence
            return (
                obstacles.needs_values(evidence, findings) if evidence.obstacle else obstacles.without_figures(findings)
            )
        if crash.bad_input or not self._evidence.loaded:  # or the source itself failed
            return obstacles.without_figures(findings)
        if has_host_room(self._weight_bytes):
            self._session.status("checking whether the step also fails on real tensors")
            real = self._run("predicting.run_on_host", timeout=_CONFIRMING_SECONDS)
            again = crashes.diagnose(real)
            if real.ranks[0].crash and again[0].locations == findings[0].locations and self._fails_alike(crash, real):
                return obstacles.without_figures(again)
            if real.succeeded:
                return obstacles.untraceable(findings[0], "That was not seen again on real tensors on the CPU.")
            rerun = "A run on real tensors on the CPU did not get that far."
        else:
            rerun = f"It was not run on real tensors, since the weights take {format_bytes(self._weight_bytes)}."
        if obstacles.is_shape_error(crash):
            findings[0].detail = f"The shapes disagree, as they would on any device. {rerun}"
            return obstacles.without_figures(findings)
        return obstacles.untraceable(findings[0], rerun)

    @staticmethod
    def _fails_alike(traced: Crash, real: JobRecord) -> bool:
        """Code that only a GPU can run fails on the CPU too, for a reason of its own."""
        again = real.ranks[0].crash
        return again is not None and (
            again.message == traced.message or obstacles.is_shape_error(again) or again.frames[-1].is_user
        )

    def _failed(self, report: Report) -> Report:
        self._session.failed = bool(report.findings)
        return report

    def _run(self, task: str, *args: Any, on_cuda: bool = False, timeout: float | None = None) -> JobRecord:
        settings = self._evidence.settings
        # Both names are set, so that options in the caller's environment cannot differ from the ones reported.
        env = dict.fromkeys(("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"), settings.conf) if on_cuda else {}
        job = Job(
            fn=jobs.run,
            args=(task, settings, *args),
            device="auto" if on_cuda else "cpu",
            process_group=False,
            env=env,
            timeout=timeout or self._timeout,
            sample_seconds=0.1 if on_cuda else None,
        )
        return self._session.run(job, on_event=self._receive, shown=on_cuda and task.endswith("measure"))

    def _receive(self, _rank: int, kind: str, found: Any) -> None:
        evidence = self._evidence
        if kind == "loaded":
            evidence.loaded = True
        elif kind == "longer":
            evidence.longer = found
        elif kind == "weights":
            self._weight_bytes = found
        elif kind == "obstacle":
            evidence.obstacle = found
        elif kind == "remedy":
            evidence.remedies.append(found)
        elif kind == "largest":
            evidence.largest = found
            self._session.status("trying remedies")
        elif kind == "trace":
            evidence.trace = found
            self._session.status("searching for the largest batch")
        elif kind == "slow":
            self._publish()

    def _publish(self) -> None:
        self._session.publish(report_on(self._evidence))
