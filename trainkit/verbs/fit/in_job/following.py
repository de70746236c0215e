"""The observer that traces a script in its own process: its phases, its models and its batches."""

import atexit
import os
import time
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from trainkit.allocator.growth import FEWEST_STEPS
from trainkit.observers import inside, journal
from trainkit.observers.clock import Clock, Epoch, Listener
from trainkit.observers.containers import tensors_in
from trainkit.observers.frames import stack
from trainkit.observers.patches import Patcher, after_import
from trainkit.observers.tracing import libraries, trainers
from trainkit.observers.tracing.counters import user_stack
from trainkit.observers.tracing.loops import MOST_EVENTS, Loop, Pace, hand_out, range_for
from trainkit.observers.tracing.one_rank import be_the_only_rank
from trainkit.observers.tracing.records import Phase, Stage
from trainkit.observers.tracing.values import NeedsValues
from trainkit.verbs.fit.diagnosis.accounting import growth_in, may_grow
from trainkit.verbs.fit.in_job.batches import shapes_of, size_of
from trainkit.verbs.fit.in_job.feeding import Feed
from trainkit.verbs.fit.in_job.recorder import TraceRecorder, following_modules
from trainkit.verbs.fit.in_job.training import caveats_of, describe, gradients_of, owners_in, state_of, weights_of
from trainkit.verbs.fit.records import MOST_STEPS_TO_JUDGE, Obstacle, ScriptPlan

_RAREST_OPTIMIZER = 6  # a generator may be updated once for every five steps of its critic
_STEPS_THAT_SHOW_THE_LOOP = 2
_WRAPPERS = {"DistributedDataParallel": "module", "DataParallel": "module", "OptimizedModule": "_orig_mod"}
_WRAPPERS |= {"FullyShardedDataParallel": "module", "_FabricModule": "module"}
_for_good = ExitStack()  # what stays entered until the process ends


def observe(plan: ScriptPlan, patcher: Patcher) -> None:
    """Tells the journal "trace" as it goes, and "obstacle", "deepspeed" or "done" before it waits to be ended."""
    _ScriptObserver(plan, patcher)


