"""Run lesson 3's cells, except those that need Jupyter, and check its claims. Prints what they ran on."""

import json
from pathlib import Path

from tests.lessons import claims
from trainkit.lessons.allocator import play
from trainkit.units import MiB

NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "03_allocator_cache.ipynb"

if __name__ == "__main__":
    names = {"__name__": "__main__"}
    for cell in json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"]:
        if cell["cell_type"] == "code" and not cell["metadata"].get("tags"):
            exec("".join(cell["source"]).removeprefix("%load_ext trainkit"), names)
    claims.check(NOTEBOOK.name, names)
    pinned = play(
        [("allocate", "t1", 600 * MiB), ("free", "t1", 0), ("allocate", "t2", 30 * MiB), ("empty_cache", "", 0)]
    )
    reports = {"growing": names["growing"], "pinned": pinned}
    print(json.dumps({name: {"basis": r.basis, "summary": r.summary, **r.facts} for name, r in reports.items()}))
