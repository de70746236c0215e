import threading

import pytest

import trainkit as tk
from tests.gpu_memory.recorded import path_of
from tools.kernel import eventually
from trainkit.exhibits import Note
from trainkit.units import MiB

pytest.importorskip("ipywidgets")


def click(panel, text):
    controls = [child for control in panel.controls for child in getattr(control, "children", [control])]
    next(control for control in controls if getattr(control, "description", None) == text).click()
    return panel.wait()


def test_the_scrubber_opens_at_the_failure_and_follows_its_controls():
    scrubber = tk.scrubber(path_of("oom_fragmentation"))
    assert scrubber.wait()[1].title.endswith("210 MiB allocated, 3.42 GiB reserved")
    assert click(scrubber, "peak allocated")[1].title.endswith("3.42 GiB allocated, 3.42 GiB reserved")
    scrubber.slider.value = 0
    timeline, segments = scrubber.wait()
    assert (timeline.marks[0].at, segments.lanes) == (0, [])


def test_a_dragged_scrubber_shows_each_frame_that_it_has_finished():
    scrubber = tk.scrubber(path_of("oom_fragmentation"))
    scrubber.wait()
    started, may_finish = threading.Semaphore(0), threading.Semaphore(0)

    def draw_slowly():
        position = scrubber.slider.value
        started.release()
        may_finish.acquire(timeout=30)
        return Note(f"frame {position}.")

    scrubber._compute = draw_slowly
    scrubber.slider.value = 10
    started.acquire()
    scrubber.slider.value = 20
    may_finish.release()
    eventually(lambda: "frame 10." in scrubber._shown.value, 20)
    may_finish.release()
    assert scrubber.wait().text == "frame 20."


def test_the_scrubber_without_a_trace_shows_the_one_moment():
    scrubber = tk.scrubber(path_of("no_trace"))
    assert scrubber.controls == []
    assert scrubber.wait()[0].title.startswith("When the snapshot was taken")


def test_the_playgrounds_buttons():
    from trainkit.lessons.playground import Playground

    playground = Playground()

    def after(button):
        facts = click(playground, button).facts
        return facts["allocated_bytes"] // MiB, facts["reserved_bytes"] // MiB

    assert [after(button) for button in ("free", "allocate", "allocate", "free", "empty_cache", "start over")] == [
        (0, 0),
        (250, 250),
        (500, 500),
        (250, 500),
        (250, 250),
        (0, 0),
    ]
    assert playground.allocate("3GiB").wait().verdict == "faulty"
    assert playground.allocate("4MiB").wait().facts["tensors"] == ["t2"]


def test_the_playground_repeats_only_a_failure_that_was_the_last_step_and_starts_over_where_it_was_shown():
    from trainkit.lessons.playground import Playground

    playground = Playground().allocate("600MiB").free("t1").allocate("30MiB")
    playground._ipython_display_()
    assert playground.allocate("800MiB").allocate("600MiB").wait().facts["failed"] == ["t4"]
    assert playground.expandable(True).wait().facts["tensors"] == ["t2", "t3", "t4"]
    playground.expandable(False).free("t2").allocate("600MiB")
    ticked = playground.expandable(True).wait()
    assert (ticked.verdict, ticked.facts["tensors"]) == ("healthy", ["t3", "t5"])
    start = click(playground, "start over").facts
    assert (start["tensors"], start["reserved_bytes"]) == (["t2"], 600 * MiB)


@pytest.mark.parametrize(("typed", "event"), [("1,200", 1200), (" 7 ", 7), ("99,999", 1501), ("soon", 5), ("", 5)])
def test_the_scrubber_reads_a_typed_event(typed, event):
    from trainkit.lessons.allocator import SAMPLE_SNAPSHOT

    scrubber = tk.scrubber(SAMPLE_SNAPSHOT)
    slider, box, *_ = scrubber.controls
    slider.value = 5
    box.value = typed
    assert (slider.value, box.value) == (event, f"{event:,}")
    assert scrubber.wait()[1].title.startswith(f"After event {event:,}:")
