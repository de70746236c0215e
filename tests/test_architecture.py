"""The rules about who may import whom."""

import ast
import re
import sys
from collections import Counter
from functools import cache

import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.quick

PACKAGE = ROOT / "trainkit"
# Each imports only those after it.
LAYERS = [
    *("cli", "magic", "flags", "lab", "lessons", "views", "verbs", "messages", "allocator", "runner", "job"),
    *("observers", "meters", "report", "exhibits", "display", "units", "errors"),
]


def imported_by(source):
    """Import statements, and modules that are named in strings."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would escape these rules"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from re.findall(r"(?:^|\b(?:import|from) )(trainkit\.[\w.]*\w)", node.value)


@cache
def imports_of(file):
    return list(imported_by(file.read_text(encoding="utf-8")))


def imports_under(*parts):
    place = PACKAGE.joinpath(*parts)
    files = list(place.rglob("*.py")) if place.is_dir() else [place.with_suffix(".py")]
    return [(file, name) for file in files for name in imports_of(file)]


def starts(name, packages):
    return f"{name}.".startswith(tuple(f"{package}." for package in packages))


def test_imports_in_strings_are_seen():
    source = 'import_module("trainkit.views.html")\nrun("import sys; from trainkit.cli import main")'
    assert list(imported_by(source)) == ["trainkit.views.html", "trainkit.cli"]


def test_every_part_of_the_package_has_a_layer():
    assert {path.stem for path in PACKAGE.glob("[a-z]*") if path.name != "py.typed"} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_a_layer_imports_only_those_below_it(layer):
    above = [f"trainkit.{name}" for name in LAYERS[: LAYERS.index(layer)]]
    assert [(file, name) for file, name in imports_under(layer) if starts(name, above)] == []


def test_no_verb_but_diagnose_imports_another():
    verbs = {path.stem for path in (PACKAGE / "verbs").glob("[a-z]*")}
    assert {"check", "watch", "fit"} <= verbs
    for verb in verbs - {"diagnose"}:
        others = [f"trainkit.flags_init.{other}" for other in verbs - {verb}]
        assert [(file, name) for file, name in imports_under("verbs", verb) if starts(name, others)] == []


@pytest.mark.parametrize("verb", ["check", "watch", "fit", "replay"])
def test_the_verbs_have_one_shape(verb):
    parts = {path.stem for path in (PACKAGE / "verbs" / verb).iterdir()}
    assert parts >= {"verb", "options", "drive", "diagnosis", "reporting"}
    starters = ["trainkit.run.handle", "trainkit.run.session", "subprocess"]
    assert [(file, name) for file, name in imports_under("verbs", verb, "diagnosis") if starts(name, starters)] == []


@pytest.mark.parametrize("layer", ["observers", "job"])
def test_what_runs_inside_a_job_imports_only_the_standard_library_and_torch(layer):
    allowed = [*sys.stdlib_module_names, "torch", "trainkit"]
    found = [(file, name) for file, name in imports_under(layer) if file.parent.name != "heap"]  # it uses psutil
    assert [(file, name) for file, name in found if not starts(name, allowed)] == []


def test_only_views_and_lessons_import_jupyter_or_matplotlib():
    found = [pair for layer in LAYERS if layer not in ("views", "lessons") for pair in imports_under(layer)]
    assert [(file, name) for file, name in found if starts(name, ["ipywidgets", "IPython", "matplotlib"])] == []


def test_each_class_has_a_name_of_its_own():
    nodes = (node for file in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert names and [name for name, count in names.items() if count > 1] == []


def uses_within(folder):
    """For each file or folder that lies directly in `folder`, the others there that it imports."""
    parts = folder.relative_to(PACKAGE).parts
    prefix, uses = ".".join(["trainkit", *parts, ""]), {}
    for member in {path.stem for path in folder.glob("[a-z]*") if path.suffix in ("", ".py")}:
        names = [name for _, name in imports_under(*parts, member)]
        used = {name.removeprefix(prefix).partition(".")[0] for name in names if name.startswith(prefix)}
        uses[member] = used - {member}
    return uses


def leads_back_to(start, uses):
    reached, pending = set(), set(uses[start])
    while pending:
        reached.add(member := pending.pop())
        pending |= uses.get(member, set()) - reached
    return start in reached


def test_no_folder_is_part_of_a_cycle_of_imports():
    assert leads_back_to("a", {"a": {"b"}, "b": {"c"}, "c": {"a"}})
    folders = [init.parent for init in PACKAGE.glob("*/**/__init__.py")]
    assert folders and [each for each in folders if leads_back_to(each.name, uses_within(each.parent))] == []


@pytest.mark.parametrize("folder", ["trainkit", "benchmarks", "harness", "scripts"])
def test_only_tests_import_from_tests(folder):
    found = [(file, name) for file in (ROOT / folder).rglob("*.py") for name in imports_of(file)]
    assert found and [(file, name) for file, name in found if starts(name, ["tests"])] == []
