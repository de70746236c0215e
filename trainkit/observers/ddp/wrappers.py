"""What `step` receives as its model: real DDP, or a stand-in that leaves each rank's gradients alone."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainkit.errors import BadInput
from trainkit.observers.ddp.meetings import Meetings
from trainkit.observers.ddp.observer import Observer
from trainkit.observers.ddp.records import Settings
from trainkit.observers.ddp.tensors import saved_storages, tensors_in

_KEYWORDS = [name for name in inspect.signature(DistributedDataParallel).parameters if name != "module"]
_BUFFER_BROADCAST = "starts DDP's broadcast of the buffers"
BUFFER_KEYWORD = "forward_sync_buffers" if "forward_sync_buffers" in _KEYWORDS else "broadcast_buffers"


def ddp_keywords(given: Any, overrides: Mapping[str, bool], device: torch.device) -> dict[str, Any]:
    """The user's keywords with a trial's changes. The device is the rank's own, whatever they say."""
    if not isinstance(given, Mapping | None):
        raise BadInput(f"DDP must be a dict of DistributedDataParallel's keywords, not {type(given).__name__}")
    keywords = dict(given or {})
    if unknown := [name for name in keywords if name not in _KEYWORDS]:
        raise BadInput(f"DistributedDataParallel has no keyword {unknown[0]!r}. It takes {', '.join(_KEYWORDS)}.")
    for name, value in overrides.items():
        keywords[BUFFER_KEYWORD if name == "sync_buffers" else name] = value
    return keywords | {"device_ids": [device] if device.type == "cuda" else None, "output_device": None}


def settings_of(keywords: Mapping[str, Any]) -> Settings:
    switches = (keywords.get("forward_sync_buffers"), keywords.get("broadcast_buffers"), True)
    return Settings(
        find_unused_parameters=bool(keywords.get("find_unused_parameters")),
        static_graph=bool(keywords.get("static_graph")),
        sync_buffers=bool(next(switch for switch in switches if switch is not None)),
    )


def ignored_by_ddp(module: nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def real_ddp(module: nn.Module, keywords: dict[str, Any], observer: Observer, meetings: Meetings) -> Any:
    """DistributedDataParallel itself, which only tells us when it is called."""

    class Watched(DistributedDataParallel):
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            with observer.forwarding():
                if self.will_sync_module_buffers():
                    meetings.meet(_BUFFER_BROADCAST)
                output = super().forward(*args, **kwargs)
            if torch.is_grad_enabled() and self.require_backward_grad_sync:
                observer.returned(output)
            return output

    Watched.__name__ = DistributedDataParallel.__name__  # it appears in errors about the user's code
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return Watched(module, **keywords)


class StandIn(DistributedDataParallel):
    """Has DDP's attributes and its handling of buffers, and no reducer. Without `meetings` it is alone."""

    def __init__(self, module: nn.Module, keywords: dict[str, Any], observer: Observer, meetings: Meetings | None):
        nn.Module.__init__(self)
        self.module = module
        self.process_group = cast(Any, dist.group.WORLD)
        self.device = next(module.parameters()).device
        self.device_ids = keywords["device_ids"]
        self.require_backward_grad_sync = self.require_forward_param_sync = True
        self._observer = observer
        self._meetings = meetings if settings_of(keywords).sync_buffers else None
        self._pending: list[torch.Tensor] = []
        if meetings and keywords.get("init_sync", True):
            with_buffers = keywords.get("forward_sync_buffers") is not None or self._meetings
            for name, tensor in [*module.named_parameters(), *(module.named_buffers() if with_buffers else ())]:
                if name not in ignored_by_ddp(module):
                    tensor.detach().copy_(meetings.from_first_rank(tensor))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._observer.trace.forwards:
            self._pending = []
        with self._observer.forwarding():
            if self._meetings and self.require_forward_param_sync:
                self._take_first_ranks_buffers(self._meetings)
            output = self.module(*args, **kwargs)
        self._pending += [tensor for tensor in tensors_in(output) if tensor.requires_grad]
        self.require_forward_param_sync = torch.is_grad_enabled() and self.require_backward_grad_sync
        if self.require_forward_param_sync:
            self._observer.returned(output)
        return output

    def _take_first_ranks_buffers(self, meetings: Meetings) -> None:
        """As DDP does, except that a buffer which backward still needs is replaced and not overwritten."""
        ignored = ignored_by_ddp(self.module)
        buffers = {name: buffer for name, buffer in self.module.named_buffers() if name not in ignored}
        if not buffers:
            return
        meetings.meet(_BUFFER_BROADCAST)
        trace, needed = self._observer.trace, saved_storages(self._pending)
        for name, buffer in buffers.items():
            value = meetings.from_first_rank(buffer)
            if buffer.layout != torch.strided:
                continue
            exposed = buffer.untyped_storage().data_ptr() in needed
            if exposed:
                trace.exposed_buffers.append(name)
            if torch.equal(value, buffer):
                continue
            trace.buffers_differ = True
            if not exposed:
                buffer.data.copy_(value)
                continue
            owners = [
                (owner, key) for owner in self.module.modules() for key, b in owner._buffers.items() if b is buffer
            ]
            for owner, key in owners:
                owner._buffers[key] = value
            # In training, BatchNorm saves its running statistics and never reads them back.
            if not all(isinstance(owner, nn.modules.batchnorm._BatchNorm) and owner.training for owner, _ in owners):
                trace.overwritten_buffers.append(name)
