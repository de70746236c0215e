"""Reads figures of GPU memory from a log: those in an out-of-memory message, logged peaks, and nvidia-smi tables."""

import re
from dataclasses import dataclass, field

from trainkit.exhibits import Color, Lane, Lanes, Mark, Span
from trainkit.logs.rules.context import EXPANDABLE_SEGMENTS, Context
from trainkit.logs.rules.rule import sentences
from trainkit.logs.rules.tracebacks import Squeezed, phrase
from trainkit.logs.shortage import OTHERS_SHARE, Occupancy, large_overhead
from trainkit.report import Finding
from trainkit.report.catalog import remedy
from trainkit.units import MiB, format_bytes

SIZE = r"(\d{1,20}(?:\.\d{1,6})?) (bytes|[kmgtp]i?b)"  # `20.00 MiB`
ROUNDING = 0.99  # a message gives its sizes to two decimals

_GPU_ROW = re.compile(r"\b(\d{1,6}) ?MiB ?/ {0,4}(\d{3,6}) ?MiB")  # `19809MiB / 24564MiB`
# `|    0   N/A  N/A   41      C   python      12000MiB |`
_PROCESS = re.compile(r"\| {1,6}(\d{1,2}) [ N/A\d]{1,40} (?:C|G|C\+G) {1,6}\S[^|\n]{0,80}? (\d{1,6})MiB ?\|")
_AMOUNT = r"[ :=]{1,4}(\d{1,3}(?:,\d{3})+|\d{1,12}(?:\.\d{1,20})?) ?([MG]i?B?\b)?"  # `: 9,657 MB`
# `max mem: 9657` (DETR), `max_mem: 9657M` (Detectron2), `Max_MA 9.4 GB` (DeepSpeed), `data_time: 0.01, memory: 9657`
# (MMEngine), `(0.41) mem 9657MB` (Swin), and prints of `max_memory_allocated()`
_PEAK = re.compile(
    r"(?:\b(?:max|peak)[ _](?:(?:gpu|cuda)[ _])?mem(?:ory)?(?:[ _]allocated)?(?:\(\))?|\bMax_MA"
    r"|data_time: [\d.]{1,10},? {1,2}memory|\) {1,4}mem(?= \d{1,6}MB)|\)\tmem(?= \d{1,6}MB))" + _AMOUNT,
    re.I,
)
LIKELY_MIB = range(100, 10**6)
SMALLEST_GAP = 256 * MiB


def to_bytes(value: str, unit: str) -> int:
    return round(float(value) * 1024 ** "bkmgtp".index(unit[0]))


@dataclass
class OomFigures:
    """Bytes, or None where the message has no figure. `reserved` is all that PyTorch holds, `allocated` included."""

    requested: int | None = None
    total: int | None = None
    free: int | None = None
    allocated: int | None = None
    reserved: int | None = None
    allowed: int | None = None  # the cap from set_per_process_memory_fraction
    this_process: int | None = None
    names_this_process: bool = False  # even if its figure is cut off or impossible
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
        candidates = [process for process in others if process[1] >= reserved * ROUNDING]
        if candidates:
            others.remove(job := min(candidates, key=lambda process: process[1]))
            # If it is far larger than a job with these tensors, it may be someone else's after all.
            own = job[1] if job[1] - reserved < large_overhead(total) else None
    free = free if free <= total else 0  # ROCm has printed a negative figure as a huge one
    left = total - (own or 0) - sum(used for _, used in others)
    if figures.this_process and 0 <= left < requested <= free:
        free = left  # the two are read a moment apart, and only the processes' figures explain the failure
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


def stacked(parts: list[tuple[str, int, Color]]) -> tuple[list[Span], dict[str, Color]]:
    """The spans of one lane, from each use of GPU memory and its bytes, and their legend."""
    spans: list[Span] = []
    for kind, held, _ in parts:
        if held > 0:
            spans.append(Span(sum(span.size for span in spans), held, kind, format_bytes(held)))
    return spans, {kind: color for kind, held, color in parts if held > 0}


@dataclass
class MemoryFigures:
    peak: int | None = None  # the highest that the job logged
    gpus: list[tuple[int, int]] = field(default_factory=list)  # used and total, in the fullest table row
    processes: dict[int, list[int]] = field(default_factory=dict)  # bytes of each process, by GPU

    def read(self, text: str) -> None:
        for match in _PEAK.finditer(text) if "mem" in text.lower() or "Max_MA" in text else ():
            value = match[1].replace(",", "")
            # These loggers print MiB when they print no unit. A small or a huge bare number is something else.
            if match[2] or int(float(value)) in LIKELY_MIB:
                self.peak = max(self.peak or 0, to_bytes(value, (match[2] or "m").lower()))
        if "MiB" in text and (gpus := [(int(used) * MiB, int(total) * MiB) for used, total in _GPU_ROW.findall(text)]):
            self.gpus = [max([*self.gpus, *gpus])]
            rows = [(int(gpu), int(used) * MiB) for gpu, used in _PROCESS.findall(text)]
            if self.gpus[0] in gpus:
                self.processes = {gpu: [used for on, used in rows if on == gpu] for gpu in dict(rows)}

    def absorb(self, other: "MemoryFigures") -> None:
        self.peak = max(self.peak or 0, other.peak or 0) or None
        if other.gpus > self.gpus:
            self.gpus, self.processes = other.gpus, other.processes

    def findings(self, context: Context) -> list[Finding]:
        if not self.peak or not self.gpus:
            return []
        peak, (used, total) = self.peak, self.gpus[0]
        # The job is taken to be the largest process on the fullest GPU.
        listed = max(self.processes.values(), key=sum, default=[])
        own = max(listed) if listed and peak <= max(listed) <= used else used
        if used - peak < SMALLEST_GAP or used > total:
            return []
        detail = sentences(
            "The log's figure counts only tensors. nvidia-smi also counts the CUDA context (usually 0.3 to 1.5 GiB) "
            "and PyTorch's cache of freed blocks. The cache grows when tensor shapes vary.",
            f"Other processes use {format_bytes(used - own)}." if len(listed) > 1 and own < used else "",
            "" if listed else "The table lists no processes, so some of the memory may belong to another process.",
            "This is not always a leak. Log `torch.cuda.max_memory_reserved()` too, and see which figure grows.",
        )
        fixes = [remedy("steady-shapes", detail="Do this only if you need the memory.")]
        if context.has(EXPANDABLE_SEGMENTS):
            fixes.append(remedy("expandable-segments", detail="It needs torch 2.1 or later."))
        parts: list[tuple[str, int, Color]] = [
            ("logged peak", peak, "blue"),
            ("cache and context", own - peak, "orange"),
            ("driver or other processes", used - own, "purple"),
            ("free", total - used, "pale"),
        ]
        spans, legend = stacked(parts)
        marks = [Mark(used, "nvidia-smi")]
        picture = Lanes(
            "The fullest GPU, from the pasted figures", [Lane("GPU", spans)], legend, "recorded", marks=marks
        )
        headline = f"nvidia-smi shows {format_bytes(used)} in use, while the log's peak is {format_bytes(peak)}"
        facts = {"logged_peak_bytes": peak, "used_bytes": used, "total_bytes": total, "gap_bytes": used - peak}
        return [Finding("cuda-smi-gap", headline, detail, facts=facts, fixes=fixes, exhibits=[picture])]
