"""`fit` with controls for the settings that decide whether a job fits."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets as widgets

from trainkit.errors import BadInput, require_dtype
from trainkit.gpu_memory.fit.diagnosis.exploring import EXPANDABLE, LARGEST_TRIED
from trainkit.gpu_memory.fit.tool import MOST_CARDS, fit
from trainkit.gpu_memory.gpus import CARD_SIZES, GPUS, parse_gpu
from trainkit.inject.loop.options import TrainingOptions
from trainkit.run.handle import Run
from trainkit.run.program import Program
from trainkit.units import GiB, format_bytes
from trainkit.views.widgets.panel import KeywordPanel, panel

_PRECISIONS = {
    "as built": (None, None),
    "bfloat16 autocast": ("bfloat16", None),
    "float16 autocast": ("float16", None),
    "bfloat16 weights": (None, "bfloat16"),
}
_OPTIMIZERS = {name: name for name in ("AdamW", "AdamW-fused", "SGD", "SGD-momentum", "RMSprop")}
_DDP = {"off": False, "on": True, "gradients as bucket views": {"gradient_as_bucket_view": True}}
_SHARDS = {"none": None, "optimizer": "optimizer", "full": "full"}
_LABELS = {"gpu": "GPU", "conf": "allocator options", "ddp": "DDP", "shard": "sharding"}
_LOOK = {"style": {"description_width": "initial"}, "layout": {"width": "max-content"}}
_ALLOCATORS = {
    "default": "",
    **{conf: conf for conf in (EXPANDABLE, "max_split_size_mb:128", "roundup_power2_divisions:4")},
}


def fit_panel(
    make_model: Any = None, make_batch: Any = None, step: Callable[[Any, Any], Any] | None = None, **options: Any
) -> KeywordPanel:
    """Controls over `fit`, which starts from `options`. A batch size of 0 leaves the batches as they are.

    The figures are modelled unless `measure=True`, so that moving a control never occupies a GPU.
    `panel.set(precision="bfloat16 autocast", gpu="T4")` takes the labels that the menus show.
    A run from `%%trainkit --as NAME` or `diagnose` stands for its job.
    A script or a command keeps its own loop, so it has only the batch size, the GPU and the allocator's options.
    """
    if isinstance(make_model, Run):
        if (job := make_model.source) is None:
            raise BadInput("fit_panel takes a run of `%%trainkit` or `diagnose`. For any other, pass the job itself.")
        return fit_panel(job, **options)
    options.setdefault("measure", False)
    gpu = parse_gpu(options.get("gpu") or 24 * GiB)
    sizes = {_size_name(size): size for size in sorted({*CARD_SIZES, *([] if gpu.chip else [gpu.memory])})}
    menus = {
        "gpu": _starting_at(gpu.chip.name if gpu.chip else gpu.memory, {name: name for name in GPUS} | sizes),
        "conf": _starting_at(options.get("conf", ""), _ALLOCATORS),
    }
    controls = {"batch_size": _number("batch size (0 = unchanged)", options.get("batch_size") or 0, 0, LARGEST_TRIED)}
    program = Program.of("fit", make_model, options.get("command"), TrainingOptions(), make_batch=make_batch, step=step)
    controls |= {"input_shape": _shape_box(str(options.get("input_shape") or ""))} if program.alone else {}
    if program.loop:
        dtypes = tuple(options.get(key) and require_dtype(key, options[key]) for key in ("autocast", "weights"))
        menus = {
            "precision": _starting_at(dtypes, _PRECISIONS),
            "optimizer": _starting_at(options.get("optimizer", "AdamW"), _OPTIMIZERS),
            "ddp": _starting_at(options.get("ddp") or options.get("ddp") == {}, _DDP),
            "shard": _starting_at(options.get("shard"), _SHARDS),
        } | menus
        controls |= {
            "accumulate": _number("accumulation steps", options.get("accumulate", 1), 1, LARGEST_TRIED),
            "cards": _number("GPUs", options.get("cards", 1), 1, MOST_CARDS),
            "checkpoint": bool(options.get("checkpoint")),
        }

    def compute(**values: Any) -> Run:
        chosen = {name: menus[name][0][value] if name in menus else value for name, value in values.items()}
        chosen["batch_size"] = chosen["batch_size"] or None
        if "precision" in chosen:
            chosen["autocast"], chosen["weights"] = chosen.pop("precision")
            chosen["ddp"] = None if chosen["cards"] > 1 and chosen["ddp"] is False else chosen["ddp"]
        return fit(make_model, make_batch, step, **(options | chosen))

    for name, (choices, first) in menus.items():
        controls[name] = widgets.Dropdown(
            options=list(choices), value=first, description=_LABELS.get(name, name), **_LOOK
        )
    return panel(compute, **controls)


def model_panel(first: Run) -> KeywordPanel:
    """The report on a model that has no data, under controls for the input's shape, the batch size and the GPU."""
    again, unshown = first.again, [first]
    assert isinstance(again, partial)
    gpus, gpu = _starting_at(again.keywords.get("gpu"), {"not chosen": None} | {name: name for name in GPUS})
    shape = _shape_box("")

    def compute(input_shape: str, batch_size: int, gpu: str) -> Run:
        run = unshown.pop() if unshown else again(input_shape=input_shape, batch_size=batch_size or None, gpu=gpus[gpu])
        threading.Thread(target=show_the_guess, args=(run,), daemon=True).start()
        return run

    def show_the_guess(run: Run) -> None:
        while not run.done.wait(0.1) and run.session.chosen is None:
            pass
        if run is first and run.session.chosen:
            shape.placeholder = run.session.chosen.sample_shapes

    batch_size = _number("batch size (0 = automatic)", again.keywords.get("batch_size") or 0, 0, LARGEST_TRIED)
    menu = widgets.Dropdown(options=list(gpus), value=gpu, description="GPU", **_LOOK)
    return KeywordPanel(
        compute, {"input_shape": shape, "batch_size": batch_size, "gpu": menu}, shows_picture_first=False
    )


def _shape_box(text: str) -> Any:
    look = _LOOK | {"layout": {"width": "270px"}}
    return widgets.Text(text, description="shape of one sample", continuous_update=False, **look)


def _number(label: str, value: int, least: int, most: int) -> Any:
    layout = {"width": f"{90 + 6 * len(label)}px"}
    return widgets.BoundedIntText(value, min=least, max=most, description=label, **_LOOK | {"layout": layout})


def _size_name(size: int) -> str:
    return format_bytes(size) if size % GiB else f"{size // GiB} GiB"


def _starting_at(value: Any, choices: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """The menu, with `value` added if it is not there, and the label to start on."""
    label = next((label for label, choice in choices.items() if choice == value), "as given")
    return choices | {label: value}, label
