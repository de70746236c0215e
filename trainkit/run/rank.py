"""Runs one rank: it joins the process group, calls the function, reports the result and exits as a script would."""

import atexit
import ctypes
import faulthandler
import gc
import io
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn, TextIO

from trainkit.inject import frames, inside, journal, startup
from trainkit.inject.frames import is_user_file
from trainkit.inject.loop.options import LoopOptions, TrainingOptions
from trainkit.inject.sandbox import guard
from trainkit.run import gpu_meter, imports, interpreter, shipping
from trainkit.run.records import Job, RankStatus
from trainkit.run.source import Source

CRASH_PATIENCE = 30.0  # after an exception, a thread may wait for work that will never come
# Jobs have their own uses for SIGUSR1 and SIGUSR2.
DUMP_SIGNAL = getattr(signal, "SIGRTMAX", None) or getattr(signal, "SIGINFO", None)
HEARTBEAT_SECONDS = 0.15
# A rank that leaves at once can break a collective that its peers are still finishing.
LINGER_SECONDS = {"result": 1.0, "failed": 0.25}


@dataclass(frozen=True)
class Assignment:
    job: Job
    rank: int
    payload: shipping.Payload
    env: dict[str, str]
    path: list[str]
    local_rank: int  # among the ranks on this machine, torchrun's included

    @property
    def folder(self) -> Path:
        """The job's own. The one around it is the run's."""
        assert self.job.folder
        return self.job.folder

    @property
    def dump_file(self) -> Path:
        return self.folder / f"stack-{self.rank}"


def main() -> NoReturn:
    """The entry point of a spawned rank."""
    incoming, outgoing = interpreter.take_standard_streams()
    serve(next(interpreter.messages(incoming)), outgoing)


def serve(assignment: Assignment, supervisor: int) -> NoReturn:
    inside.link.pid, inside.link.scratch = os.getpid(), assignment.folder.parent
    journal.keep_in(assignment.folder)
    inherited_modules = set(sys.modules)
    data: object
    try:
        kind, data = "result", _call(assignment, supervisor)
    except BaseException as error:
        if os.getpid() != inside.link.pid:  # the user's code forked, and this is its child
            os._exit(error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1)
        if isinstance(error, SystemExit) and not error.code:
            kind, data = "result", None
        else:
            kind, data = "failed", frames.crash_from(error)
    report = partial(_report_and_exit, supervisor, kind, data, inherited_modules)
    try:
        if assignment.job.exits_as_script:
            _end_as_a_script(give_up=report if kind == "failed" else None)
        elif kind == "result":
            atexit._run_exitfuncs()
    finally:
        report()


def _call(assignment: Assignment, supervisor: int) -> Path | None:
    """Returns the file that holds the function's result, unless that is None."""
    _become_new_process(assignment)
    if assignment.job.sandbox:  # before any thread starts, since Linux applies the sandbox's rules to each thread
        guard.enter(assignment.job.sandbox)
    _join_group(assignment)
    stays_on_cpu = assignment.job.process_group and inside.link.device == "cpu"  # any other job picks its own device
    interpreter.send(supervisor, RankStatus("running", may_hold_gpu=not stays_on_cpu))
    threading.Thread(target=_heartbeat, name="trainkit-heartbeat", daemon=True).start()
    if assignment.job.startup_env:  # a new interpreter would have done this in `sitecustomize`
        os.environ.update(assignment.job.startup_env)
        startup.enter(str(assignment.folder))
    shipped, definitions = shipping.unpack(assignment.payload)
    assert assignment.job.fn is not None
    result = assignment.job.fn(shipped, *assignment.job.args)
    if (torch := sys.modules["torch"]).cuda.is_initialized():
        torch.cuda.synchronize()  # NCCL's collectives return at once, and peers still need this rank's part
    return None if result is None else shipping.pack_result(result, definitions, assignment.folder)


def run_program(code: Source | dict[str, Any], loop: LoopOptions | None) -> None:
    """The `fn` of a trial. The loops are imported here, since they import torch and the kernel should not."""
    if loop is None:
        assert isinstance(code, Source)
        return code.run_as_main()
    from trainkit.inject.loop.loading import run_epochs
    from trainkit.inject.loop.training import Training

    if isinstance(loop, TrainingOptions) and loop.alone:
        from trainkit.inject.loop import model_alone

        return model_alone.run(code, loop)
    functions = code.load() if isinstance(code, Source) else code
    Training(functions, loop).run() if isinstance(loop, TrainingOptions) else run_epochs(functions, loop)


