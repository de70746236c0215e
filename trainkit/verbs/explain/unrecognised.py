"""Where no rule applies: what a colleague would look for in a log, or make of a few words, and what to run next."""

import re
import shlex

from trainkit import catalog
from trainkit.messages.logs.cleaning import clean_lines
from trainkit.messages.rules.excerpts import Raised
from trainkit.messages.rules.ranking import Conclusion, who
from trainkit.messages.rules.simple import hint_for
from trainkit.messages.rules.tracebacks import user_location
from trainkit.observers.frames import is_user_file
from trainkit.report import Finding, Fix, Report
from trainkit.report.exhibits import Listing, Note

MOST_TRACEBACK_LINES, LONGEST_LINE = 11, 300
_UNDERLINE = re.compile(r" *[~^]{2,} *")  # Python's `~~~~^^^` below a frame's code
NO_EXCEPTION = (
    "If the job died, its error may be in another file, such as Slurm's `.err`: `trainkit explain FOLDER` reads "
    "them together. If it hung or vanished, `trainkit watch -- COMMAND` shows where it waits and whether memory climbs."
)
_FINDS_OUT = {
    "check": "runs a few steps on this machine, with or without a GPU, and shows whether the failure comes back",
    "watch": "runs the job, and shows whether its memory or open files climb until it dies",
    "fit": "shows whether a step fits on the card, with or without a GPU",
}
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


def describe(error: Raised, conclusion: Conclusion, report: Report) -> None:
    first = error.first
    ranks = f", from {who(error.ranks)}" if error.ranks else ""
    if first.was_survived:
        report.summary = "Not recognised. The log shows no crash, only an exception that was caught or ignored."
    elif error in conclusion.wrappers:
        report.summary = "Not recognised. The log reports a failure, but not the exception that began it."
    elif first.may_be_survived and not conclusion.wrappers:
        report.summary = "Not recognised. The exception below was caught and printed, so the job may have gone on."
    else:
        report.summary = "Not recognised. The exception that came first is below."
    lines = (line[-LONGEST_LINE:] for line in first.traceback.raw.split("\n") if not _UNDERLINE.fullmatch(line))
    frames = list(lines)[-MOST_TRACEBACK_LINES:]
    report.exhibits.append(Listing("\n".join(frames) + first.message, f"The exception {first.place}{ranks}"))
    last = (conclusion.unexplained or conclusion.wrappers)[-1].first
    report.facts = {"first_exception": first.message, "last_exception": last.message, "ranks": sorted(error.ranks)}
    # The first exception of a chain has only the frames below the library that caught it.
    for at in user_location(first.traceback) or (user_location(last.traceback) if first.link else []):
        report.facts |= {"file": at.file, "line": at.line}
        report.exhibits.append(Listing(f"{at.file}, line {at.line}\n    {at.code}", "The innermost line of your code"))
    hint, verb = hint_for(first.message, conclusion.context)
    report.exhibits += [Note(hint)] if hint else []
    report.exhibits += [
        Note(f"Also in the log, but probably not the cause: {f.headline}.") for f in conclusion.set_aside
    ]
    scripts = filter(is_user_file, _SCRIPT.findall((last if first.link else first).traceback.raw))
    name = "train.py" if first.may_be_survived else re.split(r"[/\\]", next(scripts, "train.py"))[-1]
    launcher = "torchrun --nproc-per-node 2" if "distributed" in conclusion.context.clues else "python"
    report.facts["next_command"] = command = f"trainkit {verb} -- {launcher} {shlex.quote(name)}"
    report.exhibits += [
        Note(f"To find out more, add your own arguments to this. It {_FINDS_OUT[verb]}."),
        Listing(command),
    ]


def symptom_in(words: str) -> Finding | None:
    words = "\n".join(clean_lines(words))
    for id, command, *patterns in _SYMPTOMS:
        if all(re.search(pattern, words, re.I) for pattern in patterns):
            entry = catalog.entries()[id]
            fix = Fix("run-it", summary="Paste the whole error, or let trainkit run your own command.", edit=command)
            title = "Host memory grows" if id == "unnamed-growth" else entry.title
            return Finding(id, f"This sounds like: {title}", "" if id == "unnamed-growth" else entry.cause, fixes=[fix])
    return None
