"""The built-in script for a model that came with no data and no loop.

One run picks the model and works out its input. The trials then train that model on that input.
"""

import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._pytree import tree_leaves, tree_map_only

from trainkit.errors import BadInput, first_line
from trainkit.inject import inside, journal
from trainkit.inject.loop.candidates import Candidate, Survey
from trainkit.inject.loop.inputs import BATCH, InputSearch
from trainkit.inject.loop.losses import lightning_loss
from trainkit.inject.loop.options import ChosenModel, MadeUpTensor, ModelAlone, ModelCall, TrainingOptions
from trainkit.inject.loop.training import Training
from trainkit.inject.patches import Patcher
from trainkit.inject.tensors import map_tensors
from trainkit.run.source import Source
from trainkit.units import MiB

_LARGEST_REAL_MODEL = 400 * MiB
_SETS_UP = re.compile(r"__|init|reset|load|no_weight_decay|repr")  # methods that mention a layer without using it


def run(code: Source | Mapping[str, Any], options: TrainingOptions) -> None:
    assert options.alone is not None
    sys.path.append(os.getcwd())
    if (chosen := options.alone.chosen) is None:
        return _choose(code, options.alone)

    def make_model() -> nn.Module:
        candidate = Survey().candidates(code)[chosen.number]
        job.setdefault("DDP", candidate.ddp or vars(sys.modules["__main__"]).get("DDP"))
        return candidate.make().train()

    job = {} if isinstance(code, Source) else dict(code)
    job |= {"make_model": make_model, "make_batch": lambda: _made(chosen.batch)}
    Training(job, options).run()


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
    problems: list[tuple[Any, ...]] = []
    candidates = survey.candidates(code)
    missing = [error for error in survey.errors if isinstance(error, ImportError)]
    if not candidates:
        raise next(iter(missing + survey.errors), BadInput("trainkit found no model and no training loop in this code"))
    for number, candidate in enumerate(candidates):
        model = None
        try:
            if isinstance(model := candidate.make(), nn.Module):
                return journal.tell("model", _with_an_input(number, candidate, model.to(inside.device()), alone))
            raise BadInput(f"make_model must return a torch.nn.Module, not {type(model).__name__}")
        except _NoInput as problem:
            problems.insert(0, (candidate, *problem.args))
        except Exception as error:
            if isinstance(error, NameError) and (missing or survey.errors):
                raise (missing + survey.errors)[0] from None
            if len(candidates) == 1 or isinstance(error, NameError | ImportError):
                raise
            problems.append((candidate, "the constructor's arguments", error, ""))
    candidate, what, cause, batch_line = problems[0]
    lines = "\n".join(filter(None, [_model_line(candidate), batch_line]))
    journal.tell("cannot_guess", (candidate.made_by, what, f"{type(cause).__name__}: {first_line(str(cause))}", lines))


def _give_up_on_large_models() -> None:
    sizes: dict[int, int] = {}

    def count(_: nn.Module, __: str, parameter: nn.Parameter) -> None:
        sizes[id(parameter)] = 0 if nn.parameter.is_lazy(parameter) else parameter.nbytes
        if parameter.is_meta or sum(sizes.values()) > _LARGEST_REAL_MODEL:
            journal.wait_to_be_ended("too_large")

    register_module_parameter_registration_hook(count)


class _NoInput(Exception):
    """Holds what could not be worked out, the error of the best attempt, and the line that the user can add."""


def _with_an_input(number: int, candidate: Candidate, model: nn.Module, alone: ModelAlone) -> ChosenModel:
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
        omits = isinstance(batch, ModelCall) and len(_arguments(model.forward, True)) > len(batch.args) + len(
            batch.kwargs
        )
        maybe_used = _maybe_used(model, omits or candidate.has_guessed_arguments)
        lines = "\n".join(filter(None, [_model_line(candidate), _batch_line(batch)]))
        made_by, is_guessed = candidate.made_by, candidate.has_guessed_arguments
        return ChosenModel(number, made_by, is_guessed, batch, ", ".join(words), shapes, maybe_used, lines)

    model.train()
    for batch in _like(candidate.example) if candidate.example and not alone.sample_shapes else ():
        with suppress(Exception):
            call(batch)
            return chosen(batch, list(_arguments(model.forward))[: len(batch.args)] + list(batch.kwargs))
    for names, pack in _ways_to_call(model):
        search = InputSearch(model, names, lambda values, pack=pack: call(pack(values)))  # type: ignore[misc]
        if (values := search.find(alone.sample_shapes)) is not None:
            return chosen(pack(values), [name for name, value in zip(names, values, strict=True) if _tensors(value)])
    values, error = search.furthest
    if isinstance(error, NameError | ImportError):
        raise error
    raise _NoInput("an input", error, _batch_line(pack(values)))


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


def _arguments(function: Any, with_optional: bool = False) -> dict[str, Any]:
    parameters = [each for each in inspect.signature(function).parameters.values() if each.kind < each.VAR_POSITIONAL]
    needed = [each for each in parameters if each.default is each.empty or (with_optional and each.default is None)]
    return {each.name: each.annotation for each in needed or parameters[:1]} or {"x": None}


def _ways_to_call(model: Any) -> list[tuple[dict[str, Any], Callable[[list[Any]], Any]]]:
    """Each has the arguments' names, and a function that makes a batch of their values."""
    ways: list[tuple[dict[str, Any], Callable[[list[Any]], Any]]] = []
    if getattr(model, "automatic_optimization", False):
        text, batch = _text_of(model.training_step), next(iter(_arguments(model.training_step)))
        if keys := list(dict.fromkeys(re.findall(rf"\b{batch}\[['\"](\w+)", text))):
            ways.append((dict.fromkeys(keys), lambda values: dict(zip(keys, values, strict=True))))
        unpacked = re.search(rf"(?m)^\s*\(?([\w, ]+,[\w, ]*)\)? = {batch}\s*(#|$)", text)
        names = re.findall(r"\w+", unpacked[1]) if unpacked else ["x", "y"]
        ways.append((dict.fromkeys(name if name != "_" else f"unused{at}" for at, name in enumerate(names)), tuple))
    return [*ways, (_arguments(model.forward), lambda values: ModelCall(tuple(values), {}))]


def _text_of(function: Any) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        return ""


def _maybe_used(model: nn.Module, is_partial_call: bool) -> tuple[str, ...]:
    """The layers and parameters that a method mentions, where the made-up call may not reach that method or line."""
    found = []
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
        found += [f"{path}.{name}".lstrip(".") for name in own if any(name in each.co_names for each in others)]
    return tuple(found)


def _model_line(candidate: Candidate) -> str:
    remark = "  # with your own values" if candidate.has_guessed_arguments else ""
    return f"model = {candidate.made_by}{remark}" if candidate.made_by.endswith(")") else ""


def _batch_line(batch: Any) -> str:
    def written(value: Any) -> str:
        if not isinstance(value, MadeUpTensor):
            return repr(value)
        if value.bounds is None:
            return f"torch.randn({', '.join(map(str, value.shape))})"
        return f"torch.randint({value.bounds[0]}, {value.bounds[1] + 1}, {value.shape})" + ".bool()" * (
            value.dtype == "bool"
        )

    values = batch.args if isinstance(batch, ModelCall) else batch.values() if isinstance(batch, dict) else batch
    return f"model({', '.join(map(written, values))})  # with your own shapes"
