"""The search for holders, run in this process."""

import gc
import weakref
from collections import deque

import numpy as np
import pytest
import torch

from trainkit.host_memory.observe import roots
from trainkit.host_memory.observe.roots import Roots
from trainkit.host_memory.observe.scanning import ScanHistory, Scanner
from trainkit.units import KiB, MiB


@pytest.fixture(autouse=True)
def without_the_other_test_modules(monkeypatch):
    """They count as the user's, and together have more holders than a scan lists."""
    monkeypatch.setattr(roots, "user_modules", list)


def scan(**namespace):
    return Scanner(1, ScanHistory()).holders(Roots(namespace))


@pytest.mark.parametrize("make", [torch.ones, lambda size: np.ones(size, np.float32)])
def test_views_are_charged_for_the_tensors_that_they_keep_alive(make):
    pool = scan(pool=deque((make(25_600)[:10] for _ in range(100)), maxlen=500))["pool"]
    assert (pool.items, pool.cap) == (100, 500)
    assert pool.bytes == pytest.approx(100 * 100 * KiB, rel=0.02) and pool.visible_bytes < 100 * KiB


def test_what_items_share_is_not_multiplied():
    data, table = torch.ones(1000, 256), np.ones(MiB)
    holders = scan(data=data, rows=list(data), records=[{"table": table.view()[:1], "n": n} for n in range(1000)])
    assert holders["rows"].bytes < MiB / 2
    assert holders["records"].bytes < MiB


def test_a_million_items_are_estimated_from_a_few():
    paths = [f"train/{index:040}.jpg" for index in range(1_000_000)]
    assert scan(paths=paths)["paths"].object_bytes == pytest.approx(1e6 * paths[0].__sizeof__(), rel=0.05)


def test_a_scan_runs_none_of_the_users_code():
    called = []

    class Touchy(list):
        __slots__ = ("inner",)

        def __len__(self):
            called.append("len")

        def __iter__(self):
            called.append("iter")

        def __getattribute__(self, name):
            called.append(name)

    touchy = Touchy(range(100))
    touchy.inner = [bytes(MiB)]
    holders = scan(touchy=touchy)
    assert called == []
    assert holders["touchy"].items == 100 and holders["touchy.inner"].bytes > MiB


def test_odd_tensors_and_cycles_do_not_stop_it():
    loop = [torch.ones(3).to_sparse(), torch.empty(MiB, device="meta"), torch.nn.LazyLinear(3), np.ones(())]
    loop.append(loop)
    assert scan(loop=loop)["loop"].bytes < 64 * KiB


def test_a_scan_keeps_nothing_alive():
    tensor = torch.ones(3, requires_grad=True) * 2
    reference = weakref.ref(tensor)
    gc.disable()
    try:
        scan(kept=[tensor], loss=tensor)
        del tensor
        assert reference() is None
    finally:
        gc.enable()


def test_a_chain_of_graphs_is_told_from_a_fresh_graph_each_step():
    weight, ages = torch.ones(1, requires_grad=True), ScanHistory()
    namespace = {"total": 0}
    for step in (10, 20, 30):
        namespace |= {"total": namespace["total"] + weight * 2, "loss": weight * 3}
        holders = Scanner(step, ages).holders(Roots(namespace))
    assert (holders["total"].items, holders["loss"].items) == (21, 1)


def test_one_batch_in_shared_memory_is_no_holder_but_a_list_of_them_is():
    batch, other = (torch.ones(MiB).share_memory_() for _ in range(2))
    holders = scan(batch=batch, kept=[other])
    assert "batch" not in holders and "shared" in holders["kept"].traits
