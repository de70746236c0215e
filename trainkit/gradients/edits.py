"""The edit that a switch stands for: in the user's own code, and in the libraries that wrap DDP."""

import ast
import difflib
import re
from collections.abc import Callable, Iterable
from functools import partial

from trainkit.gradients.records import Loader, Region, Setup, Statement
from trainkit.gradients.switches import Switch
from trainkit.inject.edits import parses, replaced

_MOST_STATEMENTS = 3
_CHECKPOINT_OPTIONS = ("use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop")


_GATHER = """\
+ class GatherWithGrad(torch.autograd.Function):
+     @staticmethod
+     def forward(ctx, share):
+         parts = [torch.empty_like(share) for _ in range(torch.distributed.get_world_size())]
+         torch.distributed.all_gather(parts, share.contiguous())
+         return torch.stack(parts)
+
+     @staticmethod
+     def backward(ctx, gradient):
+         gradient = gradient.contiguous().clone()
+         torch.distributed.all_reduce(gradient)
+         return gradient[torch.distributed.get_rank()]
# In place of all_gather(parts, x): parts = list(GatherWithGrad.apply(x))
# In place of all_reduce(x): x = GatherWithGrad.apply(x).sum(0)"""
_JOIN = "+ with model.join():\n+     for batch in loader:  # the loop over one epoch, as it is"


def edit_for(switch: Switch, setup: Setup, regions: Iterable[Region], loader: Loader | None = None) -> str:
    changes = switch.changes
    if changes.split_loader and loader:
        return _sampler_edit(loader)
    regions = [region for region in regions if region.kind != "function"]
    lines = [_GATHER] if changes.exact_gathers else [_JOIN] if changes.join else []
    trainer: dict[str, str] = {}
    reentrant_off = changes.checkpointing == "non-reentrant"
    if changes.checkpointing != "as-written":
        # transformers 5.27 renames these, and ignores the old names beside the new.
        is_new = any("activation_checkpointing" in statement.text for statement in setup.configured_by)
        flag = "activation_checkpointing" if is_new else "gradient_checkpointing"
        trainer = {f"{flag}_kwargs": '{"use_reentrant": False}'} if reentrant_off else {flag: "False"}
        if setup.wrapper == "trainer" and any(flag in statement.text for statement in setup.configured_by):
            regions = [region for region in regions if not region.caller]
        elif setup.wrapper == "trainer":
            trainer = {}  # the model was told to checkpoint, and not Trainer
        lines += _checkpoint_edits([r for r in regions if r.kind == "reentrant" or not reentrant_off], reentrant_off)
    settings = {"broadcast_buffers" if name == "sync_buffers" else name: str(value) for name, value in changes.ddp}
    trainer |= {f"ddp_{name}": value for name, value in settings.items()}
    if setup.wrapper == "trainer" and trainer:
        lines.append(_in_call(setup.configured_by, "TrainingArguments|Config", "TrainingArguments", trainer))
    elif settings:
        lines.append(_ddp_edit(setup, settings))
    if setup.wrapper in ("source", "call") and trainer:  # the real job may well use one of these
        lines.append(f"# Hugging Face Trainer: TrainingArguments({_listed(trainer)})")
        if settings:
            lines.append(f"# Accelerate: Accelerator(kwargs_handlers={_handlers(settings)})")
            lines.append(f"# Lightning: Trainer(strategy=DDPStrategy({_listed(settings)}))")
    return "\n".join(lines)


def _ddp_edit(setup: Setup, settings: dict[str, str]) -> str:
    called = " ".join(statement.text for statement in setup.configured_by)
    in_call = partial(_in_call, setup.configured_by)
    if setup.wrapper == "accelerate":
        if "DistributedDataParallelKwargs" in called:
            return in_call("DistributedDataParallelKwargs", "DistributedDataParallelKwargs", settings)
        edit = in_call("Accelerator", "Accelerator", {"kwargs_handlers": _handlers(settings)})
        return f"+ from accelerate import DistributedDataParallelKwargs\n{edit}"
    if setup.wrapper == "lightning":
        if "DDPStrategy" in called:
            return in_call("DDPStrategy", "DDPStrategy", settings)
        if list(settings) == ["find_unused_parameters"] and "Fabric" not in called:
            name = f'"ddp_find_unused_parameters_{settings["find_unused_parameters"].lower()}"'
            return in_call("Trainer", "Trainer", {"strategy": name})
        edit = in_call("Trainer|Fabric", "Trainer", {"strategy": f"DDPStrategy({_listed(settings)})"})
        return f"+ from lightning.{'fabric' if 'Fabric' in called else 'pytorch'}.strategies import DDPStrategy\n{edit}"
    if "broadcast_buffers" in settings and "broadcast_buffers" not in setup.keywords:
        settings = {setup.buffer_keyword if name == "broadcast_buffers" else name: v for name, v in settings.items()}
    if setup.wrapper in ("user", "library"):
        return in_call("DDP|DataParallel|ddp", "DistributedDataParallel", settings)
    keywords = _listed({name: str(value) for name, value in setup.keywords.items()} | settings)
    own = f"+ tk.check(..., ddp=dict({keywords}))" if setup.wrapper == "call" else f"+ DDP = dict({keywords})"
    where = " above the loop" if setup.wrapper == "script" else ""
    return (
        f"{own}\n# check reads this{where}. In your real job: DistributedDataParallel(model, ..., {_listed(settings)})"
    )


