"""The picture of when each parameter's gradient hook fires in one backward pass."""

from collections import Counter

from trainkit.exhibits import Color, Lane, Lanes, Span
from trainkit.gradients.diagnosis.evidence import Evidence

MOST_LANES = 10
_LONGEST_LABEL = 44
_UNUSED, _MAIN, _INNER, _AGAIN = "marked ready as unused", "ready", "ready, in an inner backward", "ready again"
_COLORS: dict[str, Color] = {_UNUSED: "grey", _MAIN: "blue", _INNER: "teal", _AGAIN: "red"}


def firing_picture(evidence: Evidence, blamed: list[str]) -> Lanes | None:
    trace, flags = evidence.trace, evidence.flags
    if not trace.firings:
        return None
    shown = list(
        dict.fromkeys([*blamed[: MOST_LANES // 2], *(f.parameter for f in trace.firings), *evidence.trainable])
    )
    spans: dict[str, list[Span]] = {name: [] for name in evidence.trainable if name in shown[:MOST_LANES]}
    seen: Counter[str] = Counter()
    if flags.find_unused_parameters and not flags.static_graph:
        for name in trace.unreachable:
            seen[name] += 1
            spans.get(name, []).append(Span(0, 0, _UNUSED))
    for order, (name, region) in enumerate(trace.firings, start=1):
        again = seen[name] and not flags.static_graph
        spans.get(name, []).append(Span(order, 0, _AGAIN if again else _MAIN if region is None else _INNER))
        seen[name] += 1
    kinds = {span.kind for lane in spans.values() for span in lane}
    caption = "DDP expects one dot in each row."
    if flags.static_graph:
        caption = "With `static_graph`, DDP waits for as many firings as it saw in the first step."
    if evidence.says("ready only once"):
        caption += " Backward stopped at the red one."
    if len(evidence.trainable) > len(spans):
        caption += f" {len(spans)} of {len(evidence.trainable):,} trainable parameters are shown."
    return Lanes(
        f"When each gradient hook fires, in step {evidence.step + 1}",
        [
            Lane(name if len(name) <= _LONGEST_LABEL else "…" + name[1 - _LONGEST_LABEL :], lane)
            for name, lane in spans.items()
        ],
        {kind: color for kind, color in _COLORS.items() if kind in kinds},
        "modelled" if evidence.predicted else "measured",
        x_label="order in the backward pass",
        unit="count",
        dots=True,
        caption=caption,
    )
