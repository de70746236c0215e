"""Python runs this first in every process of an observed job, since its folder is on PYTHONPATH.

That Python may be old, and may not have trainkit, so this file keeps to what any Python 3 can read.
"""

import importlib.machinery
import importlib.util
import os
import sys

HERE = os.path.dirname(os.path.realpath(__file__))  # a trial's copy has links to this file
PACKAGE = os.path.dirname(os.path.dirname(HERE))
NAME = os.path.basename(__file__)
OLDEST_GUARDED, OLDEST_OBSERVED = (3, 7), (3, 10)


def start():  # type: () -> None
    folder, guarded = os.environ["TRAINKIT_JOB"], "TRAINKIT_SANDBOX" in os.environ
    if os.path.islink(__file__):  # its children may start in another folder
        os.environ["PYTHONPATH"] = HERE + os.pathsep + os.environ.get("PYTHONPATH", "")
    version = "Python " + ".".join(map(str, sys.version_info[:2]))
    if sys.version_info < OLDEST_GUARDED:
        stand_down(folder, version)
        if guarded:
            sys.stderr.write("trainkit cannot guard your files on " + version + ", so it ran nothing.\n")
            os._exit(1)
        return
    # By its path: the folder around it may be a site-packages, which must not join the job's own.
    spec = importlib.machinery.PathFinder.find_spec("trainkit", [os.path.dirname(PACKAGE)])
    assert spec and spec.loader
    package = sys.modules["trainkit"] = importlib.util.module_from_spec(spec)
    if sys.version_info >= OLDEST_OBSERVED:
        spec.loader.exec_module(package)
        importlib.import_module("trainkit.inject.startup").enter(folder)
        return
    if guarded:
        importlib.import_module("trainkit.inject.sandbox.guard").guard_python()
    importlib.import_module("trainkit.inject.patches").after_import("torch", lambda _: stand_down(folder, version))


def stand_down(folder, version):  # type: (str, str) -> None
    import pickle

    with open(os.path.join(folder, str(os.getpid()) + ".journal"), "ab") as journal:
        pickle.dump(("too-old", version), journal)


def run_the_one_that_this_hides(path):  # type: (list[str]) -> None
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", path)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    HIDDEN = [entry for entry in sys.path if os.path.dirname(os.path.realpath(os.path.join(entry, NAME))) != HERE]
    if os.path.isdir(os.environ.get("TRAINKIT_JOB", "")):
        try:
            start()
        except Exception:  # Python would carry on, which a trial must not do without its guard
            if "TRAINKIT_SANDBOX" not in os.environ:
                raise
            sys.excepthook(*sys.exc_info())
            os._exit(1)
    run_the_one_that_this_hides(HIDDEN)
