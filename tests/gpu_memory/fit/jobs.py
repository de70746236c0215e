"""The recorded cases, and small jobs that the tests share."""

import atexit
import json
import os
import runpy
from dataclasses import fields
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

import trainkit as tk
from trainkit.gpu_memory.fit.records import FitPlan, Settings
from trainkit.inject import journal
from trainkit.inject.loop.options import TrainingOptions
from trainkit.inject.loop.training import Training
from trainkit.inject.patches import Patcher

CASES = Path(__file__).parent / "cases"
TRUTH = json.loads((CASES / "truth.json").read_text())
WIDTH, ROWS = 1024, 4096
WEIGHT_BYTES = 3 * 2 * (WIDTH * WIDTH + WIDTH) * 4


class Ended(BaseException):
    pass


def trace_job(job, real_values=False, **options):
    """Trace the built-in script in this process, and leave torch as it was. `Ended` holds an obstacle."""
    told = {}
    names = {field.name for field in fields(Settings)}
    loop = TrainingOptions(**{name: value for name, value in options.items() if name not in names})
    settings = Settings(loop=loop, **{name: value for name, value in options.items() if name in names})

    def end(kind, payload=None):
        raise Ended(payload)

    with Patcher() as patcher, torch.backends.cudnn.flags(enabled=True, benchmark=torch.backends.cudnn.benchmark):
        patcher.enter(mock.patch.dict(os.environ, WORLD_SIZE=str(settings.cards)))
        patcher.replace(journal, "tell", lambda kind, payload=None: told.update({kind: payload}))
        patcher.replace(journal, "wait_to_be_ended", end)
        patcher.replace(atexit, "register", id)
        FitPlan(settings, "values" if real_values else "shapes").observe(patcher)
        try:
            Training(job() if callable(job) else job, loop).run()
        except Ended as ended:
            if ended.args[0]:
                raise
        finally:
            if torch.distributed.is_initialized():
                torch.distributed.destroy_process_group()
    return told["trace"]


def trace_case(name):
    return trace_job(lambda: runpy.run_path(str(CASES / f"{name}.py")))


def make_model():
    blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)) for _ in range(3))
    return nn.Sequential(*blocks)


def make_batch():
    return torch.zeros(ROWS, WIDTH)


def step(model, batch):
    return F.l1_loss(model(batch), batch)


def trace(make_model=make_model, make_batch=make_batch, step=step, real_values=False, **settings):
    return trace_job({"make_model": make_model, "make_batch": make_batch, "step": step}, real_values, **settings)


def fit(make_model=make_model, make_batch=make_batch, step=step, **options):
    return tk.fit(make_model, make_batch, step, **{"measure": False} | options).wait()


def left_out(report):
    """What a healthy report did not check, except for the kernels of the installed torch."""
    assert report.verdict == "healthy"
    return [part for part in report.questions[0].left_out if "those of torch" not in part]
