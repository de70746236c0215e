"""The training loop around `make_model`, `make_batch` and `step`, with its model, optimizer, batches and loss."""

import inspect
import os
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial, wraps
from importlib import import_module, util
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from trainkit.errors import BadInput, require_callable, require_dtype
from trainkit.inject import inside, journal
from trainkit.inject.clock import AnyLoader
from trainkit.inject.loop.options import PASSES_THAT_DIFFER, ModelCall, TrainingOptions
from trainkit.inject.patches import Patcher
from trainkit.inject.tensors import map_tensors, tensors_in

DDP_SIGNATURE = inspect.signature(DistributedDataParallel.__init__)
DDP_KEYWORDS = list(DDP_SIGNATURE.parameters)[2:]
_BATCHES_REPEATED = 9  # an odd number, so that ranks that take turns do not always get the same ones
_VARIANTS: dict[str, dict[str, Any]] = {"": {}, "fused": {"fused": True}, "momentum": {"momentum": 0.9}}


class Training:
    def __init__(self, job: Mapping[str, Any], options: TrainingOptions) -> None:
        """`job` holds the functions, or is the globals of the source that defines them."""
        self._options, self._device = options, inside.device()
        _switch_off(options.switched_off)
        if not dist.is_initialized():  # the step may call a collective
            dist.init_process_group("nccl", rank=0, world_size=int(os.environ.get("WORLD_SIZE", 1)))
        self._autocast = require_dtype("AUTOCAST", options.autocast or job.get("AUTOCAST"))
        module = _build(job["make_model"], options, self._device, self._autocast)
        self.model = _distributed(module, job, options, self._device)
        self._optimizer = _make_optimizer(module, options, job.get("optimizer"))
        self._loss_of = LossFunction(job.get("step"), self.model, module, options.compares_gradients)
        self.batches = Batches(job["make_batch"])

    def run(self) -> None:
        steps, passes = self._options.steps, min(self._options.accumulate, PASSES_THAT_DIFFER)
        batches = iter(AnyLoader(self.batches))
        for _ in count() if steps is None else range(steps):
            for passes_left in reversed(range(passes)):
                batch = self.on_device(next(batches))
                with self.model.no_sync() if passes_left and hasattr(self.model, "no_sync") else nullcontext():
                    self.loss(batch).backward()
                if passes_left:
                    del batch
            self._optimizer.step()
            self._optimizer.zero_grad()
            del batch

    def on_device(self, batch: Any) -> Any:
        return own_copy(batch, self._device, self._options.weights)

    def loss(self, batch: Any) -> Tensor:
        with torch.autocast(self._device.type, getattr(torch, self._autocast)) if self._autocast else nullcontext():
            return self._loss_of(batch)


def _distributed(module: nn.Module, job: Mapping[str, Any], options: TrainingOptions, device: torch.device) -> Any:
    keywords = ddp_keywords_in(job) if options.ddp is None else options.ddp
    if keywords is False or options.shard == "full" or (keywords is None and dist.get_world_size() == 1):
        return module
    if options.compares_gradients and any(map(nn.parameter.is_lazy, module.parameters())):
        raise BadInput("The model has lazy parameters, which DDP refuses. Run one batch through it in make_model.")
    return DistributedDataParallel(module, **ddp_keywords_for(device, keywords))


def _switch_off(backends: tuple[str, ...]) -> None:
    for name in backends:
        if name == "cudnn":
            torch.backends.cudnn.enabled = False
        else:
            getattr(torch.backends.cuda, f"enable_{name}")(False)


def _build(given: Any, options: TrainingOptions, device: torch.device, autocast: str | None) -> nn.Module:
    """The model of `make_model`, with the options that change it: dtype, checkpointing and sharding."""
    model = bare_model(given)
    if any(getattr(part, "gradient_checkpointing", None) is True and not part.training for part in model.modules()):
        journal.note("The model was in eval mode, where it skips its checkpoints, so `train()` was called.")
        model.train()
    if options.checkpoint:
        _checkpoint_blocks(model)
    if not model.training:
        journal.note("The model is in eval mode, so dropout is off. Return `model.train()` to include it.")
    if options.weights:
        nn.Module.to(model, getattr(torch, options.weights))
    if options.shard == "full":
        _shard(model, autocast)
    nn.Module.to(model, device).zero_grad()  # a quantised model's own `to` refuses
    return model


