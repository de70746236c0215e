"""Where no rule applies: the command that would find out more, and what a few words of a symptom sound like."""

import re
import shlex

from trainkit.inject.frames import is_user_file
from trainkit.logs.cleaning import clean_lines
from trainkit.logs.rules.excerpts import Raised
from trainkit.logs.rules.ranking import Conclusion
from trainkit.report import Finding, Fix, catalog

_SCRIPT = re.compile(r'File "([^"\n]{1,300}\.py)"')
_CHECK, _WATCH, _FIT = (
    "trainkit check -- torchrun --nproc-per-node 2 train.py",
    "trainkit watch -- python train.py",
    "trainkit fit -- python train.py",
)
_GROWS = r"grow|increas|climb|ris(e|es|ing)\b|leak|creep|go(es|ing) up|fill"
_GPU = r"\b(gpu|cuda|vram)\b"
# The id, the command, and the patterns that must all be in the text. The first row that fits is taken.
_SYMPTOMS = [
    ("ddp-ready-twice", _CHECK, r"ready (twice|only once)"),
    ("ddp-unused-params", _CHECK, r"unused.param|finished reduction"),
    ("ddp-unsynced-grads", _CHECK, r"\b(ranks?|gpus|replicas)\b", r"drift|diverg|out of sync"),
    (
        "ddp-rank-mismatch",
        _CHECK,
        r"\b(hangs?|hanging|stuck|deadlock|freezes|time.?out)",
        r"ddp|nccl|rank|gpus|distrib",
    ),
    ("checkpoint-implicit-reentrant", _CHECK, r"use.reentrant", r"warning"),
    ("checkpoint-kwarg", _CHECK, r"use.reentrant"),
    ("shm-exhausted", _WATCH, r"\bbus error|out of shared memory"),
    ("fd-exhausted", _WATCH, r"open files|file descriptors"),
    ("cuda-smi-gap", _FIT, r"nvidia.smi", r"more|twice|higher|larger|differ|than"),
    ("cuda-oom-fragmentation", _FIT, r"fragment", rf"memory|{_GPU}"),
    ("cuda-memory-growth", _FIT, _GPU, r"memory|vram", _GROWS),
    ("unnamed-growth", _WATCH, r"\b(ram|memory|rss)\b", _GROWS),
    ("cuda-oom-capacity", _FIT, _GPU, r"\boom\b|out of (gpu )?(memory|vram)"),
    ("host-oom-kill", _WATCH, r"out of (ram|memory)|\boom\b|kernel (died|dies|keeps dying)|(gets?|got|being) killed"),
]


def next_command(error: Raised, conclusion: Conclusion, verb: str) -> str:
    """The command that runs the script in the traceback under `verb`."""
    outermost = conclusion.last_exception if error.first.link else error.first
    scripts = filter(is_user_file, _SCRIPT.findall(outermost.traceback.raw))
    name = "train.py" if error.first.may_be_survived else re.split(r"[/\\]", next(scripts, "train.py"))[-1]
    launcher = "torchrun --nproc-per-node 2" if "distributed" in conclusion.context.clues else "python"
    return f"trainkit {verb} -- {launcher} {shlex.quote(name)}"


def symptom_in(words: str) -> Finding | None:
    words = "\n".join(clean_lines(words))
    for id, command, *patterns in _SYMPTOMS:
        if all(re.search(pattern, words, re.I) for pattern in patterns):
            entry = catalog.entries()[id]
            fix = Fix("run-it", summary="Paste the whole error, or let trainkit run your own command.", edit=command)
            title = "Host memory grows" if id == "unnamed-growth" else entry.title
            cause = "" if id == "unnamed-growth" else entry.sections["Why it happens"]
            return Finding(id, f"This sounds like: {title}", cause, fixes=[fix])
    return None
