"""Keeps a trial's Python from sending what it computes. It runs on Python 3.7.

Python libraries reach a server through `socket` and `ssl`. gloo, NCCL and torch's store do not, so they still work.
Experiment trackers and uploads to the Hugging Face Hub are turned off, because a refused connection would end the job.
"""

from __future__ import annotations

import errno
import os
import re
import socket
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from trainkit.inject.patches import Patcher, after_import, stand_in
from trainkit.inject.sandbox.settings import Sandbox, TrialEvent, tell

REFUSED = "trainkit refused this connection"
_INTERNET = (socket.AF_INET, socket.AF_INET6)
_THIS_MACHINE = re.compile(r"localhost|127\..*|0\.0\.0\.0|::1?|::ffff:127\..*|")
# The Hugging Face Hub lists files in answer to a POST, and starts a native upload with a GET.
_UPLOAD = re.compile(rb"(POST|PUT|PATCH|DELETE) (?!\S*/paths-info/)\S+ HTTP/|GET \S*/xet-write-token/")
_ANNOUNCED_SIZE = re.compile(rb"HTTP/1\.\d 20[06] .*?\ncontent-length: *(\d+)", re.IGNORECASE | re.DOTALL)
_HEADER_BYTES = 8192
_MOST_ATTEMPTS = 3


class NetworkGuard:
    """Before training begins, a job may download. Afterwards it reaches only the servers that it runs itself."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox, self._has_begun = sandbox, False
        self._refused: set[str] = set()
        self.attempts = 0  # that were refused since the last backward pass

    @property
    def is_closed(self) -> bool:
        self._has_begun = self._has_begun or bool(self._sandbox.recorded(TrialEvent.TRAINING))
        return self._has_begun and not self._sandbox.allow_network

    def install(self, patcher: Patcher) -> None:
        for name in ("connect", "connect_ex", "sendto"):
            patcher.wrap(socket.socket, name, self._connect)
        for name in ("send", "sendall", "sendmsg", "sendfile"):
            patcher.wrap(socket.socket, name, self._send, optional=True)
        for name in ("recv", "recv_into"):
            patcher.wrap(socket.socket, name, self._receive)
        patcher.wrap(socket.socket, "listen", self._listen)
        after_import("ssl", partial(self._wrap_ssl, patcher))

    def _wrap_ssl(self, patcher: Patcher, ssl: Any) -> None:
        for owner, name in ((ssl.SSLSocket, "send"), (ssl.SSLSocket, "write"), (ssl.SSLObject, "write")):
            patcher.wrap(owner, name, self._send)
        for owner in (ssl.SSLSocket, ssl.SSLObject):
            patcher.wrap(owner, "read", self._receive)

    def _connect(self, connect: Callable[..., Any], connection: Any, *args: Any) -> Any:
        # Connecting a UDP socket sends nothing, and is how a program learns its own address.
        sends = connection.type != socket.SOCK_DGRAM or len(args) > 1
        if connection.family in _INTERNET and sends and self.is_closed and not self._is_own(args[-1]):
            self._refuse(connection, args[-1], "training has begun")
        return connect(connection, *args)

    def _send(self, send: Callable[..., Any], connection: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(connection, "family", socket.AF_INET) in _INTERNET:
            is_upload = isinstance(data, (bytes, bytearray, memoryview)) and _UPLOAD.match(_start_of(data))
            if is_upload or self.is_closed:
                ends = _ends_of(connection)
                is_own = ends and (self._is_own(ends[0]) or self._is_own((ends[0][0], ends[1][1])))
                if not is_own and (self.is_closed or not self._sandbox.allow_network):
                    why = "training has begun" if self.is_closed else "it is not a download"
                    self._refuse(connection, ends[0] if ends else None, why)
        return send(connection, data, *args, **kwargs)

    def _receive(self, receive: Callable[..., Any], connection: Any, *args: Any, **kwargs: Any) -> Any:
        received = receive(connection, *args, **kwargs)
        if received and not self._has_begun:
            buffers = (each for each in (received, *args, *kwargs.values()) if not isinstance(each, int))
            response = _ANNOUNCED_SIZE.match(_start_of(next(buffers, b"")))
            if response:
                self._sandbox.record(TrialEvent.DOWNLOAD, response[1].decode())
        return received

    def _listen(self, listen: Callable[..., Any], server: Any, *args: Any) -> None:
        listen(server, *args)
        if server.family in _INTERNET:
            self._sandbox.record(TrialEvent.LISTENING, server.getsockname()[1])

    def _is_own(self, address: Any) -> bool:
        is_here = _THIS_MACHINE.fullmatch(str(address[0])) or address[0] == socket.gethostname()
        return bool(is_here) and str(address[1]) in self._sandbox.recorded(TrialEvent.LISTENING)

    def _refuse(self, connection: Any, address: Any, why: str) -> None:
        server = getattr(connection, "server_hostname", None) or (
            f"{address[0]}:{address[1]}" if address else "a server"
        )
        if server not in self._refused:
            self._refused.add(server)
            tell(refused_servers=(server,))
        with suppress(OSError):  # a client may ignore a failed send, and wait for the answer
            if isinstance(connection, socket.socket) and connection.type == socket.SOCK_STREAM:
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
        self.attempts += 1
        message = f"{REFUSED} to {server}, since {why}"
        if self.attempts > _MOST_ATTEMPTS:  # libraries would try again for minutes, but only after an OSError
            raise RuntimeError(message)
        raise ConnectionRefusedError(errno.ECONNREFUSED, message)


def keep_stores_on_loopback(patcher: Patcher, distributed: Any) -> None:
    """torch's store listens on every interface, whichever host it is given, and could find a real job on another."""
    real = distributed.TCPStore

    def store(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("host_name", "port", "world_size", "is_master", "timeout"), args), **kwargs)  # noqa: B905
        given["host_name"] = "127.0.0.1"
        if given.get("is_master") and "master_listen_fd" in real.__init__.__doc__:
            with suppress(OSError, AttributeError):  # the port is taken: torch then shares its own server, or says so
                server = socket.create_server(("127.0.0.1", given["port"]))
                given.update(port=server.getsockname()[1], master_listen_fd=server.detach())
        return real(**given)

    local = stand_in(real, store)
    local.__wrapped__ = real  # type: ignore[attr-defined]
    patcher.replace_everywhere(distributed, "TCPStore", local)


