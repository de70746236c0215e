"""`fit` with controls for the settings that decide whether a job fits."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from trainkit.allocator.cards import CARD_SIZES
from trainkit.runner.run import Run
from trainkit.units import GiB, format_bytes, parse_size
from trainkit.verbs.fit.exploring import EXPANDABLE
from trainkit.verbs.fit.records import dtype_name
from trainkit.verbs.fit.verb import fit
from trainkit.views.widgets.panel import KeywordPanel, panel

_PRECISIONS = {
    "as built": (None, None),
    "bfloat16 autocast": ("bfloat16", None),
    "float16 autocast": ("float16", None),
    "bfloat16 weights": (None, "bfloat16"),
}
_OPTIMIZERS = {name: name for name in ("AdamW", "AdamW-fused", "SGD", "SGD-momentum", "RMSprop")}
_DDP = {"off": False, "on": True, "gradients as bucket views": {"gradient_as_bucket_view": True}}
_ALLOCATORS = {
    "default": "",
    **{conf: conf for conf in (EXPANDABLE, "max_split_size_mb:128", "roundup_power2_divisions:4")},
}


def fit_panel(
    make_model: Any, make_batch: Any, step: Callable[[Any, Any], Any] | None = None, **options: Any
) -> KeywordPanel:
    """Controls over `fit`, which starts from `options`. A batch size of 0 leaves the batches as they are.

    The figures are modelled unless `measure=True`, so that moving a control never occupies a GPU.
    `panel.set(precision="bfloat16 autocast", gpu="16 GiB")` takes the labels that the menus show.
    """
    options.setdefault("measure", False)
    dtypes = tuple(options.get(key) and dtype_name(key, options[key]) for key in ("autocast", "weights"))
    capacity = parse_size(options.get("gpu") or 24 * GiB, "gpu")
    cards = {_card_name(size): size for size in sorted({*CARD_SIZES, capacity})}
    menus = {
        "precision": _starting_at(dtypes, _PRECISIONS),
        "optimizer": _starting_at(options.get("optimizer", "AdamW"), _OPTIMIZERS),
        "ddp": _starting_at(options.get("ddp") or options.get("ddp") == {}, _DDP),
        "gpu": _starting_at(capacity, cards),
        "conf": _starting_at(options.get("conf", ""), _ALLOCATORS),
    }

    def compute(batch_size: int, checkpoint: bool, **labels: str) -> Run:
        chosen = {name: menus[name][0][label] for name, label in labels.items()}
        chosen["autocast"], chosen["weights"] = chosen.pop("precision")
        chosen |= {"batch_size": batch_size or None, "checkpoint": checkpoint}
        return fit(make_model, make_batch, step, **(options | chosen))

    look = {"style": {"description_width": "initial"}, "layout": {"width": "max-content"}}
    size = widgets.BoundedIntText(
        options.get("batch_size") or 0, max=1 << 20, description="batch size (0: as given)", style=look["style"]
    )
    size.layout.width = "230px"
    dropdowns = {
        name: widgets.Dropdown(options=list(choices), value=first, **look) for name, (choices, first) in menus.items()
    }
    return panel(compute, batch_size=size, checkpoint=bool(options.get("checkpoint")), **dropdowns)


def _card_name(size: int) -> str:
    return format_bytes(size) if size % GiB else f"{size // GiB} GiB"


def _starting_at(value: Any, choices: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """The menu, with `value` added if it is not there, and the label to start on."""
    label = next((label for label, choice in choices.items() if choice == value), "as given")
    return choices | {label: value}, label
