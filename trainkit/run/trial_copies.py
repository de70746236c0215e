"""Makes the copies that a trial works in, and tells the report which protection the trials really had."""

import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from trainkit.exhibits import Note
from trainkit.inject import startup
from trainkit.inject.sandbox import copies, downloads
from trainkit.inject.sandbox.redirect import RedirectedPaths
from trainkit.inject.sandbox.settings import Sandbox, Sharing
from trainkit.report import Report
from trainkit.run import children, interpreter
from trainkit.run.records import Job, JobRecord, Protection

_LAUNCHER = re.compile(r".*(\.(sh|bash|sbatch|slurm|mk)|/Makefile)")
_Contents = dict[str, tuple[int, ...]]


class TrialCopies:
    """The copies of one run, whose trials come one after another.

    Each trial finds them at the same paths, so a library that caches its work by path does that work once.
    """

    def __init__(self) -> None:
        self._as_made: dict[str, tuple[object, _Contents]] = {}  # by root: what was asked for, and what it then held
        self.last_trial: JobRecord | None = None

    def sandboxed(self, job: Job, sandbox: Sandbox, words: Sequence[str]) -> Job:
        """`job` as a trial, in a new copy. `words` are its command, or its script and arguments."""
        last = self.last_trial
        # A trial that trains keeps its downloads itself. One that met a limit may have half a file.
        if last and last.ending in ("exited", "stopped") and (ended := last.job.sandbox):
            downloads.keep(ended, unless_trained=True)
        if job.ranks == 1:
            sandbox = sandbox._replace(sharing=Sharing.ONE_COPY)
        for number in range(1 if sandbox.sharing == Sharing.ONE_COPY else job.ranks):
            self._make(sandbox._replace(copy_number=number), words, is_command=bool(job.command))
        downloads.cache_variables(sandbox.store, os.environ | job.env)  # here, so that the ranks find them made
        if not job.command:
            return replace(job, sandbox=sandbox)
        code = (
            f"{interpreter.importing_trainkit()}; from trainkit.inject.sandbox.guard import run_command; run_command()"
        )
        command = (sys.executable, "-I", "-S", "-c", code, *job.command)
        return replace(job, sandbox=sandbox, command=command, env=job.env | sandbox.variables())

    def _make(self, sandbox: Sandbox, words: Sequence[str], is_command: bool) -> None:
        copy = sandbox.copy
        Path(f"{copy.root}.redirected").unlink(missing_ok=True)
        folders = [sandbox.project, *filter(None, map(copies.folder_named_by, words))]
        named_paths = [*filter(copies.is_movable, map(copies.path_in, words))]
        if is_command:  # a shell script often starts with `cd ..`
            folders += [str(each) for each in Path(sandbox.project).parents if (each / ".git").exists()][:1]
        wanted, contents = self._as_made.pop(copy.root, (None, {}))
        if wanted != (words, folders) or not _reset(copy.root, contents):
            _remove(copy.root)
            _remove(f"{copy.root}.before")
            copy.writable(sandbox.project)
            for folder in dict.fromkeys(folders):
                copy.add(folder)
            for path in named_paths:
                copy.writable(path, follow=os.path.isfile(path) and os.path.getsize(path) <= copy.allowance.file_bytes)
            if is_command and not Path(words[0]).name.startswith(("python", "torchrun")):
                texts = _move_launchers(sandbox.project, copy.place_of(sandbox.project), copy.root)
                if any("PYTHONPATH" in text for text in (*words, *texts)):
                    _add_hooks([copy.place_of(folder) for folder in folders])
            contents = dict(_contents_of(copy.root))
        self._as_made[copy.root] = (words, folders), contents
        paths = RedirectedPaths(copy)
        for path in (*folders, *named_paths):
            paths.add(path)
        downloads.restore(sandbox)


def _move_launchers(project: str, place: str, root: str) -> list[str]:
    """Make `cd /home/me/project` in the copy's shell scripts and Makefiles stay in the copy. Returns their texts."""
    paths = (Path(path) for path, _ in _contents_of(root) if _LAUNCHER.fullmatch(path))
    texts = {path: os.fsdecode(path.read_bytes()) for path in paths if path.is_file() and not path.is_symlink()}
    mention = re.compile(rf"(?<![\w./:-]){re.escape(project)}(?![\w.-])")
    for path, text in texts.items():
        with suppress(OSError):
            if len(project) > 1 and mention.search(text):
                path.write_bytes(os.fsencode(mention.sub(lambda _: place, text)))
    return list(texts.values())


