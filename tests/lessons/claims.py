"""What each lesson's text says, checked on the variables that its cells leave behind."""

import platform
from functools import partial
from types import SimpleNamespace

from trainkit.run import host_meter
from trainkit.units import GiB, MiB


def check(lesson, variables):
    if claims := globals().get(f"lesson_{int(lesson[:2])}"):
        claims(SimpleNamespace(**variables))


def cause(report):
    return report.findings[0].id


def outcomes(report):
    return {fix.id: fix.outcome for fix in report.findings[0].fixes}


def lesson_0(left):
    assert left.run.wait().results == [240, 240]


def lesson_1(left):
    assert left.old["checkpoint(f, x, use_reentrant=True)"].result == "ValueError"
    assert left.middle["checkpoint(f, x, use_reentrant=False)"].result == "non-reentrant"
    assert {each["checkpoint(f, x)"].result for each in (left.old, left.middle, left.recent, left.yours)} == {
        "reentrant"
    }
    assert cause(left.deleted) == "ddp-ready-twice" and outcomes(left.deleted)["find-unused-on"] == "fails"
    assert left.kept.verdict == left.single.verdict == "healthy"
    assert left.old["DDP, once per clip: checkpoint(f, x)"].result == "runs"
    plain, in_fours, whole = (left.costs.facts[label] for label in left.stacks)
    assert in_fours["peak_bytes"] < plain["peak_bytes"] / 3 and whole["peak_bytes"] > 0.9 * plain["peak_bytes"]
    assert whole["held_bytes"] < plain["held_bytes"] / 100 and 1.25 < in_fours["flops"] / plain["flops"] < 1.4
    thin = {size: partial(left.thin_stack, size) for size in (1, 4, 16)}
    peaks = left.compare_costs(thin, partial(left.torch.randn, 1024, 64)).wait().facts
    assert 1.5 * peaks[4]["peak_bytes"] < min(peaks[1]["peak_bytes"], peaks[16]["peak_bytes"])
    almost = left.exercises.lowest_peak(2, left.Stack, partial(left.torch.randn, 256, 64))
    assert almost.verdict == "healthy" and "almost the same" in almost.summary


def lesson_2(left):
    assert "marked as ready twice" in left.crash.findings[0].facts["message"]
    fixes = outcomes(left.proof.wait())
    assert (fixes["non-reentrant"], fixes["static-graph"], fixes["find-unused-on"]) == ("works", "works", "fails")
    apart = left.trained.results[0]
    assert apart["reentrant"][-1] > 0.01 and max(apart["non-reentrant"]) == 0
    assert cause(left.silent) == "ddp-ready-twice" and left.silent.findings[0].facts["silent"]
    assert (cause(left.hang.wait()), left.evened.wait().verdict) == ("ddp-rank-mismatch", "healthy")
    assert (cause(left.grown), left.grown.findings[0].facts["step"]) == ("ddp-static-graph-changed", 5)
    assert cause(left.unsynced) == "ddp-unsynced-grads"


def lesson_3(left):
    def overhead(report):
        return report.facts["peak_reserved_bytes"] / report.facts["peak_allocated_bytes"]

    assert overhead(left.growing) > 2 and len(set(left.growing.facts["allocated_between_steps_bytes"])) == 1
    crowded = left.crowded.facts
    assert crowded["out_of_memory"] and crowded["stranded_bytes"] > crowded["failed_request_bytes"] / 2
    assert not left.fixed.facts["out_of_memory"] and overhead(left.fixed) < 1.05
    assert not left.clips("growing", "12GiB").wait().facts["out_of_memory"]
    assert overhead(left.clips("longest first", "12GiB").wait()) < 1.05
    between = left.leak.facts["allocated_between_steps_bytes"]
    assert left.leak.facts["out_of_memory"] and between == sorted(set(between))
    _, emptied, collected, unsplit, expandable = (report.facts for report in left.advice.values())
    assert [facts["out_of_memory"] for facts in (emptied, collected, unsplit)] == [False, True, False]
    assert min(emptied["driver_calls"], unsplit["driver_calls"]) > 2 * expandable["driver_calls"]
    assert (cause(left.died), left.died.findings[0].fixes[0].id) == ("cuda-oom-fragmentation", "expandable-segments")


def lesson_4(left):
    def growth(*reports):
        return [report.facts["growth"] for report in reports]

    assert growth(left.pool) == ["bounded"] and left.pool.findings[0].names[0] == "Occlude.patches"
    assert left.pool.findings[0].fixes[0].id == "clone-the-slice"
    assert ("MALLOC_MMAP_THRESHOLD_=65536" in repr(left.pool)) == (platform.libc_ver()[0] == "glibc")
    assert 9 * GiB < left.pool.facts["ceiling_bytes"] < 10 * GiB
    peak = "peak_total_bytes" if host_meter.has_pss() else "peak_summed_rss_bytes"
    assert left.copies.facts[peak] < left.pool.facts[peak] - 80 * MiB
    assert (cause(left.graph), left.graph.findings[0].names[0]) == ("kept-graph", "total")
    assert growth(left.graph, left.number) == ["leak", "flat"]
    assert left.apart.facts["bytes_per_step"] < left.pool.facts["bytes_per_step"] / 10
    assert cause(left.abandoned) == "abandoned-threads"
    assert growth(left.abandoned, left.shorter, left.reused) == ["leak", "leak", "flat"]
    assert [finding.id for finding in left.kept.findings] == ["kept-worker-batches", "fd-exhausted"]
    assert left.kept.findings[0].fixes[0].outcome == "works"
    if not host_meter.has_pss():
        assert left.copied.verdict != "healthy" and "PSS" in repr(left.copied)
        return
    assert (cause(left.copied), left.copied.facts["where"]) == ("copy-on-access", "workers")
    really = left.copied.facts["peak_total_bytes"]
    assert left.copied.facts["peak_summed_rss_bytes"] > 1.5 * really
    assert growth(left.packed) == ["flat"] and left.packed.facts["peak_total_bytes"] < really
    tried = left.tried.facts["remedies"]
    assert tried["no-workers"]["growth"] == tried["spawn"]["growth"] == "flat"
    assert tried["persistent-on"]["outcome"] == "fails"
    assert any("epoch 1" in mark.label for mark in left.tried.exhibits[0].marks)
    assert tried["spawn"]["peak_total_bytes"] > left.tried.facts["peak_total_bytes"]


def lesson_5(left):
    report = left.job.wait()
    answers = {question.topic.split()[0]: question.answer for question in report.questions}
    assert (answers["Gradients"], answers["GPU"], answers["Host"]) == ("failed", "passed", "failed")
    assert (cause(report), report.findings[1].names[0]) == ("ddp-ready-twice", "seen")
