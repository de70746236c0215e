import subprocess

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

import trainkit as tk
from tests.alone.models import READY_TWICE
from trainkit.report import patches

LOOP = """%%time
model = Refiner()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in torch.utils.data.DataLoader(torch.randn(16, 6), batch_size=2):
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()"""


@pytest.mark.parametrize("last_cell", ["Refiner?", pytest.param(LOOP, marks=pytest.mark.slow)], ids=["model", "loop"])
def test_a_notebook_is_tested_without_its_shell_lines_and_its_patch_applies(tmp_path, monkeypatch, last_cell):
    monkeypatch.chdir(tmp_path)
    setup = "!touch ran\n%matplotlib inline\nimport os\nassert not os.path.exists('ran')"
    magics = "\nfiles = !ls\n!pip install a \\\n    b\nif files:\n    %time print(files)"
    codes = [setup, "%%bash\ntouch ran", "%env DEBUG=1" + READY_TWICE + magics, last_cell]
    nbformat.write(new_notebook(cells=[new_markdown_cell("# Café"), *map(new_code_cell, codes)]), "experiment.ipynb")
    report = tk.check(tk.Source.from_file("experiment.ipynb")).wait()
    assert report.verdict == "faulty" and not (tmp_path / "ran").exists(), report
    place = report.findings[0].locations[0]
    assert place.file.endswith("experiment.ipynb, cell 4") and place.line == 15

    subprocess.run(["git", "apply"], input=patches.tested_fix(report).facts["patch"].encode(), check=True)
    after = [cell.source for cell in nbformat.read("experiment.ipynb", 4).cells[1:]]
    assert [code.strip() for code in after] == [
        code.replace("reentrant=True", "reentrant=False").strip() for code in codes
    ]
