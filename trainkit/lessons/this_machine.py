"""What this machine offers the lessons."""

from trainkit.exhibits import Table
from trainkit.report import Report
from trainkit.run import gpu_meter as cuda
from trainkit.run import host_meter, interpreter, machine
from trainkit.units import format_bytes


def free_bytes() -> int:
    """What a demonstration may take: the machine's free memory, or its cgroup's if that is less."""
    return host_meter.limits().usable_bytes


def describe(first_run: Report) -> Table:
    """torch's view comes from `first_run`, the report of a launch, so that the kernel need not import it."""
    limits, facts = host_meter.limits(), first_run.facts
    on_gpu = facts["device"] == "cuda"
    cards = ", ".join(f"{card.name} ({format_bytes(card.total_bytes)})" for card in cuda.cards())
    capped = " under a cgroup limit" if limits.cgroup_limit_bytes else ""
    rows = [
        ["torch", first_run.environment.get("torch", "unknown"), f"Ranks talk through {facts['backend']}"],
        ["Cores", str(machine.cores()), "Two are enough"],
        ["Free memory", format_bytes(limits.usable_bytes) + capped, "A run is stopped before it takes all of it"],
        ["Shared memory", format_bytes(limits.shm_total_bytes), "DataLoader workers pass batches through it"],
        [
            "GPU",
            cards or ("present, but NVML cannot read it" if on_gpu else "none found"),
            "Lesson 3 measures the real allocator" if on_gpu else "Lesson 3 uses an exact model of the allocator",
        ],
        [
            "Host memory figure",
            "PSS" if host_meter.has_pss() else "RSS",
            "Shared pages count once" if host_meter.has_pss() else "Lesson 4 cannot show copy-on-access here",
        ],
        [
            "Ranks start by",
            "fork from a warm server" if interpreter.can_fork() else "spawn",
            "Only the first run waits for torch to load" if interpreter.can_fork() else "Each run waits for torch",
        ],
    ]
    return Table("This machine", ["", "Found", "What it means"], rows, "measured")
