"""Lets the trials of a run download a file once, and leaves the user's caches as they are. It runs on Python 3.7."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress

from trainkit.inject import user_paths
from trainkit.inject.sandbox import copies, kernel_rules
from trainkit.inject.sandbox.copies import Allowance, Copy
from trainkit.inject.sandbox.settings import Sandbox, TrialEvent

_CACHE_VARIABLE = re.compile(r"(HF|TORCH|KERAS|XDG_CONFIG)_HOME|TORCH_EXTENSIONS_DIR|\w+_CACHE(_DIR|_HOME|_PATH)?")
_USUAL_CACHES = {"XDG_CACHE_HOME": ".cache", "XDG_CONFIG_HOME": ".config", "TRITON_CACHE_DIR": ".triton/cache"}
_CACHE_ALLOWANCE = Allowance(300, 1000, 4 << 20, 1 << 20)
_FEW_FILES = 5  # a new folder with no more, and no download, holds a run's settings and logs
_MOST_COMPRESSION = 20
UNKNOWN_SIZE = "?"  # another program was given a URL
_MOST_COPIED_FILES, _LARGEST_COPIED_FILE = 1000, 1 << 20


def caches(store: str) -> Copy:
    """One copy serves every trial and rank of a run, since libraries lock their caches."""
    allowance = _CACHE_ALLOWANCE if kernel_rules.mechanism() else copies.WITHOUT_KERNEL_RULES._replace(file_bytes=0)
    return Copy(os.path.join(store, "caches"), allowance)


def cache_variables(store: str, env: Mapping[str, str]) -> dict[str, str]:
    """Puts the caches of `env` into the run's copy of them, and returns the variables that lead there."""
    copy, home = caches(store), os.path.expanduser("~")
    paths = {name: os.path.join(home, usual) for name, usual in _USUAL_CACHES.items()}
    paths.update((name, os.path.expanduser(path)) for name, path in env.items() if _CACHE_VARIABLE.fullmatch(name))
    variables = {name: copy.place_of(path) for name, path in paths.items() if os.path.isabs(path)}
    for place in variables.values():
        with suppress(OSError):
            if not os.path.lexists(place) or copy.original_of(place) or os.path.realpath(place) != place:
                copy.add(user_paths.in_text(place))
                copy.writable(place)
    # Native code writes deep inside these two, so they start empty.
    return dict(variables, HF_XET_CACHE=f"{store}/xet", TORCHINDUCTOR_CACHE_DIR=f"{store}/torchinductor_cache")


def keep(sandbox: Sandbox, unless_trained: bool = False) -> bool:
    """Once in a run, keep what a trial that downloaded something has made before its training began.

    That is more than the downloads, since a job that finds its archive takes it for granted that it was unpacked.
    A folder for the run's logs is left out, since a job may refuse to start if that exists. Returns whether
    anything was kept.
    """
    sizes, root = sandbox.recorded(TrialEvent.DOWNLOAD), sandbox.copy.root
    if not sizes or (unless_trained and sandbox.recorded(TrialEvent.TRAINING)):
        return False
    kept = os.path.join(sandbox.store, "downloads")
    try:
        os.mkdir(kept)
    except FileExistsError:
        return False
    new = {top: [os.lstat(path).st_size for path in _files_in(top)] for top in _new_in(root)}
    fetched = {top: sum(size for size in found if str(size) in sizes) for top, found in new.items()}
    unpacked = float("inf") if UNKNOWN_SIZE in sizes else _MOST_COMPRESSION * sum(fetched.values())
    for top, found in new.items() if unpacked else ():
        is_large = len(found) > _FEW_FILES or (UNKNOWN_SIZE in sizes and sum(found) > _LARGEST_COPIED_FILE)
        if fetched[top] or not os.path.isdir(top) or (is_large and sum(found) <= unpacked):
            _duplicate(top, kept + top[len(root) :])
    return bool(os.listdir(kept))


def restore(sandbox: Sandbox) -> None:
    kept, copy = os.path.join(sandbox.store, "downloads"), sandbox.copy
    for top in _new_in(kept, copy.root) if os.path.isdir(kept) else ():
        _duplicate(top, copy.writable(copy.root + top[len(kept) :], follow=False))


def _new_in(folder: str, named_as: str = "") -> Iterator[str]:
    """The files and folders of a copy that the user does not have."""
    for entry in list(os.scandir(folder)):
        name = os.path.join(named_as or folder, entry.name)
        if not os.path.lexists(user_paths.in_text(name)):
            yield entry.path
        elif entry.is_dir(follow_symlinks=False):
            yield from _new_in(entry.path, name)


def _files_in(path: str) -> list[str]:
    if os.path.islink(path) or not os.path.isdir(path):
        return [path]
    return [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names]


def _duplicate(source: str, destination: str) -> None:
    """Small files are copied, since the job may still have them open."""
    files_left = _MOST_COPIED_FILES

    def place(original: str, new: str) -> None:
        nonlocal files_left
        files_left -= 1
        if files_left < 0 or os.path.getsize(original) > _LARGEST_COPIED_FILE:
            with suppress(OSError):
                return os.link(original, new)
        shutil.copy2(original, new)

    os.makedirs(os.path.dirname(destination), exist_ok=True)
    with suppress(FileExistsError, shutil.Error):  # a pipe or a socket is left out
        if os.path.islink(source):
            os.symlink(os.readlink(source), destination)
        elif os.path.isdir(source):
            shutil.copytree(source, destination, symlinks=True, copy_function=place)
        elif not os.path.lexists(destination):
            place(source, destination)
