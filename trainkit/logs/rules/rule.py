"""The types of a rule and its result, and the fixes and sentences that several rules share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

from trainkit.logs.rules.context import DEBUG_VARIABLE, USE_REENTRANT, Context, Version
from trainkit.logs.rules.excerpts import Excerpt
from trainkit.report import Finding, Fix
from trainkit.report.catalog import remedy

MOST_NAMES = 3


class Severity(IntEnum):
    """How likely a message is to be the root cause. The lowest value is the most likely."""

    ERROR = 0
    SYMPTOM = 1  # a kill or a timeout, which another failure may have caused
    MENTION = 2  # the words of an error, outside any exception
    WARNING = 3
    HARMLESS = 4


@dataclass
class Judgement:
    finding: Finding
    severity: Severity = Severity.ERROR
    yields_to: tuple[str, ...] = ()  # a more precise message with one of these ids replaces this one
    rank: int | None = None  # as the message itself states it
    precedence: int = 0  # among messages with one id, the highest is reported


@dataclass(frozen=True)
class Rule:
    phrase: str
    judge: Callable[[Excerpt, Context], Judgement | None]  # None if the words mean something else here
    reach: int = field(default=3000, kw_only=True)  # the longest that the message can be, in characters
    is_notice: bool = field(default=False, kw_only=True)  # counts without an exception type before it
    is_common: bool = field(default=False, kw_only=True)  # jobs often catch it, or meet it while they are dying


def non_reentrant(context: Context) -> Fix:
    if not context.has(USE_REENTRANT):
        return upgrade_torch(USE_REENTRANT, "which adds non-reentrant checkpointing")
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


def upgrade_torch(release: Version, why: str) -> Fix:
    return Fix("upgrade-torch", summary=f"Upgrade torch to {release[0]}.{release[1]} or later, {why}.")


def ask_for_names(context: Context) -> str:
    """A sentence for DDP messages that give only a parameter's index."""
    if not context.has(DEBUG_VARIABLE):
        return ""
    return "Run with `TORCH_DISTRIBUTED_DEBUG=INFO` to get the parameter's name in the message."


def sentences(*parts: str) -> str:
    return " ".join(filter(None, parts))


def listed(names: list[str]) -> str:
    shown = ", ".join(f"`{name}`" for name in names[:MOST_NAMES])
    return shown if len(names) <= MOST_NAMES else f"{shown} and {len(names) - MOST_NAMES:,} more"
