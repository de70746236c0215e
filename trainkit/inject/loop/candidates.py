"""Finds the models in a source that has no loop, or whose loop cannot run here, and the calls that build them."""

import ast
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import FrameType, SimpleNamespace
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
_SETTINGS = r"(?:config|cfg|conf|args|opts?|hparams|params|hps?|configs|model_args)"
# By an argument's name. Every other number is a width, and equal widths suit the most models.
WIDTH = 32
_BY_NAME: dict[str, Any] = {
    r".*(drop|prob|rate$|momentum|alpha|beta|lamb?da|decay|std|^lr$|^p$).*": 0.1,
    r".*eps(ilon)?": 1e-5,
    r"(use|is|has|with|do)_.*|.*(bias|pretrained|bidirectional|batch_first|causal)": False,
    r".*(pad|bos|sos|eos).*(idx|id|index)|padding": 0,
    r".*(heads?|groups)": 4,
    r".*(layers?(_sizes|_num)?|depths?|blocks?|stages|levels|^n$|experts|scale|factor|ratio|mults?|expansion)": 2,
    r".*(class(es)?|labels|actions)(_num)?": 10,
    r".*(vocab|tokens?|words|embeddings).*": 100,
    r"(n_?|num_|in_?|input_|img_|image_)(c|nc|ch|chans?|channels?|colors)|nc|channels": 3,
    r".*(patch|cycle).*": 8,
    r".*kernel.*|k": 3,
    r".*(stride|dilation)(s|_sizes)?": 1,
    r"batch_size|.*rates": 2,
    r"(.*_)?(name|dir|path|file)": "name",
    r"(.*_)?(act|activation|act_fn)": "relu",
}


@dataclass
class Candidate:
    name: str  # of the class, the function or the instance
    value: Any
    namespace: Mapping[str, Any] = field(default_factory=dict)
    example: ModelCall | None = None  # how the source itself calls it
    ddp: dict[str, Any] | None = None  # the keywords with which the source wraps it
    variable: str = "model"  # that holds the instance, if one does
    is_as_written: bool = False  # every statement before `example` ran

    @property
    def has_guessed_arguments(self) -> bool:
        return not isinstance(self.value, nn.Module) and bool(required(self.value))

    @property
    def may_lack_arguments(self) -> bool:
        """A default of None often stands for a value that the caller has to give."""
        parameters = inspect.signature(self.value).parameters.values()
        return self.has_guessed_arguments or any(each.default is None for each in parameters)

    def make(self, made_by: str) -> Any:
        """`made_by` is the name of the instance, or a call as the user would write it."""
        return eval(
            made_by, {**self.namespace, "torch": torch, "SimpleNamespace": SimpleNamespace, self.name: self.value}
        )

    def calls(self) -> Iterator[tuple[str, Any]]:
        """Each way to write it, with the model that it gives or the error that it raises."""
        if isinstance(self.value, nn.Module):
            return iter([(self.name, self.value)])
        parts = {self.value, *_classes_used_by(self.value, self.namespace)} if self.has_guessed_arguments else ()
        functions = [f for part in parts for f in (_own_functions(part) if isinstance(part, type) else [part])]
        return ArgumentSearch(self.name, self.value, self.namespace, functions, self.make).calls()


class _NotRun(Exception):
    """Ends a statement that would call a model or train."""


@dataclass
class Survey:
    """Runs as much of a source as can be run without calling a model. A statement that fails is left out."""

    errors: list[BaseException] = field(default_factory=list)
    _built: list[nn.Module] = field(default_factory=list)
    _examples: dict[int, ModelCall] = field(default_factory=dict)
    _keywords: dict[int, dict[str, Any]] = field(default_factory=dict)
    _called_first: nn.Module | None = None
    _is_running: bool = False

    def candidates(self, code: Source | Mapping[str, Any]) -> list[Candidate]:
        if not isinstance(code, Source):
            given = code["make_model"]
            own = _own_functions(given) if isinstance(given, type) else []
            return [_candidate(given, own[0].__globals__ if own else {})]
        namespace = self._run(code)
        if callable(namespace.get("make_model")):
            return [Candidate("make_model", namespace["make_model"])]
        for module in list(filter(inspect.ismodule, namespace.values())):  # `import models`, and then `models.Net(...)`
            for name in set(re.findall(r"\.(\w+)\(", code.text)) - namespace.keys():
                namespace |= {name: vars(module)[name]} if _is_model_class(vars(module).get(name)) else {}
        classes = _top_level_classes(namespace, code)
        instances = [each for each in (*namespace.values(), *self._built) if isinstance(each, nn.Module)]
        self._built.clear()
        if not isinstance(chosen := namespace.get("model"), nn.Module):
            chosen = max(instances, key=_size, default=None)
            if _is_model_class(type(chosen)):  # a demo may build every size of it, from ResNet-20 to ResNet-1202
                chosen = next(each for each in instances if type(each) is type(chosen))
        if chosen is not None and _size(chosen)[0]:
            is_a_part = bool(classes) and type(chosen) in _classes_used_by(classes[0], namespace)
            if not is_a_part or chosen is namespace.get("model"):
                example, keywords = self._examples.get(id(chosen)), self._keywords.get(id(chosen))
                variable = next((name for name, value in namespace.items() if value is chosen), "")
                is_as_written = chosen is self._called_first
                return [Candidate(type(chosen).__name__, chosen, {}, example, keywords, variable, is_as_written)]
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
        if not (self.errors or self._examples):
            self._called_first = module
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
        is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        if is_docstring or (isinstance(statement, ast.ImportFrom) and statement.module == "__future__"):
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
        used += [class_named(each.name, namespace) for each in required(user) if user is start]  # Seq2Seq(encoder)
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


