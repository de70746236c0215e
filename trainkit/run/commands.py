"""A job that is handed over as a command."""

import os
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence

from trainkit.errors import BadInput


def split_words(line: str) -> list[str]:
    """On Windows a backslash is part of a path, and escapes nothing."""
    return shlex.split(line.replace("\\", "\\\\") if sys.platform == "win32" else line)


def runnable_command(command: object, env: Mapping[str, str]) -> tuple[str, ...]:
    """The words of `command`, whose program can be found with `env` added to the environment."""
    try:
        given = split_words(command) if isinstance(command, str) else command
    except ValueError as error:
        raise BadInput(f"command cannot be split into words: {error}") from None
    if not isinstance(given, Sequence) or not given or not all(isinstance(word, str | os.PathLike) for word in given):
        raise BadInput(f'command must be a list of words, such as ["python", "train.py"], not {command!r:.80}')
    words = tuple(map(os.fspath, given))
    if shutil.which(words[0], path={**os.environ, **env}.get("PATH")) is None:
        raise BadInput(f"Cannot run {words[0]!r}: there is no such program, or it is not executable")
    return words
