"""Turns off experiment trackers and uploads to the Hugging Face Hub. It runs on Python 3.7.

The network guard would refuse them, and end the job. Turned off, they let it run on.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainkit.observers.patches import Patcher, after_import

_SWITCHED_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "offline",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
}
_HUB_UPLOADS = ("create_commit", "upload_folder", "upload_large_folder", "create_tag", "create_branch")


def disable(patcher: Patcher, scratch: str) -> None:
    local = Path(scratch, "mlruns").as_uri()
    os.environ.update(_SWITCHED_OFF, MLFLOW_TRACKING_URI=local, MLFLOW_ALLOW_FILE_STORE="true")

    def disabled(init: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        run = init(*args, **{**kwargs, "mode": "disabled"})  # an argument would override the variable
        if isinstance(getattr(run, "dir", None), str):  # jobs save there, and this mode does not make it
            os.makedirs(run.dir, exist_ok=True)
        return run

    def keep_local(hub: Any) -> None:
        def create_repo(repo_id: str, **_: Any) -> Any:
            return hub.RepoUrl(repo_id if "/" in repo_id else f"trial/{repo_id}")

        patcher.replace_everywhere(hub, "create_repo", create_repo)
        patcher.replace(hub.HfApi, "create_repo", staticmethod(create_repo))
        for name in (name for name in _HUB_UPLOADS if hasattr(hub, name)):
            patcher.replace_everywhere(hub, name, _nothing)
            patcher.replace(hub.HfApi, name, _nothing)

    def local_client(init: Callable[..., None], client: Any, *_: Any, **__: Any) -> None:
        init(client, local, local)

    for name in ("wandb", "swanlab"):
        after_import(name, lambda module: patcher.wrap(module, "init", disabled))
        after_import(name, lambda module: patcher.replace(module, "login", _nothing))
    after_import("mlflow", lambda mlflow: patcher.wrap(mlflow, "set_tracking_uri", lambda use, *_, **__: use(local)))
    after_import("mlflow", lambda mlflow: patcher.wrap(mlflow.MlflowClient, "__init__", local_client))
    after_import("huggingface_hub.hf_api", keep_local)


def _nothing(*_: Any, **__: Any) -> None:
    return None
