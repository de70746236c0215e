"""Practice jobs. The learner sees a symptom, edits the job's file, and has the answer checked by running it."""

import difflib
import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import trainkit
from trainkit.errors import BadInput, require_count
from trainkit.exhibits import Curves, Exhibit, Listing, Note
from trainkit.lessons import drill_workloads
from trainkit.lessons.drill_mysteries import GPU_SIZE, GPU_STEPS, MYSTERIES, deal
from trainkit.report import Report, Verdict
from trainkit.run.handle import Run
from trainkit.run.session import Session
from trainkit.run.source import Source


def drill(number: int, seed: int = 0, folder: str | os.PathLike[str] = "drills") -> "Drill":
    """One of the practice jobs, numbered from 1. Its code is written to `folder`, unless it is already there."""
    return Drill(require_count("number", number, most=len(MYSTERIES)), require_count("seed", seed, 0), Path(folder))


@dataclass
class Progress:
    """Kept in a hidden file beside the job's."""

    hints: int = 0
    solved: bool = False

    @classmethod
    def of(cls, job: Path) -> "Progress":
        with suppress(OSError, ValueError, TypeError, KeyError):
            saved = json.loads(cls._beside(job).read_bytes())
            return cls(int(saved["hints"]), bool(saved["solved"]) and job.exists())
        return cls()

    def save(self, job: Path) -> None:
        with suppress(OSError):  # a folder that cannot be written to must not prevent a verdict
            self._beside(job).write_text(json.dumps(asdict(self)))

    @staticmethod
    def _beside(job: Path) -> Path:
        return job.with_name(f".{job.stem}.json")


