"""Two torchrun agents on loopback stand for two nodes."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gradients.scripts import FAULTY

pytestmark = pytest.mark.slow

CASES = Path(__file__).with_name("cases")


def two_nodes(tmp_path, file, workers, rendezvous):
    """Each agent's exit status and standard output."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    agents = []
    try:
        for node in range(2):
            meeting = {
                "static": [f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}"],
                "c10d": ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"],
            }[rendezvous]
            torchrun = [
                sys.executable,
                "-m",
                "torch.distributed.run",
                "--nnodes=2",
                f"--nproc-per-node={workers[node]}",
            ]
            check = ["-m", "trainkit", "check", str(file), "--json", "--steps=3", "--device=cpu"]
            with open(tmp_path / f"{node}.out", "w") as out, open(tmp_path / f"{node}.err", "w") as err:
                agents.append(subprocess.Popen([*torchrun, *meeting, *check], stdout=out, stderr=err))
        statuses = [agent.wait(300) for agent in agents]
    finally:
        for agent in agents:
            agent.terminate()
    outputs = [(tmp_path / f"{node}.out").read_text() for node in range(2)]
    assert sum(map(bool, outputs)) == 1, [(tmp_path / f"{node}.err").read_text()[-3000:] for node in range(2)]
    return statuses, json.loads("".join(outputs))


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    if sys.platform == "linux":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def test_a_fault_across_nodes_gives_one_report_with_fixes_that_were_run_there(tmp_path):
    statuses, report = two_nodes(tmp_path, CASES / "silent_repeat.py", (2, 1), "static")
    assert all(statuses)
    assert (report["verdict"], report["facts"]["ranks"]) == ("faulty", 3)
    cause = report["findings"][0]
    assert (cause["id"], cause["fixes"][0]["id"]) == ("ddp-ready-twice", "non-reentrant")
    assert {fix["id"]: fix["outcome"] for fix in cause["fixes"]} == {
        "non-reentrant": "works",
        "no-checkpoint": "works",
        "static-graph": "works",
        "find-unused-on": "fails",
    }


def test_a_healthy_model_lets_every_agent_succeed(tmp_path):
    statuses, report = two_nodes(tmp_path, CASES / "healthy_dropout_batchnorm.py", (1, 1), "c10d")
    assert (statuses, report["verdict"], report["facts"]["ranks"]) == ([0, 0], "healthy", 2)


@pytest.mark.parametrize("name", ["uneven loaders", "a message that is never sent"])
def test_a_script_that_hangs_across_nodes(name, tmp_path):
    (tmp_path / "train.py").write_text(FAULTY[name].text.replace("LOCAL_RANK", "RANK"))
    statuses, report = two_nodes(tmp_path, tmp_path / "train.py", (1, 1), "static")
    cause = report["findings"][0]
    assert all(statuses) and cause["id"] == "ddp-rank-mismatch", report
    assert {fix["id"] for fix in cause["fixes"] if fix["outcome"] == "works"} == FAULTY[name].works
