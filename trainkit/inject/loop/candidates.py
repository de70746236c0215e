"""Finds the models in a source that has no loop, or whose loop cannot run here. The likeliest comes first."""

import ast
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from trainkit.inject.frames import is_user_file
from trainkit.inject.loop.options import ModelCall
from trainkit.inject.patches import Patcher
from trainkit.inject.tensors import is_building_a_module
from trainkit.run.source import Source

_STARTS_TRAINING = re.compile(r"\.fit$|trainer\.(train|test)$|spawn$|init_process_group$|^input$", re.IGNORECASE)
_SETTINGS = r"(config|cfg|conf|args|opts?|hparams|params|hps?|configs|model_args)"
_PLURAL = r".*(layers|blocks|depths|dims|sizes|channels|filters|features|widths|strides|units|mults?|list)"
# By an argument's name. Every other number is a width, and equal widths suit the most models.
_WIDTH = 32
_GUESSES: dict[str, Any] = {
    r".*(drop|prob|rate$|momentum|alpha|beta|decay|^lr$|^p$).*": 0.1,
    r".*eps(ilon)?": 1e-5,
    r"(use|is|has|with|do)_.*|.*(bias|pretrained|bidirectional|batch_first|causal)": False,
    r"device": None,
    r".*(pad|bos|sos|eos).*(idx|id|index)|padding": 0,
    r".*(heads?|groups)": 4,
    r".*(layers?|depth|blocks|stages|levels|^n$|experts|scale|factor|ratio|mult|expansion)": 2,
    r".*(class(es)?|labels|actions)(_num)?": 10,
    r".*(vocab|tokens?|words|embeddings).*": 100,
    r"(n_?|num_|in_?|input_|img_|image_)(c|nc|ch|chans?|channels?|colors)|nc|channels": 3,
    r".*patch.*": 8,
    r".*kernel.*|k": 3,
    r".*(stride|dilation)": 1,
    r".*(act|activation|act_fn)": "relu",
}


@dataclass
class Candidate:
    made_by: str
    make: Callable[[], nn.Module]
    has_guessed_arguments: bool = False
    example: ModelCall | None = None  # how the source itself calls it
    ddp: dict[str, Any] | None = None  # the keywords with which the source wraps it


class _NotRun(Exception):
    """Ends a statement that would call a model or train."""


