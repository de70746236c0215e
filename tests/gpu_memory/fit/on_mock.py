"""Run on the mock driver: prints the reports of several fits, and the peaks of real DistributedDataParallel."""

import json

import torch

import trainkit as tk
from tests.gpu_memory.fit.jobs import ROWS, WIDTH, make_batch, make_model, step


def few_rows():
    return torch.zeros(8, WIDTH)


def real_ddp(keywords):
    """One step only: before the second, DDP reads its buckets' order back from the device, which gives zeros here."""
    model = torch.nn.parallel.DistributedDataParallel(make_model().cuda(), init_sync=False, **keywords)
    optimizer = torch.optim.AdamW(model.parameters())
    step(model, few_rows().cuda()).backward()
    optimizer.step()
    return torch.cuda.max_memory_allocated()


def hungrier_when_real(model, batch):
    if batch.data_ptr():
        torch.empty(1 << 30, device="cuda")
    return step(model, batch)


def on_pointers(model, batch):
    assert batch.data_ptr()
    return step(model, batch)


def fit(make_batch=make_batch, step=step, **options):
    return tk.fit(make_model, make_batch, step, **{"search": False} | options).wait().to_dict()


if __name__ == "__main__":
    found = {
        "measured": fit(search=True, autocast=torch.bfloat16, checkpoint=True),
        "expandable": fit(conf="expandable_segments:True"),
        "no room": fit(gpu="80GiB", batch_size=30 * ROWS),
        "ran out": fit(step=hungrier_when_real),
        "ran out of a smaller card": fit(step=hungrier_when_real, gpu="80GiB"),
        "untraceable": fit(step=on_pointers),
    }
    for name, keywords in {"ddp": {}, "ddp views": {"gradient_as_bucket_view": True}}.items():
        found[name] = {
            "real": tk.launch(real_ddp, keywords, ranks=2).wait().results[0],
            "modelled": fit(few_rows, ddp=keywords, steps=1, measure=False),
        }
    print(json.dumps(found))
