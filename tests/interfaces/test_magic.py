import pytest

from tools.kernel import CellFailed, start_kernel


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with start_kernel(tmp_path_factory.mktemp("k")) as kernel:
        kernel.run("%load_ext trainkit\nimport threading, torch\nWIDTH = 5\nunrelated = threading.Lock()")
        yield kernel


def test_a_cell_runs_only_in_ranks_with_what_it_needs_from_earlier_cells(kernel):
    kernel.run("""%%trainkit check --as run --steps 2
guard = threading.Lock()
def make_model():
    return torch.nn.Linear(WIDTH, 2)
def make_batch():
    return torch.randn(4, WIDTH + 1)
def step(model, batch):
    return model(batch).sum()
""")
    count = next(m["content"]["execution_count"] for m in kernel.messages if m["msg_type"] == "execute_input")
    kernel.run(f"""
finding = run.wait().findings[0]
assert "cannot be multiplied" in finding.headline and "guard" not in globals(), run
place = finding.locations[0]
assert (place.file, place.line, place.code) == ("Cell In[{count}]", 8, "return model(batch).sum()"), place
""")


def test_spawned_workers_get_a_cell_whose_globals_cannot_be_pickled(kernel):
    kernel.run("""%%trainkit watch --as run --epochs 1
guard = threading.Lock()
class Guarded(torch.utils.data.Dataset):
    def __len__(self):
        return 6
    def __getitem__(self, i):
        with guard:
            return torch.ones(WIDTH)
def make_loader():
    return torch.utils.data.DataLoader(Guarded(), num_workers=1, multiprocessing_context="spawn")
""")
    kernel.run("assert run.wait().facts['steps'] == 6 and not run.wait().findings, run")


def test_fit_takes_its_options(kernel):
    kernel.run(
        "%%trainkit fit --gpu 1GiB --as run\nmake_model = lambda: torch.nn.Linear(2**14, 2**14)\n"
        "make_batch = lambda: torch.randn(1, 2**14)"
    )
    kernel.run("assert run.wait().facts['fits'] is False, run")


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("%%trainkit\nx = 1", "only defines things"),
        ("%%trainkit chek\nx = 1", "takes one of diagnose, check, watch, fit"),
        ("%%trainkit check --ranks many\nx = 1", "--ranks"),
        ("%%trainkit check\nx = 1\ndef f(:", "line 3 is not valid Python"),
        ("%%trainkit watch\nmake_loader = lambda: unrelated", "Cannot send `unrelated`"),
    ],
)
def test_a_bad_cell_gets_one_message(kernel, cell, words):
    with pytest.raises(CellFailed, match=f"^BadInput: .*{words}"):
        kernel.run(cell)
