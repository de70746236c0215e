"""Puts a trial's processes into its sandbox. It runs on Python 3.7.

The first process of a rank calls `enter`: it moves into the copy, and the kernel confines it and all that it starts.
Every Python process calls `guard_python`, which redirects absolute paths and closes the network.
"""

from __future__ import annotations

import atexit
import hashlib
import marshal
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from trainkit.inject import journal, user_paths
from trainkit.inject.patches import Patcher, after_import
from trainkit.inject.sandbox import copies, downloads, kernel_rules, network, redirect
from trainkit.inject.sandbox.network import NetworkGuard, keep_stores_on_loopback
from trainkit.inject.sandbox.redirect import Redirect
from trainkit.inject.sandbox.settings import VARIABLE, Sandbox, Sharing, TrialEvent, tell

_guard: list[_PythonGuard] = []


def enter(sandbox: Sandbox) -> None:
    if sandbox.sharing != Sharing.ONE_COPY:
        sandbox = sandbox._replace(copy_number=int(os.environ.get("RANK", 0)))
    user_paths.register(sandbox.store)
    copy, temporary = sandbox.copy, os.path.join(sandbox.folder, f"tmp{sandbox.copy_number}")
    place = copy.place_of(sandbox.project)
    own_folders = {os.path.dirname(sandbox.folder), sandbox.store}
    os.chdir(place)
    sys.path[:] = [place if entry == sandbox.project else entry for entry in sys.path]
    os.makedirs(temporary, exist_ok=True)
    os.environ.update(downloads.cache_variables(sandbox.store, os.environ))
    for name, value in os.environ.items():
        is_in_project = redirect.is_under(value, {sandbox.project}) and not redirect.is_under(value, own_folders)
        if is_in_project and copies.is_movable(value) and not name.startswith(("TRAINKIT", "PYTHON")):
            os.environ[name] = copy.place_of(value)
    os.environ.update(dict.fromkeys(("TMPDIR", "TEMP", "TMP"), temporary), PWD=place, PYTHONDONTWRITEBYTECODE="1")
    os.environ["GIT_OPTIONAL_LOCKS"] = "0"  # or `git status` rewrites the linked index
    tempfile.tempdir, sys.dont_write_bytecode = temporary, True
    sandbox = sandbox._replace(is_enforced=_confine(sandbox))
    os.environ.update(sandbox.variables())
    journal.keep_in(Path(sandbox.folder))
    tell(enforced_by=kernel_rules.mechanism() if sandbox.is_enforced else "", allows_network=sandbox.allow_network)


def _confine(sandbox: Sandbox) -> bool:
    """Whether the kernel now refuses a write beside the run's folder, where this user could write before."""
    run_folder = os.path.dirname(sandbox.folder)
    with suppress(OSError):
        if kernel_rules.mechanism():
            kernel_rules.refuse_writes_outside([run_folder, sandbox.store], _take_nameless_files())
            try:
                tempfile.TemporaryFile(dir=os.path.dirname(run_folder)).close()
            except PermissionError:
                return True
    return False


def _take_nameless_files() -> list[str]:
    """A variable may name a deleted file by another process's descriptor, which Landlock would put out of reach."""
    taken = {}
    for name, path in os.environ.items():
        with suppress(OSError):
            if re.fullmatch(r"/proc/\d+/fd/\d+", path) and os.stat(path).st_nlink == 0:
                descriptor = os.open(path, os.O_RDWR)
                os.set_inheritable(descriptor, True)
                taken[name] = f"/proc/{os.getpid()}/fd/{descriptor}"
    os.environ.update(taken)
    return list(taken.values())


