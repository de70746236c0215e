"""Watches a training loop for mistakes that raise no error: in optimizers, `eval()`, NaN and the loader's workers."""

import copy
import inspect
import os
import pickle
import random
import re
import sys
import time
import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.weak import WeakIdKeyDictionary

from trainkit.gradients.records import Mistake, WorkerDraw
from trainkit.inject import journal
from trainkit.inject.clock import on_optimizer, parameters_of
from trainkit.inject.frames import Frame, frame_at, is_trainkit, is_user_file, user_site
from trainkit.inject.patches import Patcher
from trainkit.inject.tensors import tensors_in

_NATIVE_GRADIENT: Any = inspect.getattr_static(torch.Tensor, "grad")
_STEPS_TO_BE_SURE = 3
_STEPS_FOLLOWED = 16  # for the checks that read every gradient
_gradient = _NATIVE_GRADIENT.__get__
_DEEPEST, _MOST_MEMBERS = 5, 40
_NUMBERS_AHEAD = 1 << 18
Origin = tuple[Frame | None, str]
# These are given their infinity, as an attention mask is, or return memory that has no values yet.
_MAKES_NO_VALUE = re.compile(r"fill|full|empty|scalar_tensor|lift_fresh|resize|set_")
_ON_PURPOSE: Origin = (None, "on purpose")