def _candidate(given: Any, namespace: Mapping[str, Any]) -> Candidate:
    name = type(given).__name__ if isinstance(given, nn.Module) else getattr(given, "__name__", "")
    return Candidate(name if name.isidentifier() else "make_model", given, namespace)


def _ways_to_make(kind: type, namespace: Mapping[str, Any]) -> list[Candidate]:
    """A function such as `resnet18()` knows the arguments better than a guess does."""
    functions = _functions_using(kind, namespace) if required(kind) else []
    factories = [each for each in functions if not re.search("test|main|train|^_", each.__name__)]
    ready, others = [each for each in factories if not required(each)], [*filter(required, factories)]
    return [_candidate(each, namespace) for each in (*ready[:3], *others[:1], kind)]


def required(function: Any) -> list[inspect.Parameter]:
    """`args=None` is required too, if the code reads settings from it and never asks whether it was given."""
    parameters = [each for each in inspect.signature(function).parameters.values() if "VAR" not in each.kind.name]

    def is_read(name: str) -> bool:
        text = text_of(function.__init__ if isinstance(function, type) else function)  # type: ignore[misc]
        return bool(re.search(rf"\b{name}\.\w", text)) and not re.search(rf"(if|not) {name}\b(?!\.)|{name} or ", text)

    optional = [each.name for each in parameters if each.default is None and re.fullmatch(_SETTINGS, each.name)]
    return [each for each in parameters if each.default is each.empty or each.name in filter(is_read, optional)]


def text_of(function: Any) -> str:
    with suppress(OSError, TypeError):
        return inspect.getsource(function)
    return ""


def class_named(argument: str, namespace: Mapping[str, Any]) -> type | None:
    """`EmbeddingNet` for `embedding_net`."""
    classes = (each for each in namespace.values() if isinstance(each, type) and issubclass(each, nn.Module))
    return next((each for each in classes if each.__name__.lower() == argument.replace("_", "").lower()), None)


