"""One rank of many. The others are never started, and are taken to hold what this one holds."""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainkit.inject import startup
from trainkit.inject.patches import Patcher
from trainkit.inject.tensors import map_tensors
from trainkit.inject.tracing.pretend import CUDA, META, always
from trainkit.inject.tracing.records import Trace, torchrun_variables
from trainkit.units import MiB

_FIRST_BUCKET, _BUCKET_MB, _BROADCAST_BUCKET = 1 * MiB, 25, 250 * MiB  # DistributedDataParallel's defaults
_start_group = dist.init_process_group


def be_the_only_rank(
    patcher: Patcher, trace: Trace, label_bucket: Callable[[Tensor], None], show_gpus: Callable[[int], None]
) -> None:
    """For every process of a job: launchers start rank 0 alone, and a rank that starts anyway leaves."""
    if os.environ.get("LOCAL_RANK", "0") not in ("0", "-1"):
        os._exit(0)
    show_gpus(max(int(os.environ.get("LOCAL_WORLD_SIZE", 1)), startup.gpus_of_the_job()))

    def join(backend: Any = None, init_method: Any = None, timeout: Any = None, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(("world_size", "rank"), args, strict=False)) | kwargs
        if given.get("rank", 0) > 0:
            os._exit(0)
        ranks = int(given["world_size"] if given.get("world_size", -1) > 0 else os.environ.get("WORLD_SIZE", 1))
        store = import_module("torch.testing._internal.distributed.fake_pg").FakeStore()
        _start_group("fake", store=store, rank=0, world_size=ranks)  # torch's fake group opens no socket
        trace.settings["cards"] = ranks
        trace.caveats |= {"nccl"} if ranks > 1 else set()

    def spawn(fn: Any, args: Any = (), nprocs: int = 1, *_: Any, **__: Any) -> Any:
        show_gpus(nprocs)
        fn(0, *args)
        return SimpleNamespace(join=always(True), processes=[], pids=list)

    def new_group(make: Callable[..., Any], ranks: Any = None, *_: Any, **__: Any) -> Any:
        return make(ranks)

    patcher.replace_everywhere(dist, "init_process_group", join)
    patcher.replace(torch._C, "_get_accelerator", lambda *_: torch.device("cuda"), optional=True)  # FSDP2's default
    patcher.wrap(dist, "new_group", new_group)
    for name in ("barrier", "monitored_barrier"):
        patcher.replace_everywhere(dist, name, always(None))
    patcher.replace(dist.ProcessGroup, "monitored_barrier", always(None), optional=True)
    patcher.replace_everywhere(dist, "is_nccl_available", lambda: True)
    patcher.replace_everywhere(torch.multiprocessing, "start_processes", spawn)
    patcher.after_import("torch.distributed.launcher.api", lambda api: patcher.replace(api, "launch_agent", _launch))
    # mmengine's ranks exchange their validation results through files, and the other ranks' files are never written.
    patcher.after_import(
        "mmengine.dist.dist", lambda found: patcher.replace(found, "collect_results_cpu", lambda own, *_, **__: own)
    )
    _stand_in_for_wrappers(patcher, trace, label_bucket)
    _without_meta(patcher, "_fully_shard._fsdp_param", "FSDPParam", "reset_sharded_param")
    _without_meta(patcher, "fully_sharded_data_parallel", "FullyShardedDataParallel", "__init__")


