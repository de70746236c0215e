"""The models that go into DDP: how they were wrapped, their state at each step, and the reference for DDP."""

import ast
import linecache
import re
import sys
import textwrap
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from trainkit.gradients.observe.collectives import SideGroup
from trainkit.gradients.observe.passes import RoundRecorder, as_written, syntax_tree
from trainkit.gradients.observe.sketches import fingerprint, sketch
from trainkit.gradients.records import DdpFlags, Round, Setup, Step, Unregistered, Wrapper
from trainkit.inject import journal
from trainkit.inject.frames import SOURCE_MODULE, Frame, is_trainkit, is_users, stack, user_site, user_stack
from trainkit.inject.loop import training
from trainkit.inject.loop.training import DDP_KEYWORDS
from trainkit.inject.patches import Patcher
from trainkit.inject.tensors import leaves, saved_storages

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

    def named_parameters(self) -> dict[str, Any]:
        return self._named(self.module.named_parameters())

    def named_buffers(self) -> dict[str, Any]:
        return self._named(self.module.named_buffers())

    def _named(self, tensors: Any) -> dict[str, Any]:
        """Without those that DDP was told to ignore."""
        ignored = getattr(self.module, "_ddp_params_and_buffers_to_ignore", ())
        return {self.prefix + as_written(name): tensor for name, tensor in tensors if name not in ignored}

    def listen(self, searched: list[torch.Tensor]) -> None:
        """`searched` is what `find_unused_parameters` starts from."""
        reached = {id(leaf) for leaf in leaves(searched)}
        self.listening = True
        self.unreachable = [name for name, parameter in self.parameters.items() if id(parameter) not in reached]

    def note_expectation(self, trace: Round) -> None:
        """A later forward of the same model replaces what an earlier one had prepared."""
        trace.expected, trace.flags = list(dict.fromkeys([*trace.expected, *self.parameters])), self.flags
        trace.unreachable = [name for name in trace.unreachable if name not in self.parameters] + self.unreachable

    def take_first_ranks_buffers(self, outputs: list[torch.Tensor], trace: Round, side_group: SideGroup) -> None:
        """The reference's broadcast. A buffer that the graph of `outputs` still needs is replaced, not overwritten."""
        needed = saved_storages(outputs)
        for name, buffer in self.named_buffers().items():
            value = side_group.broadcast(buffer)
            if buffer.layout != torch.strided:
                continue
            exposed = buffer.untyped_storage().data_ptr() in needed
            if exposed:
                trace.exposed_buffers.append(name)
            if torch.equal(value, buffer):
                continue
            trace.buffers_differ = True
            if not exposed:
                buffer.data.copy_(value)
                continue
            owners = [
                (owner, key) for owner in self.module.modules() for key, b in owner._buffers.items() if b is buffer
            ]
            for owner, key in owners:
                owner._buffers[key] = value
            # In training, BatchNorm saves its running statistics and never reads them back.
            if not all(isinstance(owner, nn.modules.batchnorm._BatchNorm) and owner.training for owner, _ in owners):
                trace.overwritten_buffers.append(name)


