"""The dispatch mode that replaces the CUDA kernels, and records the allocations that they would make."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from trainkit.inject.patches import Patcher
from trainkit.inject.tracing import composites, kernels, pretend  # noqa: F401 (`kernels` registers its rules)
from trainkit.inject.tracing.attention import flash_splits_keys
from trainkit.inject.tracing.memory import DeviceMemory, KeepingIndices, NeedsValues, UnknownFloat, Values
from trainkit.inject.tracing.operators import Action, Blueprint, launch, model_kernels_of, replace, tensors_in, traits
from trainkit.inject.tracing.pretend import CUDA, HOST, META, is_gpu, native_to
from trainkit.inject.tracing.records import Allocation, Chip
from trainkit.units import GiB, KiB


def communicate(operator: Any, args: Any, values: Values) -> Any:
    """What one of torch.distributed's operators returns. They fill tensors that they are given, and allocate none."""
    if "gather" in operator.__name__:
        for sent in filter(values.known, tensors_in(args[1])[:1]):
            for gathered in tensors_in(args[0]):
                copies = gathered.numel() // max(1, sent.numel())
                if gathered.is_meta and copies * sent.numel() == gathered.numel():
                    values.write(gathered, values.read(sent).flatten().repeat(copies).view(gathered.shape))
    work = torch._C._distributed_c10d.FakeWork().boxed()  # type: ignore[attr-defined, unused-ignore]
    results = [args[0] if "Tensor" in str(result.type) else work for result in operator._schema.returns]
    return results[0] if len(results) == 1 else tuple(results) or None