class ArgumentSearch:
    """Works out the arguments of a model's constructor, from their names, their uses and the errors that it raises.

    It writes the call as Python text, and changes one argument at a time while the constructor gets further.
    """

    def __init__(
        self, name: str, maker: Any, namespace: Mapping[str, Any], functions: list[Any], make: Callable[[str], Any]
    ) -> None:
        """`functions` are those of the model and its parts. `make` evaluates a call."""
        self._name, self._maker, self._make = name, maker, make
        self._classes = {key: value for key, value in namespace.items() if isinstance(value, type)}
        functions = sorted(functions, key=lambda each: (each.__code__.co_filename, each.__code__.co_firstlineno))
        self._text = "\n".join(map(text_of, functions))
        self._set_up = "\n".join(text_of(each) for each in functions if each.__name__ != "forward")
        self._options: dict[str, list[Any]] = {}

    def calls(self) -> Iterator[tuple[str, Any]]:
        """The likeliest call, and then those to try if no input suits it. Each has its model, or its error."""
        self._call(self._name, self._maker, {})
        likeliest = {name: options[0] for name, options in self._options.items()}
        switched: dict[str, Any] = {name: True for name, value in likeliest.items() if value is False}
        widths = {name: WIDTH for name, value in likeliest.items() if value in (3, 10) and "kernel" not in name}
        yield self._improved({})
        yield from (self._improved(values) for values in (switched, widths) if values)

    def _improved(self, values: dict[str, Any]) -> tuple[str, Any]:
        lines, call, result = self._try(values)
        while isinstance(result, Exception):
            changes = (values | {name: each} for name, options in list(self._options.items()) for each in options)
            attempts = ((changed, *self._try(changed)) for changed in changes)
            better = next((each for each in attempts if each[1] > lines or not isinstance(each[3], Exception)), None)
            if better is None:
                break
            values, lines, call, result = better
        return call, result

    def _try(self, values: dict[str, Any]) -> tuple[int, str, Any]:
        """How many of the user's lines ran, the call, and its result."""
        lines: set[tuple[Any, int]] = set()

        def trace(frame: FrameType, event: str, _: Any) -> Any:
            if event == "line":
                lines.add((frame.f_code, frame.f_lineno))
            return trace if is_user_file(frame.f_code.co_filename) else None

        call, before = self._call(self._name, self._maker, values), sys.gettrace()
        sys.settrace(trace)
        try:
            result = self._make(call)
        except Exception as error:
            result = error
        finally:
            sys.settrace(before)
        return len(lines), call, result

    def _call(self, name: str, maker: Any, values: dict[str, Any], inside: tuple[Any, ...] = ()) -> str:
        written = (
            f"{each.name}={self._written(each.name, each.annotation, values, (*inside, maker))}"
            for each in required(maker)
        )
        return f"{name}({', '.join(written)})"

    def _written(self, name: str, annotation: Any, values: dict[str, Any], inside: tuple[Any, ...]) -> str:
        is_settings = re.fullmatch(_SETTINGS, name)
        for key, kind in reversed(self._classes.items()):
            is_annotated = annotation in (kind, key) and kind.__module__ == "__main__"
            is_named = kind is class_named(name, self._classes) or (is_settings and re.search("Config$|Args$", key))
            if (is_annotated or (is_named and kind.__module__ == "__main__")) and kind not in inside:
                self._options.setdefault(f"class {key}", [kind, None])  # a configuration may read the user's files
                if not values.get(f"class {key}", kind) and is_settings:
                    break
                return key if re.search(rf"(?<!\.)\b{name}\(", self._set_up) else self._call(key, kind, values, inside)
        if name == "block" and (blocks := [key for key in self._classes if re.search("Block|neck", key)]):
            return blocks[0]
        owner, text = (_SETTINGS, self._text) if is_settings else (rf"(?<!self\.){name}", self._set_up)
        for pattern, form in ((r"\.([a-zA-Z]\w*)\b(?!\()", "SimpleNamespace"), (r"""\[['"](\w+)['"]""", "dict")):
            if name not in inside and (keys := dict.fromkeys(re.findall(rf"\b{owner}{pattern}", text))):
                items = (f"{key}={self._written(key, None, values, (*inside, name))}" for key in keys)
                return f"{form}({', '.join(items)})"
        is_called = re.search(rf"self\.{name} = {name}\s", self._set_up) and f"self.{name}(" in self._text
        if is_called and not re.search(rf"self\.{name} = [\w.]+\(", self._set_up):  # as in another class's `dropout`
            return "torch.nn.ReLU()"
        if name not in self._options:
            self._options[name] = self._options_for(name, str(annotation).lower())
        return repr(values.get(name, self._options[name][0]))

    def _options_for(self, name: str, annotation: str) -> list[Any]:
        """The likeliest value comes first."""
        if name == "device":
            return ["cuda" if torch.cuda.is_available() else "cpu"]
        if words := re.findall(rf"""\b{name} *(?:==|!=|in) *[\[({{]?['"]([^'"]+)""", self._text):
            return list(dict.fromkeys(words))
        if re.search(rf"\b{name} is (not )?None", self._set_up):
            return [None, WIDTH, [WIDTH] * 4]
        value = next((value for pattern, value in _BY_NAME.items() if re.fullmatch(pattern, name.lower())), WIDTH)
        is_tested = re.search(rf"\b(if|and|or|not) (\w+\.)*{name}(:| and | or | else )", self._text)
        if "bool" in annotation or value is False or (is_tested and value == WIDTH):
            return [False, True, WIDTH]
        compared = map(int, re.findall(rf"\b{name} *(?:==|in) *[\[({{]?(\d+)", self._text))
        options = [value, [value] * 4, (value, value), [[value] * 4] * 4, *compared, WIDTH, 2, 1]
        is_list = re.search(rf"(\b(len|sum|enumerate|zip)\(|\bin ){name}\b|(?<!\.)\b{name}\[", self._set_up)
        return [options.pop(1), *options] if is_list or re.search("list|tuple|sequence", annotation) else options
