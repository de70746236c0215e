"""What a report shows beside its verdict: lines, the picture, the table of fixes and the edits."""

import json
from pathlib import Path

import pytest

import trainkit as tk
from tests.gradients.faulty_models import FAULTY
from trainkit.exhibits import Lanes, Table
from trainkit.gradients import switches
from trainkit.gradients.edits import edit_for
from trainkit.gradients.records import DdpFlags, Region, Setup
from trainkit.inject.frames import Frame
from trainkit.run.source import Source

TRACKER = Path(__file__).with_name("cases") / "recurrent_frames.py"
SETUP = Setup(DdpFlags(), [], {}, 0, "cpu", "gloo", buffer_keyword="forward_sync_buffers")


@pytest.fixture(scope="module")
def report():
    return tk.check(Source.from_file(TRACKER), device="cpu").wait()


def test_the_users_line_comes_with_its_module_and_count(report):
    (place,) = report.findings[0].locations
    assert (place.line, place.note) == (20, "reentrant checkpoint in `backbone`, 3 times")
    assert report.findings[1].id == "checkpoint-implicit-reentrant"


def test_the_picture_shows_the_second_firing(report):
    (picture,) = (exhibit for exhibit in report.findings[0].exhibits if isinstance(exhibit, Lanes))
    kinds = {lane.label: [span.kind for span in lane.spans] for lane in picture.lanes}
    assert kinds[report.findings[0].names[0]] == ["ready, in an inner backward", "ready again"]
    assert kinds["head.weight"] == ["ready"]


def test_fixes_are_ranked_and_costed(report):
    fixes = report.findings[0].fixes
    assert [(fix.id, fix.outcome, fix.facts["accumulation"]) for fix in fixes] == [
        ("non-reentrant", "works", "works"),
        ("no-checkpoint", "works", "works"),
        ("static-graph", "works", "fails"),
        ("find-unused-on", "fails", "untested"),
    ]
    assert fixes[0].facts["step_seconds"] > 0 and fixes[3].facts["step_seconds"] is None
    (table,) = (exhibit for exhibit in report.findings[0].exhibits if isinstance(exhibit, Table))
    assert [row[0] for row in table.rows] == [f"`{fix.id}`" for fix in fixes]
    assert json.loads(json.dumps(report.to_dict()))["findings"][0]["facts"]["route"] == "repeated-checkpoint"


def test_dropping_the_checkpoint_costs_memory():
    case = FAULTY["DETR-style tracker through a stored partial"]
    fixes = tk.check(case.make_model, case.make_batch, case.step, steps=2, device="cpu").wait().findings[0].fixes
    held = {fix.id: fix.facts["activation_bytes"] for fix in fixes}
    assert 0 < held["non-reentrant"] < 0.9 * held["no-checkpoint"]


def test_the_recommended_edit_really_cures_the_file(report):
    old, new = (line[2:] for line in report.findings[0].fixes[0].edit.splitlines() if line[:2] in ("- ", "+ "))
    cured = tk.check(Source(TRACKER.read_text().replace(old, new)), device="cpu").wait()
    assert (cured.verdict, cured.findings, cured.facts["accumulation"]) == ("healthy", [], "works")


@pytest.mark.parametrize(
    ("switch", "statement", "expected"),
    [
        (switches.NON_REENTRANT, "y = cp(f, x,\n    use_reentrant=True)", "+ y = cp(f, x, use_reentrant=False)"),
        (switches.NON_REENTRANT, "return g(checkpoint(f, *xs))", "+ return g(checkpoint(f, *xs, use_reentrant=False))"),
        (
            switches.NON_REENTRANT,
            "y = checkpoint(f, x, **options)",
            "# Pass use_reentrant=False to the checkpoint in a.py",
        ),
        (
            switches.NON_REENTRANT,
            "y = recompute(f, x)",
            "# Pass use_reentrant=False to the checkpoint in a.py, line 3.",
        ),
        (switches.NO_CHECKPOINT, "y = checkpoint(self.f, x, m=m, use_reentrant=True)", "+ y = self.f(x, m=m)"),
        (switches.NO_CHECKPOINT, "y = checkpoint_sequential(fs, 2, x)", "# Call the function directly"),
    ],
)
def test_edits_change_a_call_only_when_they_understand_it(switch, statement, expected):
    region = Region("reentrant", Frame("a.py", 3, "forward", "", True), statement=statement)
    assert expected in edit_for(switch, SETUP, [region])


def test_the_settings_shown_for_libraries_exist_in_them():
    transformers, accelerate = pytest.importorskip("transformers"), pytest.importorskip("accelerate")
    names = {"TrainingArguments": dict, "Accelerator": dict, "DistributedDataParallelKwargs": dict}
    fields = transformers.TrainingArguments.__dataclass_fields__
    for switch in (switches.NON_REENTRANT, switches.NO_CHECKPOINT, switches.FIND_UNUSED_OFF, switches.NO_BUFFER_SYNC):
        shown = dict(
            line[2:].split(": ", 1)
            for line in edit_for(switch, SETUP, []).splitlines()
            if line[0] == "#" and ": " in line
        )
        assert eval(shown["Hugging Face Trainer"], names).keys() <= fields.keys()
        if switch.ddp:
            (keywords,) = eval(shown["Accelerate"], names)["kwargs_handlers"]
            assert accelerate.DistributedDataParallelKwargs(**keywords).to_dict().items() >= keywords.items()
