"""What the copy of a large project costs for each trial. The target is under 2 s."""

import os
import tempfile
import time
from pathlib import Path

from trainkit.exhibits import Table
from trainkit.inject import startup
from trainkit.report import Report
from trainkit.run.following import Follower
from trainkit.run.handle import Run
from trainkit.run.program import Program
from trainkit.run.records import Job
from trainkit.run.session import Session
from trainkit.units import GiB, format_seconds
from trainkit.views.text import render_exhibit

TRIALS = 4


def make_project(folder: Path, classes: int, images: int) -> None:
    """The checkpoints are sparse files. Their size is all that the copy looks at."""
    for package in range(20):
        (folder / "src" / str(package)).mkdir(parents=True)
        for module in range(15):
            (folder / "src" / str(package) / f"{module}.py").write_text("# code\n" * 1000)
    for label in range(classes):
        (place := folder / "data" / "train" / str(label)).mkdir(parents=True)
        for image in range(images // classes):
            os.close(os.open(f"{place}/{image}.jpg", os.O_CREAT))
    (folder / "runs").mkdir()
    for epoch in range(10):
        with open(folder / "runs" / f"epoch-{epoch}.pt", "w") as file:
            file.truncate(2 * GiB)
    (folder / "train.log").touch()


def timed(label: str, folder: Path) -> list[str]:
    """The time is for a whole trial. The last copy is thrown away, as it is when a trial has changed a file."""
    program, seconds = Program(command=("true",)), []

    def drive(session: Session) -> Report:
        session.store()  # the run's own start is not a trial's
        for _ in range(TRIALS):
            started = time.monotonic()
            record = session.follow(program.start(session, startup.JobConfig(), Job()), Follower())
            assert record.succeeded
            os.chmod(record.job.sandbox.copy.place_of(str(folder)), 0o700)
            seconds.append(time.monotonic() - started)
        return Report("launch", "healthy", "")

    os.chdir(folder)
    assert (report := Run(drive, verb="launch", warm=False).wait()).verdict == "healthy", report
    return [label, format_seconds(seconds[0]), format_seconds(max(seconds[1:]))]


def measure() -> Table:
    rows = []
    for label, classes, images in (("No images", 0, 0), ("1,000 folders", 1000, 200_000), ("10 folders", 10, 200_000)):
        with tempfile.TemporaryDirectory() as folder:
            make_project(Path(folder), classes, images)
            rows.append(timed(f"200,000 images in {label}" if images else label, Path(folder)))
    with tempfile.TemporaryDirectory() as folder:
        make_project(Path(folder), 1, 200_000)
        rows.append(timed("The very folder that holds 200,000 images", Path(folder, "data", "train", "0")))
    rows.append(timed("This user's home folder", Path.home()))
    title = "A trial that does nothing, in a project with 300 source files and 20 GiB of checkpoints"
    return Table(title, ["Working folder", "First trial", "Slowest later trial"], rows, "measured")


if __name__ == "__main__":
    print(render_exhibit(measure()))
