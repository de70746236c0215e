import importlib
import sys

import pytest

from trainkit.report import Report
from trainkit.run import imports
from trainkit.run.handle import Run
from trainkit.run.records import Job


@pytest.fixture
def project(tmp_path, monkeypatch):
    files = {
        "site-packages/big_library.py": "",
        "site-packages/unused_library.py": "",
        "mine/__init__.py": "raise SystemExit('the user\\'s own code must not run')",
        "mine/models.py": "from . import layers\nimport missing_library",
        "mine/layers.py": "def build():\n    import big_library",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    yield tmp_path
    sys.modules.pop("big_library", None)


def test_libraries_behind_the_users_modules_are_loaded_and_the_modules_are_not(project):
    imports.preload(imports.imports_in(compile("from mine.models import Net", "cell", "exec")), str(project))
    assert {"big_library", "unused_library", "mine", "mine.models"} & set(sys.modules) == {"big_library"}


def test_a_library_that_ranks_import_late_is_loaded_once_for_later_jobs(project):
    def drive(session):
        results = [session.run(Job(fn=import_late)).ranks[0].result for _ in range(2)]
        return Report("test", "healthy", "", results=results)

    assert Run(drive, verb="test", preload=True).wait().results == ["imported here", "inherited"]


def import_late(_):
    how = "inherited" if "big_library" in sys.modules else "imported here"
    importlib.import_module("big_library")
    return how