class LoopObserver:
    def __init__(self, patcher: Patcher, name_of: Callable[[Any], str]) -> None:
        self._name_of, self._step = name_of, 0
        self._told: set[str] = set()
        self._optimizers = WeakIdKeyDictionary()  # each with the line that made it
        self._models = WeakIdKeyDictionary()  # every model that was called
        self._called: list[nn.Module] = []  # with gradients on, since the last step
        self._eval_site: Frame | None = None
        self._backward_site: Frame | None = None
        self._reached: list[Any] = []  # the parameters of the latest backward pass
        self._is_unused = self._is_loss_finite = False  # nothing has read that pass's gradients yet
        self._uncleared: Counter[int] = Counter()  # for how many steps in a row, by the parameter's id
        self._was_cleared: set[int] = set()
        self._steps_that: dict[str, set[int]] = {"discarded": set(), "in eval": set()}
        on_optimizer(patcher, lambda optimizer: self._optimizers.setdefault(optimizer, user_site()))
        patcher.wrap(nn.Module, "train", self._set_mode)
        patcher.wrap(torch.optim.Optimizer, "zero_grad", self._clear)
        patcher.wrap(nn.Module, "zero_grad", self._clear)
        gradient = property(self._read, _NATIVE_GRADIENT.__set__, _NATIVE_GRADIENT.__delete__)
        patcher.replace(nn.Parameter, "grad", gradient)
        patcher.wrap(_MapDatasetFetcher, "fetch", _fetch)  # an IterableDataset's workers often share a seed on purpose

    def _tell(self, id: str, *sites: tuple[Frame | None, str], parameters: Iterable[Any] = (), what: str = "") -> None:
        if id not in self._told:
            self._told.add(id)
            names = tuple(filter(None, map(self._name_of, list(parameters)[:20])))
            journal.tell("mistakes", Mistake(id, self._step, sites, names, what))

    def _set_mode(self, train: Callable[..., Any], module: nn.Module, mode: bool = True) -> Any:
        if not mode and sys._getframe(2).f_code.co_name == "eval":
            self._eval_site = user_site()
        return train(module, mode)

    def _read(self, parameter: Any) -> Any:
        """Clipping, logging, GradScaler and SAM all read gradients, and so make use of them."""
        if self._is_unused:
            reader = sys._getframe(1)
            is_plumbing = reader.f_globals.get("__name__", "").startswith(("torch.nn.parallel", "torch.distributed"))
            self._is_unused = (
                is_plumbing or reader.f_code.co_name == "zero_grad" or is_trainkit(reader.f_code.co_filename)
            )
        return _gradient(parameter)

    def _clear(self, clear: Callable[..., None], owner: Any, *args: Any, **kwargs: Any) -> None:
        if self._is_unused and self._step < _STEPS_FOLLOWED:
            cleared = set(map(id, owner.parameters() if isinstance(owner, nn.Module) else parameters_of(owner)))
            if self._reached and all(id(parameter) in cleared for parameter in self._reached):
                self._steps_that["discarded"].add(self._step)
                if len(self._steps_that["discarded"]) >= _STEPS_TO_BE_SURE:
                    self._tell("grads-discarded", (user_site(), "clears them"), (self._backward_site, "computes them"))
        clear(owner, *args, **kwargs)

    def called(self, model: nn.Module) -> None:
        self._models[model] = True
        self._called += [] if any(model is each for each in self._called) else [model]

    def epoch_began(self) -> None:
        self._is_unused = False  # what is left of an unfinished accumulation may be dropped on purpose

    def before_backward(self, losses: list[torch.Tensor], leaves: list[Any]) -> None:
        self._is_loss_finite = all(
            bool(loss.detach().isfinite().all()) for loss in losses if type(loss) is torch.Tensor
        )
        self._backward_site = user_site()
        # A pass that reaches an input may be run for that input's gradient, as in adversarial training.
        self._reached = leaves if all(isinstance(leaf, nn.Parameter) for leaf in leaves) else []
        if self._step < _STEPS_FOLLOWED:
            held = (parameter for optimizer in self._optimizers for parameter in parameters_of(optimizer))
            self._was_cleared |= {id(each) for each in held if id(each) not in self._was_cleared and _is_cleared(each)}

    def after_backward(self) -> None:
        self._is_unused = True

    def before_step(self, optimizer: Any, step: int) -> None:
        self._step, self._is_unused = step, False
        self._optimizers.setdefault(optimizer, None)  # otherwise its gradients would never count as cleared
        held = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
        stepped = [parameter for parameter in held if _gradient(parameter) is not None]
        bad = [parameter for parameter in stepped if not _is_finite(_gradient(parameter))]
        if bad or (stepped and self._backward_site and not self._is_loss_finite):
            what = "a gradient" if self._is_loss_finite else "the loss"
            self._tell("not-finite", (self._backward_site, "starts the backward pass"), parameters=bad, what=what)
        self._check_mode(stepped)
        if step < _STEPS_FOLLOWED:
            self._check_parameters(optimizer, held, stepped)
            self._check_clearing(stepped)
        self._called.clear()
        self._step += 1

    def _check_clearing(self, stepped: list[Any]) -> None:
        for parameter in stepped:
            key = id(parameter)
            self._uncleared[key] = 0 if key in self._was_cleared else self._uncleared[key] + 1
            self._was_cleared.discard(key)
        if piling := [parameter for parameter in stepped if self._uncleared[id(parameter)] >= _STEPS_TO_BE_SURE + 1]:
            sites = (user_site(), "uses the sum of all gradients so far"), (self._backward_site, "adds to them")
            self._tell("grads-not-cleared", *sites, parameters=piling)

    def _check_parameters(self, optimizer: Any, held: list[Any], stepped: list[Any]) -> None:
        """A parameter that is only frozen or unused is still part of a model that runs."""
        is_first_look = self._step == _STEPS_TO_BE_SURE - 1
        if (len(stepped) == len(held) and not is_first_look) or self._step < _STEPS_TO_BE_SURE - 1:
            return
        in_models = {id(parameter) for model in self._models for parameter in model.parameters()}
        in_optimizers = {id(parameter) for each in self._optimizers for parameter in parameters_of(each)}
        stale = [each for each in held if id(each) not in in_models and _gradient(each) is None]
        called = (parameter for model in self._called for parameter in model.parameters())
        missed = [each for each in called if id(each) not in in_optimizers and _gradient(each) is not None]
        is_replacement = not stepped or Counter(each.dim() for each in stale) == Counter(each.dim() for each in missed)
        if stale and missed and is_replacement:
            self._tell(
                "optimizer-misses-params", (self._optimizers.get(optimizer), "makes the optimizer"), parameters=missed
            )
        elif missed and is_first_look:  # fine-tuning may do this on purpose
            name = f"`{name}`" if (name := self._name_of(missed[0])) else "a parameter"
            journal.tell("left_out", f"whether {name} should be trained, since it has a gradient but no optimizer")

    def _check_mode(self, stepped: list[Any]) -> None:
        trained = set(map(id, stepped))
        models = [model for model in self._called if any(id(each) in trained for each in model.parameters())]
        layers = [layer for model in models for layer in model.modules() if not hasattr(layer, "device_ids")]
        if layers and not any(layer.training for layer in layers) and any(map(_depends_on_mode, layers)):
            self._steps_that["in eval"].add(self._step)
            if len(self._steps_that["in eval"]) >= 2:
                self._tell(
                    "trains-in-eval", (self._eval_site, "switches to eval mode"), (self._backward_site, "trains")
                )


