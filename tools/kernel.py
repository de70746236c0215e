"""A real IPython kernel."""

import os
import time
from contextlib import contextmanager, suppress

import psutil

# A cell that defines a job that is hard to end. It needs CONTEXT, its worker's start method.
BUSY = """
def busy():
    import signal, subprocess, sys, time, torch
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(1000)"], start_new_session=True)
    for batch in torch.utils.data.DataLoader(torch.ones(10**6, 2), num_workers=1, multiprocessing_context=CONTEXT):
        open("busy", "w").close()
        time.sleep(0.05)
"""


class CellFailed(AssertionError):
    pass


class Kernel:
    def __init__(self, manager, client, folder):
        self.manager, self.client, self.folder = manager, client, folder
        self.messages = []

    @property
    def pid(self):
        return self.manager.provisioner.pid

    def run(self, code):
        """Run a cell, and return what it printed. Its assertions are the test's."""
        self.messages = []
        reply = self.client.execute_interactive(
            code, output_hook=self.messages.append, stop_on_error=False, timeout=200
        )["content"]
        if reply["status"] != "ok":
            raise CellFailed(f"{reply.get('ename')}: {reply.get('evalue')}\n" + "\n".join(reply.get("traceback", [])))
        return "".join(m["content"]["text"] for m in self.messages if m["msg_type"] == "stream")

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)


@contextmanager
def start_kernel(folder):
    from jupyter_client.manager import start_new_kernel

    (folder / "tmp").mkdir()
    manager, client = start_new_kernel(cwd=str(folder), env=os.environ | {"TMPDIR": str(folder / "tmp")})
    try:
        yield Kernel(manager, client, folder)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
