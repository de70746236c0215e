"""Works out an input that a model accepts, from its layers, its arguments' names and the errors that it raises."""

import heapq
import math
import re
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress, count, permutations
from typing import Any

import torch
from torch import nn

from trainkit.inject.loop.options import MadeUpTensor
from trainkit.inject.tensors import tensors_in

BATCH = 2
_MOST_ATTEMPTS = 600
_MOST_ELEMENTS = 2_000_000  # in one sample
_MOST_PRODUCTS = 3e9  # multiplications in one call. `check` repeats it many times, and may have only a CPU
_LONGEST_SECONDS = 10  # of CPU time, for a search that finds nothing
SIDE, LENGTH = -1, -2  # all inputs share them: an image's side or a signal's samples, and a sequence's length
_SIDES = (64, 32, 28, 224, 128, 256, 96, 48, 84, 112, 16, 299, 227, 384, 512, 1024, 16000)
_LENGTHS = (16, 8, 4, 1, 32, 64, 128)
# Each gives the number of features that arrived, and the number that was wanted.
_MISMATCHES = (
    r"multiplied \(\d+x(?P<got>\d+) and (?P<wanted>\d+)x",
    r"shape '\[[-\d]+, (?P<wanted>\d+)\]' is invalid for input of size (?P<got>\d+)",
    r"tensor a \((?P<got>\d+)\) must match the size of tensor b \((?P<wanted>\d+)\)",
    r"to have (?P<wanted>\d+) channels, but got (?P<got>\d+)",
    r"Expected (?P<wanted>\d+), got (?P<got>\d+)",
    r"should contain (?P<got>\d+) elements not (?P<wanted>\d+)",
)


@dataclass(frozen=True)
class Form:
    """One argument, without its batch dimension. With no `dimensions`, it is the plain `value`."""

    dimensions: tuple[int, ...] | None
    kind: str = "real"  # or "tokens", "nodes", "ones", "true", "false", "lengths", "list"
    value: Any = None
    has_batch: bool = True


_TOKENS, _LABEL, _NUMBER, _NOTHING = Form((LENGTH,), "tokens"), Form((), "tokens"), Form(()), Form(None)
_MASKS = [
    Form(shape, kind) for shape in ((LENGTH,), (1, LENGTH), (LENGTH, LENGTH)) for kind in ("ones", "true", "false")
]
_BY_NAME = {
    r".*(padding|pad)_mask": [_MASKS[2], *_MASKS, _NOTHING],
    r".*mask.*": [*_MASKS, _NOTHING],
    r".*(len|lens|lengths?)|\w+s_per_\w+": [Form((), "list"), Form((), "lengths"), Form((LENGTH,), "lengths")],
    r"t|time|times|.*steps?|sigmas?|noise_level": [_LABEL, _NUMBER, _TOKENS],
    r"alpha|lamb?da_?|temperature|tau|.*_ratio": [Form(None, value=1.0)],
    # Without a batch of graphs, the samples are the nodes.
    r".*adj.*|a|a_hat|laplacian": [Form((LENGTH, LENGTH)), Form((BATCH,)), Form((SIDE, SIDE), has_batch=False)],
    r"edges|edge_ind.*": [Form((LENGTH,), "nodes")],
    r"y|labels?|targets?|classes|c": [_LABEL, _TOKENS],
    r"hidden|state|h|hx|h0|cache|past.*|mems?": [_NOTHING],
}


@dataclass(frozen=True)
class Guess:
    forms: tuple[Form, ...]
    side: int = _SIDES[0]
    length: int = _LENGTHS[0]

    def shape_of(self, form: Form) -> tuple[int, ...]:
        return tuple({SIDE: self.side, LENGTH: self.length}.get(size, size) for size in form.dimensions or ())

    def with_form(self, index: int, form: Form) -> "Guess":
        return replace(self, forms=(*self.forms[:index], form, *self.forms[index + 1 :]))


