"""`trainkit lab`: copies the lessons to a folder of the reader's own, and opens JupyterLab there."""

import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from trainkit.errors import BadInput

DEFAULT_FOLDER = "trainkit-lessons"
FIRST_LESSON = "00_start_here.ipynb"
USAGE = f"""usage: trainkit lab [DIR] [JUPYTERLAB OPTIONS]

Copy the lessons to DIR (./{DEFAULT_FOLDER}) and open them in JupyterLab. A notebook that is already
there is left as it is: delete it to get a fresh copy. Options such as --no-browser or --port=8890
go to JupyterLab."""


def main(arguments: list[str]) -> int:
    if {"-h", "--help"} & set(arguments):
        print(USAGE)
        return 0
    if not all(map(importlib.util.find_spec, ("jupyterlab", "ipywidgets"))):
        raise BadInput("JupyterLab or its widgets are not installed here. Run `pip install jupyterlab ipywidgets`.")
    if (version := importlib.metadata.version("ipywidgets")).startswith("7."):  # Colab's, which its own page can show
        raise BadInput(f"JupyterLab cannot show the controls of ipywidgets {version}. Run `pip install -U ipywidgets`.")
    given, options = split_arguments(arguments)
    folder = Path(given).expanduser().resolve()
    for name in copy_lessons(folder):
        print(f"Kept your {name}, which differs from the installed lesson.", flush=True)
    command = jupyter_command(folder, options)
    if os.name == "posix":
        os.execv(command[0], command)  # JupyterLab takes over this process, and with it Ctrl-C
    return subprocess.call(command)


def split_arguments(arguments: list[str]) -> tuple[str, list[str]]:
    """The folder, wherever it stands, and JupyterLab's options."""
    folders: list[str] = []
    options: list[str] = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        (options if argument.startswith("-") or _takes_value(before) else folders).append(argument)
    if len(folders) > 1:
        raise BadInput(f"lab takes one folder, and got {' and '.join(map(repr, folders))}")
    return folders[0] if folders else DEFAULT_FOLDER, options


def _takes_value(argument: str) -> bool:
    """As `--port` does in `--port 8890`, and `--no-browser` does not."""
    if not argument.startswith("-") or "=" in argument:
        return False
    return argument.lstrip("-") not in importlib.import_module("jupyterlab.labapp").LabApp.flags


def lessons() -> list[Path]:
    """A wheel carries them inside the package. In a checkout they lie beside it."""
    package = Path(__file__).parent
    return sorted(package.glob("notebooks/*.ipynb")) or sorted(package.parent.glob("notebooks/*.ipynb"))


def copy_lessons(folder: Path) -> list[str]:
    """Copy the lessons that are missing, and name those that are there with other contents."""
    kept = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for lesson in lessons():
            copy, content = folder / lesson.name, lesson.read_bytes()
            try:
                with copy.open("xb") as file:
                    file.write(content)
            except FileExistsError:
                if not copy.is_file() or copy.read_bytes() != content:
                    kept.append(lesson.name)
    except OSError as error:
        raise BadInput(f"Cannot put the lessons in {folder}: {error.strerror}") from None
    return kept


def jupyter_command(folder: Path, options: list[str]) -> list[str]:
    ours = {"--ServerApp.root_dir": str(folder), "--LabApp.default_url": f"/lab/tree/{FIRST_LESSON}"}
    given = {option.partition("=")[0] for option in options}
    defaults = [f"{name}={value}" for name, value in ours.items() if name not in given]
    # JupyterLab refuses to start as root, which is who one is in most containers.
    as_root = ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 and "--allow-root" not in given else []
    return [sys.executable, "-m", "jupyterlab", *defaults, *as_root, *options]
