"""Runs a job in a Python of its own, on the GPU or on the mock driver, and keeps whatever it gave."""

import json
import os
import subprocess
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tests.conftest import MOCK, ROOT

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
        return self.json("machine", "-c", DESCRIBE)

    def run(self, name, *words, cards=1):
        """Its output is saved before anything is asserted, since a failure is what is most worth sending back."""
        env = os.environ | {"PYTHONPATH": str(ROOT), "MOCK_CUDA_DEVICES": str(cards)}
        if not self.is_mock and name != "machine":
            env["CUDA_VISIBLE_DEVICES"] = ",".join(env.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:cards])
        command = [*(["bash", MOCK] if self.is_mock else []), self.python, *map(str, words)]
        done = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True, errors="replace")
        for suffix, text in (("json", done.stdout), ("log", done.stderr)):
            if text:
                (self.folder / f"{name}.{suffix}").write_text(text, encoding="utf-8")
        return done

    def json(self, name, *words, cards=1):
        done = self.run(name, *words, cards=cards)
        assert done.stdout.startswith("{"), done.stdout[-3000:] + done.stderr[-3000:]
        return json.loads(done.stdout)

    def trainkit(self, name, verb, *words, cards=1):
        return self.json(name, "-m", "trainkit", verb, "--json", *words, cards=cards)