def _start_of(data: Any) -> bytes:
    return bytes(memoryview(data)[:_HEADER_BYTES])[:_HEADER_BYTES]


def _ends_of(connection: Any) -> tuple[Any, Any] | None:
    """The other end and our own. asyncio's TLS objects have no socket."""
    with suppress(OSError, AttributeError):
        return connection.getpeername(), connection.getsockname()
    return None


_SWITCHED_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "offline",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
}
TURNED_OFF = "trainkit has turned the experiment tracker off"
_MLFLOW_ADDRESS = "mlflow.tracking._tracking_service.utils"
_HUB_UPLOADS = ("create_commit", "upload_folder", "upload_large_folder", "create_tag", "create_branch")


def disable(patcher: Patcher, scratch: str) -> None:
    local = Path(scratch, "mlruns").as_uri()
    os.environ.update(_SWITCHED_OFF, MLFLOW_TRACKING_URI=local, MLFLOW_ALLOW_FILE_STORE="true")

    def disabled(init: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        run = init(*args, **{**kwargs, "mode": "disabled"})  # an argument would override the variable
        if isinstance(getattr(run, "dir", None), str):  # jobs save there, and this mode does not make it
            os.makedirs(run.dir, exist_ok=True)
        for owner in (run, sys.modules.get("wandb")) if hasattr(run, "use_artifact") else ():
            patcher.replace(owner, "use_artifact", _needs_tracker)
        return run

    def keep_local(hub: Any) -> None:
        def create_repo(repo_id: str, **_: Any) -> Any:
            return hub.RepoUrl(repo_id if "/" in repo_id else f"trial/{repo_id}")

        def upload(*_: Any, run_as_future: bool = False, **__: Any) -> Any:
            url, done = f"{create_repo('trial').url}/commit/0", Future()  # type: ignore[var-annotated]
            done.set_result(hub.CommitInfo(commit_url=url, commit_message="", commit_description="", oid="0"))
            return done if run_as_future else done.result()

        for name, replacement in {"create_repo": create_repo, **dict.fromkeys(_HUB_UPLOADS, upload)}.items():
            if hasattr(hub, name):
                patcher.replace_everywhere(hub, name, replacement)
                patcher.replace(hub.HfApi, name, staticmethod(replacement))

    def local_client(init: Callable[..., None], client: Any, *_: Any, **__: Any) -> None:
        init(client, local, local)

    for name in ("wandb", "swanlab"):
        after_import(name, lambda module: patcher.wrap(module, "init", disabled))
        after_import(name, lambda module: patcher.replace(module, "login", lambda *_, **__: None))
    after_import(_MLFLOW_ADDRESS, lambda module: patcher.replace_everywhere(module, "get_tracking_uri", lambda: local))
    after_import("mlflow", lambda mlflow: patcher.wrap(mlflow.MlflowClient, "__init__", local_client))
    after_import("huggingface_hub.hf_api", keep_local)


def _needs_tracker(*_: Any, **__: Any) -> None:
    raise RuntimeError(f"{TURNED_OFF}, so it cannot fetch an artifact")