def _is_cleared(parameter: Any) -> bool:
    gradient = _gradient(parameter)
    return gradient is None or not _local(gradient).any()


def _is_finite(gradient: torch.Tensor) -> bool:
    values = _local(gradient)
    return bool(values.sum().isfinite() or values.isfinite().all())


def _local(tensor: torch.Tensor) -> torch.Tensor:
    tensor = getattr(tensor, "_local_tensor", tensor)
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def _depends_on_mode(layer: nn.Module) -> bool:
    if isinstance(layer, nn.modules.batchnorm._NormBase):
        return layer.track_running_stats
    names = ("p", "drop_prob") if "drop" in type(layer).__name__.lower() else ("dropout",)
    return any(isinstance(rate := getattr(layer, name, None), float) and rate > 0 for name in names)


class OriginTracer(TorchDispatchMode):
    """Follows every operation of one step, to find the line that first produced a NaN or an infinity.

    Each storage that is not finite has the origin of the operand that it came from.
    """

    def __init__(self) -> None:
        super().__init__()
        self._origins: dict[int, Origin] = {}

    def origin_of(self, tensors: list[torch.Tensor]) -> Origin | None:
        origins = (self._origins.get(_key(tensor)) for tensor in tensors if _is_bad(tensor))
        return next((origin for origin in origins if origin not in (None, _ON_PURPOSE)), None)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.is_view or operator.namespace == "c10d":
            return operator(*args, **kwargs or {})
        name = operator.overloadpacket.__name__
        read = tensors_in(args[1:] if name == "copy_" else args)
        origins = [self._origins.get(_key(tensor), (user_site(), "")) for tensor in read if _is_bad(tensor)]
        result = operator(*args, **kwargs or {})
        for tensor in filter(_is_bad, tensors_in(result)):
            inherited = [origin for origin in origins if origin != _ON_PURPOSE]
            is_meant = not inherited and (_MAKES_NO_VALUE.search(name) or (origins and not tensor.isnan().any()))
            self._origins[_key(tensor)] = _ON_PURPOSE if is_meant else inherited[0] if inherited else _here(name)
        return result


