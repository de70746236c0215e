"""What goes to child processes and what comes back, as plain data."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from trainkit.inject.frames import Crash, Frame
from trainkit.inject.rendezvous import Rendezvous
from trainkit.inject.sandbox.settings import Sandbox
from trainkit.run.samples import TreeSample

Ending = Literal["exited", "timeout", "memory-limit", "stopped", "lost"]
KEPT_OUTPUT_BYTES = 32_768
_LOOPBACK = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
ON_LOOPBACK = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _LOOPBACK) if _LOOPBACK else {}
THREAD_REFUSED = "can't start new thread"  # Python's RuntimeError for it has no errno


@dataclass(frozen=True)
class Job:
    """One group of ranks. Each calls `fn(shipped, *args)`, where `shipped` is its own copy of the run's object.

    With `command` instead of `fn`, the job is that one program, and no torch is involved.
    """

    fn: Callable[..., Any] | None = None  # importable by name
    args: tuple[Any, ...] = ()  # plain data
    command: tuple[str, ...] = ()
    ranks: int = 1
    device: str = "auto"  # "auto", "cpu" or "cuda"
    process_group: bool = True
    rendezvous: Rendezvous | None = None  # for the group, if torchrun has started the other ranks
    like_torchrun: bool = False  # set torchrun's variables, and leave it to the job to join a group
    env: dict[str, str] = field(default_factory=dict)
    folder: Path | None = None  # for its journals, from `Session.new_folder`
    # `Program.start` sets these two. A forked rank gets `startup_env` late, since Python reads it only at start-up.
    sandbox: Sandbox | None = None
    startup_env: dict[str, str] = field(default_factory=dict)
    timeout: float | None = None
    memory_limit: int | None = None  # None: a little below what the machine or the cgroup has left
    sample_seconds: float | None = 0.1  # the shortest interval between memory samples; None takes none
    grace_seconds: float = 1.0  # how long peers may outlive a rank that failed
    exits_as_script: bool = False  # a function's threads and child processes are waited for, and its files closed


@dataclass(frozen=True)
class Protection:
    """What a trial's sandbox really did."""

    enforced_by: str = ""  # the kernel's mechanism, if it was seen to refuse a write
    allows_network: bool = False
    has_escaped: bool = False  # a Python process ran without the hook, so the trial was ended
    kept_downloads: bool = False  # later trials find files that this one had to make
    refused_servers: tuple[str, ...] = ()
    redirected_folders: tuple[str, ...] = ()  # absolute paths that the job made, which exist only in its copy
    redirected_files: tuple[str, ...] = ()

    def updated(self, told: dict[str, Any]) -> "Protection":
        """With what one more process has told. The kernel's rule counts only if it holds for every rank."""
        changes = {name: getattr(self, name) + new if isinstance(new, tuple) else new for name, new in told.items()}
        return replace(self, **changes) if self.enforced_by else replace(replace(self, **changes), enforced_by="")


@dataclass
class RankRecord:
    rank: int
    pid: int | None = None
    state: Literal["starting", "running", "finished", "failed", "stopped"] = "starting"
    step: int | None = None
    steps: int | None = None
    result: Any = None
    crash: Crash | None = None
    exit_code: int | None = None  # negative for a signal; None if it is running or trainkit ended it
    stack: list[Frame] = field(default_factory=list)  # where it was at a fatal signal or when it was ended
    output: str = ""  # the end of stdout and stderr together
    output_bytes: int = 0


@dataclass
class JobRecord:
    job: Job
    ranks: list[RankRecord]
    ending: Ending | None = None  # None while it runs; "lost" if the supervising process died
    seconds: float = 0.0
    backend: str | None = None  # "nccl" or "gloo"
    device: str | None = None  # "cpu" or "cuda"
    torch_version: str | None = None
    memory_limit: int | None = None
    peak_host_bytes: int | None = None
    protection: Protection | None = None  # None outside a sandbox, and until it has been entered
    environment: dict[str, str] = field(default_factory=dict)  # versions and hardware, as a rank found them
    too_old: str = ""  # the release of Python or torch that the job could not be observed on
    problem: str = ""  # why it was lost, or why a command could not start

    @property
    def succeeded(self) -> bool:
        return all(rank.state == "finished" for rank in self.ranks)


class Ready(NamedTuple):
    """A supervisor's first message."""

    scratch: Path
    pid: int


class Started(NamedTuple):
    pids: list[int]
    memory_limit: int


class Printed(NamedTuple):
    rank: int
    output: bytes  # since the last one
    total_bytes: int


class Ended(NamedTuple):
    ending: Ending
    problem: str = ""
    seconds: float = 0.0
    memory_limit: int | None = None
    exits: tuple[tuple[int | None, str], ...] = ()  # each rank's exit status, and faulthandler's text


JobNews = Started | Printed | TreeSample | Ended  # what the supervisor sees of a job from outside


class RankStatus(NamedTuple):
    """What a rank tells its supervisor. It decides when the job is ended, and goes into no report."""

    state: Literal["starting", "running", "finished", "failed"]
    may_hold_gpu: bool = True
    imported: tuple[str, ...] = ()  # installed modules that are worth loading before the next fork
