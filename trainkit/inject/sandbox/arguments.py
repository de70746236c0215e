"""Gives a program the paths of the trial's copy in place of the user's. It runs on Python 3.7."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence

from trainkit.inject import user_paths
from trainkit.inject.sandbox import copies

_SCRIPTS = (".py", ".sh")
_PATH_IN_SHELL_TEXT = re.compile(r"""(?<![^\s="'>])/[^\s"'`$;&|<>:,()*?]+""")  # mkdir -p "/data/out" > /tmp/log


def path_in(word: str) -> str:
    """What may be a path in `PATH`, `--output=PATH` or `trainer.root=PATH`."""
    return word if os.path.isabs(word) or os.path.lexists(word) else word.partition("=")[2] or word


def is_movable(path: str) -> bool:
    """False for a relative path, for text such as `/api/v1`, for a device, and for an installed program."""
    drive, rest = os.path.splitdrive(path)
    top = drive + os.sep + rest.replace(os.sep, "/").lstrip("/").partition("/")[0]
    if not os.path.isabs(path) or user_paths.STORE in path or copies.is_system(path) or os.pathsep + os.sep in rest:
        return False
    is_program = os.path.isfile(path) and os.access(path, os.X_OK) and not path.endswith(_SCRIPTS)
    return os.path.isdir(top) and os.path.dirname(top) != top and not (is_program and "bin" in path.split(os.sep))


def folder_named_by(word: str) -> str | None:
    """The folder that a command's word asks to be copied: the folder itself, or the one around a script."""
    path = path_in(word)
    if os.path.isabs(path) and not is_movable(path):
        return None
    if os.path.isfile(path) and path.endswith(_SCRIPTS):
        return os.path.dirname(os.path.abspath(path))
    return os.path.abspath(path) if os.path.isdir(path) else None


def moved(words: Sequence[str], move: Callable[[str], str]) -> list[str]:
    """With `move(path)` for each absolute path, also in the text that a shell is given after `-c`."""
    result = []
    for before, word in zip(["", *words], words):  # noqa: B905
        path = path_in(word)
        if re.fullmatch(r"-[a-z]*c", before) and words[0].endswith("sh"):
            result.append(moved_in_text(word, move))
        else:
            result.append(word[: len(word) - len(path)] + move(path) if is_movable(path) else word)
    return result


def moved_in_text(text: str, move: Callable[[str], str]) -> str:
    return _PATH_IN_SHELL_TEXT.sub(lambda found: move(found[0]) if is_movable(found[0]) else found[0], text)
