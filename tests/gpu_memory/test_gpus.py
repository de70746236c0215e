import pytest

import trainkit as tk
from trainkit.gpu_memory.gpus import GPUS, parse_gpu


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("4070", "RTX4070"),
        ("NVIDIA GeForce RTX 4070", "RTX4070"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX6000Ada"),
        ("NVIDIA GeForce RTX 2080 Ti", "RTX2080Ti"),
        ("3080", "RTX3080"),
        ("rtx 5080", "RTX5080"),
        ("4060 Ti 16GB", "RTX4060Ti-16GB"),
        ("NVIDIA A10", "A10"),
        ("NVIDIA A40", "A40"),
        ("NVIDIA L40", "L40"),
        ("NVIDIA A800-SXM4-80GB", "A800"),
        ("NVIDIA H20", "H20"),
        ("NVIDIA B200", "B200"),
    ],
)
def test_a_gpu_is_found_by_its_usual_names(given, name):
    assert parse_gpu(given) is GPUS[name]


@pytest.mark.parametrize("given", ["4050", 4050, "RTX 4070 Ti", "RTX 3080 12GB", "A800 40GB"])
def test_a_gpu_that_is_not_in_the_table_is_refused(given):
    with pytest.raises(tk.BadInput, match="gpu must be a size"):
        parse_gpu(given)


def test_a_gpu_that_has_two_sizes_needs_its_size():
    with pytest.raises(tk.BadInput, match="RTX4060Ti-8GB or RTX4060Ti-16GB"):
        parse_gpu("NVIDIA GeForce RTX 4060 Ti")
