import gzip
import json
import pickle
from pathlib import Path

import pytest

import trainkit as tk
from trainkit.gpu_memory.allocator import OutOfMemory
from trainkit.gpu_memory.segments import bytes_in
from trainkit.units import GiB, MiB

HERE = Path(__file__).parent
COLLECTING = "garbage_collection_threshold:0.4,per_process_memory_fraction:0.8"
EXPANDABLE = "expandable_segments:True"
CONFS = [
    "",
    EXPANDABLE,
    "max_split_size_mb:20",
    "max_split_size_mb:64,max_non_split_rounding_mb:100",
    f"max_split_size_mb:32,{EXPANDABLE}",
    COLLECTING,
    f"{COLLECTING},{EXPANDABLE}",
    f"{COLLECTING},max_split_size_mb:40",
    f"{COLLECTING},throw_on_cudamalloc_oom:True",
    "large_segment_size_mb:13",
    f"large_segment_size_mb:64,{EXPANDABLE}",
    f"roundup_power2_divisions:16,{EXPANDABLE}",
    "roundup_power2_divisions:[4:2,32:8,>:1]",
    "roundup_power2_divisions:[1:512,2:0,64:1024],max_split_size_mb:21",
]


@pytest.mark.quick
@pytest.mark.parametrize("path", sorted(HERE.glob("allocator_traces/*.gz")), ids=lambda path: path.name.split(".")[0])
def test_equals_traces_of_pytorchs_allocator(path):
    trace = json.loads(gzip.decompress(path.read_bytes()))
    allocator, blocks, failed = tk.Allocator(trace["conf"], trace["capacity"]), {}, []
    for index, ((action, *args), after) in enumerate(zip(trace["events"], trace["after"], strict=True)):
        if action == "alloc":
            try:
                blocks[args[0]] = allocator.malloc(args[1])
            except MemoryError:
                failed.append(index)
        elif action == "free":
            allocator.free(blocks.pop(args[0]))
        else:
            allocator.empty_cache()
        assert [allocator.allocated, allocator.reserved] == after, f"event {index}"
    assert failed == trace["oom"]


@pytest.mark.mock_cuda
def test_equals_pytorchs_allocator_on_random_workloads(mock_cuda):
    outcomes = json.loads(mock_cuda(str(HERE / "real_allocator.py"), "2", *CONFS, capacity="1400MiB").stdout)
    assert {conf: outcome["difference"] for conf, outcome in outcomes.items()} == dict.fromkeys(CONFS)
    assert all(outcome["failures"] for outcome in outcomes.values()), "the card never filled up"


@pytest.mark.quick
def test_a_failure_says_what_was_asked_and_held():
    allocator = tk.Allocator(capacity="1GiB", context="300MiB")
    allocator.malloc("500MiB")
    with pytest.raises(
        OutOfMemory, match="Tried to allocate 400 MiB. Of the 724 MiB .* 500 MiB is allocated"
    ) as raised:
        allocator.malloc("400MiB")
    assert pickle.loads(pickle.dumps(raised.value)).requested == 400 * MiB
    assert allocator.retries == 1


@pytest.mark.quick
def test_an_empty_tensor_takes_nothing():
    allocator = tk.Allocator()
    block = allocator.malloc(0)
    assert (block.size, allocator.reserved, allocator.segments()) == (0, 0, [])
    allocator.free(block)


@pytest.mark.quick
@pytest.mark.parametrize("conf, stranded", [("", GiB - 2 * MiB), (EXPANDABLE, 18 * MiB)])
def test_one_small_block_strands_a_segment_but_only_a_page(conf, stranded):
    allocator = tk.Allocator(conf)
    allocator.free(allocator.malloc(GiB))
    allocator.malloc(2 * MiB, label="kept")
    assert bytes_in(allocator.segments(), "stranded") == stranded
    assert allocator.segments()[0].pieces[0].label == "kept"


@pytest.mark.quick
def test_refuses_a_second_free_and_a_foreign_block():
    allocator = tk.Allocator()
    block = allocator.malloc(512)
    allocator.free(block)
    allocator.malloc(512)
    for wrong in (block, tk.Allocator().malloc(512), []):
        with pytest.raises(tk.BadInput, match="already freed, or is not a block"):
            allocator.free(wrong)
    assert allocator.allocated == 512


@pytest.mark.quick
@pytest.mark.parametrize("nbytes", [-1, 1.5, None, True, "lots", 1 << 61])
def test_refuses_a_bad_size(nbytes):
    with pytest.raises(tk.BadInput, match="nbytes"):
        tk.Allocator().malloc(nbytes)


@pytest.mark.quick
@pytest.mark.parametrize(
    "conf, message",
    [
        ("expandable_segments:true", "True or False"),
        ("expandable_segments=True", "name:value"),
        ("expandable:True", "unknown option 'expandable'"),
        ("max_split_size_mb:19", "20 or more"),
        ("large_segment_size_mb:64,max_split_size_mb:32", "64 or more"),
        ("roundup_power2_divisions:3", "powers of two"),
        ("roundup_power2_divisions:[256:1", "name:value"),
        ("garbage_collection_threshold:1", "below 1"),
        ("per_process_memory_fraction:nan", "from 0 to 1"),
        ("backend:cudaMallocAsync", "only PyTorch's native allocator"),
        (None, "must be text"),
    ],
)
def test_refuses_a_bad_conf(conf, message):
    with pytest.raises(tk.BadInput, match=message):
        tk.Allocator(conf)


@pytest.mark.quick
def test_takes_spaces_and_options_that_change_no_sizes():
    allocator = tk.Allocator(" backend:native, pinned_num_register_threads:8, roundup_power2_divisions: 2, ")
    assert allocator.malloc(5 * MiB).size == 6 * MiB
