"""The edit that a switch stands for: in the user's own code, and in the libraries that wrap DDP."""

import ast
import re
from collections.abc import Callable, Iterable

from trainkit.observers.ddp.records import Region, Setup
from trainkit.verbs.check.switches import Switch

_MOST_STATEMENTS = 3
_CHECKPOINT_OPTIONS = ("use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop")


def edit_for(switch: Switch, setup: Setup, regions: Iterable[Region]) -> str:
    lines: list[str] = []
    trainer: list[str] = []
    if switch.checkpointing == "non-reentrant":
        lines += _checkpoint_edits([region for region in regions if region.kind == "reentrant"], reentrant_off=True)
        trainer.append('gradient_checkpointing_kwargs={"use_reentrant": False}')
    elif switch.checkpointing == "off":
        lines += _checkpoint_edits([region for region in regions if region.kind != "function"], reentrant_off=False)
        trainer.append("gradient_checkpointing=False")
    settings = {"broadcast_buffers" if name == "sync_buffers" else name: value for name, value in switch.ddp}
    keywords = ", ".join(f"{name}={value}" for name, value in settings.items())
    if settings:
        own = keywords.replace("broadcast_buffers", setup.buffer_keyword)
        lines.append(f"+ model = DistributedDataParallel(model, ..., {own})")
    trainer += [f"ddp_{name}={value}" for name, value in settings.items()]
    lines.append(f"# Hugging Face Trainer: TrainingArguments({', '.join(trainer)})")
    if settings:
        lines.append(f"# Accelerate: Accelerator(kwargs_handlers=[DistributedDataParallelKwargs({keywords})])")
        lines.append(f"# Lightning: Trainer(strategy=DDPStrategy({keywords}))")
    else:
        lines.append("# Accelerate and Lightning leave checkpointing to the model, so edit it as above.")
    return "\n".join(lines)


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
    try:
        tree = ast.parse(statement)
    except SyntaxError:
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

    tree = Rewriter().visit(tree)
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
