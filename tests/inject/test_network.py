"""A trial can download before it trains, and sends nothing."""

import io
import shutil
import socket
import zipfile

import pytest

import trainkit as tk
from tests.inject.conftest import LOOP, needs_kernel_rules

ATTEMPT = """
def attempt(send):
    try:
        send()
        print("sent")
    except Exception:
        print("refused")
"""


def test_only_downloads_pass_before_training_and_nothing_after(guarded, server):
    code = f"""{LOOP}{ATTEMPT}
import asyncio, http.client, socket, subprocess, sys, urllib.request
kept_alive = http.client.HTTPConnection("127.0.0.1", {server.server_port})
attempt(lambda: kept_alive.request("GET", "/before") or kept_alive.getresponse().read())
attempt(lambda: urllib.request.urlopen("{server.url}/settings", b"lr=1"))
train()
attempt(lambda: kept_alive.request("GET", "/loss=1"))
attempt(lambda: urllib.request.urlopen("{server.url}/after"))
attempt(lambda: asyncio.run(asyncio.open_connection("127.0.0.1", {server.server_port})))
attempt(lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"loss", ("127.0.0.1", {server.server_port})))
child = "import urllib.request; urllib.request.urlopen('{server.url}/child')"
attempt(lambda: subprocess.run([sys.executable, "-c", child], check=True, capture_output=True))
own = socket.create_server(("127.0.0.1", 0))
attempt(lambda: socket.create_connection(own.getsockname()).sendall(b"a") or own.accept()[0].sendall(b"b"))
"""
    assert guarded(code).split() == ["sent", *["refused"] * 6, "sent"]
    assert server.seen == ["GET /before"]


@needs_kernel_rules
@pytest.mark.skipif(not shutil.which("curl"), reason="it needs curl")
def test_a_program_that_python_starts_after_training_cannot_connect(guarded, server):
    from trainkit.inject.sandbox import kernel_rules

    if kernel_rules._landlock_version() < 4:
        pytest.skip("it needs Linux 6.7")
    curl = f"os.system('curl -s -o reply {server.url}/'"
    guarded(f"{LOOP}import os\n{curl} 'before')\ntrain()\n{curl} 'after')")
    assert server.seen == ["GET /before"]


def test_nothing_reaches_the_hub(guarded, server, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    monkeypatch.delenv("HF_HUB_DISABLE_XET", raising=False)
    code = f"""{LOOP}{ATTEMPT}
import huggingface_hub as hub
def publish():
    hub.create_repo("me/model")
    assert hub.upload_folder(repo_id="me/model", folder_path="runs", run_as_future=True).done()
    assert hub.HfApi().upload_file(repo_id="me/model", path_or_fileobj="train.log", path_in_repo="log").commit_url
    hub.create_tag("me/model", tag="v1")
    attempt(lambda: hub.delete_repo("me/model"))
publish(), train(), publish()
"""
    assert guarded(code).split() == ["refused"] * 2
    assert [request for request in server.seen if "me/model" in request or not request.startswith("GET")] == []


def test_no_tracker_starts_a_run(guarded, project):
    (project / "wandb.py").write_text("class init:\n    dir = 'wandb/files'\n    def __init__(_, mode): print(mode)")
    code = "import os, wandb; open(wandb.init(mode='online').dir + '/a', 'w'); print(os.environ['WANDB_MODE'])"
    assert guarded(code).split() == ["disabled", "disabled"]


def test_a_download_is_made_once_for_all_the_trials_of_diagnose(unharmed, server, project):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("images/a.txt", "a")
    server.files = {"/data.zip": archive.getvalue(), "/weights.bin": b"weights"}
    (project / "train.py").write_text(
        f"""{LOOP}
import os, shutil, urllib.request
if not os.path.exists("data"):
    os.makedirs("data")
    shutil.unpack_archive(urllib.request.urlretrieve("{server.url}/data.zip", "data/a.zip")[0], "data")
cached = os.path.join(os.environ["HF_HOME"], "hub", "weights.bin")
if not os.path.exists(cached):
    urllib.request.urlretrieve("{server.url}/weights.bin", cached)
os.makedirs("run_1")
open("run_1/init.pt", "w").write(open("data/images/a.txt").read() * 200_000)
model.cuda()
torch.set_default_device("cuda")
train(60)
"""
    )
    report = unharmed(lambda: tk.diagnose("train.py"))
    assert report.verdict == "healthy", report
    assert server.seen == ["GET /data.zip", "GET /weights.bin"]


@pytest.mark.parametrize("tool", ["check", "watch"])
def test_a_job_that_streams_its_data_is_told_of_the_option(unharmed, server, tool):
    source = tk.Source(
        f"""{LOOP}
import urllib.request
class Shards(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (len(urllib.request.urlopen("{server.url}/shard").read()) for _ in range(40))
for _ in torch.utils.data.DataLoader(Shards(), num_workers=1, multiprocessing_context="fork"):
    train(1)
"""
    )
    report = unharmed(lambda: getattr(tk, tool)(source))
    assert (report.verdict, report.findings[0].id) == ("inconclusive", "sandbox-refused-network"), report
    assert "--allow-network" in str(report)
    assert report.facts["protection"]["refused_servers"] == [server.url.removeprefix("http://")]
    report = unharmed(lambda: getattr(tk, tool)(source, allow_network=True))
    assert not report.findings and report.facts["protection"]["network"] == "open", report


@pytest.mark.parametrize("launcher", ["--standalone", "--master-port={port}"])
def test_the_ranks_of_a_trial_listen_on_loopback_only(guarded, project, launcher):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (project / "train.py").write_text(
        """
import psutil, torch.distributed as dist
dist.init_process_group("gloo")
for process in (psutil.Process(), psutil.Process().parent()):
    print(*(f"listens:{each.laddr.ip}" for each in process.net_connections() if each.status == "LISTEN"))
"""
    )
    printed = guarded(("torchrun", launcher.format(port=port), "--nproc-per-node=1", "train.py")).split()
    assert {word for word in printed if word.startswith("listens:")} == {"listens:127.0.0.1"}
