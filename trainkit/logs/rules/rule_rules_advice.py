"""Fixes that several rules offer, each in the form that exists in the user's torch."""

from trainkit.logs.rules import context_rules_versions
from trainkit.logs.rules.context import Context
from trainkit.report import Fix
from trainkit.report.catalog_remedies import remedy

MOST_NAMES = 3


def non_reentrant(context: Context) -> Fix:
    if not context.has(context_rules_versions.USE_REENTRANT):
        return upgrade_torch(context_rules_versions.USE_REENTRANT, "which adds non-reentrant checkpointing")
    fix = remedy("non-reentrant")
    if "trainer" in context.clues:
        keyword = 'gradient_checkpointing_kwargs={"use_reentrant": False}'
        fix.edit = f"TrainingArguments(..., {keyword})  # transformers 4.35+"
    if not context.torch:
        fix.detail += " It needs torch 1.11 or later."
    return fix


def find_unused(value: bool, context: Context) -> str:
    """The line that sets the flag, in the framework that wraps the model."""
    if "lightning" in context.clues:
        return f"Trainer(..., strategy=DDPStrategy(find_unused_parameters={value}))"
    if "trainer" in context.clues:
        return f"TrainingArguments(..., ddp_find_unused_parameters={value})"
    if "accelerate" in context.clues:
        return f"Accelerator(kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters={value})])"
    return f"DistributedDataParallel(model, find_unused_parameters={value})"


def upgrade_torch(release: context_rules_versions.Version, why: str) -> Fix:
    return Fix("upgrade-torch", summary=f"Upgrade torch to {release[0]}.{release[1]} or later, {why}.")


def ask_for_names(context: Context) -> str:
    """A sentence for DDP messages that give only a parameter's index."""
    if not context.has(context_rules_versions.DEBUG_VARIABLE):
        return ""
    return "Run with `TORCH_DISTRIBUTED_DEBUG=INFO` to have the message name the parameter."


def sentences(*parts: str) -> str:
    return " ".join(filter(None, parts))


def listed(names: list[str]) -> str:
    shown = ", ".join(f"`{name}`" for name in names[:MOST_NAMES])
    return shown if len(names) <= MOST_NAMES else f"{shown} and {len(names) - MOST_NAMES:,} more"
