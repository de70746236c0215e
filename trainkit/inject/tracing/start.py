"""Puts the rest of a process under the tracer, as one rank on one GPU."""

from trainkit.inject import inside
from trainkit.inject.patches import Patcher
from trainkit.inject.tensors import is_building_a_module
from trainkit.inject.tracing import libraries
from trainkit.inject.tracing.one_rank import be_the_only_rank
from trainkit.inject.tracing.tracer import Tracer


def start_tracing(patcher: Patcher, tracer: Tracer) -> None:
    patcher.enter(tracer.tracing())
    patcher.replace(inside.link, "device", "cuda")
    tracer.setting_up = True
    be_the_only_rank(patcher, tracer.memory.trace, tracer.label_as_gradients, tracer.show_gpus)
    libraries.adapt(patcher, tracer)
    if not tracer.values.everything:
        tracer.makes_weights = is_building_a_module
        libraries.load_no_weights(patcher)
