"""What a trial starts. A command, a script, a cell and the user's functions all become a `Program`."""

import argparse
import ast
import inspect
import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainkit.errors import BadInput, require_callable
from trainkit.inject import startup
from trainkit.inject.loop.options import LoadingOptions, LoopOptions, ModelAlone, TrainingOptions
from trainkit.inject.sandbox.settings import Sandbox, Sharing
from trainkit.run import rank
from trainkit.run.commands import runnable_command
from trainkit.run.job import JobHandle, OnSample
from trainkit.run.records import ON_LOOPBACK, Job
from trainkit.run.session import Session
from trainkit.run.source import Source

_LOCAL_TORCHRUN_FLAGS = ("master-port", "master-addr", "rdzv-backend", "rdzv-endpoint", "rdzv-id", "max-restarts")
_FUNCTIONS = {TrainingOptions: ("make_model", "make_batch"), LoadingOptions: ("make_loader",)}


@dataclass(frozen=True)
class Program:
    """A command, or else Python code, which is forked from the warm server and so starts in a fraction of the time."""

    command: tuple[str, ...] = ()
    code: Source | dict[str, Any] | None = None  # a script, or what defines the functions that `loop` calls
    loop: LoopOptions | None = None  # for the built-in script. Only then can a tool change how the job trains
    ranks: int | None = None  # copies to start with torchrun's variables; None for one plain process
    env: Mapping[str, str] = field(default_factory=dict)
    sharing: Sharing = Sharing.ONE_COPY

    @classmethod
    def of(
        cls, tool: str, job: Any, command: Sequence[str] | str | None, loop: LoopOptions, **others: Any
    ) -> "Program":
        """From a tool's arguments. `job` is the first of the functions for `loop`, and `others` are the rest."""
        first, *required = _FUNCTIONS[type(loop)]
        if (job is None) == (command is None):
            raise BadInput(f"{tool} takes one job: a script, a command after --, or {' and '.join([first, *required])}")
        if not (job is None or isinstance(job, Program | Source)):
            program = cls(code=_checked(tool, {first: job, **others}), loop=loop)
            return program.with_loop(alone=ModelAlone()) if required and others["make_batch"] is None else program
        if given := [name for name, value in others.items() if value is not None]:
            raise BadInput(f"A file, cell or command has its own {' and '.join(given)}, so leave that out")
        if job is None:
            return cls.of_command(runnable_command(command, {}))
        if isinstance(job, Program):
            return replace(job, loop=loop).with_loop(alone=job.alone) if job.alone else job
        if required and job.is_model_alone():
            return cls(code=job, loop=loop).with_loop(alone=ModelAlone())
        if job.trains_on_import() or (job.acts() and not all(map(job.binds, (first, *required)))):
            return cls(code=job)
        job.require(first, *required)
        return cls(code=job, loop=loop)

    @classmethod
    def of_command(cls, words: tuple[str, ...]) -> "Program":
        """Forked if it is no more than this Python, or its torchrun, and a file. Otherwise the command itself."""
        with suppress(BadInput, argparse.ArgumentError):
            ranks, rest = _plain_launch(words)
            if rest and rest[0].endswith(".py") and not _prepares_imports(source := Source.from_file(rest[0])):
                return cls(code=replace(source, arguments=tuple(rest[1:])), ranks=ranks)
        return cls(command=words)

    @property
    def run_options(self) -> dict[str, Any]:
        """For the `Run` that starts it."""
        return {"warm": False} if self.code is None else {"ship": self.code, "preload": True}

    @property
    def source(self) -> Source | None:
        return self.code if isinstance(self.code, Source) else None

    @property
    def alone(self) -> ModelAlone | None:
        """What is known of a model that came with no data and no loop."""
        return self.loop.alone if isinstance(self.loop, TrainingOptions) else None

    @property
    def needs_torchrun(self) -> bool:
        """Whether it would stop at once without torchrun's variables, and is not given them yet."""
        return bool(self.source and not (self.loop or self.ranks) and self.source.needs_torchrun())

    def on_ranks(self, ranks: int, sharing: Sharing = Sharing.ONE_COPY) -> "Program":
        return replace(self, ranks=ranks, sharing=sharing)

    def with_loop(self, **changes: Any) -> "Program":
        """With other options for the built-in script, if it has one."""
        return replace(self, loop=self.loop and replace(self.loop, **changes))

    def start(
        self,
        session: Session,
        config: startup.JobConfig,
        job: Job,
        shown: bool = False,
        on_sample: OnSample | None = None,
    ) -> JobHandle:
        """Start a trial in a sandbox. `job` holds its limits, and where the built-in script is to run."""
        folder, store = session.new_folder(), session.store()
        if folder and not store:  # the outer run has ended, and the job must not start without its sandbox
            session.stop()
        if not (folder and store):
            return session.start(job, shown=shown)  # a session that has ended refuses it, and says why
        words = (self.source.filename, *self.source.arguments) if self.source else self.command
        config = replace(config, gpus=max(config.gpus, _gpus_named_in(words)))
        added = startup.write_config(config, folder, {**os.environ, **self.env})
        if "TORCHELASTIC_RUN_ID" not in os.environ:  # under torchrun, a trial's ranks may be on several hosts
            added |= ON_LOOPBACK
        job = replace(
            job,
            folder=folder,
            env={"MPLBACKEND": "Agg", **self.env},
            ranks=self.ranks or 1,
            like_torchrun=bool(self.ranks),
        )
        if self.command:
            job = replace(job, command=self.command, env=job.env | added, process_group=False)
        else:
            job = replace(job, fn=rank.run_program, args=(self.loop,), startup_env=added)
            job = job if self.loop else replace(job, device="cpu", process_group=False)  # a script does both itself
        sandbox = Sandbox(str(folder), store, session.cwd, self.sharing, session.allows_network)
        return session.start(session.copies.sandboxed(job, sandbox, words), shown=shown, on_sample=on_sample)


