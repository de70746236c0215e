"""Records where parameters are used and when their gradients arrive, without changing any arithmetic."""

import itertools
import math
import pickle
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd import function as autograd_function
from torch.nn.parallel.distributed import _find_tensors
from torch.utils._pytree import tree_flatten

from trainkit.observers.ddp.records import Firing, Region, Trace, Use
from trainkit.observers.ddp.sites import is_users, stack, statement_at, user_frame, user_site, user_sites
from trainkit.observers.ddp.tensors import leaves, sketch, tensors_in
from trainkit.observers.frames import frame_at, is_trainkit

LOW_PRECISION = (torch.float16, torch.bfloat16)
_UNSTABLE = 0.1  # a relative change that no difference of precision explains


class Observer:
    """Fills in a `Trace` for each step. Until `watch` is called it notes only which checkpoints there are."""

    def __init__(self) -> None:
        self.watching = False
        self.names: dict[int, str] = {}
        self.paths: dict[int, str] = {}
        self.numbers = itertools.count()
        self.begin()

    def begin(self) -> Trace:
        self.trace = Trace()
        self.forward: int | None = None
        self.in_backward = False
        self._active: list[int] = []
        self._uses: set[Use] = set()
        self._outputs: dict[tuple[int, bytes], list[Any]] = defaultdict(list)
        return self.trace

    def watch(self, model: nn.Module) -> None:
        self.watching = True
        self.paths = {id(module): path for path, module in model.named_modules()}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                self.names[id(parameter)] = name
                parameter.register_post_accumulate_grad_hook(partial(self._fired, name))
        self._watch_attributes()
        self._watch_functions()
        nn.modules.module.register_module_forward_hook(self._module_ran)

    @contextmanager
    def forwarding(self) -> Iterator[None]:
        """Around a call of DDP's forward."""
        self.forward = len(self.trace.forwards)
        self.trace.forwards.append(user_site() if self.watching else None)
        try:
            yield
        finally:
            self.forward = None

    def returned(self, output: Any) -> None:
        """A forward that prepares DDP for backward has returned `output`."""
        trace = self.trace
        trace.synced_forwards += 1
        if self.watching:
            found = list(_find_tensors(output))
            reached = {id(leaf) for leaf in leaves(found)}
            trace.unreachable = [name for key, name in self.names.items() if key not in reached]
            trace.output_type = type(output).__name__
            trace.output_searchable = len(found) >= sum(tensor.requires_grad for tensor in tensors_in(output))
            trace.output_flattens = any(
                torch.is_tensor(leaf) and leaf.requires_grad for leaf in tree_flatten(output)[0]
            )

    def open(self, region: Region, function: Callable[..., Any]) -> int:
        number = next(self.numbers)
        self.trace.regions[number] = region
        self._locate(region, function)
        return number

    @contextmanager
    def inside(self, number: int, again: bool = False) -> Iterator[None]:
        """Around a region's function, in the forward pass or `again` in backward."""
        if again:
            self.trace.last_recomputed = number
        self._active.append(number)
        try:
            yield
        finally:
            self._active.pop()

    def close(self, number: int, inputs: tuple[Any, ...], output: Any) -> None:
        """An autograd Function has returned. It only sees tensors that are passed and returned bare."""
        region = self.trace.regions[number]
        outputs = [item for item in (output if isinstance(output, tuple) else (output,)) if torch.is_tensor(item)]
        for tensor in outputs:
            if isinstance(tensor.grad_fn, autograd_function.BackwardCFunction):
                vars(tensor.grad_fn).setdefault("trainkit_region", number)
        if torch.is_grad_enabled():
            if not any(torch.is_tensor(item) and item.requires_grad for item in inputs):
                region.cut = "inputs"
            elif sum(tensor.is_floating_point() for tensor in tensors_in(output)) > sum(
                tensor.is_floating_point() for tensor in outputs
            ):
                region.cut = "outputs"

    @contextmanager
    def randomness(self, region: Region, torch_restored: bool) -> Iterator[None]:
        """Note whether the region draws from a generator that its recomputation will not rewind."""
        before = _generator_states(torch_restored) if self.watching else {}
        yield
        after = _generator_states(torch_restored) if self.watching else {}
        region.unrestored = next((name for name in before if before[name] != after[name]), "")

    def _locate(self, region: Region, function: Any) -> None:
        region.in_backward = self.in_backward
        if not self.watching:
            return
        region.site = user_site()
        if frame := user_frame():
            region.statement = statement_at(frame.f_code.co_filename, frame.f_lineno)
        while isinstance(function, partial):
            function = function.func
        owners = itertools.chain(
            (function, getattr(function, "__self__", None)),
            (frame.f_locals.get("self") for frame in stack() if frame.f_code.co_varnames[:1] == ("self",)),
        )
        region.module = next((self.paths[id(owner)] for owner in owners if id(owner) in self.paths), "")
        plumbing = ("torch.utils.checkpoint", "torch._", "torch.autograd", "contextlib")
        for frame in stack():
            name = str(frame.f_globals.get("__name__"))
            if not name.startswith(plumbing) and not is_trainkit(frame.f_code.co_filename):
                region.caller = "" if is_users(frame) else name
                region.site = region.site or frame_at(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
                break

    def _watch_attributes(self) -> None:
        # Reading `module.weight` is the one thing that layers and functional code have in common.
        original = nn.Module.__getattr__

        def read(module: nn.Module, name: str) -> Any:
            value = original(module, name)
            if id(value) in self.names:
                self._used(self.names[id(value)])
            return value

        nn.Module.__getattr__ = read  # type: ignore[method-assign]

    def _used(self, name: str) -> None:
        regions = [self.trace.regions[number] for number in self._active if number in self.trace.regions]
        for region in regions:
            if name not in region.parameters:
                region.parameters.append(name)
        if not self.in_backward and (regions or torch.is_grad_enabled()):
            sites = user_sites()
            site, entry = (sites[0], sites[-1]) if sites else (None, None)
            use = Use(name, site, entry, self.forward, self._active[0] if regions else None)
            if use not in self._uses:
                self._uses.add(use)
                self.trace.uses.append(use)

    def _watch_functions(self) -> None:
        # Function.apply hands over to this base class (see `functions`), so even a stored `apply` passes through.
        base: Any = getattr(autograd_function, "_SingleLevelFunction", None)

        def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
            original = super(base, cls).apply  # type: ignore[misc]
            if cls.__module__.startswith("torch."):
                return original(*args, **kwargs)
            number, region = next(self.numbers), Region("function", function=cls.__name__)
            self.trace.regions[number] = region
            with self.inside(number):
                output = original(*args, **kwargs)
            if region.parameters:
                self._locate(region, next((arg for arg in args if callable(arg)), None))
                self.close(number, args, output)
            else:
                del self.trace.regions[number]
            return output

        if base:
            base.apply = classmethod(apply)

    def _fired(self, name: str, _: torch.Tensor) -> None:
        number = _region_in_backward()
        self.trace.firings.append(Firing(name, number))
        region = self.trace.regions.get(number) if number is not None else None
        if region and name not in region.parameters:  # TorchScript reads its parameters unseen
            region.parameters.append(name)

    def _module_ran(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if torch.is_tensor(output) and output.dtype in LOW_PRECISION:
            self.trace.low_precision = True
        # The reference cannot take a hand-written recomputation out, so its faithfulness is checked here.
        number = _region_in_backward() if self.in_backward and self._outputs else next(iter(self._active), None)
        region = self.trace.regions.get(-1 if number is None else number)
        if not region or region.kind != "function" or type(output) is not torch.Tensor or not tensors_in(inputs):
            return
        key = id(module), pickle.dumps([sketch(tensor) for tensor in tensors_in(inputs)])
        values = sketch(output).values
        if not self.in_backward:
            self._outputs[key].append(values)
        elif not region.unstable and (earlier := self._outputs.get(key)):
            limit = _UNSTABLE * math.hypot(*values)
            if all(len(old) != len(values) or math.dist(old, values) > limit for old in earlier):
                region.unstable = self.paths.get(id(module)) or type(module).__name__


def _region_in_backward() -> int | None:
    """The region whose autograd Function is running its `backward` on this thread."""
    for frame in stack():
        code = frame.f_code
        if code.co_name == "backward" and code.co_argcount:
            context = frame.f_locals.get(code.co_varnames[0])
            if isinstance(context, autograd_function.BackwardCFunction):
                return getattr(context, "trainkit_region", -1)
    return None


def _generator_states(torch_restored: bool) -> dict[str, Any]:
    states: dict[str, Any] = {"Python's `random`": random.getstate()}
    if numpy_random := sys.modules.get("numpy.random"):
        states["NumPy's generator"] = pickle.dumps(numpy_random.get_state())
    if not torch_restored:
        cuda = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
        name = "torch's generator, with `preserve_rng_state=False`"
        states[name] = [state.tolist() for state in (torch.get_rng_state(), *cuda)]
    return states
