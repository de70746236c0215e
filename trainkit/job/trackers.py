"""Keeps a trial from starting a run in an experiment tracker, or pushing to a hub. It runs on Python 3.7."""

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


def disable(patcher: Patcher, scratch: str) -> None:
    local = Path(scratch, "mlruns").as_uri()
    os.environ.update(_SWITCHED_OFF, MLFLOW_TRACKING_URI=local, MLFLOW_ALLOW_FILE_STORE="true")

    def disabled(init: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return init(*args, **{**kwargs, "mode": "disabled"})  # an argument would override the variable

    def keep_local(hub: Any) -> None:
        def create_repo(repo_id: str, **_: Any) -> Any:
            return hub.RepoUrl(repo_id if "/" in repo_id else f"trial/{repo_id}")

        patcher.replace_everywhere(hub, "create_repo", create_repo)
        patcher.replace(hub.HfApi, "create_repo", staticmethod(create_repo))
        patcher.replace_everywhere(hub, "create_commit", _nothing)
        patcher.replace(hub.HfApi, "create_commit", _nothing)

    for name in ("wandb", "swanlab"):
        after_import(name, lambda module: patcher.wrap(module, "init", disabled))
        after_import(name, lambda module: patcher.replace(module, "login", _nothing))
    after_import("mlflow", lambda mlflow: patcher.wrap(mlflow, "set_tracking_uri", lambda use, *_, **__: use(local)))
    after_import("huggingface_hub.hf_api", keep_local)


def _nothing(*_: Any, **__: Any) -> None:
    return None
