"""Whose code a file is, judged by its path alone, as for a log or a snapshot from another machine."""

import re
import sys

_INSTALLED = re.compile(r"(?:site|dist)-packages")
# site-packages/torch/storage.py, or a checkout's torch/nn/modules/linear.py and torch/_tensor.py; not ~/torch/train.py
_TORCH = re.compile(
    r"(?:-packages|pytorch)/torch/|(?:^|/)torch/(?:_[a-z]|(?:functional|overrides|serialization|storage)\.py"
    r"|(?:amp|autograd|cuda|distributed|distributions|fx|jit|multiprocessing|nn|optim|utils/data)/"
    r"|utils/(?:_|checkpoint\.py))"
)
_PYTHON = re.compile(r"/lib(?:64)?/python[\d.]+t?/|^<?frozen |(?:^|/)runpy\.py")  # /usr/lib/python3.12/copy.py
_WINDOWS_PYTHON = re.compile(r"^[a-z]:.*/lib/(\w+)", re.IGNORECASE)  # C:/env/Lib/copy.py; not C:/proj/lib/model.py


def is_torch_or_python(path: str) -> bool:
    path = path.replace("\\", "/")
    on_windows = _WINDOWS_PYTHON.search(path)
    is_python = _PYTHON.search(path) or (on_windows and on_windows[1] in sys.stdlib_module_names)
    return bool(_TORCH.search(path) or (is_python and not _INSTALLED.search(path)))


def is_library(path: str) -> bool:
    return bool(_INSTALLED.search(path)) or is_torch_or_python(path)
