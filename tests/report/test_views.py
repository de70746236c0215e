import io
import re
import subprocess
import sys
from html.parser import HTMLParser

import mistune
import pytest
from PIL import Image

import trainkit as tk
from tests.report.samples import full_report
from trainkit.errors import BadInput
from trainkit.exhibits import Curves, Lane, Lanes, Line, Listing, Mark, Span
from trainkit.units import format_bytes, name_ranks, parse_size
from trainkit.views import html, markdown, plots

HOSTILE = [
    '"><script>alert(1)</script><img src=x onerror=alert(1)>',
    "a | b\n# heading\n[link](javascript:x) ![picture](x) *stars* ``` </details>",
    "`<script>` `` ` <iframe>",
    r"_$\frac{$ 50% \undefined$ 数据",
    "\x1b]0;title\x07\x1b[2J\x08\u202e\udcff",
]


def structure(page):
    """The tags of a page and the names of their attributes, less the code spans that backticks may make."""
    tags = []

    class Collector(HTMLParser):
        def handle_starttag(self, tag, attributes):
            if tag != "code" and tag != "br":
                tags.append((tag, [name for name, _ in attributes]))

    Collector().feed(page)
    return tags


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("text", HOSTILE)
def test_users_text_stays_text(text):
    plain, hostile = full_report("数" if "数" in text else "plain"), full_report(f"x{text}x")
    assert structure(html.page(hostile)) == structure(html.page(plain))
    assert structure(mistune.html(markdown.render(hostile))) == structure(mistune.html(markdown.render(plain)))
    assert repr(hostile).replace("\n", "").isprintable()


def test_a_report_shows_itself_as_html_a_picture_and_text():
    bundle = full_report()._repr_mimebundle_()
    assert set(bundle) == {"text/html", "image/png", "text/plain"}
    for shown in (bundle["text/html"], bundle["text/plain"]):
        assert all(word in shown for word in ("ddp-ready-twice", "measured", "recorded", "modelled", "Unknown (peak)"))


@pytest.mark.parametrize("form", [repr, html.render, markdown.render])
def test_every_form_gives_the_line_and_the_edit_before_the_evidence(form):
    report = full_report()
    finding = report.findings[0]
    finding.locations[0].code, finding.fixes[0].edit, finding.detail = "myline", "+ myedit", "mydetail"
    finding.exhibits.append(Listing("mymessage"))
    finding.fixes[1].outcome = "untested"
    shown = form(report)
    places = [shown.index(word) for word in ("myline", "myedit", "mydetail", "mymessage", "Figures are")]
    assert places == sorted(places) and "not tested" in shown and "untested" not in shown
    if form is not repr:
        assert shown.index("mydetail") < shown.index("<details") < shown.index("mymessage")


def test_a_verb_that_looks_for_no_fault_shows_no_green_verdict():
    for verb in ("launch", "compare"):
        shown = html.render(tk.Report(verb, "healthy", "before: leak"))
        assert "healthy" not in shown and html.TONES["good"] not in shown
    assert "from your log" in html.render(tk.explain("Killed"))


