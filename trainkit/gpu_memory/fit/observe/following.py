"""Installs a recorder in the job, and ends the job when enough steps have been recorded."""

import atexit
import os
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

import torch

from trainkit.gpu_memory.fit.diagnosis.accounting import growth_in, may_grow
from trainkit.gpu_memory.fit.observe.pace import MOST_EVENTS, Pace, hurry
from trainkit.gpu_memory.fit.observe.phases import STEPS_THAT_SHOW_THE_LOOP, PhaseObserver
from trainkit.gpu_memory.fit.observe.recorder import CudaRecorder, TraceRecorder
from trainkit.gpu_memory.fit.records import MODELLED_TORCH, MOST_STEPS_TO_JUDGE, FitPlan, Obstacle
from trainkit.gpu_memory.growth import FEWEST_STEPS
from trainkit.inject import inside, journal
from trainkit.inject.clock import Clock, Listener
from trainkit.inject.exits import refuse_deepspeed
from trainkit.inject.frames import model_frames, stack
from trainkit.inject.patches import Patcher
from trainkit.inject.skipping import hand_out, range_for
from trainkit.inject.tracing.memory import DeviceMemory
from trainkit.inject.tracing.one_rank import be_the_only_rank
from trainkit.inject.tracing.pretend import can_swap_tensors, move_by_new_parameters
from trainkit.inject.tracing.records import Allocation, Trace, WrongDevice
from trainkit.inject.tracing.start import start_tracing
from trainkit.inject.tracing.values import NeedsValues
from trainkit.run.source import Source

_MOST_STEPS_FOR_EVERY_OPTIMIZER = 12  # to wait until each one has its state in a forward pass


def observe(plan: FitPlan, patcher: Patcher) -> None:
    """Tells the journal "trace" or "measurement", and "obstacle", "deepspeed" or "done" before it waits to be ended."""
    refuse_deepspeed(patcher)
    if plan.method == "cuda":
        _measure(plan, patcher)
    elif plan.method == "host":
        be_the_only_rank(patcher, Trace(), lambda _: None, lambda _: None)
        Clock(patcher, _StepLimit(plan.settings.steps))
    else:
        _Tracing(plan, patcher)


class _StepLimit(Listener):
    def __init__(self, steps: int) -> None:
        self._left = steps

    def stepped(self, optimizer: torch.optim.Optimizer) -> None:
        self._left -= 1
        if not self._left:
            journal.wait_to_be_ended("done")


def _measure(plan: FitPlan, patcher: Patcher) -> None:
    def end_if_done() -> None:
        if pace.steps >= max(plan.settings.steps, STEPS_THAT_SHOW_THE_LOOP):
            journal.tell("measurement", recorder.measurement())
            journal.wait_to_be_ended("done")

    recorder, pace = CudaRecorder(plan.settings), Pace(DeviceMemory(Allocation), lambda: False, lambda: None)
    be_the_only_rank(
        patcher, recorder.trace, lambda bucket: recorder.label([(bucket, None)], "gradients"), lambda _: None
    )
    PhaseObserver(plan, patcher, recorder, pace).on_step = end_if_done


def _in_a_metric() -> bool:
    """A metric may be called inside the model, as in Lightning. Its values never decide what the model allocates."""
    return any(frame.f_globals.get("__name__", "").startswith("torchmetrics.") for frame in stack())