class Drill:
    def __init__(self, number: int, seed: int, folder: Path) -> None:
        self.title = f"Drill {number} of {len(MYSTERIES)}"
        self._mystery = deal(number, seed)
        self.ticket = self._mystery.ticket
        paths = [folder / f"seed{seed}_job{each}.py" for each in range(1, len(MYSTERIES) + 1)]
        self.path = paths[number - 1]
        self._file, self._all_files = self.path.absolute(), [path.absolute() for path in paths]
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError), self.path.open("x", encoding="utf-8") as file:
                file.write(self._mystery.code)
                Progress().save(self._file)
        except OSError as error:
            raise BadInput(f"Cannot write {self.path}: {error.strerror}") from None

    @property
    def solved(self) -> list[int]:
        """The numbers of this seed's drills that have been solved."""
        return [number for number, job in enumerate(self._all_files, 1) if Progress.of(job).solved]

    @property
    def hints(self) -> list[Exhibit]:
        """Those asked for so far. The answer comes last."""
        notes: list[Exhibit] = [Note(hint, f"Hint {n}") for n, hint in enumerate(self._mystery.hints, 1)]
        return [*notes, self._answer()][: Progress.of(self._file).hints]

    @property
    def source(self) -> Source:
        """The job's file as it is now saved, ready for `check`, `watch` or `fit`."""
        return Source.from_file(self._file)

    def symptom(self) -> Run:
        """Run the job as its owner would, and show only what they would see."""
        source = self.source
        return Run(lambda session: self._observe(session, source), verb="drill")

    def hint(self) -> list[Exhibit]:
        """The hints so far, and one more."""
        progress = Progress.of(self._file)
        Progress(progress.hints + 1, progress.solved).save(self._file)
        return self.hints

    def submit(self, healthy: bool = False) -> Run:
        """Check the edited file by running it. With `healthy`, claim that the job never needed an edit."""
        source = Source(self._mystery.code, self.path.name) if healthy else self.source
        return Run(lambda session: self._grade(session, source, healthy), verb="drill")

    def __repr__(self) -> str:
        return f"{self.title} ({self.path}): {self.ticket}"

    def _ipython_display_(self) -> None:
        from trainkit.lessons.drill_panel import show

        show(self)

    def _answer(self) -> Exhibit:
        if self._mystery.edit is None:
            return Note("The job is healthy.", "The answer", folded=True)
        lines = difflib.ndiff(self._mystery.code.splitlines(), self._mystery.solved_code.splitlines())
        return Listing("\n".join(line for line in lines if line[0] in "+-"), "One answer", diff=True, folded=True)

    def _examine(self, source: Source) -> Run:
        if self._mystery.verb == "fit":
            return trainkit.fit(source, gpu=GPU_SIZE, steps=GPU_STEPS, measure=False, search=False)
        if self._mystery.verb == "check":
            return trainkit.check(source, fixes=False)
        return trainkit.watch(source, prove=False)

    def _observe(self, session: Session, source: Source) -> Report:
        verb = self._mystery.verb
        if verb == "fit":
            run = self._examine(source)
        elif verb == "check":
            run = trainkit.launch(drill_workloads.train, source, ranks=2, device="cpu")
        else:
            run = trainkit.launch(drill_workloads.load_data, source, device="cpu")
            session.history = run.session.history
        seen = run.wait_within(session)
        curves = [each for each in seen.exhibits if isinstance(each, Curves)][:1]
        summary = "The job ran without an error. It can still have a fault."
        report = Report("drill", "inconclusive", summary, seen.basis, exhibits=[*curves])
        if run.state == "stopped":
            report.summary = "The job was stopped."
        elif seen.facts.get("fits") is False:
            report.verdict, report.summary = "faulty", "The job runs out of GPU memory."
        elif seen.findings and (verb != "fit" or seen.facts.get("fits") is None):
            facts = seen.findings[0].facts
            error = f"{facts['exception']}: {facts['message']}" if "message" in facts else seen.findings[0].headline
            report.verdict, report.summary, report.exhibits = "faulty", "The job crashed.", [Listing(error)]
        return report

    def _grade(self, session: Session, source: Source, claims_healthy: bool) -> Report:
        graded = self._grade_claim(session, source) if claims_healthy else self._grade_edit(session, source)
        if session.stopping.is_set():
            return _graded("inconclusive", "No verdict: it was stopped.")
        if graded.verdict == "healthy":
            Progress(Progress.of(self._file).hints, solved=True).save(self._file)
        return graded

    def _grade_claim(self, session: Session, original: Source) -> Report:
        session.status("running the original job")
        seen = self._examine(original).wait_within(session)
        if seen.verdict == "inconclusive":
            return _graded("inconclusive", "No verdict: the run was inconclusive.", seen)
        if seen.verdict == "faulty":
            return _graded("faulty", "Not right: the original job has a fault.")
        return _graded("healthy", "Solved: the original job is healthy.", seen)

    def _grade_edit(self, session: Session, source: Source) -> Report:
        session.status("comparing its gradients and results with the expected ones")
        solved, verb = Source(self._mystery.solved_code), self._mystery.verb
        comparing = trainkit.launch(drill_workloads.changed_work, source, solved, verb, device="cpu", timeout=120)
        compared = comparing.wait_within(session)
        if change := next(iter(compared.results), None):
            return _graded("faulty", f"Not yet: {change}.")
        session.status("running your answer")
        seen = self._examine(source).wait_within(session)
        if seen.verdict == "faulty":
            return _graded("faulty", "Not yet: the saved file has a fault.", seen)
        if seen.verdict == "inconclusive":
            return _graded("inconclusive", "No verdict: the run was inconclusive.", seen)
        if compared.verdict != "healthy":
            return _graded(compared.verdict, "Not yet: the job failed while its results were compared.", compared)
        if self._mystery.edit is None:
            return _graded(
                "inconclusive",
                "Your version is healthy. But was anything wrong with the original? If not, press “It needs no fix”.",
            )
        return _graded("healthy", "Solved: the fault is gone, and the job does the same work.", seen)


def _graded(verdict: Verdict, summary: str, seen: Report | None = None) -> Report:
    if seen is None:
        return Report("drill", verdict, summary)
    evidence = Note(seen.findings[0].headline if seen.findings and verdict != "healthy" else seen.summary, seen.verb)
    return Report("drill", verdict, summary, seen.basis, exhibits=[evidence], environment=seen.environment)
