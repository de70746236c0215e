"""Operators whose CUDA kernels take scratch memory. Run on the mock driver, this prints what each really allocates."""

import json
import os

import torch
import torch.nn.functional as F

IMAGES, TOKENS = (8, 32, 64, 64), (16, 512, 128)
SMALLEST_COMPARED = 128 * 1024
OPERATORS = {
    "unfold": (IMAGES, lambda x: F.unfold(x, 3, padding=1)),
    "fold": (IMAGES, lambda x: F.fold(x.flatten(2), (128, 128), 2, stride=2)),
    "manhattan distances": ((4, 256, 32), lambda x: torch.cdist(x, x, p=1)),
    "bilinear": ((2048, 64), lambda x: F.bilinear(x, x, x[:1024].view(16, 64, 64))),
    "upsampling a strided sequence": (TOKENS, lambda x: F.interpolate(x.mT, scale_factor=2)),
    "roll": (IMAGES, lambda x: x.roll((2, 2), (2, 3))),
    "softmax of strided rows": (IMAGES, lambda x: x.mT.softmax(-1)),
    "group norm of strided tokens": (TOKENS, lambda x: F.group_norm(x.mT, 8)),
}


def forward_and_backward(name):
    shape, operator = OPERATORS[name]
    scale = torch.ones(1, device="cuda", requires_grad=True)
    (2 * operator(torch.zeros(shape).cuda() * scale)).sum().backward()


def really_allocated(name):
    forward_and_backward(name)  # cuBLAS takes its workspaces once
    torch.cuda.memory._record_memory_history(context=None)
    forward_and_backward(name)
    events = torch.cuda.memory._snapshot()["device_traces"][0]
    torch.cuda.memory._record_memory_history(None)
    return [event["size"] for event in events if event["action"] == "alloc" and event["size"] >= SMALLEST_COMPARED]


if __name__ == "__main__":
    print(json.dumps({name: really_allocated(name) for name in OPERATORS}), flush=True)
    os._exit(0)  # autograd's CUDA thread sometimes aborts the process while Python shuts down
