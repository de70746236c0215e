"""Scripts whose loop belongs to a framework. Each edit is in that framework's terms, and is applied."""

import os
import sys
from pathlib import Path

import pytest

import trainkit as tk
from tests.gradients.test_scripts import TORCHRUN

pytestmark = pytest.mark.slow

PROJECTS = Path(__file__).with_name("projects")


def cured_by_the_first_edit(name, cause, **options):
    text = (PROJECTS / f"{name}.py").read_text()
    finding = tk.check(tk.Source(text, "Cell In[1]"), device="cpu", **options).wait().findings[0]
    assert finding.id == cause
    report = tk.check(tk.Source(finding.fixes[0].facts["cells"]["Cell In[1]"], "Cell In[2]"), device="cpu").wait()
    assert report.verdict == "healthy", report
    return finding.fixes[0].edit, report


def test_trainer_turns_the_search_on_and_its_argument_cures_it():
    pytest.importorskip("peft")
    edit, report = cured_by_the_first_edit("trainer_lora", "ddp-ready-twice", fixes=False)
    assert 'gradient_checkpointing_kwargs={"use_reentrant": False}' in edit
    assert report.facts["ddp"]["find_unused_parameters"] is True


def test_a_lightning_gan_in_a_cell_gets_its_strategy():
    pytest.importorskip("lightning")
    edit, _ = cured_by_the_first_edit("lightning_gan", "ddp-unused-params", fixes=False)
    assert "DDPStrategy(find_unused_parameters=True)" in edit


def test_a_pasted_loop_for_one_gpu():
    cured_by_the_first_edit("pasted_loop", "ddp-ready-twice")


@pytest.mark.parametrize("launcher", [TORCHRUN, [sys.executable, "-m", "accelerate.commands.launch"]])
def test_accelerate_with_accumulation_and_clipping_is_healthy(launcher):
    pytest.importorskip("accelerate")
    report = tk.check(command=[*launcher, str(PROJECTS / "healthy_accelerate.py")], device="cpu").wait()
    assert (report.verdict, report.facts["ranks"]) == ("healthy", 2), report


@pytest.fixture
def old_releases(monkeypatch):
    """A folder with transformers 4.44 and pytorch_lightning 1.9, which `.ci/run` makes."""
    if not (folder := os.environ.get("TRAINKIT_OLD_LIBRARIES")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("TRAINKIT_OLD_LIBRARIES is not set")
    monkeypatch.setenv("PYTHONPATH", folder)
    monkeypatch.syspath_prepend(folder)


def test_pytorch_lightning_1_9(old_releases):
    report = tk.diagnose(PROJECTS / "old_lightning.py", gpu="T4", search=False).wait()
    assert (report.verdict, report.facts["check"]["facts"]["ranks"]) == ("healthy", 2), report


def test_transformers_4_44(old_releases):
    finding = tk.check(command=[*TORCHRUN, str(PROJECTS / "old_trainer.py")], device="cpu").wait().findings[0]
    assert (finding.id, finding.fixes[0].outcome) == ("ddp-unused-params", "works")
    assert "ddp_find_unused_parameters=True" in finding.fixes[0].facts["patch"]
    assert not any("ddp_static_graph=" in fix.edit for fix in finding.fixes)
