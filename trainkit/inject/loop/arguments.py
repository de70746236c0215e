"""Works out the arguments of a model's constructor, from their names, their uses and the errors that it raises."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import FrameType
from typing import Any

import torch
from torch import nn

from trainkit.inject.frames import is_user_file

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
    """Writes the call as Python text. It changes one argument at a time, while the constructor gets further."""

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
