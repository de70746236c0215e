"""The built-in script for a model that came with no data and no loop.

One run picks the model and works out its input. The trials then train that model on that input.
"""

import ast
import inspect
import math
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count, takewhile
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from trainkit.errors import BadInput, first_line
from trainkit.inject import inside, journal
from trainkit.inject.loop.candidates import Candidate, Survey, text_of
from trainkit.inject.loop.inputs import BATCH, InputSearch
from trainkit.inject.loop.options import ChosenModel, MadeUpTensor, ModelAlone, ModelCall, TrainingOptions
from trainkit.inject.loop.training import Training, lightning_loss
from trainkit.inject.patches import Patcher
from trainkit.inject.tensors import map_tensors
from trainkit.run.source import Source
from trainkit.units import MiB

_LARGEST_REAL_MODEL = 400 * MiB
_LONGEST_SECONDS = 25  # of CPU time, after which no other constructor call is tried
_SETS_UP = re.compile(r"__|init|reset|load|no_weight_decay|repr")  # methods that mention a layer without using it
_REACHES_ANY_LAYER = re.compile(r"getattr|children\(|_modules|get_submodule|__dict__")


def run(code: Source | Mapping[str, Any], options: TrainingOptions) -> None:
    assert options.alone is not None
    sys.path.append(os.getcwd())
    torch.distributions.Distribution.set_default_validate_args(False)  # it reads values, which a trace does not have
    if (chosen := options.alone.chosen) is None:
        return _choose(code, options.alone)

    def make_model() -> nn.Module:
        candidate = Survey().candidates(code)[chosen.number]
        job.setdefault("DDP", candidate.ddp or vars(sys.modules["__main__"]).get("DDP"))
        return _told_of_the_device(candidate.make(chosen.made_by)).train()

    job = {} if isinstance(code, Source) else dict(code)
    job |= {"make_model": make_model, "make_batch": lambda: _made(chosen.batch)}
    Training(job, options).run()


def _told_of_the_device(model: nn.Module) -> nn.Module:
    """`Net(device="cpu")` stores its argument. Whoever trains it on a GPU passes that GPU."""
    for part in model.modules():
        if str(vars(part).get("device")) == "cpu" and "device" in inspect.signature(type(part).__init__).parameters:
            vars(part)["device"] = inside.device()
    return model


def _made(batch: Any) -> Any:
    def tensor(wanted: MadeUpTensor) -> torch.Tensor:
        if wanted.bounds is None:
            return torch.rand(wanted.shape, dtype=getattr(torch, wanted.dtype))
        return torch.randint(wanted.bounds[0], wanted.bounds[1] + 1, wanted.shape).to(getattr(torch, wanted.dtype))

    return tree_map_only(MadeUpTensor, tensor, batch)


def _choose(code: Source | Mapping[str, Any], alone: ModelAlone) -> None:
    """Tells the journal "model", "too_large" or "cannot_guess". An error that no guess caused is raised."""
    if alone.on_shapes:
        from trainkit.inject.tracing.records import Allocation
        from trainkit.inject.tracing.start import start_tracing
        from trainkit.inject.tracing.tracer import Tracer

        start_tracing(Patcher(), tracer := Tracer(Allocation))
        tracer.may_guess = lambda: True
    else:
        _give_up_on_large_models()
    survey = Survey()
    candidates = survey.candidates(code)
    left_out = sorted(survey.errors, key=lambda error: not isinstance(error, ImportError))
    if not candidates:
        raise next(iter(left_out), BadInput("trainkit found no model and no training loop in this code"))
    try:
        return journal.tell(*_first_that_runs(candidates, alone))
    except NameError as error:
        if not (left_out and _is_undefined(error)):
            raise
    raise left_out[0]  # the statement that would have defined the name


def _first_that_runs(candidates: list[Candidate], alone: ModelAlone) -> tuple[str, object]:
    problems: list[tuple[Any, ...]] = []
    started = time.thread_time()
    calls = ((number, each, *call) for number, each in enumerate(candidates) for call in each.calls())
    for number, candidate, made_by, model in calls:
        if isinstance(model, Exception):
            if _is_undefined(model) or (len(candidates) == 1 and not candidate.may_lack_arguments):
                raise model
            problems.append((candidate, made_by, "the constructor's arguments", model, ""))
        elif isinstance(model, nn.Module):
            model = _told_of_the_device(model).to(inside.device())
            try:
                return "model", _with_an_input(number, candidate, made_by, model, alone)
            except _NoInput as problem:
                problems.append((candidate, made_by, *problem.args))
        elif len(candidates) == 1:
            raise BadInput(f"make_model must return a torch.nn.Module, not {type(model).__name__}")
        if problems and time.thread_time() - started > _LONGEST_SECONDS:
            break
    candidate, made_by, what, cause, call = max(problems, key=lambda problem: bool(problem[-1]))
    error = f"{type(cause).__name__}: {first_line(str(cause))}"
    return "cannot_guess", (made_by, what, error, _lines_to_add(candidate, made_by, call))