@dataclass
class Survey:
    """Runs as much of a source as can be run without calling a model. A statement that fails is left out."""

    errors: list[BaseException] = field(default_factory=list)
    _built: list[nn.Module] = field(default_factory=list)
    _examples: dict[int, ModelCall] = field(default_factory=dict)
    _keywords: dict[int, dict[str, Any]] = field(default_factory=dict)
    _is_running: bool = False

    def candidates(self, code: Source | Mapping[str, Any]) -> list[Candidate]:
        if not isinstance(code, Source):
            return _ways_to_make(code["make_model"], {})
        namespace = self._run(code)
        if callable(namespace.get("make_model")):
            return [Candidate("make_model()", namespace["make_model"])]
        classes = _top_level_classes(namespace, code)
        instances = [each for each in (*namespace.values(), *self._built) if isinstance(each, nn.Module)]
        self._built.clear()
        chosen = namespace["model"] if isinstance(namespace.get("model"), nn.Module) else None
        chosen = max(instances, key=_size, default=None) if chosen is None else chosen
        if chosen is not None and _size(chosen)[0]:
            is_a_part = bool(classes) and type(chosen) in _classes_used_by(classes[0], namespace)
            if not is_a_part or chosen is namespace.get("model"):
                example, keywords = self._examples.get(id(chosen)), self._keywords.get(id(chosen))
                return [Candidate(type(chosen).__name__, lambda: chosen, False, example, keywords)]
        return _ways_to_make(classes[0], namespace) if classes else []

    def _run(self, source: Source) -> dict[str, Any]:
        with Patcher() as patcher:
            patcher.wrap(nn.Module, "__init__", self._construct)
            patcher.wrap(nn.Module, "__call__", self._call)
            patcher.wrap(DistributedDataParallel, "__init__", self._wrap)
            for owner, name in (
                (nn.DataParallel, "__init__"),
                (torch.optim.Optimizer, "__init__"),
                (DataLoader, "__iter__"),
            ):
                patcher.replace(owner, name, _not_run)
            patcher.replace(torch.Tensor, "backward", _not_run)
            patcher.replace(torch, "compile", lambda model=None, **_: model or (lambda function: function))
            self._is_running = True
            try:
                return source.run("__main__", _with_each_statement_guarded, __goes_on__=self._goes_on)
            finally:
                self._is_running = False

    def _goes_on(self) -> bool:
        error = sys.exc_info()[1]
        if not self._is_running or error is None or is_building_a_module():
            return False
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name == "__init__")
        half_built = {id(frame.f_locals.get("self")) for frame in frames}
        self._built[:] = [module for module in self._built if id(module) not in half_built]
        self.errors += [] if isinstance(error, _NotRun) else [error]
        return True

    def _construct(self, init: Callable[..., None], module: nn.Module, *args: Any, **kwargs: Any) -> None:
        init(module, *args, **kwargs)
        if not is_building_a_module(other_than=module):
            self._built.append(module)

    def _call(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_building_a_module() or not _size(module)[0]:
            return call(module, *args, **kwargs)
        self._examples.setdefault(id(module), ModelCall(args, kwargs))
        raise _NotRun

    def _wrap(self, _: Any, __: Any, module: nn.Module, *args: Any, **keywords: Any) -> NoReturn:
        self._keywords[id(module)] = {name: value for name, value in keywords.items() if isinstance(value, bool)}
        raise _NotRun


def _not_run(*_: Any, **__: Any) -> NoReturn:
    raise _NotRun


def _size(module: nn.Module) -> tuple[int, int]:
    if "_modules" not in vars(module):
        return 0, 0
    sizes = (1 if nn.parameter.is_lazy(parameter) else parameter.numel() for parameter in module.parameters())
    return sum(sizes), len(list(module.modules()))


def _with_each_statement_guarded(tree: ast.Module) -> ast.Module:
    """A loop is guarded as a whole, so that it ends at its first error."""

    def guarded(statement: Any) -> ast.stmt:
        if isinstance(statement, ast.ImportFrom) and statement.module == "__future__":
            return statement
        if isinstance(statement, ast.If | ast.With | ast.FunctionDef) and not getattr(statement, "decorator_list", ()):
            statement.body = [*map(guarded, statement.body)]
        called = getattr(getattr(statement, "value", None), "func", None)
        guard: Any = ast.parse("try: pass\nexcept (Exception, SystemExit):\n if not __goes_on__(): raise").body[0]
        for node in ast.walk(guard):
            ast.copy_location(node, statement)
        guard.body = guard.body if called and _STARTS_TRAINING.search(ast.unparse(called)) else [statement]
        return guard

    tree.body = [*map(guarded, tree.body)]
    return tree


def _is_model_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module) and bool(_own_functions(value))


def _own_functions(kind: type) -> list[Any]:
    members = (
        inspect.unwrap(member) for base in kind.__mro__ for member in vars(base).values() if inspect.isfunction(member)
    )
    return [member for member in members if inspect.isfunction(member) and is_user_file(member.__code__.co_filename)]


def _names_in(code: Any) -> Iterator[str]:
    yield from code.co_names
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _names_in(constant)


def _classes_used_by(start: Any, namespace: Mapping[str, Any]) -> set[Any]:
    found, pending = set(), [start]
    while pending:
        user = pending.pop()
        functions = _own_functions(user) if isinstance(user, type) else [user]
        used = [namespace.get(name) for function in functions for name in _names_in(function.__code__)]
        used += [*getattr(user, "__bases__", ()), *(each for f in functions for each in f.__defaults__ or ())]
        for each in used:
            is_own_function = inspect.isfunction(each) and is_user_file(each.__code__.co_filename)
            if (is_own_function or _is_model_class(each)) and each not in found and each is not start:
                found.add(each)
                pending.append(each)
    return set(filter(_is_model_class, found))


