"""Puts the rest of a process under the tracer, as one rank on one GPU, with its checkpoints and model libraries."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any
from unittest.mock import Mock

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from trainkit.inject import inside
from trainkit.inject.frames import is_user_file, user_site
from trainkit.inject.patches import Patcher, stand_in
from trainkit.inject.tensors import is_building_a_module, map_tensors, tensors_in
from trainkit.inject.tracing.one_rank import be_the_only_rank
from trainkit.inject.tracing.pretend import HOST, always, is_gpu
from trainkit.inject.tracing.tracer import Tracer
from trainkit.units import MiB

_CONTEXT = 512 * MiB  # assumed


def start_tracing(patcher: Patcher, tracer: Tracer) -> None:
    tracer.install(patcher)
    patcher.replace(inside.link, "device", "cuda")
    tracer.setting_up = True
    be_the_only_rank(patcher, tracer.memory.trace, tracer.label_as_gradients, tracer.show_gpus)
    _adapt_torch(patcher, tracer)
    if not tracer.values.everything:
        tracer.makes_weights = is_building_a_module
        _load_no_weights(patcher)


def _load_no_weights(patcher: Patcher) -> None:
    def transformers(module: Any) -> None:
        patcher.replace(module.PreTrainedModel, "from_pretrained", classmethod(_from_config))
        patcher.replace(module.PreTrainedModel, "save_pretrained", always(None))

    def bitsandbytes(module: Any) -> None:
        # Paged state moves to the host only once the GPU is full, so it is counted as on the GPU.
        patcher.replace(
            module, "get_paged", lambda *shape, dtype, device: torch.zeros(shape, dtype=dtype, device=device)
        )

    patcher.after_import("transformers.modeling_utils", transformers)
    patcher.after_import("bitsandbytes.functional", bitsandbytes)


def _destination(map_location: Any, home: str) -> Any:
    """Where `torch.load` puts a storage that was saved on the device `home`."""
    if callable(map_location):
        moved = map_location(storage := Mock(), home)
        return home if moved is None else "cpu" if moved in (storage, storage.cpu()) else "cuda"
    if isinstance(map_location, dict):
        return map_location.get(home, home)
    return home if map_location is None else map_location


def _adapt_torch(patcher: Patcher, tracer: Tracer) -> None:
    """Saving, loading, compiling and naming devices."""

    def compiled(compile: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if is_user_file(sys._getframe(2).f_code.co_filename):
            tracer.memory.trace.caveats.add("compile")
        return compile(*args, **kwargs)

    def save(native: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with _disable_current_modes(), tracer.hidden(), suppress(Exception):  # the file is thrown away in any case
            native(*args, **kwargs)

    def load(native: Callable[..., Any], f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        homes = set()

        def on_host(storage: Any, home: str) -> Any:
            homes.add(home)
            return storage

        with _disable_current_modes(), tracer.hidden():
            loaded = native(f, on_host, *args, **kwargs)
        tensors = [*loaded.state_dict().values()] if isinstance(loaded, nn.Module) else tensors_in(loaded)
        for blank in (tensor for tensor in tensors if tensor.is_meta):  # saved earlier in this trace
            homes.add("cuda")
            tracer.memory.put(blank, HOST)
        if not any(map(is_gpu, (_destination(map_location, home) for home in homes))):
            return loaded
        if isinstance(loaded, nn.Module):
            return loaded.cuda()
        loaded = map_tensors(loaded, lambda t: t.cuda() if map_location or (t.is_floating_point() and t.dim()) else t)
        memory, tracer.has_loaded = tracer.memory, True
        held = {id(made): made for tensor in tensors_in(loaded) if (made := memory.allocation_of(tensor))}
        for allocation in held.values():
            allocation.holder, allocation.site = "checkpoint", user_site()
        if (
            map_location is None
            and homes - {"cpu"} == {"cuda:0"}
            and (others := int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1)
        ):
            # Each other rank opens a CUDA context on this GPU too, and loads its own copy there.
            copies = memory.take(others * (sum(made.size for made in held.values()) + _CONTEXT))
            memory.trace.allocations[copies].holder, memory.trace.allocations[copies].site = "other ranks", user_site()
        return loaded

    def device(*args: Any, **kwargs: Any) -> Any:
        return real_device(*(("cuda", *args) if args and isinstance(args[0], int) else args), **kwargs)

    real_device, real_generator = torch.device, torch.Generator
    patcher.replace(torch, "device", stand_in(real_device, device))  # the CPU build has no meaning for a bare number
    patcher.replace(torch, "Generator", stand_in(real_generator, lambda *_, **__: real_generator()))
    patcher.wrap(torch, "compile", compiled)
    patcher.wrap(torch, "save", save)
    patcher.wrap(torch, "load", load)
    patcher.after_import("safetensors.torch", lambda module: patcher.replace(module, "save_file", always(None)))


def _from_config(cls: Any, name: Any, *args: Any, config: Any = None, **kwargs: Any) -> Any:
    """`from_pretrained`, reading nothing but the config."""
    dtype = kwargs.pop("dtype", None) or kwargs.pop("torch_dtype", None)
    quantization, device_map = kwargs.pop("quantization_config", None), kwargs.pop("device_map", None)
    attention = kwargs.pop("attn_implementation", None)
    if config is None or isinstance(config, str):
        config, _ = cls.config_class.from_pretrained(config or name, return_unused_kwargs=True, **kwargs)
    transformers = import_module("transformers")
    is_recent = int(transformers.__version__.partition(".")[0]) >= 5  # from then on, "auto" is the default
    if dtype == "auto" or (dtype is None and is_recent):
        dtype = getattr(config, "dtype", None) or getattr(config, "torch_dtype", None)
    quantization = quantization or getattr(config, "quantization_config", None)
    if isinstance(dtype, str):
        dtype = getattr(torch, dtype)
    options = {"dtype" if is_recent else "torch_dtype": dtype or (torch.float16 if quantization else torch.float32)}
    if attention:  # the flash-attn package keeps what torch's own fused kernels keep
        options["attn_implementation"] = "sdpa" if "flash" in attention else attention
    config.name_or_path = str(name)
    model = cls._from_config(config, **options)
    if quantization:
        _quantise(model, quantization)
    return (model.to("cuda") if quantization or device_map not in (None, "cpu") else model).eval()


def _quantise(model: Any, config: Any) -> None:
    """Swap in bitsandbytes' layers, which quantise their weights on the way to the GPU."""
    transformers = import_module("transformers")
    if isinstance(config, dict) and config.get("quant_method") == "bitsandbytes":
        config = transformers.BitsAndBytesConfig.from_dict(config)
    if not isinstance(config, transformers.BitsAndBytesConfig):
        raise NotImplementedError("trainkit traces no quantisation but that of bitsandbytes")
    layers = import_module("bitsandbytes.nn")
    skipped = config.llm_int8_skip_modules
    for path, layer in list(model.named_modules()):
        is_skipped = layer is model.get_output_embeddings() if skipped is None else any(s in path for s in skipped)
        if type(layer).__name__ not in ("Linear", "Conv1D") or is_skipped:
            continue
        weight = layer.weight.data if isinstance(layer, torch.nn.Linear) else layer.weight.data.T
        shape = (weight.shape[1], weight.shape[0], layer.bias is not None)
        if config.load_in_4bit:
            how = config.bnb_4bit_compute_dtype, config.bnb_4bit_use_double_quant, config.bnb_4bit_quant_type
            small = layers.Linear4bit(*shape, *how, config.bnb_4bit_quant_storage)
        else:
            small = layers.Linear8bitLt(*shape, has_fp16_weights=False, threshold=config.llm_int8_threshold)
        small.weight.data, small.bias = weight, layer.bias
        model.set_submodule(path, small.requires_grad_(False))
    model.is_loaded_in_4bit, model.is_loaded_in_8bit = config.load_in_4bit, config.load_in_8bit
    model.config.quantization_config = config
    model.is_quantized = True  # and no `quantization_method`, with which transformers would refuse to move it
    model.hf_quantizer = import_module("transformers.quantizers").AutoHfQuantizer.from_config(config)
    model.hf_device_map = {"": 0}