class _ScriptObserver(Listener):
    def __init__(self, plan: ScriptPlan, patcher: Patcher) -> None:
        self._settings, self._pid = plan.settings, os.getpid()
        self._recorder = recorder = TraceRecorder(plan.settings, plan.real_values)
        self._trace, tracer = recorder.trace, recorder.tracer
        self._pace = pace = Pace(tracer.memory, self._has_had_enough, self._finish)
        self._range = range_for(pace)
        self._paths: dict[int, str] = {}
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._optimizers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # and their steps
        self._loops: dict[Epoch, Loop] = {}
        self._training_calls: dict[object, None] = {}  # the user's stack at each, in order
        self._is_moving = False
        self._kept_per_step = 0
        self._batch_bytes = self._batches_ahead = 0
        self._batch_size: int | None = None

        _for_good.enter_context(tracer.tracing())
        _for_good.enter_context(following_modules(self._paths, recorder.running, self._called, self._returned))
        tracer.may_guess = lambda: not pace.in_model
        tracer.makes_weights = (lambda: False) if plan.real_values else _is_building
        self._feed = Feed(plan, patcher, tracer, lambda: pace.in_model or self._is_moving)
        self._clock = Clock(patcher, self)
        be_the_only_rank(patcher, tracer)
        trainers.hurry(patcher, pace, tracer, lambda batches: setattr(self, "_batches_ahead", batches))
        libraries.for_a_script(patcher, tracer)
        if not plan.real_values:
            libraries.load_no_weights()
        for name in ("__init__", "__setstate__"):
            patcher.wrap(torch.optim.Optimizer, name, self._optimizer_made)
        patcher.wrap(nn.Module, "_apply", self._moved)
        patcher.wrap(torch.autocast, "__enter__", self._autocasting)
        patcher.wrap(NeedsValues, "__init__", self._needs_values)
        after_import("deepspeed", lambda module: self._refuse(patcher, module))
        atexit.register(self._at_exit)

    def _optimizer_made(self, make: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        make(optimizer, *args, **kwargs)
        self._optimizers.setdefault(optimizer, 0)
        hand_out(self._range)

    def _autocasting(self, enter: Callable[..., Any], autocast: Any) -> Any:
        if autocast._enabled and autocast.device == "cuda":
            self._trace.settings.setdefault("autocast", str(autocast.fast_dtype).removeprefix("torch."))
        return enter(autocast)

    def _moved(self, apply: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self._is_moving:
            return apply(module, *args, **kwargs)
        self._is_moving = True
        try:
            return apply(module, *args, **kwargs)
        finally:
            self._is_moving = False
            if not _is_building() and self._adopt(module):
                hand_out(self._range)

    def _adopt(self, module: nn.Module) -> bool:
        """Whether it is a model, and not a loss, a metric or a transform."""
        if next(module.parameters(), None) is None:
            return False
        if module not in self._models:
            self._models.add(module)
            name = type(module).__name__ if self._paths and type(module).__name__ not in _WRAPPERS else ""
            for path, part in module.named_modules(prefix=name):
                self._paths.setdefault(id(part), path)
        return True

    def _begin(self, stage: Stage) -> None:
        latest = self._trace.phases[-1]
        step = self._pace.steps
        if stage == "validation":
            step = max(0, step - 1) if latest.stage in ("optimizer", "validation") else step
        if (latest.stage, latest.step) != (stage, step):
            self._recorder.begin(step, stage)

    def _called(self, module: nn.Module, inputs: Any) -> None:
        pace = self._pace
        if not self._adopt(module):
            return
        if not (pace.calls or pace.validations):
            journal.tell("begun")
        site = tuple((frame.f_code, frame.f_lineno) for frame in user_stack())
        is_evaluating = not (module.training or torch.is_grad_enabled())
        if (is_evaluating and self._is_trained(module)) or (
            pace.steps >= _STEPS_THAT_SHOW_THE_LOOP and site not in self._training_calls
        ):
            self._begin("validation")
            self._trace.caveats |= {"validation-graphs"} if torch.is_grad_enabled() else set()
            pace.validates(shapes_of(inputs))
        else:
            self._training_calls.setdefault(site)
            if self._trace.phases[-1].stage != "forward" and site == next(iter(self._training_calls)):
                self._trace.shapes.append(shapes_of(inputs))
            self._begin("forward")
            self._batch_size = self._batch_size or size_of(inputs, self._settings.batch_dim)
            pace.trains()
        pace.in_model = True

    def _returned(self, _: Any) -> None:
        self._pace.in_model = False

    def _is_trained(self, module: nn.Module) -> bool:
        trained = {id(p) for optimizer in self._optimizers for group in optimizer.param_groups for p in group["params"]}
        return any(id(parameter) in trained and parameter.requires_grad for parameter in module.parameters())

    def epoch_began(self, epoch: Epoch) -> None:
        self._loops[epoch] = Loop(epoch.length, self._pace.tally())

    def batch_drawn(self, epoch: Epoch, batch: Any) -> None:
        if not self._pace.passes:
            self._batch_bytes = sum(tensor.nbytes for tensor in tensors_in(batch))
            self._batch_size = size_of(batch, self._settings.batch_dim)
        if epoch.limit is None and self._pace.is_last_turn(self._loops[epoch]):
            epoch.limit = epoch.drawn

    def backward(self, run: Callable[[], None], roots: list[Any]) -> None:
        pace, trace = self._pace, self._trace
        if trace.phases[-1].stage == "validation":  # it was a part of training that does not run in every step
            trace.phases[-1] = Phase(trace.phases[-1].start, pace.steps, "forward")
            trace.caveats.discard("validation-graphs")
            pace.has_validated = any(phase.stage == "validation" and phase.step for phase in trace.phases)
        self._begin("backward")
        was_in_model, pace.in_model = pace.in_model, True
        try:
            run()
        finally:
            pace.in_model = was_in_model
        for model in self._models:
            self._recorder.label(gradients_of(self._owners(model)), "gradients")
        trace.settings |= {"accumulates": True} if pace.passes_in_step else {}
        self._passed()
        if not self._optimizers:  # it updates the weights by hand
            self._begin("optimizer")
            self._end_step(pace.passes)

    def _passed(self) -> None:
        if not self._pace.passes:
            self._trace.batch_size = self._batch_size
            self._trace.settings["loader"] = self._clock.epoch is not None
        self._pace.passed()

    def gradients_ready(self, optimizer: torch.optim.Optimizer) -> None:
        if self._pace.calls and not self._pace.passes_in_step:  # the gradients may be from `autograd.grad`
            self._passed()
        if self._pace.passes:  # before that, a step only makes the state that a checkpoint is loaded into
            self._begin("optimizer")
        self._recorder.tracer.updating = True

    def stepped(self, optimizer: torch.optim.Optimizer) -> None:
        self._recorder.tracer.updating = False
        self._optimizers[optimizer] = self._optimizers.get(optimizer, 0) + bool(self._pace.passes)
        if (part := getattr(optimizer, "optim", None)) is not None:
            self._optimizers.pop(part, None)
            self._trace.settings["shard"] = "optimizer"
        self._trace.settings["optimizer"] = type(part or optimizer).__name__
        owners = {parameter: owner for model in self._models for parameter, owner in self._owners(model).items()}
        self._recorder.label(state_of(optimizer, owners), "optimizer state")
        if self._pace.passes:
            self._end_step(max(self._pace.steps, self._optimizers[optimizer]))

    def _owners(self, model: nn.Module) -> dict[Tensor, str]:
        return {parameter: self._path(model, owner) for parameter, owner in owners_in(model).items()}

    def _path(self, model: nn.Module, owner: str) -> str:
        return self._paths.get(id(model.get_submodule(owner)), owner)

    def _end_step(self, steps: int) -> None:
        self._recorder.tracer.updating = False
        for model in self._models:
            self._recorder.label(((t, self._path(model, owner)) for t, owner in weights_of(model)), "parameters")
        self._describe()
        self._pace.stepped(steps)
        journal.tell("steps", steps)
        if self._pace.leaving:
            self._publish()

    def _has_had_enough(self) -> bool:
        steps, wanted = self._pace.steps, max(self._settings.steps, _STEPS_THAT_SHOW_THE_LOOP)
        if steps < wanted or (min(self._optimizers.values(), default=steps) < 2 and steps < 2 * _RAREST_OPTIMIZER):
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

    def _describe(self) -> None:
        models = [_unwrapped(model) for model in self._models if self._is_trained(model) or not self._optimizers]
        parts = {id(part) for model in models for part in model.modules() if part is not model}
        whole = sorted({model for model in models if id(model) not in parts}, key=lambda model: type(model).__name__)
        found, totals = [describe(model) for model in whole], Counter[str]()
        for each in found:
            totals.update({key: count for key, count in each.items() if isinstance(count, int)})
        names = dict.fromkeys(str(each["model"]).removeprefix("FSDP") for each in found)
        self._trace.settings |= {"model": ", ".join(names) or None, **totals}
        for model in whole:
            self._trace.caveats |= caveats_of(model, self._settings)
            if any(hasattr(part, "unshard") or hasattr(part, "_fsdp_wrapped_module") for part in model.modules()):
                self._trace.settings["shard"] = "full"
        weights = [p for optimizer in self._optimizers for group in optimizer.param_groups for p in group["params"]]
        self._trace.settings["on_card"] = any(p.is_cuda for p in weights) if weights else bool(self._trace.events)

    def _publish(self) -> None:
        trace, pace = self._recorder.close(), self._pace
        trace.settings["conf"] = os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
        trace.caveats = trace.caveats | self._feed.caveats | (set() if pace.has_validated else {"no-validation"})
        trace.still_to_come = trace.still_to_come | {
            "epoch": self._kept_per_step * pace.steps_skipped,
            "prefetch": self._batches_ahead * self._batch_bytes,
        }
        if "validation-graphs" in trace.caveats:  # graphs are not joined
            trace.still_to_come.pop("joining", None)
        journal.tell("trace", trace)

    def _at_exit(self) -> None:
        if self._pace.passes and os.getpid() == self._pid:
            if inside.link.pid != self._pid:
                self._finish()
            self._publish()  # a forked script has yet to report how it ended
        _for_good.close()

    def _finish(self) -> NoReturn:
        self._publish()
        _wait_to_be_ended("done")

    def _needs_values(self, init: Callable[..., None], need: NeedsValues, reader: str) -> None:
        init(need, reader)
        if self._pace.leaving:
            self._publish()
        _wait_to_be_ended("obstacle", Obstacle(reader, need.frames, self._recorder.tracer.memory.bytes_held))

    def _refuse(self, patcher: Patcher, deepspeed: Any) -> None:
        for name in ("initialize", "init_distributed"):
            patcher.replace(deepspeed, name, lambda *_, **__: _wait_to_be_ended("deepspeed"), optional=True)


def _wait_to_be_ended(kind: str, payload: object = None) -> NoReturn:
    """Exiting would let a shell script go on to its next command."""
    journal.tell(kind, payload)
    while True:
        time.sleep(60)


def _is_building() -> bool:
    constructors = (frame for frame in stack() if frame.f_code.co_name == "__init__")
    return any(isinstance(frame.f_locals.get("self"), nn.Module) for frame in constructors)


def _unwrapped(model: nn.Module) -> nn.Module:
    while inner := _WRAPPERS.get(type(model).__name__):
        model = getattr(model, inner)
    return model