def _is_undefined(error: object) -> bool:
    """No guess can cause it. A guess can leave a local variable unset, by taking none of the branches that set it."""
    return isinstance(error, ImportError) or (isinstance(error, NameError) and "is not defined" in str(error))


def _give_up_on_large_models() -> None:
    sizes: dict[int, int] = {}

    def count(_: nn.Module, __: str, parameter: nn.Parameter) -> None:
        sizes[id(parameter)] = 0 if nn.parameter.is_lazy(parameter) else parameter.nbytes
        if parameter.is_meta or sum(sizes.values()) > _LARGEST_REAL_MODEL:
            journal.wait_to_be_ended("too_large")

    register_module_parameter_registration_hook(count)


class _NoInput(Exception):
    """Holds what could not be worked out, the error of the best attempt, and the line that the user can add."""


def _with_an_input(number: int, candidate: Candidate, made_by: str, model: nn.Module, alone: ModelAlone) -> ChosenModel:
    if getattr(model.forward, "__func__", None) is nn.Module.forward and not hasattr(model, "training_step"):
        raise BadInput(f"`{type(model).__name__}` has no `forward`. Add one, or give the script that trains it")
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)

    def typed(batch: Any) -> Any:
        name = str(dtype).removeprefix("torch.")
        return tree_map_only(MadeUpTensor, lambda each: each if each.bounds else replace(each, dtype=name), batch)

    def call(batch: Any) -> Any:
        batch = map_tensors(_made(typed(batch)), lambda tensor: tensor.to(inside.device()))
        return model(*batch.args, **batch.kwargs) if isinstance(batch, ModelCall) else lightning_loss(model, batch)

    def chosen(batch: Any, names: list[str]) -> ChosenModel:
        tensors = _tensors(batch := typed(batch))
        words = [f"{list(each.shape)} {each.dtype}" for each in tensors]
        words = (
            [f"`{name}` {text}" for name, text in zip(names, words, strict=True)] if len(names) == len(words) else words
        )
        shapes = "; ".join(", ".join(map(str, each.shape[1:])) for each in tensors)
        given = len(batch.args) + len(batch.kwargs) if isinstance(batch, ModelCall) else math.inf
        is_guessed = candidate.has_guessed_arguments
        maybe_used = _maybe_used(model, is_guessed or len(_parameters(model.forward)) > given)
        lines = _lines_to_add(candidate, made_by, _call_with(batch))
        return ChosenModel(number, made_by, is_guessed, batch, ", ".join(words), shapes, maybe_used, lines)

    example, was_training = None if alone.sample_shapes else candidate.example, model.training
    model.train()
    for batch in _like(example) if example else ():
        with suppress(Exception):
            call(batch)
            return chosen(batch, list(_arguments(model.forward))[: len(batch.args)] + list(batch.kwargs))
    if example and candidate.is_as_written and not alone.on_shapes:
        model.train(was_training)(*example.args, **example.kwargs)  # nothing is guessed, so an error is the user's
        model.train()
    attempts = []
    for names, pack in _ways_to_call(model):
        search = InputSearch(model, names, lambda values, pack=pack: call(pack(values)))  # type: ignore[misc]
        if (values := search.find(alone.sample_shapes)) is not None:
            return chosen(pack(values), [name for name, value in zip(names, values, strict=True) if _tensors(value)])
        attempts.append((*search.furthest, pack))
    _, values, error, pack = max(attempts, key=lambda attempt: attempt[0])
    if error and _is_undefined(error):
        raise error
    raise _NoInput("an input", error, _call_with(pack(values)))


def _tensors(batch: Any) -> list[MadeUpTensor]:
    return [leaf for leaf in tree_leaves(batch) if isinstance(leaf, MadeUpTensor)]


def _like(example: ModelCall) -> list[ModelCall]:
    """Inputs like the source's own. BatchNorm cannot train on one sample, so two are tried first."""

    def blank(tensor: torch.Tensor, least: int) -> MadeUpTensor:
        shape = (*(max(size, least) for size in tensor.shape[:1]), *tensor.shape[1:])
        if tensor.is_floating_point():
            return MadeUpTensor(shape)
        low, high = (1, 1) if tensor.is_meta or not tensor.numel() else (int(tensor.min()), int(tensor.max()))
        return MadeUpTensor(shape, str(tensor.dtype).removeprefix("torch."), (high if tensor.dim() < 2 else low, high))

    if not all(isinstance(leaf, torch.Tensor | int | float | str | None) for leaf in tree_leaves(example)):
        return []
    return [tree_map_only(torch.Tensor, partial(blank, least=least), example) for least in (BATCH, 1)]


def _parameters(function: Any) -> list[inspect.Parameter]:
    return [each for each in inspect.signature(function).parameters.values() if each.kind < each.VAR_POSITIONAL]