def _add_hooks(folders: list[str]) -> None:
    """`PYTHONPATH=. python train.py` drops the hook's folder, so the hook is also put where that would look."""
    for folder in (*folders, *(os.path.join(folder, "src") for folder in folders)):
        with suppress(OSError):
            is_code = any(Path(folder).glob("*.py")) or any(Path(folder).glob("*/__init__.py")) or folder == folders[0]
            if is_code and os.path.realpath(folder) == folder:
                Path(folder, startup.HOOK_FILE.name).symlink_to(startup.HOOK_FILE)


def _contents_of(folder: str) -> Iterator[tuple[str, tuple[int, ...]]]:
    for entry in os.scandir(folder):
        yield entry.path, _state(entry)
        if entry.is_dir(follow_symlinks=False):
            yield from _contents_of(entry.path)


def _state(entry: os.DirEntry[str]) -> tuple[int, ...]:
    status = entry.stat(follow_symlinks=False)
    if entry.is_dir(follow_symlinks=False):
        return (status.st_mode,)
    return status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _reset(root: str, contents: _Contents) -> bool:
    """Remove what the last trial added, and return whether it left the rest as it was made."""
    pending, unchanged = [root], 0
    with suppress(OSError):
        while pending and not os.path.islink(root):
            for entry in list(os.scandir(pending.pop())):
                if entry.path not in contents:
                    _remove(entry.path)
                elif contents[entry.path] != _state(entry):
                    return False
                else:
                    unchanged += 1
                    pending += [entry.path] if entry.is_dir(follow_symlinks=False) else []
        return unchanged == len(contents)
    return False


def _remove(path: str) -> None:
    if os.path.islink(path) or not os.path.isdir(path):
        return Path(path).unlink(missing_ok=True)
    remove_tree(path)
    if os.path.lexists(path):
        shutil.rmtree(path)  # for its error


def remove_tree(path: str | Path) -> None:
    """Also where the job has made a folder read-only. Links are not followed."""
    shutil.rmtree(path, ignore_errors=True)
    for folder, names, _ in os.walk(path):
        for each in (os.path.join(folder, name) for name in names):
            with suppress(OSError):
                if not os.path.islink(each):
                    os.chmod(each, 0o700)
    shutil.rmtree(path, ignore_errors=True)


def has_python_without_hook(pids: list[int]) -> bool:
    """Whether a script runs below these processes with no guard in its Python."""
    for process in children.with_descendants(children.with_ids(pids)):
        with suppress(psutil.Error):
            program, *words = process.cmdline() or [""]
            script = next((index for index, word in enumerate(words) if word.endswith(".py")), None)
            if Path(program).name.startswith("python") and script is not None and "-c" not in words[:script]:
                ignores_path = any(re.fullmatch(r"-[a-zB-Z]*[IES][a-zB-Z]*", word) for word in words[:script])  # -uI
                if ignores_path or not _finds_hook(process.environ(), process.cwd()):
                    return True
    return False


def _finds_hook(env: dict[str, str], cwd: str) -> bool:
    if not env:  # it is just ending
        return True
    entries = env.get("PYTHONPATH", "").split(os.pathsep)
    hooks = (Path(cwd, entry, startup.HOOK_FILE.name) for entry in entries if "PYTHONPATH" in env)
    return "TRAINKIT_JOB" in env and any(hook.resolve() == startup.HOOK_FILE.resolve() for hook in hooks)


def state_protection(report: Report, trials: Sequence[Protection]) -> None:
    """The least that any of a run's trials had."""
    enforced_by = min((trial.enforced_by for trial in trials), key=len)
    has_escaped, is_open = any(trial.has_escaped for trial in trials), any(trial.allows_network for trial in trials)
    servers = list(dict.fromkeys(server for trial in trials for server in trial.refused_servers))
    sentences = [
        f"The job ran in a temporary copy of its folder, and your own files were write-protected by {enforced_by}."
    ]
    if not enforced_by:
        sentences = [
            "The job ran in a temporary copy of its folder. This system cannot block other writes, so native code and "
            "other programs could still change a file that they reach by an absolute path or through a link."
        ]
    if has_escaped:
        sentences.append("One of its Python processes ran without trainkit's hook, and was ended.")
    elif is_open:
        sentences.append("It was allowed to use the network.")
    if servers:
        sentences.append(f"It was not allowed to reach {', '.join(servers[:3])}.")
    note = Note(" ".join(sentences))
    report.exhibits = [*(exhibit for exhibit in report.exhibits if exhibit != note), note]
    report.facts["protection"] = {
        "files": enforced_by or "copy",
        "network": "open" if is_open or has_escaped else "downloads",
        "refused_servers": servers,
    }
