"""Runs a user's script or command as it is, with `Orders` for every Python process in it."""

import argparse
import ast
import os
import shutil
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing import reduction
from pathlib import Path
from types import ModuleType
from typing import Any

from trainkit.errors import BadInput
from trainkit.job import sandbox, startup
from trainkit.job.sandbox_settings import Sharing
from trainkit.runner import spawned_workers
from trainkit.runner.job_handle import JobHandle, OnSample
from trainkit.runner.records import ON_LOOPBACK, Job
from trainkit.runner.session import Session
from trainkit.runner.source import Source

_LOCAL_TORCHRUN_FLAGS = ("master-port", "master-addr", "rdzv-backend", "rdzv-endpoint", "rdzv-id", "max-restarts")


@dataclass(frozen=True)
class Script(Source):
    """A source that runs as `__main__`."""

    arguments: tuple[str, ...] = ()

    def load(self) -> dict[str, Any]:
        module = sys.modules["__main__"] = ModuleType("__main__")
        vars(module).update(self.inherited)
        sys.argv = sandbox.in_copy([self.filename, *self.arguments])
        if self.folder is not None:
            module.__file__ = sys.argv[0]
            sys.path.insert(0, os.path.dirname(sys.argv[0]))
            reduction.dump = spawned_workers._plain_dump  # a spawned process imports the file, as it would alone
        self.run_in(vars(module))
        return {}


@dataclass(frozen=True)
class Program:
    """What a trial starts: a command, a script, or a `loop` of trainkit's own around the user's functions.

    The last two are forked from the warm server, and so start in a fraction of the time.
    """

    script: Script | None = None
    command: tuple[str, ...] = ()
    loop: Callable[..., Any] | None = None  # called with what the session has shipped
    ranks: int | None = None  # copies to start with torchrun's variables; None for one plain process
    env: Mapping[str, str] = field(default_factory=dict)
    sharing: Sharing = Sharing.ONE_COPY

    @classmethod
    def of_source(cls, source: Source) -> "Program":
        return cls(Script(source.text, source.filename, source.inherited))

    @classmethod
    def of_command(cls, words: tuple[str, ...]) -> "Program":
        """Forked if it is no more than this Python, or its torchrun, and a file. Otherwise the command itself."""
        with suppress(BadInput, argparse.ArgumentError):
            ranks, rest = _plain_launch(words)
            if rest and rest[0].endswith(".py") and not _prepares_imports(source := Source.from_file(rest[0])):
                return cls(Script(source.text, source.filename, arguments=tuple(rest[1:])), ranks=ranks)
        return cls(command=words)

    @property
    def run_options(self) -> dict[str, Any]:
        """For the `Run` that starts it."""
        return {"ship": self.script, "preload": True} if self.script else {"warm": False}

    def on_ranks(self, ranks: int, sharing: Sharing = Sharing.ONE_COPY) -> "Program":
        return replace(self, ranks=ranks, sharing=sharing)

    def start(
        self,
        session: Session,
        orders: startup.Orders,
        job: Job,
        shown: bool = False,
        on_sample: OnSample | None = None,
    ) -> JobHandle:
        """Start a trial in a sandbox. `job` holds its limits, and for a `loop` also its arguments and ranks."""
        if (folder := session.new_folder()) is None:
            return session.start(job, shown=shown)  # a session that has ended refuses it, and says why
        added = startup.issue(orders, folder, {**os.environ, **self.env})
        if "TORCHELASTIC_RUN_ID" not in os.environ:  # under torchrun, a trial's ranks may be on several hosts
            added |= ON_LOOPBACK
        job = replace(job, fn=self.loop, folder=folder, env=dict(self.env), prepare=partial(startup.enter_with, added))
        if not self.loop:
            job = replace(job, args=(), ranks=self.ranks or 1, process_group=False, like_torchrun=bool(self.ranks))
        if self.script:
            job = replace(job, fn=_has_run, device="cpu")
        elif self.command:
            job = replace(job, command=self.command, env=job.env | added, prepare=None)
        words = (self.script.filename, *self.script.arguments) if self.script else self.command
        return session.start(session.sandboxed(job, words, self.sharing), shown=shown, on_sample=on_sample)


def is_script(source: Source, *functions: str) -> bool:
    """Whether `source` is a program of its own, and not a module that defines `functions` for a verb to call."""
    body = ast.parse(source.text).body
    declarations = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef, ast.Assign, ast.AnnAssign)
    acts = any(not isinstance(node, declarations) and not _is_text(node) for node in body) or _keeps_a_result(body)
    return isinstance(source, Script) or (acts and not (functions and all(map(source.binds, functions))))


def _keeps_a_result(body: list[ast.stmt]) -> bool:
    """`history = main()` and `result = trainer.fit(model)` look like declarations, and are the whole training."""
    own = {node.name for node in body if isinstance(node, ast.FunctionDef)}
    if own & {"make_batch", "make_loader"}:
        return False
    values = (node.value for node in body if isinstance(node, ast.Assign | ast.AnnAssign))
    called = (ast.unparse(value.func) for value in values if isinstance(value, ast.Call))
    return any(name in own or name.rpartition(".")[2] in ("train", "fit", "run", "main") for name in called)


def _is_text(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _has_run(_: object) -> None:
    """Loading a `Script` runs it, so nothing is left to call."""


def _plain_launch(words: tuple[str, ...]) -> tuple[int | None, list[str]]:
    """The ranks and the script's own words, or no words if the command does more than start ranks here."""
    program = Path(shutil.which(words[0]) or "").absolute()
    if program.parent != Path(sys.executable).parent:
        return None, []
    if program.resolve() == Path(sys.executable).resolve():
        rest = list(words[2:] if words[1:2] == ("-u",) else words[1:])
        if rest[:2] != ["-m", "torch.distributed.run"]:
            return None, rest
        rest = rest[2:]
    elif program.stem == "torchrun":
        rest = list(words[1:])
    else:
        return None, []
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False, allow_abbrev=False)
    for flag in ("nproc-per-node", "nnodes", *_LOCAL_TORCHRUN_FLAGS):
        parser.add_argument(f"--{flag}", *{f"--{flag.replace('-', '_')}"} - {f"--{flag}"}, default="1")
    parser.add_argument("--standalone", action="store_true")
    parser.add_argument("rest", nargs=argparse.REMAINDER)
    known, unknown = parser.parse_known_args(rest)
    is_plain = not unknown and known.nnodes == "1" and known.nproc_per_node.isdigit()
    return (int(known.nproc_per_node), known.rest) if is_plain else (None, [])


def _prepares_imports(source: Source) -> bool:
    """A variable that is set before a library loads would come too late in a forked process."""
    body = ast.parse(source.text).body
    last = max((index for index, node in enumerate(body) if isinstance(node, ast.Import | ast.ImportFrom)), default=0)
    return any("environ" in ast.unparse(node) for node in body[:last])
