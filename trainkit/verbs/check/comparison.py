"""Compares each rank's gradients with the mean of what plain autograd gives on every rank's data."""

import math
from dataclasses import dataclass, field
from itertools import chain
from statistics import median

from trainkit.observers.ddp.records import Sketch
from trainkit.verbs.check.trial import Trial

# Relative errors that rounding can explain. GPUs may round float32 products to TF32.
FULL_PRECISION, GPU_PRECISION, HALF_PRECISION = 1e-3, 1e-2, 5e-2
_RANKS_AGREE = 1e-9  # an all-reduce leaves every rank with the same bits
_NEIGHBOURS_SHARE = 0.2
_MARGIN = 4


@dataclass
class Comparison:
    """Each dict maps a parameter to its largest relative error."""

    tolerance: float
    steps: int = 0
    drifting: dict[str, float] = field(default_factory=dict)  # the ranks disagree with each other
    missing: dict[str, float] = field(default_factory=dict)  # the reference has a gradient, and the trial none
    wrong: dict[str, float] = field(default_factory=dict)  # the ranks agree, on something else
    first_bad_step: int | None = None
    largest_error: float = 0.0
    doubt: str = ""  # why agreement would prove nothing, or disagreement is not the trial's fault

    @property
    def differs(self) -> bool:
        return bool(self.drifting or self.missing or self.wrong)

    @property
    def could_be_rounding(self) -> bool:
        """Rounding has no hard bound, so a difference needs a margin or a known cause to count as a fault."""
        return not self.drifting and not self.missing and self.largest_error < _MARGIN * self.tolerance


@dataclass(frozen=True)
class _Expected:
    values: list[float]
    scale: float  # what an error is measured against


def compare(trial: Trial, reference: Trial) -> Comparison:
    """Steps that the reference did not finish are still checked for ranks that disagree."""
    result = Comparison(tolerance_for(reference), steps=min(trial.steps_done, reference.steps_done))
    any_gradient = False
    for index in range(trial.steps_done):
        ranks = _gradients(trial, index)
        expected = _expected(reference, index) if index < result.steps else {}
        any_gradient |= any(any(want.values) for want in expected.values())
        for name in dict.fromkeys(chain(expected, *ranks)):
            got = [gradients.get(name) for gradients in ranks]
            want = expected.get(name)
            if want and not all(map(math.isfinite, want.values)):
                result.doubt = result.doubt or f"`{name}` has NaN or infinite gradients even without DDP"
                continue
            spread = max(_distance(got[0], other) for other in got) / max(*map(_length, got), math.ulp(0))
            error = 0.0
            if index < result.steps:
                error = max(_error(sketch, want) for sketch in got)
                result.largest_error = max(result.largest_error, error)
            if spread > _RANKS_AGREE:
                _note(result, result.drifting, name, spread, index)
            elif want and any(want.values) and not any(got):
                _note(result, result.missing, name, 1.0, index)
            elif error > result.tolerance:
                _note(result, result.wrong, name, error, index)
    if result.steps and not any_gradient:
        result.doubt = "every gradient is zero even without DDP, so there was nothing to compare"
    return result


def repeats(reference: Trial, again: Trial) -> bool:
    """Whether two runs of the reference gave the same gradients, well within the tolerance."""
    if again.steps_done != reference.steps_done:
        return False
    limit = tolerance_for(reference) / 3
    for index in range(reference.steps_done):
        first, second = _expected(reference, index), _expected(again, index)
        if first.keys() != second.keys():
            return False
        finite = (name for name, want in first.items() if math.isfinite(want.scale))
        if any(_error(Sketch(0, second[name].values), first[name]) > limit for name in finite):
            return False
    return True


def tolerance_for(reference: Trial) -> float:
    if any(trace.low_precision for trace in reference.traces()):
        return HALF_PRECISION
    return GPU_PRECISION if reference.setup and reference.setup.device == "cuda" else FULL_PRECISION


def _gradients(trial: Trial, index: int) -> list[dict[str, Sketch]]:
    return [log.steps[index].gradients or {} for log in trial.logs]


def _expected(reference: Trial, index: int) -> dict[str, _Expected]:
    ranks = _gradients(reference, index)
    means: dict[str, list[float]] = {}
    typical: dict[str, float] = {}  # the size of one element, before the ranks' gradients cancel
    sizes = {name: max(sketch.size, 1) for gradients in ranks for name, sketch in gradients.items()}
    for name, size in sizes.items():
        sketches = [gradients[name] for gradients in ranks if name in gradients]
        means[name] = [sum(column) / len(ranks) for column in zip(*(s.values for s in sketches), strict=True)]
        typical[name] = sum(map(_length, sketches)) / len(ranks) / math.sqrt(size)
    # A gradient that is zero on paper, like a bias's before BatchNorm, is all rounding: its neighbours set the scale.
    finite = {name: value for name, value in typical.items() if math.isfinite(value)}
    overall = median(finite.values()) if finite else 0.0
    by_module: dict[str, float] = {}
    for name, value in finite.items():
        by_module[_module(name)] = max(by_module.get(_module(name), overall), value)
    floors = {name: _NEIGHBOURS_SHARE * by_module.get(_module(name), 0.0) for name in sizes}
    return {name: _Expected(means[name], max(typical[name], floors[name]) * math.sqrt(sizes[name])) for name in sizes}


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _length(sketch: Sketch | None) -> float:
    return math.hypot(*sketch.values) if sketch else 0.0


def _distance(one: Sketch | None, other: Sketch | None) -> float:
    if one and other and len(one.values) == len(other.values):
        return math.dist(one.values, other.values)
    return max(_length(one), _length(other))


def _error(got: Sketch | None, want: _Expected | None) -> float:
    if want is None:
        return 1.0 if _length(got) else 0.0
    distance = _distance(got, Sketch(0, want.values))
    if not math.isfinite(distance):
        return 1.0
    return distance / want.scale if want.scale else float(distance > 0)


def _note(result: Comparison, errors: dict[str, float], name: str, error: float, step: int) -> None:
    errors[name] = max(errors.get(name, 0.0), error)
    if result.first_bad_step is None:
        result.first_bad_step = step