aten = torch.ops.aten
# Under any dispatch mode, backward formulas use these in place of the in-place forms that they use on CUDA.
_IN_PLACE_UNTRACED = {"add", "index_put", "index_add", "scatter", "scatter_add", "masked_scatter", "sub", "mul"}
_UNINITIALISED = {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided"}
_TAKES_HOST_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TAKES_ANY_DEVICE = re.compile(
    r"copy|^new_|_like$|ctc_loss|pack_padded|^set_|^is_|resize_as|bernoulli|^_foreach|^_fused|^_amp"
)
_FACTORIES = {"empty", "zeros", "ones", "full", "rand", "randn", "normal"}
_LARGEST_REAL = 256 * KiB  # smaller tensors stay real, as constructors read their schedules and tables
_RANDOM_FILLS = {"uniform_", "normal_"}
_FUSED_ATTENTION = {"_scaled_dot_product_flash_attention", "_scaled_dot_product_efficient_attention"}
_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class Tracer(TorchDispatchMode):
    """Once it is installed, tensors sent to CUDA become meta tensors, and `memory.trace` gets their allocations.

    With `real_values`, forward passes are also computed on the CPU. Gradients and updates never are.
    """

    def __init__(self, describe: Callable[[int], Allocation], real_values: bool = False) -> None:
        super().__init__()
        self.memory = DeviceMemory(describe)
        self.values = Values(self.memory, everything=real_values)
        self.chip, self.gpu_bytes, self.cards = Chip(), 80 * GiB, 1  # the machine that the job is shown
        # A script was told of the GPU from its first line. Functions may hold a `device` that was chosen without one.
        self.cpu_means_gpu = False
        self.updating = False  # set during the optimizer's step
        self.setting_up = False  # then `device="meta"` is the job's own wish, and not torch copying a tensor's device
        self.may_guess: Callable[[], bool] = lambda: False  # whether an unknown value may be made up now
        self.makes_weights: Callable[[], bool] = lambda: False  # whether a large host tensor can do without memory
        self.arriving: Callable[[Tensor], Tensor] = lambda tensor: tensor  # may swap what is being uploaded
        self.has_loaded = False  # `torch.load` has put tensors on the GPU
        self.on_wrong_device: Callable[[str], None] = lambda problem: None
        self._thread = threading.get_ident()
        self._hidden = False
        self._destination: torch.device | None = None
        self._with_workspace: set[tuple[bool, int]] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and the guard is slow

    def install(self, patcher: Patcher) -> None:
        native_item, native_tolist, native_resize = Tensor.item, Tensor.tolist, torch.UntypedStorage.resize_
        native_numpy = Tensor.numpy

        def item(tensor: Tensor) -> Any:
            if tensor.is_floating_point() and tensor.numel() == 1 and not self.values.known(tensor):
                return 1.0 if self.updating or self.may_guess() else UnknownFloat(1.0)
            return native_item(tensor)

        def formatted(tensor: Tensor, specification: str) -> str:
            return format(tensor.item(), specification) if tensor.dim() == 0 else str(tensor)

        def numpy(tensor: Tensor, *, force: bool = False) -> Any:
            if tensor.is_cuda and not force and not tensor.requires_grad:
                self.on_wrong_device("A tensor on the GPU is converted to NumPy, without `.cpu()`")
            return native_numpy(tensor.cpu() if tensor.is_meta else tensor, force=force)

        def resize(storage: Any, size: int) -> Any:
            native_resize(storage, size)
            self.memory.resized(storage)
            return storage

        def empty_cache() -> None:
            self.memory.trace.events.append(None)

        def autocast(start: Any, mode: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
            if device_type == "cpu" and (args[0] if args else kwargs.get("enabled", True)):
                self.memory.trace.caveats.add("to-cpu")
                device_type, dtype = "cuda", dtype or torch.bfloat16
            start(mode, device_type, dtype, *args, **kwargs)

        model_kernels_of(self.chip)
        pretend.redirect_moves(patcher, self._move)
        pretend.show_a_gpu(patcher, self.chip, self.gpu_bytes, lambda: self.cards, self._shown_place)
        self.memory.stream = pretend.show_streams(patcher)
        patch = partial(pretend.replace_all, patcher)
        patch(Tensor, item=item, numpy=numpy, __format__=formatted, tolist=lambda tensor: native_tolist(tensor.cpu()))
        patch(Tensor, cpu=lambda tensor, **_: self._move(tensor, HOST, partial(native_to, tensor), True))
        patch(torch.UntypedStorage, resize_=resize)
        patch(torch.cuda, empty_cache=empty_cache)
        patch(getattr(torch, "accelerator", None), empty_cache=empty_cache)
        if self.cpu_means_gpu:
            patcher.wrap(torch.autocast, "__init__", autocast)
        patcher.enter(composites.cuda_decisions())
        if self.values.everything:
            patcher.enter(KeepingIndices())
        patcher.enter(self)

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Have meta tensors say that they are."""
        before, self._hidden = self._hidden, True
        try:
            yield
        finally:
            self._hidden = before

    def show_gpus(self, count: int) -> None:
        self.cards = max(self.cards, count)

    def label_as_gradients(self, bucket: Tensor) -> None:
        if allocation := self.memory.allocation_of(bucket):
            allocation.kind, allocation.module, allocation.site = "gradients", None, None

    def _shown_place(self, tensor: Tensor) -> torch.device:
        return META if self._hidden else self.memory.place_of(tensor)

    def _move(self, tensor: Tensor, device: torch.device, call: Callable[..., Tensor], meant: bool = False) -> Tensor:
        place = self.memory.place_of(tensor) if tensor.is_meta else HOST
        is_elsewhere = threading.get_ident() != self._thread  # a prefetcher's tensors are counted once they are used
        if self._hidden or place == device or is_elsewhere:
            return call(META if is_gpu(device) or tensor.is_meta else device)
        if (place, device) == (HOST, CUDA):
            call = partial(call, tensor=self.arriving(tensor))
        if place == CUDA and device == HOST:
            if self.cpu_means_gpu and not meant:
                self.memory.trace.caveats.add("to-cpu")
                return call(META)
            if not isinstance(tensor, torch.nn.Parameter) or self.values.known(tensor):
                return call(HOST)
        self._destination = device
        try:
            return call(META, copy=True)
        finally:
            self._destination = None

    def _place_for(self, name: str, device: Any, operands: list[Tensor]) -> torch.device | None:
        """Where an operator's result is taken to be. None if it is an ordinary operator on the host."""
        if self._destination is not None:
            return self._destination
        if is_gpu(device) and (device != META or not self.setting_up):
            return CUDA
        if device == META and (not operands or name.endswith("_like")):
            return META
        places = [self.memory.place_of(operand) for operand in operands if operand.is_meta]
        if not places:
            return CUDA if device == META else None
        if name == "copy_" and operands[0].is_meta:
            return places[0]
        return CUDA if CUDA in places else HOST if device == HOST else places[0]

    def _off_card(self, operator: Any, args: Any, kwargs: dict[str, Any], place: torch.device) -> Any:
        """An operator on weights that were given a shape and no memory."""
        about = traits(operator)
        if about.name == "_local_scalar_dense":
            return 1
        if about.name == "copy_":
            return args[0]
        given = {id(operand) for operand in tensors_in(args)}
        with self.hidden():
            if not about.name.endswith("_"):
                args = replace(args, lambda tensor: tensor if tensor.is_meta else aten._to_copy(tensor, device=META))
            elif not tensors_in(args[0])[0].is_meta:
                raise RuntimeError(f"{about.name} reads a meta tensor")
            elif torch.Tag.inplace_view not in operator.tags and about.name != "set_":
                return args[0] if operator._schema.returns else None
            result = operator(*args, **kwargs | {"device": META} if "device" in kwargs else kwargs)
        for tensor in tensors_in(result):
            if tensor.is_meta and not about.is_view and id(tensor) not in given:
                self.memory.put(tensor, place)
        return result

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(_FAKE_MODE):  # a DTensor is working out a shape
            with self.hidden():
                return operator(*args, **kwargs | {"device": META} if is_gpu(kwargs.get("device")) else kwargs)
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            if operator.overloadpacket.__name__ in _RANDOM_FILLS:  # a DTensor would ask for the GPU's generator
                return args[0]
            return NotImplemented  # a stand-in or a DTensor, which comes back with the tensors inside it
        about = traits(operator)
        operands = tensors_in(args) + tensors_in(tuple(kwargs.values())) if kwargs else tensors_in(args)
        if about.is_collective and (about.name == "barrier" or any(operand.is_meta for operand in operands)):
            return communicate(operator, args, self.values)
        place = self._place_for(about.name, kwargs.get("device"), operands)
        if place is None:
            if not operands and about.name in _FACTORIES and self.makes_weights():
                with self.hidden():
                    blank = operator(*args, **kwargs | {"device": META, "pin_memory": None})
                if blank.is_floating_point() and blank.nbytes > _LARGEST_REAL:  # a weight needs no memory
                    self.memory.put(blank, HOST)
                    return blank
            return operator(*args, **kwargs | {"pin_memory": False} if kwargs.get("pin_memory") else kwargs)
        if place == CUDA and not (self._destination or self.updating or about.is_view or about.parts or in_backward()):
            self._check_devices(operator, args, operands)
        if place != CUDA:
            return self._off_card(operator, args, kwargs, place)
        if is_gpu(kwargs.get("device")):
            kwargs = kwargs | {"device": META}
        if about.parts is not None:
            with self:
                whole = composites.REPLACEMENTS.get(operator)
                return whole(*args, **kwargs) if whole else operator._op_dk(about.parts, *args, **kwargs)
        if about.is_view:
            return operator(*args, **kwargs)
        if about.name in ("index", "masked_select") and any(map(_is_mask, operands[1:])):
            with self:
                return _index_by_position(*args) if about.name == "index" else _select_by_position(*args)

        self.memory.withdraw_offer()
        with self.hidden():
            return self._run(operator, args, kwargs, operands)

    def _check_devices(self, operator: Any, args: Any, operands: list[Tensor]) -> None:
        def is_on_host(tensor: Tensor) -> bool:
            return not tensor.is_meta or self.memory.place_of(tensor) == HOST

        about = traits(operator)
        if not any(map(is_on_host, operands)) or all(map(is_on_host, operands)) or _TAKES_ANY_DEVICE.search(about.name):
            return
        if about.name in _TAKES_HOST_INDICES:
            operands = operands if is_on_host(args[0]) else [args[0], *tensors_in(args[2:])]
        is_written = bool(about.writes) and is_on_host(operands[0])
        if wrong := [each for each in operands if is_on_host(each) and ((each.dim() and each.numel()) or is_written)]:
            self.on_wrong_device(
                f"`{about.name}` gets tensors on the GPU, and one of shape {list(wrong[0].shape)} on the CPU"
            )

    def _run(self, operator: Any, args: Any, kwargs: dict[str, Any], operands: list[Tensor]) -> Any:
        """An operator on the GPU: its result's shape, its allocations, and its values where they are known."""
        about, known = traits(operator), self._has_values(operator, args, operands)
        written = [
            tensor
            for at, name in about.writes
            for tensor in tensors_in(args[at] if at < len(args) else kwargs.get(name))
        ]
        to_host = kwargs.get("device") not in (None, META) or not all(tensor.is_meta for tensor in written)
        if to_host or about.name in ("_local_scalar_dense", "equal", "allclose"):
            return self._read(operator, args, kwargs, known, to_host)
        self._account_for_operands(about.name, args, operands)
        if about.unmodelled_as:
            self.memory.trace.unmodelled.add(about.unmodelled_as)
        if about.name == "_scaled_dot_product_flash_attention" and flash_splits_keys(*args[:2]):
            self.memory.trace.unmodelled.add("flash attention")
        try:
            result, actions = launch(operator, replace(args, _on_device), kwargs)
        except RuntimeError as error:
            if not (about.reads_values or isinstance(error, NotImplementedError)):
                raise
            return self._shapes_from_host(operator, args, kwargs, operands)
        self._allocate(result, actions)
        if about.name in ("convolution", "convolution_backward") and torch.backends.cudnn.enabled:
            self._allow_for_cudnn(operands, result)
        if about.name in _FUSED_ATTENTION and (allocation := self.memory.allocation_of(result[0])):
            allocation.is_attention = True
        if not self.updating:  # the weights keep their first values
            self._update_values(operator, args, kwargs, result, written, known)
        if about.name in _IN_PLACE_UNTRACED and _would_be_in_place(about.name, args[0], result):
            self.memory.offer(args[0], result)
        return result

    def _has_values(self, operator: Any, args: Any, operands: list[Tensor]) -> bool:
        """Whether the operands' values are known, or may be made up."""
        values = self.values
        if traits(operator).name == "_to_copy" and isinstance(args[0], torch.nn.Parameter) and not values.everything:
            return False  # or every small model would be computed, with weights that no update reaches
        if all(map(values.known, operands)):
            return True
        only_numbers_unknown = all(values.known(operand) or operand.numel() == 1 for operand in operands)
        return only_numbers_unknown and not in_backward() and self.may_guess()  # a loss of 1 is finite, and small

    def _read(self, operator: Any, args: Any, kwargs: dict[str, Any], known: bool, to_host: bool) -> Any:
        """An operator whose result the host sees, such as `.item()` or `.cpu()`."""
        name = traits(operator).name
        is_gradient = to_host and in_backward()  # on its way back through a tensor on the CPU
        if known or is_gradient or self.may_guess() or name.startswith("new_") or name.endswith("_like"):
            return self.values.compute(operator, args, kwargs)
        if self.updating and not to_host:
            return 1
        raise NeedsValues("a copy to the host" if to_host else "a tensor read as a number or a condition")

    def _account_for_operands(self, name: str, args: Any, operands: list[Tensor]) -> None:
        for operand in operands:
            if self._destination or (name == "copy_" and operand is not args[0]):
                continue
            if operand.is_meta and self.memory.holding(operand) is None:
                self.memory.hold(operand)  # made out of sight, as the index tensor of `x[[0, 1]]` is
            if self.has_loaded and not self.setting_up and (allocation := self.memory.allocation_of(operand)):
                allocation.holder = ""  # training reads it, so it is data and not a checkpoint

    def _update_values(
        self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any, written: list[Tensor], known: bool
    ) -> None:
        name, values = traits(operator).name, self.values
        if known and not (name == "ones_like" and result.dim() == 0):  # that is backward's first gradient
            if name in _UNINITIALISED:
                values.reserve(result)
            else:
                values.follow(operator, args, kwargs, result, written)
        elif name in ("any", "all") and result.dim() == 0 and self.may_guess():
            values.write(result, torch.tensor(name == "all"))  # no NaN anywhere, and all is in range
        elif name != "_amp_foreach_non_finite_check_and_unscale_":  # GradScaler finds nothing infinite
            for tensor in written:
                values.forget(tensor)

    def _shapes_from_host(self, operator: Any, args: Any, kwargs: dict[str, Any], operands: list[Tensor]) -> Any:
        """Run an operator on the CPU to see what it returns. Guesses stand in for values that cannot matter."""
        about = traits(operator)
        unknown = [operand for operand in operands if not self.values.known(operand)]
        lengths_suffice = about.name == "_ctc_loss" and all(operand.is_floating_point() for operand in unknown)
        if unknown and about.reads_values and not (lengths_suffice or self.may_guess()):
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
            elif (user := (in_backward(), self.memory.stream())) not in self._with_workspace:
                self._with_workspace.add(user)  # on CUDA, backward has a thread of its own
                workspace = self.memory.take(self.chip.cublas_workspace)
                self.memory.trace.allocations[workspace].kind = "temporaries"

    def _allow_for_cudnn(self, operands: list[Tensor], result: Any) -> None:
        """Its usual algorithms copy a convolution's input, weight and output into the layout of the tensor cores."""
        made = tensors_in(result)
        if made and (allocation := self.memory.allocation_of(made[0])):
            involved = operands[:3] if isinstance(result, tuple) else [*operands[:2], result]
            allocation.workspace = sum(tensor.nbytes for tensor in involved)
        self.memory.trace.unmodelled.add("cuDNN")
        if torch.backends.cudnn.benchmark:
            self.memory.trace.caveats.add("cudnn-benchmark")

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
