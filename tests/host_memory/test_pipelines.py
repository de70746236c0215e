"""Each mechanism and each look-alike once, in real processes. Causes are known by construction."""

import pytest

import trainkit as tk
from tests.host_memory.conftest import needs_pss, slow_except, watched
from trainkit.host_memory.report.wording import MECHANISMS
from trainkit.report import catalog
from trainkit.run.source import Source
from trainkit.units import GiB, KiB, MiB

pytestmark = needs_pss

# pipeline: growth, where, finding, first name, part of the line blamed
GROWING = {
    "caption_records": ("bounded", "workers", "copy-on-access", "Captions.records", "self.records[i]"),
    "class_registry": ("leak", "workers", "growing-collection", "Sample.everything", "everything.append"),
    "closure_metric": ("leak", "main", "growing-collection", "update.scores", "torch.cat"),
    "cycled_pairs": ("bounded", "main", "cycled-loader", "Pairs.unlabelled", "itertools.cycle"),
    "default_memo": ("leak", "main", "growing-cache", "remember.history", ".append(value)"),
    "epoch_workers": ("bounded", "workers", "growing-collection", "Mixup.earlier", "earlier.append"),
    "feature_hooks": ("leak", "main", "piled-up-hooks", "model.1._forward_hooks", "register_forward_hook"),
    "first_epoch_cache": ("bounded", "main", "growing-collection", "Images.decoded", "self.decoded[index] ="),
    "house_prices": ("leak", "main", "kept-graph", "total", "total += loss"),
    "kept_iterators": ("leak", "main", "abandoned-workers", "FirstBatches.started", "started.append"),
    "linked_samples": ("bounded", "main", "garbage-cycles", None, None),
    "loaded_annotations": ("bounded", "workers", "growing-collection", "Annotated.annotations", "annotations[index]"),
    "loss_plots": ("leak", "main", "open-figures", "matplotlib.pyplot.figures", "plt.figure()"),
    "lru_decoder": ("bounded", "main", "growing-cache", "Videos.decode", "def decode"),
    "mapped_frames": ("leak", "main", "native-leak", "grab", "memset"),
    "mask_metrics": ("leak", "main", "kept-worker-batches", "targets", "targets.append(mask)"),
    "memoised_crops": ("leak", "main", "growing-cache", "crop", "def crop"),
    "patch_pool": ("bounded", "workers", "pinned-views", "RandomPatch.pool", "self.pool.append"),
    "raw_frames": ("leak", "workers", "native-leak", "decode", "libc.malloc("),
    "reid_occlusion": ("bounded", "workers", "pinned-views", "Occlude.patches", "self.patches.append"),
    "replay_buffer": ("bounded", "main", "growing-collection", "Replay.states", "self.states.append"),
    "ring_buffer": ("bounded", "main", "filling-buffer", "frames", "frames[next"),
    "running_statistics": ("leak", "main", "kept-graph", "Normalise.mean", "self.mean = 0.1"),
    "scene_detector": ("bounded", "main", "kernel-cache", "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "interpolate"),
    "sentence_vectors": ("leak", "main", "pinned-views", "vectors", "vectors.append"),
    "shard_readers": ("leak", "main", "open-files", "Shards.readers", "readers.append"),
    "shuffled_cache": ("bounded", "workers", "growing-cache", "Spectrograms.loaded", "self.loaded[path] ="),
    "speech_features": ("leak", "workers", "growing-cache", "Utterances.features", "self.features[key] ="),
    "step_logger": ("leak", "main", "piled-up-hooks", "logging.getLogger('train').handlers", "addHandler"),
    "validation_outputs": ("leak", "main", "kept-graph", "outputs", "outputs.append"),
    "video_clips": ("leak", "main", "abandoned-threads", "Prefetcher.fill", "ready.put(batch)"),
}
# What the pipeline's own numbers say that the facts must be.
EXPECTED = {
    "cycled_pairs": {"ceiling_bytes": 1000 * 4 * 3 * 64 * 64 * 4},
    "epoch_workers": {"ceiling_bytes": 800 * 3 * 64 * 64 * 4},
    "lru_decoder": {"ceiling_bytes": 20_000 * 64 * KiB},
    "mask_metrics": {"bytes_per_step": 8 * 64 * 64 * 8},
    "patch_pool": {"ceiling_bytes": 2 * 50_000 * 3 * 256 * 128 * 4},
    "raw_frames": {"bytes_per_step": 16 * 160 * 160},
    "reid_occlusion": {"ceiling_bytes": 2 * 800 * 3 * 128 * 64 * 4},
    "replay_buffer": {"ceiling_bytes": 10_000 * 64 * KiB},
    "ring_buffer": {"ceiling_bytes": 500 * MiB},
    "sentence_vectors": {"bytes_per_step": 8 * 128 * 128 * 4},
    "speech_features": {"bytes_per_step": 16 * 80 * 128 * 4},
}
HEALTHY = {
    "healthy_accumulation": None,
    "healthy_classifier": "slow-growth",
    "healthy_epoch_outputs": None,
    "healthy_flushes": "sawtooth",
    "healthy_memmap": "mapped-files",
    "healthy_prefetcher": None,
    "healthy_sentences": "slow-growth",
    "healthy_stream": None,
    "retrieval_scores": "sawtooth",
    "sensor_windows": "summed-rss",
}


DEFAULT = ("lru_decoder", "mask_metrics", "reid_occlusion", "shuffled_cache", "step_logger")


@pytest.mark.parametrize("name", slow_except(GROWING, *DEFAULT))
def test_growth_is_classified_and_its_holder_named(name):
    growth, where, finding_id, holder, line = GROWING[name]
    report = watched(name)
    assert (report.facts["growth"], report.facts["where"]) == (growth, where), report
    root = report.findings[0]
    assert root.id == finding_id, report
    assert root.names[:1] == ([holder] if holder else []), report
    assert line is None or line in root.locations[0].code, report
    for key, size in EXPECTED.get(name, {}).items():
        assert report.facts[key] == pytest.approx(size, rel=0.05)
    assert growth != "leak" or (report.verdict == "faulty" and report.facts["seconds_left"] > 0)


@pytest.mark.parametrize("name", slow_except(HEALTHY, "healthy_flushes"))
def test_a_healthy_pipeline_is_flat_and_its_look_alike_explained(name):
    report = watched(name)
    assert (report.verdict, report.facts["growth"], report.findings) == ("healthy", "flat", []), report
    assert HEALTHY[name] is None or HEALTHY[name] in report.facts["look_alikes"]


@pytest.mark.slow
def test_heap_fragmentation_is_blamed_on_the_small_arrays_that_are_kept():
    report = watched("small_predictions")
    assert report.facts["gained_bytes"] > 100 * MiB
    (finding,) = report.findings
    assert (report.facts["growth"], finding.id, finding.names[0]) == ("leak", "heap-fragmentation", "predictions")
    assert "predictions.append" in finding.locations[0].code


def test_a_ceiling_is_multiplied_by_workers_and_ranks_and_one_that_cannot_fit_is_a_fault():
    alone, crowded = watched("replay_buffer"), watched("replay_buffer", ranks=10_000)
    assert (alone.verdict, alone.facts["runs_out"]) == ("healthy", None)
    assert (crowded.verdict, crowded.facts["growth"]) == ("faulty", "bounded")
    assert crowded.facts["ceiling_bytes"] == pytest.approx(10_000 * alone.facts["ceiling_bytes"], rel=0.01)
    assert crowded.facts["ceiling_bytes"] > 1000 * GiB and crowded.basis_of["ceiling_bytes"] == "modelled"
    assert "10,000 ranks" in crowded.findings[0].detail


@pytest.mark.slow
def test_a_few_mib_of_garbage_are_no_leak():
    report = watched("linked_samples", "\ndef step(batch):\n    Sample().pixels = torch.rand(9_000)\n")
    assert (report.facts["growth"], report.findings[0].id) == ("bounded", "garbage-cycles"), report


def test_state_in_an_imported_module_is_named_with_its_own_file(tmp_path):
    (tmp_path / "bookkeeping.py").write_text("SEEN = []\n\n\ndef note(value):\n    SEEN.append(value)\n")
    script = tmp_path / "train.py"
    script.write_text(
        "import torch\nimport bookkeeping\n"
        "def make_loader(): return range(100)\n"
        "def step(batch): bookkeeping.note(torch.ones(20_000))\n"
    )
    (finding,) = tk.watch(Source.from_file(script), epochs=3).wait().findings
    assert finding.names[0] == "bookkeeping.SEEN"
    assert (finding.locations[0].file, finding.locations[0].line) == (str(tmp_path / "bookkeeping.py"), 5)


def test_every_mechanism_has_a_catalog_entry():
    assert set(MECHANISMS) <= set(catalog.entries())
