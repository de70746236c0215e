"""Writes the report of `explain`. If no rule recognised the text, the report says what to run next."""

import re
import shlex

from trainkit.exhibits import Exhibit, Listing, Note, Table
from trainkit.inject.frames import is_user_file
from trainkit.logs.cleaning import clean_lines
from trainkit.logs.reading import LogReader
from trainkit.logs.rules.excerpts import LONGEST_LINE, Excerpt, Raised
from trainkit.logs.rules.ranking import Conclusion, who
from trainkit.logs.rules.simple import hint_for
from trainkit.logs.rules.tracebacks import user_location
from trainkit.report import Finding, Fix, Location, Report, catalog
from trainkit.units import plural

_SCRIPT = re.compile(r'File "([^"\n]{1,300}\.py)"')
_CHECK, _WATCH, _FIT = (
    "trainkit check -- torchrun --nproc-per-node 2 train.py",
    "trainkit watch -- python train.py",
    "trainkit fit -- python train.py",
)
# Users describe a symptom in English or in Chinese, where 显存 is GPU memory and 内存 is host memory.
_GROWS = (
    r"grow|increas|climb|ris(e|es|ing)\b|leak|creep|go(es|ing) up|fill|accumulat"
    r"|增[长長加大]|上[涨漲升]|[在直续續断斷]涨|变大|變大|越来越|越來越|[泄洩][漏露]|累积"
)
_GPU = r"\b(gpu|cuda|vram)\b|显存|顯存|显卡"
_MEMORY = r"\b(ram|vram|memory|rss)\b|[内內显顯]存|記憶體"
_RUNS_OUT = r"\boom\b|out of (gpu )?(v?ram|memory)|存(不足|不够|溢出|爆|耗尽)|爆[内內显顯]存"
_SEVERAL_GPUS = r"ddp|nccl|\b(ranks?|gpus|replicas)\b|multi.?gpu|distrib|多卡|多机|分布式"
# The id, the command, and the patterns that must all be in the text. The first row that matches is used.
_SYMPTOMS = [
    ("ddp-ready-twice", _CHECK, r"ready (twice|only once)"),
    ("ddp-unused-params", _CHECK, r"unused.param|finished reduction|未使用的?参数"),
    ("ddp-unsynced-grads", _CHECK, _SEVERAL_GPUS, r"drift|diverg|out of sync|(梯度|参数|权重)(不同步|不一致)"),
    (
        "ddp-rank-mismatch",
        _CHECK,
        _SEVERAL_GPUS,
        r"\b(hang(s|ing)?|stuck|deadlock|freezes|time.?out)|卡[住死在]|死锁|超时",
    ),
    ("checkpoint-implicit-reentrant", _CHECK, r"use.reentrant", r"warning|警告"),
    ("checkpoint-kwarg", _CHECK, r"use.reentrant"),
    ("shm-exhausted", _WATCH, r"\bbus error|out of shared memory|共享内存"),
    ("fd-exhausted", _WATCH, r"open files|file descriptors|文件描述符|打开的文件过多"),
    ("cuda-smi-gap", _FIT, r"nvidia.smi", r"more|twice|higher|larger|differ|than|比|不一致|不一样|不同|[大高]于|相?差"),
    ("cuda-oom-fragmentation", _FIT, r"fragment|碎片", rf"{_MEMORY}|{_GPU}"),
    ("cuda-memory-growth", _FIT, _GPU, _MEMORY, _GROWS),
    ("unnamed-growth", _WATCH, _MEMORY, _GROWS),
    ("cuda-oom-capacity", _FIT, _GPU, _RUNS_OUT),
    ("host-oom-kill", _WATCH, rf"{_RUNS_OUT}|kernel (died|dies|keeps dying)|(gets?|got|being) killed|被(杀|kill)"),
]