def _gpus_named_in(words: tuple[str, ...]) -> int:
    """How many GPUs a machine needs for a list such as `device=0,1` or `--gpu-ids 2,3`."""
    lists = re.findall(r"(?i)(?:device|gpu)[\w-]*[= ]\[?(\d(?:, ?\d)+)\b", " ".join(words))
    return max((int(index) + 1 for indices in lists for index in indices.split(",")), default=1)


def _checked(tool: str, functions: dict[str, Any]) -> dict[str, Any]:
    if "make_loader" in functions:
        loader = functions["make_loader"]
        is_data = hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")
        if isinstance(loader, str | bytes | os.PathLike) or not (callable(loader) or is_data):
            hint = " To follow a running job, write pid=." if isinstance(loader, int) else ""
            raise BadInput(
                f"make_loader must be a function, a DataLoader or a dataset, not {type(loader).__name__}.{hint}"
            )
    elif not callable(model := functions["make_model"]):
        raise BadInput(f"make_model must be a module or a function that returns one, not {type(model).__name__}")
    elif functions["make_batch"] is None:
        if functions["step"] is not None:
            raise BadInput(f"With `step`, {tool} needs make_batch too: a batch, or a function that returns one")
        return functions
    if functions["step"] is not None:
        require_callable("step", functions["step"])
    step_arguments = ("batch",) if "make_loader" in functions else ("model", "batch")
    for name, arguments in {"make_model": (), "make_batch": (), "step": step_arguments}.items():
        if inspect.isfunction(function := functions.get(name)) or inspect.isclass(function):
            try:
                with suppress(ValueError):  # some builtins have no signature
                    inspect.signature(function).bind(*arguments)
            except TypeError as error:
                raise BadInput(f"{tool} calls {name}({', '.join(arguments)}), which does not fit: {error}") from None
    return functions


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
