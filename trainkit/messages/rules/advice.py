"""Fixes that several rules offer, each in the form that exists in the user's torch."""

from trainkit.messages.rules import versions
from trainkit.messages.rules.context import Context
from trainkit.report import Fix


def non_reentrant(context: Context) -> Fix:
    if not context.has(versions.USE_REENTRANT):
        return upgrade_torch(versions.USE_REENTRANT, "which adds non-reentrant checkpointing")
    edit = "- checkpoint(block, x)\n+ checkpoint(block, x, use_reentrant=False)"
    if "trainer" in context.clues:
        edit = 'TrainingArguments(..., gradient_checkpointing_kwargs={"use_reentrant": False})  # transformers 4.35+'
    needs = "" if context.torch else " It needs torch 1.11 or later."
    return Fix(
        "non-reentrant",
        summary="Pass `use_reentrant=False` at every checkpoint.",
        detail=f"The block then takes part in the one ordinary backward pass, and still saves its memory.{needs}",
        edit=edit,
    )


def find_unused(value: bool, context: Context) -> str:
    """The line that sets the flag, in the framework that wraps the model."""
    if "lightning" in context.clues:
        return f"Trainer(..., strategy=DDPStrategy(find_unused_parameters={value}))"
    if "trainer" in context.clues:
        return f"TrainingArguments(..., ddp_find_unused_parameters={value})"
    if "accelerate" in context.clues:
        return f"Accelerator(kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters={value})])"
    return f"DistributedDataParallel(model, find_unused_parameters={value})"


def upgrade_torch(release: versions.Version, why: str) -> Fix:
    return Fix("upgrade-torch", summary=f"Upgrade torch to {release[0]}.{release[1]} or later, {why}.")


def no_checkpoint() -> Fix:
    return Fix(
        "no-checkpoint",
        summary="Call the block directly, without a checkpoint.",
        detail="Its activations then stay in memory until the backward pass.",
    )


def ask_for_names(context: Context) -> str:
    """A sentence for DDP messages that give only a parameter's index."""
    if not context.has(versions.DEBUG_VARIABLE):
        return ""
    return "Run with `TORCH_DISTRIBUTED_DEBUG=INFO` to have the message name the parameter."


def sentences(*parts: str) -> str:
    return " ".join(filter(None, parts))


def listed(names: list[str], most: int = 3) -> str:
    shown = ", ".join(f"`{name}`" for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
