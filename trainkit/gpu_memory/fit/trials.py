"""The runs that `fit` makes, in order: trace, fall back on real values, measure, and search."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from trainkit.errors import BadInput
from trainkit.gpu_memory.fit.diagnosis import findings
from trainkit.gpu_memory.fit.diagnosis.accounting import Usage
from trainkit.gpu_memory.fit.diagnosis.exploring import explore
from trainkit.gpu_memory.fit.records import (
    ChildRun,
    Device,
    FitPlan,
    Largest,
    Measurement,
    Observations,
    Obstacle,
    Settings,
)
from trainkit.gpu_memory.fit.report import report_on
from trainkit.gpu_memory.gpus import ASSUMED_CONTEXT
from trainkit.gpu_memory.settings import parse_conf
from trainkit.inject import startup
from trainkit.inject.tracing.records import Trace, torchrun_variables
from trainkit.report import Finding, Report
from trainkit.run import gpu_meter, gpu_probe, host_meter
from trainkit.run.following import Follower
from trainkit.run.job import JobHandle
from trainkit.run.program import Program
from trainkit.run.records import Job
from trainkit.run.session import Session
from trainkit.units import format_bytes, plural

_HEADROOM = 1.1  # over the predicted peak, before a GPU that others may be using is tried
_SAME_ROOM = 1.05
_CONFIRMING_SECONDS = 60
_SLOWEST_RETRACE, _LEAST_RETRACE_SECONDS = 10, 30  # a loop over the batch's first dimension grows with the batch
_LAST_ENTRIES = ("done", "obstacle", "deepspeed", "blind")  # after these, a job waits to be ended
_DOING = {
    "shapes": "tracing the steps on shapes",
    "values": "shapes depend on values, so the forward passes run on the CPU",
    "cuda": "measuring on the GPU",
    "host": "checking whether the job also fails on real tensors",
}


class FitRuns:
    def __init__(self, program: Program, settings: Settings, session: Session, timeout: float | None) -> None:
        """`timeout` is for each run."""
        self._program, self._session, self._timeout = program, session, timeout
        self._longest_run = 0.0
        self._observed = Observations(settings, is_input_made_up=bool(program.alone))
        self._plan = FitPlan(settings, knows_devices=_knows_devices(program))

    def work(self, measure: bool, search: bool) -> Report:
        observed, device = self._observed, self._find_gpu(measure)
        # Where a script's batches come from is known only once it has run as it is written.
        first = observed.settings if self._program.loop else replace(observed.settings, batch_size=None)
        self._plan = replace(self._plan, settings=first)
        child = self._run()
        if "deepspeed" in child.told:
            return findings.deepspeed()
        observed.depends_on_values = "obstacle" in child.told
        if not (device and child.latest("obstacle")):
            child = self._with_real_values(child)
        if (trace := child.latest("trace")) and "larger-later" in trace.caveats and not child.crash:
            self._plan = replace(self._plan, visits_every_epoch=True)
            child = self._run()
        self._take_trace(child)
        if device and self._has_room(device) and (failures := self._measure(device)):
            return findings.without_figures(failures)
        if not (observed.trace or observed.measurement):
            return findings.without_trace(observed, child, self._on_real_tensors(child))
        if search and observed.trace and not observed.obstacle:
            self._session.first_answer(report_on(observed))
            self._search(observed.trace)
        observed.largest = observed.largest or Largest(None, self._why_no_largest(search))
        return report_on(observed)

    def _find_gpu(self, measure: bool) -> Device | None:
        """Takes what the caller left open from this machine's GPU, and returns the GPU if it can be measured on."""
        observed, settings = self._observed, self._observed.settings
        device = _survey(self._session) if (measure and settings.loop) or settings.capacity is None else None
        observed.not_measured = _why_not_measured(settings, device, measure)
        if device and (settings.capacity is None or not observed.not_measured):
            observed.settings = _on_device(settings, device)
            others = device.total - device.free - observed.settings.context
            observed.is_gpu_shared = settings.capacity is None and others > ASSUMED_CONTEXT
        return None if observed.not_measured else device

    def _with_real_values(self, first: ChildRun) -> ChildRun:
        """Again, with weights, if the job turns out to read them."""
        observed, obstacle, crash = self._observed, first.latest("obstacle"), first.crash
        reads_weights = crash and not first.latest("trace") and findings.is_about_meta(crash)
        if not (_has_host_room(obstacle.host_bytes) if obstacle else reads_weights):
            return first
        observed.tried_on_host = True
        second = self._run(method="values")
        if second.latest("trace") is None:
            return first if obstacle is None or second.crash is None or findings.needs_confirming(second) else second
        self._plan = replace(self._plan, method="values")
        observed.obstacle = obstacle or Obstacle("the values of its weights", findings.user_frames_of(crash), 0)
        return second

    def _take_trace(self, child: ChildRun) -> None:
        observed, trace = self._observed, child.latest("trace")
        if trace is None or not trace.step_ends() or not trace.trains_on_gpu:
            return
        observed.notes = list(dict.fromkeys(child.told.get("note", ())))
        observed.cut_short, observed.failures = findings.cut_short(child), findings.failures_in(child)
        observed.settings = _with_its_conf(replace(observed.settings, batch_dim=trace.batch_dim), trace)
        if self._plan.settings.batch_size is None:
            self._plan = replace(self._plan, written_batch=trace.batch_size or 0, has_loader=trace.has_loader)
            if (size := observed.settings.batch_size) and size != trace.batch_size:
                trace = self._retrace(observed.settings) if trace.batch_size else "no batch was seen"
            if isinstance(trace, str):
                raise BadInput(f"batch_size={size:,} cannot be tried on this script: {trace}. Change the script's.")
        observed.trace = trace

    def _on_real_tensors(self, child: ChildRun) -> ChildRun | None:
        if not findings.needs_confirming(child) or not _has_host_room(max(child.told.get("weights", [0]))):
            return None
        plain = self._plan.settings.with_loop(ddp=False, shard=None, optimizer="SGD")
        return self._run(settings=replace(plain, batch_size=None), method="host")

    def _has_room(self, device: Device) -> bool:
        observed = self._observed
        if observed.trace is None:
            return not self._session.stopping.is_set()  # only trying can tell
        predicted = Usage(observed.trace, observed.settings)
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
        steps = len(observed.trace.step_ends()) if observed.trace else settings.steps
        child = self._run(settings=replace(settings, steps=steps), method="cuda")
        if child.crash and child.crash.type == "OutOfMemoryError":
            if (device.free + settings.context) * _SAME_ROOM < (settings.capacity or 0):  # another GPU may have room
                observed.not_measured = f"it ran out of the {format_bytes(device.free)} free on {device.chip.name}"
            else:
                observed.measurement = Measurement(device.chip.name, Trace(), 0, 0, None, child.crash.message)
        elif measurement := child.latest("measurement"):
            observed.measurement, observed.notes = measurement, list(dict.fromkeys(child.told.get("note", ())))
            observed.settings = replace(settings, context=measurement.context or settings.context)
        else:
            observed.not_measured = "the measuring process did not finish"
            return findings.findings_of(child)
        return []

    def _search(self, trace: Trace) -> None:
        observed, limit = self._observed, max(_SLOWEST_RETRACE * self._longest_run, _LEAST_RETRACE_SECONDS)
        self._timeout = min(limit, self._timeout or limit)
        for found in explore(trace, observed.settings, self._retrace):
            if not isinstance(found, Largest):
                observed.remedies.append(found)
            elif not self._session.stopping.is_set():
                observed.largest = found

    def _why_no_largest(self, search: bool) -> str:
        if self._observed.settings.capacity is None:
            return 'no GPU was named: pass `gpu="T4"` or `gpu="24GiB"`'
        if not search:
            return "`search` is off"
        if self._observed.obstacle or not self._observed.trace:
            return "the step cannot be traced on shapes alone: try sizes with `batch_size`"
        return "the search was stopped" if self._session.stopping.is_set() else "the search did not finish"

    def _retrace(self, settings: Settings) -> Trace | str:
        """Another trace, or why there is none. The job ran as given, so a failure now is not the user's error."""
        child, first = self._run(settings=settings), self._observed.trace
        trace = child.latest("trace")
        if child.record.ending == "timeout":
            return "tracing it took too long"
        if trace and settings.batch_size not in (None, trace.batch_size):
            return "its batches stayed as they were, since they are cut from data that is on the GPU"
        if trace and not (first and "no-validation" in trace.caveats - first.caveats):
            return trace
        return findings.cut_short(child) or "it took another path"

    def _run(self, **changes: Any) -> ChildRun:
        plan = replace(self._plan, **changes)
        settings = plan.settings
        doing = f"trying batch {settings.batch_size:,}" if settings.batch_size else _DOING[plan.method]
        self._session.status(doing)
        is_measured, ranks = plan.method == "cuda", self._program.ranks
        env = {**self._program.env, **(torchrun_variables(ranks) if ranks else {})}
        # Both names are set, so that options in the caller's environment cannot differ from the ones reported.
        conf = dict.fromkeys(("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"), settings.conf)
        env |= conf if is_measured else {"CUDA_VISIBLE_DEVICES": "-1"}
        job = Job(
            device="auto" if is_measured else "cpu",
            process_group=False,
            timeout=_CONFIRMING_SECONDS if plan.method == "host" else self._timeout,
            sample_seconds=0.1 if is_measured else None,
            exits_as_script=True,
        )
        config = startup.JobConfig(plan, seed=True, on_cpu="always" if plan.method == "host" else "never")
        program = replace(self._program, ranks=None, env=env, loop=settings.loop)
        handle = program.start(self._session, config, job, shown=is_measured)
        follower = _ChildFollower(handle, lambda steps: self._session.status(f"{doing}: {plural(steps, 'step')}"))
        if too_old := self._session.follow(handle, follower).too_old:
            follower.child.add("blind", f"The job runs on {too_old}, which is too old to be traced.")
        self._longest_run = max(self._longest_run, handle.record.seconds)
        return follower.child


