"""The child processes that `fit` runs, and their order: trace, fall back on real values, measure, and explore."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainkit.allocator.cards import ASSUMED_CONTEXT
from trainkit.allocator.settings import parse_conf
from trainkit.errors import BadInput
from trainkit.job import startup
from trainkit.messages import crashes
from trainkit.meters import cuda, host
from trainkit.observers.tracing.records import Trace, torchrun_variables
from trainkit.report import Finding, Report
from trainkit.runner.following import Follower
from trainkit.runner.job_handle import JobHandle
from trainkit.runner.records import Job
from trainkit.runner.run import Run
from trainkit.runner.scripts import Program
from trainkit.runner.session import Session
from trainkit.units import format_bytes, plural
from trainkit.verbs.fit.diagnosis import obstacles
from trainkit.verbs.fit.diagnosis.accounting import replay
from trainkit.verbs.fit.diagnosis.exploring import explore
from trainkit.verbs.fit.in_job import entry
from trainkit.verbs.fit.records import ChildRun, Device, Largest, Observations, Obstacle, ScriptPlan, Settings
from trainkit.verbs.fit.reporting.report import report_on

_HEADROOM = 1.1  # over the predicted peak, before a card that others may be using is tried
_SAME_ROOM = 1.05
_CONFIRMING_SECONDS = 60
_LAST_WORDS = ("done", "obstacle", "deepspeed", "blind")  # after these, a script waits to be ended


@dataclass(frozen=True)
class Effort:
    measure: bool
    search: bool
    timeout: float | None  # for each child process


def drive_functions(
    settings: Settings, effort: Effort, as_script: Callable[[], Run] | None, session: Session
) -> Report:
    """`as_script` is for a source that cannot be loaded, since it has a loop of its own beside the functions."""
    driver = _FunctionsDriver(settings, effort, session)
    report = driver.work()
    if as_script and not driver.loaded and not session.stopping.is_set():
        other = as_script().wait_within(session)
        report = report if other.facts.get("peak_allocated_bytes") is None else other
    return _with_state(report, session)


def drive_script(program: Program, settings: Settings, effort: Effort, session: Session) -> Report:
    return _with_state(_ScriptDriver(program, settings, effort, session).work(), session)


def _with_state(report: Report, session: Session) -> Report:
    session.failed = bool(report.findings) and report.facts["peak_allocated_bytes"] is report.facts["fits"] is None
    return report


class _ChildFollower(Follower):
    """`hear` gets each entry of the job's journals, and says whether to end the job."""

    poll_seconds = 0.02

    def __init__(self, handle: JobHandle, hear: Callable[[str, Any], bool]) -> None:
        self.child, self._handle, self._hear = ChildRun(handle.record), handle, hear

    def entry(self, pid: int, kind: str, payload: Any) -> None:
        self.child.add(kind, payload)
        if self._hear(kind, payload):
            self._handle.stop()


class _Driver:
    def __init__(self, settings: Settings, effort: Effort, session: Session) -> None:
        self._observed, self._effort, self._session = Observations(settings), effort, session

    def _find_card(self, why_not_measured: Callable[[Device | None], str], may_measure: bool) -> Device | None:
        """Takes what the caller left open from this machine's card, and returns the card if it can be measured on."""
        observed, settings = self._observed, self._observed.settings
        device = _survey(self._session) if may_measure or settings.capacity is None else None
        observed.not_measured = why_not_measured(device)
        if device and (settings.capacity is None or not observed.not_measured):
            observed.settings = _on_device(settings, device)
        return None if observed.not_measured else device

    def _run(self, handle: JobHandle, hear: Callable[[str, Any], bool]) -> ChildRun:
        listener = _ChildFollower(handle, hear)
        record = self._session.follow(handle, listener)
        if record.too_old:
            listener.child.add("blind", f"The job runs on {record.too_old}, which is too old to be traced.")
        return listener.child

    def _publish(self) -> None:
        self._session.publish(report_on(self._observed))

    def _report(self) -> Report:
        observed = self._observed
        if observed.settings.capacity is None:
            why = 'no card was named: pass `gpu="T4"` or `gpu="24GiB"`'
        elif not self._effort.search:
            why = "`search` is off"
        elif observed.obstacle or not observed.trace:
            why = "the step cannot be traced on shapes alone: try sizes with `batch_size`"
        else:
            why = "the search was stopped" if self._session.stopping.is_set() else "the search did not finish"
        observed.largest = observed.largest or Largest(None, why)
        return report_on(observed)


