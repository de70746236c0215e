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
TOOLS = ("gradients", "gpu_memory", "host_memory")
CORE = ("run", "report", "inject", "exhibits", "units", "errors")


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


@pytest.mark.parametrize("part", [*CORE, "logs", *TOOLS])
def test_the_core_knows_no_failure_and_no_tool_imports_another(part):
    forbidden = [f"trainkit.{name}" for name in (*TOOLS, "lessons", *["logs"] * (part in CORE)) if name != part]
    assert [(file, name) for file, name in imports_under(part) if starts(name, forbidden)] == []


@pytest.mark.parametrize("tool", ["gradients", "host_memory", "gpu_memory/fit"])
def test_the_tools_have_one_shape_and_a_diagnosis_starts_no_process(tool):
    assert {path.stem for path in (PACKAGE / tool).iterdir()} >= {"tool", "trials", "observe", "diagnosis", "report"}
    starters = ["trainkit.run.handle", "trainkit.run.session", "subprocess"]
    assert [(file, name) for file, name in imports_under(tool, "diagnosis") if starts(name, starters)] == []


@pytest.mark.parametrize("folder", ["inject", "gradients/observe", "host_memory/observe", "gpu_memory/fit/observe"])
def test_what_runs_inside_a_job_imports_only_the_standard_library_and_torch(folder):
    allowed = [*sys.stdlib_module_names, "torch", "trainkit"]
    assert [(file, name) for file, name in imports_under(folder) if not starts(name, allowed)] == []


def test_only_views_and_lessons_import_widgets_or_matplotlib():
    found = [pair for part in (*CORE, "logs", *TOOLS) for pair in imports_under(part)]
    assert [(file, name) for file, name in found if starts(name, ["ipywidgets", "matplotlib"])] == []


def test_each_class_has_a_name_of_its_own():
    nodes = (node for file in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert names and [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize("folder", ["trainkit", "tools"])
def test_only_tests_import_from_tests(folder):
    found = [(file, name) for file in (ROOT / folder).rglob("*.py") for name in imports_of(file)]
    assert found and [(file, name) for file, name in found if starts(name, ["tests"])] == []
