"""`replay`: explains a GPU memory snapshot, and tries it with other allocator options and GPU sizes.

A child process reads the file, so that no file can crash the caller or use up its memory.
"""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import trainkit
from trainkit.errors import BadInput, require_count
from trainkit.gpu_memory.gpus import parse_gpu
from trainkit.gpu_memory.replay import unpickling
from trainkit.gpu_memory.replay.recording import Recording
from trainkit.gpu_memory.replay.report import report_on
from trainkit.gpu_memory.settings import join_conf, parse_conf, split_conf
from trainkit.report import Report
from trainkit.run.host_meter import limits
from trainkit.units import MiB, format_bytes

# Generous bounds on what a real snapshot needs: about 5 bytes of memory per byte, and 0.03 s per MiB.
_MEMORY_PER_BYTE = 40
_SECONDS_PER_MIB = 2
_COMPRESSION = 200


def replay(
    snapshot_path: str | os.PathLike[str],
    *,
    conf: str | None = None,
    gpu: int | str | None = None,
    device: int | None = None,
) -> Report:
    """Open a file from `torch.cuda.memory._dump_snapshot`. Needs no GPU, and runs nothing that is in the file.

    `conf` takes the place of the job's `PYTORCH_CUDA_ALLOC_CONF`, and `gpu` is a GPU's name or size, as for `fit`.
    With either, the report's `peak_*_bytes` are modelled for that setting. `device` chooses one of several
    GPUs in the file.
    """
    if conf is not None:
        parse_conf(conf)
        conf = join_conf(split_conf(conf))
    gpu_bytes = None if gpu is None else parse_gpu(gpu).memory
    recordings = load_recordings(snapshot_path)
    return report_on(recordings, choose_device(recordings, device), conf, gpu_bytes)


def load_recordings(snapshot_path: str | os.PathLike[str]) -> list[Recording]:
    """One recording for each device in the file. Raises BadInput for anything but a snapshot of a used GPU."""
    if not isinstance(snapshot_path, str | os.PathLike):
        kind = type(snapshot_path).__name__
        raise BadInput(f"snapshot_path must be the path of a file, not a {kind}. {unpickling.HOW_TO_RECORD}")
    path = Path(os.path.expanduser(snapshot_path))
    answer = _read_in_child(path, _unpacked_size(path))
    if isinstance(answer, str):
        raise BadInput(f"{path} {answer}.")
    if not answer:
        raise BadInput(f"{path} has no segments and no events. It was saved before anything was put on a GPU.")
    return answer


def choose_device(recordings: list[Recording], device: int | None) -> Recording:
    """By default the device that ran out of memory, or else the one that reserved the most."""
    if device is None:
        return max(recordings, key=lambda recording: (bool(recording.failures), recording.peak_reserved))
    by_device = {recording.device: recording for recording in recordings}
    if require_count("device", device, least=0) not in by_device:
        raise BadInput(f"device {device} is not in this snapshot, which has {', '.join(map(str, by_device))}")
    return by_device[device]


def _unpacked_size(path: Path) -> int:
    """The size of the pickle, or an upper estimate if it is compressed."""
    try:
        if path.exists() and not path.is_file():
            raise BadInput(f"{path} is {'a folder' if path.is_dir() else 'not a regular file'}. Pass one snapshot.")
        size = path.stat().st_size
        with path.open("rb") as file:
            head = file.read(8)
    except BadInput:
        raise
    except (OSError, ValueError) as error:
        raise BadInput(f"{path} cannot be read: {getattr(error, 'strerror', error)}.") from None
    if size == 0:
        raise BadInput(f"{path} is empty.")
    if size > unpickling.LARGEST_FILE:
        raise BadInput(
            f"{path} is {format_bytes(size)}, and the limit is {format_bytes(unpickling.LARGEST_FILE)}. "
            'Record with fewer max_entries, or with stacks="python".'
        )
    return min(size * _COMPRESSION, unpickling.LARGEST_FILE) if unpickling.is_compressed(head) else size


def _read_in_child(path: Path, size: int) -> list[Recording] | str:
    plausible, usable = 512 * MiB + _MEMORY_PER_BYTE * size, max(limits().usable_bytes, 256 * MiB)
    seconds = 5 + _SECONDS_PER_MIB * size // MiB
    # -I and -S keep the working directory and site-packages out: reading needs only trainkit and Python.
    start = f"import sys; sys.path.append(sys.argv[1]); import {unpickling.__name__} as m; m.main(*sys.argv[2:])"
    home = str(Path(trainkit.__file__).parent.parent)
    command = [sys.executable, "-I", "-S", "-c", start, home, str(path), str(min(plausible, usable)), str(seconds)]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=10 * seconds)
    except subprocess.TimeoutExpired:
        return f"was still being read after {10 * seconds:,} s, far longer than a snapshot of its size takes"
    if done.returncode == 0:
        return pickle.loads(done.stdout)  # written by trainkit from checked numbers and text
    if done.returncode == unpickling.OUT_OF_MEMORY and usable < plausible:
        return f"needs more than the {format_bytes(usable)} of memory that is free here"
    if done.returncode == 1 and b"Traceback" in done.stderr:
        return f"could not be read ({done.stderr.decode(errors='replace').strip().splitlines()[-1]:.200})"
    return "is damaged or is not a snapshot: reading it took far more memory or time than a snapshot of its size needs"