def _key(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _is_bad(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and tensor.is_floating_point() and not tensor.detach().isfinite().all()


def _here(operator: str) -> Origin:
    """In backward, autograd's anomaly mode has kept the stack of the forward line."""
    node: Any = torch._C._current_autograd_node()
    if node is None:
        return user_site(), f"`{operator}` in the forward pass"
    places = re.findall(r'File "(.+)", line (\d+), in (.+)', "".join(node.metadata.get("traceback_", ())))
    lines = [frame_at(file, int(line), function) for file, line, function in places if is_user_file(file)]
    return lines[-1] if lines else None, f"`{node.name()}` in the backward pass"


def describe_dataset(dataset: Any) -> str:
    with suppress(Exception):
        return f"{type(dataset).__name__} of {len(dataset)}"
    return type(dataset).__name__


def _fetch(fetch: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
    """Notes which random generators a worker draws from for its first batch, and the state that each starts in."""
    worker = torch.utils.data.get_worker_info()
    if worker is None or vars(fetcher).get("trainkit_has_fetched"):
        return fetch(fetcher, indices)
    fetcher.trainkit_has_fetched, found = True, []
    with suppress(Exception):
        found = [(name, each, _copy(each), owner) for name, each, owner in _generators(fetcher.dataset)]
    batch = fetch(fetcher, indices)
    with suppress(Exception):
        for name, generator, first, owner in found:
            if (before := _state(first)) != (after := _state(generator)):
                continues = _numbers(_copy(generator), 4)[4:12] in _numbers(first, _NUMBERS_AHEAD)
                about = os.getppid(), describe_dataset(fetcher.dataset), name, worker.id, time.time()
                journal.tell("draws", WorkerDraw(*about, before, after, continues, _line_using(name, owner)))
    return batch


def _generators(dataset: Any) -> Iterator[tuple[str, Any, type]]:
    """Each with its name, and the class whose code uses that name."""
    numpy = sys.modules.get("numpy.random")
    kinds = (random.Random, torch.Generator, *((numpy.RandomState, numpy.Generator) if numpy else ()))
    seen, pending, owner = set(), [("", dataset, type(dataset), 0)], type(dataset)
    while pending:
        name, value, holder, depth = pending.pop(0)
        if id(value) in seen or isinstance(value, random.SystemRandom):
            continue
        seen.add(id(value))
        if isinstance(value, kinds):
            yield name, value, holder
        elif depth < _DEEPEST and isinstance(value, list | tuple):
            pending += [(name, item, holder, depth + 1) for item in value[:_MOST_MEMBERS]]
        elif depth < _DEEPEST and not isinstance(value, type | type(os)) and hasattr(value, "__dict__"):
            members = islice(vars(value).items(), _MOST_MEMBERS)
            pending += [(f"self.{key}", item, type(value), depth + 1) for key, item in members]
            if method := _users_method(type(value)):
                owner = type(value) if not _users_method(owner) else owner
                used = (key for key in method.__code__.co_names if isinstance(method.__globals__.get(key), kinds))
                pending += [(key, method.__globals__[key], type(value), depth + 1) for key in used]
    yield "random.", random._inst, owner
    yield "torch.rand", torch.default_generator, owner
    if numpy:
        yield "np.random.", numpy.mtrand._rand, owner


def _users_method(kind: type) -> Any:
    methods = (inspect.getattr_static(kind, name, None) for name in ("__getitem__", "__call__"))
    return next(
        (each for each in methods if inspect.isfunction(each) and is_user_file(each.__code__.co_filename)), None
    )


def _line_using(name: str, owner: type) -> Frame | None:
    if (method := _users_method(owner)) is None:
        return None
    code = method.__code__
    lines = [frame_at(code.co_filename, line) for line in sorted({line for *_, line in code.co_lines() if line})]
    return next((line for line in lines if name in line.code), lines[0])


def _copy(generator: Any) -> Any:
    if hasattr(generator, "initial_seed"):
        return torch.Generator().set_state(generator.get_state())
    return copy.deepcopy(generator)


def _state(generator: Any) -> int:
    return zlib.crc32(pickle.dumps(generator.get_state().tolist() if hasattr(generator, "initial_seed") else generator))


def _numbers(generator: Any, count: int) -> bytes:
    """The next random words, as bytes."""
    if isinstance(generator, random.Random):
        return generator.randbytes(4 * count)
    if hasattr(generator, "initial_seed"):
        return array("i", torch.empty(count, dtype=torch.int32).random_(generator=generator).tolist()).tobytes()
    return bytes(generator.bytes(4 * count))
