"""Rules for the messages of DDP and of the process groups: unused parameters, "ready twice", and timeouts."""

import re
from typing import Any

from trainkit.exhibits import Table, Tone
from trainkit.logs.rules import rule
from trainkit.logs.rules.context import FORWARD_SYNC_BUFFERS, SET_STATIC_GRAPH, USE_REENTRANT, Context
from trainkit.logs.rules.excerpts import SENTENCE, Excerpt
from trainkit.logs.rules.rule import Judgement, Rule, Severity
from trainkit.logs.rules.tracebacks import HEADER, Squeezed, phrase
from trainkit.report import Finding, Fix
from trainkit.report.catalog import remedy
from trainkit.units import format_seconds

LONG_LIST = 40_000  # characters: the message names every parameter without a gradient
MOST_NAMES, MOST_FORMS = 100, 4
MOST_PARAMETERS = 10**6  # tensors in one model; a count above this is noise
FIRST_COLLECTIVES = 5  # about what DDP takes to compare and broadcast the model
# `WorkNCCL(SeqNum=90, OpType=ALLREDUCE, NumelIn=64,`
_WORK = r"^.{0,60}?SeqNum=(\d{1,12}), OpType=(\w{1,40}?),(?: NumelIn=(\d{1,15}),)?"

REPEATED, WITH_FLAG, OUTSIDE = "repeated-checkpoint", "checkpoint-with-find-unused", "used-outside-forward"
CAUSES = {
    REPEATED: (
        "One block under several reentrant checkpoints",
        "The block, or the whole model, runs more than once before one `backward()`",
    ),
    WITH_FLAG: (
        "A reentrant checkpoint with `find_unused_parameters=True`",
        "The error goes away with `find_unused_parameters=False`",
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


def ready_twice(seen: Excerpt, context: Context) -> Judgement:
    parameter = seen.after.find(_PARAMETER)
    index = seen.after.number(r"Parameter at index (\d{1,9}) (?:with|has)")
    name = seen.after.name(parameter, 2) if parameter and parameter[2] is not None else ""
    causes, reason = _possible_causes(seen, name, context)
    subject = f"`{name}`" if name else "a parameter" if index is None else f"parameter {index}"
    finding = Finding(
        "ddp-ready-twice",
        f"The gradient of {subject} was marked as ready twice in one step",
        rule.sentences(reason, "" if name else rule.ask_for_names(context)),
        [name] if name else [],
        facts={"parameter_name": name or None, "parameter_index": index, "routes": causes},
        fixes=_fixes(causes, context),
        exhibits=[_cause_table(causes)],
    )
    return Judgement(finding)


def _possible_causes(seen: Excerpt, name: str, context: Context) -> tuple[list[str], str]:
    """The causes that are possible for this log, the most likely first, and the reasoning."""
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
        return [OUTSIDE], (
            "The traceback is complete and has no checkpoint frame, so checkpointing is probably not the cause."
        )
    order = [WITH_FLAG, REPEATED, OUTSIDE] if flag_is_on or is_adapter else list(CAUSES)
    return order, (
        "This error has three possible causes. Without the whole traceback, trainkit cannot tell which one it is."
    )


def _reenters(traceback: Squeezed) -> bool:
    """Whether a backward pass was started inside another, by torch's checkpoint or by a copy of it."""
    entries = [match.end() for match in phrase(r"autograd/?function\.py").finditer(traceback.text)]
    nested = bool(entries) and bool(phrase(r"autograd(\.backward|/?init\.py)").search(traceback.text, entries[-1]))
    return nested or bool(traceback.find(_BACKWARD_FRAME))


def _fixes(causes: list[str], context: Context) -> list[Fix]:
    flag_off = remedy("find-unused-off", edit=rule.find_unused(False, context))
    inside = remedy("use-inside-forward")
    if causes == [OUTSIDE]:
        return [inside, flag_off]
    fixes = [rule.non_reentrant(context), flag_off, remedy("no-checkpoint")]
    if not context.has(USE_REENTRANT) and context.has(SET_STATIC_GRAPH):
        fixes.append(remedy("static-graph", edit="model._set_static_graph()  # after wrapping"))
        fixes[-1].detail += " It fails under `no_sync()`."
    return [*fixes, inside] if OUTSIDE in causes else fixes


def _cause_table(causes: list[str]) -> Table:
    order = causes + [cause for cause in CAUSES if cause not in causes]
    is_open = len(causes) == len(CAUSES)
    says = ["possible" if is_open else "likely" if cause in causes else "unlikely" for cause in order]
    tones: list[Tone] = ["" if cause in causes else "quiet" for cause in order]
    rows = [[CAUSES[cause][0], said, CAUSES[cause][1]] for cause, said in zip(order, says, strict=True)]
    caption = "`trainkit check` runs your model to find the cause, and tests each fix."
    return Table("The three possible causes", ["Cause", "In this log", "How to tell"], rows, None, tones, caption)


def _without_gradient(seen: Excerpt) -> tuple[list[str], dict[str, Any], int | None]:
    """The names, facts and rank at the end of an unfinished reduction's message."""
    names: list[str] = []
    if cut := seen.after.find(r"Parameters which did not receive grad for rank \d{1,6}:"):
        whole = phrase("(.+?) Parameter indices").match(seen.after.text, cut.end())
        # Without the next sentence to end it, the list runs for as long as commas join it.
        joined = re.match(r"\s*[\w.]+(?:,\s+[\w.]+)*", seen.after.rest(cut, LONG_LIST))
        names = seen.after.name(whole).split(",") if whole else re.findall(r"[\w.]+", joined[0] if joined else "")
    names = [name.strip(".") for name in names if name.strip(".")][:MOST_NAMES]
    indices = seen.after.find(r"Parameter indices which did not receive grad for rank \d+:")
    first = re.match(r"\s*([0-9]{1,9})", seen.after.rest(indices, SENTENCE)) if indices else None
    facts = {"parameter_name": names[0] if names else None, "parameter_index": int(first[1]) if first else None}
    return names, facts, seen.after.number(r"did not receive grad for rank (\d{1,6}):")


def unfinished_reduction(seen: Excerpt, context: Context) -> Judgement | None:
    if seen.after.find("indicates that your t", within=SENTENCE):
        return graph_changed(seen, context)
    if seen.before.find("training graph has changed", within=-LONG_LIST) and not seen.after.find("^Expected"):
        return None  # the tail of the static-graph message
    names, facts, rank = _without_gradient(seen)
    index = facts["parameter_index"]
    is_cut = not seen.after.find("module has parameters|did not receive grad for")
    flag_is_on = seen.after.find("Since find_unused_parameters=True is enabled")
    use_or_freeze = remedy("use-or-freeze")
    flag_on = remedy("find-unused-on", edit=rule.find_unused(True, context))
    flag_on.detail += (
        " Use it if different steps use different parameters. It does not work with reentrant checkpoints."
    )
    # Without a name there is nothing to use or freeze, and Lightning's message never has one.
    fixes = [flag_on, use_or_freeze] if "lightning" in context.clues else [use_or_freeze, flag_on]
    reason = (
        "DDP was still waiting for these gradients when the next forward pass began. This also happens if a step "
        "skips `backward()`, for example after a NaN loss."
    )
    if flag_is_on:
        reason = (
            "`find_unused_parameters` is already on, so an output of `forward` is left out of the loss, "
            "or a step skipped `backward()`."
        )
        fixes = [remedy("use-every-output")]
    elif "no-grad-warning" in context.clues:
        reason = (
            "The log also warns that no input of a checkpoint requires a gradient. The parameters of that block then "
            "get none. `find_unused_parameters=True` would hide the error, but the block would never train."
        )
        fixes = [rule.non_reentrant(context), use_or_freeze]
    elif is_cut:
        reason = "The message is cut short. With `static_graph=True`, the same words can mean that the graph changed."
    subject = rule.listed(names) if names else "Some parameters" if index is None else f"Parameter {index}"
    naming = rule.ask_for_names(context)
    if seen.after.find("^your LightningModule"):  # it replaces PyTorch's message, names and all
        naming = "To find them, print the trainable parameters whose `grad` is `None` in `on_after_backward`."
    detail = rule.sentences(reason, "" if names else naming)
    finding = Finding("ddp-unused-params", f"{subject} got no gradient in a step", detail, names, [], facts, fixes)
    return Judgement(finding, yields_to=("ddp-static-graph-changed", finding.id) if is_cut else (), rank=rank)


def graph_changed(seen: Excerpt, context: Context) -> Judgement:
    names, facts, rank = _without_gradient(seen)
    detail = ""
    if seen.after.find("is unused in first iteration", within=SENTENCE):
        detail = "A parameter was unused in the first step, and used in a later one."
    elif seen.after.find("is used in first iteration", within=SENTENCE):
        detail = "A parameter was used in the first step, and unused in a later one."
    fix = remedy("static-graph-off: changing graph")
    headline = "The steps do not all use the same parameters, which `static_graph` requires"
    return Judgement(Finding("ddp-static-graph-changed", headline, detail, names, [], facts, [fix]), rank=rank)


def changed_in_place(seen: Excerpt, context: Context) -> Judgement | None:
    """Most in-place errors have nothing to do with DDP. A broadcast buffer is a leaf, exactly one version ahead."""
    # `[torch.cuda.FloatTensor [64]] is at version 4; expected version 3`
    shape = r"([\w.]{1,40}) \[([\d,]{1,60})\]\]? is at version (\d{1,9}); expected version (\d{1,9})"
    if not (match := seen.after.find(shape, within=SENTENCE)) or int(match[3]) != int(match[4]) + 1:
        return None
    is_distributed, is_integer = "distributed" in context.clues, bool(re.search("long|int|bool", match[1]))
    sizes, expected = match[2].split(","), int(match[4])
    operation = seen.before.find(r"Error detected in (\w{1,40}?)Backward")
    in_batch_norm = bool(operation and "batchnorm" in operation[1])
    is_weight = operation and (re.search("layernorm|groupnorm|prelu", operation[1]) or not is_distributed)
    if is_integer or sizes[:-1] == ["1"]:  # a table such as `position_ids`; Linear saves its weight transposed
        fits = is_distributed and expected >= 2 and sizes[:-1] in ([], ["1"])
    else:  # initialising a weight makes version 1, and one optimizer step version 2
        fits = len(sizes) == 1 and expected >= (1 if is_distributed else 2) and (in_batch_norm or not is_weight)
    if not fits:
        return None
    keyword = "forward_sync_buffers" if context.torch and context.has(FORWARD_SYNC_BUFFERS) else "broadcast_buffers"
    fixes = [remedy("no-buffer-sync", edit=f"DistributedDataParallel(model, {keyword}=False)"), remedy("one-forward")]
    detail = rule.sentences(
        f"The tensor of shape `[{', '.join(sizes)}]` is not the output of an operation, and was changed exactly once. "
        "This happens to a buffer when the DDP model is called twice before one `backward()`.",
        "Anomaly detection points at BatchNorm, whose running statistics are buffers." if in_batch_norm else "",
        "" if is_distributed else "The log does not show whether you use DDP. If you do not, this diagnosis is wrong:",
        "" if is_distributed else "look for an `optimizer.step()` between the forward and the backward pass.",
    )
    headline = (
        f"DDP {'' if in_batch_norm and is_distributed else 'probably '}overwrote a buffer that backward still needed"
    )
    return Judgement(Finding("ddp-inplace-buffer", headline, detail, fixes=fixes))


def different_models(seen: Excerpt, context: Context) -> Judgement:
    detail = "DDP compares the parameters' count and shapes when it wraps the model."
    counts = seen.after.find(
        r"Rank (\d{1,6}) has (\d{1,20}) params, while rank (\d{1,6}) has inconsistent (-?\d{1,20})"
    )
    index = seen.after.number(r"^params\[(\d{1,9})\]")
    stated = seen.before.find(r"\[(\d{1,6})\]:?$", within=-SENTENCE)
    if counts:
        detail = f"Rank {counts[1]} has {counts[2]} trainable parameters, and rank {counts[3]} reports {counts[4]}."
        if not 0 < int(counts[4]) < MOST_PARAMETERS:
            return Judgement(_impossible_count(detail), Severity.SYMPTOM, rank=int(counts[1]))
    elif index is not None:
        detail = f"Parameter {index} has another shape or memory layout than on rank 0."
    fix = remedy("same-model")
    facts = {} if index is None else {"parameter_index": index}
    finding = Finding("ddp-rank-mismatch", "The ranks do not have the same model", detail, facts=facts, fixes=[fix])
    rank = counts or stated
    return Judgement(finding, rank=int(rank[1]) if rank else None)


def _impossible_count(counts: str) -> Finding:
    detail = (
        f"{counts} This does not show that the models differ. The other rank was in a different collective, was late "
        "or had died. Or NCCL is stuck."
    )
    fix = remedy("wrap-together")
    return Finding("ddp-rank-mismatch", "DDP got an impossible parameter count from another rank", detail, fixes=[fix])


def different_collectives(seen: Excerpt, context: Context) -> Judgement:
    # `Rank 0 is running collective: CollectiveFingerPrint(SequenceNumber=3, OpType=ALLREDUCE, TensorShape=[4]`
    running = r"Rank (\d{1,6}) is running (?:inconsistent)? collective: [^:]{0,60}?OpType=([a-z]{1,30})"
    sides = list(phrase(running + r"(?:, TensorShape=(\[[\d,]{0,80}\]))?").finditer(seen.after.text))[:2]
    told = [
        f"rank {side[1]} ran `{seen.after.name(side, 2)}`" + (f" on `{side[3]}`" if side[3] else "") for side in sides
    ]
    detail = (
        f"At that point {' and '.join(told)}." if told else "Either the operation or the size of its tensor differs."
    )
    finding = Finding(
        "ddp-rank-mismatch", "The ranks ran different collectives", detail, fixes=[remedy("same-collectives")]
    )
    return Judgement(finding, yields_to=() if sides else (finding.id,), rank=int(sides[0][1]) if sides else None)


def _collective(message: Squeezed) -> tuple[int, str] | None:
    """The number of the collective that timed out, and what it was."""
    if not (work := message.find(_WORK)):
        return None
    # The sizes of these differ from rank to rank by design, and a send is paired with a receive.
    if re.search("alltoall|send|recv|coalesced", work[2]):
        return int(work[1]), ""
    return int(work[1]), f"`{message.name(work, 2)}`" + (f" of {int(work[3]):,} elements" if work[3] else "")


def collective_timeout(seen: Excerpt, context: Context) -> Judgement:
    number, what = _collective(seen.after) or (None, "")
    # `Timeout(ms)=600000`, `Timed out waiting 1800000ms`, `monitoredBarrier in 2000 ms`
    waited = seen.after.number(r"^.{0,200}?(?:Timeout\(ms\)=|waiting |Barrier in )(\d{1,12})")
    stated = seen.before.find(r"Rank (\d{1,6})\]:? (Watchdog|Ranks? [\d,]{1,200})?$", within=-SENTENCE)
    reported = dict.fromkeys(filter(None, map(_collective, seen.alike)))
    forms = [form for other, form in reported if other == number and form]
    where = "a collective" if number is None else f"collective {number:,}"
    if what:
        where += f" ({what})"
    headline = f"A rank waited {format_seconds(waited / 1000) if waited else 'too long'} for the other ranks in {where}"
    longer = remedy("longer-timeout")
    finding = Finding("ddp-rank-mismatch", headline, fixes=[remedy("same-collectives"), longer])
    if forms[1:]:
        finding.headline = f"The ranks differ on collective {number:,}: {' and '.join(forms[:MOST_FORMS])}"
        finding.detail = "All ranks started it, but with different operations or sizes, so it could not finish."
        finding.fixes = [remedy("same-collectives")]
    elif number is not None and max(reported)[0] <= FIRST_COLLECTIVES and "training-began" not in context.clues:
        finding.id, finding.fixes = "nccl-setup", [remedy("test-the-transport"), longer]
        finding.detail = (
            "This is one of the job's first collectives, so the cause is probably the launch or the network."
        )
    else:
        finding.detail = (
            "At least one rank never joined this collective. That rank took a different branch, was busy, had died, "
            "or could not be reached. To find out which, read the logs of the ranks that do not report the timeout."
        )
    yields_to = () if waited else ("ddp-rank-mismatch", "nccl-setup")
    return Judgement(finding, Severity.SYMPTOM, yields_to, rank=int(stated[1]) if stated else None)


RULES = (
    Rule("Expected to mark a variable ready only", ready_twice),
    Rule(r"Parameter at index \d{1,9} (with name .{0,400}? )?has been marked as ready", ready_twice),
    Rule("has been marked as ready twice", ready_twice),
    Rule("Expected to have finished reduction in the prior", unfinished_reduction, reach=LONG_LIST),
    Rule("your (Lightning)?module has parameters that were not used", unfinished_reduction, reach=LONG_LIST),
    Rule("Parameters which did not receive grad for rank", unfinished_reduction, reach=LONG_LIST),
    Rule(r"Parameter indices which did not receive grad for rank \d", unfinished_reduction),
    Rule("particular parameters did not receive gradient on this rank", unfinished_reduction),
    Rule("training graph has changed in this iteration", graph_changed, reach=LONG_LIST),
    Rule("modified by an inplace operation", changed_in_place),
    Rule("DDP expects same model across all ranks", different_models),
    Rule(r"params\[\d{1,9}\] in this process with (sizes|strides)", different_models),
    Rule(r"replicas\[\d\]\[\d{1,9}\] in this process with (sizes|strides)", different_models),
    Rule("Detected mismatch between collectives on ranks", different_collectives),
    Rule("Collectives differ in the following aspects", different_collectives),
    Rule("NCCL WARN Mismatched collective detected", different_collectives, is_notice=True),
    Rule("Received data size doesnt match expected size", different_collectives),
    Rule(r"op\.(preamble\.length|nread)=+ op\.(preamble\.)?nbytes", different_collectives),
    Rule("caught collective operation timeout", collective_timeout),
    Rule(r"(?<!timeout: )WorkNCCL\(.{1,160}?\) ran for \d+ milliseconds before timing", collective_timeout),
    Rule(r"Timeout at NCCL work: \d", collective_timeout),
    Rule(r"WorkNCCL::checkTimeout\(", collective_timeout),
    Rule("dump signal due to a collective timeout", collective_timeout),
    Rule(r"Timed out waiting \d{1,12}ms for (recv|send) operation", collective_timeout),
    Rule("Application timeout caused pair closure", collective_timeout),
    Rule("failed to pass monitoredBarrier", collective_timeout),
)
