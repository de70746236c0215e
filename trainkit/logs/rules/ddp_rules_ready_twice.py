"""DDP's "marked as ready twice", and which of its three routes a traceback supports."""

import re

from trainkit.exhibits import Table, Tone
from trainkit.logs.rules import context_rules_versions, rule_rules_advice
from trainkit.logs.rules.context import Context
from trainkit.logs.rules.excerpts import Excerpt
from trainkit.logs.rules.rule import Judgement, Rule
from trainkit.logs.rules.tracebacks import HEADER
from trainkit.logs.rules.tracebacks_rules_squeezed import Squeezed, phrase
from trainkit.report import Finding, Fix
from trainkit.report.catalog_remedies import remedy

REPEATED, WITH_FLAG, OUTSIDE = "repeated-checkpoint", "checkpoint-with-find-unused", "used-outside-forward"
ROUTES = {
    REPEATED: (
        "One block under several reentrant checkpoints",
        "The block, or the whole model, runs more than once before one `backward()`",
    ),
    WITH_FLAG: (
        "A reentrant checkpoint with `find_unused_parameters=True`",
        "The error goes away with the flag off",
    ),
    OUTSIDE: (
        "A parameter used outside `forward`, with `find_unused_parameters=True`",
        "The loss calls a part of the model through `.module`, and the error stays with checkpointing off",
    ),
}
# `checkpoint.py", line 9, in backward`, or a notebook's `checkpoint.py:9, in CheckpointFunction.backward`
_BACKWARD_FRAME = r"checkpoint(ing)?\.py((, line |:)\d{1,7},?)? in ([\w.]{1,60}\.)?backward"
_ELISION = re.compile(r"^ {0,8}[\[(]?(?:\.\.\.(?!<\d+ lines?>)|…)", re.M)  # not Python 3.13's shortened statements
# `Parameter at index 3 with name head.bias has been marked`, even if it is cut in its last words
_PARAMETER = r"Parameter at index (\d{1,9}) (?:with name (.{0,400}?) )?has (?:been marked|b[a-z]{0,8}$)"


def _reenters(traceback: Squeezed) -> bool:
    """Whether a backward pass was started inside another, by torch's checkpoint or by a copy of it."""
    entries = [match.end() for match in phrase(r"autograd/?function\.py").finditer(traceback.text)]
    nested = bool(entries) and bool(phrase(r"autograd(\.backward|/?init\.py)").search(traceback.text, entries[-1]))
    return nested or bool(traceback.find(_BACKWARD_FRAME))


def _routes(seen: Excerpt, name: str, context: Context) -> tuple[list[str], str]:
    """The routes that the log leaves open, the likeliest first, and the reasoning."""
    is_adapter = "lora" in name.lower()
    flag_is_on = "find-unused-on" in context.clues
    if _reenters(seen.above):
        reason = (
            "The traceback passes through a checkpoint's own backward pass, so reentrant checkpointing is involved."
        )
        if flag_is_on:
            return [WITH_FLAG, REPEATED], f"{reason} The text also shows `find_unused_parameters=True`."
        if is_adapter:
            hint = "The parameter is a LoRA adapter, and the Trainer can turn `find_unused_parameters` on for those."
            return [WITH_FLAG, REPEATED], f"{reason} {hint}"
        return [REPEATED, WITH_FLAG], reason
    reaches_engine = seen.above.find(HEADER) and seen.above.find(r"run_backward|autograd/?init\.py")
    # Frames may have been left out by hand, or have landed among another rank's.
    if reaches_engine and not _ELISION.search(seen.above.raw) and not seen.before.find(_BACKWARD_FRAME):
        return [OUTSIDE], "The traceback is whole and has no checkpoint frame, which points away from checkpointing."
    order = [WITH_FLAG, REPEATED, OUTSIDE] if flag_is_on or is_adapter else list(ROUTES)
    return order, "Without the whole traceback, the log does not tell the three routes apart."


def _fixes(routes: list[str], context: Context) -> list[Fix]:
    flag_off = remedy("find-unused-off", edit=rule_rules_advice.find_unused(False, context))
    inside = remedy("use-inside-forward")
    if routes == [OUTSIDE]:
        return [inside, flag_off]
    fixes = [rule_rules_advice.non_reentrant(context), flag_off, remedy("no-checkpoint")]
    if not context.has(context_rules_versions.USE_REENTRANT) and context.has(context_rules_versions.SET_STATIC_GRAPH):
        fixes.append(remedy("static-graph", edit="model._set_static_graph()  # after wrapping"))
        fixes[-1].detail += " It fails under `no_sync()`."
    return [*fixes, inside] if OUTSIDE in routes else fixes


def _route_table(routes: list[str]) -> Table:
    order = routes + [route for route in ROUTES if route not in routes]
    is_open = len(routes) == len(ROUTES)
    says = ["open" if is_open else "supported" if route in routes else "points away" for route in order]
    tones: list[Tone] = ["" if route in routes else "quiet" for route in order]
    rows = [[ROUTES[route][0], said, ROUTES[route][1]] for route, said in zip(order, says, strict=True)]
    caption = "`tk.check` settles it by running your model, and tries each fix."
    return Table("The three routes", ["Route", "This log", "It is this one if"], rows, None, tones, caption)


def ready_twice(seen: Excerpt, context: Context) -> Judgement:
    parameter = seen.after.find(_PARAMETER)
    index = seen.after.number(r"Parameter at index (\d{1,9}) (?:with|has)")
    name = seen.after.name(parameter, 2) if parameter and parameter[2] is not None else ""
    routes, reason = _routes(seen, name, context)
    subject = f"`{name}`" if name else "a parameter" if index is None else f"parameter {index}"
    finding = Finding(
        "ddp-ready-twice",
        f"DDP was told twice in one step that the gradient of {subject} is ready",
        rule_rules_advice.sentences(reason, "" if name else rule_rules_advice.ask_for_names(context)),
        [name] if name else [],
        facts={"parameter_name": name or None, "parameter_index": index, "routes": routes},
        fixes=_fixes(routes, context),
        exhibits=[_route_table(routes)],
    )
    return Judgement(finding)


RULES = (
    Rule("Expected to mark a variable ready only", ready_twice),
    Rule(r"Parameter at index \d{1,9} (with name .{0,400}? )?has been marked as ready", ready_twice),
    Rule("has been marked as ready twice", ready_twice),
)
