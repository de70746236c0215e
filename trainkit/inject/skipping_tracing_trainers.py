"""Trainer, Lightning and Accelerate keep their counters to themselves, so each is told directly what is due."""

import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from trainkit.inject.loop.options import PASSES_THAT_DIFFER
from trainkit.inject.patches import Patcher
from trainkit.inject.skipping import Pace
from trainkit.inject.tracing.tracer import Tracer


def hurry(patcher: Patcher, pace: Pace, tracer: Tracer, prefetches: Callable[[int], None]) -> None:
    """`prefetches` is told how many more batches would be on the card, had the accumulation not been cut."""

    def train(run: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        passes = trainer.args.gradient_accumulation_steps
        trainer.args.gradient_accumulation_steps = min(passes, PASSES_THAT_DIFFER)
        prefetches(max(0, passes - PASSES_THAT_DIFFER))
        return run(trainer, *args, **kwargs)

    def step_ended(decide: Callable[..., Any], callback: Any, args: Any, state: Any, control: Any, **more: Any) -> Any:
        control = decide(callback, args, state, control, **more)
        evaluates = getattr(args, "eval_strategy", None) or args.evaluation_strategy
        if pace.leaving and not pace.has_validated:
            control.should_evaluate, control.should_training_stop = evaluates != "no", evaluates == "no"
        return control

    def synchronise(decide: Callable[..., None], accelerator: Any, *args: Any, **kwargs: Any) -> None:
        if pace.passes_in_step + 1 >= PASSES_THAT_DIFFER:
            accelerator.step = accelerator.gradient_state.num_steps - 1
        decide(accelerator, *args, **kwargs)

    patcher.wrap_method("transformers.trainer", "Trainer", "train", train)
    patcher.wrap_method("transformers.trainer", "Trainer", "_save_checkpoint", _nothing)
    patcher.wrap_method("transformers.trainer", "Trainer", "save_model", _nothing)
    patcher.wrap_method("transformers.trainer_callback", "DefaultFlowCallback", "on_step_end", step_ended)
    patcher.wrap_method("accelerate.accelerator", "Accelerator", "_do_sync", synchronise)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        patcher.wrap_method(f"{package}.trainer.trainer", "Trainer", "fit", _fit)
        patcher.wrap_method(f"{package}.trainer.trainer", "Trainer", "__init__", partial(_show_cards, tracer))
        patcher.wrap_method(
            f"{package}.loops.training_epoch_loop", "_TrainingEpochLoop", "_should_check_val_fx", partial(_due, pace)
        )
    for package in ("lightning.fabric", "lightning_fabric"):
        patcher.wrap_method(f"{package}.fabric", "Fabric", "__init__", partial(_show_cards, tracer))
    for package in ("lightning.pytorch", "pytorch_lightning", "lightning.fabric", "lightning_fabric"):
        launchers = f"{package}.strategies.launchers.subprocess_script"
        patcher.wrap_method(launchers, "_SubprocessScriptLauncher", "_call_children_scripts", _start_no_ranks)


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _fit(fit: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    trainer.accumulate_grad_batches = min(trainer.accumulate_grad_batches, PASSES_THAT_DIFFER)
    return fit(trainer, *args, **kwargs)


def _due(pace: Pace, decide: Callable[..., bool], loop: Any, *args: Any, **kwargs: Any) -> bool:
    if pace.leaving and not pace.has_validated:
        loop.trainer.should_stop |= not loop.trainer.enable_validation
        return loop.trainer.enable_validation
    return decide(loop, *args, **kwargs)


def _show_cards(tracer: Tracer, init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """As many as `devices` asks for: 4, "4", [0, 1, 2, 3] or "0,1,2,3"."""
    devices = str(kwargs.get("devices"))
    indices = [int(word) for word in re.findall(r"(?<!-)\d+", devices)]
    tracer.show_gpus(int(devices) if devices.isdigit() else max(indices, default=0) + 1)
    init(*args, **kwargs)


def _start_no_ranks(_: Any, launcher: Any) -> None:
    os.environ.update(LOCAL_RANK="0", WORLD_SIZE=str(launcher.num_processes * launcher.num_nodes))