MOST_OTHERS = 5
MOST_TRACEBACK_LINES = 11
_UNDERLINE = re.compile(r" *[~^]{2,} *")  # Python's `~~~~^^^` below a frame's code
NO_EXCEPTION = (
    "If the job died, its error may be in another file, such as Slurm's `.err` file. `trainkit explain FOLDER` reads "
    "all logs in a folder. If the job hung or ended without a message, `trainkit watch -- COMMAND` shows where it "
    "waits and whether its memory grows."
)
_FINDS_OUT = {
    "check": "runs a few steps on this machine, with or without a GPU, and shows whether the error happens again",
    "watch": "runs the job, and shows whether its memory or its number of open files grows",
    "fit": "estimates whether a training step fits on the GPU, and needs no GPU to do so",
}


def build_report(conclusion: Conclusion, reader: LogReader, notes: list[str]) -> Report:
    findings = conclusion.findings
    report = Report("explain", "inconclusive", "", "recorded", findings)
    error = None if findings else conclusion.first_exception
    if conclusion.causes and findings[0].facts.get("interrupted"):
        report.summary = "The job was interrupted. This does not show a fault in its code."
    elif conclusion.causes:
        report.verdict = "faulty"
        several = f"The log shows {len(findings)} problems. The root cause is first."
        report.summary = several if findings[1:] else "The log shows a known failure."
    elif error:
        _describe_unknown(error, conclusion, report)
    elif conclusion.severity is not None:
        report.verdict, report.summary = "faulty", f"The log shows no crash, only {plural(len(findings), 'warning')}."
    elif findings:
        report.summary = "The text shows no failure. Its two memory figures count different things."
    elif "few-words" in conclusion.context.clues and (symptom := _symptom_in(reader.words)):
        report.summary, report.findings = (
            "The text describes a symptom, which is not enough to find the cause.",
            [symptom],
        )
        if lesson := catalog.entries()[symptom.id].lesson:
            report.summary += f" Lesson {int(lesson[:2])} explains it. `trainkit lab` opens the lessons."
    elif "traceback" in conclusion.context.clues:
        report.summary = "Not recognised. A traceback begins, but is cut off before its exception."
        report.exhibits.append(Note(NO_EXCEPTION))
    else:
        report.summary = "Not recognised. The text has no exception and no known message."
        report.exhibits.append(Note(NO_EXCEPTION))
    shown = [error.first, conclusion.last_exception] if error and error.first.link else [error.first] if error else []
    report.exhibits += _other_errors(conclusion, shown)
    if reader.earlier:
        report.facts["earlier_failures"] = [found.causes[0].id if found.causes else None for found in reader.earlier]
        rows = [_earlier_row(found) for found in reader.earlier]
        report.exhibits.append(Table("Earlier failures in the log", ["Line", "Failure"], rows, None))
    if reader.was_outlived and len(reader.names) == 1:
        report.verdict = "inconclusive"
        report.summary = (
            "The log continues after the failure below, and ends without an error. Either the job recovered, or the "
            "failure belongs to an earlier run."
        )
    elif reader.goes_on_at and len(reader.names) == 1:
        report.summary += (
            f" The log continues from line {reader.goes_on_at:,}, with a later run or with buffered output."
        )
    if reader.torch_version:
        report.facts["torch_version"] = reader.torch_version
        notes = [*notes, f"The advice is for torch {reader.torch_version}."] if findings else notes
    report.exhibits += [Note(note) for note in notes]
    if findings and (missing := [key for key, value in findings[0].facts.items() if value is None]):
        report.unknown = dict.fromkeys(missing, "the message does not give it")
    return report


def _symptom_in(words: str) -> Finding | None:
    words = "\n".join(clean_lines(words))
    for id, command, *patterns in _SYMPTOMS:
        if all(re.search(pattern, words, re.IGNORECASE | re.ASCII) for pattern in patterns):
            entry = catalog.entries()[id]
            advice = (
                "Run this with your own training command after `--`. If you have an error message, paste all of it."
            )
            title = "Host memory grows" if id == "unnamed-growth" else entry.title
            cause = "" if id == "unnamed-growth" else entry.sections["Why it happens"]
            fixes = [Fix("run-it", summary=advice, edit=command)]
            return Finding(id, f"This sounds like: {title}", cause, fixes=fixes)
    return None


