"""Compares each rank's gradients with the mean of what plain autograd gives on every rank's data."""

import math
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from statistics import median

from trainkit.gradients.records import Fingerprint, Sketch
from trainkit.gradients.trial import Trial

# Relative errors that rounding can explain. GPUs may round float32 products to TF32.
FULL_PRECISION, GPU_PRECISION, HALF_PRECISION = 1e-3, 1e-2, 5e-2
_RANKS_AGREE = 1e-9  # an all-reduce leaves every rank with the same bits
_NEIGHBOURS_SHARE = 0.2
_MARGIN = 4
_RUNS_FOR_NOISE = 6  # two runs of a noisy job can be close by chance
_SAME_STATE = 1e-6  # other hardware may round an optimizer's update differently
_SUDDEN = 30  # times the error of the step before; an optimizer magnifies rounding more slowly than that
_PARALLEL = 0.999  # the cosine between two gradients that differ only in scale


@dataclass
class Comparison:
    """Each dict maps a parameter to its largest relative error."""

    tolerance: float
    steps: int = 0
    drifting: dict[str, float] = field(default_factory=dict)  # the ranks disagree with each other
    missing: dict[str, float] = field(default_factory=dict)  # the reference has a gradient, and the trial none
    wrong: dict[str, float] = field(default_factory=dict)  # the ranks agree, on something else
    weights_apart: list[str] = field(default_factory=list)  # between ranks
    buffers_apart: list[str] = field(default_factory=list)  # likewise, which matters only if training reads them
    skipped_step: int | None = None  # where one rank's optimizer steps after more backward passes than another's
    first_bad_step: int | None = None
    largest_error: float = 0.0
    doubt: str = ""  # why agreement would prove nothing, or disagreement is not the trial's fault

    @property
    def differs(self) -> bool:
        return bool(self.drifting or self.missing or self.wrong or self.weights_apart)

    @property
    def is_wrong_on_all(self) -> bool:
        """Whether the ranks agree with each other, and not with the reference."""
        return bool(self.missing or self.wrong) and not self.drifting

    @property
    def least_noise(self) -> float:
        """A reference whose runs differ by less than this repeats itself."""
        return self.tolerance / 3

    @property
    def could_be_rounding(self) -> bool:
        """Rounding has no hard bound, so a difference needs a margin or a known cause to count as a fault."""
        return (
            not (self.drifting or self.missing or self.weights_apart) and self.largest_error < _MARGIN * self.tolerance
        )


@dataclass(frozen=True)
class _Expected:
    values: list[float]
    scale: float  # what an error is measured against


def compare(trial: Trial, reference: Trial | None, most_steps: float = math.inf) -> Comparison:
    """Steps that the reference did not run are still checked for ranks that disagree."""
    result = Comparison(tolerance_for(reference or trial))
    result.steps = int(min(trial.steps_done, reference.steps_done, most_steps)) if reference else 0
    any_gradient = False
    for index in range(trial.steps_done):
        if not _compare_state(result, trial, index):
            result.steps = min(result.steps, index)
            break
        ranks, before = _gradients(trial, index), result.largest_error
        expected = _expected(reference, index) if reference and index < result.steps else {}
        if not result.differs and _grew_gradually(ranks, expected, before, result.tolerance):
            result.steps, expected = index, {}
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
    if reference and trial.complete and not reference.complete and not any(log.joined for log in trial.logs):
        crash = reference.crash
        how = f"raised `{crash.type}: {crash.message:.150}`" if crash else "did not finish"
        result.doubt = f"the ranks agree with each other, but the run without DDP's reducer or checkpointing {how}"
    elif result.steps and not any_gradient:
        result.doubt = "every gradient is zero even without DDP, so there was nothing to compare"
    return result


def _compare_state(result: Comparison, trial: Trial, index: int) -> bool:
    """Returns whether the ranks' steps still correspond."""
    first, *others = (log.steps[index] for log in trial.logs)
    was_fine = not result.differs
    if was_fine and any(step.exchanges != first.exchanges for step in others):
        result.skipped_step = result.first_bad_step = index
        result.weights_apart = list(first.gradients or first.weights) or ["the weights"]
        return False
    result.weights_apart = result.weights_apart or _apart(first.weights, [step.weights for step in others])
    result.buffers_apart = result.buffers_apart or _apart(first.buffers, [step.buffers for step in others])
    if was_fine and result.weights_apart:
        result.first_bad_step = index
    return True