def _without_meta(patcher: Patcher, module: str, owner: str, method: str) -> None:
    """FSDP asks `is_meta` to learn whether weights are still to come."""
    native: Any = Tensor.is_meta

    def is_meta(tensor: Tensor) -> bool:
        is_fsdps = "fsdp" in sys._getframe(1).f_globals["__name__"]
        return tensor.device == META if is_fsdps else native.__get__(tensor)

    def told(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with Patcher() as meanwhile:
            meanwhile.replace(Tensor, "is_meta", property(is_meta))
            return run(*args, **kwargs)

    patcher.wrap_method(f"torch.distributed.fsdp.{module}", owner, method, told)


def _launch(config: Any, entrypoint: Any, args: list[Any], **_: Any) -> dict[int, Any]:
    """torchrun without its rendezvous, which may name other hosts."""
    os.environ.update(torchrun_variables(config.nproc_per_node, config.max_nodes))
    if callable(entrypoint):
        return {0: entrypoint(*args)}
    sys.exit(subprocess.call([entrypoint, *(str(word).replace("${local_rank}", "0") for word in args)]))


def _stand_in_for_wrappers(patcher: Patcher, trace: Trace, label_bucket: Callable[[Tensor], None]) -> None:
    def nothing(*_: Any, **__: Any) -> Any:
        return {}

    def wrap(self: Any, module: nn.Module, device_ids: Any = None, *_: Any, **keywords: Any) -> None:
        nn.Module.__init__(self)
        self.module, self.device_ids, self.process_group = module, device_ids, dist.group.WORLD
        self.device, self.device_type, self.output_device = CUDA, "cuda", device_ids and device_ids[0]
        self.require_backward_grad_sync = self.require_forward_param_sync = True
        self.find_unused_parameters, self.static_graph = keywords.get("find_unused_parameters", False), False
        self.reducer = SimpleNamespace(_rebuild_buckets=nothing, prepare_for_backward=nothing)
        if keywords.get("init_sync", True):
            _broadcast(module)
        self.buckets = Buckets(module, keywords, label_bucket)
        trace.settings["ddp"] = True
        trace.caveats.add("nccl")

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self, nn.DataParallel):
            trace.caveats |= {"data-parallel"} if len(self.device_ids) > 1 else set()
        elif torch.is_grad_enabled() and self.buckets:  # a copy, such as a moving average, has none
            self.buckets.rebuild()
        if self.device_ids:
            args, kwargs = map_tensors((args, kwargs), Tensor.cuda)
        return self.module(*args, **kwargs)

    replacements = {"__init__": wrap, "forward": forward, "join": lambda *_, **__: nullcontext()}
    replacements |= {"__getstate__": lambda self: vars(self) | {"process_group": None, "buckets": None}}
    replacements |= {"__setstate__": nn.Module.__setstate__}
    replacements |= dict.fromkeys(("register_comm_hook", "_set_static_graph", "_get_ddp_logging_data"), nothing)
    for name, replacement in replacements.items():
        patcher.replace(DistributedDataParallel, name, replacement)
    patcher.replace(nn.DataParallel, "forward", forward)
    patcher.replace(nn.SyncBatchNorm, "forward", nn.modules.batchnorm._BatchNorm.forward)


def _broadcast(model: nn.Module) -> None:
    """DDP starts by sending the weights in flat copies, two at a time."""
    in_flight: list[Tensor] = []
    weights = [tensor for tensor in (*model.parameters(), *model.buffers()) if not nn.parameter.is_lazy(tensor)]
    for group in _grouped(weights, _BROADCAST_BUCKET, _BROADCAST_BUCKET):
        del in_flight[:-1]
        in_flight.append(group[0].new_empty(sum(map(Tensor.numel, group)) if len(group) > 1 else 0))


def _grouped(tensors: list[Any], first_limit: float, limit: float) -> list[list[Tensor]]:
    found: list[list[Tensor]] = []
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        groups: list[list[Tensor]] = [[]]
        filled = 0
        for tensor in (tensor for tensor in tensors if tensor.dtype == dtype):
            if filled >= (first_limit if len(groups) == 1 else limit):
                groups, filled = [*groups, []], 0
            groups[-1].append(tensor)
            filled += tensor.nbytes
        found += groups
    return found


class Buckets:
    """The flat buffers in which DistributedDataParallel sums gradients, without the ranks or the communication."""

    def __init__(self, model: nn.Module, keywords: dict[str, Any], note: Callable[[Tensor], None]) -> None:
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._parameters = [parameter for parameter in self._parameters if not nn.parameter.is_lazy(parameter)]
        self._limit = (keywords.get("bucket_cap_mb") or _BUCKET_MB) * MiB
        self._first_limit = self._limit if keywords.get("bucket_cap_mb") else _FIRST_BUCKET
        self._note = note
        self._views: dict[int, Tensor] = {}
        self._rebuilds, self._has_reduced = not keywords.get("find_unused_parameters"), False
        self._as_views = keywords.get("gradient_as_bucket_view")
        if self._rebuilds:
            self._fill(self._parameters, float("inf"), float("inf"))
        else:
            self._fill(self._parameters, self._first_limit, self._limit)
        for parameter in self._parameters:
            parameter.register_post_accumulate_grad_hook(self._reduce)

    def rebuild(self) -> None:
        """Before its second forward pass, DDP regroups the gradients in the order in which they came."""
        if self._rebuilds and self._has_reduced:
            self._rebuilds = False
            self._fill(self._parameters[::-1], self._first_limit, self._limit)

    def _fill(self, parameters: list[nn.Parameter], first_limit: float, limit: float) -> None:
        self._views.clear()
        for group in _grouped(parameters, first_limit, limit):
            sizes = [parameter.numel() for parameter in group]
            bucket = group[0].new_empty(sum(sizes))
            self._note(bucket)
            self._views |= zip(map(id, group), bucket.split(sizes), strict=True)

    def _reduce(self, parameter: Any) -> None:
        self._has_reduced = True
        if self._as_views:
            view = self._views[id(parameter)].as_strided(parameter.shape, parameter.stride())
            parameter.grad = view.copy_(parameter.grad)
