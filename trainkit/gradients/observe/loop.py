"""Watches a training loop for mistakes that raise no error: in its optimizers, in `zero_grad`, and in `eval()`."""

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from trainkit.gradients.records import Mistake
from trainkit.inject import journal
from trainkit.inject.clock import on_optimizer, parameters_of
from trainkit.inject.frames import Frame, is_trainkit, user_site
from trainkit.inject.patches import Patcher

_NATIVE_GRADIENT: Any = inspect.getattr_static(torch.Tensor, "grad")
_STEPS_TO_BE_SURE = 3
_STEPS_FOLLOWED = 16  # for the checks that read every gradient
_gradient = _NATIVE_GRADIENT.__get__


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
        patcher.replace(
            nn.Parameter, "grad", property(self._read, _NATIVE_GRADIENT.__set__, _NATIVE_GRADIENT.__delete__)
        )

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
