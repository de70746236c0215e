"""What goes to child processes and what comes back, as plain data."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from trainkit.job.sandbox_settings import Sandbox
from trainkit.observers.frames import Crash, Frame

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
    prepare: Callable[[], None] | None = None  # importable by name; called before any of the user's code is loaded
    command: tuple[str, ...] = ()
    ranks: int = 1
    device: str = "auto"  # "auto", "cpu" or "cuda"
    process_group: bool = True
    like_torchrun: bool = False  # set torchrun's variables, and leave it to the job to join a group
    env: dict[str, str] = field(default_factory=dict)
    sandbox: Sandbox | None = None  # `Session.sandboxed` sets it
    timeout: float | None = None
    memory_limit: int | None = None  # None: a little below what the machine or the cgroup has left
    sample_seconds: float | None = 0.1  # the shortest interval between memory samples; None takes none
    grace_seconds: float = 1.0  # how long peers may outlive a rank that failed
    exits_as_script: bool = False  # a function's threads and child processes are waited for, and its files closed


@dataclass(frozen=True)
class Protection:
    """What a trial's sandbox really did."""

    enforced_by: str  # the kernel's mechanism, if it was seen to refuse a write
    allows_network: bool = False
    has_escaped: bool = False  # a Python process ran without the hook, so the trial was ended
    kept_downloads: bool = False  # later trials find files that this one had to make
    refused_servers: tuple[str, ...] = ()
    redirected_folders: tuple[str, ...] = ()  # absolute paths that the job made, which exist only in its copy
    redirected_files: tuple[str, ...] = ()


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
    protection: Protection | None = None  # known once a sandboxed job has ended
    problem: str = ""  # why it was lost, or why a command could not start

    @property
    def succeeded(self) -> bool:
        return all(rank.state == "finished" for rank in self.ranks)