@dataclass(frozen=True)
class Result:
    progress: tuple[int, ...]  # the layers that ran, and then how far each function had got
    error: BaseException | None = None
    keeps_batch: bool = True  # `view(-1, 400)` accepts a wrong size by changing the number of samples
    products: int = 0  # the multiplications of its convolutions

    @property
    def mismatch(self) -> tuple[int, int] | None:
        found = next(filter(None, (re.search(pattern, str(self.error)) for pattern in _MISMATCHES)), None)
        return found and (int(found["got"]) // (BATCH if "shape" in found[0][:5] else 1), int(found["wanted"]))


class InputSearch:
    """Changes one thing at a time, and goes on from the guess that got furthest."""

    def __init__(self, model: nn.Module, names: dict[str, Any], call: Callable[[list[Any]], Any]) -> None:
        """`names` has each argument's annotation. `call` runs the model on values that hold `MadeUpTensor`s."""
        self._model, self._call, self._results = model, call, dict[Guess, Result]()
        tables = [layer.num_embeddings for layer in model.modules() if isinstance(layer, nn.Embedding)]
        self._largest_token = max(min(tables, default=2) - 1, 0)
        of_layers = list(dict.fromkeys(form for layer in model.modules() for form in _forms_for(layer)))[:14]
        others = [Form((3, SIDE, SIDE)), Form((SIDE,)), _TOKENS, _LABEL, _NUMBER, Form((LENGTH, LENGTH)), _NOTHING]
        others += [Form((LENGTH,), "ones"), Form((LENGTH, LENGTH), "tokens"), Form((LENGTH, 1))]
        others += [Form((SIDE, SIDE), has_batch=False)]  # the features of one whole graph's nodes
        self._choices = [
            list(dict.fromkeys([*_forms_named(name, annotation, of_layers), *of_layers, *others]))
            for name, annotation in names.items()
        ]
        settings = [(key, value) for layer in list(model.modules())[:4] for key, value in vars(layer).items()]
        settings = [(key, value[0] if isinstance(value, tuple) and value else value) for key, value in settings]
        sizes = [(key, value) for key, value in settings if type(value) is int and value > 0]
        self._sides = [
            *(n for key, n in sizes if re.search("(img|image|input)_?(size|shape)|resolution", key)),
            *_SIDES,
        ]
        self._lengths = [*_LENGTHS, *(n for key, n in sizes if re.search("len|window|steps|frames|points", key))]

    @property
    def furthest(self) -> tuple[int, list[Any], BaseException | None]:
        """The layers that ran, the values and the error of the best attempt."""
        guess = max(self._results, key=lambda each: self._results[each].progress)
        return self._results[guess].progress[0], self.values(guess), self._results[guess].error

    def values(self, guess: Guess) -> list[Any]:
        def value(form: Form) -> Any:
            if form.dimensions is None:
                return form.value
            if form.kind == "list":  # unlike a tensor, it stays on the CPU, as `pack_padded_sequence` needs
                return [guess.length] * BATCH
            tokens = min(1, self._largest_token), self._largest_token
            bounds = {"tokens": tokens, "ones": (1, 1), "true": (1, 1), "false": (0, 0), "lengths": (guess.length,) * 2}
            bounds["nodes"] = 0, BATCH - 1
            dtype = "float32" if form.kind == "real" else "bool" if form.kind in ("true", "false") else "int64"
            return MadeUpTensor((BATCH,) * form.has_batch + guess.shape_of(form), dtype, bounds.get(form.kind))

        return [*map(value, guess.forms)]

    def find(self, sample_shapes: Sequence[tuple[int, ...]]) -> list[Any] | None:
        """`sample_shapes` fixes the shapes of the first arguments."""
        for index, shape in enumerate(sample_shapes[: len(self._choices)]):
            self._choices[index] = list(dict.fromkeys(Form(shape, form.kind) for form in self._choices[index]))
        first = Guess(tuple(forms[0] for forms in self._choices), self._sides[0])
        first = replace(first, length=sample_shapes[0][0]) if sample_shapes and sample_shapes[0] else first
        order, fixed, end = count(), len(sample_shapes), time.thread_time() + _LONGEST_SECONDS
        met: Counter[Any] = Counter()
        queue: list[tuple[Any, int, Iterator[Guess]]] = [((), 0, iter([first]))]
        while queue and len(self._results) < _MOST_ATTEMPTS and time.thread_time() < end:
            guess = next(queue[0][2], None)
            if guess is None:
                heapq.heappop(queue)
            elif guess not in self._results and guess.forms[:fixed] == tuple(
                form for form, choices in zip(guess.forms[:fixed], self._choices, strict=False) if form in choices
            ):
                result = self._try(guess)
                if result.error is None and result.keeps_batch:
                    return self.values(self._cheaper(guess))
                accepted = sum(each.error is None for each in self._results.values())
                if accepted > 8:  # its output simply has no batch dimension
                    break
                # An error that was met before, but for its numbers, waits until the new ones have been followed up.
                met[kind := (result.progress, re.sub(r"\d+", "", str(result.error)))] += 1
                priority = (met[kind] > 1, *(-n for n in result.progress), 0)
                heapq.heappush(queue, (priority, next(order), self._changes(guess, result)))
        return next((self.values(guess) for guess, result in self._results.items() if result.error is None), None)

    def _cheaper(self, guess: Guess) -> Guess:
        """Halves a side that nothing in the model asked for, while the call is costly and the model accepts it."""
        is_free = guess.side == _SIDES[0] and any(SIDE in (form.dimensions or ()) for form in guess.forms)
        while is_free and guess.side > 8 and self._results[guess].products > _MOST_PRODUCTS:
            result = self._try(smaller := replace(guess, side=guess.side // 2))
            if result.error or not result.keeps_batch:
                break
            guess = smaller
        return guess

    def _try(self, guess: Guess) -> Result:
        ran: Counter[int] = Counter()

        def note(layer: Any, _: Any, output: Any) -> None:
            is_counted = isinstance(layer, nn.modules.conv._ConvNd) and torch.is_tensor(output) and not output.is_meta
            ran[id(layer)] += output.numel() * math.prod(layer.weight.shape[1:]) if is_counted else 0

        try:
            if any(math.prod(guess.shape_of(form)) > _MOST_ELEMENTS for form in guess.forms):
                raise ValueError("the input is too large to try")
            with nn.modules.module.register_module_forward_hook(note):
                outputs = [each for each in tensors_in(self._call(self.values(guess))) if each.is_floating_point()]
            if any(not each.is_meta and torch.isnan(each).any() for each in outputs):
                raise ValueError("the output has NaN")
            has_batch = (BATCH in each.shape[:2] or each.shape[:1] in ((), (BATCH * guess.length,)) for each in outputs)
            result = Result((len(ran),), None, not outputs or any(has_batch), ran.total())
        except Exception as error:
            places = [frame.f_lasti for frame, _ in traceback.walk_tb(error.__traceback__)]
            traceback.clear_frames(error.__traceback__)
            result = Result((len(ran), *places), error)
        self._results[guess] = result
        return result

    def _changes(self, guess: Guess, result: Result) -> Iterator[Guess]:
        used = {size for form in guess.forms for size in form.dimensions or ()}
        resized = [replace(guess, side=side) for side in self._sides if SIDE in used]
        resized += [replace(guess, length=length) for length in self._lengths if LENGTH in used]
        if result.progress[0]:
            yield from self._toward_the_wanted_size(guess, result, used)
            yield from resized[:4] if not result.mismatch else ()
        if result.mismatch:
            yield from _with_other_features(guess, *result.mismatch)
        for rank in range(max(map(len, self._choices), default=0)):
            for at, form in ((at, forms[rank]) for at, forms in enumerate(self._choices) if rank < len(forms)):
                yield guess.with_form(at, form)
                alike = (form if each == guess.forms[at] else each for each in guess.forms[at:])
                yield replace(guess, forms=(*guess.forms[:at], *alike))  # such as two images, or an LSTM's state
        yield from resized
        numbers = list(dict.fromkeys(int(number) for number in re.findall(r"\b\d{1,5}\b", str(result.error))))
        totals = [sum(map(int, sizes.split(","))) for sizes in re.findall(r"sizes=\[([\d, ]+)\]", str(result.error))]
        for got, wanted in permutations([number for number in (*totals, *numbers) if number][:6], 2):
            yield from _with_other_features(guess, got, wanted, exactly=True)

    def _toward_the_wanted_size(self, guess: Guess, result: Result, used: set[int]) -> Iterator[Guess]:
        """For a `Linear` after `flatten`, or a table of positions: the features grow with the input."""
        name, marker = ("side", SIDE) if SIDE in used else ("length", LENGTH)
        power = max((form.dimensions or ()).count(marker) for form in guess.forms) if marker in used else 0
        low, high, progress = 0, math.inf, result.progress
        while power and result.mismatch and result.progress >= progress and high - low > 1:
            (got, wanted), size = result.mismatch, getattr(guess, name)
            low, high = (size, high) if got < wanted else (low, size)
            size = min(max(round(size * (wanted / max(got, 1)) ** (1 / power)), low + 1), high - 1)
            usual = [each for each in self._sides if low < each < high and abs(each - size) <= size / 10]
            size = int(min(usual, key=lambda each: abs(each - size), default=size))
            guess = replace(guess, side=size) if marker == SIDE else replace(guess, length=size)
            yield guess
            result = self._results.get(guess, Result(()))
            if result.mismatch == (got, wanted) and abs(size - (low or high)) > size / 2:
                return  # the size makes no difference
        if high - low == 1:  # no square fits, but an image that is almost square may
            tall = (form.dimensions and form.dimensions[-2:] == (SIDE, SIDE) for form in guess.forms)
            for at in compress(count(), tall):
                yield guess.with_form(at, Form((*guess.shape_of(guess.forms[at])[:-2], low + 1, low)))


def _with_other_features(guess: Guess, got: int, wanted: int, exactly: bool = False) -> Iterator[Guess]:
    """Where inputs are joined before a layer, one of them has to make up the difference."""
    for index, form in enumerate(guess.forms):
        for at, size in enumerate(guess.shape_of(form)):
            sizes = form.dimensions or ()
            if size == got and sizes[at] < 0:
                yield replace(guess, side=wanted) if sizes[at] == SIDE else replace(guess, length=wanted)
            for new in (size + wanted - got, size * wanted // max(got, 1)) if size == got or not exactly else ():
                if new > 0 and (sizes[at] != SIDE or size == got):
                    yield guess.with_form(index, replace(form, dimensions=(*sizes[:at], new, *sizes[at + 1 :])))
    if not exactly and len(guess.forms) > 1 and wanted % len(guess.forms) == 0 and got > wanted:
        yield replace(guess, forms=(Form((wanted // len(guess.forms),)),) * len(guess.forms))


def _forms_for(layer: Any) -> list[Form]:
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        return [_TOKENS]
    if isinstance(layer, nn.RNNCellBase):
        return [Form((layer.input_size,)), Form((layer.hidden_size,)), Form((LENGTH, layer.input_size))]
    if isinstance(layer, nn.modules.conv._ConvNd):
        channels, sides = layer.in_channels or 3, (SIDE,) * len(layer.kernel_size)
        if len(sides) == 3:
            return [Form((channels, LENGTH, SIDE, SIDE)), Form((channels, *sides))]
        latent = [Form((channels, *(1,) * len(sides)))] if layer.transposed else []
        others = [Form((LENGTH, channels, *sides))] * (len(sides) == 2) + [Form((*sides, channels))]  # video; NHWC
        return [*latent, Form((channels, *sides)), *others, *[Form(sides)] * (channels == 1)]
    for name in ("in_features", "input_size", "embed_dim", "normalized_shape", "num_features"):
        size = vars(layer).get(name) if type(layer).__module__.startswith("torch.") or name == "in_features" else None
        if isinstance(size := size[-1] if isinstance(size, tuple) else size, int) and size:
            forms = [Form((size,)), Form((LENGTH, size))]
            return forms if name in ("in_features", "num_features") else forms[::-1]
    matrices = (each for each in layer.parameters(recurse=False) if not nn.parameter.is_lazy(each) and each.dim() == 2)
    return [Form((size,)) for each in matrices for size in each.shape]


def _forms_named(name: str, annotation: Any, of_layers: list[Form]) -> list[Form]:
    if annotation in (int, float, bool, "int", "float", "bool"):
        return [Form(None, value=1)]
    found = next((forms for pattern, forms in _BY_NAME.items() if re.fullmatch(pattern, name.lower())), [])
    if _TOKENS in of_layers and (
        re.search("ids|token|idx|text|src|tgt|trg|word|caption", name) or "Long" in str(annotation)
    ):
        return [*found, _TOKENS]
    images = [form for form in of_layers if SIDE in (form.dimensions or ())]
    return [*found, *(images if re.search("im(g|age)|pixel|video|frame", name) else ())]
