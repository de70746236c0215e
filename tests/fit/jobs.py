"""The recorded cases, and small jobs that the tests share."""

import json
import runpy
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import trainkit as tk
from trainkit.errors import require_dtype
from trainkit.verbs.fit.in_job.predicting import TracedJob
from trainkit.verbs.fit.records import Settings

CASES = Path(__file__).parent / "cases"
TRUTH = json.loads((CASES / "truth.json").read_text())
WIDTH, ROWS = 1024, 4096
WEIGHT_BYTES = 3 * 2 * (WIDTH * WIDTH + WIDTH) * 4


def trace_case(name):
    """Trace a case in this process, leaving torch's switches as they were."""
    with torch.backends.cudnn.flags(enabled=True):
        case = runpy.run_path(str(CASES / f"{name}.py"))
        return TracedJob(case).trace(Settings(autocast=require_dtype("AUTOCAST", case["AUTOCAST"])))


def make_model():
    blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)) for _ in range(3))
    return nn.Sequential(*blocks)


def make_batch():
    return torch.zeros(ROWS, WIDTH)


def step(model, batch):
    return F.l1_loss(model(batch), batch)


def trace(make_model=make_model, make_batch=make_batch, step=step, real_values=False, **settings):
    shipped = {"make_model": make_model, "make_batch": make_batch, "step": step}
    return TracedJob(shipped, real_values).trace(Settings(**settings))


def fit(make_model=make_model, make_batch=make_batch, step=step, **options):
    return tk.fit(make_model, make_batch, step, **{"measure": False} | options).wait()
