"""Builds the edits to the user's source that may fix a cause. Edits that keep the job's results come first."""

import ast
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import floor, log10

from trainkit.host_memory.diagnosis.code import Code, Site, called_name
from trainkit.host_memory.diagnosis.growth import Cause
from trainkit.host_memory.following import Watched
from trainkit.host_memory.records import Cap, Holder
from trainkit.inject.edits import followed, parses, replaced
from trainkit.inject.frames import is_user_file
from trainkit.units import KiB, MiB

_LARGE_BLOCK = 64 * KiB
MALLOC_THRESHOLD = {"MALLOC_MMAP_THRESHOLD_": str(_LARGE_BLOCK)}
_ATOMS = (ast.Name, ast.Attribute, ast.Subscript, ast.Call)  # these need no brackets before a method call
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


def changes(cause: Cause, code: Code, run: Watched, share: float = 1.0) -> list[Change]:
    """`run` is the run that showed the cause, and `share` is the share of its steps that a trial repeats."""
    found: list[Change] = []
    if cause.holder:
        maker = _EditMaker(cause, cause.holder, code, run, share)
        found = [change for make in _BY_MECHANISM.get(cause.mechanism, ()) for change in make(maker)]
    if cause.mechanism == "heap-fragmentation":
        summary = "Make `malloc` return large blocks to the system when they are freed."
        found.append(Change("malloc-threshold", "the malloc threshold", summary, env=MALLOC_THRESHOLD))
    # A statement cannot follow `if x: y` on a line of its own.
    return [c for c in found if all(is_user_file(file) and parses(text) for file, text in c.sources.items())]