class Models(list[Model]):
    def __init__(self, patcher: Patcher, observer: RoundRecorder) -> None:
        # By id, since `to_empty` refuses to swap a parameter that has a weak reference.
        self._created_at: dict[int, Frame | None] = {}
        self._observer = observer
        self.setup: Setup | None = None
        if observer.detailed:
            patcher.wrap(nn.Parameter, "__new__", self._remember_line)

    def add(self, module: nn.Module, keywords: Mapping[str, Any], backend: str, ddp: Any = None) -> Model:
        again = next((model for model in self if model.module is module), None)
        if again:
            self.remove(again)
        model = Model(module, again.prefix if again else self._prefix(module), _flags_of(keywords), {})
        model.parameters = {name: p for name, p in model.named_parameters().items() if p.requires_grad}
        if ddp is not None:
            model.ddp = weakref.ref(ddp)
        self.append(model)
        self._observer.watch(module, model.prefix, model.parameters)
        self._observer.follows_buffers |= not model.flags.sync_buffers
        self._tell_setup(model, keywords, backend)
        return model

    def of(self, ddp: Any) -> Model | None:
        return next((model for model in self if model.ddp() is ddp), None)

    def _prefix(self, module: nn.Module) -> str:
        prefix = f"{type(module).__name__}." if self else ""
        return f"{prefix[:-1]}_{len(self) + 1}." if any(model.prefix == prefix for model in self) else prefix

    def _remember_line(self, new: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        parameter = new(*args, **kwargs)
        self._created_at[id(parameter)] = user_site()
        return parameter

    def _tell_setup(self, model: Model, keywords: Mapping[str, Any], backend: str) -> None:
        wrapper, statements, package = _whose_wrapper()
        training_arguments = getattr(sys.modules.get("transformers.training_args"), "TrainingArguments", None)
        setup = self.setup = self.setup or Setup(
            model.flags,
            next(model.module.parameters()).device.type,
            backend,
            BUFFER_KEYWORD,
            keywords={name: value for name, value in keywords.items() if isinstance(value, bool | int | float)},
            wrapper=wrapper,
            package=package,
            arguments=tuple(map(str, sys.argv[1:])),
            trainer_options=tuple(getattr(training_arguments, "__dataclass_fields__", ())),
        )
        parameters = {name: parameter for each in self for name, parameter in each.parameters.items()}
        setup.trainable = list(parameters)
        setup.buffers |= {name: tuple(buffer.shape) for name, buffer in model.named_buffers().items()}
        setup.parameter_count = sum(parameter.numel() for each in self for parameter in each.module.parameters())
        setup.created_at = {name: site for name, p in parameters.items() if (site := self._created_at.get(id(p)))}
        setup.configured_by = list(dict.fromkeys(setup.configured_by + statements))
        journal.tell("setup", setup)

    def describe(self, step: Step, stepped: list[Any], name_of: Callable[[nn.Parameter], str] | None) -> None:
        """Summarise the gradients, weights and buffers. Without `name_of`, parameters in no wrapper are left out."""
        if any(map(is_sharded, stepped)) and not any(model.is_sharded for model in self):
            return journal.tell("not_compared", "they are sharded by something other than FSDP2")
        if not self:
            journal.tell("not_compared", "the script does not use DistributedDataParallel")
        names, step.unregistered = {}, self.unregistered()
        for model in self:
            for name, parameter in model.named_parameters().items():
                names[id(parameter)] = name
                step.weights[name] = fingerprint(_whole(parameter) if parameter.requires_grad else _sample(parameter))
                # One that was replaced after the optimizer was made is in no optimizer either.
                if name in step.unregistered and step.unregistered[name].kind == "replaced":
                    stepped.append(parameter)
            if not model.flags.sync_buffers:
                norms = (m for m in model.module.modules() if isinstance(m, nn.modules.batchnorm._NormBase))
                statistics = {id(buffer) for norm in norms for buffer in norm.buffers()}
                step.buffers |= {n: fingerprint(b) for n, b in model.named_buffers().items() if id(b) not in statistics}
        known = self.parameter_ids()
        for index, parameter in enumerate(stepped):
            if isinstance(parameter, nn.Parameter) and id(parameter) not in known and parameter.grad is not None:
                if name_of is None:
                    journal.note("Parameters outside the modules that the script calls were averaged, and not checked.")
                    continue
                name = names[id(parameter)] = name_of(parameter) or f"the optimizer's parameter {index + 1}"
                step.weights[name] = fingerprint(parameter)
                step.unregistered[name] = Unregistered("outside", self._created_at.get(id(parameter)))
        with_gradients = (p for p in stepped if id(p) in names and p.grad is not None)
        step.gradients = {names[id(p)]: sketch(_whole(p.grad)) for p in with_gradients}

    def parameter_ids(self) -> set[int]:
        """Of those that the models have now, and those that they had when they were wrapped."""
        return {id(p) for model in self for p in (*model.module.parameters(), *model.parameters.values())}

    def unregistered(self) -> dict[str, Unregistered]:
        return {
            name: Unregistered(
                "unsharded" if model.is_sharded else "replaced" if name in model.parameters else "late",
                self._created_at.get(id(parameter)),
            )
            for model in self
            for name, parameter in model.named_parameters().items()
            if parameter.grad is not None
            and (not is_sharded(parameter) if model.is_sharded else model.parameters.get(name) is not parameter)
        }


def _whose_wrapper() -> tuple[Wrapper, list[str], str]:
    if any(frame.f_code is training.Training.__init__.__code__ for frame in stack()):
        return "source" if SOURCE_MODULE in sys.modules else "call", [], ""
    if any(frame.f_code.co_name == "_put_in_ddp" for frame in stack()):
        return "script", [], ""
    callers = [frame for frame in stack() if not is_trainkit(frame.f_code.co_filename)]
    if is_users(frame := callers[0]):
        return "user", [_statement_at(frame.f_code.co_filename, frame.f_lineno)], ""
    modules = [str(frame.f_globals.get("__name__")) for frame in callers]
    for package, wrapper, calls in _FRAMEWORKS:
        if any(module.startswith(package) for module in modules):
            return wrapper, _calls_on_stack(calls), package.rstrip(".")
    return "library", [], modules[0].partition(".")[0]


def _statement_at(filename: str, line: int) -> str:
    """The whole simple statement that `line` belongs to, or nothing."""
    lines = linecache.getlines(filename)
    for node in ast.walk(syntax_tree(filename)):
        if isinstance(node, ast.stmt) and not hasattr(node, "body") and node.lineno <= line <= (node.end_lineno or 0):
            return textwrap.dedent("".join(lines[node.lineno - 1 : node.end_lineno])).rstrip()
    return ""


def _calls_on_stack(pattern: str) -> list[str]:
    """The statements that call something whose name matches, in the user's files that are on the stack."""
    found = []
    for filename in dict.fromkeys(frame.f_code.co_filename for frame in user_stack()):
        for node in ast.walk(syntax_tree(filename)):
            if isinstance(node, ast.Call) and re.search(f"({pattern})$", ast.unparse(node.func)):
                found.append(_statement_at(filename, node.lineno))
    return found


def _flags_of(keywords: Mapping[str, Any]) -> DdpFlags:
    switches = (keywords.get("forward_sync_buffers"), keywords.get("broadcast_buffers"), True)
    return DdpFlags(
        find_unused_parameters=bool(keywords.get("find_unused_parameters")),
        static_graph=bool(keywords.get("static_graph")),
        sync_buffers=bool(next(switch for switch in switches if switch is not None)),
    )


def is_sharded(parameter: torch.Tensor) -> bool:
    return type(parameter).__name__ in ("DTensor", "FlatParameter") or hasattr(parameter, "_fsdp_flattened")


def _whole(tensor: Any) -> torch.Tensor:
    return tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _sample(frozen: Any) -> torch.Tensor:
    """A few of a frozen weight's values, so that the cost of a step follows the trainable weights."""
    if hasattr(frozen, "full_tensor") or not frozen.is_contiguous():
        return torch.zeros(0, device="cpu")
    return frozen.data.view(-1)[:: max(1, frozen.numel() // 61)]


@torch.no_grad()
def average_gradients(parameters: Mapping[Any, Any], used: set[Any], is_due: bool, side_group: SideGroup) -> None:
    """The reference's all-reduce. If it `is_due` on any rank, it averages those that any rank has `used`."""
    flags = torch.tensor([is_due, *(name in used for name in parameters)], dtype=torch.int32, device="cpu")
    side_group.all_reduce([flags])
    anywhere_due, *counts = flags.tolist()
    if not anywhere_due:
        return
    used.clear()
    averaged = [parameter for parameter, count in zip(parameters.values(), counts, strict=True) if count]
    sums = [_dense_copy(torch.zeros_like(p) if p.grad is None else p.grad) for p in averaged]
    side_group.all_reduce([torch.view_as_real(total) if total.is_complex() else total for total in sums])
    for parameter, total in zip(averaged, sums, strict=True):
        mean = torch.empty_like(parameter).copy_(total / side_group.ranks)
        if parameter.grad is None:
            parameter.grad = mean
        elif parameter.grad.is_sparse:
            parameter.grad = mean.to_sparse(parameter.grad.sparse_dim())
        else:
            parameter.grad.copy_(mean)


def _dense_copy(gradient: torch.Tensor) -> torch.Tensor:
    dtype = torch.promote_types(gradient.dtype, torch.float32)
    return gradient.to_dense().to("cpu", dtype, copy=True).contiguous()