def test_a_lesson_is_linked_only_if_it_is_there_and_not_open(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "href" not in html.render(full_report()) and "trainkit lab" in html.render(full_report())
    (tmp_path / "02_marked_ready_twice.ipynb").touch()
    assert "href" in html.render(full_report())
    monkeypatch.setenv("JPY_SESSION_NAME", str(tmp_path / "02_marked_ready_twice.ipynb"))
    assert "Lesson" not in html.render(full_report())


def test_a_report_on_a_cell_says_once_how_to_see_line_numbers():
    report = full_report("Cell In[2]")
    report.findings[0].locations *= 2
    report.findings[0].fixes[0].edit = "--- a/Cell In[2]\n+++ b/Cell In[2]\n@@ -15,3 +15,3 @@\n-old\n+new"
    shown = html.render(report)
    assert shown.count("Show Line Numbers") == 1 and "Cell In[2], from line 15:" in shown and "@@" not in shown
    assert "Show Line Numbers" not in html.page(report) + html.render(full_report("train.py"))


def test_a_saved_page_names_its_job_and_its_date():
    page = html.page(full_report("src/train.py"))
    assert ">trainkit check of train.py: faulty</h1>" in page and re.search(r"Saved \d{4}-\d\d-\d\d", page)


def test_text_speaks_of_no_dots():
    caption = "DDP expects one dot in each row. It stopped at the red one. 2 of 9 are shown."
    picture = Lanes("", [Lane("w", [Span(1, 0, "ready")])], {}, "measured", dots=True, caption=caption)
    assert picture._repr_mimebundle_()["text/plain"].split("\n")[1:] == ["  w  ready ×1", "  2 of 9 are shown."]


def test_a_plot_starts_where_the_difference_shows_but_does_not_magnify_noise():
    def y_range(*values):
        return plots.y_range(Curves("", [Line("", [0, 1], list(values))], "measured"))

    assert y_range(10, 300)[0] <= 0 and 200 < y_range(220, 300)[0] < 220
    low, high = y_range(300, 301)
    assert low < 300 and high - low > 50


def test_equal_curves_can_all_be_seen():
    lines = [Line("", [*range(0, 61, n)], [5] * (60 // n + 1), c) for n, c in enumerate(["blue", "red", "green"], 1)]
    image = Image.open(io.BytesIO(plots.png(Curves("", lines, "measured"), live=True))).convert("RGB")
    counts = {"#%02x%02x%02x" % color: n for n, color in image.getcolors(1 << 20)}  # noqa: UP031
    assert all(counts[plots.COLORS[line.color]] > 800 for line in lines)


def test_the_label_of_an_epochs_end_stands_over_that_epoch():
    curves = Curves("", [Line("", [0, 100], [1, 2])], "measured", marks=[Mark(50, "end of epoch 1"), Mark(60, "saved")])
    axes = plots._curves(curves).axes[0]
    starts = {text.get_text(): text.get_position()[0] for text in axes.texts}
    assert starts["end of epoch 1"] < 40 and starts["saved"] > 60


def test_a_healthy_fit_shows_one_picture_and_folds_its_tables():
    report = full_report()
    report.verb, report.verdict, report.findings = "fit", "healthy", []
    in_sight, _, folded = html.render(report).partition("<details")
    assert in_sight.count("<img") == 1 and "<table" not in in_sight and "<table" in folded


def test_a_label_that_the_font_lacks_is_spelled_out_under_the_picture():
    def curves(label):
        return Curves("", [Line(label, [0, 1], [1, 2])], "measured")

    assert plots.png(curves("编码器.décodeur")) == plots.png(curves("[1].décodeur"))
    assert "[1] 编码器" in html.render([curves("编码器.décodeur")])


def test_a_reading_that_is_missing_is_drawn_as_a_gap():
    def blue_columns(middle):
        line = Line("", [0, 1, 2, 3, 4], [5, 5, middle, 5, 5], "blue")
        image = Image.open(io.BytesIO(plots.png(Curves("", [line], "measured"), live=True)))
        return len(
            {x for x in range(image.width) for y in range(60, 260) if image.getpixel((x, y))[:3] == (61, 134, 216)}
        )

    assert 0.4 < blue_columns(None) / blue_columns(5) < 0.6


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "picture",
    [
        Curves("", [], "measured"),
        Curves("", [Line("a", [3], [0]), Line("b", [3], [None])], "measured"),
        Curves("", [Line("a", [0, 1], [-2.5, -1e-9])], "measured", unit="number"),
        Lanes("", [], {}, "measured"),
        Lanes("", [Lane("empty", [])] * 500, {}, "measured", dots=True),
    ],
)
def test_degenerate_pictures_are_drawn(picture):
    assert Image.open(io.BytesIO(plots.png(picture))).height < 2000


def test_importing_trainkit_and_printing_a_report_load_nothing_heavy():
    script = (
        "import sys, trainkit as tk; tk.launch, tk.check, tk.watch, tk.fit, tk.replay, tk.Allocator;"
        "repr(tk.explain('Killed')); print({'torch', 'matplotlib', 'ipywidgets', 'IPython'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_sizes():
    assert [parse_size(size) for size in ("24GiB", " 24 gb", "1.5M", 512, 1e3)] == [24 << 30] * 2 + [3 << 19, 512, 1000]
    assert [format_bytes(size) for size in (0, 1536, 300 << 20, None)] == ["0 B", "1.50 KiB", "300 MiB", "unknown"]
    assert [name_ranks(ranks) for ranks in ([1], [1, 0], range(8))] == ["rank 1", "ranks 0 and 1", "ranks 0–7"]
    for bad in ("", "1,5GB", "-1", 0, True, float("inf"), None):
        with pytest.raises(BadInput, match="gpu must be"):
            parse_size(bad, "gpu")
