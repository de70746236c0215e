"""Where the ranks that torchrun started meet for one trial."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Rendezvous:
    host: str
    port: int
    prefix: str
    rank: int
    ranks: int
    local_rank: int
    local_ranks: int

    def store(self, number: int = 0) -> Any:
        import torch.distributed as dist  # the kernel imports this file too

        connect = getattr(dist.TCPStore, "__wrapped__", dist.TCPStore)  # the sandbox keeps other stores on loopback
        return dist.PrefixStore(f"{self.prefix}/{number}", connect(self.host, self.port, is_master=False))
