"""Run every benchmark, or those named: python -m tools.benchmarks [NAME ...]"""

import pkgutil
import subprocess
import sys

from tools import benchmarks
from trainkit.run import machine

NAMES = [module.name for module in pkgutil.iter_modules(benchmarks.__path__) if not module.name.startswith("_")]

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"There is no benchmark {unknown.pop()!r}. There are: {', '.join(NAMES)}.")
print(" · ".join(f"{key}: {value}" for key, value in machine.describe().items()), flush=True)
failures = 0
for name in sys.argv[1:] or NAMES:
    print(flush=True)
    failures += subprocess.call([sys.executable, "-m", f"tools.benchmarks.{name}"]) != 0
sys.exit(failures)
