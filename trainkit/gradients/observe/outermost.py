"""Sees the modules that a script calls itself, and puts them into DDP if the script has none."""

import atexit
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.utils.data import get_worker_info
from torch.utils.weak import WeakIdKeyDictionary

from trainkit.gradients.observe.collectives import SideGroup
from trainkit.gradients.observe.passes import RoundRecorder, as_written
from trainkit.gradients.observe.wrappers import average_gradients
from trainkit.gradients.records import Plan
from trainkit.inject import journal
from trainkit.inject.clock import on_optimizer, parameters_of
from trainkit.inject.frames import is_model_code, stack
from trainkit.inject.loop.training import ddp_keywords_for, ddp_keywords_in
from trainkit.inject.patches import Patcher
from trainkit.inject.tensors import is_building_a_module

_READS_ONE_VARIABLE = ("get", "getenv", "__contains__")  # a copy of `os.environ` must get every name that it lists


class OutermostCalls:
    def __init__(self, patcher: Patcher, observer: RoundRecorder, plan: Plan) -> None:
        self.on_call: Callable[[nn.Module], None] = lambda model: None  # with gradients on
        self.on_first_call: Callable[[nn.Module], None] = lambda model: None
        self.on_input: Callable[[Any], None] = lambda arguments: None  # with gradients on or off
        self._observer, self._wrap, self._wraps_untrained = observer, plan.wraps_models, plan.wraps_untrained
        self._seen = WeakIdKeyDictionary()  # each model that was called, with its wrapper or None
        self._wrappers: dict[frozenset[int], DistributedDataParallel] = {}  # by the ids of their parameters
        self._in_call = False
        self._trained: dict[int, Any] = {}  # the parameters that optimizers hold, by id
        patcher.wrap(nn.Module, "__call__", self._call)
        patcher.wrap(torch.optim.Optimizer, "add_param_group", self._add_param_group)
        on_optimizer(patcher, lambda optimizer: self._add_trained(parameters_of(optimizer)))
        if self._wrap:
            torch.manual_seed(0)  # for parameters that no wrapper copies from rank 0
            patcher.wrap(dist, "is_initialized", _hidden_from_the_script)
            patcher.wrap(type(os.environ), "__getitem__", _without_torchruns_variables)

    def _add_param_group(self, add: Callable[..., None], optimizer: Any, param_group: dict[str, Any]) -> None:
        add(optimizer, param_group)
        self._add_trained(optimizer.param_groups[-1]["params"])

    def _add_trained(self, parameters: Iterable[Any]) -> None:
        self._trained |= {id(parameter): parameter for parameter in parameters}

    def is_trained(self, parameters: Iterable[Any]) -> bool:
        return any(id(parameter) in self._trained for parameter in parameters)

    def average_the_rest(self, side_group: SideGroup) -> None:
        """Gradients outside the wrappers, as a script's own DDP would have. Clipping would spread their differences."""
        rest = {
            key: p
            for key, p in self._trained.items()
            if key not in self._observer.names and isinstance(p, nn.Parameter) and p.is_leaf and not is_lazy(p)
        }
        if rest:
            average_gradients(rest, {key for key, p in rest.items() if p.grad is not None}, True, side_group)

    def name_of(self, parameter: nn.Parameter) -> str:
        """For one that is in no wrapper."""
        paths = (
            f"{type(getattr(module, '_orig_mod', module)).__name__}.{as_written(name)}"
            for module in self._seen
            for name, found in module.named_parameters()
            if found is parameter
        )
        return next(paths, "")

    def _call(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._in_call or self._observer.in_backward or torch.jit.is_tracing():  # as for TensorBoard's graph
            return call(module, *args, **kwargs)
        # A transform such as `Normalize` is a module too, and is called for each sample.
        if not get_worker_info() and next(module.parameters(), None) is not None:
            self.on_input((args, kwargs))
        if torch.is_grad_enabled() and (module in self._seen or self._is_new_model(module)):
            self.on_call(module)
        wrapper = self._seen.get(module) if torch.is_grad_enabled() else None
        if wrapper is not None and wrapper.module is not module:
            wrapper.module = module  # another container of the same parameters, as an ODE solver builds for each call
        self._in_call = True
        try:
            return call(module if wrapper is None else wrapper, *args, **kwargs)
        finally:
            self._in_call = False

    def _is_new_model(self, module: nn.Module) -> bool:
        """A dry run in a constructor, or of a copy that no optimizer holds, is not training."""
        if not any(parameter.requires_grad for parameter in module.parameters()) or is_building_a_module():
            return False
        if self._wrap and not (self._wraps_untrained or self.is_trained(module.parameters())):
            return True
        self._seen[module] = None
        journal.tell("loaded", True)
        self._put_in_ddp(module) if self._wrap else self.on_first_call(module)
        return True

    def _put_in_ddp(self, module: nn.Module) -> None:
        parameters = list(module.parameters())
        if any(is_lazy(parameter) for parameter in parameters):
            del self._seen[module]  # this call gives them their shapes
            return
        ids = frozenset(map(id, parameters))
        if any(each in self._observer.names for each in ids):
            self._seen[module] = self._wrappers.get(ids)
            return
        if not dist.is_initialized():
            dist.init_process_group("gloo")
            atexit.register(dist.destroy_process_group)  # or gloo's threads may abort the process as it exits
            # Or every rank would have the same dropout and the same shuffle.
            torch.manual_seed(torch.initial_seed() // 2 + int(os.environ["RANK"]))
        keywords = ddp_keywords_for(parameters[0].device, ddp_keywords_in(vars(sys.modules["__main__"])))
        self._seen[module] = self._wrappers[ids] = DistributedDataParallel(module, **keywords)


def _hidden_from_the_script(is_initialized: Callable[[], bool]) -> bool:
    """The group is trainkit's. A library that saw it would save on rank 0 only, and the script expects its file."""
    return is_initialized() and not is_model_code(sys._getframe(2).f_code.co_filename)


def _without_torchruns_variables(read: Callable[..., str], variables: Any, name: str) -> str:
    """The script is for one process. A library that saw its rank would expect a process group of the script's own."""
    if name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        reader = sys._getframe(2)
        caller = next(frame for frame in stack(reader) if frame.f_code.co_name not in _READS_ONE_VARIABLE)
        if caller is not reader and is_model_code(caller.f_code.co_filename):
            raise KeyError(name)
    return read(variables, name)
