"""From the evidence to `fit`'s report."""

from dataclasses import replace
from typing import Any

from trainkit.allocator.cards import CARD_SIZES
from trainkit.allocator.shortage import cause_alone, finding_id
from trainkit.messages import rules
from trainkit.observers.frames import Frame
from trainkit.observers.tracing.records import Trace
from trainkit.report import Finding, Fix, Location, Report, Verdict
from trainkit.report.exhibits import Exhibit, Listing, Note
from trainkit.units import MiB, format_bytes, plural
from trainkit.verbs.fit import advice, ledger, safety
from trainkit.verbs.fit.accounting import fixed_bytes, growth_in, phase_at, replay
from trainkit.verbs.fit.exploring import EXPANDABLE, with_expandable_segments
from trainkit.verbs.fit.ledger import Accounts
from trainkit.verbs.fit.records import Evidence, Largest

FIGURES = ("peak_allocated_bytes", "peak_reserved_bytes", "safe_reserved_bytes", "largest_batch")
_RUNAWAY = 1.25  # reserved over allocated
_MISPREDICTED, _NOISE = 1.1, 64 * MiB  # measured over predicted, and the least difference that counts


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

    growth = _growth(evidence.longer or trace)
    plans = [safety.plan(one, settings) for one in (trace, None if growth else evidence.longer) if one]
    plan = max(plans, key=lambda plan: plan.safe_reserved)
    shortage = _shortage(evidence, accounts, plan, peaks[1])
    fits = None if settings.capacity is None else shortage is None
    findings = [finding for finding in (shortage, growth) if finding]
    findings.sort(key=lambda finding: finding.id == "fit-close")
    verdict: Verdict = "healthy" if not findings else "inconclusive" if findings[0].id == "fit-close" else "faulty"
    if verdict == "healthy" and evidence.cut_short and "no-validation" in trace.caveats:
        verdict = "inconclusive"
    report = Report("fit", verdict, "", "measured" if measured else "modelled", findings)
    facts = report.facts = _facts(evidence, accounts, peaks)
    largest = _largest(evidence, facts, fits)
    facts |= {"fits": fits, "largest_batch": largest.size, "safe_reserved_bytes": max(plan.safe_reserved, peaks[1])}
    report.basis_of = {"largest_batch": "modelled", "safe_reserved_bytes": "modelled", "ledger": accounts.basis}
    report.basis_of["context_bytes"] = "measured" if accounts.context_is_measured else "modelled"
    if measured:
        report.basis_of |= {"predicted": "modelled", "peak_smi_bytes": report.basis_of["context_bytes"]}
    reasons = {"fits": largest.reason, "gpu_bytes": largest.reason, "largest_batch": largest.reason}
    reasons |= {"batch_size": "the batch has no dimension that counts samples"}
    report.unknown = {key: reason for key, reason in reasons.items() if facts[key] is None}
    report.summary = " ".join(_summary(evidence, accounts, report))
    report.exhibits = [ledger.plan_table(plan), *_exhibits(evidence, accounts)]
    return report


def _largest(evidence: Evidence, facts: dict[str, Any], fits: bool | None) -> Largest:
    largest = evidence.largest or Largest(None, "the search is still running")
    predicted = facts.get("predicted", facts)["peak_allocated_bytes"]
    is_mispredicted = facts["peak_allocated_bytes"] > max(_MISPREDICTED * predicted, predicted + _NOISE)
    ran_out = evidence.measurement and evidence.measurement.error
    if largest.size is not None and (
        is_mispredicted or ran_out or (facts["batch_size"] and fits is not (largest.size >= facts["batch_size"]))
    ):
        return Largest(None, "the measurement contradicts the model that the search relies on")
    return largest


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
        "steps": len(accounts.trace.step_ends()),
        "settings": advice.settings_of(accounts.trace, settings),
        "peak_phase": phase_at(accounts.trace, accounts.peak.event).stage,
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


def _summary(evidence: Evidence, accounts: Accounts, report: Report) -> list[str]:
    facts = report.facts
    allocated, reserved = facts["peak_allocated_bytes"], facts["peak_reserved_bytes"]
    peaks = f"{format_bytes(allocated)} allocated and {format_bytes(reserved)} reserved"
    peaks += f", {accounts.when(accounts.peak.event)}"
    smi = format_bytes(facts["peak_smi_bytes"])
    if facts["method"] == "cuda":
        assert evidence.measurement is not None
        shows = "shows" if accounts.context_is_measured else "would show about"
        figures = f"Measured on {evidence.measurement.device}, it peaks at {peaks}, and nvidia-smi {shows} {smi}."
    else:
        where = "On a larger card the" if accounts.on_card.failure else "The"
        figures = f"{where} modelled peak is {peaks}, and nvidia-smi would show {smi}."
    sentences = [
        _answer(evidence, accounts.trace, report),
        *(text for caveat, text in advice.FIRST_WARNINGS.items() if caveat in accounts.trace.caveats),
        *([f"The trace ends where {evidence.cut_short}."] if evidence.cut_short else []),
        figures,
        f"Plan for {format_bytes(facts['safe_reserved_bytes'])} reserved.",
        advice.in_words(facts["settings"]),
    ]
    if facts["shapes_change"]:
        sentences.append(f"Shapes change, and only {plural(facts['steps'], 'step')} ran: later ones may need more.")
    return sentences


