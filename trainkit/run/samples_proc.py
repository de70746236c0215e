"""What Linux says of one process's memory. It needs no psutil, so it can run inside any job."""

import mmap
import os
from pathlib import Path


def has_pss() -> bool:
    return os.path.exists("/proc/self/smaps_rollup") and not os.environ.get("TRAINKIT_NO_PSS")


def read_rollup(pid: int) -> dict[str, int]:
    rows = (line.split() for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:])
    return {row[0].rstrip(":"): int(row[1]) * 1024 for row in rows}


def private_bytes(rollup: dict[str, int]) -> int:
    # Private_Dirty also counts shared memory that no other process has mapped yet.
    return min(rollup["Private_Dirty"], rollup.get("Pss_Anon", rollup["Pss"]))


def anonymous_bytes() -> int:
    """This process's RSS, less mapped files and shared memory."""
    with open("/proc/self/statm", "rb") as file:
        _, resident, mapped, *_ = file.read().split()
    return (int(resident) - int(mapped)) * mmap.PAGESIZE
