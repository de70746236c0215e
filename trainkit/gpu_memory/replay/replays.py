"""The replays of one recording: unchanged, to see how far the model can be trusted, then with other settings."""

from dataclasses import dataclass
from functools import cached_property
from typing import get_args

from trainkit.gpu_memory.gpus import ASSUMED_CONTEXT, CARD_SIZES
from trainkit.gpu_memory.replay.recording import Failure, Recording
from trainkit.gpu_memory.replay.replays_replay_diagnosis_replayer import Replayer, ReplayResult, Ties
from trainkit.gpu_memory.settings import join_conf, parse_conf, split_conf
from trainkit.units import MiB

# Allocator calls to spend on replays that nobody asked for. Long traces get fewer of them, the best bets first.
OPTIONAL_CALLS = 1_900_000
CHANGES = ("expandable_segments:True", "max_split_size_mb:128", "roundup_power2_divisions:4", "max_split_size_mb:512")
_CARRIED_ON_AFTER = 100  # allocations; handling the error and dumping the snapshot may take a few
_DRIVER_SLACK = 64 * MiB  # a driver can refuse a request that is a little under what it calls free


@dataclass(frozen=True)
class Alternative:
    """The trace under one conf. What does not apply is None."""

    conf: str
    unlimited: ReplayResult
    on_gpu: ReplayResult | None = None
    gets_past_failure: bool | None = None
    smallest_card: int | None = None


def capped(recording: Recording, failure: Failure) -> bool:
    """Whether a request failed although the card had room, as happens under a per-process limit."""
    needed = parse_conf(recording.conf).segment_size(failure.size)
    return failure.device_free is not None and failure.device_free >= needed + _DRIVER_SLACK


def room_at(recording: Recording, failure: Failure) -> int:
    """How much PyTorch could have reserved when a request failed. Under a cap, the most it was seen to."""
    reserved, needed = recording.reserved_at(failure.event), parse_conf(recording.conf).segment_size(failure.size)
    if failure.device_free is None or capped(recording, failure):
        return max(size for size in recording.reserved if size < reserved + needed)
    return reserved + min(failure.device_free, needed - 1)


def carried_on(recording: Recording, failure: Failure) -> bool:
    return sum(born > failure.event for born in recording.blocks.born) > _CARRIED_ON_AFTER


class Replays:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.failure = recording.failures[-1] if recording.failures else None
        self.skipped = False
        self._demanded = None if self.failure is None or carried_on(recording, self.failure) else self.failure
        self._outcomes: dict[tuple[str, int | None], ReplayResult] = {}
        self._spent = 0
        self._ties, self.unchanged = self._match()

    def run(self, conf: str, card: int | None = None) -> ReplayResult:
        """The trace from an empty cache, on a card of `card` bytes or without a limit."""
        if (conf, card) not in self._outcomes:
            unlimited = self.run(conf) if card and parse_conf(conf).fraction == 1 else None
            if card and unlimited and unlimited.peak_reserved + ASSUMED_CONTEXT <= card:
                return unlimited
            replayer = Replayer(self.recording, conf, card, self._ties)
            self._outcomes[conf, card] = self._charge(replayer.afresh(self._demanded))
        return self._outcomes[conf, card]

    def alternatives(self, asked: str | None, gpu: int | None) -> list[Alternative]:
        """The recorded conf, then the one asked for, then the usual remedies."""
        recorded = self.recording.conf
        required = list(dict.fromkeys([recorded, recorded if asked is None else asked]))
        remedies = [join_conf({**split_conf(recorded), **split_conf(change)}) for change in CHANGES] + [""]
        rows, seen = [], set()
        for conf in dict.fromkeys([*required, *remedies]):
            settings = parse_conf(conf)
            if conf not in required and (settings in seen or (settings.expandable and "max_split" in conf)):
                continue
            # The first remedy is the one that usually works, so it is tried however long the trace is.
            if conf in required or conf == remedies[0] or self._affordable():
                seen.add(settings)
                on_gpu = self.run(conf, gpu) if gpu else None
                rows.append((conf, self.run(conf), on_gpu, self._gets_past_failure(conf)))
        return [Alternative(*row, smallest_card=self._smallest_card(row[0])) for row in rows]

    def _match(self) -> tuple[Ties, ReplayResult]:
        recording, attempts = self.recording, {}
        card = None
        if recording.flushes or self.failure:
            room = room_at(recording, self.failure) if self.failure else 0
            card = max(room, recording.peak_reserved) + ASSUMED_CONTEXT
        conf = _without_fraction(recording.conf)
        for ties in get_args(Ties):
            attempts[ties] = outcome = self._charge(Replayer(recording, conf, card, ties).as_recorded(give_up=True))
            if outcome.exact:
                break
        else:
            ties = max(attempts, key=lambda ties: attempts[ties].agreeing)
            outcome = self._charge(Replayer(recording, conf, card, ties).as_recorded(give_up=False))
            if outcome.error:  # the card's size was only inferred, and the job itself got past this point
                outcome = self._charge(Replayer(recording, conf, None, ties).as_recorded(give_up=False))
        if card is None and not recording.starts_mid_run:
            self._outcomes[recording.conf, None] = outcome
        return ties, outcome

    def _gets_past_failure(self, conf: str) -> bool | None:
        if self.failure is None:
            return None
        room = room_at(self.recording, self.failure)
        if self._demanded and self.run(conf).peak_reserved <= room:
            return True
        if conf == self.recording.conf and self.unchanged.exact and not self.recording.starts_mid_run:
            return False
        replayer = Replayer(self.recording, _without_fraction(conf), room + ASSUMED_CONTEXT, self._ties)
        return self._charge(replayer.afresh(self.failure, stop_there=True)).error is None

    def _smallest_card(self, conf: str) -> int | None:
        unlimited = self.run(conf)
        for card in (card for card in CARD_SIZES if card >= self._least_possible + ASSUMED_CONTEXT):
            certain = unlimited.peak_reserved + ASSUMED_CONTEXT <= card and parse_conf(conf).fraction == 1
            if (certain or self._affordable()) and self.run(conf, card).error is None:
                return card
        return None

    @cached_property
    def _least_possible(self) -> int:
        blocks = self.recording.blocks
        return sum(blocks.requested[number] for number in blocks.held_at(self.recording.peak_event))

    def _affordable(self) -> bool:
        affordable = self._spent + len(self.recording.calls) <= OPTIONAL_CALLS
        self.skipped |= not affordable
        return affordable

    def _charge(self, outcome: ReplayResult) -> ReplayResult:
        self._spent += 2 * outcome.allocations
        return outcome


def _without_fraction(conf: str) -> str:
    """For replays in the room that PyTorch was seen to have, which the fraction has already reduced."""
    return join_conf({name: value for name, value in split_conf(conf).items() if name != "per_process_memory_fraction"})