def _answer(evidence: Evidence, trace: Trace, report: Report) -> str:
    settings, facts, ids = evidence.settings, report.facts, [finding.id for finding in report.findings]
    grows = ", but grows with every step" if "cuda-memory-growth" in ids else ""
    if facts["fits"] is None:
        cards = (size for size in CARD_SIZES if size > facts["peak_allocated_bytes"] + settings.context)
        enough = next((size for size in cards if safety.fits(trace, replace(settings, capacity=size))), None)
        return f"Needs a card of {format_bytes(enough)}{grows}." if enough else "Needs more than any one card has."
    size = facts["largest_batch"]
    if facts["fits"]:
        return f"Fits {settings.card}{grows}" + (f"; so would batch {size:,}." if size and not grows else ".")
    answer = f"May not fit {settings.card}" if "fit-close" in ids else f"Does not fit {settings.card}"
    return answer + ("." if size is None else f"; batch {size:,} would." if size else ", at any batch size.")


def _shortage(evidence: Evidence, accounts: Accounts, plan: safety.Plan, reserved: int) -> Finding | None:
    settings, measurement = evidence.settings, evidence.measurement
    if settings.capacity is None:
        return None
    if measurement and measurement.error:
        finding = _ran_out(evidence, measurement.error).findings[0]
        finding.detail += " The model predicted that it would fit, so the figures below leave something out."
        return finding
    if measurement and reserved + settings.context > settings.capacity:
        shown = f"nvidia-smi shows {format_bytes(reserved + settings.context)}"
        finding = Finding("cuda-oom-capacity", f"{shown}, and the card has {format_bytes(settings.capacity)}")
    elif accounts.on_card.failure and not measurement:
        finding = _too_large(accounts)
    elif not plan.fits:
        causes = sorted((cause for cause in plan.parts if cause != "traced"), key=lambda cause: -plan.parts[cause])
        needed, card = format_bytes(plan.safe_reserved + settings.context), format_bytes(settings.capacity)
        finding = Finding(
            "fit-close",
            f"It is close: the steps fit as they ran here, but the job may need {needed} of {card}",
            "It depends on " + "; and on ".join(ledger.cause_in_words(cause, plan) for cause in causes[:2]) + ".",
        )
    else:
        return None
    finding.fixes = advice.fixes_for(evidence, accounts.trace)
    return finding


def _too_large(accounts: Accounts) -> Finding:
    settings, failure, trace = accounts.settings, accounts.on_card.failure, accounts.trace
    assert failure is not None and settings.capacity is not None
    card, needed = format_bytes(settings.capacity), accounts.shown.peak_allocated + settings.context
    event = len(accounts.on_card.allocated)
    request = trace.allocations[trace.events[event] or 0]
    cause = cause_alone(failure, settings.context, accounts.shown.peak_allocated)
    headline = f"Tensors and context need {format_bytes(needed)}, and the card has {card}"
    detail = f"A request for {format_bytes(failure.requested)} fails {accounts.when(event)}"
    if accounts.shown.peak_allocated <= failure.limit:
        detail += f", while {format_bytes(failure.reserved - failure.allocated)} is free in smaller pieces"
        headline += ", but its free memory is in pieces" if cause == "fragmentation" else ", which leaves no slack"
    elif needed <= settings.capacity:
        headline = f"Tensors need more than the {format_bytes(failure.limit)} that the allocator options allow"
    finding = Finding(finding_id(cause), f"{headline} (modelled)", detail + ".")
    if (fixed := fixed_bytes(trace)) + settings.context > settings.capacity:
        finding.detail += f" Parameters, gradients and optimizer state alone take {format_bytes(fixed)}."
    finding.locations = [_location(request.site, "the request that fails")] if request.site else []
    finding.facts = {"requested_bytes": failure.requested, "total_bytes": settings.capacity, "needed_bytes": needed}
    finding.facts |= {"allocated_bytes": failure.allocated, "reserved_bytes": failure.reserved}
    return finding


def _ran_out(evidence: Evidence, message: str) -> Report:
    """PyTorch's message is read as `explain` would read it."""
    finding = next(iter(rules.recognise(message)), None) or Finding("cuda-oom-capacity", "It ran out of memory")
    finding.exhibits.append(Listing(message, "PyTorch's message"))
    unknown = dict.fromkeys(FIGURES, "the steps did not finish")
    facts = dict.fromkeys(unknown) | {"fits": False, "gpu_bytes": evidence.settings.capacity}
    summary = f"Does not fit {evidence.settings.card}: the steps ran out of memory when they were measured."
    return Report("fit", "faulty", summary, findings=[finding], facts=facts, unknown=unknown)


def _growth(trace: Trace) -> Finding | None:
    growth = growth_in(trace)
    if growth is None or not growth.kept:
        return None
    kept = sorted((trace.allocations[number] for number in growth.kept), key=lambda allocation: -allocation.size)
    sites = dict.fromkeys(allocation.site for allocation in kept if allocation.site)
    return Finding(
        "cuda-memory-growth",
        f"Each step leaves {format_bytes(growth.per_step)} behind on the GPU",
        f"It still did after {plural(len(trace.step_ends()), 'step')}. Unless what keeps these tensors has a limit, "
        "a longer run will exceed the peak given here.",
        locations=[_location(site, "made here, and still held after the step") for site in list(sites)[:3]],
        facts={"bytes_per_step": growth.per_step},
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
    return [
        *exhibits,
        *ledger.holders(accounts),
        ledger.peak_map(accounts),
        *advice.assumptions(evidence, accounts.trace),
    ]


def _location(frame: Frame, note: str) -> Location:
    return Location(frame.file, frame.line, frame.code, note)
