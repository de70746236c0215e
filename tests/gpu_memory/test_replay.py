import json
import random
from pathlib import Path

import pytest

import trainkit as tk
from tests.gpu_memory.recorded import TRUTH, contents, path_of, report_on
from trainkit.exhibits import Curves, Note
from trainkit.gpu_memory.replay import replays
from trainkit.gpu_memory.replay.layout import read_segments, segments_at
from trainkit.gpu_memory.replay.snapshot import read_snapshot
from trainkit.gpu_memory.segments import bytes_in
from trainkit.run.history import MOST_POINTS
from trainkit.units import GiB, MiB

PEAKS = ("peak_allocated_bytes", "peak_reserved_bytes")
RECORDER = str(Path(__file__).with_name("record_snapshots.py"))


def peaks(facts):
    return [facts[key] for key in PEAKS]


@pytest.mark.parametrize("name", TRUTH)
def test_peaks_equal_pytorchs_counters_and_the_replay_is_exact(name):
    report = report_on(name)
    assert peaks(report.facts) == peaks(TRUTH[name])
    assert report.facts["replay_match"] == (None if name == "no_trace" else 1)
    assert json.loads(json.dumps(report.to_dict()))["facts"] == report.facts


@pytest.mark.mock_cuda
def test_snapshots_from_the_installed_torch(mock_cuda, tmp_path):
    names = ["late_start", "full_card", "emptied_expandable", "two_devices", "oom_fragmentation"]
    mock_cuda(RECORDER, str(tmp_path), *names, capacity="4GiB", devices=2, env={"MOCK_CUDA_DESCENDING": "1"})
    assert_replayed_exactly(tmp_path, names)


def assert_replayed_exactly(folder, names):
    truth = json.loads((folder / "truth.json").read_text())
    for name in names:
        facts = tk.replay(folder / f"{name}.pickle.xz").facts
        assert (peaks(facts), facts["replay_match"]) == (peaks(truth[name]), 1), name


@pytest.mark.parametrize(
    "recorded, conf, really_run",
    [
        ("growing_batches", "expandable_segments:True", "growing_batches_expandable"),
        ("growing_batches", "max_split_size_mb:32", "growing_batches_max_split"),
        ("growing_batches", "roundup_power2_divisions:4", "growing_batches_roundup"),
        ("growing_batches_expandable", "", "growing_batches"),
        ("emptied", "expandable_segments:True", "emptied_expandable"),
        ("streams", "expandable_segments:True", "streams_expandable"),
    ],
)
def test_other_options_give_what_the_job_reserves_when_really_run_with_them(recorded, conf, really_run):
    report = tk.replay(path_of(recorded), conf=conf)
    assert report.facts["peak_reserved_bytes"] == TRUTH[really_run]["peak_reserved_bytes"]
    assert report.facts["recorded_peak_reserved_bytes"] == TRUTH[recorded]["peak_reserved_bytes"]
    assert (report.basis, report.basis_of["peak_reserved_bytes"]) == ("recorded", "modelled")


@pytest.mark.parametrize("name", ["full_card", "emptied", "emptied_expandable", "streams", "growing_batches_max_split"])
def test_a_trace_cut_anywhere_rewinds_to_the_same_history(name):
    snapshot = contents(name)
    (whole,), trace = read_snapshot(snapshot), snapshot["device_traces"][0]
    for cut in random.Random(name).sample(range(len(trace)), 12):
        (tail,) = read_snapshot({**snapshot, "device_traces": [trace[cut:]]})
        assert (tail.reserved, tail.contradictions) == (whole.reserved[cut:], 0)
        # A block from before the cut may have had an unsplit remainder, of 1 MiB at most, that never shows.
        assert tail.allocated[-1] == whole.allocated[-1]
        assert max(tail.allocated[2:], default=0) == pytest.approx(
            max(whole.allocated[cut + 2 :], default=0), abs=2 * MiB
        )


@pytest.mark.parametrize("name", ["late_start", "emptied_expandable", "streams"])
def test_the_segment_map_adds_up_at_every_event(name):
    (recording,) = read_snapshot(contents(name))
    for event in range(-1, recording.events, 7):
        segments = segments_at(recording, event)
        assert bytes_in(segments, "used") == recording.allocated_at(event)
        assert sum(segment.size for segment in segments) == recording.reserved_at(event)


def test_a_release_on_a_full_card_is_not_taken_for_empty_cache():
    snapshot = contents("full_card")
    assert read_snapshot(snapshot)[0].flushes == TRUTH["full_card"]["retries"] > 0
    assert report_on(snapshot).facts["alternatives"][0]["peak_reserved_bytes"] > 4 * GiB
    for entry in snapshot["device_traces"][0]:
        del entry["frames"]
    assert read_snapshot(snapshot)[0].flushes == TRUTH["full_card"]["retries"]


