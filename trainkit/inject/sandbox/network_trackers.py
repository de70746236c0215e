"""Turns off experiment trackers and uploads to the Hugging Face Hub. It runs on Python 3.7.

The network guard would refuse them, and end the job. Turned off, they let it run on.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from trainkit.inject.patches import Patcher, after_import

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
