"""Rules for the messages of torch.utils.checkpoint, and of the libraries that call it."""

import re

from trainkit.logs.rules import rule
from trainkit.logs.rules.context import CHECKPOINT_DEBUG, CHECKPOINT_KWARGS, USE_REENTRANT, Context
from trainkit.logs.rules.excerpts import LAST_FRAME, LAST_FRAMES, SENTENCE, Excerpt
from trainkit.logs.rules.rule import Judgement, Rule, Severity
from trainkit.logs.rules.simple import judge_as
from trainkit.logs.rules.tracebacks import has_frames
from trainkit.report import Finding, Fix
from trainkit.report.catalog import remedy

_OWN_KEYWORDS = {
    "use_reentrant": USE_REENTRANT,
    "context_fn": CHECKPOINT_DEBUG,
    "determinism_check": CHECKPOINT_DEBUG,
}
_LIBRARY_KEYWORDS = (
    "gradient_checkpointing_kwargs",
    "activation_checkpointing_kwargs",
    "gradient_checkpointing_func",
    "gradient_checkpointing",
    "preserve_rng_state",
    *_OWN_KEYWORDS,
)
# `mask,use_cache`, perhaps wrapped after a comma, or with Markdown's `\_`
_KEYWORD_LIST = re.compile(r"\s*([A-Za-z_][\w\\]*(?:,\n?[A-Za-z_][\w\\]*)*)", re.ASCII)
MOST_BOUND = 4  # keywords that the edit shows
_LAYER_KEYWORDS = "attention|attn|mask|position|cache|hidden|past_key"
# `gradient_checkpointing_enable() got an`, just before "unexpected keyword argument"
_LIBRARY_FUNCTIONS = (
    r"(_set_(gradient|activation)_checkpointing|(gradient|activation)_checkpointing_enable)\(\) got an$"
)
# The last frame is `File ".../utils/checkpoint.py", line 495, in checkpoint`, at `ret = function(*args, **kwargs)`
_CALLED_BY_CHECKPOINT = r"utils/?checkpoint\.py, line \d+, in checkpoint(?!.*, line \d)"


def rejected_keywords(seen: Excerpt, context: Context) -> Judgement | None:
    if not (match := seen.after.find("^Unexpected keyword arguments:")):
        return None
    listing = _KEYWORD_LIST.match(seen.after.rest(match, 2 * SENTENCE))
    names = re.sub(r"[\n\\]", "", listing[1]).split(",") if listing else []
    own = (name for name in _OWN_KEYWORDS if seen.after.find(f"arguments:([a-z0-9]+,)*{name}", SENTENCE))
    if keyword := next(own, None):
        return _too_old_for(keyword, context)
    # torchmetrics, among others, raises the same words, but puts a space after each comma.
    in_checkpoint = seen.above.find(r"checkpoint(\.py|\(|_sequential|ing_func)", within=-LAST_FRAMES)
    is_bare = seen.before.find("ValueError:$") and not has_frames(seen.above)
    is_likely = len(names) > 1 or "checkpointing" in context.clues or re.search(_LAYER_KEYWORDS, "".join(names))
    if (
        not names
        or seen.above.find(r"metric\.py", within=-LAST_FRAME)
        or not (in_checkpoint or (is_bare and is_likely))
    ):
        return None
    bind = remedy(
        "bind-keywords",
        edit=f"checkpoint(functools.partial(block, {', '.join(f'{name}={name}' for name in names[:MOST_BOUND])}), x)",
    )
    finding = Finding(
        "checkpoint-kwarg",
        f"Reentrant `checkpoint` cannot pass {rule.listed(names)} to the function",
        rule.sentences(
            "`checkpoint` gives keywords to your function only if `use_reentrant=False` (torch 1.13 or later).",
            ""
            if in_checkpoint
            else (
                "The message looks like the one from `torch.utils.checkpoint`, but there is no traceback to confirm "
                "that."
            ),
        ),
        names,
        fixes=[rule.non_reentrant(context), bind] if context.has(CHECKPOINT_KWARGS) else [bind],
    )
    return Judgement(finding)


def _too_old_for(keyword: str, context: Context) -> Judgement:
    major, minor = release = _OWN_KEYWORDS[keyword]
    detail = f"`{keyword}` was added in torch {major}.{minor}, and the `checkpoint` function that ran does not have it."
    if context.torch and context.has(release):
        detail += (
            " The stated torch version is newer, so the job ran in another environment, or uses a library's copy of "
            "`checkpoint`."
        )
    drop = Fix(
        "drop-keyword",
        summary=f"If you cannot upgrade torch, remove `{keyword}`.",
        detail=(
            "`checkpoint` then uses the reentrant version. With DDP, that version fails with 'marked as ready twice' "
            "if a block is checkpointed more than once in a step, or if `find_unused_parameters` is on."
        ),
    )
    fixes = [rule.upgrade_torch(release, f"where `{keyword}` exists"), drop]
    return Judgement(
        Finding("checkpoint-kwarg", f"This version of torch is too old for `{keyword}`", detail, [keyword], fixes=fixes)
    )


