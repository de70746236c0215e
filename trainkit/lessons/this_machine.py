"""What this machine offers the lessons."""

from trainkit.exhibits import Table
from trainkit.report import Report
from trainkit.run import gpu_meter, host_meter, interpreter, machine
from trainkit.units import format_bytes


def free_bytes() -> int:
    """What a demonstration may take: the machine's free memory, or its cgroup's if that is less."""
    return host_meter.limits().usable_bytes


def describe(first_run: Report) -> Table | Report:
    """torch's view comes from `first_run`, the report of a launch, so that the kernel need not import it."""
    limits, facts = host_meter.limits(), first_run.facts
    if not facts.get("backend"):  # it was stopped, or torch did not load
        return first_run
    on_gpu = facts["device"] == "cuda"
    gpus = ", ".join(f"{gpu.name} ({format_bytes(gpu.total_bytes)})" for gpu in gpu_meter.cards())
    capped = " (limited by a cgroup)" if limits.cgroup_limit_bytes else ""
    rows = [
        ["torch", first_run.environment.get("torch", "unknown"), f"Processes communicate through {facts['backend']}"],
        ["Cores", str(machine.cores()), "Two are enough"],
        ["Free memory", format_bytes(limits.usable_bytes) + capped, "trainkit stops a run before it uses all of it"],
        ["Shared memory", format_bytes(limits.shm_total_bytes), "DataLoader workers pass batches through it"],
        [
            "GPU",
            gpus or ("present, but NVML cannot read it" if on_gpu else "none found"),
            "Lesson 3 measures PyTorch's GPU memory allocator"
            if on_gpu
            else "Lesson 3 simulates PyTorch's GPU memory allocator",
        ],
        [
            "RAM is measured as",
            "PSS" if host_meter.has_pss() else "RSS",
            "Memory that processes share is counted once" if host_meter.has_pss() else "Lesson 4 skips one part",
        ],
        [
            "Processes start by",
            "fork" if interpreter.can_fork() else "spawn",
            "Only the first run waits for torch to load" if interpreter.can_fork() else "Each run waits for torch",
        ],
    ]
    return Table("This machine", ["", "Found", "What it means"], rows, "measured")
