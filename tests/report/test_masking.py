"""Secrets are built at run time, so that a scanner finds none in the repository."""

import json
import random
import string
import subprocess
import sys
from copy import deepcopy
from pathlib import Path, PurePosixPath

import pytest

import trainkit as tk
from tests.conftest import ROOT
from tests.report.samples import full_report
from trainkit import cli as command
from trainkit.exhibits import Listing
from trainkit.report.masking import MASK, mask
from trainkit.views import html, outline

quick = pytest.mark.quick


def noise(length, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(length).choices(alphabet, k=length))


HF, PASSWORD, HEX = "hf_" + noise(34), noise(11) + "7", noise(40, "0123456789abcdef")
KEY_LINES = "\n".join(noise(200)[at : at + 64] for at in (0, 64, 128))
BEGIN, END = (f"-----{word} RSA PRIVATE KEY-----" for word in ("BEGIN", "END"))
TOKENS = [
    HF,
    *(prefix + noise(36) for prefix in ("ghp_", "gho_", "github_pat_", "glpat-", "sk-", "sk-proj-", "sk-ant-api03-")),
    *(prefix + noise(35) for prefix in ("AIza", "ya29.", "xoxb-12-", "wandb_v1_")),
    "AKIA" + noise(16, string.ascii_uppercase),
    f"eyJ{noise(20)}.eyJ{noise(30)}.{noise(43)}",
]
NAMED = [
    *('connect(password="§")', "connect(password=§)", "login(token='§')", 'api_key: str = "§"', 'self.secret = b"§"'),
    *('os.environ["HF_TOKEN"] = "§"', 'os.environ.setdefault("HF_TOKEN", "§")', 'os.getenv("API_KEY", "§")'),
    *("--token §", "--api-key=§ --lr 3", "['run', '--hub_token', '§']", "export AWS_SECRET_ACCESS_KEY=§"),
    *('{"apiKey": "§"}', r"{\"password\": \"§\"}", "db:\n  password: §\n", "  hub_token    : §", "PGPASSWORD=§ psql"),
    *("postgres://me:§@db/x", "redis://:§@db", "https://me@example.org:§@db", "https://x/y?token=§&page=2"),
    *("Authorization: Basic §", "{'Authorization': 'Bearer §'}", "Authorization: §", "X-Api-Key: §"),
    *("https://x/y?X-Amz-Signature=§&n=1", "https://x/y?sv=1&sig=§", "https://x/y?X-Amz-Security-Token=§"),
    'login(token=get(password="§"))',
]
CASES = [
    *(("rejected §.", token) for token in TOKENS if "." not in token and not token.startswith("gl")),
    *(("login('§')", token) for token in TOKENS),
    *((template, HF) for template in (r"'a\n§'", "next%3D§", "https://§@hub/x")),
    *((template, PASSWORD) for template in NAMED),
    *((template, HEX) for template in ("wandb login §", 'wandb.login(key="§")', "WANDB_API_KEY=§", "https://§@git/x")),
    *((template, "swordfish") for template in ("DB_PASSWORD=§", "password: §", "--password §", "user=a password=§ x")),
    ('password="§"', 'two words, \\"quoted\\"'),
    ("mysql://me:§@db", "p@ss:w0rd!"),
    ("https://hooks.slack.com/services/§", f"T0/B0/{noise(24)}"),
    *((template, KEY_LINES) for template in (f"{BEGIN}\n§\n{END}", f"{BEGIN}\n§", f"§\n{END}")),
    (f"'{BEGIN}§{END}'", repr(f"\n{KEY_LINES}\n")[1:-1]),
]
LOOK_ALIKES = f"""pad_token="<pad>", eos_token='<|endoftext|>', mask_token="[MASK]", unk_token="UNKNOWN_1"
tokenizer.pad_token = tokenizer.eos_token
max_tokens=512, pad_token_id=50256, ms_per_token=0.1234567, loss/token: 2.34567891
login(token=token, password=db_password, api_key=args.api_key, secret=cfg.s3.secret)
token=os.environ["HF_TOKEN"]
api_key = get_key()
    password=pw,
    token=hf_token
HF_TOKEN = hf_token
use_auth_token=True, password=None, password=""
export HF_TOKEN=$HF_TOKEN API_KEY="${{API_KEY}}" PWD=/data/run1
hub_token='<HUB_TOKEN>', password="****"
{{'token': 'international', 'token': 12345678, 'token': '▁Straßenbahn'}}
def login(token: str, password: Optional[str] = None):
    password: str
password = input("Password: ") or read("x")
print("password:", password, "end")
if token == "something_long1":
if password: return check(password)
keys = ["password", "username1"]
usage: train.py [--api-key API_KEY] --token TOKEN
the --password argument is required; pass --api-key to log in
Invalid token: please log in again. Wrong password: expected
Token is required (`token=True`), but no token found.
headers = {{"Authorization": f"Bearer {{token}}"}}
f"postgres://{{user}}:{{password}}@db" https://me:$PASSWORD@db
wandb: commit {HEX} sha256:{HEX}
sk-learn sk-learn-compatible-estimators-for-everyone hf_hub_download task-{noise(40)}
git@host:repo ssh://git@host:22/repo tcp://host:29500 docker://ubuntu:22.04@sha256:{HEX}
if line.startswith("{BEGIN}"):""".splitlines()


