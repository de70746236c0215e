import gzip
import json
import re

import pytest

import trainkit as tk
from tests.logs.disguises import DISGUISES
from tests.logs.messages import CASES, TRUTH, case, essence
from trainkit.logs.rules.matches import RULES
from trainkit.logs.rules.tracebacks import Squeezed, phrase
from trainkit.report import catalog

# Already wrapped, escaped or full of terminal codes, which a second disguise would tear apart.
DISGUISED = {"04", "07", "10", "23", "31", "35"}


@pytest.mark.quick
@pytest.mark.parametrize("name", TRUTH)
def test_the_root_cause_and_its_facts(name):
    report, truth = tk.explain(CASES / f"{name}.log"), TRUTH[name]
    text = " ".join(repr(report).split())
    assert all(re.search(pattern, text) for pattern in truth.get("says", ()))
    assert not any(re.search(pattern, text) for pattern in truth.get("never_says", ()))
    if not truth["ids"]:
        assert (report.verdict, report.findings) == ("inconclusive", [])
        assert re.match(r"[\w.]+Error: ", report.facts["first_exception"])
        return
    root = report.findings[0]
    assert report.verdict == "faulty" and root.id in truth["ids"]
    assert {key: root.facts[key] for key in truth["facts"]} == pytest.approx(truth["facts"], abs=2)
    assert all(root.facts[key] == truth["facts"][key] for key in truth["facts"] if not key.endswith("_bytes"))
    assert root.fixes and all(finding.id in catalog.entries() for finding in report.findings)


@pytest.mark.parametrize("disguise", DISGUISES)
def test_a_disguised_log_gives_the_same_result(disguise):
    for name in TRUTH.keys() - DISGUISED - ({"appended_runs"} if disguise == "flattened" else set()):
        clean, damaged = tk.explain(case(name)), tk.explain(DISGUISES[disguise](case(name)))
        assert essence(damaged) == essence(clean), name


def notebook(text):
    outputs = [{"output_type": "stream", "name": "stderr", "text": text.splitlines(keepends=True)}]
    prose = {"cell_type": "markdown", "source": ["RuntimeError: received 0 items of ancdata"]}
    return json.dumps({"cells": [prose, {"cell_type": "code", "source": [], "outputs": outputs}]}, indent=1).encode()


FILES = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("ascii", "replace").decode().encode("utf-16-le"),
    "utf-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "gbk": lambda text: ("训练日志\n" + text).encode("gbk", "replace"),
    "latin-1": lambda text: ("époque 3\n" + text).encode("latin-1", "replace"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzipped utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "holes": lambda text: b"step 1\n" + bytes(5000) + text.encode(),
    "notebook": notebook,
}


@pytest.mark.quick
@pytest.mark.parametrize("form", FILES)
def test_a_file_saved_another_way_gives_the_same_result(form, tmp_path):
    for name in ("02", "07", "11", "18", "31", "37"):
        (tmp_path / "job.log").write_bytes(FILES[form](case(name)))
        assert essence(tk.explain(tmp_path / "job.log")) == essence(tk.explain(case(name))), name


@pytest.mark.quick
def test_every_id_in_the_samples_has_a_whole_catalog_entry():
    for id in {id for truth in TRUTH.values() for id in truth["ids"]} | {"ddp-unsynced-grads"}:
        assert len(catalog.entries()[id].sections) == 6


@pytest.mark.quick
def test_the_shortcut_past_a_rule_never_hides_a_match():
    odd = ["errors? here", "a(b)|failed", r"x\|y|[|(]z|(p|q(r))s", "lo*ss", r"\[rank\d\]"]
    patterns = [*odd, *(rule.phrase for rule in RULES)]
    logs = [path.read_text(errors="replace") for path in CASES.glob("*.log")]
    texts = [*map(Squeezed, [*logs, "error here", "qrs", "lss"])]
    matches = [(text, pattern) for text in texts for pattern in patterns if phrase(pattern).search(text.text)]
    assert set(odd) <= {pattern for _, pattern in matches}
    assert [pattern for text, pattern in matches if not text.may_hold(pattern)] == []
    assert sum(map(Squeezed("step 1, loss 0.5").may_hold, patterns)) < len(patterns) / 4
