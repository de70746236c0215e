"""The job that traces three functions: once as asked, then at other batch sizes and with each remedy."""

import copy
import time
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from trainkit.allocator.growth import FEWEST_STEPS
from trainkit.errors import first_line
from trainkit.job.building import bare_model
from trainkit.job.cpu import send_cuda_to_cpu
from trainkit.job.weightless import build
from trainkit.observers import inside, journal
from trainkit.observers.containers import map_tensors
from trainkit.observers.patches import Patcher
from trainkit.observers.tracing.libraries import load_no_weights
from trainkit.observers.tracing.pretend import HOST, META, can_swap_tensors, move_by_new_parameters
from trainkit.observers.tracing.records import Trace
from trainkit.observers.tracing.values import NeedsValues, worth_keeping
from trainkit.verbs.fit.diagnosis.accounting import growth_in, may_grow
from trainkit.verbs.fit.diagnosis.exploring import explore
from trainkit.verbs.fit.in_job.batches import drawing, resized
from trainkit.verbs.fit.in_job.recorder import TraceRecorder
from trainkit.verbs.fit.in_job.training import loss_of, train
from trainkit.verbs.fit.records import MOST_STEPS_TO_JUDGE, Obstacle, Settings

_WORTH_SHOWING_EARLY = 1.0  # seconds a trace, of which the search takes several
_SECONDS_TO_JUDGE = 10


def predict(shipped: dict[str, Any], settings: Settings, real_values: bool, exploring: bool) -> None:
    """Tells "trace" and then what `explore` finds, or else "obstacle"."""
    job = TracedJob(shipped, real_values)
    started = time.monotonic()
    try:
        trace = job.trace(settings)
    except NeedsValues as need:
        journal.tell("obstacle", Obstacle(need.reader, need.frames, job.bytes_held))
        return
    journal.tell("trace", trace)
    seconds = time.monotonic() - started
    if steps := _steps_to_judge(trace, settings.steps, seconds):
        longer = job.retrace(replace(settings, steps=steps))
        if isinstance(longer, Trace):
            journal.tell("longer", longer)
            if not ((growth := growth_in(longer)) and growth.kept):
                trace, settings = longer, replace(settings, steps=steps)
    if exploring:
        if seconds > _WORTH_SHOWING_EARLY:
            journal.tell("slow")
        for kind, found in explore(trace, settings, job.retrace):
            journal.tell(kind, found)


def _steps_to_judge(trace: Trace, steps: int, seconds: float) -> int | None:
    """More steps, if those that ran cannot tell a leak from a short queue, or had no optimizer state in a pass."""
    affordable = min(MOST_STEPS_TO_JUDGE, int(_SECONDS_TO_JUDGE * steps / seconds))
    wanted = max(2 * FEWEST_STEPS, affordable) if may_grow(trace) else 2
    return wanted if wanted > steps else None


def run_on_host(shipped: dict[str, Any], settings: Settings) -> None:
    """Forward and backward on real CPU tensors, to tell the step's own errors from the tracing's."""
    send_cuda_to_cpu(Patcher(), 0)
    model, draw = bare_model(shipped["make_model"]), drawing(shipped["make_batch"])
    for _ in range(settings.steps):
        loss_of(model, draw(), shipped.get("step")).backward()


class TracedJob:
    """The user's job. Its batches are drawn once, so that every trace sees the same ones."""

    def __init__(self, shipped: dict[str, Any], real_values: bool = False) -> None:
        self._shipped, self._real_values = shipped, real_values
        self._draw = drawing(shipped["make_batch"])
        self._batches: list[Any] = []
        self.bytes_held = 0

    def trace(self, settings: Settings) -> Trace:
        model, recorder = self._new_model(), TraceRecorder(settings, self._real_values)
        journal.tell("weights", sum(p.nbytes for p in model.parameters() if not nn.parameter.is_lazy(p)))
        values = recorder.tracer.values

        def keeps(tensor: Tensor) -> bool:
            return values.everything or worth_keeping(tensor)

        def outline(tensor: Tensor) -> Tensor:
            """What later traces need of a batch's tensor. It holds no device memory."""
            if tensor.is_meta and values.known(tensor):
                return values.read(tensor).clone().requires_grad_(tensor.requires_grad)
            if tensor.is_meta or not keeps(tensor):
                return torch.empty_like(tensor, device=META, requires_grad=tensor.requires_grad)
            return tensor

        def batch(number: int) -> Any:
            if number == len(self._batches):
                fresh = self._draw()
                with _disable_current_modes(), recorder.tracer.hidden():
                    self._batches.append(map_tensors(fresh, outline))
                if settings.batch_size is None:
                    return fresh
            if settings.batch_size is None:
                return self._batches[number]
            with _disable_current_modes(), recorder.tracer.hidden():
                return resized(self._batches[number], settings.batch_size, settings.batch_dim, keeps)

        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.is_meta:
                recorder.tracer.memory.put(tensor, HOST)
        with Patcher() as patcher, recorder.tracer.tracing():
            patcher.replace(inside.link, "device", "cuda")
            if not can_swap_tensors():
                move_by_new_parameters(patcher)
            try:
                train(model, batch, self._shipped.get("step"), settings, recorder)
            except NeedsValues:
                self.bytes_held = recorder.tracer.memory.bytes_held
                raise
            return recorder.close()

    def retrace(self, settings: Settings) -> Trace | str:
        """Another trace, or why there is none. The code ran as given, so a failure now is not the user's bug."""
        try:
            return self.trace(settings)
        except NeedsValues as need:
            return f"it reached {need.reader}"
        except Exception as error:
            return f"it raised {type(error).__name__}: {first_line(str(error))}"

    def _new_model(self) -> nn.Module:
        """Quantising and sharding change a model for good, so each trace has its own."""
        if not self._real_values:
            load_no_weights()
        given = self._shipped["make_model"]
        make = (lambda: copy.deepcopy(given)) if isinstance(given, nn.Module) else given
        return build(lambda: bare_model(make), weightless=not self._real_values)
