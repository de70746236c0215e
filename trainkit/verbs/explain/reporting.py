"""Words a conclusion as a report, including the one that says "not recognised"."""

from trainkit.messages.rules.evidence import Excerpt
from trainkit.messages.rules.ranking import Conclusion
from trainkit.messages.rules.squeezed import Squeezed
from trainkit.messages.rules.tracebacks import has_frames, message_lines, own_traceback
from trainkit.report import Report, Verdict
from trainkit.report.exhibits import Exhibit, Listing, Note
from trainkit.units import plural

MOST_TRACEBACK_LINES = 14
MOST_OTHERS = 5
# Errors that are often taken for one that trainkit knows, and why they are not.
_NEAR_MISSES = {
    "Segmentation fault|SIGSEGV": "A segmentation fault is a crash in native code, and no sign of a lack of memory. "
    "`python -X faulthandler` with `num_workers=0` shows the line.",
    "modified by an inplace operation": "The message does not show a tensor like the buffers that DDP overwrites. "
    "`torch.autograd.set_detect_anomaly(True)` shows the operation that needed it.",
    "does not require grad and does not have": "Nothing here points to checkpointing. Look for `no_grad`, `.detach()` "
    "or `.item()` on the way to the loss. If you do checkpoint, paste the warnings above the error too.",
    "No space left on device": "Nothing here points to shared memory, so this looks like a full disk.",
    "CUBLAS_STATUS_(ALLOC_FAILED|NOT_INITIALIZED)": "cuBLAS says this on a full card, but also after an earlier kernel "
    "failed, as on an index out of range. Check `nvidia-smi`, then run with `CUDA_LAUNCH_BLOCKING=1`.",
    "Pin memory thread exited": "The thread printed its own exception further up. It is often the descriptor limit.",
    "exited unexpectedly": "This says that a worker died, but not why. The reason is printed earlier, or appears "
    "with `num_workers=0`.",
    "ChildFailedError|Connection (reset|closed) by": "This only says that another process failed. The cause is in "
    "that rank's own output, usually further up.",
}


def build_report(conclusion: Conclusion, torch_version: str | None, notes: list[str]) -> Report:
    findings, unexplained = conclusion.findings, conclusion.unexplained
    last = next(reversed(unexplained or conclusion.wrappers), None)
    verdict: Verdict = "inconclusive"
    exhibits: list[Exhibit] = []
    if not findings:
        summary = "Not recognised. " + (
            "The last exception is below." if last else "The text holds no exception and no known message."
        )
        exhibits += _unrecognised(last, conclusion) if last else []
    elif findings[0].id == "cuda-smi-gap":
        summary = "The text shows no failure. Its two memory figures count different things."
    else:
        verdict = "faulty"
        summary = (
            "The failure is recognised." if len(findings) == 1 else f"{len(findings)} findings, the root cause first."
        )
        if conclusion.only_warnings:
            summary = f"The log shows no crash, only {plural(len(findings), 'warning')}."
    others = [error for error in unexplained if findings or error is not last]
    if lines := list(dict.fromkeys(message_lines(error.after, 300) for error in others)):
        title = "Other exceptions in the log, not recognised"
        exhibits.append(Listing("\n".join(lines[-MOST_OTHERS:]), title))
    if findings and torch_version:
        notes = [*notes, f"The advice is for torch {torch_version}."]
    exhibits += [Note(note) for note in notes]
    facts = {
        "torch_version": torch_version,
        "last_exception": message_lines(last.after) if last and not findings else None,
    }
    report = Report("explain", verdict, summary, "recorded", findings, exhibits=exhibits)
    report.facts = {key: value for key, value in facts.items() if value is not None}
    if findings and (missing := [key for key, value in findings[0].facts.items() if value is None]):
        report.unknown = dict.fromkeys(missing, "the message does not give it")
    return report


def _unrecognised(last: Excerpt, conclusion: Conclusion) -> list[Exhibit]:
    message = message_lines(last.after)
    frames = own_traceback(Squeezed(last.before))
    lines = frames.split("\n")[-MOST_TRACEBACK_LINES:] if has_frames(Squeezed(frames)) else []
    title = f"The last exception, {last.place}" + ("" if last.rank is None else f", from rank {last.rank}")
    exhibits: list[Exhibit] = [Listing("\n".join(line[-300:] for line in lines) + message, title)]
    exhibits += [Note(why) for pattern, why in _NEAR_MISSES.items() if Squeezed(message).find(pattern)][:1]
    exhibits += [
        Note(f"Also in the log, but probably not the cause: {aside.headline}.") for aside in conclusion.set_aside
    ]
    return exhibits
