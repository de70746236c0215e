"""Builds the edits to the user's source that may fix a cause. Edits that keep the job's results come first."""

import ast
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import floor, log10

from trainkit.host_memory.diagnosis.code import Code, Site
from trainkit.host_memory.diagnosis.process import Cause
from trainkit.host_memory.following import Watched
from trainkit.host_memory.records import Cap, Holder
from trainkit.inject.edits import followed, parses, replaced
from trainkit.inject.frames import is_user_file
from trainkit.units import KiB, MiB

_LARGE_BLOCK = 64 * KiB
MALLOC_THRESHOLD = {"MALLOC_MMAP_THRESHOLD_": str(_LARGE_BLOCK)}
_LOWER_BY = 4
_LARGEST_POOL = 512 * MiB  # in one process, after its limit has been lowered
_CACHE_SHRINKS_BY = 5  # so that it is full early in a trial


@dataclass(frozen=True)
class Change:
    id: str = ""
    label: str = ""  # a few words, for a picture's legend
    summary: str = ""
    sources: Mapping[str, str] = field(default_factory=dict)  # the whole new text of each file that is edited
    env: Mapping[str, str] = field(default_factory=dict)
    after_epoch: str = ""  # a statement to run after each epoch of the built-in loop
    cap: Cap | None = None  # for objects that were built before the job was sent

    def then(self, other: "Change") -> "Change":
        """Combine two changes. `other` must have been built from the source with this change applied."""
        return Change(
            f"{self.id}+{other.id}",
            f"{self.label} and {other.label}",
            self.summary if other.summary in self.summary else f"{self.summary} {other.summary}",
            {**self.sources, **other.sources},
            {**self.env, **other.env},
            "\n".join(filter(None, (self.after_epoch, other.after_epoch))),
            other.cap or self.cap,
        )


@dataclass(frozen=True)
class FirstRun:
    """The facts about the first run that decide which changes are possible."""

    has_built_in_loop: bool = False
    reruns_source: bool = True  # False if the job is made of objects that a notebook has already built
    epochs: int = 0  # that ended
    uses_glibc: bool = False
    share: float = 1.0  # the share of its steps that a trial repeats

    @classmethod
    def of(cls, watched: Watched) -> "FirstRun":
        program, recording = watched.program, watched.recording
        uses_glibc = any(gauge.heap_bytes for gauge in recording.main.gauges[:1])
        return cls(bool(program.loop), not isinstance(program.code, dict), len(recording.epochs), uses_glibc)


def changes(cause: Cause, code: Code, first: FirstRun) -> list[Change]:
    holder = cause.holder
    makers = _BY_MECHANISM.get(cause.mechanism, ()) if holder else ()
    found = [change for make in makers if holder for change in make(cause, holder, code, first)]
    if cause.mechanism == "heap-fragmentation":
        summary = "Make `malloc` return large blocks to the system when they are freed."
        found.append(Change("malloc-threshold", "the malloc threshold", summary, env=MALLOC_THRESHOLD))
    # A statement cannot follow `if x: y` on a line of its own.
    return [c for c in found if all(is_user_file(file) and parses(text) for file, text in c.sources.items())]


def _without_graph(cause: Cause, holder: Holder, code: Code, first: FirstRun) -> Iterator[Change]:
    if kept := code.kept_value(holder):
        is_number = holder.item is not None and holder.item[0] == ()
        number = Change(
            "item",
            "`.item()`",
            "Store the number, with `.item()`, instead of the tensor.",
            _calling(code, [kept], "item"),
        )
        summary = "Call `.detach()`, so that the value does not keep its autograd graph alive."
        detached = Change("detach", "`.detach()`", summary, _calling(code, [kept], "detach"))
        # A total stays a tensor, since later code expects one. Many small tensors would fragment the heap.
        yield from [detached] if not is_number else [detached, number] if holder.kind == "graph" else [number, detached]


def _as_number(cause: Cause, holder: Holder, code: Code, first: FirstRun) -> Iterator[Change]:
    yield from (change for change in _without_graph(cause, holder, code, first) if change.id == "item")


