"""The rules about who may import whom."""

import ast

import pytest

from tests.conftest import ROOT

ROOMS = ("verbs.check", "verbs.watch", "verbs.fit", "verbs.replay", "verbs.explain")
PACKAGE = ROOT / "trainkit"


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def offenders(files, banned):
    prefixes = tuple(f"{name}." for name in banned)
    assert files
    return [(file.name, name) for file in files for name in imported_by(file) if f"{name}.".startswith(prefixes)]


@pytest.mark.parametrize("folder", [*ROOMS, "runner", "meters", "messages", "catalog"])
def test_nothing_reaches_into_a_room(folder):
    banned = [f"trainkit.{other}" for other in (*ROOMS, "lessons", "views") if other != folder]
    assert offenders(list((PACKAGE / folder.replace(".", "/")).rglob("*.py")), banned) == []


def test_only_views_import_jupyter_or_matplotlib():
    files = [file for file in PACKAGE.rglob("*.py") if not {"views", "lessons"} & set(file.parts)]
    assert offenders(files, ["ipywidgets", "IPython", "matplotlib"]) == []
