from itertools import pairwise

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import trainkit as tk
from tests.gpu_memory.test_allocator import CONFS
from trainkit.gpu_memory.segments import bytes_in
from trainkit.units import MiB

CAPACITY = 400 * MiB
SIZES = st.integers(1, 2 * MiB) | st.integers(1, 200).map(lambda size: size * MiB) | st.integers(MiB, 40 * MiB)


class AnyWorkload(RuleBasedStateMachine):
    @initialize(conf=st.sampled_from(CONFS))
    def start(self, conf):
        self.allocator, self.live = tk.Allocator(conf, CAPACITY), []

    @rule(nbytes=SIZES, stream=st.integers(0, 1))
    def malloc(self, nbytes, stream):
        try:
            self.live.append(self.allocator.malloc(nbytes, stream=stream))
        except MemoryError:
            assert self.allocator.retries > 0
        else:
            assert self.live[-1].size >= nbytes
            assert self.live[-1].size % 512 == 0

    @precondition(lambda self: self.live)
    @rule(choice=st.integers(0))
    def free_keeps_reserved(self, choice):
        reserved = self.allocator.reserved
        self.allocator.free(self.live.pop(choice % len(self.live)))
        assert self.allocator.reserved == reserved

    @rule()
    def empty_cache_releases_exactly_what_is_cached(self):
        expected = self.allocator.reserved - bytes_in(self.allocator.segments(), "cached")
        self.allocator.empty_cache()
        assert self.allocator.reserved == expected

    @invariant()
    def the_books_add_up(self):
        allocator, segments = self.allocator, self.allocator.segments()
        assert allocator.allocated == sum(block.size for block in self.live) == bytes_in(segments, "used")
        assert allocator.reserved == sum(segment.size for segment in segments)
        assert allocator.allocated <= allocator.reserved <= allocator.peak_reserved <= CAPACITY
        assert allocator.allocated <= allocator.peak_allocated <= allocator.peak_reserved

    @invariant()
    def pieces_cover_segments_and_never_overlap(self):
        segments = self.allocator.segments()
        assert all(one.address + one.size < other.address for one, other in pairwise(segments))
        for segment in segments:
            starts = [piece.address for piece in segment.pieces] + [segment.address + segment.size]
            assert starts == [segment.address] + [piece.address + piece.size for piece in segment.pieces]

    def teardown(self):
        if hasattr(self, "allocator"):
            for block in self.live:
                self.allocator.free(block)
            self.allocator.empty_cache()
            assert (self.allocator.allocated, self.allocator.reserved) == (0, 0)


TestAnyWorkload = AnyWorkload.TestCase
TestAnyWorkload.settings = settings(max_examples=80, stateful_step_count=40, derandomize=True, deadline=None)
