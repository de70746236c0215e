import pytest

from tools.kernel import start_kernel

PRELUDE = """
import os, sys, time
import psutil, torch, torch.distributed as dist
import trainkit as tk

def until(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)

def refusal(call):
    try:
        call()
    except tk.BadInput as error:
        return str(error)
    raise AssertionError("it was accepted")
"""


@pytest.fixture(scope="session")
def shared_kernel(tmp_path_factory):
    with start_kernel(tmp_path_factory.mktemp("k")) as kernel:
        kernel.run(PRELUDE)
        yield kernel


@pytest.fixture
def kernel(shared_kernel):
    """Whatever a test does to it, the kernel must be able to launch again, and be left with only its idle server."""
    yield shared_kernel
    shared_kernel.run("""
assert tk.launch(dist.get_rank, ranks=2).wait().results == [0, 1]
until(lambda: len(psutil.Process().children(recursive=True)) <= 2)  # the server and its spare supervisor
""")