def _describe_unknown(error: Raised, conclusion: Conclusion, report: Report) -> None:
    first, last = error.first, conclusion.last_exception
    ranks = f", from {who(error.ranks)}" if error.ranks else ""
    if first.was_survived:
        report.summary = "Not recognised. The log shows no crash, only an exception that was caught or ignored."
    elif error in conclusion.wrappers:
        report.summary = "Not recognised. The log reports a failure, but not the exception that caused it."
    elif first.is_in_thread:
        report.summary = "Not recognised. The exception below ended a thread, which by itself does not end the job."
    elif (last if first.link else first).may_be_survived and not conclusion.wrappers:
        report.summary = "Not recognised. The exception below was caught and printed, so the job may have continued."
    else:
        report.summary = "Not recognised. The first exception is below."
    lines = (line[-LONGEST_LINE:] for line in first.traceback.raw.split("\n") if not _UNDERLINE.fullmatch(line))
    frames = list(lines)[-MOST_TRACEBACK_LINES:]
    # The short report shows only the notes, so they must give the exception, the line and the command.
    report.exhibits.append(Note(first.first_line, f"The exception {first.place}{ranks}"))
    report.facts = {"first_exception": first.message, "last_exception": last.message, "ranks": sorted(error.ranks)}
    for at in _users_line(first, conclusion):
        report.facts |= {"file": at.file, "line": at.line}
        report.exhibits.append(Note(f"`{at.file}`, line {at.line}" + (at.code and f": `{at.code}`"), "In your code"))
    if first.has_frames or first.message != first.first_line:
        report.exhibits.append(Listing("\n".join(frames) + first.message, "The end of its traceback"))
    hint, verb = hint_for([first.message, last.message] if first.link else [first.message], conclusion.context)
    if first.link and last is not first:  # a library's message often says more than the one that it caught
        report.exhibits.append(Note(last.message, "That exception was caught, and this one was raised last"))
    report.exhibits += [Note(hint)] if hint else []
    report.exhibits += [
        Note(f"Also in the log, but probably not the cause: {f.headline}.") for f in conclusion.set_aside
    ]
    report.facts["next_command"] = command = _next_command(error, conclusion, verb)
    report.exhibits.append(Note(f"To find out more, run `{command}` with your own arguments. It {_FINDS_OUT[verb]}."))


def _next_command(error: Raised, conclusion: Conclusion, verb: str) -> str:
    """The command that runs the script in the traceback under `verb`."""
    outermost = conclusion.last_exception if error.first.link else error.first
    scripts = filter(is_user_file, _SCRIPT.findall(outermost.traceback.raw))
    name = "train.py" if error.first.may_be_survived else re.split(r"[/\\]", next(scripts, "train.py"))[-1]
    launcher = "torchrun --nproc-per-node 2" if "distributed" in conclusion.context.clues else "python"
    return f"trainkit {verb} -- {launcher} {shlex.quote(name)}"


def _users_line(first: Excerpt, conclusion: Conclusion) -> list[Location]:
    """An exception that a library caught has only the frames below that library. The rest are in the one it raised."""
    found = user_location(first.traceback)
    if first.link:
        found += user_location(conclusion.last_exception.traceback)
        found += [at for aside in conclusion.set_aside for at in aside.locations]
    for wrapper in conclusion.wrappers:
        if wrapper.first.says(r"Caught \w{1,40} in replica"):
            found += user_location(wrapper.first.traceback)
    return found[:1]


def _other_errors(conclusion: Conclusion, shown: list[Excerpt]) -> list[Exhibit]:
    others = {error.first.message[:LONGEST_LINE]: error.first for error in conclusion.unexplained}
    for excerpt in shown:
        others.pop(excerpt.message[:LONGEST_LINE], None)
    titles = {
        True: "Printed by native code or the launcher, and may show the cause",
        False: "Other exceptions in the log",
    }
    groups = {title: [text for text in others if others[text].is_native == native] for native, title in titles.items()}
    return [Listing("\n".join(texts[-MOST_OTHERS:]), title) for title, texts in groups.items() if texts]


def _earlier_row(found: Conclusion) -> list[str]:
    if found.causes or not (error := found.first_exception):
        cause = found.causes[0]
        return [f"{found.line:,}", f"`{cause.id}`: {cause.headline}"]
    return [f"{error.first.place.line:,}", error.first.first_line]