def _top_level_classes(namespace: Mapping[str, Any], source: Source) -> list[type]:
    """Those that no other uses. The one that is built of the most classes comes first, and then the last one."""
    every = [value for value in namespace.values() if _is_model_class(value) and "Loss" not in value.__name__]
    classes = [kind for kind in every if source.binds(kind.__name__) and kind.__module__ == "__main__"] or every
    used = {kind: _classes_used_by(kind, namespace) for kind in reversed(classes)}
    tops = [kind for kind in used if not any(kind in parts for parts in used.values())] or list(used)
    return sorted(tops, key=lambda kind: (-len(used[kind]), -len(_functions_using(kind, namespace)), -_length(kind)))


def _length(kind: type) -> int:
    return sum(len(function.__code__.co_code) for function in _own_functions(kind))


def _functions_using(kind: type, namespace: Mapping[str, Any]) -> list[Any]:
    functions = (value for value in namespace.values() if inspect.isfunction(value))
    return [each for each in functions if each.__globals__ is namespace and kind in _classes_used_by(each, namespace)]


def _ways_to_make(given: Any, namespace: Mapping[str, Any]) -> list[Candidate]:
    if isinstance(given, nn.Module):
        return [Candidate(type(given).__name__, lambda: given)]
    name = getattr(given, "__name__", "make_model")
    if not _required(given):
        return [Candidate(f"{name}()", given)]
    factories = [each for each in _functions_using(given, namespace) if not re.search("test|main|train", each.__name__)]
    found = [Candidate(f"{each.__name__}()", each) for each in factories if not _required(each)][:3]
    for maker in (*[each for each in factories if _required(each) and each.__name__[0] != "_"][:1], given):
        for style in ("numbers", "lists", "widths"):
            arguments = {each.name: _guess(each.name, each.annotation, style, namespace) for each in _required(maker)}
            written = ", ".join(
                f"{key}={getattr(value, '__name__', repr(value)):.60}" for key, value in arguments.items()
            )
            found.append(Candidate(f"{maker.__name__}({written})", partial(maker, **arguments), True))
    return found


def _required(function: Any) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [each for each in parameters if each.default is each.empty and "VAR" not in each.kind.name]


def _guess(name: str, annotation: Any, style: str, namespace: Mapping[str, Any]) -> Any:
    name, written = name.lower(), str(annotation).lower()
    if re.fullmatch(_SETTINGS, name):
        kinds = [v for k, v in namespace.items() if isinstance(v, type) and re.search("Config$|Args$", k)]
        kinds = [kind for kind in kinds if kind is annotation or kind.__module__ == "__main__"]
        return kinds[-1]() if kinds and not _required(kinds[-1]) else _GuessedSettings(style)
    if blocks := [
        v for k, v in namespace.items() if name == "block" and _is_model_class(v) and re.search("Block|neck", k)
    ]:
        return blocks[0]
    value = next((value for pattern, value in _GUESSES.items() if re.fullmatch(pattern, name)), _WIDTH)
    if name == "device":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if re.search("list|tuple|sequence", written) or (style == "lists" and re.fullmatch(_PLURAL, name)):
        return [value] * 4 if not re.match("n_|in_|out_|input_|output_", name) or "list" in written else value
    return (
        _WIDTH
        if style == "widths" and value in (3, 10) and "kernel" not in name
        else False
        if annotation is bool
        else value
    )


class _GuessedSettings:
    """Stands for a configuration object or dict."""

    __name__ = "..."

    def __init__(self, style: str) -> None:
        self._style = style

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _guess(name, None, self._style, {})

    __getitem__ = __getattr__

    def __iter__(self) -> Iterator[str]:
        return iter(())

    def get(self, _: str, default: Any = None) -> Any:
        return default
