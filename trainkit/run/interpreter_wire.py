"""Pickled messages over a pipe between two of trainkit's own processes.

multiprocessing's Connection cannot wrap a child's standard streams on Windows, and buffered files hold
locks that a fork would inherit, so this works on bare descriptors.
"""

import os
import pickle
import struct
from collections.abc import Iterator
from typing import Any

_LENGTH = struct.Struct("!Q")


def send(descriptor: int, message: object) -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    for part in (_LENGTH.pack(len(data)), data):
        rest = memoryview(part)
        while rest:
            rest = rest[os.write(descriptor, rest[: 1 << 24]) :]


def messages(descriptor: int) -> Iterator[Any]:
    """Each whole message, until the other end closes."""
    while (header := _read(descriptor, _LENGTH.size)) and (data := _read(descriptor, *_LENGTH.unpack(header))):
        yield pickle.loads(data)


def _read(descriptor: int, size: int) -> bytearray | None:
    data = bytearray()
    while len(data) < size:
        chunk = os.read(descriptor, min(size - len(data), 1 << 20))
        if not chunk:
            return None
        data += chunk
    return data


def take_standard_streams() -> tuple[int, int]:
    """Keep stdin and stdout for messages alone. Whatever is printed goes to stderr from here on."""
    incoming, outgoing = os.dup(0), os.dup(1)
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)
    os.dup2(2, 1)
    return incoming, outgoing