def _copied(cause: Cause, holder: Holder, code: Code, first: FirstRun) -> Iterator[Change]:
    if (kept := code.kept_value(holder)) is None:
        return
    parts = [kept]
    if isinstance(kept.node, ast.Tuple | ast.List | ast.Dict):
        values = kept.node.values if isinstance(kept.node, ast.Dict) else kept.node.elts
        parts = [replace(kept, node=value) for value in values if code.is_slice(replace(kept, node=value))]
    method = "copy" if "numpy" in holder.traits else "clone"
    if parts and cause.mechanism == "pinned-views":
        # Small copies between large freed blocks fragment the heap in some runs and not in others. So one good trial
        # would not show that the copy is enough, and it is always tested together with the threshold.
        may_fragment = first.uses_glibc and not cause.is_on_gpu and holder.bytes >= holder.items * _LARGE_BLOCK
        summary, env = f"Store a copy of the slice, with `.{method}()`.", MALLOC_THRESHOLD if may_fragment else {}
        yield Change("clone-the-slice", f"`.{method}()`", summary, _calling(code, parts, method), env)
    elif parts:
        summary = f"Store a copy with `.{method}()`, so that the batch's own memory can be freed."
        yield Change("clone-the-batch", f"`.{method}()`", summary, _calling(code, parts, method))


def _record_copied(cause: Cause, holder: Holder, code: Code, first: FirstRun) -> Iterator[Change]:
    if cause.items_grow and (site := code.record_written_to(holder)):
        summary = "Write into a copy of the record, so that the dataset does not keep what was loaded."
        yield Change("copy-the-record", "a copy", summary, _replaced(code, [(site, f"dict({code.text(site)})")]))


def _lower_cap(cause: Cause, holder: Holder, code: Code, first: FirstRun) -> Iterator[Change]:
    if cause.cap is None or not cause.ceiling_bytes or not cause.held_bytes:
        return
    bytes_each = cause.held_bytes / holder.items
    most = min(cause.cap, cause.ceiling_bytes / bytes_each)
    lower = _rounded_down(min(most / _LOWER_BY, _LARGEST_POOL / bytes_each))
    lower = max(lower, 2 * code.least_length(holder, cause.numbers, cause.cap))  # or the code would never use the pool
    site, limit = code.cap_setting(holder, cause.cap), code.cap_name(holder)
    cap = Cap(holder.name, limit, cause.cap, lower) if not first.reruns_source else None
    if lower <= most / 2 and (site or cap) and (first.reruns_source or holder.kind != "lru_cache"):
        summary = f"Lower the limit from {cause.cap:,} to {lower:,} items. This can change the job's results."
        sources = _replaced(code, [(site, str(lower))]) if site else {}
        yield Change("lower-the-cap", f"a limit of {lower:,}", summary, sources, cap=cap)


def _emptied(cause: Cause, holder: Holder, code: Code, first: FirstRun) -> Iterator[Change]:
    """Reset a metric, or clear a list, after each epoch."""
    subject = code.subject(holder)
    if cause.growth == "bounded" or holder.kind != "sequence" or cause.items_grow or cause.where != "main":
        return
    if holder.metric:
        name = code.text(subject) if subject else holder.metric
        summary = f"Call `{name}.reset()` after each epoch, when you have read its value."
        change, call = Change("reset-the-metric", "`reset()`", summary), "reset()"
    else:
        summary = f"Empty `{holder.label}` after each epoch. Later code will then not see the earlier items."
        change, call = Change("empty-each-epoch", "`clear()`", summary), "clear()"
    if place := code.after_each_epoch(holder):
        yield replace(change, sources=_followed(code, place[0], f"{place[1]}.{call}"))
    elif first.has_built_in_loop and first.epochs >= 2 and (variable := _variable(holder)):
        yield replace(change, after_epoch=f"{variable}.{call}")