def test_ties_go_to_the_lowest_address_in_older_releases():
    high, low, size = 8 * GiB, 4 * GiB, 20 * MiB
    events = [("segment_alloc", high, size), ("alloc", high, size), ("segment_alloc", low, size), ("alloc", low, size)]
    events += [("free_completed", high, size), ("free_completed", low, size), ("alloc", low, 2 * MiB)]
    events += [("segment_free", high, size)]
    blocks = [{"size": 2 * MiB, "state": "active_allocated"}, {"size": 18 * MiB, "state": "inactive"}]
    trace = [{"action": action, "addr": address, "size": size, "stream": 0} for action, address, size in events]
    report = report_on({"segments": [{"address": low, "total_size": size, "blocks": blocks}], "device_traces": [trace]})
    assert (report.facts["replay_match"], report.verdict) == (1, "healthy")


def test_an_inexact_replay_says_so():
    snapshot = contents("growing_batches_max_split")
    del snapshot["allocator_settings"]
    report = report_on(snapshot)
    assert report.facts["replay_match"] < 1
    assert report.facts["peak_reserved_bytes"] == TRUTH["growing_batches_max_split"]["peak_reserved_bytes"]
    assert any("only estimates" in exhibit.text for exhibit in report.exhibits if isinstance(exhibit, Note))


def test_the_format_of_torch_2_0():
    snapshot = contents("late_start")
    del snapshot["allocator_settings"], snapshot["external_annotations"]
    for segment in snapshot["segments"]:
        del segment["is_expandable"], segment["segment_pool_id"]
        for block in segment["blocks"]:
            history = {"addr": block.pop("address"), "real_size": block.pop("requested_size")}
            block["history"] = [{**history, "frames": block.pop("frames")}]
    keys = ("action", "addr", "size", "stream", "frames")
    snapshot["device_traces"] = [
        [{key: entry[key] for key in keys if key in entry} for entry in snapshot["device_traces"][0]]
    ]
    facts, expected = report_on(snapshot).facts, report_on("late_start").facts
    assert [facts[key] for key in (*PEAKS, "holders", "steps")] == [
        expected[key] for key in (*PEAKS, "holders", "steps")
    ]


def test_a_bare_list_of_segments_is_one_moment():
    segments = contents("no_trace")["segments"]
    report = report_on(segments)
    assert (report.verdict, peaks(report.facts)) == ("inconclusive", peaks(TRUTH["no_trace"]))
    assert report.facts["alternatives"] is None
    assert "no trace" in report.unknown["alternatives"]
    assert bytes_in(read_segments(segments), "used") == TRUTH["no_trace"]["peak_allocated_bytes"]


@pytest.mark.parametrize(
    "skipped, verdict",
    [
        ({"free_requested"}, "healthy"),
        ({"free_requested", "free_completed"}, "inconclusive"),
        ({"segment_free"}, "inconclusive"),
    ],
)
def test_a_trace_with_actions_left_out(skipped, verdict):
    snapshot = contents("full_card")
    snapshot["device_traces"] = [[entry for entry in snapshot["device_traces"][0] if entry["action"] not in skipped]]
    assert report_on(snapshot).verdict == verdict


def test_several_devices():
    path = path_of("two_devices")
    assert [tk.replay(path, device=device).facts["peak_allocated_bytes"] for device in (None, 0)] == [
        200 * MiB,
        30 * MiB,
    ]
    with pytest.raises(tk.BadInput, match="device 5 is not in this snapshot, which has 0, 1"):
        tk.replay(path, device=5)


def test_the_timeline_is_small_and_keeps_the_peaks():
    report = report_on("full_card")
    (timeline,) = (exhibit for exhibit in report.exhibits if isinstance(exhibit, Curves))
    assert len(timeline.lines[0].x) <= MOST_POINTS < report.facts["events"]
    assert [max(line.y) for line in timeline.lines[1::-1]] == peaks(report.facts)


def test_a_long_trace_gets_fewer_replays_and_says_so(monkeypatch):
    monkeypatch.setattr(replays, "OPTIONAL_CALLS", 0)
    report = report_on("growing_batches", conf="max_split_size_mb:32")
    tried = [other["conf"] for other in report.facts["alternatives"]]
    assert tried == ["", "max_split_size_mb:32", "expandable_segments:True"]
    assert "were not tried" in report.exhibits[-1].caption
