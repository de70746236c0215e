"""The version probe behind lesson 1."""

import pytest

from trainkit.errors import BadInput
from trainkit.lessons.checkpoint_versions import probe, recordings, version_table


def test_the_live_probe_agrees_with_the_newest_recording():
    live, newest = probe(), recordings()[-1]
    assert {call: str(outcome) for call, outcome in live.calls.items()} == {
        call: str(outcome) for call, outcome in newest.calls.items()
    }
    assert [column.split()[-1] for column in version_table([newest, live]).columns[1:]] == ["(recorded)", "(measured)"]


def test_the_recordings_hold_the_whole_story_on_the_oldest_torch():
    oldest = recordings()[0]
    assert oldest.torch.startswith("1.9.1")
    assert oldest["checkpoint(f, x, use_reentrant=False)"].message == "Unexpected keyword arguments: use_reentrant"
    assert str(oldest["DDP, per frame: checkpoint(f, x)"]) == "marked ready twice"


def test_an_interpreter_that_is_missing_or_lacks_torch_is_named(tmp_path, monkeypatch):
    with pytest.raises(BadInput, match="Cannot run .*nothing"):
        probe(tmp_path / "nothing")
    (tmp_path / "torch.py").write_text("raise ImportError('no torch here')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(BadInput, match="could not run the probe: ImportError: no torch here"):
        probe()