def _variable(holder: Holder) -> str:
    """An expression for the holder, or for the metric that it belongs to."""
    path = holder.path
    if holder.metric:
        path = "".join(path.partition(holder.metric)[:2])
    return path if all(part.isidentifier() for part in path.split(".")) else ""


def _bounded_cache(cause: Cause, holder: Holder, code: Code, first: FirstRun) -> Iterator[Change]:
    count = _rounded_down(holder.items * first.share / _CACHE_SHRINKS_BY)
    summary = f"Limit the size of the cache, here to {count:,} entries. Use only keys that repeat."
    change = Change("bound-the-cache", f"{count:,} entries", summary)
    if cause.cap or cause.items_grow or holder.metric or holder.label.endswith("]"):
        return
    if holder.kind == "lru_cache":
        if (site := code.lru_decorator(holder)) and first.reruns_source and isinstance(site.node, ast.Call):
            yield replace(change, sources=_replaced(code, [(site, f"{ast.unparse(site.node.func)}(maxsize={count})")]))
    elif (site := code.filling(holder)) and (subject := code.subject(holder)) and isinstance(site.node, ast.Assign):
        name = code.text(subject)
        statement = f"if len({name}) > {count}: del {name}[next(iter({name}))]"
        yield replace(change, sources=_followed(code, site, statement))


def _figure_closed(cause: Cause, holder: Holder, code: Code, first: FirstRun) -> Iterator[Change]:
    site = code.calling("figure|subplots")
    if site and isinstance(site.node.func, ast.Attribute) and not isinstance(last := site.block[-1], ast.Return):
        statement = f"{ast.unparse(site.node.func.value)}.close()"
        edited = _followed(code, replace(site, node=last), statement)
        yield Change("close-the-figure", f"`{statement}`", "Close each figure after you have saved it.", edited)


def _loader_repeated(cause: Cause, holder: Holder, code: Code, first: FirstRun) -> Iterator[Change]:
    site = code.calling("cycle")
    if site and ast.unparse(site.node.func) == "itertools.cycle" and (first.reruns_source or site.in_loop):
        repeated = (
            f"itertools.chain.from_iterable(itertools.repeat({code.text(replace(site, node=site.node.args[0]))}))"
        )
        summary = "Restart the loader instead of using `cycle`. The data is then shuffled again in each pass."
        yield Change("loop-the-loader", "`repeat`", summary, _replaced(code, [(site, repeated)]))


_BY_MECHANISM: dict[str, tuple[Callable[[Cause, Holder, Code, FirstRun], Iterator[Change]], ...]] = {
    "kept-graph": (_without_graph,),
    "pinned-views": (_copied,),
    "kept-worker-batches": (_copied, _emptied),
    "pinned-memory": (_copied, _emptied),
    "growing-collection": (_record_copied, _lower_cap, _emptied),
    "growing-cache": (_record_copied, _lower_cap, _bounded_cache),
    "heap-fragmentation": (_as_number,),
    "open-figures": (_figure_closed,),
    "cycled-loader": (_loader_repeated,),
}


def _rounded_down(count: float) -> int:
    """Round down to 1, 2 or 5 times a power of ten."""
    power = 10 ** floor(log10(max(1, count)))
    return next(factor * power for factor in (5, 2, 1) if factor * power <= max(1, count))


def _calling(code: Code, sites: list[Site], method: str) -> dict[str, str]:
    def called(site: Site) -> str:
        is_atom = isinstance(site.node, ast.Name | ast.Attribute | ast.Subscript | ast.Call)
        return f"{code.text(site)}.{method}()" if is_atom else f"({code.text(site)}).{method}()"

    return _replaced(code, [(site, called(site)) for site in sites])


def _replaced(code: Code, replacements: list[tuple[Site, str]]) -> dict[str, str]:
    """The sites are in one file, and do not overlap."""
    file = replacements[0][0].file
    return {file: replaced(code.sources[file], [(site.node, text) for site, text in replacements])}


def _followed(code: Code, site: Site, statement: str) -> dict[str, str]:
    return {site.file: followed(code.sources[site.file], site.statement, statement)}
