import io
import subprocess
import sys
from html.parser import HTMLParser

import mistune
import pytest
from PIL import Image

from tests.reports.samples import full_report
from trainkit.errors import BadInput
from trainkit.report.exhibits import Curves, Lane, Lanes, Line
from trainkit.units import format_bytes, name_ranks, parse_size
from trainkit.views.render import html, markdown, plots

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
    plain, hostile = full_report("plain"), full_report(f"x{text}x")
    assert structure(html.page(hostile)) == structure(html.page(plain))
    assert structure(mistune.html(markdown.render(hostile))) == structure(mistune.html(markdown.render(plain)))
    assert repr(hostile).replace("\n", "").isprintable()


def test_a_report_shows_itself_as_html_a_picture_and_text():
    bundle = full_report()._repr_mimebundle_()
    assert set(bundle) == {"text/html", "image/png", "text/plain"}
    for shown in (bundle["text/html"], bundle["text/plain"]):
        assert all(word in shown for word in ("ddp-ready-twice", "measured", "recorded", "modelled", "Unknown (peak)"))


def test_a_reading_that_is_missing_is_drawn_as_a_gap():
    def blue_columns(middle):
        line = Line("", [0, 1, 2, 3, 4], [5, 5, middle, 5, 5], "blue")
        image = Image.open(io.BytesIO(plots.png(Curves("", [line], "measured"), live=True)))
        return len(
            {x for x in range(image.width) for y in range(60, 120) if image.getpixel((x, y))[:3] == (61, 134, 216)}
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
