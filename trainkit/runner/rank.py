"""The life of a rank: join the group, call the function, and report how it ended."""

import atexit
import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn, TextIO

from trainkit.meters import cuda
from trainkit.observers import frames, inside, wire
from trainkit.runner import exiting, imports, shipping, spawned_workers
from trainkit.runner.records import Job

# Jobs have their own uses for SIGUSR1 and SIGUSR2.
DUMP_SIGNAL = getattr(signal, "SIGRTMAX", None) or getattr(signal, "SIGINFO", None)
HEARTBEAT_SECONDS = 0.15
# A rank that leaves at once can break a collective that its peers are still finishing.
LINGER_SECONDS = {"result": 1.0, "crash": 0.25}


@dataclass(frozen=True)
class Orders:
    job: Job
    rank: int
    parcel: shipping.Parcel
    scratch: Path
    rendezvous_file: Path
    dump_file: Path
    env: dict[str, str]
    path: list[str]
    local_rank: int  # among the ranks on this machine, torchrun's included


def main() -> NoReturn:
    """The entry point of a spawned rank."""
    incoming, outgoing = wire.take_standard_streams()
    serve(next(wire.messages(incoming)), outgoing)


def serve(orders: Orders, events: int) -> NoReturn:
    inside.link.pid, inside.link.descriptor, inside.link.scratch = os.getpid(), events, orders.scratch
    inherited_modules = set(sys.modules)
    try:
        kind, data = "result", _call(orders)
    except BaseException as error:
        if os.getpid() != inside.link.pid:  # the user's code forked, and this is its child
            os._exit(error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1)
        if isinstance(error, SystemExit) and not error.code:
            kind, data = "result", shipping.pack_result(None, [], orders.scratch)
        else:
            kind, data = "crash", pickle.dumps(frames.crash_from(error))
    report = partial(_report_and_exit, kind, data, inherited_modules)
    try:
        if orders.job.exits_as_script:
            exiting.as_a_script(give_up=report if kind == "crash" else None)
        elif kind == "result":
            atexit._run_exitfuncs()
    finally:
        report()


def _report_and_exit(kind: str, data: bytes, inherited_modules: set[str]) -> NoReturn:
    try:
        _report_progress()
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        inside.emit("imported", imports.libraries_loaded_since(inherited_modules))
        for descriptor in (1, 2):  # the keeper then knows that it has all the output
            os.dup2(0, descriptor)  # the null device, which a rank that is out of descriptors could not open
        inside.send(kind, data)
        time.sleep(LINGER_SECONDS[kind])
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0 if kind == "result" else 1)


def _call(orders: Orders) -> bytes:
    _become_new_process(orders)
    inside.emit("ready", _join_group(orders))
    threading.Thread(target=_heartbeat, name="trainkit-heartbeat", daemon=True).start()
    if orders.job.prepare:
        orders.job.prepare()
    shipped, definitions = shipping.unpack(orders.parcel)
    assert orders.job.fn is not None
    result = orders.job.fn(shipped, *orders.job.args)
    if (torch := sys.modules["torch"]).cuda.is_initialized():
        torch.cuda.synchronize()  # NCCL's collectives return at once, and peers still need this rank's part
    return shipping.pack_result(result, definitions, orders.scratch)


def _become_new_process(orders: Orders) -> None:
    """Shed what a fork inherits and a fresh `python script.py` would not have."""
    dump = os.open(orders.dump_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.enable(dump)
    if DUMP_SIGNAL:
        faulthandler.register(DUMP_SIGNAL, dump)
    sys.stdout, sys.stderr = _text_stream(1), _text_stream(2)
    os.environ.update(orders.env)
    sys.path[:] = orders.path
    sys.argv = [""]

    import torch

    torch.default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if orders.job.ranks > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // orders.job.ranks))
    sys.modules["__main__"] = ModuleType("__main__")
    # multiprocessing's sockets then lie in the run's folder, which is removed even after a kill.
    multiprocessing.current_process()._config["tempdir"] = str(orders.scratch)  # type: ignore[attr-defined]
    atexit._clear()
    imports.distrust_user_bytecode()
    spawned_workers.install()


def _text_stream(descriptor: int) -> TextIO:
    return open(descriptor, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)


def _join_group(orders: Orders) -> dict[str, Any]:
    import torch
    import torch.distributed as dist

    from trainkit.runner import devices

    job = orders.job
    if job.process_group:
        store = dist.FileStore(str(orders.rendezvous_file), job.ranks)
        placement = devices.join(store, orders.rank, job.ranks, orders.local_rank, job.ranks, job.device)
    else:
        placement = devices.alone(job.device, orders.local_rank)
    environment = {"torch": str(torch.__version__)}
    if placement.device != "cpu":
        environment["CUDA"] = str(torch.version.cuda or torch.version.hip)
        names = [torch.cuda.get_device_name()] if job.process_group else [card.name for card in cuda.nvml_cards()]
        environment |= {"GPU": ", ".join(sorted(set(names)))} if names else {}
    if placement.fallback:
        environment["fell back to"] = placement.fallback
    return {"backend": placement.backend, "device": placement.device.partition(":")[0], "environment": environment}


def _heartbeat() -> None:
    with suppress(OSError):  # the run is over
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            _report_progress()


def _report_progress() -> None:
    inside.flush()
    with suppress(RuntimeError, KeyError, AttributeError):  # after a device-side assert, or in the midst of start-up
        if sample := cuda.sample():
            inside.emit("cuda", sample)
