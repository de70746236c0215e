"""Finds out what works on this machine before any of the user's code runs: a GPU with room, and NCCL."""

from contextlib import suppress
from dataclasses import dataclass

import torch
import torch.distributed as dist

from trainkit.errors import BadInput, first_line
from trainkit.inject import inside
from trainkit.units import MiB, format_bytes

LEAST_FREE_BYTES = 256 * MiB  # beside the context: for cuBLAS, NCCL's buffers and a small model


@dataclass(frozen=True)
class Placement:
    device: str  # "cpu" or "cuda:N"
    backend: str | None = None  # for this device's tensors: "nccl" or "gloo"
    fallback: str = ""  # what did not work, and what was used instead


def alone(wanted: str, local_rank: int) -> Placement:
    """For a job without a process group. It creates no CUDA context, since the job may never want one."""
    cards = _cards(wanted)
    return _taken(Placement(f"cuda:{local_rank % cards}" if cards else "cpu"))


def join(store: dist.Store, rank: int, ranks: int, local_rank: int, local_ranks: int, wanted: str) -> Placement:
    """Start the process group. The nodes may differ, and all ranks must choose the same device type and backend."""
    cards = _cards(wanted)
    card, problem = _free_card(cards, local_rank, local_ranks)
    # NCCL refuses two ranks on one GPU. gloo takes CUDA tensors for what DDP needs.
    best = "cpu" if card is None else "nccl" if cards >= local_ranks and dist.is_nccl_available() else "gloo"
    offers = [offer.split(":", 1) for offer in _from_every_rank(store, "offer", rank, ranks, f"{best}:{problem}")]
    if any(kind == "cpu" for kind, _ in offers):
        problem = next((problem for _, problem in offers if problem), "")
        if wanted == "cuda":
            raise BadInput(f'device="cuda" was asked for, but {problem or "another node has no CUDA device"}')
        _start("gloo", store, rank, ranks)
        return _taken(Placement("cpu", "gloo", f"the CPU, since {problem}" if problem else ""))
    torch.cuda.set_device(card)
    if all(kind == "nccl" for kind, _ in offers):
        errors = _from_every_rank(store, "nccl", rank, ranks, _try_nccl(store, rank, ranks))
        if not (problem := next(filter(None, errors), "")):
            return _taken(Placement(f"cuda:{card}", "nccl"))
        with suppress(Exception):
            dist.destroy_process_group()
    _start("gloo", store, rank, ranks)
    return _taken(Placement(f"cuda:{card}", "gloo", f"gloo, since NCCL failed to start ({problem})" if problem else ""))


def _cards(wanted: str) -> int:
    cards = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    if wanted == "cuda" and not cards:
        raise BadInput(f'device="cuda" was asked for, but torch {torch.__version__} finds no CUDA device here')
    return cards


def _free_card(cards: int, local_rank: int, local_ranks: int) -> tuple[int | None, str]:
    """This rank's own GPU, or else a spare one that no other rank would turn to."""
    problems = []
    for card in range(local_rank % cards, cards, local_ranks) if cards else ():
        try:
            free = torch.cuda.mem_get_info(card)[0]
            torch.zeros(1, device=card)
        except torch.cuda.OutOfMemoryError:  # its text lists whoever is on the GPU just now, our other ranks too
            problems.append(f"GPU {card} is full")
            continue
        except RuntimeError as error:  # too full for a context, in exclusive-process mode, or too old for this torch
            problems.append(f"GPU {card} cannot be used ({_quoted(error)})")
            continue
        if free >= LEAST_FREE_BYTES:
            return card, ""
        problems.append(f"GPU {card} has only {format_bytes(free)} free")
    return None, next(iter(problems), "")


def _try_nccl(store: dist.Store, rank: int, ranks: int) -> str:
    """Its error, if any. NCCL connects only at the first collective, which would be blamed on the user's model."""
    try:
        _start("cpu:gloo,cuda:nccl", store, rank, ranks)
        dist.all_reduce(torch.empty(1, device="cuda"))
        torch.cuda.synchronize()
    except Exception as error:
        return _quoted(error)
    return ""


def _start(backend: str, store: dist.Store, rank: int, ranks: int) -> None:
    dist.init_process_group(backend, store=dist.PrefixStore(backend, store), rank=rank, world_size=ranks)
    if ranks > 1:
        dist.all_reduce(torch.zeros(1))  # nobody starts, and so nobody fails, before all have joined


def _from_every_rank(store: dist.Store, topic: str, rank: int, ranks: int, own: str) -> list[str]:
    store.set(f"{topic}/{rank}", f"={own}")  # a store may refuse an empty value
    return [store.get(f"{topic}/{other}").decode()[1:] for other in range(ranks)]


def _taken(placement: Placement) -> Placement:
    inside.link.device = placement.device
    if placement.backend and placement.device != "cpu":  # the job's own figures start from nothing
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return placement


def _quoted(error: Exception) -> str:
    return first_line(str(error)) or type(error).__name__
