"""Finds the code that a short run reaches too rarely to show a leak, and edits the source so that it runs often.

Such code is under a condition like `if step % 500 == 0`, or comes after a long stream of data.
"""

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import PurePath

from trainkit.host_memory.diagnosis.code import Code, Site
from trainkit.host_memory.diagnosis.growth import LEAST_LEAK_PER_STEP, Cause, Process
from trainkit.host_memory.diagnosis.syntax import last_name, number_of
from trainkit.host_memory.diagnosis.verdict import Diagnosis
from trainkit.host_memory.following import Watched
from trainkit.host_memory.records import SHORT_PERIOD, Holder
from trainkit.inject.edits import replaced
from trainkit.inject.frames import is_user_file

_ENOUGH_RUNS = 3
_ONLY_BYTES = ("growing-collection", "growing-cache", "pinned-views")  # the other findings matter at any rate
_COUNTER = re.compile(r"step|iter|epoch|batch_[in]|idx|update|episode|count|every|interval|freq|\b(i|it|t|n)\b", re.I)
_KEEPS_NOTHING = re.compile(r"print|info|debug|format|item|len|round|time|save|state_dict|add_scalar|step|zero_grad")
_VALIDATION_SETTINGS = re.compile(r"eval_steps|val_check_interval|check_val_every_n_epoch")  # Trainer and Lightning


@dataclass(frozen=True)
class Period:
    """A test such as `step % 500 == 0`."""

    site: Site
    steps: int | None  # its length, if that is known and is counted in steps
    shortened: str  # the same test with a short period


@dataclass(frozen=True)
class RareCode:
    """What a run that found no fault has not covered."""

    first: Watched
    diagnosis: Diagnosis

    @property
    def description(self) -> str:
        """Empty if there is no such code."""
        first, recording = self.first, self.diagnosis.recording
        if not recording.start or (first.record and first.record.succeeded and not first.skip_after):
            return ""
        if period := next(self._periods(recording.sources), None):
            return f"the periodic code in {PurePath(period.site.file).name}, line {period.site.node.lineno}"
        has_setting = any(_VALIDATION_SETTINGS.search(text) for text in recording.sources.values())
        if has_setting and Process(recording.main, recording).validations < 2:
            return "the periodic validation"
        is_stream = recording.loaders and not (recording.start.epoch_steps or recording.epochs or first.program.loop)
        return "the code after the stream of data" if is_stream else ""

    def shortened(self, sources: Mapping[str, str]) -> dict[str, str]:
        """The files that have long periods, with short ones instead. Every line keeps its number."""
        tests: dict[str, list[tuple[ast.expr, str]]] = {}
        for period in self._periods(sources):
            node = period.site.node
            line_breaks = "\n" * (node.end_lineno - node.lineno)
            tests.setdefault(period.site.file, []).append((node, f"({period.shortened}{line_breaks})"))
        return {file: replaced(sources[file], replacements) for file, replacements in tests.items()}

    def new_growth(self, diagnosis: Diagnosis) -> Diagnosis:
        """Keep only the growth that comes from running this code. Its rate is not that of the real job."""
        causes = [replace(cause, bytes_per_step=None, phase=None) for cause in diagnosis.causes if self._counts(cause)]
        if causes:
            return replace(diagnosis, causes=causes, growth=causes[0].growth)
        for each in diagnosis.harmless:
            if each.course == "steady" and self._is_new(each.holder) and self._is_fast(each.bytes_per_step):
                return replace(diagnosis, causes=[], growth="undecided", doubt=f"`{each.holder.label}` still grows")
        return replace(diagnosis, causes=[], growth="flat")

    def _counts(self, cause: Cause) -> bool:
        if cause.holder and not self._is_new(cause.holder):
            return False
        if cause.growth == "bounded":  # any other limit depends on the length of an epoch, which was shortened
            return cause.cap is not None
        return cause.mechanism not in _ONLY_BYTES or self._is_fast(cause.bytes_per_step or 0)

    def _is_new(self, holder: Holder) -> bool:
        """False if the first run has already measured its growth."""
        known = [each.holder for each in self.diagnosis.harmless if each.course == "steady" and each.additions >= 2]
        known += [cause.holder for cause in self.diagnosis.causes if cause.holder]
        return all(other.path != holder.path for other in known)

    def _is_fast(self, bytes_per_step: float) -> bool:
        """Whether this rate could still be a leak with the job's own periods."""
        periods = self._periods(self.diagnosis.recording.sources)
        shortest = min((period.steps or SHORT_PERIOD for period in periods), default=SHORT_PERIOD)
        return bytes_per_step * SHORT_PERIOD / shortest >= LEAST_LEAK_PER_STEP

    def _periods(self, sources: Mapping[str, str]) -> Iterator[Period]:
        recording = self.diagnosis.recording
        last = recording.main.scans[-1]
        steps = self.first.skip_after or last.step - last.validation_steps
        for site in sorted(Code(dict(sources)).conditions(), key=lambda site: len(PurePath(site.file).parts)):
            if not (is_user_file(site.file) and _may_keep_memory(site.node)):
                continue
            for test, remainder in _remainders(site.node.test):
                counter = ast.unparse(remainder.left)
                in_epochs = "epoch" in counter.lower() and not re.search("step|iter", counter)
                length = number_of(remainder.right, site.owner, last.numbers)
                if length is None or length * _ENOUGH_RUNS > (len(recording.epochs) if in_epochs else steps):
                    is_due = isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Eq)
                    shortened = f"({counter}) % {1 if in_epochs else SHORT_PERIOD} {'==' if is_due else '!='} 0"
                    yield Period(replace(site, node=test), None if in_epochs else length, shortened)


def _remainders(test: ast.expr) -> Iterator[tuple[ast.expr, ast.BinOp]]:
    """The parts of a condition that test the remainder of a counter, each with that remainder."""
    match test:
        case ast.BoolOp(values=parts):
            yield from (found for part in parts for found in _remainders(part))
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            yield from _remainders(operand)
        case ast.Compare(left=ast.BinOp() as left, ops=[ast.Eq() | ast.NotEq()]):
            yield from ((test, remainder) for _, remainder in _remainders(left))
        case ast.BinOp(op=ast.Mod()) if _COUNTER.search(ast.unparse(test)):
            yield test, test


def _may_keep_memory(statement: ast.If) -> bool:
    """False if it only prints, saves or takes an optimizer step."""
    for node in (node for part in (*statement.body, *statement.orelse) for node in ast.walk(part)):
        if isinstance(node, ast.Call) and not _KEEPS_NOTHING.fullmatch(last_name(node.func)):
            return True
        stores_an_item = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
        if stores_an_item or isinstance(node, ast.AugAssign | ast.Continue | ast.Return):
            return True
    return False
