import re

import pytest

import trainkit as tk
from trainkit.lessons.drill_mysteries import MYSTERIES, deal

NUMBERS = range(1, len(MYSTERIES) + 1)


def dealt(name, folder, seed=1):
    number = next(number for number in NUMBERS if deal(number, seed).name == name)
    return tk.drill(number, seed, folder), deal(number, seed)


NON_REENTRANT = ("use_reentrant=True", "use_reentrant=False")
NO_CHECKPOINT = (r"checkpoint\((\S+), (.*), use_reentrant=True\)", r"\1(\2)")
# For each job, answers besides its own: what to replace, by what, and the words of the verdict.
ANSWERS = {
    "masked_layers": [
        ("keep=keep", "keep", "Solved"),
        ("keep=keep, ", "", "the loss has changed"),
        (*NO_CHECKPOINT, "no longer checkpointed"),
    ],
    "frozen_input": [
        (r"self.embed\(tokens\)(?s:(.*))", r"self.embed(tokens).requires_grad_()\1\nDDP = {}", "Solved"),
        (r"\.requires_grad_\(False\)(?s:(.*))", r"\1\nDDP = {}", "`embed.weight` gets a gradient"),
        (r"(nn.Sequential.*)", r"\1.requires_grad_(False)", "gets no gradient"),
    ],
    "two_views": [
        (r"return self.encode.*", "a, b = self.encode(torch.cat([left, right])).chunk(2); return a @ b.T", "Solved"),
        (r"self.encode\(right\)", "self.encode(right).detach()", "gradient of `stem.weight` has changed"),
        (r"(nn.Sequential.*)", r"\1.requires_grad_(False)", "gets no gradient"),
    ],
    "head_in_loss": [
        (r"return (self.\w+\(x\))(?s:(.*))features = (.*\n.*)model.module(.\w+)\(features\)",
         r"return (z := \1), self\4(z)\2features, out = \3out", "Solved"),
        (r"model.module(.\w+)\(features\)", r"model.module\1(features).detach()", "has changed"),
        ("import torch\n", "import torch  # looked at\n", "has a fault"),
    ],
    "teacher": [
        (r"\.eval\(\)", ".eval().requires_grad_(False)", "Solved"),
        ("32768", "16", "the shape of a batch has changed"),
        (r"make_tower\(4096", "make_tower(64", "the same parameters"),
    ],
    "kept_scores": [
        (r"logits.detach\(\)", "logits.detach().cpu()", "Solved"),
        (r"logits.detach\(\)", "logits.argmin(-1)", "`predictions()` returns has changed"),
        (r"(\w+)\.append", r"\1.clear(); \1.append", "`predictions()` returns has changed"),
    ],
    "running_total": [
        ("def step", "@torch.no_grad()\ndef step", "Solved"),
        (r"\+= loss", "= loss.item()", "`result()` returns has changed"),
        ("def result", "def renamed", "`result()` returns has changed"),
    ],
    "jittered_cache": [
        (r"setdefault\(key.*", "setdefault(i, self.compute(i, 1.0)) * key[1]", "Solved"),
        (r"setdefault\(key", "setdefault(i", "what the loader yields has changed"),
        (r"random.uniform\(0.9, 1.1\)", "1.0", "what the loader yields has changed"),
    ],
    "layers_once": [(*NON_REENTRANT, "was anything wrong"), (*NO_CHECKPOINT, "no longer checkpointed")],
    "longer_clips": [(r"randn\(32", "randn(8", "the shape of a batch"), (r"range\(6\)", "range(3)", "same parameters")],
    "shared_array": [("num_workers=2", "num_workers=1", "was anything wrong"), ("6000", "600", "the loader yields")],
}  # fmt: skip


@pytest.mark.parametrize("name", [mystery.name for mystery in MYSTERIES])
@pytest.mark.slow
def test_each_job_is_what_it_claims_and_its_answer_works(name, tmp_path):
    drill, mystery = dealt(name, tmp_path)
    as_it_came = drill.submit(healthy=True).wait()
    assert as_it_came.verdict == ("faulty" if mystery.edit else "healthy"), as_it_came
    assert len(drill.solved) == (not mystery.edit)
    drill.path.write_text(mystery.solved_code if mystery.edit else mystery.code + "# an edit that is then disowned")
    solved = drill.submit(healthy=not mystery.edit).wait()
    assert solved.verdict == "healthy" and len(drill.solved) == 1, solved


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [pytest.param(name, *each, id=f"{name}-{n}") for name in ANSWERS for n, each in enumerate(ANSWERS[name])],
)
@pytest.mark.slow
def test_an_answer_is_judged_by_its_gradients_and_results(name, old, new, words, tmp_path):
    drill, mystery = dealt(name, tmp_path)
    answer = re.sub(old, new, mystery.code, count=1)
    assert answer != mystery.code
    drill.path.write_text(answer)
    graded = drill.submit().wait()
    assert words in graded.summary and (graded.verdict == "healthy") == (words == "Solved"), graded


@pytest.mark.parametrize(
    ("name", "words"),
    [("two_views", "ready only once"), ("kept_scores", "out of GPU memory"), ("running_total", "peak")],
)
@pytest.mark.slow
def test_the_symptom_is_real_and_gives_no_cause(name, words, tmp_path):
    symptom = dealt(name, tmp_path)[0].symptom().wait()
    assert words in repr(symptom) and not symptom.findings


def test_seeds_change_the_order_and_the_code_and_every_deal_is_valid():
    deals = [[deal(number, seed) for number in NUMBERS] for seed in range(12)]
    assert len({tuple(mystery.name for mystery in hand) for hand in deals}) == 12
    assert len({mystery.code for hand in deals for mystery in hand}) > 5 * len(MYSTERIES)
    for hand in deals:
        assert len({mystery.name for mystery in hand}) == len(MYSTERIES)
        for mystery in hand:
            assert (tk.Source(mystery.solved_code).text != mystery.code) == bool(mystery.edit)


def test_hints_unfold_one_at_a_time_and_last_until_the_job_is_deleted(tmp_path):
    drill, _ = dealt("two_views", tmp_path)
    assert [len(drill.hint()) for _ in range(5)] == [1, 2, 3, 4, 4]
    drill.path.write_text("mine = 1")
    again, _ = dealt("two_views", tmp_path)
    assert (again.source.text, len(again.hints)) == ("mine = 1", 4)
    drill.path.unlink()
    assert dealt("two_views", tmp_path)[0].hints == []
    (progress,) = tmp_path.glob(".*.json")
    progress.write_text('{"hints": ')
    assert len(drill.hint()) == 1


def test_progress_from_the_first_release_opens_with_the_same_jobs(tmp_path):
    (tmp_path / "seed0_job11.py").write_text("mine = 1")
    (tmp_path / ".seed0_job11.json").write_text('{"hints": 2, "solved": true}')
    drill = tk.drill(11, 0, tmp_path)
    assert (drill.source.text, len(drill.hints), drill.solved) == ("mine = 1", 2, [11])
    assert [deal(number, 0).name for number in (1, 6, 11)] == ["kept_scores", "head_in_loss", "running_total"]