def _apart(first: dict[str, Fingerprint], others: list[dict[str, Fingerprint]]) -> list[str]:
    return [name for name, own in first.items() if any(name in o and not are_same(own, o[name]) for o in others)]


def are_same(one: Fingerprint, other: Fingerprint) -> bool:
    return one.shape == other.shape and not math.dist(one[1:], other[1:]) > _SAME_STATE * one.length


def _grew_gradually(
    ranks: list[dict[str, Sketch]], expected: dict[str, _Expected], before: float, limit: float
) -> bool:
    """A script's optimizer feeds rounding back into the weights, until two right runs no longer match."""
    error = max((_error(ranks[0].get(name), want) for name, want in expected.items()), default=0.0)
    return limit < error < _SUDDEN * before


def turned_and_scaled(trial: Trial, reference: Trial) -> tuple[list[str], dict[str, float]]:
    """At the first step that differs: the gradients that point elsewhere, worst first, and the others' factors."""
    limit = tolerance_for(reference)
    for index in range(min(trial.steps_done, reference.steps_done)):
        got, cosines, factors = _gradients(trial, index)[0], {}, {}
        for name, want in _expected(reference, index).items():
            length, wanted = _length(got.get(name)), math.hypot(*want.values)
            if math.isfinite(wanted) and _error(got.get(name), want) > limit:
                product = sum(a * b for a, b in zip(got[name].values, want.values, strict=True)) if length else 0.0
                cosines[name] = product / (length * wanted) if length and wanted else -2.0
                factors[name] = length / wanted if wanted else math.inf
        if cosines:
            turned = sorted((name for name in cosines if cosines[name] < _PARALLEL), key=cosines.__getitem__)
            return turned, {name: factor for name, factor in factors.items() if name not in turned}
    return [], {}


def noise_between(reference: Trial, again: Trial) -> list[float]:
    """For each step, the largest relative difference between two runs of the reference."""
    noise = []
    for index in range(min(reference.steps_done, again.steps_done, reference.plan.steps)):
        first, second = _expected(reference, index), _expected(again, index)
        finite = (name for name, want in first.items() if math.isfinite(want.scale))
        errors = (_error(Sketch(0, second[name].values), first[name]) for name in finite)
        noise.append(max(errors, default=0.0) if first.keys() == second.keys() else math.inf)
    return noise


def needs_another_run(noises: list[list[float]], trial: Trial, reference: Trial) -> bool:
    """One run shows that the reference repeats itself. If it does not, a difference must stand out from several."""
    if not 0 < len(noises) < _RUNS_FOR_NOISE:
        return not noises
    result = compare_despite(noises, trial, reference)
    step = result.first_bad_step or 0
    return result.differs and step < len(noises[-1]) and _largest(noises)[step] >= result.least_noise


def _largest(noises: list[list[float]]) -> list[float]:
    return [max(at_step) for at_step in zip_longest(*noises, fillvalue=0.0)]


def compare_despite(noises: list[list[float]], trial: Trial, reference: Trial) -> Comparison:
    """A difference counts if it is far above the reference's own noise. Otherwise the noisy steps are left out."""
    result, noise = compare(trial, reference), _largest(noises)
    step = result.first_bad_step or 0
    if step < len(noise):
        errors = (
            _error(_gradients(trial, step)[0].get(name), want) for name, want in _expected(reference, step).items()
        )
        if noise[step] < result.least_noise or max(errors, default=0.0) > _MARGIN * noise[step]:
            return result
    result = compare(trial, reference, most_steps=step)
    if not step:
        result.doubt = "two runs with the same seeds give different gradients even without DDP"
    return result


def tolerance_for(reference: Trial) -> float:
    if any(trace.low_precision for trace in reference.traces()):
        return HALF_PRECISION
    return GPU_PRECISION if reference.device == "cuda" else FULL_PRECISION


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
