"""Patches that wait for a module to be imported."""

import importlib
import importlib.util
import sys
from types import SimpleNamespace

from trainkit.inject.patches import Patcher, after_import


def test_a_missing_package_is_looked_for_twice_however_many_patches_wait_for_it(monkeypatch):
    asked = []
    finder = SimpleNamespace(find_spec=lambda name, path=None, target=None: asked.append(name))
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, finder])
    for _ in range(5):
        after_import("not_installed", print)
    assert importlib.util.find_spec("not_installed") is None
    assert asked == ["not_installed"] * 2  # by the listener, and then by Python


def test_waiting_patches_run_once_and_in_order_unless_they_were_undone(tmp_path, monkeypatch):
    (tmp_path / "imported_later.py").write_text("seen = []")
    monkeypatch.syspath_prepend(tmp_path)
    after_import("imported_later", lambda module: module.seen.append("first"))
    with Patcher() as patcher:
        patcher.after_import("imported_later", lambda module: module.seen.append("undone"))
    after_import("imported_later", lambda module: module.seen.append("second"))
    importlib.util.find_spec("imported_later")
    assert importlib.import_module("imported_later").seen == ["first", "second"]
    del sys.modules["imported_later"]
    assert importlib.import_module("imported_later").seen == []
    del sys.modules["imported_later"]
