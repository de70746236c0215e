"""CUDA's streams and events. Nothing waits, but each stream has an allocator cache of its own, so they are counted."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch

from trainkit.inject.tracing.memory import DeviceMemory
from trainkit.inject.tracing.pretend import CUDA, replaced


class Event:
    def __init__(self, *_: Any, **__: Any) -> None:
        self.device = CUDA

    def query(self) -> bool:
        return True

    def elapsed_time(self, _: Any) -> float:
        return 1.0  # scripts divide by it

    def wait(self, *_: Any, **__: Any) -> None:
        return None

    record = synchronize = wait_event = wait_stream = wait


@contextmanager
def counting_streams(memory: DeviceMemory) -> Iterator[None]:
    numbers = count()

    class Stream(Event):
        def __init__(self, *_: Any, **__: Any) -> None:
            self.device, self.cuda_stream = CUDA, next(numbers)

        def record_event(self, event: Event | None = None) -> Event:
            return event or Event()

        def __enter__(self) -> "Stream":
            entered.append(self)
            memory.stream = self.cuda_stream
            return self

        def __exit__(self, *_: object) -> None:
            entered.pop()
            memory.stream = entered[-1].cuda_stream

    entered = [Stream()]
    with (
        replaced(torch.cuda, Stream=Stream, Event=Event, stream=lambda stream: stream or entered[-1]),
        replaced(torch.cuda, current_stream=lambda *_, **__: entered[-1], default_stream=lambda *_, **__: entered[0]),
        replaced(torch.Tensor, record_stream=lambda *_: None),
    ):
        yield
