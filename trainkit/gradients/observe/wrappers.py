"""Sees every model that goes into DistributedDataParallel, and applies a trial's keywords to it."""

import sys
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from trainkit.gradients.observe.passes import RoundRecorder
from trainkit.gradients.observe.side_group import calls_on_stack, statement_at
from trainkit.gradients.records import DdpFlags, Round, Setup, Wrapper
from trainkit.inject import journal
from trainkit.inject.frames import SOURCE_MODULE, Frame, is_trainkit, is_users, stack, user_site
from trainkit.inject.loop import training
from trainkit.inject.loop.models import DDP_KEYWORDS
from trainkit.inject.patches import Patcher
from trainkit.inject.tensors import leaves

BUFFER_KEYWORD = "forward_sync_buffers" if "forward_sync_buffers" in DDP_KEYWORDS else "broadcast_buffers"
# A package on the stack, what it is called here, and the calls in the user's code that configure it.
_FRAMEWORKS: tuple[tuple[str, Wrapper, str], ...] = (
    ("transformers.trainer", "trainer", r"TrainingArguments|(SFT|DPO|GRPO|Reward)Config"),
    ("lightning.", "lightning", r"Trainer|Fabric|DDPStrategy"),
    ("pytorch_lightning.", "lightning", r"Trainer|DDPStrategy"),
    ("accelerate.", "accelerate", r"Accelerator|DistributedDataParallelKwargs"),
)


@dataclass(eq=False)
class Model:
    """A module as DDP knew it when it wrapped it."""

    module: nn.Module
    prefix: str  # sets its names apart from those of the models before it
    flags: DdpFlags
    parameters: dict[str, nn.Parameter]  # those that DDP averages
    ddp: Callable[[], Any] = lambda: None  # weak, since a wrapper that the script drops must lose its hooks
    is_sharded: bool = False  # by FSDP2, in place of a wrapper
    listening: bool = False  # a forward has prepared DDP for a backward that has not come yet
    unreachable: list[str] = field(default_factory=list)
    used: set[str] = field(default_factory=set)  # since its gradients were last averaged

    def named(self, tensors: Any) -> dict[str, Any]:
        """From `named_parameters` or `named_buffers`, without those that DDP was told to ignore."""
        ignored = getattr(self.module, "_ddp_params_and_buffers_to_ignore", ())
        return {self.prefix + name: tensor for name, tensor in tensors if name not in ignored}

    def listen(self, searched: list[torch.Tensor]) -> None:
        """`searched` is what `find_unused_parameters` starts from."""
        reached = {id(leaf) for leaf in leaves(searched)}
        self.listening = True
        self.unreachable = [name for name, parameter in self.parameters.items() if id(parameter) not in reached]

    def note_expectation(self, trace: Round) -> None:
        """A later forward of the same model replaces what an earlier one had prepared."""
        trace.expected, trace.flags = list(dict.fromkeys([*trace.expected, *self.parameters])), self.flags
        trace.unreachable = [name for name in trace.unreachable if name not in self.parameters] + self.unreachable


class Models(list[Model]):
    def __init__(self, patcher: Patcher, observer: RoundRecorder) -> None:
        # By id, since `to_empty` refuses to swap a parameter that has a weak reference.
        self.created_at: dict[int, Frame | None] = {}
        self._observer = observer
        self._setup: Setup | None = None
        if observer.detailed:
            patcher.wrap(nn.Parameter, "__new__", self._remember_line)

    def add(self, module: nn.Module, keywords: Mapping[str, Any], backend: str, ddp: Any = None) -> Model:
        again = next((model for model in self if model.module is module), None)
        if again:
            self.remove(again)
        model = Model(module, again.prefix if again else self._prefix(module), flags_of(keywords), {})
        model.parameters = {name: p for name, p in model.named(module.named_parameters()).items() if p.requires_grad}
        if ddp is not None:
            model.ddp = weakref.ref(ddp)
        self.append(model)
        self._observer.watch(module, model.prefix, model.parameters)
        self._observer.follows_buffers |= not model.flags.sync_buffers
        self._describe(model, keywords, backend)
        return model

    @property
    def are_wrapped_by_check(self) -> bool:
        return bool(self._setup and self._setup.is_wrapped_by_check)

    def of(self, ddp: Any) -> Model | None:
        return next((model for model in self if model.ddp() is ddp), None)

    def _prefix(self, module: nn.Module) -> str:
        prefix = f"{type(module).__name__}." if self else ""
        return f"{prefix[:-1]}_{len(self) + 1}." if any(model.prefix == prefix for model in self) else prefix

    def _remember_line(self, new: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        parameter = new(*args, **kwargs)
        self.created_at[id(parameter)] = user_site()
        return parameter

    def _describe(self, model: Model, keywords: Mapping[str, Any], backend: str) -> None:
        wrapper, statements, package = _whose_wrapper()
        device = next(model.module.parameters()).device.type
        plain = {name: value for name, value in keywords.items() if isinstance(value, bool | int | float)}
        first = Setup(model.flags, [], {}, 0, device, backend, BUFFER_KEYWORD, keywords=plain, wrapper=wrapper)
        arguments = getattr(sys.modules.get("transformers.training_args"), "TrainingArguments", None)
        first.package, first.arguments = package, tuple(map(str, sys.argv[1:]))
        first.trainer_options = tuple(getattr(arguments, "__dataclass_fields__", ()))
        setup = self._setup = self._setup or first
        parameters = {name: parameter for each in self for name, parameter in each.parameters.items()}
        setup.trainable = list(parameters)
        setup.buffers |= {name: tuple(b.shape) for name, b in model.named(model.module.named_buffers()).items()}
        setup.parameter_count = sum(parameter.numel() for each in self for parameter in each.module.parameters())
        setup.created_at = {name: site for name, p in parameters.items() if (site := self.created_at.get(id(p)))}
        setup.configured_by = list(dict.fromkeys(setup.configured_by + statements))
        journal.tell("setup", setup)


def _whose_wrapper() -> tuple[Wrapper, list[str], str]:
    if any(frame.f_code is training.Training.__init__.__code__ for frame in stack()):
        return "source" if SOURCE_MODULE in sys.modules else "call", [], ""
    if any(frame.f_code.co_name == "_put_in_ddp" for frame in stack()):
        return "script", [], ""
    callers = [frame for frame in stack() if not is_trainkit(frame.f_code.co_filename)]
    if is_users(frame := callers[0]):
        return "user", [statement_at(frame.f_code.co_filename, frame.f_lineno)], ""
    modules = [str(frame.f_globals.get("__name__")) for frame in callers]
    for package, wrapper, calls in _FRAMEWORKS:
        if any(module.startswith(package) for module in modules):
            return wrapper, calls_on_stack(calls), package.rstrip(".")
    return "library", [], modules[0].partition(".")[0]


def flags_of(keywords: Mapping[str, Any]) -> DdpFlags:
    switches = (keywords.get("forward_sync_buffers"), keywords.get("broadcast_buffers"), True)
    return DdpFlags(
        find_unused_parameters=bool(keywords.get("find_unused_parameters")),
        static_graph=bool(keywords.get("static_graph")),
        sync_buffers=bool(next(switch for switch in switches if switch is not None)),
    )