def run_command() -> None:
    """Become the command in `sys.argv`, inside the sandbox."""
    enter(Sandbox.of_this_process())
    words = copies.moved_arguments(sys.argv[1:], Sandbox.of_this_process().copy.place_of)
    if sys.platform == "win32":  # its `exec` would end this process at once
        sys.exit(subprocess.call(words))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    with suppress(OSError):
        os.execvp(words[0], words)
    os.execv("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *words])  # it runs a script that has no `#!`, or says why not


def guard_python() -> None:
    if VARIABLE in os.environ and not _guard:
        _guard.append(_PythonGuard(Sandbox.of_this_process()))


def in_copy(words: list[str]) -> list[str]:
    """A script's path and arguments as a trial sees them. Outside a sandbox they stay as they are."""
    with redirect.suspended():
        return copies.moved_arguments(words, _guard[0].sandbox.copy.place_of) if _guard else words


class _PythonGuard:
    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox, self._has_trained = sandbox, False
        user_paths.register(sandbox.store)
        own_folders = [os.path.dirname(sandbox.folder), sandbox.store]
        _keep_bytecode_in(Path(sandbox.store, "bytecode"))
        self._redirect = Redirect(sandbox.copy, downloads.caches(sandbox.store), own_folders)
        self._network, patcher = NetworkGuard(sandbox), Patcher()
        journal.keep_in(Path(sandbox.folder))
        self._redirect.install()
        if not sandbox.is_enforced:
            self._redirect.refuse_other_writes()
        self._network.install(patcher)
        network.disable(patcher, tempfile.gettempdir())
        patcher.wrap(subprocess.Popen, "__init__", self._start_program)
        if os.name == "posix":
            patcher.replace_everywhere(os, "system", _system)
        after_import("torch", partial(self._follow_torch, patcher))

    def _follow_torch(self, patcher: Patcher, torch: Any) -> None:
        distributed = getattr(torch, "distributed", None)
        for name in ("backward", "grad"):
            patcher.wrap(getattr(torch, "autograd", None), name, self._train)
        if hasattr(distributed, "TCPStore"):
            keep_stores_on_loopback(patcher, distributed)
        if self.sandbox.sharing == Sharing.UNTIL_JOINED and self.sandbox.copy_number:
            patcher.wrap(distributed, "init_process_group", self._join)

    def _train(self, differentiate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._network.attempts = 0
        if not self._has_trained:
            self._has_trained = True
            atexit.register(journal.tell_normal_end)
            with redirect.suspended(), suppress(OSError):
                self.sandbox.record(TrialEvent.TRAINING)
                if downloads.keep(self.sandbox):
                    tell(kept_downloads=True)
        return differentiate(*args, **kwargs)

    def _join(self, init_process_group: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """The script is written for ranks after all, so from here on they may read what rank 0 writes."""
        init_process_group(*args, **kwargs)
        if self.sandbox.copy_number:
            with redirect.suspended():
                own, working_folder = self.sandbox.copy.root, os.getcwd()
                self.sandbox = self.sandbox._replace(copy_number=0)
                os.rename(own, f"{own}.before")
                os.symlink(self.sandbox.copy.root, own)
                working_folder = self.sandbox.copy.writable(working_folder)
                os.makedirs(working_folder, exist_ok=True)
                os.chdir(working_folder)
            os.environ.update(self.sandbox.variables())
            self._redirect.use(self.sandbox.copy)

    def _start_program(self, init: Callable[..., None], process: Any, args: Any, *more: Any, **options: Any) -> None:
        words = [os.fsdecode(word) for word in ([args] if isinstance(args, (str, bytes, os.PathLike)) else args)]
        with redirect.suspended():
            if options.get("shell"):
                moved = [copies.moved_in_text(words[0], self._redirect.for_program), *words[1:]]
            else:
                moved = copies.moved_arguments(words, self._redirect.for_program)
        if options.get("cwd") is not None:
            options["cwd"] = self._redirect.mapped(self._redirect.readable, options["cwd"])
        is_python = words and os.path.basename(words[0]).startswith("python")  # it has a guard of its own
        if not self._network.is_closed:
            if any("://" in word for word in words):  # wget, curl, git clone
                self.sandbox.record(TrialEvent.DOWNLOAD, downloads.UNKNOWN_SIZE)
        elif os.name == "posix" and not is_python:
            options["preexec_fn"] = partial(_without_tcp, options.get("preexec_fn"))
        init(process, moved[0] if isinstance(args, (str, bytes, os.PathLike)) else moved, *more, **options)


def _keep_bytecode_in(folder: Path) -> None:
    """A trial writes no .pyc files, so the trials of a run share the modules that they compile in this folder."""

    def compile_once(compile: Callable[..., Any], loader: Any, source: Any, path: Any, *args: Any, **more: Any) -> Any:
        if not isinstance(source, bytes) or args or more:
            return compile(loader, source, path, *args, **more)
        file = folder / hashlib.sha256(f"{sys.version}{sys.flags.optimize}{path!a}".encode() + source).hexdigest()
        with suppress(OSError):
            return marshal.loads(file.read_bytes())
        code, draft = compile(loader, source, path), file.with_suffix(f".{os.getpid()}")
        with suppress(OSError):
            folder.mkdir(exist_ok=True)
            draft.write_bytes(marshal.dumps(code))
            draft.replace(file)
        return code

    Patcher().wrap(SourceFileLoader, "source_to_code", compile_once)


def _system(command: Any) -> int:
    """`os.system`, through `Popen`."""
    code = subprocess.call(command, shell=True, close_fds=False)
    return code << 8 if code >= 0 else -code


def _without_tcp(then: Callable[[], object] | None) -> None:
    with redirect.suspended():
        kernel_rules.refuse_tcp()
    if then:
        then()