@dataclass(frozen=True)
class _EditMaker:
    """Each method gives the edits of one kind that are possible for this cause."""

    cause: Cause
    holder: Holder
    code: Code
    run: Watched
    share: float

    @property
    def _reruns_source(self) -> bool:
        """False if the job is made of objects that a notebook has already built."""
        return not isinstance(self.run.program.code, dict)

    def detach(self) -> Iterator[Change]:
        if (kept := self.code.kept_value(self.holder)) is None:
            return
        summary = "Call `.detach()`, so that the value does not keep its autograd graph alive."
        found = [*self.item(), Change("detach", "`.detach()`", summary, self._calling([kept], "detach"))]
        # A total stays a tensor, since later code expects one. Many small tensors would fragment the heap.
        yield from reversed(found) if self.holder.kind == "graph" else found

    def item(self) -> Iterator[Change]:
        if self.holder.holds_scalars and (kept := self.code.kept_value(self.holder)):
            summary = "Store the number, with `.item()`, instead of the tensor."
            yield Change("item", "`.item()`", summary, self._calling([kept], "item"))

    def clone(self) -> Iterator[Change]:
        holder = self.holder
        if (kept := self.code.kept_value(holder)) is None:
            return
        parts = [kept]
        if isinstance(kept.node, ast.Tuple | ast.List | ast.Dict):
            values = kept.node.values if isinstance(kept.node, ast.Dict) else kept.node.elts
            parts = list(filter(self.code.is_slice, (replace(kept, node=value) for value in values)))
        method = "copy" if "numpy" in holder.traits else "clone"
        if parts and self.cause.mechanism == "pinned-views":
            # Small copies between large freed blocks fragment the heap in some runs and not in others. So one good
            # trial would not show that the copy is enough, and it is always tested together with the threshold.
            uses_glibc = any(gauge.heap_bytes for gauge in self.run.recording.main.gauges[:1])
            may_fragment = uses_glibc and not self.cause.is_on_gpu and holder.bytes >= holder.items * _LARGE_BLOCK
            summary, env = f"Store a copy of the slice, with `.{method}()`.", MALLOC_THRESHOLD if may_fragment else {}
            yield Change("clone-the-slice", f"`.{method}()`", summary, self._calling(parts, method), env)
        elif parts:
            summary = f"Store a copy with `.{method}()`, so that the batch's own memory can be freed."
            yield Change("clone-the-batch", f"`.{method}()`", summary, self._calling(parts, method))

    def copy_record(self) -> Iterator[Change]:
        if self.cause.items_grow and (site := self.code.record_written_to(self.holder)):
            summary = "Write into a copy of the record, so that the dataset does not keep what was loaded."
            yield Change("copy-the-record", "a copy", summary, self._replaced(site, f"dict({self.code.text(site)})"))

    def lower_cap(self) -> Iterator[Change]:
        cause, holder, code = self.cause, self.holder, self.code
        if cause.cap is None or not cause.ceiling_bytes or not cause.held_bytes:
            return
        bytes_each = cause.held_bytes / holder.items
        most = min(cause.cap, cause.ceiling_bytes / bytes_each)
        lower = _rounded_down(min(most / _LOWER_BY, _LARGEST_POOL / bytes_each))
        lower = max(lower, 2 * code.least_length(holder, cause.numbers, cause.cap))  # or the pool would never be used
        site = code.cap_setting(holder, cause.cap)
        cap = None if self._reruns_source else Cap(holder.name, code.cap_name(holder), cause.cap, lower)
        if lower <= most / 2 and (site or cap) and (self._reruns_source or holder.kind != "lru_cache"):
            summary = f"Lower the limit from {cause.cap:,} to {lower:,} items. This can change the job's results."
            sources = self._replaced(site, str(lower)) if site else {}
            yield Change("lower-the-cap", f"a limit of {lower:,}", summary, sources, cap=cap)

    def empty(self) -> Iterator[Change]:
        """Reset a metric, or clear a list, after each epoch."""
        cause, holder, code = self.cause, self.holder, self.code
        if cause.growth == "bounded" or holder.kind != "sequence" or cause.items_grow or cause.where != "main":
            return
        if holder.metric:
            name = code.text(subject) if (subject := code.subject(holder)) else holder.metric
            summary = f"Call `{name}.reset()` after each epoch, when you have read its value."
            change, call = Change("reset-the-metric", "`reset()`", summary), "reset()"
        else:
            summary = f"Empty `{holder.label}` after each epoch. Later code will then not see the earlier items."
            change, call = Change("empty-each-epoch", "`clear()`", summary), "clear()"
        if place := code.after_each_epoch(holder):
            yield replace(change, sources=self._followed(place[0], f"{place[1]}.{call}"))
        elif self.run.program.loop and len(self.run.recording.epochs) >= 2 and (variable := _variable(holder)):
            yield replace(change, after_epoch=f"{variable}.{call}")

    def bound_cache(self) -> Iterator[Change]:
        holder, code = self.holder, self.code
        if self.cause.cap or self.cause.items_grow or holder.metric or holder.label.endswith("]"):
            return
        count = _rounded_down(holder.items * self.share / _CACHE_SHRINKS_BY)
        summary = f"Limit the size of the cache, here to {count:,} entries. Use only keys that repeat."
        change = Change("bound-the-cache", f"{count:,} entries", summary)
        if holder.kind == "lru_cache":
            if (site := code.lru_decorator(holder)) and self._reruns_source and isinstance(site.node, ast.Call):
                yield replace(change, sources=self._replaced(site, f"{called_name(site)}(maxsize={count})"))
        elif (site := code.filling(holder)) and (subject := code.subject(holder)) and isinstance(site.node, ast.Assign):
            name = code.text(subject)
            statement = f"if len({name}) > {count}: del {name}[next(iter({name}))]"
            yield replace(change, sources=self._followed(site, statement))

    def close_figure(self) -> Iterator[Change]:
        site = self.code.calling("figure|subplots")
        if site and isinstance(site.node.func, ast.Attribute) and not isinstance(last := site.block[-1], ast.Return):
            statement = f"{ast.unparse(site.node.func.value)}.close()"
            edited = self._followed(replace(site, node=last), statement)
            yield Change("close-the-figure", f"`{statement}`", "Close each figure after you have saved it.", edited)

    def repeat_loader(self) -> Iterator[Change]:
        site = self.code.calling("cycle")
        if site and called_name(site) == "itertools.cycle" and (self._reruns_source or site.in_loop):
            loader = self.code.text(replace(site, node=site.node.args[0]))
            edited = self._replaced(site, f"itertools.chain.from_iterable(itertools.repeat({loader}))")
            summary = "Restart the loader instead of using `cycle`. The data is then shuffled again in each pass."
            yield Change("loop-the-loader", "`repeat`", summary, edited)

    def _calling(self, sites: list[Site], method: str) -> dict[str, str]:
        """The sites are in one file, and do not overlap."""
        calls = []
        for site in sites:
            text, is_atom = self.code.text(site), isinstance(site.node, _ATOMS)
            calls.append((site.node, f"{text}.{method}()" if is_atom else f"({text}).{method}()"))
        return {sites[0].file: replaced(self.code.sources[sites[0].file], calls)}

    def _replaced(self, site: Site, text: str) -> dict[str, str]:
        return {site.file: replaced(self.code.sources[site.file], [(site.node, text)])}

    def _followed(self, site: Site, statement: str) -> dict[str, str]:
        return {site.file: followed(self.code.sources[site.file], site.statement, statement)}


_BY_MECHANISM: dict[str, tuple[Callable[[_EditMaker], Iterator[Change]], ...]] = {
    "kept-graph": (_EditMaker.detach,),
    "pinned-views": (_EditMaker.clone,),
    "kept-worker-batches": (_EditMaker.clone, _EditMaker.empty),
    "pinned-memory": (_EditMaker.clone, _EditMaker.empty),
    "growing-collection": (_EditMaker.copy_record, _EditMaker.lower_cap, _EditMaker.empty),
    "growing-cache": (_EditMaker.copy_record, _EditMaker.lower_cap, _EditMaker.bound_cache),
    "heap-fragmentation": (_EditMaker.item,),
    "open-figures": (_EditMaker.close_figure,),
    "cycled-loader": (_EditMaker.repeat_loader,),
}


def _variable(holder: Holder) -> str:
    """An expression for the holder, or for the metric that it belongs to."""
    path = holder.path
    if holder.metric:
        path = "".join(path.partition(holder.metric)[:2])
    return path if all(part.isidentifier() for part in path.split(".")) else ""


def _rounded_down(count: float) -> int:
    """Round down to 1, 2 or 5 times a power of ten."""
    power = 10 ** floor(log10(max(1, count)))
    return next(factor * power for factor in (5, 2, 1) if factor * power <= max(1, count))
