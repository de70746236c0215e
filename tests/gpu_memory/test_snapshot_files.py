import bz2
import gzip
import io
import os
import pickle
import random
import sys
import zipfile

import pytest

import trainkit as tk
from tests.gpu_memory.recorded import TRUTH, contents, path_of, report_on
from trainkit.gpu_memory.replay import snapshot as snapshot_reader
from trainkit.gpu_memory.replay import unpickling

WHOLE = pickle.dumps(contents("streams"))
DAMAGED_KEYS = {"action", "addr", "address", "size", "total_size", "stream", "state", "frames", "device_free"}


def zipped(**members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        WHOLE,
        WHOLE + b"\r\n",
        pickle.dumps(contents("streams"), protocol=2),
        gzip.compress(WHOLE),
        bz2.compress(WHOLE),
        zipped(**{"a.pickle": WHOLE, "__MACOSX/._a.pickle": b""}),
        zipped(**{"archive/data.pkl": WHOLE, "archive/version": b"3"}),
    ],
    ids=["plain", "newline", "protocol 2", "gzip", "bzip2", "zip", "torch.save"],
)
def test_files_as_people_pass_them_on(tmp_path, data):
    path = tmp_path / "-snap shöt"
    path.write_bytes(data)
    assert tk.replay(str(path)).facts["peak_reserved_bytes"] == TRUTH["streams"]["peak_reserved_bytes"]


@pytest.mark.parametrize(
    "data, message",
    [
        (b"", "is empty"),
        (WHOLE[:-100], "cut short"),
        (WHOLE[:-100] + b".", "cut short"),
        (gzip.compress(WHOLE)[:-100], "cut short"),
        (zipped(a=WHOLE)[:-100], "cut short"),
        (zipped(a=WHOLE, b=WHOLE), "zip of 2 files"),
        (b"<html>", "not a pickle"),
        (b"version https://git-lfs.example/spec/v1", "Git LFS pointer"),
        (pickle.dumps({"epoch": 3}), "no list of segments"),
        (pickle.dumps({"segments": [], "device_traces": [[]]}), "before anything was put on a GPU"),
        (pickle.dumps({"segments": [{"address": 0}]}), "an entry has no 'total_size'"),
        (pickle.dumps({"segments": [], "device_traces": [[{"action": "alloc", "addr": 0, "size": -1}]]}), "range"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_file_and_the_cause(tmp_path, data, message):
    path = tmp_path / "given.pickle"
    path.write_bytes(data)
    with pytest.raises(tk.BadInput, match=f"given.pickle .*{message}"):
        tk.replay(path)


def test_a_pickle_that_would_run_code_is_refused_unrun(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "given").write_bytes(pickle.dumps({"segments": [MakesAFolder()]}))
    with pytest.raises(tk.BadInput, match="refers to .*mkdir.* Nothing in it was run"):
        tk.replay(tmp_path / "given")
    assert not (tmp_path / "ran").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="the reader's memory is limited on Linux only")
def test_a_few_bytes_cannot_take_the_machines_memory(tmp_path):
    memo_slot_in_the_billions = pickle.PROTO + b"\x04" + pickle.NONE + pickle.LONG_BINPUT + b"\xff\xff\xff\x7f."
    (tmp_path / "given").write_bytes(memo_slot_in_the_billions)
    with pytest.raises(tk.BadInput, match="not a (memory )?snapshot"):
        tk.replay(tmp_path / "given")


def test_size_limits_are_stated(tmp_path, monkeypatch):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(unpickling.LARGEST_FILE + (1 << 30))
    with pytest.raises(tk.BadInput, match="is 5.00 GiB, and the limit is 4.00 GiB"):
        tk.replay(tmp_path / "huge")
    monkeypatch.setattr(unpickling, "LARGEST_FILE", 1024)
    with pytest.raises(tk.BadInput, match="unpacks to more than the limit of 1.00 KiB"):
        unpickling.read_file(path_of("streams"))
    monkeypatch.setattr(snapshot_reader, "MOST_EVENTS", 10)
    with pytest.raises(tk.BadInput, match="the limit is 10"):
        report_on("streams")


def test_bad_arguments(tmp_path):
    for path, options, message in [
        (tmp_path / "absent", {}, "absent cannot be read"),
        (tmp_path, {}, "is a folder"),
        ({"segments": []}, {}, "must be the path of a file"),
        (path_of("streams"), {"gpu": "big"}, "gpu must be"),
        (path_of("streams"), {"conf": "fast:True"}, "unknown option"),
    ]:
        with pytest.raises(tk.BadInput, match=message):
            tk.replay(path, **options)


@pytest.mark.parametrize("name", ["oom_fragmentation", "streams_expandable", "private_pool"])
def test_damage_to_any_field_ends_in_a_report_or_a_refusal(name):
    rng, outcomes, original = random.Random(name), set(), pickle.dumps(contents(name))
    for _ in range(150):
        snapshot = pickle.loads(original)
        trace = snapshot["device_traces"][0]
        del trace[: rng.choice([0, rng.randrange(len(trace))])]
        blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
        for victim in rng.choices([*trace, *snapshot["segments"], *blocks], k=2):
            key = rng.choice([key for key in victim if key in DAMAGED_KEYS])
            victim[key] = rng.choice([None, "x", [], -1, 0, 512, 1 << 30, 1 << 62, 1 << 70, rng.choice(trace).get(key)])
        try:
            outcomes.add(report_on(snapshot).verdict)
        except tk.BadInput as error:
            assert "is a damaged snapshot" in str(error)
            outcomes.add("refused")
    assert {"refused", "inconclusive"} <= outcomes or {"refused", "faulty"} <= outcomes
