import json
import os
import socket
from pathlib import Path

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trainkit as tk
from tests.report.samples import full_report
from trainkit.report import storage
from trainkit.report import storage as storage_format
from trainkit.views import html

pytestmark = pytest.mark.quick

RELEASED = Path(__file__).parent / "format_1"


@pytest.fixture
def saved(tmp_path):
    full_report("数据").save(tmp_path / "report.json")
    return tmp_path / "report.json"


def test_json_reopens_whole(saved):
    assert tk.load(saved) == full_report("数据")
    assert json.loads(saved.read_text(encoding="utf-8")) == full_report("数据").to_dict()


@pytest.mark.parametrize("verb", ["launch", "check", "watch", "fit", "replay", "explain"])
def test_a_format_1_file_of_each_verb_opens_whole(verb):
    report = tk.load(RELEASED / f"{verb}.json")
    assert report.to_dict() == json.loads((RELEASED / f"{verb}.json").read_text(encoding="utf-8"))
    assert report.verb == verb and "<img" in html.page(report)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_that_powershell_wrote_reopens(saved, encoding):
    saved.write_text(saved.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert tk.load(saved) == full_report("数据")


def test_results_that_json_cannot_hold():
    report, cycle = full_report(), []
    cycle.append(cycle)
    report.results = [float("nan"), numpy.float32(0.5), numpy.arange(2), {1: b"x"}, cycle]
    assert json.loads(storage.to_json(report))["results"] == [None, 0.5, [0, 1], {"1": "b'x'"}, ["…"]]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda text: "", "is empty"),
        (lambda text: text[:200], "cut short"),
        (lambda text: "[" * 100_000, "not valid JSON"),
        (lambda text: '{"cells": []}', "not a trainkit report"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "format 2, which is newer"),
        (lambda text: text.replace('"faulty"', '"fine"'), "report.verdict is 'fine'"),
        (lambda text: text.replace('"line": 3', '"line": "<b>"'), r"findings\[0\].locations\[0\].line"),
        (lambda text: text.replace('"x": [0, 1, 2]', '"x": [0]'), "1 x values and 3 y values"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(saved, change, words):
    saved.write_text(change(saved.read_text(encoding="utf-8")), encoding="utf-8")
    with pytest.raises(tk.BadInput, match=words):
        tk.load(saved)


def test_a_missing_or_oversized_file_is_refused(saved):
    os.truncate(saved, storage.LARGEST_REPORT + 1)
    with pytest.raises(tk.BadInput, match="limit of 256 MiB"):
        tk.load(saved)
    with pytest.raises(tk.BadInput, match="No such file"):
        tk.load(saved.with_name("absent.json"))


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from places(item)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.data(), st.sampled_from([None, True, -1, 1e308, "<x>", [], [[]], {}, {"kind": []}]))
def test_any_one_damaged_field_is_refused_or_still_prints(data, replacement):
    plain = full_report().to_dict()
    holder, key = data.draw(st.sampled_from(list(places(plain))))
    holder[key] = replacement
    try:
        report = storage_format.from_dict(plain)
    except storage_format.Damaged as error:
        assert str(error).startswith("report")
    else:
        assert repr(report).startswith("FAULTY")


def test_a_failed_write_keeps_the_old_file(saved, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(tk.BadInput, match="No space left"):
        full_report("newer").save(saved)
    assert tk.load(saved) == full_report("数据") and list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize(("name", "words"), [("report.pdf", "must end in"), ("absent/report.md", "does not exist")])
def test_a_bad_destination_is_named(tmp_path, name, words):
    with pytest.raises(tk.BadInput, match=words):
        full_report().save(tmp_path / name)


def test_the_html_page_needs_no_other_file(tmp_path):
    full_report().save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.count("src=") == page.count('src="data:image/png') == 2 and "href=" not in page


def test_markdown_names_the_versions_but_no_home_or_host(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "desk7.corp.example")
    monkeypatch.setenv("HOME", "/scratch/u1234")
    report = full_report(
        "/home/alpha/net.py /mnt/nfs/home/bravo/x C:\\Users\\charlie delta\\net.py /Users/echo /scratch/u1234/env\n"
        "desk7 at 10.1.2.3, host : node-a, node-a again\ngpu12:51:77 [0] NCCL WARN\ncublas==12.1.3.1 torch/root/x"
    )
    report.environment = {"torch": "2.4.0", "hardware": "8 cores"}
    report.save(tmp_path / "report.md")
    text = (tmp_path / "report.md").read_text(encoding="utf-8")
    private = ["alpha", "bravo", "charlie", "delta", "echo", "u1234", "desk7", "10.1.2.3", "node-a", "gpu12"]
    assert [word for word in private if word in text] == []
    assert all(word in text for word in ("torch 2.4.0", "8 cores", "~/net.py", "12.1.3.1", "torch/root/x"))
    assert "alpha" in report.summary


def as_markdown(text, tmp_path):
    full_report(text).save(tmp_path / "report.md")
    return (tmp_path / "report.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("line", "private"),
    [
        ("/global/homes/a/alpha7/net.py", "alpha7"),
        ("/home1/01234/alpha7/net.py", "alpha7"),
        ("/users/alpha7/net.py", "alpha7"),
        ("/afs/site.example/user/a/alpha7/net.py", "alpha7"),
        ("Connection reset by peer [2001:db8:85a3::8a2e:370]:29500", "85a3"),
        ("Connect to fe80::1ff:fe23%eth0<4711> failed", "fe23"),
        ("Connection closed by [::ffff:10.1.2.3]:29500", "10.1.2.3"),
        ("could not reach 10.1.2.3. Giving up", "10.1.2.3"),
        ("while trying to connect to (cluster-n7, 29500).", "cluster-n7"),
        ("Connection closed by remote peer cluster-n7.example<45812>", "cluster-n7"),
        ("  rdzv_endpoint    : cluster-n7:29500", "cluster-n7"),
        ("torchrun --rdzv-endpoint=cluster-n7:29500", "cluster-n7"),
        ("SLURM_JOB_NODELIST=cluster-n[07-09],other3", "other3"),
        ("'SLURM_JOB_NODELIST': 'cluster-n[07-09]'", "cluster-n"),
    ],
)
def test_markdown_loses_the_names_that_clusters_print(line, private, tmp_path):
    assert private not in as_markdown(line, tmp_path)


@pytest.mark.parametrize(
    "line",
    [
        "RANK or MASTER_ADDR expected",
        "(batch, 1024)",
        "at 2025:09:14:52",
        "c10::Error",
        "x[1000::2]",
        "nvcc 12.1.3.1.7",
        "[::1]:29500",
    ],
)
def test_markdown_keeps_what_only_looks_like_an_address(line, tmp_path):
    assert line in as_markdown(line, tmp_path)
