"""Drives `fit` for a script or a command: one run of it for each trace."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from trainkit.allocator.settings import parse_conf
from trainkit.errors import BadInput
from trainkit.job import startup
from trainkit.messages import crashes
from trainkit.observers.frames import Crash
from trainkit.observers.journal import JournalReader
from trainkit.observers.tracing.records import Trace, torchrun_variables
from trainkit.report import Finding, Report
from trainkit.runner.records import JobRecord
from trainkit.runner.scripts import Program
from trainkit.runner.session import Session
from trainkit.units import plural
from trainkit.verbs.fit import obstacles
from trainkit.verbs.fit.diagnosis import report_on
from trainkit.verbs.fit.driving import has_host_room, on_device, survey, why_no_search
from trainkit.verbs.fit.exploring import explore
from trainkit.verbs.fit.ledger import short_path
from trainkit.verbs.fit.records import Evidence, Largest, Obstacle, Remedy, ScriptPlan, Settings, first_line

_POLL_SECONDS = 0.05


@dataclass
class _Outcome:
    record: JobRecord | None = None  # None if the run was stopped before it began
    trace: Trace | None = None
    obstacle: Obstacle | None = None
    crash: Crash | None = None
    blind: str = ""
    kinds: set[str] = field(default_factory=set)  # of the entries in its journals
    notes: list[str] = field(default_factory=list)


def drive_script(program: Program, settings: Settings, search: bool, timeout: float | None, session: Session) -> Report:
    report = _Driver(program, Evidence(settings), timeout, session).work(search)
    session.failed = report.facts["peak_allocated_bytes"] is None and bool(report.findings)
    return report


class _Driver:
    def __init__(self, program: Program, evidence: Evidence, timeout: float | None, session: Session) -> None:
        self._program, self._evidence, self._timeout, self._session = program, evidence, timeout, session
        self._plan = ScriptPlan(evidence.settings)

    def work(self, search: bool) -> Report:
        evidence, session = self._evidence, self._session
        if re.search(r"(^|/)deepspeed$", "".join(self._program.command[:1])):
            return obstacles.deepspeed()
        if evidence.settings.capacity is None and (device := survey(session)):
            evidence.settings = on_device(evidence.settings, device)
        evidence.not_measured = "a script is only traced"
        outcome = self._run(replace(evidence.settings, batch_size=None))
        if "deepspeed" in outcome.kinds or obstacles.needs_deepspeed(outcome.crash):
            return obstacles.deepspeed()
        outcome = self._with_real_values(outcome)
        if outcome.trace is None or not outcome.trace.step_ends() or not outcome.trace.settings.get("on_card"):
            return self._without_a_trace(outcome)

        trace = outcome.trace
        evidence.notes = outcome.notes
        evidence.cut_short = _cut_short(outcome)
        evidence.settings = _with_its_conf(evidence.settings, trace)
        self._plan = replace(self._plan, written_batch=trace.batch_size or 0, has_loader=bool(trace.settings["loader"]))
        if (size := evidence.settings.batch_size) and size != trace.batch_size:
            resized = self._retrace(evidence.settings)
            if isinstance(resized, str):
                raise BadInput(f"batch_size={size:,} cannot be tried on this script: {resized}. Change the script's.")
            trace = resized
        evidence.trace = trace
        if search and not evidence.obstacle:
            session.publish(report_on(evidence))
            for _, found in explore(trace, evidence.settings, self._retrace):
                if isinstance(found, Remedy):
                    evidence.remedies.append(found)
                elif not session.stopping.is_set():
                    evidence.largest = found
        evidence.largest = evidence.largest or Largest(None, why_no_search(evidence, search, session.stopping.is_set()))
        return report_on(evidence)

    def _with_real_values(self, first: _Outcome) -> _Outcome:
        """Again, with weights, if the script turns out to read them."""
        evidence = self._evidence
        reads_weights = first.crash and not first.trace and re.search(r"\b[Mm]eta\b", first.crash.message)
        if not (has_host_room(first.obstacle.host_bytes) if first.obstacle else reads_weights):
            return first
        evidence.tried_on_host = True
        self._plan = replace(self._plan, real_values=True)
        second = self._run(replace(evidence.settings, batch_size=None))
        if second.trace is None:
            self._plan = replace(self._plan, real_values=False)
            return first
        frames = [frame for frame in reversed(first.crash.frames) if frame.is_user] if first.crash else []
        evidence.obstacle = first.obstacle or Obstacle("the values of its weights", frames, 0)
        return second

    def _retrace(self, settings: Settings) -> Trace | str:
        if not self._plan.written_batch:
            return "no batch was seen"
        outcome, first = self._run(settings), self._evidence.trace
        trace = outcome.trace
        if trace and trace.batch_size != settings.batch_size:
            return "its batches stayed as they were, since they are cut from data that is on the card"
        if trace and not (first and "no-validation" in trace.caveats - first.caveats):
            return trace
        return _cut_short(outcome) or "it took another path"

    def _run(self, settings: Settings) -> _Outcome:
        session, outcome = self._session, _Outcome()
        doing = f"trying batch {settings.batch_size:,}" if settings.batch_size else "tracing the script"
        session.status(doing)
        if (folder := session.new_folder()) is None:
            return outcome
        plan = replace(self._plan, settings=settings)
        orders = startup.Orders(f"{__package__}.following:observe", plan, guard_files=True, seed=True, on_cpu="never")
        ranks = torchrun_variables(self._program.ranks) if self._program.ranks else {}
        program = replace(self._program, ranks=None, env={**self._program.env, **ranks, "CUDA_VISIBLE_DEVICES": ""})
        job = program.job(orders, folder, timeout=self._timeout, sample_seconds=None, exits_as_script=True)
        handle, reader = session.start(job, shown=False), JournalReader(folder)
        while outcome.record is None:
            outcome.record = handle.wait(_POLL_SECONDS)
            for _, (kind, payload) in reader.news():
                self._receive(outcome, kind, payload)
                if kind == "steps":
                    session.status(f"{doing}: {plural(payload, 'step')}")
                elif kind == "torch":
                    session.environment["torch"] = payload
                elif kind in ("done", "obstacle", "deepspeed", "blind"):
                    handle.stop()
        outcome.crash = outcome.crash or outcome.record.ranks[0].crash
        if release := startup.too_old(folder):
            outcome.blind = f"The job runs on {release}, which is too old to be traced."
        return outcome

    @staticmethod
    def _receive(outcome: _Outcome, kind: str, payload: Any) -> None:
        outcome.kinds.add(kind)
        if kind in ("trace", "obstacle", "blind"):
            setattr(outcome, kind, payload)
        elif kind == "crash":
            outcome.crash = outcome.crash or payload
        elif kind == "note" and payload not in outcome.notes:
            outcome.notes.append(payload)

    def _without_a_trace(self, outcome: _Outcome) -> Report:
        record, crash = outcome.record, outcome.crash
        if outcome.blind:
            return obstacles.blind(outcome.blind)
        if record is None or self._session.stopping.is_set():
            return obstacles.without_figures([])
        if outcome.obstacle:
            self._evidence.obstacle = outcome.obstacle
            return obstacles.needs_values(self._evidence, [])
        if crash:
            record.ranks[0].crash, record.ranks[0].state, record.device = crash, "failed", "cpu"
        findings: list[Finding] = crashes.diagnose(record)
        if crash and not obstacles.is_the_scripts_own(crash, has_begun="begun" in outcome.kinds):
            return obstacles.untraceable(findings[0], "It was not run on real tensors.")
        if findings:
            return obstacles.without_figures(findings)
        return obstacles.no_training("torch" in outcome.kinds, outcome.trace)


def _cut_short(outcome: _Outcome) -> str:
    """Why a run that gave a trace did not go as far as it should have."""
    if outcome.obstacle:
        what, frames = f"it reached {outcome.obstacle.reader}", outcome.obstacle.frames
    elif crash := outcome.crash:
        what = f"it raised {crash.type}: {first_line(crash.message)}"
        frames = [frame for frame in reversed(crash.frames) if frame.is_user]
    elif "done" in outcome.kinds or outcome.record is None or outcome.record.succeeded:
        return ""
    else:
        findings = crashes.diagnose(outcome.record)
        return f"it ended early: {findings[0].headline}" if findings else "it was stopped"
    return what.removesuffix(".") + "".join(f" ({short_path(frame.file)}:{frame.line})" for frame in frames[:1])


def _with_its_conf(settings: Settings, trace: Trace) -> Settings:
    """The allocator options in the job's own environment, unless others were asked for."""
    conf = settings.conf or str(trace.settings["conf"])
    try:
        parse_conf(conf)
    except BadInput:
        trace.caveats.add("conf")
        return settings
    return replace(settings, conf=conf)
