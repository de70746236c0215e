"""Extends the hook and the file guard to a shell script, whose own commands are not Python."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainkit.job.file_guard import FileGuard
from trainkit.job.startup import HOOK
from trainkit.observers.patches import Patcher

SHELLS = ("sh", "bash", "dash", "zsh")
TOOLS = ("rm", "rmdir", "mv", "cp", "ln", "rsync", "mkdir", "touch", "tee", "cat", "trainkit-writable", *SHELLS)
LARGEST_SCRIPT = 100_000  # it is passed as one argument
_STAND_IN = "import sys; from trainkit.job.shell import stand_in; stand_in(sys.argv[1], sys.argv[2:])"
_QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*"|\\."""
_SUBSTITUTION = r"\$\((?:[^()]|\([^()]*\))*\)"
_PARTS = re.compile(
    r"<<-?\s*['\"]?(?P<end>\w+)['\"]?(?P<rest>[^\n]*)(?P<document>\n.*?\n\s*(?P=end)\b)"  # cat <<EOF > a.yaml
    rf"|{_QUOTED}|(?<![^\s;])#[^\n]*|\[\[.*?\]\]|\(\(.*?\)\)"  # where > is no redirection
    rf"|(?P<arrow>>>?\|?)[ \t]*(?P<target>(?:{_QUOTED}|{_SUBSTITUTION}|[^\s;&|<>()])+)"  # > "$OUT"/train.log
    r"|(?P<path>\bPYTHONPATH=)",
    re.DOTALL,
)
_SHEBANG = re.compile(rb"#!\s*(?:\S*/env\s+)?(\S*\b(?:ba|da|z)?sh)\b[ \t]*(-\w+)?")  # #!/usr/bin/env bash -e


def observable(words: tuple[str, ...], guard_files: bool) -> tuple[str, ...]:
    """The command, changed so that it keeps the hook on PYTHONPATH and redirects its output under the guard."""
    if Path(words[0]).name == "env":
        return tuple(word.replace("PYTHONPATH=", f"PYTHONPATH={HOOK}{os.pathsep}", 1) for word in words)
    if Path(words[0]).name not in SHELLS:
        with open(shutil.which(words[0]) or words[0], "rb") as file:
            shebang = _SHEBANG.match(file.read(200))
        if not shebang:
            return words
        words = (*map(os.fsdecode, filter(None, shebang.groups())), file.name, *words[1:])
    first = next((index for index, word in enumerate(words) if index and not word.startswith("-")), 0)
    shell, flags = shutil.which(words[0]) or words[0], words[1:first]
    if first and any(re.fullmatch(r"-\w*c\w*", flag) for flag in flags):
        return (shell, *flags, _rewritten(words[first], guard_files), *words[first + 1 :])
    if not first or not os.path.isfile(words[first]) or os.path.getsize(words[first]) > LARGEST_SCRIPT:
        return (shell, *words[1:])
    text = os.fsdecode(Path(words[first]).read_bytes())
    return (shell, *flags, "-c", _rewritten(text, guard_files), *words[first:])


def as_typed(words: tuple[str, ...], observed: tuple[str, ...]) -> tuple[str, ...]:
    """For a real job: the `observable` form only where the hook would be lost, and a script cannot tell."""
    text = " ".join(observed)
    return observed if HOOK in text and "BASH_SOURCE" not in text else words


def guarded_path(folder: Path, path: str) -> str:
    """A PATH on which the tools that change files are replaced."""
    tools = folder / "bin"
    tools.mkdir()
    for tool in TOOLS if os.name == "posix" else ():
        words = shlex.join([sys.executable, "-c", _STAND_IN, tool])
        variables = f'TRAINKIT_PYTHONPATH="$PYTHONPATH" PYTHONPATH={shlex.quote(HOOK)}'
        (tools / tool).write_text(f'#!/bin/sh\n{variables} exec {words} "$@"\n')
        (tools / tool).chmod(0o700)
    return os.pathsep.join((str(tools), path))


def guard_commands(patcher: Patcher, folder: Path) -> None:
    """For the shell commands that a Python process runs."""

    def system(run: Callable[[str], int], command: Any) -> int:
        return run(_rewritten(os.fsdecode(command), guard_files=True))

    def popen(init: Callable[..., None], process: Any, args: Any, *more: Any, **options: Any) -> None:
        is_text = options.get("shell") and isinstance(args, str)
        init(process, _rewritten(args, guard_files=True) if is_text else args, *more, **options)

    if (folder / "bin" / "trainkit-writable").exists():
        patcher.wrap(os, "system", system)
        patcher.wrap(subprocess.Popen, "__init__", popen)


def _rewritten(text: str, guard_files: bool) -> str:
    def change(match: re.Match[str]) -> str:
        if match["document"]:
            head = text[match.start() : match.start("rest")]
            return head + _rewritten(match["rest"], guard_files) + match["document"]
        if match["path"]:
            return f"PYTHONPATH={shlex.quote(HOOK)}:"
        if match["arrow"] and guard_files and not match["target"].startswith("/dev/"):
            return f'{match["arrow"]} "$("$TRAINKIT_JOB"/bin/trainkit-writable {match["target"]})"'
        return match[0]

    return _PARTS.sub(change, text)


def stand_in(tool: str, arguments: list[str]) -> None:
    """Do the work of one of `TOOLS`. The hook has put this process under the guard, so Python's functions are safe."""
    folder, path = os.environ["TRAINKIT_JOB"], os.environ["PATH"]
    paths = [word for word in arguments if not word.startswith("-")]
    guard = FileGuard.installed
    assert guard, "the file guard is not installed"
    if tool in ("rm", "rmdir"):
        for each in filter(os.path.lexists, paths):
            shutil.rmtree(each)
    elif tool == "mv":
        for each in paths[:-1]:
            shutil.move(each, paths[-1])
    elif tool in ("cp", "ln", "rsync"):
        for each in filter(os.path.exists, paths[:-1]):
            target = os.path.join(paths[-1], os.path.basename(each)) if os.path.isdir(paths[-1]) else paths[-1]
            if os.path.lexists(target):
                shutil.rmtree(target)
            os.symlink(os.path.abspath(each), target)  # the guard copies it if the job writes to it
    elif tool == "mkdir":
        for each in (path for path in paths if not re.fullmatch(r"[0-7]{3,4}", path) or "-m" not in arguments):
            os.makedirs(each, exist_ok=True)
    elif tool == "trainkit-writable":
        print(guard.writable(arguments[0]))
    else:
        os.environ["PATH"] = os.pathsep.join(entry for entry in path.split(os.pathsep) if not entry.startswith(folder))
        where = guard.readable if tool == "cat" else guard.writable
        words = observable((tool, *arguments), True) if tool in SHELLS else [shutil.which(tool) or tool]
        if tool not in SHELLS:
            words = [*words, *(where(word) if word in paths else word for word in arguments)]
        kept = {"PATH": path, "PYTHONPATH": os.environ["TRAINKIT_PYTHONPATH"]}
        os.execve(words[0], list(words), os.environ | kept)
