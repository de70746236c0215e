"""Seeded property tests, and logs too large to hold."""

import io
import json
import re
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trainkit as tk
from tests.logs.disguises import DISGUISES, hard_wrap
from tests.logs.messages import SHAPES, TRUTH, case, essence, ids, traceback
from trainkit.logs.reading import WINDOW, windows
from trainkit.report import catalog

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
PLAIN = sorted(TRUTH.keys() - {"04", "07", "10", "23", "31", "35", "appended_runs", "ray_actor_died_after_old_error"})
STEP = "09:14:52 INFO epoch 3 step 1200 loss 0.4312 lr 3.0e-04 " + "." * 900 + "\n"
pieces = st.builds(
    lambda name, start, size: case(name)[start : start + size],
    st.sampled_from(sorted(TRUTH)),
    st.integers(0, 900),
    st.integers(0, 600),
)
marks = st.sampled_from(
    ["\n", "\r", "\\n", "\x1b[", "[rank1]: ", "3: ", '{"log": ', "9" * 400, "\0", "\ud800", "İ", "٣", "²"]
)


def well_formed(source):
    report = tk.explain(source)
    json.dumps(report.to_dict(), allow_nan=False)
    assert set(ids(report)) <= catalog.entries().keys() and "\x1b" not in repr(report)
    return report


@seeded
@given(st.lists(pieces | marks | st.text(max_size=20), max_size=8))
def test_any_text_that_is_not_blank_gives_a_report(parts):
    report = well_formed(io.StringIO("".join(parts) + "x"))
    assert report.findings or report.summary.startswith(("Not recognised", "The log continues"))


@seeded
@given(st.lists(marks | st.text(max_size=20), max_size=8))
def test_no_noise_hides_the_failure_below_it(parts):
    assert ids(well_formed(io.StringIO("".join(parts) + "\n\n" + case("34")))) == ["fd-exhausted"]


@seeded
@given(st.binary(max_size=12))
def test_a_few_stray_bytes_do_not_get_a_log_refused(stray):
    log = case("34").encode()
    assert ids(well_formed(STEP.encode() + stray + b"\n\n" + log)) == ["fd-exhausted"]


@seeded
@given(st.sampled_from([b"", b"\xff\xfe", b"\x1f\x8b", b"\xfd7zXZ", b"BZh91AY", b'{"cells":']), st.binary(max_size=300))
def test_any_bytes_give_no_diagnosis_or_a_refusal_that_says_why(start, rest):
    try:
        assert well_formed(start + rest).findings == []
    except tk.BadInput as error:
        assert re.search("is empty|is a binary file|is a damaged|is not a text log", str(error))


@seeded
@given(st.sampled_from(PLAIN), st.integers(40, 200), st.sampled_from(["crlf", "timestamps", "quoted", "json string"]))
def test_the_width_of_the_terminal_does_not_matter(name, width, disguise):
    assert essence(tk.explain(DISGUISES[disguise](hard_wrap(width)(case(name))))) == essence(tk.explain(case(name)))


@seeded
@given(st.sampled_from(PLAIN), st.floats(0.02, 1))
def test_a_message_cut_short_gives_no_wrong_figure(name, share):
    whole = tk.explain(case(name)).findings
    for finding in tk.explain(io.StringIO(case(name)[: round(share * len(case(name)))])).findings[:1]:
        for key in finding.facts.keys() & {
            "requested_bytes",
            "total_bytes",
            "free_bytes",
            "allocated_bytes",
            "reserved_bytes",
        }:
            assert finding.facts[key] in (None, whole[0].facts[key])


@pytest.mark.parametrize("offset", [-1500, -700, -200, 0])
@pytest.mark.parametrize("name", ["08", "20"])
def test_a_message_across_two_windows_is_read_whole(name, offset):
    filler = ("x" * 99 + "\n") * ((WINDOW + offset) // 100)
    assert essence(tk.explain(filler + hard_wrap(80)(case(name)))) == essence(tk.explain(case(name)))


def test_every_sample_is_noticed_in_the_middle_of_a_long_log():
    quiet = "step 1200 loss 0.4312\n" * (WINDOW // 20)
    for name in TRUTH:
        assert any(case(name) in window.core for window in windows([quiet, case(name), quiet])), name
    assert len(list(windows([quiet] * 20))) == 2


def test_a_long_log_streams_in_bounded_memory(tmp_path):
    with (tmp_path / "long.log").open("w") as log:
        log.writelines([STEP * 2000] * 20 + [case("20")] + [STEP * 2000] * 20)
    tk.explain(case("20"))
    tracemalloc.start()
    try:
        finding = tk.explain(tmp_path / "long.log").findings[0]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert finding.id == "cuda-oom-other-process" and finding.exhibits[-1].title.startswith(
        "The message at line 40,004"
    )
    assert peak < (tmp_path / "long.log").stat().st_size / 3


AFTER_MANY_ERRORS = "KeyError: x File " * 900 + "RuntimeError: Expected to mark a variable ready only once "


@pytest.mark.parametrize(
    "unit",
    [
        pytest.param(AFTER_MANY_ERRORS, id="errors"),
        "a",
        " ",
        "9",
        "\\",
        "[",
        "Error: ",
        'File "',
        "Parameter at index 1 with name ",
    ],
)
@pytest.mark.timeout(60)  # a pattern that backtracked would need many minutes
def test_one_long_line_does_not_make_a_pattern_blow_up(unit):
    line = unit * (WINDOW // len(unit))
    assert SHAPES in repr(tk.explain(io.StringIO(f"{line}\n{traceback(SHAPES)}")))
