"""The order of `fit`'s jobs: trace, fall back on real values, measure if there is room, and explore."""

from dataclasses import replace
from typing import Any

from trainkit.messages import crashes
from trainkit.meters import cuda, host
from trainkit.report import Finding, Report
from trainkit.runner.records import Job, JobRecord
from trainkit.runner.session import Session
from trainkit.units import format_bytes
from trainkit.verbs.fit import jobs
from trainkit.verbs.fit.accounting import replay
from trainkit.verbs.fit.diagnosis import report_on, unanswered
from trainkit.verbs.fit.records import Device, Evidence, Largest, Settings

_HEADROOM = 1.1  # over the predicted peak, before a card that others may be using is tried
_SAME_ROOM = 1.05
_CONFIRMING_SECONDS = 60


def drive(settings: Settings, measure: bool, search: bool, timeout: float | None, session: Session) -> Report:
    return _Driver(session, Evidence(settings), timeout).work(measure, search)


class _Driver:
    def __init__(self, session: Session, evidence: Evidence, timeout: float | None) -> None:
        self._session, self._evidence, self._timeout = session, evidence, timeout
        self._weight_bytes = 0

    def work(self, measure: bool, search: bool) -> Report:
        evidence = self._evidence
        device = self._survey() if measure or evidence.settings.capacity is None else None
        if device and evidence.settings.capacity is None:
            evidence.settings = replace(evidence.settings, capacity=device.total)
        if not (device and measure):
            device, evidence.not_measured = None, "there is no CUDA device" if measure else "`measure` is off"

        self._session.status("tracing the steps on shapes")
        record = self._run("predicting.predict", False, search and device is None)
        if device and self._has_room(device) and (findings := self._measure(device)):
            return self._failed(Report("fit", crashes.verdict_for(findings), "", findings=findings))
        if device and search and evidence.trace and not evidence.obstacle:
            self._publish()
            record = self._run("predicting.predict", False, True)
        if evidence.obstacle and not (evidence.trace or evidence.measurement):
            record = self._compute_on_host() or record

        if not (evidence.trace or evidence.measurement):
            return self._failed(self._without_a_trace(record))
        evidence.largest = evidence.largest or Largest(None, self._why_no_search(record, search))
        return report_on(evidence)

    def _survey(self) -> Device | None:
        if not cuda.cards():
            return None
        return self._run("measuring.survey", on_cuda=True).ranks[0].result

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
            evidence.not_measured = f"{device.name} has only {format_bytes(device.free)} free"
        return not evidence.not_measured

    def _measure(self, device: Device) -> list[Finding]:
        """Adds the measurement to the evidence, or returns what went wrong."""
        evidence, settings = self._evidence, self._evidence.settings
        self._session.status(f"measuring on {device.name}")
        record = self._run("measuring.measure", on_cuda=True)
        measurement = record.ranks[0].result
        if measurement is None:
            evidence.not_measured = "the measuring process did not finish"
            return crashes.diagnose(record)
        if measurement.context is not None:
            evidence.settings = replace(settings, context=measurement.context)
        if measurement.error and (device.free + evidence.settings.context) * _SAME_ROOM < (settings.capacity or 0):
            # That says nothing about a card with more room than this one had.
            evidence.not_measured = f"it ran out of the {format_bytes(device.free)} that {device.name} had free"
            evidence.settings = settings
        else:
            evidence.measurement = measurement
        return []

    def _compute_on_host(self) -> JobRecord | None:
        obstacle = self._evidence.obstacle
        assert obstacle is not None
        if 2 * obstacle.host_bytes > host.limits().usable_bytes:  # the model as built, and the tracer's copy
            return None
        self._evidence.tried_on_host = True
        self._session.status("shapes depend on values, so the forward passes run on the CPU")
        return self._run("predicting.predict", True, False)

    def _without_a_trace(self, record: JobRecord) -> Report:
        findings, crash = crashes.diagnose(record), record.ranks[0].crash
        confirmed = crash is not None and (crash.bad_input or not self._evidence.options)  # or the source itself failed
        if crash and not confirmed and 2 * self._weight_bytes < host.limits().usable_bytes:
            self._session.status("checking whether the step also fails on real tensors")
            real = self._run("predicting.run_on_host", timeout=_CONFIRMING_SECONDS)
            again = crashes.diagnose(real)
            if real.ranks[0].crash and again[0].locations == findings[0].locations:
                findings, confirmed = again, True
        if confirmed:
            return Report("fit", crashes.verdict_for(findings), "", findings=findings)
        return unanswered(self._evidence, findings, raised=crash is not None)

    def _failed(self, report: Report) -> Report:
        self._session.failed = bool(report.findings)
        keys = ("peak_allocated_bytes", "peak_reserved_bytes", "fits", "largest_batch")
        report.facts = dict.fromkeys(keys)
        report.unknown = dict.fromkeys(keys, "the steps did not run to their end")
        return report

    def _why_no_search(self, record: JobRecord, search: bool) -> str:
        if self._evidence.settings.capacity is None:
            return 'no card was named: pass `gpu="24GiB"`'
        if not search:
            return "`search` is off"
        if self._evidence.obstacle or not self._evidence.trace:
            return "the step cannot be traced on shapes alone: try sizes with `batch_size`"
        return "the search was stopped" if record.ending == "stopped" else "the search did not finish"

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
        if kind == "options":
            evidence.options = found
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
