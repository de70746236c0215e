"""Opens a snapshot's pickle without running anything in it. `load_recordings` runs this in a child process."""

import bz2
import gc
import gzip
import io
import lzma
import os
import pickle
import sys
import zipfile
from pathlib import Path
from typing import IO, Any, NoReturn

from trainkit.errors import BadInput
from trainkit.gpu_memory.replay.recording import Recording
from trainkit.gpu_memory.replay.snapshot import read_snapshot
from trainkit.units import GiB, format_bytes

LARGEST_FILE = 4 * GiB
HOW_TO_RECORD = "Snapshots are written by torch.cuda.memory._dump_snapshot"
_CUT_SHORT = "is cut short: saving or copying it did not finish"
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_ZIP = b"PK\x03\x04"
OUT_OF_MEMORY = 12


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise BadInput(
            f"is not a memory snapshot: it refers to {f'{module}.{name}'!r:.100}, and a snapshot holds only "
            "plain data. Nothing in it was run"
        )


class _Capped(io.RawIOBase):
    """Applies the limit on file size to a decompressor's output."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._left = stream, LARGEST_FILE

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        self._left -= len(data)
        if self._left < 0:
            raise BadInput(f"unpacks to more than the limit of {format_bytes(LARGEST_FILE)}")
        buffer[: len(data)] = data
        return len(data)


def is_compressed(head: bytes) -> bool:
    return head.startswith((_ZIP, *_DECOMPRESSORS))


def read_file(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            stream = _unpacked(file)
            if (head := stream.peek(64)[:64])[:1] != pickle.PROTO:
                pointer = head.startswith(b"version https://git-lfs")
                raise BadInput(f"is {'a Git LFS pointer, ' if pointer else ''}not a pickle. {HOW_TO_RECORD}")
            return _PlainUnpickler(stream).load()
    except (BadInput, MemoryError):
        raise
    except (EOFError, zipfile.BadZipFile):
        raise BadInput(_CUT_SHORT) from None
    except Exception as error:  # damaged bytes can make the unpickler raise nearly anything
        raise BadInput(_CUT_SHORT if "truncated" in str(error) else f"is damaged ({error!s:.100})") from None


def _unpacked(file: io.BufferedReader) -> io.BufferedReader:
    head = file.peek(8)
    if head.startswith(_ZIP):
        return io.BufferedReader(_Capped(_only_member(zipfile.ZipFile(file))))
    for magic, decompress in _DECOMPRESSORS.items():
        if head.startswith(magic):
            return io.BufferedReader(_Capped(decompress(file)))
    return file


def _only_member(archive: zipfile.ZipFile) -> IO[bytes]:
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    names = [name for name in names if name.endswith("/data.pkl")] or names  # as `torch.save` writes it
    if len(names) != 1:
        raise BadInput(f"is a zip of {len(names):,} files. Unpack it and pass one snapshot")
    return archive.open(names[0])


def _limit(memory: int, seconds: int) -> None:
    """A few bytes of pickle can ask for any amount of memory or time."""
    if sys.platform == "linux":
        import resource

        for kind, most in ((resource.RLIMIT_AS, memory), (resource.RLIMIT_CPU, seconds), (resource.RLIMIT_CORE, 0)):
            hard = resource.getrlimit(kind)[1]
            resource.setrlimit(kind, (most if hard == resource.RLIM_INFINITY else min(most, hard), hard))


def main(path: str, memory: str, seconds: str) -> NoReturn:
    """Write the recordings, or the reason for refusing the file, to standard output."""
    _limit(int(memory), int(seconds))
    gc.disable()  # millions of new dicts would trigger collections that find nothing
    answer: list[Recording] | str
    try:
        snapshot = read_file(Path(path))
        answer = read_snapshot(snapshot)
    except BadInput as error:
        answer = str(error)
    except MemoryError:
        os._exit(OUT_OF_MEMORY)
    pickle.dump(answer, sys.stdout.buffer)
    sys.stdout.flush()
    os._exit(0)  # taking the snapshot apart object by object would only cost time