class _ChildFollower(Follower):
    poll_seconds = 0.02

    def __init__(self, handle: JobHandle, show_steps: Callable[[int], None]) -> None:
        self.child, self._handle, self._show_steps = ChildRun(handle.record), handle, show_steps

    def entry(self, pid: int, kind: str, payload: Any) -> None:
        self.child.add(kind, payload)
        if kind == "steps":
            self._show_steps(payload)
        elif kind in _LAST_ENTRIES:
            self._handle.stop()


def _knows_devices(program: Program) -> bool:
    """Whether every tensor is made in the trace, by code that was told of the GPU."""
    source = program.source
    if source is None:
        return program.loop is None
    has_tensors = any(hasattr(value, "cuda") for value in source.inherited.values())
    return not has_tensors and (program.loop is None or (bool(program.alone) and "cpu" not in source.text))


def _survey(outer: Session) -> Device | None:
    job = Job(_look_at_gpu, process_group=False, sample_seconds=None)
    record = gpu_probe.run_apart(outer, job) if gpu_meter.cards() else None
    return record.ranks[0].result if record else None


def _look_at_gpu(_: object) -> Device | None:
    from trainkit.gpu_memory.fit.observe.recorder import survey

    return survey()


def _why_not_measured(settings: Settings, device: Device | None, measure: bool) -> str:
    if settings.loop is None:
        return "for a script, trainkit calculates only the shapes of the tensors"
    if not measure:
        return "`measure` is off"
    if device is None:
        return "there is no CUDA device"
    if (backend := device.allocator) != "native":
        return f"trainkit measures and models only PyTorch's native allocator, and `backend:{backend}` is set"
    if settings.loop.shard:
        return "sharding takes several ranks"
    if settings.chip and settings.chip.capability[0] != device.chip.capability[0]:
        return f"{device.chip.name} runs other kernels than {settings.card}"
    return ""


def _on_device(settings: Settings, device: Device) -> Settings:
    context = device.context if device.context and settings.context == ASSUMED_CONTEXT else settings.context
    chip = settings.chip or device.chip
    if settings.chip is None and settings.capacity not in (None, device.total):
        chip = replace(chip, name="")  # its kernels, on a GPU of another size
    return replace(settings, capacity=settings.capacity or device.total, context=context, chip=chip)


def _has_host_room(size: int) -> bool:
    return 2 * size < host_meter.limits().usable_bytes  # the model as built, and the tracer's copy or the gradients


def _with_its_conf(settings: Settings, trace: Trace) -> Settings:
    """The allocator options in the job's own environment, unless others were asked for."""
    conf = settings.conf or ("" if settings.loop else str(trace.settings["conf"]))
    try:
        parse_conf(conf)
    except BadInput:
        trace.caveats.add("conf")
        return settings
    return replace(settings, conf=conf)
