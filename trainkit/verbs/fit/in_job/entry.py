"""The entry points of `fit`'s child processes. The caller imports this file, so torch is imported only inside them."""

import random
import sys
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

from trainkit.errors import require_dtype
from trainkit.observers import journal
from trainkit.verbs.fit.records import Settings


def survey(_: object) -> Any:
    return import_module(f"{__package__}.measuring").survey()


def run(shipped: dict[str, Any], task: str, settings: Settings, *args: Any) -> None:
    """Call `module.function` of this package, with the settings completed from what was shipped."""
    if "__source__" not in shipped:  # a source has had its chance to seed; every job must draw the same shapes
        random.setstate(shipped["random_state"])
        import_module("torch").manual_seed(0)
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed(0)
    backends = import_module("torch.backends")
    for name in settings.switched_off:
        if name == "cudnn":
            backends.cudnn.enabled = False
        else:
            getattr(backends.cuda, f"enable_{name}")(False)
    if settings.optimizer is None:
        settings = replace(settings, optimizer=shipped["optimizer"])
    if "AUTOCAST" in settings.from_source and shipped.get("AUTOCAST") is not None:
        settings = replace(settings, autocast=require_dtype("AUTOCAST", shipped["AUTOCAST"]))
    if "DDP" in settings.from_source and isinstance(shipped.get("DDP"), Mapping):  # it is also the class's usual alias
        settings = replace(settings, ddp=dict(shipped["DDP"]))
    journal.tell("loaded")
    module, function = task.split(".")
    getattr(import_module(f"{__package__}.{module}"), function)(shipped, settings, *args)