def unknown_keyword(seen: Excerpt, context: Context) -> Judgement | None:
    known = (name for name in _LIBRARY_KEYWORDS if seen.after.find(f"^unexpected keyword argument {name}"))
    keyword = next(known, None)
    written = re.search(r"argument\s+['\"‘]?(\w{1,80})", seen.after.raw[:SENTENCE])
    if keyword and written and len(written[1]) > len(keyword):
        return None  # a longer name that only starts alike
    function = re.search(r"([\w.]{1,100})\(\)\s+got\s+an\s*$", seen.before.raw[-SENTENCE:])
    callee = f"`{function[1].rpartition('>.')[2]}`" if function else "The function that was called"
    if keyword is None and written and seen.above.find(_CALLED_BY_CHECKPOINT, within=-LAST_FRAME):
        return _not_accepted(callee, written[1])
    if keyword is None:
        is_checkpoint = function and re.search(r"(^|\.)checkpoint(_sequential)?$", function[1])
        if not written or not (is_checkpoint or seen.before.find(_LIBRARY_FUNCTIONS)):
            return None
        keyword = written[1]
    if seen.before.find(r"_set_gradient_checkpointing\(\) got an$"):
        detail = (
            "transformers 4.35 and diffusers 0.33 changed the arguments of this method. The model's code was written "
            "for a different version than the installed one. This is common with `trust_remote_code`."
        )
        summary = "Update the model's code, or install the version of that library that it was written for."
    elif keyword == "gradient_checkpointing_kwargs":
        detail = (
            "transformers added this keyword in 4.35. The installed version is older, or a subclass overrides the "
            "method without it."
        )
        summary = (
            "Install the transformers version that the script was written for, or add the keyword to the override."
        )
    elif keyword in _OWN_KEYWORDS:
        detail = (
            "The keyword belongs to `torch.utils.checkpoint.checkpoint`. It was passed to a function that does not "
            "have it: an older version, a library's own checkpoint function, or the block itself."
        )
        summary = "Give the keyword to torch's own `checkpoint`, and update the library that wraps it."
    else:
        detail = "The script turns checkpointing on in a way that the installed library does not support."
        summary = "Install the library version that the script was written for, or use the installed version's setting."
    headline = f"{callee} does not take the checkpointing keyword `{keyword}`"
    return Judgement(
        Finding("checkpoint-kwarg", headline, detail, [keyword], fixes=[Fix("match-versions", summary=summary)])
    )


def _not_accepted(callee: str, keyword: str) -> Judgement:
    headline = f"{callee} does not take `{keyword}`, which `checkpoint` passed on to it"
    detail = "With `use_reentrant=False`, `checkpoint` passes every keyword that it does not know to the function."
    fix = Fix(
        "accept-keywords",
        summary=f"Add `{keyword}` to the function, or remove it from the call. A wrapper must pass keywords on.",
        edit="def wrapper(*args, **kwargs):\n    return block(*args, **kwargs)",
    )
    return Judgement(Finding("checkpoint-kwarg", headline, detail, [keyword], fixes=[fix]))


def implicit_reentrant(seen: Excerpt, context: Context) -> Judgement:
    finding = Finding(
        "checkpoint-implicit-reentrant",
        "`checkpoint` is called without `use_reentrant`, so PyTorch uses the reentrant version",
        "This warning does not stop the job. But the reentrant version can fail with DDP, and it gives no gradients "
        "if no input of the block requires one.",
        fixes=[rule.non_reentrant(Context(context.torch or CHECKPOINT_DEBUG, context.clues))],
    )
    if seen.before.find(r"ValueError: torch\.utils\.checkpoint(.checkpoint_sequential)?:$"):
        finding.headline = "`checkpoint` is called without `use_reentrant`, which this build of torch requires"
        finding.detail = "Other builds only warn. The call may be in a library that is older than your torch."
        return Judgement(finding)
    return Judgement(finding, Severity.HARMLESS)


def _no_grad(headline: str, detail: str, context: Context) -> Finding:
    mark_inputs = remedy("input-requires-grad")
    fixes = [rule.non_reentrant(context), mark_inputs] if context.has(USE_REENTRANT) else [mark_inputs]
    return Finding("checkpoint-no-grad", headline, detail, fixes=fixes)


def no_input_needs_grad(seen: Excerpt, context: Context) -> Judgement:
    detail = (
        "The parameters in that block get no gradient, so they do not train, even if no error is raised. The warning "
        "is harmless if it came from evaluation, or from a block that you froze on purpose."
    )
    return Judgement(
        _no_grad("No input of a reentrant checkpoint requires a gradient", detail, context), Severity.WARNING
    )


