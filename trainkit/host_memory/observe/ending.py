"""Shortens a script's loops so that it reaches its end. This shows whether an edit breaks the code after training."""

from collections.abc import Callable, Iterator
from typing import Any

from trainkit.inject.clock import Clock, Epoch, Listener, on_optimizer
from trainkit.inject.patches import Patcher
from trainkit.inject.skipping import Count, Counters, Skipper, hand_out, range_for

_ITERATIONS = 3  # of each loop that trains
_PASSES_OF_A_WHILE_LOOP = 64
_MOST_EPOCHS = 2


class QuickEnding(Listener):
    def __init__(self, patcher: Patcher) -> None:
        self._clock, self._counters = Clock(patcher, self), Counters()
        self._skipper, our_range = Skipper(patcher, self._clock), range_for(self._run_range, lambda: False)

        def fit(run: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
            trainer.fit_loop.max_epochs = min(trainer.max_epochs or _MOST_EPOCHS, _MOST_EPOCHS)
            return run(trainer, *args, **kwargs)

        def step_ended(decide: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            control = decide(*args, **kwargs)
            control.should_training_stop |= self._clock.steps >= _ITERATIONS
            return control

        on_optimizer(patcher, lambda _: hand_out(our_range))
        patcher.wrap_method("transformers.trainer_callback", "DefaultFlowCallback", "on_step_end", step_ended)
        for package in ("lightning.pytorch", "pytorch_lightning"):
            patcher.wrap_method(f"{package}.trainer.trainer", "Trainer", "fit", fit)
        Count.is_over = staticmethod(lambda: self._clock.backwards > _PASSES_OF_A_WHILE_LOOP)
        self._batches = 0

    def _run_range(self, _: tuple[str, int], numbers: range) -> Iterator[int]:
        start = self._clock.backwards + self._batches
        for index, number in enumerate(numbers):
            if index >= _ITERATIONS and self._clock.backwards + self._batches > start:
                yield numbers[-1]
                return
            yield number

    def batch_drawn(self, epoch: Epoch, batch: Any) -> None:
        self._batches += 1
        if epoch.drawn == _ITERATIONS and (batches := self._skipper.skippable(epoch)):
            self._skipper.skip(epoch, batches)

    def backward(self, run: Callable[[], None], roots: list[Any]) -> None:
        run()
        if self._clock.backwards >= _PASSES_OF_A_WHILE_LOOP:
            self._counters.update()
