"""Sending from a thread, so that a reader who is busy never holds up the sender."""

import queue
import threading
from collections.abc import Callable

from trainkit.run import interpreter_wire

BACKED_UP_AT = 200


class Outbox:
    def __init__(self, descriptor: int, close: Callable[[int], None]) -> None:
        self._queue: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=self._drain, args=(descriptor, close), name="trainkit-outbox", daemon=True
        )
        self._thread.start()

    @property
    def is_backed_up(self) -> bool:
        return self._queue.qsize() > BACKED_UP_AT

    def put(self, message: object) -> None:
        self._queue.put(message)

    def close(self, wait: float = 0) -> None:
        """The descriptor closes once what is queued has gone."""
        self._queue.put(None)
        self._thread.join(wait)

    def _drain(self, descriptor: int, close: Callable[[int], None]) -> None:
        try:
            while (message := self._queue.get()) is not None:
                interpreter_wire.send(descriptor, message)
        except OSError:
            pass  # the reader has gone, which the other direction reports
        finally:
            close(descriptor)
