"""One ordinary training script, and the edits that make it go wrong or only look so. The answers are model-labelled."""

from dataclasses import dataclass, field

PLAIN = """\
import os, time
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

dist.init_process_group("nccl")
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
torch.manual_seed(0)
data = TensorDataset(torch.randn(96, 8), torch.randn(96, 4))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=8, sampler=sampler, pin_memory=True)
net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 4)).cuda()
model = DDP(net, device_ids=[rank])
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for epoch in range(20):
    sampler.set_epoch(epoch)
    for index, (x, y) in enumerate(loader):
        loss = F.mse_loss(model(x.cuda()), y.to(rank))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    dist.barrier()
"""
LOSS = "loss = F.mse_loss(model(x.cuda()), y.to(rank))"
STEP = "optimizer.step()"
BARRIER = "    dist.barrier()\n"
LOADER = "DataLoader(data, batch_size=8, sampler=sampler, pin_memory=True)"
OPTIMIZER = "optimizer = torch.optim.Adam(model.parameters(), 1e-2)"
UNEVEN = {LOADER: "DataLoader(Subset(data, range(48 * rank, 48 + 32 * rank)), batch_size=8)"}
LONG = {"96": "9600"}
OWN_BUFFERS = {"device_ids=[rank]": "broadcast_buffers=False"}
GATHER = """z = model(x)
        parts = [torch.empty_like(z) for _ in range(2)]
        dist.all_gather(parts, z)
        parts[rank] = z
        everyone = torch.cat(parts)
        """
GAN = """critic = DDP(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)))
judging = torch.optim.Adam(critic.parameters())
"""
GAN_LOSS = """fake = model(x)
        judging.zero_grad()
        F.softplus(-critic(y)).mean().backward()
        F.softplus(critic(fake.detach())).mean().backward()
        judging.step()
        loss = F.softplus(-critic(fake)).mean()"""


@dataclass
class Variant:
    edits: dict[str, str]
    cause: str | None = None
    route: str | None = None
    at: str = ""  # part of a line that it must point at
    works: set[str] = field(default_factory=set)
    says: str = ""

    @property
    def text(self):
        text = PLAIN
        for old, new in self.edits.items():
            assert old in text, old
            text = text.replace(old, new)
        return text


HEALTHY = {
    "placeholder data": Variant({LOADER: "DataLoader([data[0]] * 64, 8)"}),
    "as it is": Variant({}, says="through the end of an epoch"),
    "a long epoch": Variant(LONG, says="skipping some batches"),
    "accumulation, clipping and a scaler": Variant(
        {
            **LONG,
            OPTIMIZER: f"{OPTIMIZER}\nscaler = torch.amp.GradScaler('cuda')",
            LOSS: f"model.require_backward_grad_sync = index % 3 == 2\n        with torch.autocast('cuda'): {LOSS}",
            "optimizer.zero_grad()\n        loss.backward()": "scaler.scale(loss).backward()",
            STEP: "if index % 3 == 2: nn.utils.clip_grad_norm_(net.parameters(), 0.1); scaler.step(optimizer); "
            "scaler.update(); optimizer.zero_grad()",
        }
    ),
    "a GAN with two wrappers": Variant({OPTIMIZER: GAN + OPTIMIZER, LOSS: GAN_LOSS}),
    "validation on one rank, around the wrapper": Variant(
        {BARRIER: "    if rank == 0:\n        with torch.no_grad(): model.module(data.tensors[0])\n" + BARRIER}
    ),
    "a batch that every rank skips": Variant({LOSS: f"if index == 2: continue\n        {LOSS}"}),
    "uneven loaders cut to the shortest": Variant(UNEVEN | {LOSS: f"if index == 4: break\n        {LOSS}"}),
    "uneven loaders under Join": Variant(
        UNEVEN | {"    for index, (x, y)": "    with model.join():\n      for index, (x, y)"}, says="under `Join`"
    ),
    "one rank is slow": Variant({LOSS: f"time.sleep(4 * (epoch == index == rank == 0))\n        {LOSS}"}),
    "each rank takes its slice of one batch": Variant(
        {LOADER: "DataLoader(data, batch_size=16)", LOSS: "loss = F.mse_loss(model(x[rank::2]), y[rank::2])"}
    ),
    "a gathered loss over the whole batch": Variant(
        {LOSS: GATHER + "loss = (everyone @ everyone.T).logsumexp(1).mean()"}, says="by 0.5"
    ),
    "a loss that is reduced for the log": Variant({STEP: f"{STEP}; dist.all_reduce(loss)"}),
    "a loss without a gradient": Variant({LOSS: "loss = 0 * model(x).sum()"}, says="Every gradient was zero"),
    "spectral norm from a random start": Variant(
        {"torch.manual_seed(0)": "", "nn.Linear(16, 4)": "nn.utils.spectral_norm(nn.Linear(16, 4))"} | OWN_BUFFERS
    ),
    "a script of three steps": Variant({"range(20)": "range(1)", "96": "48"}, says="to the end of the script"),
    "FSDP": Variant(
        {"DDP(net, device_ids=[rank])": "__import__('torch.distributed.fsdp').distributed.fsdp.fully_shard(net)"},
        says="every gradient was correct",
    ),
    "parameters that are swapped as they move, as under FSDP2": Variant(
        {"model = DDP": "torch.__future__.set_swap_module_params_on_conversion(True); net.float()\nmodel = DDP"}
    ),
}

