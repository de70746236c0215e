"""The DataLoader settings that people try against memory growth."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from trainkit.errors import BadInput, require_choice
from trainkit.host_memory.records import LoaderSettings


@dataclass(frozen=True)
class Remedy:
    label: str
    settings: dict[str, Any]
    changes: Callable[[LoaderSettings], bool]  # whether a loader with workers does not have these settings already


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


def applicable(names: list[str], loaders: list[LoaderSettings]) -> list[str]:
    return [name for name in names if any(loader.workers and REMEDIES[name].changes(loader) for loader in loaders)]
