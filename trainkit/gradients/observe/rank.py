"""One rank of a trial: follows the job's own loop through DDP, and tells the journal about every step."""

import atexit
import os
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from trainkit.gradients.observe.built_in import BuiltInScript, ShapeObserver
from trainkit.gradients.observe.collectives import Gathers, SideGroup, join_privately
from trainkit.gradients.observe.epochs import Epochs
from trainkit.gradients.observe.loop import LoopObserver, OriginTracer
from trainkit.gradients.observe.outermost import OutermostCalls
from trainkit.gradients.observe.passes import LOW_PRECISION, RoundRecorder
from trainkit.gradients.observe.sketches import fingerprints
from trainkit.gradients.observe.wrappers import BUFFER_KEYWORD, Model, Models, average_gradients, is_sharded
from trainkit.gradients.records import Plan, Round, Step
from trainkit.inject import collectives, inside, journal
from trainkit.inject.clock import Clock, Epoch, Listener, parameters_of
from trainkit.inject.exits import Position, refuse_deepspeed, report_waiting
from trainkit.inject.frames import crash_from, frame_at, is_trainkit, user_site
from trainkit.inject.loop.training import DDP_SIGNATURE
from trainkit.inject.patches import Patcher
from trainkit.inject.skipping import turn_off_compile
from trainkit.inject.tensors import graph_nodes, leaves, tensors_in

_NUDGE = 1e-3


def observe(plan: Plan, patcher: Patcher) -> None:
    """Runs in every process of a trial, before the user's code."""
    turn_off_compile(patcher)  # a compiled graph would also hide its checkpoints
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    refuse_deepspeed(patcher)
    if plan.on_shapes:
        ShapeObserver(plan, patcher)
    else:
        RankObserver(plan, patcher)


def _make_repeatable() -> None:
    """Before each call of a model, since the script may have changed these."""
    torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = False, True
    if torch.cuda.is_initialized() and not torch.are_deterministic_algorithms_enabled():
        torch._C._set_deterministic_algorithms(True, warn_only=True)
        torch._C._set_deterministic_fill_uninitialized_memory(False)


def _ask_for_ranks(_: Any, launcher: Any) -> None:
    journal.wait_to_be_ended("wants_ranks", launcher.num_processes)


