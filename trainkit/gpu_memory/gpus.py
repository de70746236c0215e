"""The memory and the chip of known GPUs, for estimates on a machine that does not have the GPU."""

import re
from contextlib import suppress
from dataclasses import dataclass

from trainkit.errors import BadInput
from trainkit.inject.tracing.records import Chip
from trainkit.units import GiB, MiB, format_bytes, parse_size

# The CUDA context and library code, which nvidia-smi counts and PyTorch does not. It varies with the GPU and torch.
ASSUMED_CONTEXT = 512 * MiB
CARD_SIZES = tuple(size * GiB for size in (2, 4, 6, 8, 12, 16, 24, 32, 40, 48, 64, 80, 96, 140, 180))


@dataclass(frozen=True)
class Gpu:
    memory: int  # what PyTorch can use: a "16 GB" T4 has 14.6 GiB
    context: int = ASSUMED_CONTEXT
    chip: Chip | None = None  # None for a bare size

    def __str__(self) -> str:
        return f"the {self.chip.name}" if self.chip and self.chip.name else f"a GPU of {format_bytes(self.memory)}"


# Sizes are in MiB, as PyTorch prints them in public logs. Where drivers differ, the figure is from the low end.
GPUS = {
    name: Gpu(memory * MiB, context * MiB, Chip(name, capability, multiprocessors))
    for name, memory, context, capability, multiprocessors in (
        ("RTX4060", 7806, 512, (8, 9), 24),
        ("RTX4060Ti-8GB", 7806, 512, (8, 9), 34),
        ("RTX3080", 10015, 512, (8, 6), 68),
        ("RTX2080Ti", 10825, 512, (7, 5), 68),
        ("RTX4070", 11994, 512, (8, 9), 46),
        ("RTX3060", 11908, 330, (8, 6), 28),
        ("T4", 14912, 140, (7, 5), 40),
        ("RTX5080", 15840, 512, (12, 0), 84),
        ("RTX4060Ti-16GB", 15950, 512, (8, 9), 34),
        ("RTX4080", 16049, 512, (8, 9), 76),
        ("V100-16GB", 16130, 400, (7, 0), 80),
        ("P100", 16269, 512, (6, 0), 56),
        ("A10", 22513, 512, (8, 6), 72),
        ("L4", 22562, 512, (8, 9), 58),
        ("A10G", 22587, 512, (8, 6), 80),
        ("RTX4090", 24084, 520, (8, 9), 128),
        ("RTX3090", 24259, 512, (8, 6), 82),
        ("RTX5090", 32102, 512, (12, 0), 170),
        ("V100-32GB", 32494, 400, (7, 0), 80),
        ("A100-40GB", 40326, 520, (8, 0), 108),
        ("L40", 45466, 512, (8, 9), 142),
        ("A40", 45416, 512, (8, 6), 84),
        ("L40S", 45589, 512, (8, 9), 142),
        ("RTX6000Ada", 48520, 512, (8, 9), 142),
        ("RTXA6000", 48537, 512, (8, 6), 84),
        ("A100-80GB", 81050, 520, (8, 0), 108),
        ("A800", 81234, 520, (8, 0), 108),
        ("H100", 81079, 770, (9, 0), 132),
        ("H20", 97280, 770, (9, 0), 78),
        ("H200", 143156, 770, (9, 0), 132),
        ("B200", 182631, 770, (10, 0), 148),
    )
}
# "NVIDIA GeForce RTX 3060" and "Tesla V100-SXM2-32GB", as nvidia-smi prints them, become 3060 and v10032gb.
_IGNORED_WORDS = re.compile(r"nvidia|geforce|tesla|rtx|generation|sxm\d?|pcie|hbm\de?|[\s_-]")


def parse_gpu(given: object) -> Gpu:
    """From a GPU's name, or a size."""
    wanted = _short_name(given) if isinstance(given, str) else None
    for name, gpu in GPUS.items():
        size = re.fullmatch(rf"{_short_name(name)}(?:(\d{{1,3}})gb)?", wanted or "")  # T4, or T4-16GB
        if size and (not size[1] or 0.85 < gpu.memory / GiB / max(1, int(size[1])) <= 1):
            return gpu
    if kinds := [name for name in GPUS if _short_name(name.partition("-")[0]) == wanted]:
        raise BadInput(f"gpu must be {' or '.join(kinds)}: {given!r} comes in both sizes")
    with suppress(BadInput):
        if not re.fullmatch(r"\d{3,5}", str(given)):  # the number of a model that is not in the table
            return Gpu(parse_size(given))
    raise BadInput(f'gpu must be a size such as "24GiB", or one of {", ".join(GPUS)}, not {given!r:.80}')


def _short_name(name: str) -> str:
    return _IGNORED_WORDS.sub("", name.lower()).replace("gib", "gb")
