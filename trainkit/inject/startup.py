"""Passes a tool's configuration to every Python process of a job, and applies it before the job's first line."""

import atexit
import os
import pickle
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, Protocol

from trainkit.inject import journal
from trainkit.inject.frames import crash_from
from trainkit.inject.patches import Patcher, after_import

HOOK = str(Path(__file__).with_name("hook"))
HOOK_FILE = Path(HOOK, "sitecustomize.py")
OLDEST_TORCH = (2, 2)
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd")  # NVIDIA's driver, and AMD's
OnCpu = Literal["never", "when-asked", "no-accelerator", "if-needed", "always"]
_entered: list["JobConfig"] = []


class Observing(Protocol):
    """A tool's plan for one run of a job, which calls the tool's observers: for `check`, gradients/observe/rank.py."""

    def observe(self, patcher: Patcher) -> None:
        """Called in every process of the job, as soon as it has imported torch."""


@dataclass(frozen=True)
class JobConfig:
    plan: Observing | None = None
    seed: bool = False  # make an unseeded script repeat, each rank in its own way
    # When CUDA code goes to the CPU. "when-asked" is "no-accelerator", but changes nothing until the job asks for CUDA.
    on_cpu: OnCpu = "if-needed"
    gpus: int = 1  # how many the job needs
    claim_gpus: bool = True  # on the CPU, the user's own code is told that it has them, and takes its usual path
    edits: Mapping[str, str] = field(default_factory=dict)  # the text to run in place of some files


def write_config(config: JobConfig, folder: Path, env: Mapping[str, str]) -> dict[str, str]:
    """The variables to add to `env` so that the job follows `config`, and keeps its journals in `folder`."""
    (folder / "config").write_bytes(pickle.dumps(config, protocol=4))
    added = {"TRAINKIT_JOB": str(folder), "PYTHONPATH": os.pathsep.join(filter(None, (HOOK, env.get("PYTHONPATH"))))}
    if config.seed:
        added["PYTHONHASHSEED"] = env.get("PYTHONHASHSEED", "0")
    return added


def enter(folder: str) -> None:
    if _entered:
        return
    config: JobConfig = pickle.loads(Path(folder, "config").read_bytes())
    _entered.append(config)
    sys.path[:] = [entry for entry in sys.path if entry != HOOK]  # Ray and multiprocessing copy it to other jobs
    journal.keep_in(Path(folder))
    patcher = Patcher()
    if "TRAINKIT_SANDBOX" in os.environ:
        from trainkit.inject.sandbox import guard  # a real job does not wait for this import

        guard.guard_python()
    if config.edits:
        from trainkit.inject import edits

        edits.install(config.edits, patcher)
    patcher.wrap(sys, "excepthook", _record_uncaught)
    patcher.wrap(sys, "exit", _record_exit)
    after_import("multiprocessing.process", lambda module: patcher.wrap(module.BaseProcess, "run", _record_failure))
    after_import("torch", partial(_observe, config, Patcher()))


def gpus_of_the_job() -> int:
    return max((config.gpus for config in _entered), default=1)


def _observe(config: JobConfig, patcher: Patcher, torch: Any) -> None:
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < OLDEST_TORCH:
        return journal.tell("too-old", f"torch {torch.__version__}")
    try:
        journal.tell("torch", str(torch.__version__))
        if _goes_to_cpu(config, torch):
            from trainkit.inject import cpu

            journal.tell("on_cpu", True)
            redirects = Patcher()
            if config.on_cpu == "when-asked":
                cpu.send_cuda_to_cpu_when_asked(redirects)
            else:
                cpu.send_cuda_to_cpu(redirects, config.gpus if config.claim_gpus else 0)
            patcher.wrap(torch, "compile", partial(cpu.make_way_for_compile, redirects, config.claim_gpus))
            patcher.missing += redirects.missing
        if config.seed:
            from trainkit.inject.seeds import seed_process

            seed_process(patcher)
        if config.plan:
            config.plan.observe(patcher)
    except Exception:
        patcher.undo()
        journal.tell("blind", traceback.format_exc())
    if patcher.missing:
        journal.tell("blind", f"torch {torch.__version__} has no {', '.join(patcher.missing)}")


def _goes_to_cpu(config: JobConfig, torch: Any) -> bool:
    if config.on_cpu in ("never", "always"):
        return config.on_cpu == "always"
    if config.on_cpu == "when-asked" and any(map(os.path.exists, _GPU_DEVICES)) and torch.backends.cuda.is_built():
        return False  # counting may start the driver before the job has set CUDA_VISIBLE_DEVICES
    if config.on_cpu in ("when-asked", "no-accelerator"):  # a real job keeps whatever it would have used
        is_built_for_another = torch.backends.mps.is_available() or getattr(torch.version, "xpu", None)
        if is_built_for_another or any(map(find_spec, ("torch_xla", "torch_npu", "habana_frameworks"))):
            return False
    return torch.cuda.device_count() < config.gpus


def _record_uncaught(show: Callable[..., None], kind: type, error: BaseException, trace: Any) -> None:
    if isinstance(error, Exception):
        _record(error)
    show(kind, error, trace)


def _record_exit(leave: Callable[..., None], status: object = None, /) -> None:
    """Hydra, for example, catches the job's exception, prints it and calls `sys.exit(1)`."""
    with suppress(Exception):
        if status:
            atexit.unregister(journal.tell_normal_end)
        if status and isinstance(error := sys.exc_info()[1], Exception) and type(error).__module__ != "argparse":
            _record(error)
        elif isinstance(status, str):
            journal.tell("exit-message", status)
    leave(status)


def _record_failure(run: Callable[..., None], process: Any) -> None:
    try:
        run(process)
    except (Exception, SystemExit) as error:
        # torch's `spawn` turns a rank's exception into an exit status.
        cause = error.__context__ if isinstance(error, SystemExit) and error.code else error
        if isinstance(cause, Exception):
            _record(cause)
        raise


def _record(error: Exception) -> None:
    crash = crash_from(error)
    if not crash.is_echo:
        journal.tell("crash", crash)
