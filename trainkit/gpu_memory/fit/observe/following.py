"""Follows a job's own loop: tells a recorder its phases and what each tensor is for, and ends it after enough steps."""

import atexit
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from trainkit.gpu_memory.fit.diagnosis.accounting import growth_in, may_grow
from trainkit.gpu_memory.fit.observe.feeding import Feed, bytes_of, size_of
from trainkit.gpu_memory.fit.observe.pace import MOST_EVENTS, Loop, Pace, hurry
from trainkit.gpu_memory.fit.observe.recorder import CudaRecorder, DeviceRecorder, TraceRecorder
from trainkit.gpu_memory.fit.records import MODELLED_TORCH, MOST_STEPS_TO_JUDGE, FitPlan, Obstacle
from trainkit.gpu_memory.growth import FEWEST_STEPS
from trainkit.inject import inside, journal
from trainkit.inject.clock import Clock, Epoch, Listener, on_optimizer, parameters_of
from trainkit.inject.exits import refuse_deepspeed
from trainkit.inject.frames import model_frames, stack, user_stack
from trainkit.inject.patches import Patcher
from trainkit.inject.skipping import hand_out, range_for
from trainkit.inject.tensors import is_building_a_module, shapes_of, tensors_in
from trainkit.inject.tracing.memory import DeviceMemory, NeedsValues
from trainkit.inject.tracing.one_rank import be_the_only_rank
from trainkit.inject.tracing.pretend import always, can_swap_tensors, move_by_new_parameters
from trainkit.inject.tracing.records import Allocation, Phase, Stage, Trace, WrongDevice
from trainkit.inject.tracing.start import start_tracing
from trainkit.inject.tracing.tracer import in_backward
from trainkit.run.source import Source

_STEPS_THAT_SHOW_THE_LOOP = 2
_WRAPPERS = {"DistributedDataParallel": "module", "DataParallel": "module", "OptimizedModule": "_orig_mod"}
_WRAPPERS |= {"FullyShardedDataParallel": "module", "_FabricModule": "module"}
_MOST_STEPS_FOR_EVERY_OPTIMIZER = 12  # to wait until each one has its state in a forward pass


def observe(plan: FitPlan, patcher: Patcher) -> None:
    """Tells the journal "trace" or "measurement", and "obstacle", "deepspeed" or "done" before it waits to be ended."""
    refuse_deepspeed(patcher)
    if plan.method == "cuda":
        _Measuring(plan, patcher)
    elif plan.method == "host":
        be_the_only_rank(patcher, Trace(), always(None), always(None))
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


