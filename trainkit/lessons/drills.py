"""Mystery jobs. The learner sees a symptom, edits the job's file, and has the answer checked by running it."""

import difflib
import math
import os
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import trainkit
from trainkit.errors import BadInput, require_count
from trainkit.lessons import drill_workloads
from trainkit.lessons.drill_mysteries import GPU_SIZE, GPU_STEPS, MYSTERIES, deal
from trainkit.report import Report, Verdict
from trainkit.report.exhibits import Curves, Exhibit, Listing, Note
from trainkit.runner.run import Run
from trainkit.runner.session import Session
from trainkit.runner.source import Source


def drill(number: int, seed: int = 0, folder: str | os.PathLike[str] = "drills") -> "Drill":
    """One of the mystery jobs, numbered from 1. Its code is written to `folder`, unless it is already there."""
    return Drill(require_count("number", number, most=len(MYSTERIES)), require_count("seed", seed, 0), Path(folder))


class Drill:
    def __init__(self, number: int, seed: int, folder: Path) -> None:
        self.title = f"Drill {number} of {len(MYSTERIES)}"
        self._mystery = deal(number, seed)
        self.ticket = self._mystery.ticket
        self._hints_shown = 0
        self.path = folder / f"seed{seed}_job{number}.py"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError), self.path.open("x", encoding="utf-8") as file:
                file.write(self._mystery.code)
        except OSError as error:
            raise BadInput(f"Cannot write {self.path}: {error.strerror}") from None
        self._file = self.path.resolve()

    @property
    def source(self) -> Source:
        """The job's file as it is now saved, ready for `check`, `watch` or `fit`."""
        return Source.from_file(self._file)

    def symptom(self) -> Run:
        """Run the job as its owner would, and show only what they would see."""
        source = self.source
        return Run(lambda session: self._observe(session, source), verb="drill")

    def hint(self) -> list[Exhibit]:
        """The hints so far, and one more. The answer comes last."""
        self._hints_shown += 1
        hints = self._mystery.hints
        shown: list[Exhibit] = [Note(hint, f"Hint {n}") for n, hint in enumerate(hints[: self._hints_shown], 1)]
        return [*shown, self._answer()] if self._hints_shown > len(hints) else shown

    def submit(self, healthy: bool = False) -> Run:
        """Check the edited file by running it. With `healthy`, claim that the job never needed an edit."""
        source = Source(self._mystery.code) if healthy else self.source
        return Run(lambda session: self._grade(session, source, healthy), verb="drill")

    def __repr__(self) -> str:
        return f"{self.title} ({self.path}): {self.ticket}"

    def _ipython_display_(self) -> None:
        import_module("trainkit.lessons.drill_panel").show(self)

    def _answer(self) -> Exhibit:
        if self._mystery.edit is None:
            return Note("The job is healthy.", "The answer", folded=True)
        lines = difflib.ndiff(self._mystery.code.splitlines(), self._mystery.solved_code.splitlines())
        return Listing("\n".join(line for line in lines if line[0] in "+-"), "One answer", diff=True, folded=True)

    def _examine(self, source: Source) -> Run:
        if self._mystery.verb == "fit":
            return trainkit.fit(source, gpu=GPU_SIZE, steps=GPU_STEPS, measure=False, search=False)
        return trainkit.check(source, fixes=False) if self._mystery.verb == "check" else trainkit.watch(source)

    def _observe(self, session: Session, source: Source) -> Report:
        verb = self._mystery.verb
        if verb == "fit":
            run = self._examine(source)
        elif verb == "check":
            run = trainkit.launch(drill_workloads.train, source, ranks=2, device="cpu")
        else:
            run = trainkit.launch(drill_workloads.load_data, source, device="cpu")
            session.history = run.session.history
        seen = _outcome(session, run)
        curves = [each for each in seen.exhibits if isinstance(each, Curves)][:1]
        report = Report(
            "drill", "inconclusive", "The job ran to its end, which proves nothing yet.", seen.basis, exhibits=[*curves]
        )
        if run.state == "stopped":
            report.summary = "The job was stopped."
        elif seen.facts.get("fits") is False:
            report.verdict, report.summary = "faulty", "The job runs out of GPU memory."
        elif seen.findings and (verb != "fit" or seen.facts.get("fits") is None):
            facts = seen.findings[0].facts
            error = f"{facts['exception']}: {facts['message']}" if "message" in facts else seen.findings[0].headline
            report.verdict, report.summary, report.exhibits = "faulty", "The job died.", [Listing(error)]
        return report

    def _grade(self, session: Session, source: Source, claims_healthy: bool) -> Report:
        session.status("running your answer")
        seen = _outcome(session, self._examine(source))
        is_healthy_job = self._mystery.edit is None
        if seen.verdict == "inconclusive":
            return _graded("inconclusive", "No verdict: the run did not settle it.", seen)
        if seen.verdict == "faulty":
            if claims_healthy:
                return _graded("faulty", "Not so: it was run as it came, and it has a fault.")
            return _graded("faulty", "Not yet: the job, as saved, has a fault.", seen)
        if claims_healthy:
            return _graded("healthy", "Solved: the job was healthy all along.", seen)
        if is_healthy_job:
            return _graded("inconclusive", "Your version is healthy. But was anything wrong with the original?")
        session.status("checking that the job still does its work")
        if objection := self._objection(session, source, seen):
            return _graded("inconclusive" if session.stopping.is_set() else "faulty", objection)
        return _graded("healthy", "Solved: the fault is gone, and the job does the same work.", seen)

    def _objection(self, session: Session, source: Source, seen: Report) -> str:
        verb = self._mystery.verb
        if "checkpoint(" in self._mystery.code and not seen.facts.get("checkpoints"):
            return "Not yet: the fault is gone, but so is the checkpointing, which this job needs."
        yours, expected = (
            _outcome(session, trainkit.launch(drill_workloads.digest, version, verb, device="cpu")).results[0]
            for version in (source, Source(self._mystery.solved_code))
        )
        if session.stopping.is_set():
            return "No verdict: it was stopped."
        is_same = yours is not None and len(yours) == len(expected)
        if is_same and all(math.isclose(a, b, rel_tol=1e-4) for a, b in zip(yours, expected, strict=True)):
            return ""
        compared = {"check": "first loss", "fit": "operation count and kept results", "watch": "batches and results"}
        return f"Not yet: the fault is gone, but the work has changed. Its {compared[verb]}: {yours}, not {expected}."


def _outcome(session: Session, run: Run) -> Report:
    while not run.done.wait(0.05):
        if session.stopping.is_set():
            run.stop()
    return run.wait()


def _graded(verdict: Verdict, summary: str, seen: Report | None = None) -> Report:
    if seen is None:
        return Report("drill", verdict, summary)
    evidence = Note(seen.findings[0].headline if seen.findings and verdict != "healthy" else seen.summary, seen.verb)
    return Report("drill", verdict, summary, seen.basis, exhibits=[evidence], environment=seen.environment)
