"""Who holds the card, by the figures of an out-of-memory message."""

from trainkit.allocator.shortage import OTHERS_SHARE, Occupancy, large_overhead
from trainkit.messages.rules.oom_figures import OomFigures


def divide(figures: OomFigures) -> Occupancy | None:
    """None if the message has too few figures."""
    total, requested, free = figures.total, figures.requested, figures.free
    own = figures.this_process
    allocated = figures.allocated
    if not total or requested is None or free is None or allocated is None:
        return None
    reserved = max(allocated, figures.reserved or 0)
    others = list(figures.processes)
    if own is None:
        # In a container NVML lists the job under its host pid: it is the smallest entry that can hold its memory.
        candidates = [process for process in others if process[1] >= reserved * 0.99]
        if candidates:
            others.remove(job := min(candidates, key=lambda process: process[1]))
            # If it is far larger than a job with these tensors, it may be someone else's after all.
            own = job[1] if job[1] - reserved < large_overhead(total) else None
    free = free if free <= total else 0  # ROCm has printed a negative figure as a huge one
    outside = max(0, total - free - reserved)
    own_overhead = min(outside, max(0, (own or 0) - reserved))
    held = min(outside - own_overhead, sum(used for _, used in others))
    pids = [pid for pid, _ in sorted(others, key=lambda process: -process[1])]
    rest = outside - own_overhead - held
    return Occupancy(
        total, requested, allocated, reserved - allocated, own_overhead, free, held, rest, figures.allowed, pids
    )


def is_crowded(figures: OomFigures) -> bool:
    """Whether the list of processes alone shows that others are to blame, in a message that is cut short."""
    total, held = figures.total, sorted(used for _, used in figures.processes)
    if not total or (figures.allocated or 0) + (figures.requested or 0) > total:
        return False
    # Unless the job is named apart, it may be the largest entry.
    return sum(held if figures.names_this_process else held[:-1]) >= OTHERS_SHARE * total
