"""Reading a process tree's memory and its limits."""

import os
import tempfile

import torch

from tests.host_memory.conftest import needs_pss
from trainkit.run import host_meter
from trainkit.units import GiB, MiB


@needs_pss
def test_shared_memory_counts_once_whether_or_not_it_is_mapped():
    sampler = host_meter.TreeSampler({os.getpid(): "main"})
    before = sampler.sample().shared_bytes
    mapped = torch.ones(32 * MiB, dtype=torch.uint8).share_memory_()
    with tempfile.TemporaryFile(dir="/dev/shm") as unread:
        unread.write(bytes(16 * MiB))
        assert sampler.sample().shared_bytes - before == mapped.nbytes + 16 * MiB


def test_a_cgroups_page_cache_counts_as_available(tmp_path):
    (tmp_path / "7").mkdir()
    (tmp_path / "7" / "cgroup").write_text("0::/jobs/one\n")
    for folder, limit in (("jobs", 4 * GiB), ("jobs/one", "max")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "memory.max").write_text(f"{limit}\n")
        (tmp_path / folder / "memory.current").write_text(f"{3 * GiB}\n")
        (tmp_path / folder / "memory.stat").write_text(f"anon {2 * GiB}\ninactive_file {GiB}\n")
    assert list(host_meter._cgroup_limits(7, tmp_path, tmp_path)) == [(4 * GiB, 2 * GiB)]
