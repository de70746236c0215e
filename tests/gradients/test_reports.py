"""What a report shows beside its verdict: lines, the picture, the table of fixes and the edits."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import trainkit as tk
from tests.gradients.faulty_models import FAULTY
from trainkit.exhibits import Lanes, Table
from trainkit.gradients import switches
from trainkit.gradients.diagnosis.evidence import Evidence
from trainkit.gradients.edits import edit_for
from trainkit.gradients.records import DdpFlags, Plan, RankLog, Region, Round, Setup, Step
from trainkit.gradients.trial import Trial
from trainkit.inject.frames import Frame
from trainkit.run.source import Source
from trainkit.views.outline import is_change

TRACKER = Path(__file__).with_name("cases") / "recurrent_frames.py"
SETUP = Setup(DdpFlags(), "cpu", "gloo", buffer_keyword="forward_sync_buffers")


@pytest.fixture(scope="module")
def report():
    return tk.check(Source.from_file(TRACKER), device="cpu").wait()


def test_the_users_line_comes_with_its_module_and_count(report):
    (place,) = report.findings[0].locations
    assert (place.line, place.note) == (20, "reentrant checkpoint in `backbone`, 3 times")
    assert report.findings[1].id == "checkpoint-implicit-reentrant"


def test_the_picture_shows_the_second_hook_call(report):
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
    old, new = (line[1:] for line in report.findings[0].fixes[0].edit.splitlines() if is_change(line))
    cured = tk.check(Source(TRACKER.read_text().replace(old, new)), device="cpu").wait()
    assert (cured.verdict, cured.findings, cured.facts["accumulation"]) == ("healthy", [], "works")


def edit(switch, text, setup=SETUP):
    trace = Round(regions={0: Region("reentrant", Frame("a.py", 1, "forward", "", True))})
    log = RankLog(setup, [Step(trace, {})], sources={"a.py": text})
    found = edit_for(switch.changes, Evidence(Trial(Plan(2), [log], None)))
    return " ".join([*found.sources.values(), *found.instructions, *found.snippets])


@pytest.mark.quick
@pytest.mark.parametrize(
    ("switch", "statement", "expected"),
    [
        (switches.NON_REENTRANT, "y = cp(f, x,\n    use_reentrant=True)", "y = cp(f, x,\n    use_reentrant=False)"),
        (switches.NON_REENTRANT, "g(checkpoint(f, *xs))", "g(checkpoint(f, *xs, use_reentrant=False))"),
        (switches.NON_REENTRANT, "y = checkpoint(f, x, **options)", "The checkpoint is in a.py, line 1."),
        (switches.NON_REENTRANT, "y = checkpoint(f, use_reentrant=cfg.model.old)", "change the key `model.old`"),
        (switches.NO_CHECKPOINT, "y = checkpoint(self.f, x, m=m, use_reentrant=True)", "y = self.f(x, m=m)"),
        (switches.NO_CHECKPOINT, "y = checkpoint_sequential(fs, 2, x)", "The checkpoint is in a.py, line 1."),
    ],
)
def test_edits_change_a_call_only_when_they_understand_it(switch, statement, expected):
    assert expected in edit(switch, statement)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("text", "about", "expected"),
    [
        ("DDP(m, static_graph=args.fixed)", {"wrapper": "user", "arguments": ("--fixed",)}, "Remove `--fixed`"),
        ("Trainer()", {"wrapper": "lightning", "package": "pytorch_lightning"}, "from pytorch_lightning.strategies"),
        ("TrainingArguments()", {"wrapper": "trainer"}, "has no `ddp_static_graph`"),
        ("", {"wrapper": "trainer", "trainer_options": ("ddp_static_graph",)}, "`--ddp_static_graph False`"),
        ("", {"wrapper": "library", "package": "mmengine"}, "The package `mmengine`"),
    ],
)
def test_a_setting_is_changed_where_the_user_gave_it_and_as_their_release_spells_it(text, about, expected):
    assert expected in edit(switches.STATIC_GRAPH_OFF, text, replace(SETUP, **about))
