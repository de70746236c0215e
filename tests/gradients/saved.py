"""The journals of whole checks, saved so that the diagnosis can be tested without processes.

Record them again after a change to the records, or to which trials are run: python -m tests.gradients.saved
"""

import dataclasses
import json
import lzma
import re
import threading
from array import array
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import trainkit as tk
from tests.gradients import scripts
from trainkit.gradients import records as ddp_records
from trainkit.gradients.tool import Investigation
from trainkit.gradients.trial import Trial
from trainkit.gradients.trials import Trials
from trainkit.inject import exits as waiting
from trainkit.inject import frames
from trainkit.inject.loop.options import TrainingOptions
from trainkit.run import records
from trainkit.run.program import Program
from trainkit.run.records import Job

KINDS = {kind.__name__: kind for kind in (dict, set, tuple, Trial)}
KINDS |= {name: kind for module in (frames, waiting, ddp_records, records) for name, kind in vars(module).items()}
FOLDER = Path(__file__).with_name("journals")
CASES = Path(__file__).with_name("cases")
FUNCTIONS = ["recurrent_frames", "late_branch", "frozen_embedding_default_ddp", "buffer_two_forwards"]
FUNCTIONS += ["checkpoint_loop_closure", "codebook_local_average", "gather_without_graph", "healthy_reentrant_once"]
SCRIPTS = ["as it is", "uneven loaders", "no sampler", "a step that one rank leaves out", "an error of its own"]


def _file(name):
    return FOLDER / f"{name.replace(' ', '_')}.json.xz"


def _encode(value):
    if isinstance(value, Job):
        return {"@": "Job", "fields": {}}
    if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
        fields = value._asdict() if hasattr(value, "_fields") else vars(value)
        return {
            "@": type(value).__name__,
            "fields": {k: _encode(v) for k, v in fields.items()},
        }
    if isinstance(value, dict | set | tuple):
        items = list(value.items()) if isinstance(value, dict) else sorted(value) if isinstance(value, set) else value
        return {"@": type(value).__name__, "items": [_encode(item) for item in items]}
    if isinstance(value, list | array):
        return [_encode(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.7g}")
    return re.sub(r"/[^\s\"]*/(?=site-packages/|trainkit/|python3)", "", value) if isinstance(value, str) else value


def _decode(saved):
    if "@" not in saved:
        return saved
    kind = KINDS[saved["@"]]
    return kind(**saved["fields"]) if "fields" in saved else kind(saved["items"])


def replay(name, change=lambda trial: None, fixes=True):
    """The report that today's code gives on those journals. `change` may alter each trial first."""
    saved = json.loads(lzma.decompress(_file(name).read_bytes()), object_hook=_decode)

    def run(plan, status=""):
        wanted = dataclasses.replace(plan, may_ask_for_ranks=False)
        trial = next(each for each in saved if dataclasses.replace(each.plan, may_ask_for_ranks=False) == wanted)
        change(trial)
        return trial

    session = SimpleNamespace(
        status=print, publish=lambda _: None, first_answer=lambda _: None, stopping=threading.Event()
    )
    program = Program(ranks=2, loop=TrainingOptions() if name in FUNCTIONS else None)
    trials = Trials(session, program, ranks=2)
    trials.run = run
    plan = dataclasses.replace(saved[0].plan, is_detailed=False, guards_size=False, may_ask_for_ranks=False)
    return Investigation(trials, plan, try_fixes=fixes, fake=None if program.loop else False).run()


def record(name, text):
    trials, run = [], Trials.run

    def recorded(self, plan, status=""):
        trial = run(self, plan, status)
        trials.extend([_encode(trial)] if trial.has_ranks else [])
        return trial

    with mock.patch.object(Trials, "run", recorded):
        print(name, tk.check(tk.Source(text, "train.py"), steps=8, device="cpu").wait().verdict)
    _file(name).write_bytes(lzma.compress(json.dumps(trials).encode()))


if __name__ == "__main__":
    for case in FUNCTIONS:
        record(case, (CASES / f"{case}.py").read_text())
    for case in SCRIPTS:
        record(case, (scripts.HEALTHY | scripts.FAULTY)[case].text)
