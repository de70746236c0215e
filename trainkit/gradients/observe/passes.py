"""Records where parameters are used and when their gradients arrive, without changing any arithmetic."""

import ast
import inspect
import itertools
import linecache
import math
import pickle
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import BuiltinMethodType, ClassMethodDescriptorType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.nn.parallel.distributed import _find_tensors
from torch.utils import checkpoint as torch_checkpoint
from torch.utils._pytree import tree_flatten

from trainkit.gradients.observe.sketches import sketch
from trainkit.gradients.records import Checkpointing, HookCall, Region, Round, Use
from trainkit.inject import journal
from trainkit.inject.frames import (
    Frame,
    is_trainkit,
    is_user_file,
    is_users,
    label_of,
    site_of,
    stack,
    user_site,
    user_stack,
)
from trainkit.inject.patches import Patcher
from trainkit.inject.tensors import tensors_in

LOW_PRECISION = (torch.float16, torch.bfloat16)
_CHECKPOINT = inspect.unwrap(torch_checkpoint.checkpoint)
_CHECKPOINT_SIGNATURE = inspect.signature(_CHECKPOINT)
_CHECKPOINT_OPTIONS = {*_CHECKPOINT_SIGNATURE.parameters, "preserve_rng_state"} - {"function", "args", "kwargs"}
_NON_REENTRANT_ONLY = ("context_fn", "debug")
_FUNCTION_BASE: Any = getattr(torch.autograd.function, "_SingleLevelFunction", None)
_MOST_IDLE_FORWARDS = 8
_UNSTABLE = 0.1  # a relative change that no difference of precision explains


