"""Recognises a job that stopped because this machine lacks a file, a package, a variable or a GPU."""

import re
from dataclasses import replace
from itertools import takewhile

from trainkit.errors import first_line
from trainkit.inject.frames import Crash, is_user_file
from trainkit.report import Finding, Fix

MISSING = "not-on-this-machine"
_NO_FILE = re.compile(
    r"(?i)no such file|not found|n[o']t (exist|find|locate|a (valid )?(local )?(dir|folder|file))|unable to (open|find)"
    r"|num_samples=0|found (no valid|0) files?|couldn't (connect|reach)|offline mode"
)
_NO_SERVER = re.compile(r"URLError|Connect(ion)?Error|gaierror|LocalEntryNotFound|GatedRepo|RepositoryNotFound")
_WRITES = re.compile(r"""save|dump|write|mkdir|to_(csv|json)|['"][wax]b?\+?['"]""")
_PATH = re.compile(r"""['"]([^'"\s][^'"]*[/\\.][^'"]*)['"]|(?<!\S)([\w.~-]*/[^\s,:'"]+)|: '([^']+)'$""")
_COMPILED = re.compile(r"(?i)cuda|^_C$|_ext$|_cpp$|flash_attn|apex|deform|dcn|pointops|spconv|mamba_ssm|causal_conv")
# "Torch not compiled with CUDA enabled", "FlashAttention only supports CUDA", "Found no NVIDIA driver"
_NEEDS_GPU = (
    r"(?i)cuda|nvidia|nccl|\bGPUs?\b|triton|flash.?att|not implemented for '(Half|BFloat16)'|accelerator device"
    r"|'GradScaler' object has no attribute '_"
)
_GPU_ONLY_FILE = re.compile(r"torch.(cuda.(?!amp)|nn.parallel.(comm|_functions|replicate|scatter_gather)\.py)")
# Code that asks about the GPU, and gets the answer of the CPU: `assert x.is_cuda`, `torch.version.cuda.split(".")`
_ASKS_ABOUT_THE_GPU = re.compile(
    r"""version\.cuda|cudnn\.\w+\(|cuda\.(get_|memory_)\w+\(|\.device_ids\[|^assert\b.*(is_cuda|["'](cuda|nccl)|float16)"""
)


def missing_input(crash: Crash) -> Finding | None:
    message = first_line(
        crash.message.strip().rpartition("\n")[2] if "worker process" in crash.message else crash.message
    )
    last = next((frame.code for frame in reversed(crash.frames) if frame.is_user), "")
    if module := re.search(r"No module named '([\w.]+)'", message):
        return _missing_package(module[1])
    origin = re.search(r"cannot import name .* \((.+)\)", message)
    if crash.type == "ImportError" and "relative import" not in message and not (origin and is_user_file(origin[1])):
        return _finding("An installed package lacks something that the job imports", message, "install", _VERSIONS)
    if crash.type == "KeyError" and crash.frames and crash.frames[-1].file.endswith(("os.py", "<frozen os>")):
        return _finding(
            f"The environment variable {message} is not set here", "", "set-variable", "Set it, and run again."
        )
    found = _PATH.search(message)
    path = next(filter(None, found.groups())).rstrip(".") if found else ""
    names_data = path or re.search(r"(?i)dataset|num_samples|checkpoint", message) or "File" in crash.type
    is_read = not _WRITES.search(last) and "Parent directory" not in message
    if _NO_SERVER.search(crash.type) or (
        is_read and names_data and (_NO_FILE.search(message) or "FileNotFound" in crash.type)
    ):
        headline = f"`{path}` is not on this machine" if path else "The job's data is not on this machine"
        advice = "Run trainkit where the data is, or point the job at a few samples of it."
        return _finding(headline, message, "small-dataset", advice)
    return None


_VERSIONS = "Install the package versions that the job was written for."


def _missing_package(name: str) -> Finding:
    if not any(map(_COMPILED.search, name.split("."))):
        advice = "Install it. If it is your own module, run trainkit from the folder that holds it."
        return _finding(f"The package `{name}` is not installed on this machine", "", "install", advice)
    advice = (
        "Run trainkit on a machine where this operator is built. Or use the project's plain PyTorch version of it, "
        "if there is one: look for an option that turns the custom operator off."
    )
    return _finding(f"The compiled CUDA operator `{name}` is not on this machine", "", "plain-operator", advice)


def _finding(headline: str, message: str, fix: str, advice: str) -> Finding:
    detail = "This is not a fault of your code." + (f" The job said: {message}" if message else "")
    return Finding(MISSING, headline, detail, fixes=[Fix(fix, summary=advice)])


def needs_a_gpu(crash: Crash) -> bool:
    """Whether an error on the CPU may come from the missing GPU. Calling `.cuda()` on a list is a mistake anywhere."""
    message = crash.message.partition("\n")[0]
    if crash.type == "NameError" or "object has no attribute 'cuda'" in message:
        return False
    in_libraries = [*takewhile(lambda frame: not frame.is_user, reversed(crash.frames))]
    is_in_gpu_code = any(_GPU_ONLY_FILE.search(frame.file) for frame in in_libraries)
    has_asked = any(_ASKS_ABOUT_THE_GPU.search(frame.code) for frame in crash.frames[-1:])
    return is_in_gpu_code or has_asked or bool(re.search(_NEEDS_GPU, message))


def for_lack_of_a_gpu(error: Finding) -> Finding:
    headline, detail = "The code needs a GPU, and it ran without one", f"On the CPU, it raised: {error.headline}"
    return replace(error, id="needs-gpu", headline=headline, detail=detail, fixes=[])