class PhaseObserver(Listener):
    """Tells the recorder about the job. A subclass decides when the job has run long enough."""

    def __init__(self, plan: FitPlan, patcher: Patcher, recorder: DeviceRecorder, pace: Pace) -> None:
        self.optimizers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # and their steps
        self.batch_bytes = 0
        self._plan, self._recorder, self._trace, self._pace = plan, recorder, recorder.trace, pace
        self._phase: tuple[Stage, int] = "set-up", 0
        self._paths: dict[int, str] = {}  # by the modules' ids
        self._running: list[str | None] = []  # the paths of the modules that are being called
        self._thread = threading.get_ident()
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._loops: dict[Epoch, Loop] = {}
        self._training_calls: dict[object, None] = {}  # the user's stack at each, in order
        self._has_batch_size = False
        self._largest_input = 0
        self._batch_size: int | None = None
        patcher.wrap(nn.Module, "_call_impl", self._call)
        self.feed = Feed(plan, patcher, recorder.trace, pace)
        self._clock = Clock(patcher, self)
        on_optimizer(patcher, self._optimizer_seen)
        patcher.wrap(nn.Module, "_apply", self._moved)
        patcher.wrap(torch.autocast, "__enter__", self._autocasting)

    def on_set_up(self) -> None:
        """A model has been moved, or an optimizer made."""

    def on_step(self) -> None:
        """An optimizer step has been recorded."""

    def _optimizer_seen(self, optimizer: Any) -> None:
        self.optimizers.setdefault(optimizer, 0)
        self.on_set_up()

    def _autocasting(self, enter: Callable[..., Any], autocast: Any) -> Any:
        if autocast._enabled and autocast.device == "cuda":
            self._trace.settings.setdefault("autocast", str(autocast.fast_dtype).removeprefix("torch."))
        return enter(autocast)

    def _moved(self, apply: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self._pace.is_moving_model:
            return apply(module, *args, **kwargs)
        self._pace.is_moving_model = True
        try:
            return apply(module, *args, **kwargs)
        finally:
            self._pace.is_moving_model = False
            if not is_building_a_module() and self._adopt(module):
                self.on_set_up()

    def _adopt(self, module: nn.Module) -> bool:
        """Whether it is a model, and not a loss, a metric or a transform."""
        if next(module.parameters(), None) is None:
            return False
        if module not in self._models:
            self._models.add(module)
            journal.tell("weights", sum(p.nbytes for p in module.parameters() if not nn.parameter.is_lazy(p)))
            name = type(module).__name__ if self._paths and type(module).__name__ not in _WRAPPERS else ""
            for path, part in module.named_modules(prefix=name):
                self._paths.setdefault(id(part), path)
        return True

    def _begin(self, stage: Stage) -> None:
        step = self._pace.steps
        if stage == "validation":
            step = max(0, step - 1) if self._phase[0] in ("optimizer", "validation") else step
        if self._phase != (stage, step):
            self._phase = stage, step
            self._recorder.begin(step, stage)

    def _call(self, run: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread and not in_backward():
            return run(module, *args, **kwargs)
        is_outermost, output = not self._running and not in_backward(), None
        if is_outermost:
            self._called(module, (args, kwargs))
        outer = self._running[-1] if self._running else None
        self._running.append(self._paths.get(id(module), outer))
        self._recorder.running(self._running[-1])
        try:
            output = run(module, *args, **kwargs)
            return output
        finally:  # a checkpoint ends its recomputation with an exception
            self._running.pop()
            self._recorder.running(outer)
            if is_outermost:
                self._recorder.returned(tensors_in(output))
                self._pace.in_model = False

    def _called(self, module: nn.Module, inputs: Any) -> None:
        pace = self._pace
        if not self._adopt(module):
            return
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
            if len(self._trace.shapes) <= pace.passes and site == next(iter(self._training_calls)):
                self._trace.shapes.append(shapes_of(inputs))
            size = sum(tensor.numel() for tensor in tensors_in(inputs))
            if pace.leaving and size > 1.1 * self._largest_input:
                self._trace.caveats.add("larger-later")
            self._largest_input = max(self._largest_input, size)
            self._begin("forward")
            self._batch_size = self._batch_size or size_of(inputs, self._trace.batch_dim)
            pace.trains()
        pace.in_model = True

    def _is_trained(self, module: nn.Module) -> bool:
        trained = {id(parameter) for optimizer in self.optimizers for parameter in parameters_of(optimizer)}
        return any(id(parameter) in trained and parameter.requires_grad for parameter in module.parameters())

    def epoch_began(self, epoch: Epoch) -> None:
        self._loops[epoch] = Loop(epoch.length, self._pace.tally())

    def batch_drawn(self, epoch: Epoch, batch: Any) -> None:
        if not self._pace.passes:
            self._has_batch_size = epoch.loader.batch_size is not None
            self.batch_bytes = bytes_of(batch)
            self._batch_size = size_of(batch, self._trace.batch_dim)
        trains = epoch.trains or (self.optimizers and not self._pace.calls)
        if trains and self._phase[0] in ("set-up", "optimizer"):  # moving the batch is part of the forward pass
            self._begin("forward")
        may_end = epoch.is_plain_loop or not epoch.is_stream
        if epoch.limit is None and self._pace.is_last_iteration(self._loops[epoch]) and may_end:
            epoch.limit = epoch.drawn

    def backward(self, run: Callable[[], None], roots: list[Any]) -> None:
        pace, trace = self._pace, self._trace
        if self._phase[0] == "validation" == trace.phases[-1].stage:  # it was training that runs only in some steps
            trace.phases[-1] = Phase(trace.phases[-1].start, pace.steps, "forward")
            trace.caveats.discard("validation-graphs")
            pace.has_validated = any(phase.stage == "validation" and phase.step for phase in trace.phases)
        self._begin("backward")
        was_in_model, pace.in_model = pace.in_model, True
        try:
            run()
        finally:
            pace.in_model = was_in_model
        owners = self._owners().items()
        self._recorder.label(((p.grad, owner) for p, owner in owners if p.grad is not None), "gradients")
        trace.settings |= {"accumulates": True} if pace.passes_in_step else {}
        self._passed()
        if not self.optimizers:  # it updates the weights by hand
            self._begin("optimizer")
            self._end_step(pace.passes)

    def _passed(self) -> None:
        if not self._pace.passes:
            self._trace.batch_size, self._trace.has_loader = self._batch_size, self._clock.epoch is not None
        self._pace.passed()

    def gradients_ready(self, optimizer: torch.optim.Optimizer) -> None:
        if self._pace.calls and not self._pace.passes_in_step:  # the gradients may be from `autograd.grad`
            self._passed()
        if self._pace.passes:  # before that, a step only makes the state that a checkpoint is loaded into
            self._begin("optimizer")
        self._recorder.updating(True)

    def stepped(self, optimizer: torch.optim.Optimizer) -> None:
        self._recorder.updating(False)
        self.optimizers[optimizer] = self.optimizers.get(optimizer, 0) + bool(self._pace.passes)
        if (part := getattr(optimizer, "optim", None)) is not None:
            self.optimizers.pop(part, None)
            self._trace.settings["shard"] = "optimizer"
        self._trace.settings["optimizer"] = type(part or optimizer).__name__
        owners, states = self._owners(), getattr(part or optimizer, "state", {}).items()
        kept = ((item, owners.get(p)) for p, state in states for item in state.values() if isinstance(item, Tensor))
        self._recorder.label(kept, "optimizer state")
        if self._pace.passes:
            self._end_step(max(self._pace.steps, self.optimizers[optimizer]))

    def _owners(self, with_buffers: bool = False) -> dict[Tensor, str]:
        """For each parameter of the models, the path of its module."""
        owners: dict[Tensor, str] = {}
        for model in self._models:
            for name, tensor in (*model.named_parameters(), *(model.named_buffers() if with_buffers else ())):
                path = name.rpartition(".")[0]
                owners[tensor] = self._paths.get(id(model.get_submodule(path)), path)
        return owners

    def _end_step(self, steps: int) -> None:
        self._recorder.updating(False)
        self._recorder.label(self._owners(with_buffers=True).items(), "parameters")
        self._describe()
        self._pace.stepped(steps)
        journal.tell("steps", steps)
        self.on_step()

    def _describe(self) -> None:
        models = [_unwrapped(model) for model in self._models if self._is_trained(model) or not self.optimizers]
        parts = {id(part) for model in models for part in model.modules() if part is not model}
        whole = sorted({model for model in models if id(model) not in parts}, key=lambda model: type(model).__name__)
        names = dict.fromkeys(type(model).__name__.removeprefix("FSDP") for model in whole)
        built = [p for model in whole for p in model.parameters() if not nn.parameter.is_lazy(p)]
        trace, modules = self._trace, [module for model in whole for module in model.modules()]
        trace.settings |= {"model": ", ".join(names) or None, "parameters": sum(map(_weights_in, built))}
        trace.settings["trainable_parameters"] = sum(_weights_in(p) for p in built if p.requires_grad)
        if any(hasattr(module, "unshard") or hasattr(module, "_fsdp_wrapped_module") for module in modules):
            trace.settings["shard"] = "full"
        knows_batch_dim = trace.batch_dim or self._has_batch_size
        holding = {
            "sequence-first": not knows_batch_dim and any(getattr(m, "batch_first", None) is False for m in modules),
            "cudnn-rnn": torch.backends.cudnn.enabled and any(isinstance(module, nn.RNNBase) for module in modules),
            "compile": any(hasattr(module, "_orig_mod") or module._compiled_call_impl for module in modules),
        }
        trace.caveats |= {name for name, holds in holding.items() if holds}
        weights = [parameter for optimizer in self.optimizers for parameter in parameters_of(optimizer)]
        trace.trains_on_gpu = any(p.is_cuda for p in weights) if weights else bool(trace.events)


def _weights_in(parameter: Any) -> int:
    """bitsandbytes packs two into each byte."""
    return parameter.quant_state.shape.numel() if getattr(parameter, "quant_state", None) else parameter.numel()


def _unwrapped(model: nn.Module) -> nn.Module:
    while inner := _WRAPPERS.get(type(model).__name__):
        model = getattr(model, inner)
    return model


class _Measuring(PhaseObserver):
    _recorder: CudaRecorder

    def __init__(self, plan: FitPlan, patcher: Patcher) -> None:
        recorder = CudaRecorder(plan.settings)
        be_the_only_rank(patcher, recorder.trace, lambda b: recorder.label([(b, None)], "gradients"), always(None))
        super().__init__(plan, patcher, recorder, Pace(DeviceMemory(Allocation), always(False), always(None)))

    def on_step(self) -> None:
        if self._pace.steps >= max(self._plan.settings.steps, _STEPS_THAT_SHOW_THE_LOOP):
            journal.tell("measurement", self._recorder.measurement())
            journal.wait_to_be_ended("done")


def _in_a_metric() -> bool:
    """A metric may be called inside the model, as in Lightning. Its values never decide what the model allocates."""
    return any(frame.f_globals.get("__name__", "").startswith("torchmetrics.") for frame in stack())


class _Tracing(PhaseObserver):
    _recorder: TraceRecorder

    def __init__(self, plan: FitPlan, patcher: Patcher) -> None:
        self._pid, self._patcher, self._kept_per_step = os.getpid(), patcher, 0
        self._has_judged_growth = self._has_told_of_a_device = self._has_ended = False
        recorder = TraceRecorder(plan.settings, plan.method == "values")
        tracer = recorder.tracer
        pace = Pace(tracer.memory, self._has_had_enough, self._finish)
        start_tracing(patcher, tracer)
        if not can_swap_tensors():
            move_by_new_parameters(patcher, lambda: bool(self.optimizers))
        super().__init__(plan, patcher, recorder, pace)
        self.feed.tracer, tracer.on_wrong_device = tracer, self._wrong_device
        self._our_range = range_for(pace.run_range, lambda: pace.in_model) if plan.skips_ahead else None
        if plan.skips_ahead:
            pace.visits_every_epoch = plan.visits_every_epoch
            patcher.wrap(Source, "run_as_main", self._run_cell)
            tracer.may_guess = lambda: not pace.in_model or _in_a_metric()
            hurry(patcher, pace, tracer)
        if not plan.has_loader:
            tracer.arriving = self.feed.uploaded
        patcher.wrap(NeedsValues, "__init__", self._needs_values)
        atexit.register(self._at_exit)

    def on_set_up(self) -> None:
        if self._our_range:
            hand_out(self._our_range)

    def on_step(self) -> None:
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
        return self._has_judged_growth and not self.feed.has_more_to_show()

    def _can_judge_growth(self) -> bool:
        steps, wanted = self._pace.steps, max(self._plan.settings.steps, _STEPS_THAT_SHOW_THE_LOOP)
        fewest = min(self.optimizers.values(), default=steps)
        if steps < wanted or (fewest < _STEPS_THAT_SHOW_THE_LOOP and steps < _MOST_STEPS_FOR_EVERY_OPTIMIZER):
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
            "prefetch": pace.batches_ahead * self.batch_bytes,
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
