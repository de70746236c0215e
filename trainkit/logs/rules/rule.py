"""What a rule is given and what it answers.

Fixes that several rules offer, each in the form that exists in the user's torch.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

from trainkit.logs.rules import context as versions
from trainkit.logs.rules.context import Context
from trainkit.logs.rules.excerpts import Excerpt
from trainkit.report import Finding, Fix
from trainkit.report.catalog import remedy


class Severity(IntEnum):
    """How far a message can be taken for the root cause. Lower comes first."""

    ERROR = 0
    SYMPTOM = 1  # a kill or a timeout, which another failure may have brought on
    MENTION = 2  # the words of an error, outside any exception
    WARNING = 3
    HARMLESS = 4


@dataclass
class Judgement:
    finding: Finding
    severity: Severity = Severity.ERROR
    yields_to: tuple[str, ...] = ()  # a vague message gives way to a precise one with any of these ids
    rank: int | None = None  # as the message itself states it
    precedence: int = 0  # among messages with one id, the highest is reported


@dataclass(frozen=True)
class Rule:
    phrase: str
    judge: Callable[[Excerpt, Context], Judgement | None]  # None for a look-alike
    reach: int = field(default=3000, kw_only=True)  # how many characters the message may run to
    is_notice: bool = field(default=False, kw_only=True)  # counts without an exception type before it
    is_common: bool = field(default=False, kw_only=True)  # jobs often catch it, or meet it while they are dying


MOST_NAMES = 3


def non_reentrant(context: Context) -> Fix:
    if not context.has(versions.USE_REENTRANT):
        return upgrade_torch(versions.USE_REENTRANT, "which adds non-reentrant checkpointing")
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


def upgrade_torch(release: versions.Version, why: str) -> Fix:
    return Fix("upgrade-torch", summary=f"Upgrade torch to {release[0]}.{release[1]} or later, {why}.")


def ask_for_names(context: Context) -> str:
    """A sentence for DDP messages that give only a parameter's index."""
    if not context.has(versions.DEBUG_VARIABLE):
        return ""
    return "Run with `TORCH_DISTRIBUTED_DEBUG=INFO` to have the message name the parameter."


def sentences(*parts: str) -> str:
    return " ".join(filter(None, parts))


def listed(names: list[str]) -> str:
    shown = ", ".join(f"`{name}`" for name in names[:MOST_NAMES])
    return shown if len(names) <= MOST_NAMES else f"{shown} and {len(names) - MOST_NAMES:,} more"
