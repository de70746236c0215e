"""The numbers in an out-of-memory message, in each wording that PyTorch has used."""

from dataclasses import dataclass, field

from trainkit.messages.rules.squeezed import Squeezed, phrase

SIZE = r"(\d{1,20}(?:\.\d{1,6})?) (bytes|[kmgtp]i?b)"


def to_bytes(value: str, unit: str) -> int:
    return round(float(value) * 1024 ** "bkmgtp".index(unit[0]))


@dataclass
class OomFigures:
    """Bytes, or None where the message is silent. `reserved` is all that PyTorch holds, `allocated` included."""

    requested: int | None = None
    total: int | None = None
    free: int | None = None
    allocated: int | None = None
    reserved: int | None = None
    allowed: int | None = None  # the cap from set_per_process_memory_fraction
    this_process: int | None = None
    names_this_process: bool = False  # even if its figure is cut off or senseless
    processes: list[tuple[int, int]] = field(default_factory=list)  # pid and bytes; may include this process


def read_figures(message: Squeezed) -> OomFigures:
    def size(*patterns: str) -> int | None:
        matches = (message.find(pattern.replace("#", SIZE).replace("; ", "[;,]")) for pattern in patterns)
        return next((to_bytes(match[1], match[2]) for match in matches if match), None)

    figures = OomFigures(
        requested=size("Tried to allocate #", "Requested(?: size)? : #"),
        total=size("total capaci?ty of #", "[;:,] # total capacity", "Device limit : #"),
        free=size("of which # is free", "; # free", r"Free \(according to CUDA\): #"),
        allocated=size("allocated memory # is allocated by", "; # already allocated", "Currently allocated : #"),
        reserved=size("; # reserved in total"),
        allowed=size("[.;] # allowed;", r"memory fraction\) : #"),
        this_process=size("this process has # memory"),
        names_this_process=bool(message.find("Including non-PyTorch")),
    )
    # "cached", in the oldest wording, is also just the unused part.
    unused = size("and # is reserved by PyTorch but", r"; # cached")
    if figures.reserved is None and figures.allocated is not None and unused is not None:
        figures.reserved = figures.allocated + unused
    for match in phrase(rf"Process (\d{{1,10}}) has {SIZE} memory in use").finditer(message.text):
        figures.processes.append((int(match[1]), to_bytes(match[2], match[3])))
    if figures.this_process == 0:  # NVML did not find the job under its pid
        figures.this_process = None
    if figures.total is not None:
        # Under WSL NVML has no per-process figure, and "no cap" is printed as 2**64 bytes.
        figures.processes = [(pid, used) for pid, used in figures.processes if used <= figures.total]
        if figures.this_process is not None and figures.this_process > figures.total:
            figures.this_process = None
        if figures.allowed is not None and figures.allowed >= figures.total:
            figures.allowed = None
    return figures
