"""The gap between a logged peak of GPU memory and a pasted nvidia-smi table."""

import re
from dataclasses import dataclass, field

from trainkit.exhibits import Color, Lane, Lanes, Mark
from trainkit.logs.rules import context_rules_versions
from trainkit.logs.rules.context import Context
from trainkit.logs.rules.oom_figures import stacked, to_bytes
from trainkit.report import Finding
from trainkit.report.catalog_remedies import remedy
from trainkit.units import MiB, format_bytes

_CARD = re.compile(r"\b(\d{1,6}) ?MiB ?/ {0,4}(\d{3,6}) ?MiB")  # `19809MiB / 24564MiB`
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


@dataclass
class MemoryFigures:
    peak: int | None = None  # the highest that the job logged
    cards: list[tuple[int, int]] = field(default_factory=list)  # used and total, in the fullest table row
    processes: dict[int, list[int]] = field(default_factory=dict)  # bytes of each process, by card

    def read(self, text: str) -> None:
        for match in _PEAK.finditer(text) if "mem" in text.lower() or "Max_MA" in text else ():
            value = match[1].replace(",", "")
            # These loggers print MiB when they print no unit. A small or a huge bare number is something else.
            if match[2] or int(float(value)) in LIKELY_MIB:
                self.peak = max(self.peak or 0, to_bytes(value, (match[2] or "m").lower()))
        if "MiB" in text and (cards := [(int(used) * MiB, int(total) * MiB) for used, total in _CARD.findall(text)]):
            self.cards = [max([*self.cards, *cards])]
            rows = [(int(card), int(used) * MiB) for card, used in _PROCESS.findall(text)]
            if self.cards[0] in cards:
                self.processes = {card: [used for on, used in rows if on == card] for card in dict(rows)}

    def absorb(self, other: "MemoryFigures") -> None:
        self.peak = max(self.peak or 0, other.peak or 0) or None
        if other.cards > self.cards:
            self.cards, self.processes = other.cards, other.processes

    def findings(self, context: Context) -> list[Finding]:
        if not self.peak or not self.cards:
            return []
        peak, (used, total) = self.peak, self.cards[0]
        # The job is taken to be the largest process on the fullest card.
        listed = max(self.processes.values(), key=sum, default=[])
        own = max(listed) if listed and peak <= max(listed) <= used else used
        if used - peak < SMALLEST_GAP or used > total:
            return []
        detail = (
            "The log's figure counts live tensors only. nvidia-smi also counts the CUDA context, typically 0.3 to "
            "1.5 GiB, and the freed blocks that PyTorch keeps for reuse, which pile up when shapes vary. "
            + (f"Other processes hold {format_bytes(used - own)}. " if len(listed) > 1 and own < used else "")
            + ("" if listed else "The table lists no processes, so some of it may be another's. ")
            + "A gap alone is no leak: log `torch.cuda.max_memory_reserved()` too, and see which figure grows."
        )
        fixes = [remedy("steady-shapes", detail="Only if the gap gets in the way.")]
        if context.has(context_rules_versions.EXPANDABLE_SEGMENTS):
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
            "The fullest card, from the pasted figures", [Lane("card", spans)], legend, "recorded", marks=marks
        )
        headline = f"nvidia-smi shows {format_bytes(used)} in use, while the log's peak is {format_bytes(peak)}"
        facts = {"logged_peak_bytes": peak, "used_bytes": used, "total_bytes": total, "gap_bytes": used - peak}
        return [Finding("cuda-smi-gap", headline, detail, facts=facts, fixes=fixes, exhibits=[picture])]