class RoundRecorder:
    """Records the forward passes, and the backward pass after them, as a `Round` in `self.trace`.

    Unless it is `detailed`, it notes only checkpoints and gradients.
    """

    def __init__(self, patcher: Patcher, detailed: bool, checkpointing: Checkpointing) -> None:
        self.detailed, self._checkpointing = detailed, checkpointing
        self.names: dict[int, str] = {}
        self.paths: dict[int, str] = {}
        self.numbers = itertools.count()
        self.in_backward = self.follows_buffers = False
        self.forward: int | None = None
        self.around_function: Callable[..., Any] = lambda name, apply, *args: apply(*args)
        self._watched: list[Any] = []  # kept, so that their ids stay their own
        self._regions: dict[int, Region] = {}  # a backward may reach one from an earlier round
        self._active: list[tuple[int, bool]] = []
        self.trace = Round()
        self.begin()
        _intercept_checkpoint(self._checkpoint)
        _intercept_functions(patcher, self._apply)
        if detailed:
            patcher.wrap(nn.Module, "__getattr__", self._read)
            nn.modules.module.register_module_forward_hook(self._module_ran)

    def begin(self) -> Round:
        # Under Lightning, backward and the optimizer's step happen inside DDP's forward.
        open_forward = [] if self.forward is None else self.trace.forwards[-1:]
        self.trace = Round(next(self.numbers), forwards=open_forward)
        self.forward = 0 if open_forward else None
        self._uses: set[Use] = set()
        self._settled: tuple[int, set[int]] = 0, set()  # the uses and regions up to the latest backward
        self._outputs: dict[tuple[int, bytes], list[Any]] = defaultdict(list)
        return self.trace

    def watch(self, model: nn.Module, prefix: str, parameters: dict[str, nn.Parameter]) -> None:
        """Called when a model is wrapped in DDP. Each `HookCall` that follows becomes one dot of the picture."""
        self._watched += [model, *parameters.values()]
        self.paths |= {id(module): as_written(path) for path, module in model.named_modules(prefix=prefix[:-1])}
        for name, parameter in parameters.items():
            if id(parameter) not in self.names:
                self.names[id(parameter)] = name
                parameter.register_post_accumulate_grad_hook(partial(self._hook_called, name))

    @contextmanager
    def forwarding(self, synced: bool) -> Iterator[None]:
        """Around a call of DDP's forward."""
        training = torch.is_grad_enabled()
        if training and self.trace.backwards and not self.in_backward:
            self._next_round()
        trace, outer = self.trace, self.forward
        trace.unsynced_forward |= not synced
        # Validation between two rounds belongs to neither.
        if training or (trace.forwards and not trace.backwards and len(trace.forwards) < _MOST_IDLE_FORWARDS):
            self.forward = len(trace.forwards)
            trace.forwards.append(user_site() if self.detailed else None)
        try:
            yield
        finally:
            self.forward = outer

    def _next_round(self) -> None:
        """What has happened since the last backward goes with the forward that now begins."""
        old, (uses, regions) = self.trace, self._settled
        new = self.begin()
        new.uses, new.regions = old.uses[uses:], {n: region for n, region in old.regions.items() if n not in regions}

    @contextmanager
    def backward(self) -> Iterator[None]:
        self.in_backward = True
        try:
            yield
        finally:
            self.in_backward = False
            self._settled = len(self.trace.uses), set(self.trace.regions)

    def returned(self, output: Any) -> None:
        """A forward that prepares DDP for backward has returned `output`."""
        if self.detailed:
            trace, with_graph = self.trace, sum(tensor.requires_grad for tensor in tensors_in(output))
            trace.output_type = type(output).__name__
            trace.output_searchable = len(list(_find_tensors(output))) >= with_graph
            trace.output_flattens = not with_graph or any(
                torch.is_tensor(leaf) and leaf.requires_grad for leaf in tree_flatten(output)[0]
            )

    def _checkpoint(self, original: Callable[..., Any], /, function: Any, *args: Any, **kwargs: Any) -> Any:
        """In place of torch's `checkpoint`, which a trial may switch to non-reentrant or off."""
        asked = kwargs.get("use_reentrant")
        extra = {name: value for name, value in kwargs.items() if name not in _CHECKPOINT_OPTIONS}
        number, region = next(self.numbers), Region("reentrant" if asked or asked is None else "non-reentrant")
        region.implicit = asked is None
        region.keywords = [*extra, *(name for name in _NON_REENTRANT_ONLY if kwargs.get(name))]
        self.trace.regions[number] = self._regions[number] = region
        self._locate(region, function)
        runs = itertools.count()

        def checkpointed(*args: Any, **kwargs: Any) -> Any:
            with self._inside(number, again=next(runs) > 0):
                return function(*args, **kwargs)

        if self._checkpointing == "off":
            return checkpointed(*args, **extra)
        if self._checkpointing == "non-reentrant":
            kwargs["use_reentrant"] = False
        # A generator that the region draws from, and that its recomputation will not rewind, changes its state.
        is_restored = kwargs.get("preserve_rng_state", True)
        before = _generator_states(is_restored) if self.detailed else {}
        output = original(_Observed(checkpointed), *args, **kwargs)
        after = _generator_states(is_restored) if self.detailed else {}
        region.unrestored = next((name for name in before if before[name] != after[name]), "")
        if region.kind == "reentrant" and self._checkpointing == "as-written":
            self._close(number, args, output)
        return output

    @contextmanager
    def _inside(self, number: int, again: bool = False) -> Iterator[None]:
        """Around a region's function, in the forward pass or `again` in backward."""
        if again:
            self.trace.last_recomputed = number
            self.trace.regions[number] = self._regions[number]
        self._active.append((number, again))
        try:
            yield
        finally:
            self._active.pop()

    def _close(self, number: int, inputs: tuple[Any, ...], output: Any) -> None:
        """An autograd Function has returned. It only sees tensors that are passed and returned bare."""
        region = self._regions[number]
        outputs = [item for item in (output if isinstance(output, tuple) else (output,)) if torch.is_tensor(item)]
        for tensor in outputs:
            if isinstance(tensor.grad_fn, BackwardCFunction):
                vars(tensor.grad_fn).setdefault("trainkit_region", number)
        if torch.is_grad_enabled():
            if not any(torch.is_tensor(item) and item.requires_grad for item in inputs):
                region.cut = "inputs"
            elif sum(tensor.is_floating_point() for tensor in tensors_in(output)) > sum(
                tensor.is_floating_point() for tensor in outputs
            ):
                region.cut = "outputs"

    def _locate(self, region: Region, function: Any) -> None:
        region.in_backward = self.in_backward
        if not self.detailed:
            return
        region.site = user_site()
        if frame := next(user_stack(), None):
            syntax_tree(frame.f_code.co_filename)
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
                region.site = region.site or site_of(frame)
                break

    def _read(self, getattr: Callable[..., Any], module: nn.Module, name: str) -> Any:
        # Reading `module.weight` is the one thing that layers and functional code have in common.
        value = getattr(module, name)
        if id(value) in self.names:
            self._used(self.names[id(value)])
        elif self.follows_buffers and name in module._buffers and id(module) in self.paths and (site := user_site()):
            sites = self.trace.buffer_uses.setdefault(f"{self.paths[id(module)]}.{name}".lstrip("."), [])
            sites += [site] if site not in sites else []
        return value

    def _used(self, name: str) -> None:
        for number, again in self._active:
            if name not in (region := self._regions[number]).parameters:
                region.parameters.append(name)
                region.strayed = region.strayed or (name if again else "")
        if not self.in_backward and (self._active or torch.is_grad_enabled()):
            entry = self._entry() if self.forward is None else None
            use = Use(name, user_site(), entry, self.forward, self._active[0][0] if self._active else None)
            if use not in self._uses:
                self._uses.add(use)
                self.trace.uses.append(use)

    def _entry(self) -> Frame | None:
        """The user's line that leads into the model."""
        entry = None
        for frame in stack():
            if frame.f_code.co_varnames[:1] == ("self",) and id(frame.f_locals.get("self")) in self.paths:
                entry = None
            elif entry is None and is_users(frame):
                entry = site_of(frame)
        return entry

    def _apply(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """In place of the `apply` of every autograd Function."""
        apply = partial(super(_FUNCTION_BASE, function).apply, **kwargs)  # type: ignore[misc]
        if function.__module__.startswith(("torch.", "trainkit.inject", "trainkit.gradients")):
            return apply(*args)
        if torch.is_grad_enabled():
            _leave_out_formula(function)
        number, region = next(self.numbers), Region("function", function=function.__name__)
        self.trace.regions[number] = self._regions[number] = region
        with self._inside(number):
            output = self.around_function(function.__name__, apply, *args)
        if region.parameters:
            self._locate(region, next((arg for arg in args if callable(arg)), None))
            self._close(number, args, output)
        else:
            del self.trace.regions[number], self._regions[number]
        return output

    def _hook_called(self, name: str, parameter: torch.Tensor) -> None:
        number = _region_in_backward() if self.detailed else None
        self.trace.hook_calls.append(HookCall(name, number))
        if parameter.grad is not None:
            self.trace.used.add(name)
        if number is not None and (region := self._regions.get(number)):
            self.trace.regions[number] = region
            if name not in region.parameters:  # TorchScript reads its parameters unseen
                region.parameters.append(name)

    def _module_ran(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if torch.is_tensor(output) and output.dtype in LOW_PRECISION:
            self.trace.low_precision = True
        # The reference cannot take a hand-written recomputation out, so its faithfulness is checked here.
        is_recomputing = self.in_backward and self._outputs
        number = _region_in_backward() if is_recomputing else next((number for number, _ in self._active), None)
        region = self.trace.regions.get(-1 if number is None else number)
        if not region or region.kind != "function":
            return
        if type(output) is not torch.Tensor or output.is_meta or not tensors_in(inputs):
            return
        key = id(module), pickle.dumps([sketch(tensor) for tensor in tensors_in(inputs)])
        values = sketch(output).values
        if not self.in_backward:
            self._outputs[key].append(values)
        elif not region.unstable and (earlier := self._outputs.get(key)):
            limit = _UNSTABLE * math.hypot(*values)
            if all(len(old) != len(values) or math.dist(old, values) > limit for old in earlier):
                region.unstable = self.paths.get(id(module)) or type(module).__name__


class _Observed(partial[Any]):
    """A checkpointed function that has its region already."""


def _intercept_checkpoint(around: Callable[..., Any]) -> None:
    """Replace the code of `checkpoint` itself, since from-imports and stored partials keep the function object."""
    target, apply_directly = _CHECKPOINT, torch_checkpoint.CheckpointFunction.apply
    original = FunctionType(target.__code__, target.__globals__, target.__name__, target.__defaults__)
    original.__kwdefaults__ = target.__kwdefaults__

    def trampoline(*args: Any, **kwargs: Any) -> Any:
        return globals()["_trainkit_checkpoint"](*args, **kwargs)  # these are torch's globals by the time it runs

    def apply(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        if isinstance(function, _Observed):
            return apply_directly(function, preserve_rng_state, *args)
        return around(original, function, *args, use_reentrant=True, preserve_rng_state=preserve_rng_state)

    target.__globals__["_trainkit_checkpoint"] = partial(around, original)
    target.__signature__, target.__code__ = _CHECKPOINT_SIGNATURE, trampoline.__code__
    torch_checkpoint.CheckpointFunction.apply = staticmethod(apply)  # type: ignore[method-assign]


def _intercept_functions(patcher: Patcher, apply: Callable[..., Any]) -> None:
    """`Function.apply` hands over to its base class, so even an `apply` that the user's code stores passes through."""
    function: Any = torch.autograd.Function
    if isinstance(vars(function).get("apply"), ClassMethodDescriptorType):  # from torch 2.14, the C++ method itself
        function.apply = classmethod(lambda cls, *args, **kwargs: super(function, cls).apply(*args, **kwargs))
        _replace_stored_applies(patcher, function)
    if _FUNCTION_BASE:
        _FUNCTION_BASE.apply = classmethod(lambda cls, /, *args, **kwargs: apply(cls, *args, **kwargs))


def _replace_stored_applies(patcher: Patcher, base: Any) -> None:
    """A library that is already loaded may have stored the C++ method, as in `fused_op = FusedOp.apply`."""
    for function in base.__subclasses__():
        module = None if function.__module__.startswith("torch.") else sys.modules.get(function.__module__)
        for name, value in [*vars(module).items()] if module else ():
            if type(value) is BuiltinMethodType and (value.__self__, value.__name__) == (function, "apply"):
                patcher.replace_everywhere(module, name, function.apply)
        _replace_stored_applies(patcher, function)


def as_written(path: str) -> str:
    """The path of a module or a parameter, without the part that `torch.compile` adds."""
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


@cache
def syntax_tree(filename: str) -> ast.Module:
    """It also sends the text of a user's file, for a fix to edit."""
    if is_user_file(filename):
        journal.tell("sources", {label_of(filename): "".join(linecache.getlines(filename))})
    try:
        return ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):
        return ast.Module([], [])


@cache
def _leave_out_formula(function: Any) -> None:
    """The reference runs the same `backward`, so a mistake in it gives no difference."""
    code = getattr(inspect.unwrap(function.backward), "__code__", None)
    if code and is_user_file(code.co_filename):
        journal.tell("left_out", f"the formula in `{function.__name__}.backward`")


def _region_in_backward() -> int | None:
    """The region whose autograd Function is running its `backward` on this thread."""
    for frame in stack():
        code = frame.f_code
        if code.co_name == "backward" and code.co_argcount:
            context = frame.f_locals.get(code.co_varnames[0])
            if isinstance(context, BackwardCFunction):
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
