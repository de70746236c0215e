"""Keeps a list of samples bounded, however long a job runs."""

from trainkit.meters.samples import TreeSample

MOST_SAMPLES = 1000


def keep_sample(samples: list[TreeSample], sample: TreeSample) -> None:
    """Append, and when the list is full keep only the lowest and highest total of each stretch of time."""
    samples.append(sample)
    if len(samples) <= MOST_SAMPLES:
        return
    first, *middle, last = samples
    width = (last.time - first.time) / (MOST_SAMPLES // 4) or 1.0
    stretches: dict[int, list[TreeSample]] = {}
    for each in middle:
        stretches.setdefault(int((each.time - first.time) / width), []).append(each)
    kept = {id(s): s for part in stretches.values() for s in (min(part, key=_total), max(part, key=_total))}
    samples[:] = [first, *sorted(kept.values(), key=lambda each: each.time), last]


def _total(sample: TreeSample) -> int:
    return sample.total_bytes
