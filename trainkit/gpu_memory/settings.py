"""The options of `PYTORCH_CUDA_ALLOC_CONF`, and the sizes that follow from them."""

import math
import re
from dataclasses import dataclass

from trainkit.errors import BadInput
from trainkit.units import MiB, round_up

SMALLEST_BLOCK = 512
LARGEST_SMALL_BLOCK = MiB
SMALL_SEGMENT = 2 * MiB
OWN_SEGMENT_FROM = 10 * MiB
SIZE_RANGES = 16  # `roundup_power2_divisions` has one value for each power of two from 1 MiB up

# max_split_size_mb:128, or roundup_power2_divisions:[256:1,>:4]
_OPTION = re.compile(r"(\w+):(\[[^\[\]]*\]|[^,:\[\]]+)(?:,|$)")
_MODELLED = (
    "expandable_segments",
    "max_split_size_mb",
    "max_non_split_rounding_mb",
    "large_segment_size_mb",
    "roundup_power2_divisions",
    "garbage_collection_threshold",
    "per_process_memory_fraction",
)
_NO_EFFECT_ON_SIZES = ("pinned_", "release_lock_on_", "graph_capture_record_stream_reuse", "throw_on_", "backend")


@dataclass(frozen=True)
class Conf:
    expandable: bool = False
    max_split: float = math.inf
    max_rounding: int = 20 * MiB
    large_segment: int = 20 * MiB
    divisions: tuple[int, ...] = (0,) * SIZE_RANGES
    collect_above: float = 0.0
    fraction: float = 1.0

    def block_size(self, nbytes: int) -> int:
        """What a request is rounded up to."""
        if self.divisions is Conf.divisions:
            return round_up(nbytes, SMALLEST_BLOCK)
        magnitude = nbytes.bit_length() - 1
        divisions = self.divisions[min(max(magnitude - 20, 0), SIZE_RANGES - 1)]
        if divisions > 1 and nbytes > SMALLEST_BLOCK * divisions:
            return round_up(nbytes, (1 << magnitude) // divisions)
        return round_up(nbytes, SMALLEST_BLOCK)

    def segment_size(self, block_size: int) -> int:
        """What the driver is asked for when no cached block fits."""
        if block_size < OWN_SEGMENT_FROM:
            return self.page_size(small=block_size <= LARGEST_SMALL_BLOCK)
        return round_up(block_size, 2 * MiB)

    def page_size(self, small: bool) -> int:
        """The step by which an expandable segment grows and shrinks."""
        return SMALL_SEGMENT if small else self.large_segment


def parse_conf(conf: str) -> Conf:
    """Read `conf` as PyTorch does, and refuse what it refuses."""
    options = split_conf(conf)
    if options.get("backend", "native") != "native":
        raise BadInput(f"conf: only PyTorch's native allocator is modelled, not backend:{options['backend']:.40}")
    for name in options:
        if name not in _MODELLED and not name.startswith(_NO_EFFECT_ON_SIZES):
            raise BadInput(f"conf: unknown option {name!r:.60}. The options are {', '.join(_MODELLED)}")
    large = _mebibytes(options, "large_segment_size_mb", least=OWN_SEGMENT_FROM + MiB) or Conf.large_segment
    collect_above = _share(options, "garbage_collection_threshold", default=0.0)
    if "garbage_collection_threshold" in options and collect_above in (0, 1):
        raise BadInput("conf: garbage_collection_threshold must be above 0 and below 1")
    return Conf(
        expandable=_boolean(options, "expandable_segments"),
        max_split=_mebibytes(options, "max_split_size_mb", least=large) or math.inf,
        max_rounding=_mebibytes(options, "max_non_split_rounding_mb", least=large) or large,
        large_segment=large,
        divisions=_divisions(options.get("roundup_power2_divisions")),
        collect_above=collect_above,
        fraction=_share(options, "per_process_memory_fraction", default=1.0),
    )


def split_conf(conf: str) -> dict[str, str]:
    """Each option's name and its unparsed value."""
    if not isinstance(conf, str):
        raise BadInput(f'conf must be text such as "expandable_segments:True", not {conf!r:.80}')
    text, options, position = "".join(conf.split()), {}, 0
    while position < len(text):
        if not (option := _OPTION.match(text, position)):
            raise BadInput(f"conf: expected name:value pairs between commas, not {text[position:]!r:.80}")
        options[option[1]], position = option[2], option.end()
    return options


def join_conf(options: dict[str, str]) -> str:
    return ",".join(f"{name}:{value}" for name, value in options.items())


def _boolean(options: dict[str, str], name: str) -> bool:
    value = options.get(name, "False")
    if value not in ("True", "False"):
        raise BadInput(f"conf: {name} must be True or False, not {value!r:.40}")
    return value == "True"


def _whole_number(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,20}", text) else None


def _mebibytes(options: dict[str, str], name: str, least: int) -> int | None:
    if name not in options:
        return None
    size = (_whole_number(options[name]) or 0) * MiB
    if size < least:
        raise BadInput(f"conf: {name} must be a whole number, {least // MiB} or more, not {options[name]!r:.40}")
    return size


def _share(options: dict[str, str], name: str, default: float) -> float:
    try:
        share = float(options.get(name, default))
    except ValueError:
        share = math.nan
    if not 0 <= share <= 1:
        raise BadInput(f"conf: {name} must be a number from 0 to 1, not {options[name]!r:.40}")
    return share


def _power_of_two(text: str, or_zero: bool = False) -> int:
    number = _whole_number(text)
    if number is None or number.bit_count() > 1 or (number == 0 and not or_zero):
        raise BadInput(f"conf: roundup_power2_divisions takes powers of two, not {text!r:.40}")
    return number


def _divisions(value: str | None) -> tuple[int, ...]:
    if value is None:
        return Conf.divisions
    if not value.startswith("["):
        return (_power_of_two(value),) * SIZE_RANGES
    divisions, last = [0] * SIZE_RANGES, None
    for pair in filter(None, value[1:-1].split(",")):
        bound, _, count_text = pair.partition(":")
        count = _power_of_two(count_text, or_zero=True)
        if bound == ">":
            ranges = range((last or 0) + 1, SIZE_RANGES)
        else:
            # Only the first bound also covers the sizes below it. Ranges between two bounds stay unrounded.
            index = min(_power_of_two(bound).bit_length() - 1, SIZE_RANGES - 1)
            ranges, last = range(0 if last is None else index, index + 1), index
        for index in ranges:
            divisions[index] = count
    return tuple(divisions)
