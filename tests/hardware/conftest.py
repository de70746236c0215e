"""The acceptance run's folder of recordings, and its table."""

import re
import shutil
import sys
import time
from pathlib import Path

import pytest

from tests.hardware.machine import Machine

MACHINES = pytest.StashKey[dict]()
REHEARSAL = "A rehearsal on the mock driver, whose gradients are stale bytes. This is NOT a run on a GPU."


@pytest.fixture(scope="session")
def machine(request, tmp_path_factory):
    """Its parameter is "gpu" or "mock"."""
    if request.param == "mock":
        made = Machine(request.getfixturevalue("cuda_python"), tmp_path_factory.mktemp("rehearsal"), is_mock=True)
    else:
        made = Machine(sys.executable, Path("gpu-recordings", time.strftime("%Y-%m-%d_%H-%M-%S")).absolute(), False)
        made.folder.mkdir(parents=True)
    assert made.description["cards"]
    request.config.stash.setdefault(MACHINES, {})[request.param] = made
    return made


@pytest.fixture
def seen(machine, record_property):
    """Puts a line in the table. Call it before asserting, so that a failure has its figures too."""
    record_property("machine", "mock" if machine.is_mock else "gpu")
    return lambda text: record_property("seen", text)


def table(reports):
    rows = [("Test", "Result", "Seconds", "Seen")]
    for report in sorted(reports, key=lambda report: report.start):
        name = re.sub(r".*::test_|\[(gpu|mock)\]|-(gpu|mock)(?=\])", "", report.nodeid)  # a.py::test_fit[vgg-gpu]
        result = "known limit" if hasattr(report, "wasxfail") else report.outcome
        lines = [text for key, text in report.user_properties if key == "seen"] or [""]
        rows.append((name, result, f"{report.duration:.0f}", lines[0]))
        rows += [("", "", "", line) for line in lines[1:]]
    rows.append(("All", "", f"{sum(report.duration for report in reports):.0f}", ""))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def pytest_terminal_summary(terminalreporter, config):
    ran = [each for group in terminalreporter.stats.values() for each in group if getattr(each, "when", "") == "call"]
    for kind, machine in config.stash.get(MACHINES, {}).items():
        about = machine.description | {"cards": ", ".join(machine.description["cards"])}
        lines = [REHEARSAL] if machine.is_mock else []
        lines += [*(f"{key}: {value}" for key, value in about.items()), ""]
        lines += table([each for each in ran if ("machine", kind) in each.user_properties])
        (machine.folder / "table.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
        archive = shutil.make_archive(str(machine.folder), "zip", machine.folder)
        terminalreporter.section("rehearsal" if machine.is_mock else "hardware acceptance")
        terminalreporter.line("\n".join(lines))
        terminalreporter.line(f"\nRecordings: {archive}. They hold your paths: look before you send them.")
