"""Finds out how many steps' autograd graphs a tensor keeps, without walking them.

Each census leaves a marker on the tensor's newest node. A marker that outlives its step shows an old graph alive.
"""

import weakref
from collections import defaultdict
from itertools import takewhile
from typing import Any


class _Marker:
    def __init__(self, step: int) -> None:
        self.step = step


class GraphAges:
    def __init__(self) -> None:
        self._markers: defaultdict[str, list[weakref.ref[_Marker]]] = defaultdict(list)

    def steps_kept(self, path: str, node: Any, step: int) -> int:
        """The steps that are spanned by `node` and the unbroken run of living graphs that `path` held before it."""
        newest = node.metadata.setdefault("trainkit", _Marker(step))
        references = self._markers[path]
        references.append(weakref.ref(newest))
        alive = list(takewhile(bool, (reference() for reference in reversed(references))))
        return 1 + newest.step - min(marker.step for marker in alive if marker)
