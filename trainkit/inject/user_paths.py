"""Turns paths in a trial's copy back into the user's own paths. It runs on Python 3.7."""

from __future__ import annotations

import io
import os
import pickle
import re
from functools import lru_cache
from typing import Any

STORE = "trainkit-store"  # the folder of a run that holds its copies, each of which starts at the file system's root
_temporary_folders: set[str] = set()


def register(store: str) -> None:
    """`store` lies in a run's folder, which lies in the temporary folder."""
    _temporary_folders.add(os.path.dirname(os.path.dirname(store)))


def in_text(text: str) -> str:
    if STORE not in text or not _temporary_folders:
        return text
    pattern = _copy_roots(frozenset(_temporary_folders))
    return pattern.sub(lambda found: f"{found['drive']}:" if os.name == "nt" else "", text)


def in_record(record: Any) -> Any:
    """The same plain data, with the user's paths in all of its strings."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> str | None:
            return in_text(value) if type(value) is str and STORE in value else None

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, text: Any) -> Any:
            return text

    file = io.BytesIO()
    Pickler(file).dump(record)
    return Unpickler(io.BytesIO(file.getvalue())).load()


@lru_cache(maxsize=1)
def _copy_roots(folders: frozenset[str]) -> re.Pattern[str]:
    start, slash = "|".join(map(re.escape, folders)), r"[\\/]"
    drive = rf"{slash}(?P<drive>\w)" if os.name == "nt" else ""
    return re.compile(rf"(?:{start}){slash}?[\w-]+{slash}{STORE}{slash}(?:copy-\d+|caches)(?![\w.-]){drive}")
