"""What each `checkpoint` call does on each torch release: recordings of one probe, and the same probe run live.

To record again: python -m trainkit.lessons.checkpoint_versions PYTHON... > trainkit/lessons/checkpoint_recordings.json
"""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from trainkit.errors import BadInput
from trainkit.exhibits import Basis, Listing, Table

_PROBE = Path(__file__).with_name("checkpoint_probe.py")
_RECORDINGS = Path(__file__).with_name("checkpoint_recordings.json")
_TIMEOUT_SECONDS = 180


class Outcome(NamedTuple):
    result: str  # "reentrant", "non-reentrant", "runs", or the name of the exception
    message: str
    warned: bool

    def __str__(self) -> str:
        if "ready only once" in self.message:
            return "marked ready twice"
        return f"{self.result}, with a warning" if self.warned and not self.message else self.result


@dataclass(frozen=True)
class Probe:
    torch: str
    python: str
    basis: Basis
    calls: dict[str, Outcome] = field(repr=False)

    def __getitem__(self, call: str) -> Outcome:
        return self.calls[call]

    def show(self, call: str) -> Listing:
        outcome = self[call]
        printed = f"{outcome.result}: {outcome.message}" if outcome.message else str(outcome)
        return Listing(f">>> {call}\n{printed}", f"On torch {self.torch.partition('+')[0]} ({self.basis})")


def recordings() -> list[Probe]:
    """The probe's output on real installations, oldest first."""
    return [_parse(data, "recorded") for data in json.loads(_RECORDINGS.read_text(encoding="utf-8"))]


def probe(python: str | os.PathLike[str] = sys.executable) -> Probe:
    """Run the probe now, on any interpreter that has torch. trainkit need not be installed there."""
    return _parse(_run(python), "measured")


def version_table(probes: list[Probe]) -> Table:
    return Table(
        "What each call does",
        ["Call", *(f"torch {found.torch.partition('+')[0]} ({found.basis})" for found in probes)],
        [[_as_code(call), *(str(found[call]) for found in probes)] for call in probes[0].calls],
        "recorded" if any(found.basis == "recorded" for found in probes) else "measured",
    )


def _as_code(call: str) -> str:
    setting, colon, code = call.rpartition(": ")
    return f"{setting}{colon}`{code}`"


def _run(python: str | os.PathLike[str]) -> dict[str, Any]:
    # This interpreter's own search path would put the wrong torch in front of another one.
    foreign = ("PYTHONPATH", "PYTHONHOME") if os.fspath(python) != sys.executable else ()
    try:
        done = subprocess.run(
            [os.path.expanduser(python), "-"],
            input=_PROBE.read_text(encoding="utf-8"),
            env={name: value for name, value in os.environ.items() if name not in foreign},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except OSError as error:
        raise BadInput(f"Cannot run {python}: {error.strerror}. Give the path of a Python interpreter.") from None
    except subprocess.TimeoutExpired:
        raise BadInput(f"{python} had not run the probe after {_TIMEOUT_SECONDS} s") from None
    for line in done.stdout.splitlines():
        if line.startswith('{"torch": '):
            return json.loads(line)
    reason = done.stderr.strip().rpartition("\n")[2] or f"it exited with status {done.returncode} and no answer"
    raise BadInput(f"{python} could not run the probe: {reason:.300}")


def _parse(data: dict[str, Any], basis: Basis) -> Probe:
    calls = {call: Outcome(**outcome) for call, outcome in data["calls"].items()}
    return Probe(data["torch"], data["python"], basis, calls)


if __name__ == "__main__":
    print(json.dumps([_run(python) for python in sys.argv[1:]], indent=1))