FAULTY = {
    "uneven loaders": Variant(UNEVEN, "ddp-rank-mismatch", "uneven-batches", "dist.barrier()", {"join"}),
    "uneven loaders, and no barrier": Variant(UNEVEN | {BARRIER: ""}, "ddp-rank-mismatch", works={"join"}),
    "a late batch that one rank skips": Variant(
        LONG | {LOSS: f"if index == 5 and rank == 1: continue\n        {LOSS}"},
        "ddp-rank-mismatch",
        "skipped-step",
        works={"join"},
    ),
    "validation on one rank, through the wrapper": Variant(
        LONG | {BARRIER: "    if rank == 0:\n        with torch.no_grad(): model(data.tensors[0])\n" + BARRIER},
        "ddp-rank-mismatch",
        "validation-through-wrapper",
        "model(data.tensors[0])",
        {"no-buffer-sync"},
    ),
    "a loss that one rank reduces every fifty steps": Variant(
        LONG | {STEP: f"{STEP}\n        if index % 50 == 49 and rank == 0: dist.all_reduce(loss)"},
        "ddp-rank-mismatch",
        at="dist.all_reduce",
    ),
    "a skipped step in a loop that is too long to finish": Variant(
        {"range(20)": "range(10**7)", "enumerate(loader)": "[(0, (torch.randn(8, 8) + rank, torch.randn(8, 4)))]"}
        | {LOSS: f"if (epoch, rank) == (3, 1): continue\n        {LOSS}", BARRIER: ""},
        "ddp-rank-mismatch",
        "ahead",
        "for epoch",
    ),
    "a layer unfrozen in the second epoch": Variant(
        LONG
        | {"model = DDP": "net[0].requires_grad_(False)\nmodel = DDP", BARRIER: "    net[0].requires_grad_(True)\n"}
        | {"Adam(model.parameters()": "Adam(net.parameters()"},
        "ddp-unsynced-grads",
        at="nn.Linear(8, 16)",
    ),
    "a message that is never sent": Variant(
        {BARRIER: "    dist.recv(torch.zeros(1), 1 - rank)\n"}, "ddp-rank-mismatch", at="dist.recv"
    ),
    "a layer that one rank leaves out, before a logged loss": Variant(
        {
            "nn.Tanh()": "type('Maybe', (nn.PReLU,), {'forward': lambda s, x: x if rank else F.prelu(x, s.weight)})()",
            STEP: f"dist.all_reduce(loss.detach()); {STEP}",
        },
        "ddp-unused-params",
        works={"find-unused-on", "static-graph"},
    ),
    "no sampler": Variant(
        {LOADER: "DataLoader(data, 8, shuffle=True)"},
        "ddp-same-data",
        at="DataLoader(data",
        works={"distributed-sampler"},
    ),
    "one seed, and no loader": Variant(
        {"enumerate(loader)": "enumerate((torch.randn(8, 8), torch.randn(8, 4)) for _ in range(9))"}, "ddp-same-data"
    ),
    "one seed, and a rank that also draws for validation": Variant(
        {
            "enumerate(loader)": "enumerate((torch.randn(8, 8), torch.randn(8, 4)) for _ in range(9))",
            STEP: f"{STEP}; torch.randn(100 * rank)",
        },
        "ddp-same-data",
    ),
    "a bypass that zero gradients would hide": Variant(
        {LOSS: "loss = 0 * model.module(x).sum()"}, "ddp-unsynced-grads", at="model.module"
    ),
    "a temperature outside the wrapper": Variant(
        {
            OPTIMIZER: "scale = nn.Parameter(torch.ones(()))\n"
            "optimizer = torch.optim.SGD([*net.parameters(), scale], .1)",
            "model(x.cuda())": "model(x) * scale",
        },
        "ddp-unsynced-grads",
        at="scale = nn.Parameter",
    ),
    "a local loss over gathered features": Variant(
        {LOSS: GATHER + "loss = F.cross_entropy(z @ everyone.T, torch.arange(8) + 8 * rank)"},
        "ddp-gather-gradient",
        at="dist.all_gather",
        works={"gather-with-grad"},
    ),
    "weights loaded on one rank after wrapping": Variant(
        {OPTIMIZER: f"if rank == 0: nn.init.zeros_(net[3].bias)\n{OPTIMIZER}"}, "ddp-state-drift", "at-start"
    ),
    "a scheduler that steps on one rank": Variant(
        {BARRIER: "    if rank == 0: optimizer.param_groups[0]['lr'] /= 2\n" + BARRIER}, "ddp-state-drift", "updates"
    ),
    "a step that one rank leaves out": Variant(
        {STEP: f"if (index, rank) != (2, 1): {STEP}"}, "ddp-state-drift", "skipped-optimizer-step", STEP
    ),
    "an error of its own": Variant({"y.to(rank)": "y[:, :3]"}, "user-error", at="F.mse_loss"),
}