def _sampler_edit(loader: Loader) -> str:
    text, given = loader.without_sampler, {"dataset": "dataset", "shuffle": "False"}
    if call := _call_to("DataLoader", text):
        given |= {str(keyword.arg): ast.unparse(keyword.value) for keyword in call.keywords}
        given |= {"dataset": ast.unparse(call.args[0])} if call.args else {}
    keywords = {"shuffle": "False", "sampler": f"DistributedSampler({given['dataset']}, shuffle={given['shuffle']})"}
    statements = [Statement(loader.created_at, text)] if loader.created_at else []
    edit = _in_call(statements, "DataLoader", "DataLoader", keywords)
    reminder = "# Before each epoch: loader.sampler.set_epoch(epoch)"
    return f"+ from torch.utils.data import DistributedSampler\n{edit}\n{reminder}"


def _listed(keywords: dict[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in keywords.items())


def _handlers(settings: dict[str, str]) -> str:
    return f"[DistributedDataParallelKwargs({_listed(settings)})]"


def _in_call(statements: Iterable[Statement], pattern: str, name: str, keywords: dict[str, str]) -> str:
    """The user's own calls of something that matches `pattern`, with `keywords` set."""
    edits = []
    for statement in statements:
        if (changed := _with_keywords(statement.text, pattern, keywords)) not in (None, statement.text):
            diff = difflib.ndiff(statement.text.splitlines(), str(changed).splitlines())
            edits += [f"# {statement.site.file}, line {statement.site.line}", *(d for d in diff if d[0] in "+-")]
    return "\n".join(edits) or f"+ {name}(..., {_listed(keywords)})"


def _call_to(pattern: str, text: str) -> ast.Call | None:
    calls = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)) if parses(text) else ()
    return next((node for node in calls if re.search(f"({pattern})$", ast.unparse(node.func))), None)


def _with_keywords(text: str, pattern: str, keywords: dict[str, str]) -> str | None:
    """The text is kept as the user wrote it, since such a call is often many lines long."""
    for name, value in keywords.items():
        call = _call_to(pattern, text)
        if call is None or any(keyword.arg is None for keyword in call.keywords):  # **options may hold it too
            return None
        old = next((keyword for keyword in call.keywords if keyword.arg == name), None)
        arguments: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
        last = max(arguments, key=lambda node: (node.end_lineno, node.end_col_offset), default=None)
        if old:
            text = replaced(text, [(old, f"{name}={value}")])
        elif last:
            text = replaced(text, [(last, f"{ast.get_source_segment(text, last)}, {name}={value}")])
        else:
            text = replaced(text, [(call, f"{ast.get_source_segment(text, call.func)}({name}={value})")])
    return text


def _checkpoint_edits(regions: list[Region], reentrant_off: bool) -> list[str]:
    edits = dict.fromkeys(_checkpoint_edit(region, reentrant_off) for region in regions)
    more = [f"# and {len(edits) - _MOST_STATEMENTS} more like these"] if len(edits) > _MOST_STATEMENTS else []
    return [*list(edits)[:_MOST_STATEMENTS], *more]


def _checkpoint_edit(region: Region, reentrant_off: bool) -> str:
    if region.caller.startswith(("transformers.", "peft.")):
        if reentrant_off:
            return '+ model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})'
        return "+ model.gradient_checkpointing_disable()"
    if region.caller.endswith(".checkpoint_wrapper"):
        if reentrant_off:
            return "+ checkpoint_wrapper(module, checkpoint_impl=CheckpointImpl.NO_REENTRANT)"
        return "# Use the module without checkpoint_wrapper."
    where = f"{region.site.file}, line {region.site.line}" if region.site else ""
    changed = None if region.caller else _rewrite(region.statement, _non_reentrant if reentrant_off else _direct_call)
    if changed is None:
        action = "Pass use_reentrant=False to" if reentrant_off else "Call the function directly, without"
        return f"# {action} the checkpoint in {region.caller or where}."
    old, new = region.statement.splitlines(), changed.splitlines()
    return "\n".join([f"# {where}", *(f"- {line}" for line in old), *(f"+ {line}" for line in new)])


def _rewrite(statement: str, change: Callable[[ast.Call], ast.expr | None]) -> str | None:
    """The statement with its checkpoint calls changed, or None if it has none that can be told apart."""
    if not parses(statement):
        return None
    changed = False

    class Rewriter(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.expr:
            nonlocal changed
            self.generic_visit(node)
            named = re.search("checkpoint|ckpt", ast.unparse(node.func).rpartition(".")[2], re.IGNORECASE)
            if (named or any(keyword.arg == "use_reentrant" for keyword in node.keywords)) and (new := change(node)):
                changed = True
                return new
            return node

    tree = Rewriter().visit(ast.parse(statement))
    return ast.unparse(tree) if changed else None


def _non_reentrant(call: ast.Call) -> ast.expr | None:
    if any(keyword.arg is None for keyword in call.keywords):  # **options may hold the keyword too
        return None
    others = [keyword for keyword in call.keywords if keyword.arg != "use_reentrant"]
    call.keywords = [*others, ast.keyword("use_reentrant", ast.Constant(False))]
    return call


def _direct_call(call: ast.Call) -> ast.expr | None:
    if ast.unparse(call.func).rpartition(".")[2] != "checkpoint" or not call.args:
        return None
    if isinstance(call.args[0], ast.Starred) or any(keyword.arg is None for keyword in call.keywords):
        return None
    return ast.Call(call.args[0], call.args[1:], [k for k in call.keywords if k.arg not in _CHECKPOINT_OPTIONS])
