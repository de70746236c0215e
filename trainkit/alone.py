"""Tests a model without its loop: one that came alone, or the model of a script that cannot run here."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from trainkit.errors import BadInput
from trainkit.exhibits import Listing, Note
from trainkit.inject import startup
from trainkit.inject.loop.options import ChosenModel, ModelAlone, TrainingOptions
from trainkit.logs import crashes
from trainkit.logs.missing import MISSING
from trainkit.report import Finding, Fix, Question, Report
from trainkit.run.following import Follower
from trainkit.run.handle import Run
from trainkit.run.job import JobHandle
from trainkit.run.program import Program
from trainkit.run.records import Job
from trainkit.run.session import Session
from trainkit.run.source import Source

LOOP = "Training loop"
_LONGEST_SEARCH_SECONDS = 120


def with_input_shape(program: Program, given: object) -> Program:
    """`given` is one sample's shape, such as (3, 224, 224) or "3, 224, 224". Several inputs are separated by `;`."""
    if given is None or given == "":
        return program
    if program.alone is None:
        raise BadInput("input_shape is for a model that has no data. This job has batches of its own.")
    text = re.sub(r"[)\]]\s*,\s*[(\[]", ";", str(given))
    shapes = tuple(tuple(map(int, re.findall(r"\d+", part))) for part in text.split(";"))
    is_shape = re.fullmatch(r"[\d\s,;x×()\[\]]+", text.replace("torch.Size", ""))
    if not (is_shape and any(shapes) and all(map(all, shapes))):  # an empty shape is one number for each sample
        raise BadInput(f'input_shape must be the shape of one sample, such as "3, 224, 224", not {given!r:.80}')
    return program.with_loop(alone=ModelAlone(shapes))


def answer(session: Session, tool: str, topic: str, program: Program, work: Callable[[Program], Report]) -> Report:
    """The report of `work`, which gets a program that is ready to run."""
    if program.alone is None:
        return work(program)
    chosen = program.alone.chosen or choose(session, program)
    if not isinstance(chosen, ChosenModel):
        session.failed = bool(chosen)
        questions = crashes.questions_after(chosen[0], topic) if chosen else [Question(topic, "not checked", "stopped")]
        facts: dict[str, Any] = {"failed_to_load": True}  # so that `diagnose` does not search again for its next tool
        reason = "".join(f" {each.headline}." for each in chosen[:1] if each.id == MISSING)
        report = Report(tool, "inconclusive", f"The model could not be run.{reason}", findings=chosen, facts=facts)
        return report.answering(questions)
    session.chosen = chosen
    report = work(program.with_loop(alone=replace(program.alone, chosen=chosen)))
    if tool == "fit" and report.verdict == "faulty" and report.findings[0].id == "user-error":  # `check` can tell
        report = report.answering([Question(topic, "not checked", "the error may come from the made-up input")])
    guessed = " Its arguments were made up." if chosen.has_guessed_arguments else ""
    text = f"The model is `{chosen.made_by}`.{guessed} Its input was made up: {chosen.input}."
    lines = Listing(chosen.lines_to_add, "To give your own model or input, add these lines", folded=True)
    facts = {"model": chosen.made_by, "input": chosen.input, "input_shape": chosen.sample_shapes, "made_up": text}
    return replace(
        report, summary=f"{report.summary} {text}", facts=report.facts | facts, exhibits=[*report.exhibits, lines]
    )


def choose(session: Session, program: Program) -> ChosenModel | list[Finding]:
    """The model and its input, or why there is none."""
    assert program.alone is not None
    session.status("working out the model and its input")
    config = startup.JobConfig(seed=True, on_cpu="never" if program.alone.on_shapes else "always", claim_gpus=False)
    job = Job(device="cpu", process_group=False, timeout=_LONGEST_SEARCH_SECONDS)
    handle = replace(program, ranks=None).start(session, config, job)
    record = session.follow(handle, search := _SearchFollower(handle))
    if "too_large" in search.told:
        return choose(session, program.with_loop(alone=replace(program.alone, on_shapes=True)))
    if "cannot_guess" not in search.told:
        return search.told.get("model") or crashes.diagnose(record)
    made_by, what, error, lines = search.told["cannot_guess"]
    advice = "Add these lines after the model's class, and run again."
    detail = f"A wrong guess can cause this, so it is not counted as a fault. The best attempt raised {error}"
    headline = f"trainkit could not work out {what} for `{made_by.partition('(')[0]}`"
    return [Finding("needs-example", headline, detail, fixes=[Fix("add-example", summary=advice, edit=lines)])]


class _SearchFollower(Follower):
    poll_seconds = 0.01

    def __init__(self, handle: JobHandle) -> None:
        self.told: dict[str, Any] = {}
        self._handle = handle

    def entry(self, pid: int, kind: str, payload: Any) -> None:
        self.told[kind] = payload
        if kind in ("too_large", "model", "cannot_guess"):
            self._handle.stop()


def model_of_script(program: Program, report: Report) -> Program | None:
    """The script's model, if the script stopped at something that this machine lacks."""
    if program.loop or not any(finding.id == MISSING for finding in report.findings):
        return None
    source, words = program.source, program.command
    for index, word in enumerate(words):
        if source is None and word.endswith(".py"):
            with suppress(BadInput):
                source = replace(Source.from_file(word), arguments=words[index + 1 :])
    return Program(code=source, loop=TrainingOptions(alone=ModelAlone())) if source else None


def or_its_model(session: Session, program: Program, report: Report, start: Callable[[Program], Run]) -> Report:
    """`report`, joined with a test of the model alone if the script could not run here."""
    if (model := model_of_script(program, report)) is None or session.stopping.is_set():
        return report
    run = start(model)
    tested = run.wait_within(session)
    if "input" not in tested.facts:
        return report
    session.chosen, missing = run.session.chosen, report.findings[0]
    is_faulty = tested.verdict == "faulty"
    summary = f"{missing.headline}, so the loop was not run. The model was tested alone, with random weights. "
    joined = replace(
        tested,
        summary=summary + tested.summary,
        facts=tested.facts | {"made_up": summary + tested.facts["made_up"]},
        findings=[*tested.findings, missing] if is_faulty else [missing, *tested.findings],
        exhibits=[each for each in tested.exhibits if not (isinstance(each, Note) and each in report.exhibits)],
    )
    return joined.answering([*tested.questions, Question(LOOP, "not checked", missing.headline)])
