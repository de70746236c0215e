"""What is defined in a cell works in the ranks, in a real kernel."""

import pytest

DATASET = """
from collections import namedtuple
from torch.utils.data import DataLoader, Dataset

Pair = namedtuple("Pair", "index square")
OFFSET = 0

class Squares(Dataset):
    def __len__(self):
        return 4
    def __getitem__(self, i):
        return Pair(i, i * i + OFFSET)

def set_offset(_):
    global OFFSET
    OFFSET = 100

def read_all(context):
    loader = DataLoader(Squares(), 2, num_workers=1, multiprocessing_context=context, worker_init_fn=set_offset)
    return [(type(batch) is Pair, batch.square.tolist()) for batch in loader]
"""


def test_ranks_form_a_group_with_torchruns_variables(kernel):
    kernel.run("""
def describe(factor):
    total = torch.tensor(dist.get_rank() + 1.0) * factor
    dist.all_reduce(total)
    return total.item(), [os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR")]

run = tk.launch(describe, 10, ranks=2, device="cpu")
report = run.wait()
assert report.results == [(30, [rank, rank, "2", "127.0.0.1"]) for rank in "01"], report
assert (run.state, report.verdict, report.facts["backend"], report.facts["device"]) == (
    "finished", "healthy", "gloo", "cpu")
assert "RANK" not in os.environ and not dist.is_initialized()
""")


def test_the_group_listens_on_loopback_only(kernel):
    kernel.run("""
def addresses():
    return {connection.laddr.ip for connection in psutil.Process().net_connections()}
assert tk.launch(addresses, ranks=2, device="cpu").wait().results == [{"127.0.0.1"}] * 2
""")


def test_a_model_that_the_kernel_has_run_trains_in_ranks_and_comes_back(kernel):
    kernel.run("""
class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()

model, forward = Net(512, 512), Net.forward
model(torch.randn(512, 512)).sum().backward()  # starts the thread pools that hang a fork
before = model.weight.clone()

def train():
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    ddp(torch.randn(512, 512)).sum().backward()
    torch.optim.SGD(ddp.parameters(), 0.1).step()
    return model

first, second = tk.launch(train, ranks=2, device="cpu").wait().results
assert type(first) is Net and Net.forward is forward
assert torch.equal(first.weight, second.weight) and not torch.equal(first.weight, before)
assert torch.equal(model.weight, before)
""")


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_cells_dataset_works_in_dataloader_workers(kernel, context):
    kernel.run(DATASET)
    kernel.run(f"""
report = tk.launch(read_all, {context!r}).wait()
assert report.results == [[(True, [100, 101]), (True, [104, 109])]], report
""")


def test_ranks_draw_different_random_numbers(kernel):
    kernel.run("""
import random, numpy
draws = tk.launch(lambda: (torch.rand(1).item(), random.random(), numpy.random.rand()), ranks=2).wait().results
assert all(a != b for a, b in zip(*draws))
""")


def test_a_cached_function_is_sent_by_value(kernel):
    kernel.run("""
import functools
@functools.lru_cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
assert tk.launch(lambda: fibonacci(50)).wait().results == [12586269025]
""")


def test_an_edited_module_is_loaded_afresh(kernel):
    kernel.run("""
from pathlib import Path
file = Path("edited.py")
file.write_text("def answer(): return 1")
stamp = file.stat().st_mtime
import edited, py_compile
py_compile.compile("edited.py")
assert tk.launch(edited.answer).wait().results == [1]
file.write_text("def answer(): return 2")
os.utime(file, (stamp, stamp))  # the same size and second, so the stale .pyc looks valid
assert tk.launch(edited.answer).wait().results == [2]
""")


def test_directory_path_and_environment_are_those_at_the_launch(kernel):
    kernel.run("""
home = os.getcwd()
os.mkdir("elsewhere"); os.chdir("elsewhere"); sys.path.append("/added"); os.environ["FLAVOUR"] = "new"
run = tk.launch(lambda: (os.path.basename(os.getcwd()), sys.path[-1], os.environ.get("FLAVOUR")))
os.chdir(home); sys.path.pop(); del os.environ["FLAVOUR"]
assert run.wait().results == [("elsewhere", "/added", "new")]
assert tk.launch(lambda: os.environ.get("FLAVOUR")).wait().results == [None]
""")