class _FunctionsDriver(_Driver):
    """One child traces the built-in loop many times, so that the source and its batches are loaded once."""

    loaded = False  # the source's own top level has run

    def work(self) -> Report:
        observed, search = self._observed, self._effort.search
        device = self._find_card(self._why_not_measured, self._effort.measure)
        self._session.status("tracing the steps on shapes")
        child = self._call("predicting.predict", False, search and device is None)
        if device and self._has_room(device) and (findings := self._measure(device)):
            return obstacles.without_figures(findings)
        if device and search and observed.trace and not observed.obstacle:
            self._publish()
            self._call("predicting.predict", False, True)
        is_blocked = not (observed.trace or observed.measurement)
        if is_blocked and observed.obstacle and _has_host_room(observed.obstacle.host_bytes):
            observed.tried_on_host = True
            self._session.status("shapes depend on values, so the forward passes run on the CPU")
            child = self._call("predicting.predict", True, False)
        if observed.trace or observed.measurement:
            return self._report()
        on_real_tensors = None
        if obstacles.needs_confirming(child) and _has_host_room(child.latest("weights") or 0):
            self._session.status("checking whether the step also fails on real tensors")
            on_real_tensors = self._call("predicting.run_on_host", timeout=_CONFIRMING_SECONDS)
        return obstacles.of_functions(observed, child, on_real_tensors)

    def _why_not_measured(self, device: Device | None) -> str:
        settings = self._observed.settings
        if not self._effort.measure:
            return "`measure` is off"
        if device is None:
            return "there is no CUDA device"
        if (backend := device.allocator) != "native":
            return f"trainkit measures and models only PyTorch's native allocator, and `backend:{backend}` is set"
        if settings.shard:
            return "sharding takes several ranks"
        if settings.chip and settings.chip.capability[0] != device.chip.capability[0]:
            return f"{device.chip.name} runs other kernels than {settings.card}"
        return ""

    def _has_room(self, device: Device) -> bool:
        observed = self._observed
        if observed.trace is None:
            return not self._session.stopping.is_set()  # only trying can tell
        predicted = replay(observed.trace, observed.settings)
        whole_card = observed.settings.capacity == device.total
        needed = predicted.peak_allocated if whole_card else predicted.peak_reserved
        if predicted.failure:
            observed.not_measured = "the job is predicted not to fit"
        elif needed * _HEADROOM > device.free:
            observed.not_measured = f"{device.chip.name} has only {format_bytes(device.free)} free"
        return not observed.not_measured

    def _measure(self, device: Device) -> list[Finding]:
        """Adds the measurement to the observations, or returns what went wrong."""
        observed, settings = self._observed, self._observed.settings
        self._session.status(f"measuring on {device.chip.name}")
        child = self._call("measuring.measure", on_cuda=True)
        if (measurement := child.latest("measurement")) is None:
            observed.not_measured = "the measuring process did not finish"
            return crashes.diagnose(child.record)
        if measurement.context is not None:
            observed.settings = replace(settings, context=measurement.context)
        if measurement.error and (device.free + observed.settings.context) * _SAME_ROOM < (settings.capacity or 0):
            # That says nothing about a card with more room than this one had.
            observed.not_measured = f"it ran out of the {format_bytes(device.free)} that {device.chip.name} had free"
            observed.settings = settings
        else:
            observed.measurement = measurement
        return []

    def _call(self, task: str, *args: Any, on_cuda: bool = False, timeout: float | None = None) -> ChildRun:
        settings = self._observed.settings
        # Both names are set, so that options in the caller's environment cannot differ from the ones reported.
        env = dict.fromkeys(("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"), settings.conf) if on_cuda else {}
        job = Job(
            args=(task, settings, *args),
            device="auto" if on_cuda else "cpu",
            process_group=False,
            timeout=timeout or self._effort.timeout,
            sample_seconds=0.1 if on_cuda else None,
        )
        handle = Program(loop=entry.run, env=env).start(self._session, startup.Orders(on_cpu="never"), job, on_cuda)
        return self._run(handle, self._hear)

    def _hear(self, kind: str, found: Any) -> bool:
        if kind in ("trace", "longer", "obstacle", "largest"):
            setattr(self._observed, kind, found)
        if kind == "loaded":
            self.loaded = True
        elif kind == "remedy":
            self._observed.remedies.append(found)
        elif kind == "slow":
            self._publish()
        elif kind in ("trace", "largest"):
            self._session.status("searching for the largest batch" if kind == "trace" else "trying remedies")
        return False


