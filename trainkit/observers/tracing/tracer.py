"""The dispatch mode that stands where the CUDA kernels would, and keeps the books as they would."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from trainkit.observers.tracing import composites
from trainkit.observers.tracing.launch import Action
from trainkit.observers.tracing.memory import DeviceMemory
from trainkit.observers.tracing.operands import replace, tensors_in
from trainkit.observers.tracing.pretend import META, cuda_means, is_gpu, meta_is_cuda, replaced
from trainkit.observers.tracing.records import Allocation
from trainkit.observers.tracing.shapes import Blueprint, launch, traits
from trainkit.observers.tracing.values import NeedsValues, UnknownFloat, Values
from trainkit.units import GiB, KiB

aten = torch.ops.aten
CUBLAS_WORKSPACE = (2 * 4096 + 8 * 16) * KiB  # PyTorch's default, ":4096:2:16:8", for each thread that multiplies
# Under any dispatch mode, backward formulas use these in place of the in-place forms that they use on CUDA.
_IN_PLACE_UNTRACED = {"add", "index_put", "index_add", "scatter", "scatter_add", "masked_scatter", "sub", "mul"}
_UNINITIALISED = {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided"}


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class Tracer(TorchDispatchMode):
    """While `tracing()`, tensors sent to CUDA become meta tensors, and `memory.trace` gets their allocations.

    With `real_values`, forward passes are also computed on the CPU. Gradients and updates never are.
    """

    def __init__(self, describe: Callable[[int], Allocation], real_values: bool = False) -> None:
        super().__init__()
        self.memory = DeviceMemory(describe)
        self.values = Values(self.memory, everything=real_values)
        self.updating = False  # set during the optimizer's step
        self._in_kernel = False
        self._threads_with_workspace: set[bool] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and the guard is slow

    @contextmanager
    def tracing(self) -> Iterator[None]:
        native_item, native_tolist = Tensor.item, Tensor.tolist

        def item(tensor: Tensor) -> Any:
            if tensor.is_floating_point() and tensor.numel() == 1 and not self.values.known(tensor):
                return 1.0 if self.updating else UnknownFloat(1.0)
            return native_item(tensor)

        def cpu_read_as_cuda() -> None:
            self.memory.trace.caveats.add("to-cpu")

        def formatted(tensor: Tensor, specification: str) -> str:
            return format(tensor.item(), specification) if tensor.dim() == 0 else str(tensor)

        with (
            cuda_means(META, kept_from_host=cpu_read_as_cuda),
            meta_is_cuda(lambda: not self._in_kernel, autocast_moved=cpu_read_as_cuda),
            replaced(Tensor, item=item, __format__=formatted, tolist=lambda tensor: native_tolist(tensor.cpu())),
            replaced(torch.cuda, empty_cache=lambda: self.memory.trace.events.append(None)),
            composites.cuda_decisions(),
            self,
        ):
            yield

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if composites.StandIn in types:
            return NotImplemented
        kwargs = kwargs or {}
        about = traits(operator)
        operands = tensors_in(args) + tensors_in(tuple(kwargs.values())) if kwargs else tensors_in(args)
        device = kwargs.get("device")
        if is_gpu(device):
            kwargs = kwargs | {"device": META}
        elif not any(operand.is_meta for operand in operands):
            return operator(*args, **kwargs)
        if about.parts is not None:
            with self:
                whole = composites.REPLACEMENTS.get(operator)
                return whole(*args, **kwargs) if whole else operator._op_dk(about.parts, *args, **kwargs)
        if about.is_view:
            return operator(*args, **kwargs)
        if about.name in ("index", "masked_select") and any(map(_is_mask, operands[1:])):
            with self:
                return _index_by_position(*args) if about.name == "index" else _select_by_position(*args)

        self._in_kernel = True
        self.memory.withdraw_offer()
        try:
            return self._run(operator, args, kwargs, operands)
        finally:
            self._in_kernel = False

    def _run(self, operator: Any, args: Any, kwargs: dict[str, Any], operands: list[Tensor]) -> Any:
        about, values = traits(operator), self.values
        known = all(map(values.known, operands))
        written = [
            tensor
            for at, name in about.writes
            for tensor in tensors_in(args[at] if at < len(args) else kwargs.get(name))
        ]
        to_host = kwargs.get("device") not in (None, META) or not all(tensor.is_meta for tensor in written)
        if to_host or about.name in ("_local_scalar_dense", "equal", "allclose"):
            if known or about.name.startswith("new_") or about.name.endswith("_like"):
                return values.compute(operator, args, kwargs)
            if self.updating and not to_host:
                return 1
            raise NeedsValues("a copy to the host" if to_host else "a tensor read as a number or a condition")

        for operand in operands:
            if operand.is_meta and self.memory.holding(operand) is None:
                self.memory.hold(operand)  # made out of sight, as the index tensor of `x[[0, 1]]` is
            elif not operand.is_meta and operand.is_floating_point() and operand.dim() and "copy" not in about.name:
                self.memory.trace.caveats.add("host-operands")
        if about.name == "convolution":
            self.memory.trace.caveats.add("cudnn")
        try:
            result, actions = launch(operator, replace(args, _on_device), kwargs)
        except RuntimeError as error:
            if not (about.reads_values or isinstance(error, NotImplementedError)):
                raise
            return self._shapes_from_host(operator, args, kwargs, operands)

        self._allocate(result, actions)
        if not self.updating:  # the weights keep their first values
            if known and not (about.name == "ones_like" and result.dim() == 0):  # that is backward's first gradient
                if about.name not in _UNINITIALISED or result.numel():
                    values.follow(operator, args, kwargs, result, written)
            else:
                for tensor in written:
                    values.forget(tensor)
        if about.name in _IN_PLACE_UNTRACED and _would_be_in_place(about.name, args[0], result):
            self.memory.offer(args[0], result)
        return result

    def _shapes_from_host(self, operator: Any, args: Any, kwargs: dict[str, Any], operands: list[Tensor]) -> Any:
        """Run an operator on the CPU to see what it returns. Zeros stand in for values that cannot matter."""
        about = traits(operator)
        unknown = [operand for operand in operands if not self.values.known(operand)]
        lengths_suffice = about.name == "_ctc_loss" and all(operand.is_floating_point() for operand in unknown)
        if unknown and about.reads_values and not lengths_suffice:
            raise NeedsValues(f"`{about.name}`, whose shape depends on values")
        if sum(operand.nbytes for operand in unknown) > GiB and not self.values.everything:
            raise NeedsValues(f"`{about.name}`, which has no rule for its shape")
        result = self.values.compute(operator, args, kwargs)
        if about.writes:
            for tensor in tensors_in(args[0]) if unknown else ():
                self.values.forget(tensor)
            return args[0]
        return replace(result, lambda value: self._adopt(value, known=not unknown))

    def _allocate(self, result: Any, actions: list[Action]) -> None:
        results = result if isinstance(result, list | tuple) else (result,)
        scratch = {}
        for position, (verb, number) in enumerate(actions):
            if verb == "output":
                for tensor in tensors_in(results[number]):
                    self.memory.hold(tensor)
            elif verb == "take":
                scratch[position] = self.memory.take(number)
            elif verb == "free":
                self.memory.give_back(scratch[number])
            elif in_backward() not in self._threads_with_workspace:  # on CUDA, backward has a thread of its own
                self._threads_with_workspace.add(in_backward())
                self.memory.trace.allocations[self.memory.take(CUBLAS_WORKSPACE)].kind = "temporaries"

    def _adopt(self, value: Tensor, known: bool) -> Tensor:
        tensor = Blueprint.of(value).make()
        self.memory.hold(tensor)
        if known:
            self.values.write(tensor, value)
        return tensor


def _on_device(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta or tensor.dim() == 0 else tensor.to(META)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _index_by_position(x: Tensor, indices: list[Tensor | None]) -> Tensor:
    """Only the mask's values are needed, not those of `x`."""
    expanded = [index.nonzero().unbind(1) if index is not None and _is_mask(index) else [index] for index in indices]
    return aten.index.Tensor(x, [index for group in expanded for index in group])


def _select_by_position(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(torch.atleast_1d(x), mask)
    return _index_by_position(x, [mask])


def _would_be_in_place(name: str, operand: Any, result: Tensor) -> bool:
    if not isinstance(operand, Tensor) or operand.shape != result.shape or operand.dtype != result.dtype:
        return False
    if composites.adding_in_place:
        return name == "add"
    if name in ("sub", "mul"):
        node = torch._C._current_autograd_node()
        return node is not None and node.name().startswith("BinaryCrossEntropyWithLogits")
    accumulable = name != "add" or (not operand._is_view() and operand.stride() == result.stride())
    return in_backward() and not torch.is_grad_enabled() and accumulable