class _Tracing:
    def __init__(self, plan: FitPlan, patcher: Patcher) -> None:
        self._plan, self._pid, self._patcher = plan, os.getpid(), patcher
        self._recorder = TraceRecorder(plan.settings, plan.method == "values")
        self._kept_per_step = 0
        tracer = self._recorder.tracer
        self._pace = pace = Pace(tracer.memory, self._has_had_enough, self._finish)
        start_tracing(patcher, tracer)
        if not can_swap_tensors():
            move_by_new_parameters(patcher, lambda: bool(self._phases.optimizers))
        self._phases = phases = PhaseObserver(plan, patcher, self._recorder, pace)
        phases.on_step, phases.feed.tracer = self._stepped, tracer
        if plan.skips_ahead:
            our_range = range_for(pace.run_range, lambda: pace.in_model)
            pace.visits_every_epoch = plan.visits_every_epoch
            patcher.wrap(Source, "run_as_main", self._run_cell)
            phases.on_set_up = lambda: hand_out(our_range)
            tracer.may_guess = lambda: not pace.in_model or _in_a_metric()
            hurry(patcher, pace, tracer)
        if not plan.has_loader:
            tracer.arriving = phases.feed.uploaded
        patcher.wrap(NeedsValues, "__init__", self._needs_values)
        tracer.on_wrong_device = self._wrong_device
        self._has_judged_growth = self._has_told_of_a_device = self._has_ended = False
        atexit.register(self._at_exit)

    def _stepped(self) -> None:
        if self._pace.leaving:
            self._publish() if self._plan.skips_ahead else self._finish()

    def _run_cell(self, run: Callable[[Source], None], source: Source) -> None:
        """Without a GPU, an earlier cell's `model.to(device)` has left the model on the CPU."""
        for value in source.inherited.values():
            if isinstance(value, torch.nn.Module):
                value.cuda()
        run(source)

    def _wrong_device(self, problem: str) -> None:
        if not self._plan.knows_devices:
            self._recorder.trace.caveats.add("host-operands")
        elif not self._has_told_of_a_device:
            self._has_told_of_a_device = True
            journal.tell("wrong_device", WrongDevice(problem, model_frames()))

    def _has_had_enough(self) -> bool:
        self._has_judged_growth = self._has_judged_growth or self._can_judge_growth()
        return self._has_judged_growth and not self._phases.feed.has_more_to_show()

    def _can_judge_growth(self) -> bool:
        steps, wanted = self._pace.steps, max(self._plan.settings.steps, STEPS_THAT_SHOW_THE_LOOP)
        fewest = min(self._phases.optimizers.values(), default=steps)
        if steps < wanted or (fewest < STEPS_THAT_SHOW_THE_LOOP and steps < _MOST_STEPS_FOR_EVERY_OPTIMIZER):
            return False
        trace = self._recorder.close()
        whole = [phase for phase in trace.phases if phase.step < steps - 1]  # the latest step has yet to clear up
        trace = replace(trace, phases=whole, events=trace.events[: trace.phases[len(whole)].start])
        if not may_grow(trace):
            return True
        if (growth := growth_in(trace)) is None:
            return False
        is_cheap = len(trace.events) < MOST_EVENTS and steps < MOST_STEPS_TO_JUDGE
        if growth.kept and (is_cheap or steps < 2 * FEWEST_STEPS):
            return False
        self._kept_per_step = growth.per_step if growth.kept else 0
        return True

    def _publish(self) -> None:
        trace, pace = self._recorder.close(), self._pace
        trace.settings["conf"] = os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
        lacks_validation = self._plan.skips_ahead and not pace.has_validated
        trace.caveats = trace.caveats | ({"no-validation"} if lacks_validation else set())
        trace.caveats |= {"later-stages"} if self._plan.skips_ahead and not self._has_ended else set()
        trace.caveats |= {"other-torch"} if not torch.__version__.startswith(f"{MODELLED_TORCH}.") else set()
        trace.still_to_come = trace.still_to_come | {
            "epoch": self._kept_per_step * pace.steps_skipped,
            "prefetch": pace.batches_ahead * self._phases.batch_bytes,
        }
        if "validation-graphs" in trace.caveats:  # graphs are not joined
            trace.still_to_come.pop("joining", None)
        journal.tell("trace", trace)

    def _at_exit(self) -> None:
        self._has_ended = True
        if self._pace.passes and os.getpid() == self._pid and self._plan.skips_ahead:
            if inside.link.pid != self._pid:
                self._finish()
            self._publish()  # a forked script has yet to report how it ended
        self._patcher.undo()

    def _finish(self) -> NoReturn:
        self._publish()
        journal.wait_to_be_ended("done")

    def _needs_values(self, init: Callable[..., None], need: NeedsValues, reader: str) -> None:
        init(need, reader)
        if self._pace.leaving:
            self._publish()
        journal.wait_to_be_ended("obstacle", Obstacle(reader, need.frames, self._recorder.tracer.memory.bytes_held))