class _ScriptDriver(_Driver):
    """The script runs once for each trace."""

    def __init__(self, program: Program, settings: Settings, effort: Effort, session: Session) -> None:
        super().__init__(settings, effort, session)
        self._program, self._plan = program, ScriptPlan(settings)

    def work(self) -> Report:
        observed = self._observed
        if Path(*self._program.command[:1]).name == "deepspeed":
            return obstacles.deepspeed()
        self._find_card(lambda _: "a script is only traced", may_measure=False)
        child = self._trace(replace(observed.settings, batch_size=None))
        if obstacles.needs_deepspeed(child):
            return obstacles.deepspeed()
        child = self._with_real_values(child)
        trace = child.latest("trace")
        if trace is None or not trace.step_ends() or not trace.settings.get("on_card"):
            return obstacles.of_script(observed, child, self._session.stopping.is_set())

        observed.notes = list(dict.fromkeys(child.told.get("note", ())))
        observed.cut_short = obstacles.cut_short(child)
        observed.settings = _with_its_conf(observed.settings, trace)
        self._plan = replace(self._plan, written_batch=trace.batch_size or 0, has_loader=bool(trace.settings["loader"]))
        if (size := observed.settings.batch_size) and size != trace.batch_size:
            trace = self._retrace(observed.settings)
            if isinstance(trace, str):
                raise BadInput(f"batch_size={size:,} cannot be tried on this script: {trace}. Change the script's.")
        observed.trace = trace
        if self._effort.search and not observed.obstacle:
            self._publish()
            for _, found in explore(trace, observed.settings, self._retrace):
                if not isinstance(found, Largest):
                    observed.remedies.append(found)
                elif not self._session.stopping.is_set():
                    observed.largest = found
        return self._report()

    def _with_real_values(self, first: ChildRun) -> ChildRun:
        """Again, with weights, if the script turns out to read them."""
        observed, obstacle, crash = self._observed, first.latest("obstacle"), first.crash
        reads_weights = crash and not first.latest("trace") and obstacles.is_about_meta(crash)
        if not (_has_host_room(obstacle.host_bytes) if obstacle else reads_weights):
            return first
        observed.tried_on_host = True
        self._plan = replace(self._plan, real_values=True)
        second = self._trace(replace(observed.settings, batch_size=None))
        if second.latest("trace") is None:
            self._plan = replace(self._plan, real_values=False)
            return first
        observed.obstacle = obstacle or Obstacle("the values of its weights", obstacles.user_frames_of(crash), 0)
        return second

    def _retrace(self, settings: Settings) -> Trace | str:
        if not self._plan.written_batch:
            return "no batch was seen"
        child, first = self._trace(settings), self._observed.trace
        trace = child.latest("trace")
        if trace and trace.batch_size != settings.batch_size:
            return "its batches stayed as they were, since they are cut from data that is on the card"
        if trace and not (first and "no-validation" in trace.caveats - first.caveats):
            return trace
        return obstacles.cut_short(child) or "it took another path"

    def _trace(self, settings: Settings) -> ChildRun:
        doing = f"trying batch {settings.batch_size:,}" if settings.batch_size else "tracing the script"
        self._session.status(doing)

        def hear(kind: str, payload: Any) -> bool:
            if kind == "steps":
                self._session.status(f"{doing}: {plural(payload, 'step')}")
            return kind in _LAST_WORDS

        observer, plan = "trainkit.verbs.fit.in_job.following:observe", replace(self._plan, settings=settings)
        orders = startup.Orders(observer, plan, seed=True, on_cpu="never")
        ranks = torchrun_variables(self._program.ranks) if self._program.ranks else {}
        program = replace(self._program, ranks=None, env={**self._program.env, **ranks, "CUDA_VISIBLE_DEVICES": ""})
        job = Job(timeout=self._effort.timeout, sample_seconds=None, exits_as_script=True)
        return self._run(program.start(self._session, orders, job), hear)


def _survey(outer: Session) -> Device | None:
    """This machine's card. It has a run of its own, so that none of the user's code is loaded."""
    found: list[Device | None] = [None]

    def ask(session: Session) -> Report:
        job = Job(entry.survey, process_group=False, sample_seconds=None)
        found[0] = session.run(job, shown=False).ranks[0].result
        return Report("fit", "healthy", "")

    if cuda.cards():
        Run(ask, verb="fit").wait_within(outer)
    return found[0]


def _on_device(settings: Settings, device: Device) -> Settings:
    context = device.context if device.context and settings.context == ASSUMED_CONTEXT else settings.context
    chip = settings.chip or device.chip
    if settings.chip is None and settings.capacity not in (None, device.total):
        chip = replace(chip, name="")  # its kernels, on a card of another size
    return replace(settings, capacity=settings.capacity or device.total, context=context, chip=chip)


def _has_host_room(size: int) -> bool:
    return 2 * size < host.limits().usable_bytes  # the model as built, and the tracer's copy or the gradients


def _with_its_conf(settings: Settings, trace: Trace) -> Settings:
    """The allocator options in the job's own environment, unless others were asked for."""
    conf = settings.conf or str(trace.settings["conf"])
    try:
        parse_conf(conf)
    except BadInput:
        trace.caveats.add("conf")
        return settings
    return replace(settings, conf=conf)