class RankObserver(Listener):
    """A `Clock` calls `backward` around each backward pass, and `gradients_ready` and `stepped` around each step."""

    def __init__(self, plan: Plan, patcher: Patcher) -> None:
        self.plan, self.steps = plan, 0
        self.recorder = RoundRecorder(
            patcher, plan.is_detailed, "off" if plan.is_reference else plan.changes.checkpointing
        )
        self.side_group = SideGroup(self._position)
        self.models = Models(patcher, self.recorder)
        self.clock = Clock(patcher, self)
        self.epochs = Epochs(patcher, plan, self.side_group, self.clock)
        self._calls = OutermostCalls(patcher, self.recorder, plan)
        self._calls.on_call, self._calls.on_input = self._called, self.epochs.model_called
        self._calls.on_first_call = self._add_if_sharded
        self._loop = LoopObserver(patcher, self._name_of) if plan.is_detailed and not plan.is_reference else None
        self._origins: OriginTracer | None = None
        self._losses: list[torch.Tensor] = []  # of the step that is traced
        self._patcher = patcher
        for package in ("lightning.pytorch", "pytorch_lightning") if plan.may_ask_for_ranks else ():
            launchers = f"{package}.strategies.launchers.subprocess_script"
            patcher.wrap_method(launchers, "_SubprocessScriptLauncher", "_call_children_scripts", _ask_for_ranks)
        self._step = Step(Round(), None)
        self._began: float | None = None
        self._exchanges = self._reporting_for = 0
        self._has_comm_hook, self.is_recording, self._in_training = False, True, True
        self._steps_are_collective = False  # under FSDP
        self._outputs: list[torch.Tensor] = []  # of forwards that backward has not reached yet
        self._joining = ExitStack()
        collectives.before_each(patcher, self._before_collective)
        Gathers(patcher, self.recorder, plan.changes.exact_gathers)
        patcher.wrap(dist, "init_process_group", self._join_group)
        patcher.wrap(DistributedDataParallel, "__init__", self._wrap)
        patcher.wrap(DistributedDataParallel, "forward", self._forward)
        patcher.wrap(DistributedDataParallel, "_sync_buffers", self._sync_buffers)
        patcher.wrap(DistributedDataParallel, "register_comm_hook", self._register_comm_hook)
        patcher.wrap(dist.Reducer, "prepare_for_backward", self._prepare_for_backward)
        patcher.wrap(Join, "__enter__", self._enter_join)
        patcher.wrap(Join, "__exit__", self._leave_join)
        if plan.is_reference:
            patcher.replace(dist.Reducer, "prepare_for_forward", lambda _: None)
            patcher.replace(DistributedDataParallel, "_set_static_graph", lambda _: None)
        BuiltInScript(patcher, plan, self.side_group, lambda: setattr(self, "is_recording", False))
        if dist.is_initialized():
            self._report_waiting()
            self._connect()

    @property
    def _is_built_in(self) -> bool:
        return bool(self.models.setup and self.models.setup.is_built_in_script)

    def _called(self, model: nn.Module) -> None:
        _make_repeatable()
        if self._loop:
            self._loop.called(model)
        if self.steps == self.plan.traced_step and self._origins is None:
            torch.autograd.set_detect_anomaly(True, check_nan=False)
            self._origins = OriginTracer()
            self._patcher.enter(self._origins)

    def _name_of(self, parameter: nn.Parameter) -> str:
        return self.recorder.names.get(id(parameter)) or self._calls.name_of(parameter)

    def _add_if_sharded(self, module: nn.Module) -> None:
        """FSDP2 has no wrapper to see. Its reference synchronises after every backward pass."""
        meshes = {parameter.device_mesh for parameter in module.parameters() if hasattr(parameter, "device_mesh")}
        parts: list[Any] = [part for part in module.modules() if hasattr(part, "set_requires_gradient_sync")]
        if parts and all(mesh.size() == self.side_group.ranks for mesh in meshes):
            self.models.add(module, {}, dist.get_backend()).is_sharded = True
            for part in parts if self.plan.is_reference else ():
                part.set_requires_gradient_sync(True)
                vars(part)["set_requires_gradient_sync"] = lambda *_, **__: None

    def _join_group(self, init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._report_waiting()
        join_privately(init, self.plan.rendezvous, *args, **kwargs)
        self._connect()

    def _connect(self) -> None:
        self.side_group.connect()
        journal.tell("rank", (self.side_group.rank, self.side_group.ranks))

    def _report_waiting(self) -> None:
        """Not from the start, since launchers and loader workers are no ranks."""
        if self._reporting_for != os.getpid():
            self._reporting_for = os.getpid()
            report_waiting(self._position)
            atexit.register(lambda: journal.tell("exited_at", self._position()))

    def _position(self) -> Position:
        epoch = self.epochs.current
        return Position(
            self.steps,
            batches=epoch.drawn if epoch else 0,
            epoch_ended=bool(epoch and epoch.ended),
            last_collective=self.side_group.last_collective,
            training=self._in_training,
            epochs=self.epochs.count,
        )

    @contextmanager
    def _sending_trace(self) -> Iterator[None]:
        """Around forward and backward. The trace is needed most when they raise."""
        self._began = self._began or time.perf_counter()
        try:
            yield
        except Exception as error:
            crash = crash_from(error)
            outer = [f for f in traceback.extract_stack() if not is_trainkit(f.filename)]
            frames = [frame_at(f.filename, f.lineno or 0, f.name) for f in outer]
            if self.is_recording:
                journal.tell("raised", replace(crash, frames=frames + crash.frames))
            raise
        finally:
            if self.is_recording and (torch.is_grad_enabled() or self.recorder.trace.backwards):
                journal.tell("trace", self.recorder.trace)

    def _wrap(self, init: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        keywords = DDP_SIGNATURE.bind(*args, **kwargs).arguments
        ddp, module = keywords.pop("self"), keywords.pop("module")
        keywords |= {BUFFER_KEYWORD if name == "sync_buffers" else name: value for name, value in self.plan.changes.ddp}
        group = keywords.get("process_group") or (keywords.get("device_mesh") and keywords["device_mesh"].get_group(0))
        if group and group.size() < self.side_group.ranks:
            journal.tell("not_compared", "DDP runs on a part of the ranks")
            return init(ddp, module, **keywords)
        count = sum(p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p))
        self.side_group.barrier(f"builds a model with {count:,} parameters")
        plain = {"find_unused_parameters": False, "static_graph": False} if self.plan.is_reference else {}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            init(ddp, module, **keywords | plain)
        backend = "nccl" if "nccl" in dist.get_backend() else dist.get_backend()  # cpu:gloo,cuda:nccl
        model = self.models.add(module, keywords, backend, ddp)
        for buffer in module.buffers() if self.plan.changes.equal_start else ():
            buffer.data.copy_(self.side_group.broadcast(buffer))
        for parameter in model.parameters.values() if self.plan.offsets_gradients else ():
            parameter.register_hook(lambda gradient: gradient + _NUDGE * (self.side_group.rank + 1))

    def _forward(self, forward: Callable[..., Any], ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (model := self.models.of(ddp)) is None:
            return forward(ddp, *args, **kwargs)
        training = torch.is_grad_enabled()
        self._in_training = training and ddp.module.training
        with self._sending_trace():
            if training:
                self._require_reduced(model)
                self._join_if_asked(ddp)
                self._step.inputs += fingerprints((args, kwargs)) if self.plan.is_detailed else []
            with self.recorder.forwarding(synced=training and ddp.require_backward_grad_sync):
                output = forward(ddp, *args, **kwargs)
            if training and ddp.require_backward_grad_sync:
                self.recorder.returned(output)
        if self.plan.is_reference and ddp.modules_buffers:
            self._outputs += [tensor for tensor in tensors_in(output) if tensor.requires_grad]
        return output

    def _prepare_for_backward(self, prepare: Callable[..., None], reducer: Any, searched: list[torch.Tensor]) -> None:
        """Lightning calls this itself, so it is a surer sign than the end of a forward."""
        model = next((model for model in self.models if getattr(model.ddp(), "reducer", None) is reducer), None)
        if model:
            model.listen(searched)
        if not (model and self.plan.is_reference):
            prepare(reducer, searched)

    def _sync_buffers(self, sync: Callable[..., None], ddp: Any) -> None:
        if (model := self.models.of(ddp)) is None:
            return sync(ddp)
        self.side_group.barrier("starts DDP's broadcast of the buffers")
        if self.plan.is_reference:
            return model.take_first_ranks_buffers(self._outputs, self.recorder.trace, self.side_group)
        return sync(ddp)

    def _register_comm_hook(self, register: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        journal.tell("not_compared", "a communication hook changes them on purpose")
        self._has_comm_hook = True
        register(*args, **kwargs)

    def _before_collective(self, group: Any, what: str) -> None:
        # Ranks outside a smaller group are not expected, and a hook's collectives start at no fixed moment.
        if group.size() == self.side_group.ranks and not (self._has_comm_hook and self.recorder.in_backward):
            self.side_group.barrier(f"calls {what}")

    def _require_reduced(self, model: Model) -> None:
        """What DDP asks at its next forward, but while the trace that explains it is still the latest."""
        if not self.plan.is_reference and hasattr(ddp := model.ddp(), "_check_reducer_finalized"):
            ddp._check_reducer_finalized()

    def backward(self, run: Callable[[], None], roots: list[Any]) -> None:
        if self.side_group.ranks == 1:
            journal.tell("is_untrained", not self._calls.is_trained(leaves(filter(torch.is_tensor, roots))))
            journal.wait_to_be_ended("alone")
        trace, roots = self.recorder.trace, [root for root in roots if torch.is_tensor(root) and root.requires_grad]
        trace.backwards.append(user_site())
        self.epochs.before_backward(self.clock.epoch, self.steps)
        listening = [model for model in self.models if model.listening]
        reaches_ddp = self._announce(roots, listening)
        if self.models.setup and self.models.setup.is_wrapped_by_check:
            # The ranks may have the same data, and equal gradients would look averaged.
            scale = 0.5 + self.side_group.rank / (self.side_group.ranks - 1)
            for root in roots:
                root.register_hook(lambda gradient: gradient * scale)
        with self._sending_trace():
            already = len(trace.hook_calls)
            try:
                with self.recorder.backward():
                    run()
            finally:
                due = self._account(trace, {call.parameter for call in trace.hook_calls[already:]}, listening)
            self._outputs.clear()
            self._losses += roots if self._origins else []
            if self._loop:
                self._loop.after_backward()
            self._exchanges += bool(due)
            if self.plan.is_reference and reaches_ddp:
                for model in (model for model in self.models if not model.is_sharded):
                    average_gradients(model.parameters, model.used, model in due, self.side_group)
            if self.plan.wraps_models:
                self._calls.average_the_rest(self.side_group)
            for model in due:
                try:
                    self._require_reduced(model)
                    model.listening = False
                except RuntimeError:
                    trace.unfinished, trace.unregistered = True, self.models.unregistered()
        if not self.clock.has_optimizer and (due or not self.models):
            self._record([parameter for model in self.models for parameter in model.module.parameters()])
            self._count_step()

    def _announce(self, roots: list[torch.Tensor], listening: list[Model]) -> bool:
        """Tell the other ranks whether this backward starts DDP's all-reduce."""
        nodes = list(graph_nodes(roots))
        reached = [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]
        self.epochs.weigh(nodes)
        if self._loop:
            self._loop.before_backward(roots, reached)
        if self.plan.is_reference:
            dtypes = {meta.dtype for node in nodes for meta in getattr(node, "_input_metadata", ())}
            self.recorder.trace.low_precision |= any(d in LOW_PRECISION for d in dtypes | {t.dtype for t in reached})
        if self._is_built_in and {id(p) for p in reached if isinstance(p, nn.Parameter)} - self.models.parameter_ids():
            journal.note("Some parameters outside the model get gradients. DDP does not synchronise those.")
        if not listening or not roots:  # without roots it raises, which is the better report
            if self._steps_are_collective:
                self.epochs.barrier("starts backward", self.steps)
            return False
        own = {id(parameter) for model in listening for parameter in model.parameters.values()}
        hidden = any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in nodes)
        reaches = hidden or any(id(leaf) in own for leaf in reached)
        doing = "starts backward and its all-reduce" if reaches else "has a loss that depends on no parameter"
        self.epochs.barrier(doing, self.steps)
        return reaches

    def _account(self, trace: Round, fired: set[str], listening: list[Model]) -> list[Model]:
        """Note what DDP expected of this backward, and return the models that it reached."""
        for model in self.models:
            model.used |= trace.used & model.parameters.keys()
        due = [model for model in listening if fired & model.parameters.keys()]
        for model in due or listening[-1:]:
            model.note_expectation(trace)
        return due

    def epoch_began(self, epoch: Epoch) -> None:
        if self._loop:
            self._loop.epoch_began()

    def batch_drawn(self, epoch: Epoch, batch: Any) -> None:
        self.epochs.batch_drawn(epoch)
        if self.plan.is_detailed and torch.is_grad_enabled() and self.steps < self.plan.steps:
            self._step.batches += fingerprints(batch)

    def epoch_ended(self, epoch: Epoch) -> None:
        if epoch is self.epochs.current:
            self._joining.close()

    def _join_if_asked(self, ddp: Any) -> None:
        epoch = self.clock.epoch
        if self.plan.changes.join and epoch and not epoch.ended and not self.side_group.suspended:
            self._joining.enter_context(ddp.join())

    def _enter_join(self, enter: Callable[..., None], join: Any) -> None:
        if self.plan.is_reference:  # it has no reducer to stand in for, and ends where the first rank runs out
            join._enable = False
            for joinable in join._joinables:
                joinable._join_config = joinable._join_config._replace(enable=False)
        self.side_group.suspended = not self.plan.is_reference
        enter(join)

    def _leave_join(self, leave: Callable[..., None], join: Any, kind: Any, *details: Any) -> None:
        leave(join, kind, *details)
        self.side_group.suspended = False
        if kind is None:
            (counts,) = self.side_group.barrier("has run out of batches", self.steps)
            if len(set(counts)) > 1:
                journal.tell("joined", True)
            if len(set(counts)) > 1 or self.steps >= self.plan.steps:
                journal.wait_to_be_ended("done")

    def gradients_ready(self, optimizer: torch.optim.Optimizer) -> None:
        if getattr(optimizer, "found_inf", 0):  # GradScaler skips this step, and a fused optimizer is still called
            return
        parameters = parameters_of(optimizer)
        if self._origins:
            gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
            journal.tell("origin", self._origins.origin_of([*self._losses, *gradients]))
            journal.wait_to_be_ended("done")
        if self._loop:
            self._loop.before_step(optimizer, self.steps)
        own, self._steps_are_collective = set(map(id, parameters)), any(map(is_sharded, parameters))
        stepped = [model for model in self.models if any(id(p) in own for p in model.module.parameters())]
        if self.recorder.trace.unfinished:
            with self._sending_trace():
                for model in stepped:
                    self._require_reduced(model)
        if stepped or any(isinstance(parameter, nn.Parameter) for parameter in parameters):
            self._record(parameters)

    def stepped(self, optimizer: torch.optim.Optimizer) -> None:
        self._count_step()

    def _record(self, parameters: list[Any]) -> None:
        step, self._step = self._step, Step(Round(), None)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        step.seconds, self._began = time.perf_counter() - (self._began or time.perf_counter()), None
        step.site, step.exchanges, step.gradients = user_site(), self._exchanges, {}
        self.models.describe(step, parameters, None if self.plan.wraps_models else self._calls.name_of)
        self.steps += 1
        journal.tell("step", step)
        self.recorder.begin()

    def _count_step(self) -> None:
        self.epochs.stepped(self.steps)
        inside.progress(min(self.steps, self.plan.steps), self.plan.steps)
        # The built-in script ends by itself, which is faster than waiting to be ended.
        if self.steps >= self.plan.steps and (self.epochs.enough or (self.plan.is_reference and not self._is_built_in)):
            journal.wait_to_be_ended("done")
