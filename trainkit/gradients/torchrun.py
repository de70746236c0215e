"""Under torchrun, each worker runs one rank of every trial, and the workers share records through torchrun's store."""

import atexit
import os
import pickle
import sys
import time
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import Any

from trainkit.inject.rendezvous import Rendezvous

_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_WAIT = timedelta(hours=1)
_LEAVING_SECONDS = 30


def torchrun_ranks() -> int | None:
    """How many ranks torchrun has started, if this process is one of several."""
    if "TORCHELASTIC_RUN_ID" in os.environ and all(name in os.environ for name in _NAMES):
        ranks = int(os.environ["WORLD_SIZE"])
        return ranks if ranks > 1 else None
    return None


class Cluster:
    def __init__(self) -> None:
        # The store must outlive each trial, so this process holds it. No user code runs here, and nothing forks.
        from torch.distributed import rendezvous

        self._store, self.rank, self.ranks = next(rendezvous("env://"))
        self._root = f"trainkit/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self.local_ranks = int(os.environ["LOCAL_WORLD_SIZE"])
        self._round, self._waits = 0, False
        atexit.register(self._leave_together)

    def environment(self) -> dict[str, str]:
        return {name: os.environ[name] for name in _NAMES}

    def next_rendezvous(self) -> Rendezvous:
        self._round, self._waits = self._round + 1, False
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        local = int(os.environ["LOCAL_RANK"]), self.local_ranks
        return Rendezvous(host, port, self._key("group"), self.rank, self.ranks, *local)

    def all_wait(self, own_rank_waits: bool) -> bool:
        """Whether no worker's rank can go on. One that has ended counts as waiting."""
        change, self._waits = int(own_rank_waits) - self._waits, own_rank_waits
        return self._store.add(self._key("waiting"), change) >= self.ranks

    def exchange(self, value: Any) -> list[Any]:
        """Every worker's value for the current rendezvous, in order of rank."""
        data = pickle.dumps(value)
        pieces = [data[start : start + 2**22] for start in range(0, len(data), 2**22)]  # the store caps a value at 8 MB
        for index, piece in enumerate(pieces):
            self._store.set(self._key(f"record/{self.rank}/{index}"), piece)
        self._store.set(self._key(f"pieces/{self.rank}"), str(len(pieces)))
        self._store.wait([self._key(f"pieces/{rank}") for rank in range(self.ranks)], _WAIT)
        return [self._read(rank) for rank in range(self.ranks)]

    def _read(self, rank: int) -> Any:
        count = int(self._store.get(self._key(f"pieces/{rank}")))
        return pickle.loads(b"".join(self._store.get(self._key(f"record/{rank}/{index}")) for index in range(count)))

    def _key(self, name: str) -> str:
        return f"{self._root}/{self._round}/{name}"

    def _leave_together(self) -> None:
        """torchrun ends every worker when one exits with a failure, so none exits until the report is written."""
        with suppress(RuntimeError, OSError, ValueError):  # the store's host may be the first to go
            sys.stdout.flush()
            self._store.add(f"{self._root}/leaving", 1)
            deadline = time.monotonic() + _LEAVING_SECONDS
            while self._store.add(f"{self._root}/leaving", 0) < self.ranks and time.monotonic() < deadline:
                time.sleep(0.02)


@cache
def cluster() -> Cluster:
    return Cluster()
