"""From the evidence to `fit`'s report."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

from trainkit.allocator.cards import CARD_SIZES
from trainkit.observers.frames import Frame
from trainkit.report import Finding, Fix, Location, Report
from trainkit.report.exhibits import Exhibit, Listing, Note
from trainkit.units import MiB, format_bytes, plural
from trainkit.verbs.fit import ledger
from trainkit.verbs.fit.accounting import fixed_bytes, held_after_each_step, replay
from trainkit.verbs.fit.advice import assumptions, fixes_for
from trainkit.verbs.fit.exploring import EXPANDABLE, with_expandable_segments
from trainkit.verbs.fit.ledger import Accounts
from trainkit.verbs.fit.records import Evidence, Largest

_TIGHT = 0.05  # of the card: less than this to spare is within what the model leaves out
_RUNAWAY = 1.25  # reserved over allocated


def report_on(evidence: Evidence) -> Report:
    settings, measurement = evidence.settings, evidence.measurement
    measured = measurement if measurement and not measurement.error else None
    trace = measured.trace if measured else evidence.trace
    if trace is None:
        assert measurement is not None
        return _ran_out(evidence, measurement.error)
    accounts = Accounts(trace, settings, "modelled", bool(measurement and measurement.context is not None))
    peaks = accounts.shown.peak_allocated, accounts.shown.peak_reserved
    if measured:
        # The ledger is rebuilt from the recorded events, and counts as measured only if it comes out the same.
        accounts.basis = "measured" if peaks == (measured.peak_allocated, measured.peak_reserved) else "modelled"
        peaks = measured.peak_allocated, measured.peak_reserved

    findings = [] if measured else _too_large(evidence, accounts)
    fits = None if settings.capacity is None else not findings
    if growth := _growth(accounts):
        findings.append(growth)
    report = Report("fit", "faulty" if findings else "healthy", "", "measured" if measured else "modelled", findings)
    largest = evidence.largest or Largest(None, "the search is still running")
    if largest.size is not None and trace.batch_size and fits is not (largest.size >= trace.batch_size):
        largest = Largest(None, "the measurement contradicts the model that the search relies on")
    report.facts = _facts(evidence, accounts, peaks) | {"fits": fits, "largest_batch": largest.size}
    report.basis_of = {"largest_batch": "modelled", "ledger": accounts.basis}
    report.basis_of["context_bytes"] = "measured" if accounts.context_is_measured else "modelled"
    if measured:
        report.basis_of |= {"predicted": "modelled", "peak_smi_bytes": report.basis_of["context_bytes"]}
    reasons = {"fits": largest.reason, "gpu_bytes": largest.reason, "largest_batch": largest.reason}
    reasons |= {"batch_size": "the batch has no dimension that counts samples"}
    report.unknown = {key: reason for key, reason in reasons.items() if report.facts[key] is None}
    report.summary = " ".join(_summary(evidence, accounts, report.facts))
    report.exhibits = _exhibits(evidence, accounts)
    return report


def _facts(evidence: Evidence, accounts: Accounts, peaks: tuple[int, int]) -> dict[str, Any]:
    settings = evidence.settings
    facts = {
        "peak_allocated_bytes": peaks[0],
        "peak_reserved_bytes": peaks[1],
        "peak_smi_bytes": peaks[1] + settings.context,
        "context_bytes": settings.context,
        "gpu_bytes": settings.capacity,
        "ledger": accounts.ledger,
        "batch_size": accounts.trace.batch_size,
        "steps": settings.steps,
        "shapes_change": accounts.trace.shapes_change,
        "method": "cuda" if accounts.trace is not evidence.trace else "cpu" if evidence.obstacle else "shapes",
    }
    if facts["method"] == "cuda" and evidence.trace:
        predicted = Accounts(evidence.trace, settings, "modelled").shown
        facts["predicted"] = {
            "peak_allocated_bytes": predicted.peak_allocated,
            "peak_reserved_bytes": predicted.peak_reserved,
        }
    return facts


def _summary(evidence: Evidence, accounts: Accounts, facts: dict[str, Any]) -> list[str]:
    capacity, context = facts["gpu_bytes"], facts["context_bytes"]
    allocated, reserved = facts["peak_allocated_bytes"], facts["peak_reserved_bytes"]
    peaks = f"{format_bytes(allocated)} allocated and {format_bytes(reserved)} reserved"
    smi = format_bytes(reserved + context)
    if facts["method"] == "cuda":
        assert evidence.measurement is not None
        shows = "shows" if accounts.context_is_measured else "would show about"
        figures = f"Measured on {evidence.measurement.device}, it peaks at {peaks}, and nvidia-smi {shows} {smi}."
    else:
        where = " On a larger card the" if facts["fits"] is False else " The"
        figures = f"{where} modelled peak is {peaks}, and nvidia-smi would show {smi}.".lstrip()

    if facts["fits"] is None:
        cards = (size for size in CARD_SIZES if size > allocated + context)
        enough = next(
            (s for s in cards if not replay(accounts.trace, replace(evidence.settings, capacity=s)).failure), 0
        )
        sentences = [
            figures,
            *([f"The model puts the smallest usual card at {format_bytes(enough)}."] if enough else []),
        ]
    elif facts["fits"]:
        predicted = "Fits" if facts["method"] == "cuda" else "Predicted to fit"
        sentences = [f"{predicted} in {format_bytes(capacity)}.", figures]
        if capacity - allocated - context < _TIGHT * capacity or accounts.on_card.retries:
            why = "The allocator has to empty its cache to get through" if accounts.on_card.retries else "It is close"
            sentences.append(f"{why}, so a real job may still fail.")
    else:
        sentences = [figures]

    if facts["largest_batch"]:
        size, given = facts["largest_batch"], facts["batch_size"]
        dim = evidence.settings.batch_dim
        sentences.append(f"The largest batch predicted to fit is {size:,} (dimension {dim}, which is now {given:,}).")
    elif facts["largest_batch"] == 0:
        sentences.append("No batch size would fit.")
    if facts["shapes_change"]:
        sentences.append(f"Shapes change, and only {plural(facts['steps'], 'step')} ran: later ones may need more.")
    return sentences


def _too_large(evidence: Evidence, accounts: Accounts) -> list[Finding]:
    settings, failure, trace = evidence.settings, accounts.on_card.failure, accounts.trace
    if evidence.measurement and evidence.measurement.error:
        finding = _ran_out(evidence, evidence.measurement.error).findings[0]
        finding.detail = "The model predicted that it would fit, so it needs memory that the figures below leave out."
        return [finding]
    if failure is None or settings.capacity is None:
        return []
    card, needed = format_bytes(settings.capacity), accounts.shown.peak_allocated + settings.context
    event = len(accounts.on_card.allocated)
    request = trace.allocations[trace.events[event] or 0]
    detail = f"A request for {format_bytes(failure.requested)} fails {accounts.when(event)}"
    if accounts.shown.peak_allocated > failure.limit:
        headline = f"Predicted not to fit: tensors and context need {format_bytes(needed)}, and the card has {card}"
        if needed <= settings.capacity:
            headline = f"Predicted not to fit in the {format_bytes(failure.limit)} that the allocator options allow"
        finding = Finding("cuda-oom-capacity", headline, detail + ".")
        if (fixed := fixed_bytes(trace)) + settings.context > settings.capacity:
            finding.detail += f" Parameters, gradients and optimizer state alone take {format_bytes(fixed)}."
    else:
        headline = f"Predicted not to fit in {card}, though tensors and context need only {format_bytes(needed)}"
        free = format_bytes(failure.reserved - failure.allocated)
        finding = Finding("cuda-oom-fragmentation", headline, f"{detail}, while {free} is free in smaller pieces.")
    if needed < (1 + _TIGHT) * settings.capacity and finding.id == "cuda-oom-capacity":
        finding.detail += " It is close, so a real job may just get through."
    finding.locations = [_location(request.site, "the request that fails")] if request.site else []
    finding.facts = {"requested_bytes": failure.requested, "total_bytes": settings.capacity, "needed_bytes": needed}
    finding.facts |= {"allocated_bytes": failure.allocated, "reserved_bytes": failure.reserved}
    finding.fixes = fixes_for(evidence, trace)
    return [finding]


def _ran_out(evidence: Evidence, message: str) -> Report:
    finding = Finding("cuda-oom-capacity", "The steps ran out of memory when they were measured")
    finding.exhibits.append(Listing(message, "PyTorch's message"))
    unknown = dict.fromkeys(
        ("peak_allocated_bytes", "peak_reserved_bytes", "largest_batch"), "the steps did not finish"
    )
    facts = dict.fromkeys(unknown) | {"fits": False, "gpu_bytes": evidence.settings.capacity}
    return Report("fit", "faulty", "", findings=[finding], facts=facts, unknown=unknown)


def _growth(accounts: Accounts) -> Finding | None:
    """Activations that outlive their step, more of them after every step."""
    trace = accounts.trace
    kept = [
        {index: size for index, size in held.items() if trace.allocations[index].kind is None}
        for held in held_after_each_step(trace)
    ]
    gains = [sum(after.values()) - sum(before.values()) for before, after in pairwise(kept)]
    piles_up = all(len(after) > len(before) for before, after in pairwise(kept))
    if len(gains) < 2 or min(gains) < MiB or not piles_up:
        return None
    newest = sorted(kept[-1].keys() - kept[-2].keys(), key=lambda index: -kept[-1][index])
    sites = dict.fromkeys(site for index in newest if (site := trace.allocations[index].site))
    return Finding(
        "cuda-memory-growth",
        f"Each step leaves {format_bytes(min(gains))} or more behind on the GPU",
        f"The peak covers only {plural(len(kept), 'step')}. Unless what keeps these tensors has a limit, "
        "a longer run will exceed it.",
        locations=[_location(site, "made here, and still held after the step") for site in list(sites)[:3]],
        facts={"bytes_per_step": min(gains)},
        fixes=[Fix("release-tensors", summary="Keep numbers, not tensors: `.item()`, or `.detach().cpu()`.")],
    )


def _exhibits(evidence: Evidence, accounts: Accounts) -> list[Exhibit]:
    exhibits: list[Exhibit] = [ledger.ledger_bar(accounts), ledger.ledger_table(accounts), ledger.curve(accounts)]
    shown, expanding = accounts.shown, with_expandable_segments(evidence.settings)
    if expanding and not accounts.on_card.failure and shown.peak_reserved > _RUNAWAY * shown.peak_allocated:
        reserved = replay(accounts.trace, expanding).peak_reserved
        if _RUNAWAY * reserved < shown.peak_reserved:
            cause = "When shapes change, " if accounts.trace.shapes_change else "Here "
            exhibits.append(
                Note(
                    f"{cause}freed blocks are the wrong size for later requests, so the allocator takes more. With "
                    f"`PYTORCH_CUDA_ALLOC_CONF={EXPANDABLE}` the modelled peak is {format_bytes(reserved)} reserved.",
                    "Reserved is far above allocated",
                )
            )
    return [*exhibits, *ledger.holders(accounts), ledger.peak_map(accounts), *assumptions(evidence, accounts.trace)]


def unanswered(evidence: Evidence, findings: list[Finding], raised: bool) -> Report:
    """The report when there is neither a trace nor a measurement, and the user's code is not shown to be at fault."""
    if raised:
        cause = findings[0]
        detail = f"Under the trace it raised: {cause.headline}. That was not seen again on real tensors on the CPU."
        headline = "The step could not be traced, and the fault may be in the tracing"
        findings = [replace(cause, id="fit-untraceable", headline=headline, detail=detail, fixes=[])]
    elif obstacle := evidence.obstacle:
        detail = f"The trace reached {obstacle.reader}. Computing the forward passes on the CPU instead "
        if evidence.tried_on_host:
            detail += "did not get to the end."
        else:
            detail += f"would take {format_bytes(2 * obstacle.host_bytes)} or more of this machine's memory."
        locations = [_location(frame, "") for frame in obstacle.frames[:2]]
        headline = "The step needs tensors' values, not only their shapes"
        findings = [Finding("fit-needs-values", headline, detail, locations=locations), *findings]
    return Report("fit", "inconclusive", "" if findings else "Stopped before the steps had run.", findings=findings)


def _location(frame: Frame, note: str) -> Location:
    return Location(frame.file, frame.line, frame.code, note)