def bare_model(given: Any) -> nn.Module:
    model = given if isinstance(given, nn.Module) else given()
    if not isinstance(model, nn.Module):
        raise BadInput(f"make_model must return a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, DistributedDataParallel | nn.DataParallel):
        raise BadInput("make_model must return the bare model: trainkit wraps it. Pass DDP's keywords as `ddp`.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise BadInput("The model has no parameter that requires a gradient, so there is nothing to train.")
    return model


def ddp_keywords_in(namespace: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """What a file or a cell has under the name `DDP`, or else `ddp`."""
    found = next((namespace[name] for name in ("DDP", "ddp") if isinstance(namespace.get(name), Mapping)), None)
    if found is None and (other := namespace.get("DDP")) not in (None, DistributedDataParallel):  # the usual alias
        raise BadInput(f"DDP must be a dict of DistributedDataParallel's keywords, not {type(other).__name__}")
    return found


def ddp_keywords_for(device: torch.device, given: Mapping[str, Any] | None) -> dict[str, Any]:
    """For a model that trainkit wraps. The device is the rank's own, whatever the user's keywords say."""
    if unknown := [name for name in given or () if name not in DDP_KEYWORDS]:
        raise BadInput(f"DistributedDataParallel has no keyword {unknown[0]!r}. It takes {', '.join(DDP_KEYWORDS)}.")
    return {**(given or {}), "device_ids": [device] if device.type == "cuda" else None, "output_device": None}


def _shard(model: nn.Module, autocast: str | None) -> None:
    from torch.distributed import fsdp  # it is slow to import

    if not hasattr(fsdp, "fully_shard"):
        raise BadInput(f'shard="full" needs torch 2.6 or later, and this is {torch.__version__}')
    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    # As is usual, weights are gathered in autocast's dtype, and gradients are summed in float32.
    dtypes = (getattr(torch, autocast), torch.float32) if autocast else ()
    for part in (*_repeated_blocks(model), model):
        fsdp.fully_shard(part, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(*dtypes))


def _checkpoint_blocks(model: Any) -> None:
    if getattr(model, "supports_gradient_checkpointing", False):  # transformers, which also turns off its cache
        model.train()  # in eval mode it would not checkpoint
        if not model.is_gradient_checkpointing:
            model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    elif blocks := _repeated_blocks(model):
        for block in blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    else:
        journal.note("`checkpoint` changed nothing: the model has no repeated blocks in a ModuleList or Sequential.")


def _repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost modules that are built of others and have a sibling of their own class, in a list."""
    listed = isinstance(module, nn.ModuleList | nn.Sequential)
    counts = Counter(type(child) for child in module.children())
    blocks = []
    for child in module.children():
        is_block = listed and counts[type(child)] > 1 and not isinstance(child, nn.ModuleList) and any(child.children())
        blocks += [child] if is_block else _repeated_blocks(child)
    return blocks


def _make_optimizer(model: nn.Module, options: TrainingOptions, shipped: Any) -> torch.optim.Optimizer:
    """`shipped` is the function that came with the job, if the options name no optimizer."""
    if options.compares_gradients:
        return _IgnoresGradients(model)
    make = _named(options.optimizer) if isinstance(options.optimizer, str) else options.optimizer or shipped
    if options.shard == "optimizer":
        from torch.distributed.optim import ZeroRedundancyOptimizer  # it is slow to import

        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        local: Any = lambda groups, **_: make([p for group in groups for p in group["params"]])  # noqa: E731
        return ZeroRedundancyOptimizer(trained, local)
    optimizer = make(model.parameters())
    if not hasattr(optimizer, "step"):
        raise BadInput(f"optimizer(parameters) must return an optimizer, not {type(optimizer).__name__}")
    return optimizer


def _named(choice: str) -> Callable[[Any], torch.optim.Optimizer]:
    name, _, variant = choice.lower().partition("-")
    if name.endswith("8bit") and not util.find_spec("bitsandbytes"):
        raise BadInput(f"optimizer={choice!r:.80} needs the bitsandbytes package, which is not installed")
    library = import_module("bitsandbytes.optim") if name.endswith("8bit") else torch.optim
    known = {key.lower(): item for key, item in vars(library).items() if isinstance(item, type)}
    if name not in known or name == "optimizer" or variant not in _VARIANTS:
        examples = "'AdamW', 'AdamW-fused' or 'SGD-momentum'"
        raise BadInput(f"optimizer must name a class in torch.optim, as in {examples}, not {choice!r:.80}")
    if name == "lbfgs":
        raise BadInput("LBFGS calls the step itself, any number of times, so `fit` cannot account for it")

    def make(parameters: Any) -> torch.optim.Optimizer:
        try:
            return known[name](parameters, lr=1e-3, **_VARIANTS[variant])
        except TypeError:
            raise BadInput(f"{known[name].__name__} has no {variant} option in torch {torch.__version__}") from None

    return make


class _IgnoresGradients(torch.optim.Optimizer):
    """Changes the weights in a fixed way, so that every trial has exactly the same ones.

    Weights that start at zero, such as LoRA's B, must leave it: until then the ones before them get no gradient.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model.parameters(), {})
        self._model, self._is_first = model, True

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        generator = torch.Generator().manual_seed(0)
        for parameter in self._model.parameters():
            parameter.grad = None
            if parameter.requires_grad and not parameter.is_meta:
                parameter.mul_(0.995)
                if self._is_first and not parameter.any():
                    start = torch.rand(parameter.shape, generator=generator, device="cpu")
                    parameter.add_(start.to(parameter), alpha=0.02)
        self._is_first = False


class Batches:
    """An endless stream from `make_batch`: one batch, a loader, an iterator, or a function that gives any of those.

    Once the batches have run out, the last few are used again.
    """

    def __init__(self, given: Any) -> None:
        self.source: Any = None  # the loader or iterator, if there is one
        self.has_run_out = False
        self._given = given
        self._stream: Iterator[Any] | None = None
        self._recent: deque[Any] = deque(maxlen=_BATCHES_REPEATED)
        self._has_given = False

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield self.next_for_this_rank()

    def next_for_this_rank(self) -> Any:
        """`check` replaces this, to share the batches out among the ranks."""
        return self.draw()

    def draw(self) -> Any:
        if not self.has_run_out:
            try:
                return self._remembered(self._new())
            except (StopIteration, IndexError) as error:
                is_empty = isinstance(error, StopIteration)
                if not (is_empty or (self._has_given and self._stream is None)):  # as from `batches.pop()`
                    raise
                if not self._has_given:
                    raise BadInput("make_batch has no batch to give: its iterator is empty") from None
                if not self._recent:
                    raise BadInput("make_batch ran out of batches before the last step. Pass fewer `steps`.") from None
            self.has_run_out = True
            journal.note("`make_batch` ran out, so its last batches were used again.")
        self._recent.rotate(-1)
        return self._recent[-1]

    def open(self, source: Any) -> None:
        self.source, self._stream = source, iter(source)

    def _new(self) -> Any:
        if self._stream is None:
            batch = self._given() if callable(self._given) else self._given
            if not isinstance(batch, DataLoader | Iterator):
                return batch
            self.open(batch)
        assert self._stream is not None
        return next(self._stream)

    def _remembered(self, batch: Any) -> Any:
        if batch is None:
            raise BadInput("make_batch returned None. It must return one batch.")
        self._has_given = True
        if not any(tensor.is_cuda for tensor in tensors_in(batch)):  # it would take GPU memory beyond its step
            self._recent.append(batch)
        return batch


def own_copy(batch: Any, device: torch.device, dtype: str | None = None) -> Any:
    """The step may change its batch in place, and the same one may be served again."""

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        wanted = getattr(torch, dtype) if dtype and tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(device, wanted, copy=not tensor.is_cuda).requires_grad_(tensor.requires_grad)

    return map_tensors(batch, copied)


class LossFunction:
    """From the user's `step`, from a LightningModule, or made up from the model's output."""

    def __init__(self, step: Any, model: Any, module: nn.Module, compares_gradients: bool) -> None:
        """`model` is `module`, or its DDP wrapper."""
        if step is not None:
            require_callable("step", step)
        self._step, self._model, self._module = step, model, module
        self._compares_gradients = compares_gradients
        self._reduce = _distances_from_targets if compares_gradients else _sum_of_means
        self._is_lightning = hasattr(module, "training_step") and hasattr(module, "automatic_optimization")
        if self._is_lightning and model is not module:
            _route_training_step(model)
        asks_for_wrapper = inspect.isfunction(step) and "module" in step.__code__.co_names
        if not compares_gradients and (model is not module or (asks_for_wrapper and not hasattr(module, "module"))):
            self._model = _ModelOrWrapper(model, module)

    def __call__(self, batch: Any) -> torch.Tensor:
        roots = []

        def noting(backward: Callable[..., None], root: torch.Tensor, *args: Any, **kwargs: Any) -> None:
            roots.append(root.grad_fn)
            backward(root, *args, **kwargs)

        with Patcher() as patcher:
            patcher.wrap(torch.Tensor, "backward", noting)
            loss = self._step(self._model, batch) if self._step else self._own_loss(batch)
        if not torch.is_tensor(loss) or loss.numel() != 1:
            got = f"a tensor of shape {tuple(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
            raise BadInput(
                f"step must return the loss as a tensor with one element, and not call backward. It gave {got}."
            )
        if roots and (loss.grad_fn is None or loss.grad_fn in roots):
            raise BadInput(
                "step calls backward itself. Return the loss and leave backward to trainkit, or give the script."
            )
        if not (loss.requires_grad or self._compares_gradients):  # `check` looks for the cause
            raise BadInput("step returned a loss that does not require a gradient. Do not detach it.")
        return loss

    def _own_loss(self, batch: Any) -> Any:
        if isinstance(batch, ModelCall):
            args, kwargs = batch
        elif self._is_lightning:
            return lightning_loss(self._module, batch)
        else:
            args, kwargs, call = _call_for(self._module, batch)
            journal.note(f"No `step` was given, so the model was called as `model({call})`.")
        output = self._model(*args, **kwargs)
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        if isinstance(loss, torch.Tensor):
            return loss.mean()
        tensors = [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]
        if not tensors:
            raise BadInput(
                f"The model returned {type(output).__name__}, with no floating-point tensor to make a loss from. "
                "Pass step(model, batch), which returns the loss."
            )
        if len(tensors) > 1:
            journal.note("The loss was made from every tensor in the output. Yours may use fewer.")
        return self._reduce(tensors)


class _ModelOrWrapper:
    """For `fit`, whose step may have been written for the bare model or for its DDP wrapper."""

    def __init__(self, model: Any, module: nn.Module) -> None:
        self._model, self.module = model, module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._model(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)


def lightning_loss(module: Any, batch: Any) -> Any:
    if not module.automatic_optimization:
        raise BadInput("This LightningModule steps its own optimizers, so give trainkit the script that trains it")
    takes_index = len(inspect.signature(module.training_step).parameters) > 1
    output = module.training_step(batch, 0) if takes_index else module.training_step(batch)
    return output["loss"] if isinstance(output, dict) else output


def _route_training_step(model: Any) -> None:
    """Lightning calls `training_step` from inside DDP's forward, and so does this."""
    module, training_step = model.module, model.module.training_step

    def in_forward(*args: Any) -> Any:
        del module.forward
        return training_step(*args)

    @wraps(training_step)
    def through_wrapper(*args: Any) -> Any:
        journal.note("`training_step` was called through the DDP wrapper, as Lightning calls it.")
        module.forward = in_forward
        return model(*args)

    module.training_step = through_wrapper


def _sum_of_means(outputs: list[torch.Tensor]) -> torch.Tensor:
    """It takes almost no memory."""
    first, *others = [output.mean() for output in outputs]
    return sum(others, first)


def _distances_from_targets(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack([_distance_from_a_target(tensor) for tensor in tensors]).sum()


def _distance_from_a_target(tensor: torch.Tensor) -> torch.Tensor:
    # A plain mean or square is constant after a softmax or a normalisation, and would leave no gradient.
    target = torch.arange(tensor.numel(), device=tensor.device).sin().view(tensor.shape)
    return (tensor.float().nan_to_num(0, 0, 0) - target).square().sum() / max(tensor.numel(), 1)


def _call_for(module: nn.Module, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any], str]:
    """As much of the batch as `forward` takes. The rest is presumably the labels."""
    parameters = inspect.signature(module.forward).parameters.values()
    kinds = {parameter.kind for parameter in parameters}
    if isinstance(batch, Mapping):
        names = {parameter.name for parameter in parameters}
        taken = {k: v for k, v in batch.items() if k in names or inspect.Parameter.VAR_KEYWORD in kinds}
        if taken:
            return (), taken, "**batch" if len(taken) == len(batch) else ", ".join(f"{key}=..." for key in taken)
    elif isinstance(batch, tuple | list) and batch and not isinstance(batch, nn.utils.rnn.PackedSequence):
        count = sum(parameter.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for parameter in parameters)
        if count >= len(batch) or inspect.Parameter.VAR_POSITIONAL in kinds:
            return tuple(batch), {}, "*batch"
        return tuple(batch[:count]), {}, ", ".join(f"batch[{index}]" for index in range(count))
    return (batch,), {}, "batch"