def _become_new_process(assignment: Assignment) -> None:
    """Shed what a fork inherits and a fresh `python script.py` would not have."""
    dump = os.open(assignment.dump_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.enable(dump)
    if DUMP_SIGNAL:
        faulthandler.register(DUMP_SIGNAL, dump)
    sys.stdout, sys.stderr = _text_stream(1), _text_stream(2)
    os.environ.update(assignment.env)
    sys.path[:] = assignment.path
    sys.argv = [""]

    import torch

    torch.default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if assignment.job.ranks > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // assignment.job.ranks))
    sys.modules["__main__"] = ModuleType("__main__")
    # multiprocessing's sockets then lie in the run's folder, which is removed even after a kill.
    multiprocessing.current_process()._config["tempdir"] = str(assignment.folder.parent)  # type: ignore[attr-defined]
    atexit._clear()
    imports.distrust_user_bytecode()
    shipping.install()


def _text_stream(descriptor: int) -> TextIO:
    return open(descriptor, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)


def _join_group(assignment: Assignment) -> None:
    import torch
    import torch.distributed as dist

    from trainkit.run import devices

    journal.tell("torch", str(torch.__version__))
    job = assignment.job
    if job.process_group and (at := job.rendezvous):
        placement = devices.join(at.store(), at.rank, at.ranks, at.local_rank, at.local_ranks, job.device)
    elif job.process_group:
        store = dist.FileStore(str(assignment.folder / "rendezvous"), job.ranks)
        placement = devices.join(store, assignment.rank, job.ranks, assignment.local_rank, job.ranks, job.device)
    else:
        placement = devices.alone(job.device, assignment.local_rank)
    environment = {}
    if placement.device != "cpu":
        environment["CUDA"] = str(torch.version.cuda or torch.version.hip)
        names = [torch.cuda.get_device_name()] if job.process_group else [card.name for card in gpu_meter.nvml_cards()]
        environment |= {"GPU": ", ".join(sorted(set(names)))} if names else {}
    if placement.fallback:
        environment["fell back to"] = placement.fallback
    journal.tell("ready", (placement.backend, placement.device.partition(":")[0], environment))


def _heartbeat() -> None:
    with suppress(OSError):  # the run is over
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            _report_progress()


def _report_progress() -> None:
    inside.flush()
    with suppress(RuntimeError, KeyError, AttributeError):  # after a device-side assert, or in the midst of start-up
        if sample := gpu_meter.sample():
            journal.tell("cuda", sample)


def _end_as_a_script(give_up: Callable[[], object] | None) -> None:
    """Wait for threads and child processes, run exit functions, and close what was left open."""
    if give_up:
        timer = threading.Timer(CRASH_PATIENCE, _give_up, [give_up])
        timer.daemon = True
        timer.start()
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    for child in multiprocessing.active_children():
        if not child.daemon:
            child.join()
    logging.shutdown()
    _close_files()


def _give_up(report: Callable[[], object]) -> None:
    _close_files()
    report()


def _close_files() -> None:
    """Each object is finalised before the file under it. What the warm server made is frozen, and is not listed."""
    objects = gc.get_objects()
    places = {kind: _place_in_order(kind) for kind in set(map(type, objects))}
    standard = [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]
    kept = {id(part) for stream in standard for part in (stream, getattr(stream, "buffer", None))}
    found = [each for each in objects if places[type(each)] is not None and id(each) not in kept]
    for each in sorted(found, key=lambda each: places[type(each)] or 0):
        with suppress(Exception):
            if not isinstance(each, io.IOBase):
                each.__del__()
            elif each.writable():
                each.close()
    if sys.platform != "win32":
        ctypes.CDLL(None).fflush(None)


def _place_in_order(kind: Any) -> int | None:
    if issubclass(kind, io.RawIOBase | io.BytesIO | io.StringIO):
        return None
    if issubclass(kind, io.BufferedWriter | io.BufferedRandom):
        return 3
    if issubclass(kind, io.IOBase):  # gzip and its like lie between the text and the file
        return 1 if issubclass(kind, io.TextIOBase) else 2
    code = next(
        (getattr(vars(base)["__del__"], "__code__", None) for base in kind.__mro__ if "__del__" in vars(base)), None
    )
    return 0 if code and (is_user_file(code.co_filename) or kind.__module__ in ("zipfile", "shelve", "wave")) else None


def _report_and_exit(supervisor: int, kind: str, data: object, inherited_modules: set[str]) -> NoReturn:
    try:
        _report_progress()
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        for descriptor in (1, 2):  # the supervisor then knows that it has all the output
            os.dup2(0, descriptor)  # the null device, which a rank that is out of descriptors could not open
        journal.tell(kind, data)
        uses_cuda = "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()
        imported = tuple(imports.libraries_loaded_since(inherited_modules))
        interpreter.send(supervisor, RankStatus("finished" if kind == "result" else "failed", uses_cuda, imported))
        time.sleep(LINGER_SECONDS[kind])
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0 if kind == "result" else 1)
