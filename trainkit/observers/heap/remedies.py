"""The DataLoader settings that people try against memory growth, and whether one helped."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from trainkit.errors import BadInput, require_choice
from trainkit.observers.heap.records import Loader
from trainkit.report import Fix, Report
from trainkit.units import format_bytes


@dataclass(frozen=True)
class Remedy:
    label: str
    settings: dict[str, Any]
    changes: Callable[[Loader], bool]  # whether a loader with workers does not have these settings already


REMEDIES = {
    "no-workers": Remedy(
        "num_workers=0",
        {
            "multiprocessing_context": None,
            "num_workers": 0,
            "persistent_workers": False,
            "prefetch_factor": None,
            "timeout": 0,
        },
        lambda loader: True,
    ),
    "persistent-on": Remedy(
        "persistent_workers=True", {"persistent_workers": True}, lambda loader: not loader.persistent
    ),
    "persistent-off": Remedy(
        "persistent_workers=False", {"persistent_workers": False}, lambda loader: loader.persistent
    ),
    "spawn": Remedy(
        'multiprocessing_context="spawn"', {"multiprocessing_context": "spawn"}, lambda loader: loader.forks
    ),
    "smaller-prefetch": Remedy("prefetch_factor=1", {"prefetch_factor": 1}, lambda loader: loader.prefetch != 1),
}
_BETTER_THAN = {"leak": ("bounded", "flat"), "undecided": ("flat",)}


def chosen(remedies: object) -> list[str]:
    """The names meant by `watch`'s argument: True for all, or one name, or several."""
    if isinstance(remedies, bool):
        return list(REMEDIES) if remedies else []
    if not isinstance(remedies, Iterable):
        raise BadInput(f"remedies must be True or a list of names, not {remedies!r:.80}")
    names = [remedies] if isinstance(remedies, str) else list(remedies)
    for name in names:
        require_choice("each of remedies", name, REMEDIES)
    return list(dict.fromkeys(names))


def applicable(names: list[str], loaders: list[Loader]) -> list[str]:
    return [name for name in names if any(loader.workers and REMEDIES[name].changes(loader) for loader in loaders)]


def as_fix(name: str, before: Report, after: Report) -> Fix:
    """A remedy works if it ends a leak or halves the growth. A flat curve that is higher is no cure."""
    facts = {key: after.facts[key] for key in ("growth", "peak_total_bytes", "seconds")}
    fix = Fix(name, "untested", f"Set `{REMEDIES[name].label}`.", facts=facts)
    was, now = before.facts["peak_total_bytes"], after.facts["peak_total_bytes"]
    if after.facts["steps"] < before.facts["steps"]:
        failed = next((finding for finding in after.findings if "growth" not in finding.facts), None)
        fix.outcome = "fails" if failed else "untested"
        fix.detail = failed.headline if failed else f"It got through only {after.facts['steps']:,} steps."
        return fix
    growth, same_cause = after.facts["growth"], before.findings and after.findings
    ends_growth = growth in _BETTER_THAN.get(before.facts["growth"], ())
    fix.detail = {"leak": "Still leaks", "undecided": "Undecided"}.get(growth, growth.capitalize())
    if was is None or now is None:
        fix.outcome = "works" if ends_growth else "fails" if growth == "leak" else "untested"
        fix.detail += ". The totals cannot be compared without PSS."
        return fix
    is_larger = now > 1.1 * was
    fix.outcome = (
        "works"
        if growth in ("flat", "bounded")
        and not is_larger
        and (ends_growth or now < was - before.facts["gained_bytes"] / 2)
        else "fails"
    )
    if is_larger and growth != "leak":
        fix.detail += ", but larger"
    fix.detail += f": a peak of {format_bytes(now)} against {format_bytes(was)}."
    if fix.outcome == "works" and same_cause and before.findings[0].id == after.findings[0].id:
        fix.detail += " It limits the damage, and the cause is still there."
    return fix