def loss_has_no_graph(seen: Excerpt, context: Context) -> Judgement | None:
    """Any detached loss raises this, so it counts only beside a sign of checkpointing."""
    if "no-grad-warning" in context.clues:
        detail = (
            "The log also warns that none of a checkpoint's inputs requires a gradient, so its output has no graph."
        )
        return Judgement(_no_grad("A reentrant checkpoint disconnected the loss from the parameters", detail, context))
    if seen.above.find(r"utils/?checkpoint\.py, line \d+, in backward"):
        return judge_as("output without a gradient", seen, context)
    if {"checkpointing-on", "adapters"} <= context.clues:
        detail = (
            "The text shows both checkpointing and adapters. With adapters the embedding is frozen, so the input of "
            "the first checkpoint requires no gradient. To confirm this, look for the warning `None of the inputs "
            "have requires_grad=True` earlier in the log."
        )
        finding = _no_grad("A reentrant checkpoint probably disconnected the loss from the parameters", detail, context)
        return Judgement(finding, yields_to=("checkpoint-no-grad",))
    return None


def recompute_mismatch(seen: Excerpt, context: Context) -> Judgement:
    saved = seen.after.number(r"saved during forward: (\d{1,7})")
    again = seen.after.number(r"saved during recomputation: (\d{1,7})")
    detail = "Something that the block reads changed between the forward pass and the backward pass."
    if saved is not None and again is not None:
        detail = (
            f"The block saved {saved} tensors in the forward pass and {again} in the recomputation, so it took a "
            "different branch."
        )
    # `saved metadata: {shape: torch.Size([4, 64]), dtype: torch.float32,`
    metadata = r" metadata: \{shape: torch\.Size\(\[([\d,]{0,80})\]\), dtype: torch\.(\w{1,20}),"
    first, second = seen.after.find("saved" + metadata), seen.after.find("recomputed" + metadata)
    if first and second and first[1] != second[1]:
        shapes = [f"`[{match[1].replace(',', ', ')}]`" for match in (first, second)]
        detail = f"A tensor had shape {shapes[0]} in the forward pass, and {shapes[1]} in the recomputation."
        if second[1] == "0":
            return Judgement(_released_weight(detail), precedence=1)
        detail += " Look for a key-value cache or another buffer that grows, or for a shape that is random."
    elif first and second and first[2] != second[2]:
        detail = (
            f"A tensor was `{first[2]}` in the forward pass and `{second[2]}` in the recomputation. Check autocast "
            "and explicit conversions."
        )
    fixes = [remedy("same-recompute"), remedy("no-checkpoint")]
    headline = "A checkpointed block did something different when it was run again"
    finding = Finding("checkpoint-recompute-mismatch", headline, detail, fixes=fixes)
    return Judgement(finding, yields_to=() if first or saved is not None else (finding.id,))


def _released_weight(shapes: str) -> Finding:
    detail = (
        f"{shapes} A parameter that ZeRO-3 has partitioned is empty like this. It happens mostly to frozen "
        "parameters, as with LoRA."
    )
    fixes = [remedy("reentrant"), remedy("zero2")]
    headline = "ZeRO-3 released a weight before its checkpointed block was run again"
    return Finding("checkpoint-recompute-mismatch", headline, detail, fixes=fixes)


def model_lacks_support(seen: Excerpt, context: Context) -> Judgement | None:
    if not seen.is_raised:
        return None
    fix = remedy("no-checkpoint: unsupported")
    return Judgement(
        Finding("checkpoint-unsupported", "This model class does not support gradient checkpointing", fixes=[fix])
    )


RULES = (
    Rule("Unexpected keyword arguments:", rejected_keywords),
    Rule("unexpected keyword argument(?!s:)", unknown_keyword),
    Rule("use_reentrant parameter should be passed explicitly", implicit_reentrant),
    Rule("please pass in use_reentrant=True or use_reentrant=False", implicit_reentrant),
    Rule("(?<!value of )use_reentrant will be updated to be False", implicit_reentrant),
    Rule("None of the inputs have requires_grad", no_input_needs_grad),
    Rule("does not require grad and does not have a", loss_has_no_graph),
    Rule("Recomputed values for the following tensors have different", recompute_mismatch),
    Rule("tensor at position \\d{1,6}: saved metadata: ", recompute_mismatch),
    Rule("different number of tensors was saved during", recompute_mismatch),
    Rule("trying to save more tensors during recomputation", recompute_mismatch),
    Rule("encountered during backward,? but not found in storage", recompute_mismatch),
    Rule("An error happened while unpacking tensors; dumping logs of latest computation", recompute_mismatch),
    Rule("does not support (gradient|activation) checkpointing", model_lacks_support),
    Rule(r"is not compatible with (gradient|activation) checkpointing\. Make sure", model_lacks_support),
)