def test_workers_start_as_the_kernel_has_chosen(kernel):
    kernel.run("""
import multiprocessing
multiprocessing.set_start_method("spawn", force=True)
run = tk.launch(lambda: multiprocessing.get_start_method())
multiprocessing.set_start_method(None, force=True)
assert run.wait().results == ["spawn"]
assert tk.launch(lambda: multiprocessing.get_start_method(allow_none=True)).wait().results == [None]
""")


def test_a_variable_read_at_start_up_takes_effect(kernel):
    kernel.run("""
assert tk.launch(lambda: sys.flags.hash_randomization, env={"PYTHONHASHSEED": "0"}).wait().results == [0]
os.environ["PYTHONHASHSEED"] = "0"
try:
    assert tk.launch(lambda: sys.flags.hash_randomization).wait().results == [0]
finally:
    del os.environ["PYTHONHASHSEED"]
""")


def test_the_spawn_path_without_pss(kernel):
    kernel.run(DATASET)
    kernel.run("""
def job():
    loaded = read_all("spawn") if dist.get_rank() == 0 else None
    dist.barrier()
    if dist.get_rank() == 1:
        raise KeyError("from a spawned rank")
    return loaded, psutil.Process().cmdline()[-1]

os.environ.update(TRAINKIT_START="spawn", TRAINKIT_NO_PSS="1")
try:
    report = tk.launch(job, ranks=2, device="cpu").wait()
finally:
    del os.environ["TRAINKIT_START"], os.environ["TRAINKIT_NO_PSS"]
loaded, command = report.results[0]
assert loaded[0] == (True, [100, 101]) and "trainkit.run.rank" in command
assert report.findings[0].locations[0].code == 'raise KeyError("from a spawned rank")'
assert "no PSS" in report.exhibits[0].caption
""")


def test_progress_marks_and_values_reach_the_curves(kernel):
    kernel.run("""
def job():
    for step in range(5):
        tk.record(loss=torch.tensor(float(step), requires_grad=True) * 2, held_bytes=None if step == 2 else step)
    tk.mark("done")
loss, sizes = tk.launch(job).wait().exhibits[:2]
assert (loss.lines[0].y, loss.marks[0].label) == ([0, 2, 4, 6, 8], "done")
assert (sizes.unit, sizes.lines[0].y) == ("bytes", [0, 1, None, 3, 4])
""")


def test_what_cannot_be_pickled_is_named(kernel):
    kernel.run("""
import threading
class Holder:
    def __init__(self):
        self.me, self.parts = self, {"fine": 1, "guard": threading.Lock()}
holder = Holder()
message = refusal(lambda: tk.launch(lambda: holder.parts))
assert "`holder.parts['guard']`" in message and "%%trainkit" in message, message
assert "`args[1]`" in refusal(lambda: tk.launch(print, 1, (n for n in [])))

report = tk.launch(lambda: {"lock": threading.Lock()}).wait()
assert report.findings[0].id == "bad-input" and "result['lock']" in report.findings[0].headline, report
""")


def test_a_bad_argument_is_named(kernel):
    kernel.run("""
for name, value in [("ranks", 0), ("ranks", 2.5), ("ranks", 10**6), ("device", "tpu"), ("timeout", -1),
                    ("timeout", float("nan")), ("memory_limit", "plenty"), ("env", {"A": 1})]:
    assert name in refusal(lambda: tk.launch(print, **{name: value}))
assert "fn must be a function" in refusal(lambda: tk.launch(None))
assert "'rank'" in refusal(lambda: tk.launch(lambda rank: rank))
if not torch.cuda.is_available():
    assert "no CUDA device" in tk.launch(print, device="cuda").wait().findings[0].headline
""")
