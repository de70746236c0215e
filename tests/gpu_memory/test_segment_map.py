import random
from collections import Counter

import pytest

import trainkit as tk
from trainkit.gpu_memory.segments import MOST_LANES, bytes_in, segment_map
from trainkit.units import MiB

pytestmark = pytest.mark.quick


def areas(picture):
    totals = Counter()
    for span in (span for lane in picture.lanes for span in lane.spans):
        totals[span.kind] += span.size
    return totals


def test_thousands_of_segments_stay_few_shapes_with_exact_areas():
    rng, allocator = random.Random(0), tk.Allocator()
    blocks = [allocator.malloc(int(2 ** rng.uniform(10, 26))) for _ in range(20_000)]
    for block in rng.sample(blocks, 10_000):
        allocator.free(block)
    segments = allocator.segments()
    picture = segment_map(segments, "", "modelled")
    assert len(segments) > 3000
    assert len(picture.lanes) <= MOST_LANES
    assert sum(len(lane.spans) for lane in picture.lanes) < 4000
    assert areas(picture) == {
        "in use": allocator.allocated,
        "cached": bytes_in(segments, "cached"),
        "stranded": bytes_in(segments, "stranded"),
    }


def test_a_label_colours_a_block_or_is_written_on_it():
    allocator = tk.Allocator()
    allocator.malloc(20 * MiB, label="gradients")
    allocator.malloc(30 * MiB, label="x")
    picture = segment_map(allocator.segments(), "", "modelled", legend={"gradients": "red", "absent": "teal"})
    assert [(span.kind, span.label) for lane in picture.lanes for span in lane.spans] == [
        ("gradients", ""),
        ("in use", "x"),
    ]
    assert picture.legend == {"gradients": "red", "in use": "blue"}


def test_no_segments():
    assert segment_map([], "", "modelled").caption == "Nothing is reserved."
