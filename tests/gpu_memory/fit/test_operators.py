"""The tracer beside PyTorch's real CUDA dispatch, one operator at a time."""

import json

import pytest

from tests.gpu_memory.fit.operators import OPERATORS, SMALLEST_COMPARED, forward_and_backward
from trainkit.inject.patches import Patcher
from trainkit.inject.tracing.records import Allocation
from trainkit.inject.tracing.tracer import Tracer


def traced(name):
    tracer = Tracer(Allocation)
    trace = tracer.memory.trace
    with Patcher() as patcher:
        tracer.install(patcher)
        forward_and_backward(name)
        warmed_up = len(trace.events)
        forward_and_backward(name)
    sizes = [trace.allocations[event].size for event in trace.events[warmed_up:] if event >= 0]
    return [size for size in sizes if size >= SMALLEST_COMPARED]


@pytest.mark.mock_cuda
def test_operators_take_the_scratch_memory_that_cudas_kernels_take(mock_cuda):
    real = json.loads(mock_cuda("-m", "tests.gpu_memory.fit.operators").stdout)
    assert all(real.values())
    assert {name: traced(name) for name in OPERATORS} == real