def _arguments(function: Any, with_optional: bool = False) -> dict[str, Any]:
    parameters = _parameters(function)
    needed = takewhile(lambda each: each.default is each.empty or (with_optional and each.default is None), parameters)
    return {each.name: each.annotation for each in [*needed] or parameters[:1]} or {"x": None}


def _parts_of(argument: str, function: Any) -> Any:
    """The names into which a function takes its argument apart: `x, (h, c) = argument`, or `argument["x"]`."""
    text = text_of(function)
    if keys := re.findall(rf"\b{argument}\[['\"](\w+)", text):
        return {key: key for key in keys}
    if unpacked := re.search(rf"(?m)^\s*([\w(), ]+,[\w(), ]*) = {argument}\s*(#|$)", text):
        unused = (f"unused{number}" for number in count())
        return ast.literal_eval(re.sub(r"\w+", lambda name: repr(name[0].strip("_") or next(unused)), unpacked[1]))
    return argument


def _ways_to_call(model: Any) -> list[tuple[dict[str, Any], Callable[[list[Any]], Any]]]:
    """Each has the names and annotations of the values to make up, and a function that makes a batch of them."""
    layouts, annotations = [], _arguments(model.forward, with_optional=True)
    if getattr(model, "automatic_optimization", False):
        parts = _parts_of(next(iter(_arguments(model.training_step))), model.training_step)
        layouts += [("x", "y"), "x"] if isinstance(parts, str) else [parts]
    for names in dict.fromkeys([tuple(_arguments(model.forward)), tuple(annotations)]):
        layouts.append(ModelCall(tuple(_parts_of(name, model.forward) for name in names), {}))

    def filled(layout: Any, values: list[Any]) -> Any:
        return tree_map(dict(zip(dict.fromkeys(tree_leaves(layout)), values, strict=True)).get, layout)

    return [({name: annotations.get(name) for name in tree_leaves(each)}, partial(filled, each)) for each in layouts]


def _maybe_used(model: nn.Module, is_partial_call: bool) -> tuple[str, ...]:
    """The parameters of the layers that a method mentions, where the made-up call may not reach that method or line."""
    found: list[str] = []
    children: dict[str, str] = {}  # of the user's own modules, by path
    codes: set[Any] = set()
    for path, module in model.named_modules():
        methods = {
            name: f
            for base in type(module).__mro__[::-1]
            if not base.__module__.startswith("torch.")
            for name, f in vars(base).items()
        }
        code = {name: inspect.unwrap(f).__code__ for name, f in methods.items() if inspect.isfunction(f)}
        called = {name for each in code.values() for name in each.co_names} | {"forward"}
        others = [
            each for name, each in code.items() if not _SETS_UP.search(name) and (is_partial_call or name not in called)
        ]
        own = (*module._modules, *module._parameters)
        found += [f"{path}.{name}.".lstrip(".") for name in own if any(name in each.co_names for each in others)]
        codes.update(code.values())
        if "forward" in code and type(module).__base__ is nn.Module:
            children |= {f"{path}.{name}.".lstrip("."): name for name in module._modules}
    text = "\n".join(map(text_of, codes))
    # No call can reach a layer whose name appears only where it is created, even if its parent may be used.
    mentions = Counter(() if _REACHES_ANY_LAYER.search(text) else re.findall(r"\w+", text))
    dead, used = tuple(path for path, name in children.items() if mentions[name] == 1), tuple(found)
    names = (name for name, _ in model.named_parameters(remove_duplicate=False))
    return tuple(name for name in names if f"{name}.".startswith(used) and not name.startswith(dead))


def _lines_to_add(candidate: Candidate, made_by: str, call: str) -> str:
    made_by += "" if candidate.variable else "(...)"
    lines = ["from types import SimpleNamespace"] * ("SimpleNamespace(" in made_by)
    lines += [f"model = {made_by}" + "  # with your own values" * (not made_by.endswith("()"))] * ("(" in made_by)
    return "\n".join(lines + [f"{candidate.variable or 'model'}{call}  # with your own shapes"] * bool(call))


def _call_with(batch: Any) -> str:
    """What follows the model's name, in a line that calls it."""

    def written(value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key!r}: {written(item)}" for key, item in value.items()) + "}"
        if isinstance(value, tuple | list):
            return f"[{', '.join(map(written, value))}]"
        if not isinstance(value, MadeUpTensor):
            return repr(value)
        if value.bounds is None:
            return f"torch.randn({', '.join(map(str, value.shape))})"
        return f"torch.randint({value.bounds[0]}, {value.bounds[1] + 1}, {value.shape})" + ".bool()" * (
            value.dtype == "bool"
        )

    if not isinstance(batch, ModelCall):
        return f".training_step({written(batch)}, 0)"
    values = [*map(written, batch.args), *(f"{name}={written(value)}" for name, value in batch.kwargs.items())]
    return f"({', '.join(values)})"
