"""Runs a job in a Python of its own, on the GPU or on the mock driver, and keeps whatever it gave."""

import json
import os
import subprocess
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tests.conftest import MOCK, ROOT

HUNG_SECONDS = 360
DESCRIBE = """
import json, platform, torch
cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
print(json.dumps({
    "cards": [f"{card.name} ({card.total_memory >> 20} MiB, capability {card.major}.{card.minor})" for card in cards],
    "torch": torch.__version__, "CUDA": torch.version.cuda, "cuDNN": torch.backends.cudnn.version(),
    "Python": platform.python_version(), "system": platform.platform(),
}))
"""


@dataclass
class Machine:
    python: str
    folder: Path
    is_mock: bool

    @cached_property
    def description(self):
        return self.json("machine", "-c", DESCRIBE, cards=2)

    def run(self, name, *words, cards=1):
        """Output goes straight to files, since a failure or a hang is what is most worth sending back."""
        env = os.environ | {"PYTHONPATH": str(ROOT)}
        if self.is_mock:
            env |= {"MOCK_CUDA_DEVICES": str(cards), "MOCK_CUDA_COPIES": str(int(name.startswith("check")))}
        elif name != "machine":
            env["CUDA_VISIBLE_DEVICES"] = ",".join(env.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:cards])
        command = [*(["bash", MOCK] if self.is_mock else []), self.python, *map(str, words)]
        files = self.folder / f"{name}.json", self.folder / f"{name}.log"
        with files[0].open("wb") as out, files[1].open("wb") as err:
            done = subprocess.run(command, cwd=self.folder, env=env, stdout=out, stderr=err, timeout=HUNG_SECONDS)
        done.stdout, done.stderr = (file.read_text(encoding="utf-8", errors="replace") for file in files)
        return done

    def json(self, name, *words, cards=1):
        done = self.run(name, *words, cards=cards)
        assert done.stdout.startswith("{"), done.stdout[-3000:] + done.stderr[-3000:]
        return json.loads(done.stdout)

    def trainkit(self, name, verb, *words, cards=1):
        return self.json(name, "-m", "trainkit", verb, "--json", *words, cards=cards)