@quick
@pytest.mark.parametrize(("template", "secret"), CASES, ids=[f"{n} {case[0][:30]}" for n, case in enumerate(CASES)])
def test_the_secret_is_masked_and_nothing_around_it(template, secret):
    masked = template.replace("§", MASK)
    assert mask(template.replace("§", secret)) == masked
    assert mask(masked) == masked


@quick
@pytest.mark.parametrize("line", LOOK_ALIKES)
def test_a_look_alike_stays(line):
    assert mask(line) == line


@quick
def test_colours_do_not_hide_a_secret():
    lines = [f"password\x1b[39m=\x1b[33m'{PASSWORD}'", f"\x1b[31m{HF}", "\x1b[31mred"]
    assert mask(lines) == [f"password='{MASK}'", MASK, "\x1b[31mred"]


@pytest.fixture
def report():
    """The password has its name in only one place."""
    report = full_report(f"{HF} x{PASSWORD}x")
    report.findings[0].facts = {"id": PurePosixPath(PASSWORD), PASSWORD: (f"--password {PASSWORD}",)}
    report.results = []
    return report


@quick
@pytest.mark.parametrize("suffix", [".md", ".html", ".json"])
def test_a_saved_report_has_no_secret_and_the_original_keeps_it(report, suffix, tmp_path):
    before = deepcopy(report)
    report.save(tmp_path / f"report{suffix}")
    text = (tmp_path / f"report{suffix}").read_text(encoding="utf-8")
    assert "secret" in text and HF[3:] not in text and PASSWORD not in text
    assert report == before and HF in repr(report) and HF in report.to_dict()["summary"]


@quick
def test_a_masked_report_reopens_whole_with_its_results(tmp_path):
    report, expected = full_report(f"a {HF}"), full_report(f"a {MASK}")
    report.results = expected.results = [HF]
    report.save(tmp_path / "report.json")
    assert tk.load(tmp_path / "report.json") == expected


@quick
@pytest.mark.parametrize("word", ["measured", "recorded", "non-reentrant", "wrong-gradients"])
def test_a_password_that_is_a_word_of_the_format_does_not_damage_it(word, tmp_path):
    full_report(f'password="{word}"').save(tmp_path / "report.json")
    assert tk.load(tmp_path / "report.json").findings == full_report(f'password="{MASK}"').findings


@quick
def test_a_short_password_is_masked_only_beside_its_name():
    assert mask(["PASSWORD=train", "train.py"]) == [f"PASSWORD={MASK}", "train.py"]


@quick
def test_what_a_notebook_stores_is_masked(report):
    bundle, exhibit = report._repr_mimebundle_(), Listing(HF)._repr_mimebundle_()
    live = [html.render([Listing(HF)]), html.blocks(outline.outline(full_report(HF)))]
    for text in [bundle["text/html"], bundle["text/plain"], *exhibit.values(), *live]:
        assert "secret" in text and HF not in text and PASSWORD not in text
    assert bundle["image/png"] == full_report(f"{MASK} x{MASK}x")._repr_mimebundle_()["image/png"]


@quick
def test_the_command_masks_its_json(tmp_path, capsys):
    log = tmp_path / "job.log"
    log.write_text(f'Traceback (most recent call last):\n  File "a.py", line 1, in f\n    f("{HF}")\nOSError: {HF}\n')
    command.main(["explain", str(log), "--json"])
    printed = capsys.readouterr().out
    assert json.loads(printed)["format"] == 1 and MASK in printed and HF not in printed


@quick
def test_reports_without_secrets_are_saved_as_they_were(tmp_path):
    files = list((Path(__file__).parent / "format_1").glob("*.json"))
    for file in files:
        tk.load(file).save(tmp_path / file.name)
    assert files and [file for file in files if tk.load(tmp_path / file.name) != tk.load(file)] == []


def test_the_command_starts_without_the_patterns():
    probe = "import sys, trainkit.cli; sys.exit('trainkit.report.masking' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", probe], cwd=ROOT).returncode == 0
