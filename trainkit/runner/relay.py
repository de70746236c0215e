"""Connects a command to this process's standard streams, as if it had been started alone."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from trainkit.meters import machine
from trainkit.runner.records import Console


class Relay:
    """Writes to the streams that were in place when it was made. In a notebook, the live view shows the output."""

    def __init__(self) -> None:
        self.echoes = not machine.in_kernel()
        self._streams: list[Any] = [sys.stdout, sys.stderr] if self.echoes else []
        with suppress(OSError, AttributeError, ValueError):  # a stream with no descriptor
            if self.echoes and os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno()):
                del self._streams[1]  # one pipe keeps their order

    @contextmanager
    def console(self) -> Iterator[Console]:
        stdin = None
        with suppress(OSError):
            stdin = os.dup(0) if self.echoes and os.name == "posix" else None
        try:
            yield Console(tuple(map(_terminal_size, self._streams)) or (None,), stdin)
        finally:
            if stdin is not None:
                os.close(stdin)

    def write(self, place: int, output: bytes) -> None:
        if self.echoes:
            stream = self._streams[place]
            with suppress(OSError, ValueError):  # a closed terminal or a full disk must not end the job
                if hasattr(stream, "buffer"):
                    stream.buffer.write(output)
                else:
                    stream.write(output.decode(errors="replace"))
                stream.flush()

    def say(self, text: str) -> None:
        """A line of trainkit's own, among the job's."""
        self.write(-1, f"\ntrainkit: {text}\n".encode(errors="replace"))


def _terminal_size(stream: Any) -> tuple[int, int] | None:
    with suppress(OSError, AttributeError, ValueError):
        columns, rows = os.get_terminal_size(stream.fileno())
        return (rows, columns) if os.name == "posix" else None
    return None
