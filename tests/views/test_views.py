"""Every result draws itself, and no token is anything but text."""

import io
import os
import shutil
import warnings
from xml.etree import ElementTree

import pytest
import tiny
import torch
from rich.console import Console

import alti_lens as al
from alti_lens.views import colours, html, svg, terminal

HOSTILE = "<script>window.hit=1</script> & </svg> $x$ \\frac{ [red] \x1b[2J\u202e\n\t 東京 🙂"


@pytest.fixture(scope="module")
def results(gpt2):
    """With whole hostile strings as single tokens too, by way of a span's name."""
    name = {"<script>window.hit=1</script></svg>$x$ & $\\frac{$": [1, 2]}
    mix = al.alti(gpt2, HOSTILE)
    return {
        "alti": mix,
        "span": mix.merge(name),
        "difference": mix - al.alti(gpt2, mix.token_ids[:1] + mix.token_ids[:0:-1]),
        "logit": al.alti_logit(gpt2, HOSTILE, "<", "$").merge(name),
        "plus": al.alti_plus(gpt2, "a <b>", HOSTILE),
        "batch": al.alti_logit(gpt2, ["</div>", HOSTILE]),
        "routes": al.routes(gpt2, "<img src=x> $a$"),
        "comparison": al.compare(gpt2, "<i> $a$").add(
            "<script>$\\frac{$", heads=torch.rand(12, 12)
        ),
    }


@pytest.fixture(scope="module")
def page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not os.environ.get("ALTI_LENS_REQUIRE_BROWSER"):
        pytest.importorskip("playwright")
        if not chromium:
            pytest.skip("needs Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield browser.new_page(offline=True)
        browser.close()


def test_svg_is_well_formed_and_holds_only_drawing(results):
    for result in results.values():
        root = ElementTree.fromstring(result.to_svg())
        tags = {element.tag.partition("}")[2] for element in root.iter()}
        assert tags <= {"svg", "g", "rect", "text", "title", "path", "image"}
        assert all(e.get("href", "data:").startswith("data:") for e in root.iter())


def test_in_a_browser_tokens_stay_text_and_nothing_is_cut_off(results, page):
    for result in results.values():
        page.set_content(html.page(result._repr_html_()))
        assert page.evaluate("window.hit") is None
        assert page.locator("script, img, b, i").count() == 0
        assert page.locator("body > div.mathjax_ignore").count() == 1
        outside = page.evaluate(
            """[...document.querySelectorAll("svg text")].filter(text => {
                const a = text.getBoundingClientRect()
                const b = text.closest("svg").getBoundingClientRect()
                const over = Math.max(b.left - a.left, a.right - b.right, a.bottom - b.bottom)
                return a.width && over > 2
            }).map(text => text.textContent)"""
        )
        assert outside == []

    page.set_content(html.page(results["alti"].to_html("tokens")))
    shown = page.locator("div[dir]").inner_text()
    assert shown.endswith("</svg> $x$ \\frac{ [red] \\x1b[2J\\u202e↵\n→ 東京 🙂")
    assert (
        page.locator("span").nth(3).get_attribute("title")
        == f"3 >: {results['alti'].scores[3]:.4g}"
    )


def test_right_to_left_text_runs_from_the_right(gpt2, page):
    mix = al.alti(gpt2, "שלום עולם יפה", prepend_bos=False).merge()
    for content, selector in (
        (mix.to_html("tokens"), "span"),
        (mix.to_svg("tokens"), "rect:has(title)"),
    ):
        page.set_content(html.page(content))
        lefts = [word.bounding_box()["x"] for word in page.locator(selector).all()]
        assert len(lefts) == 3
        assert lefts == sorted(lefts, reverse=True)


def test_figures_keep_tokens_out_of_maths(results):
    for name, result in results.items():
        figure = result.plot()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")
            figure.savefig(
                buffer := io.BytesIO(), format="pdf" if name == "logit" else "png", dpi=40
            )
        assert buffer.getvalue()[1:4] in (b"PDF", b"PNG")
        texts = figure.findobj(lambda artist: "$" in getattr(artist, "get_text", str)())
        assert texts
        assert not any(text.get_parse_math() for text in texts)


def test_the_terminal_gets_no_control_codes_or_markup(results):
    console = Console(file=io.StringIO(), width=200)
    terminal.show(results["alti"]._picture("tokens"), console)
    assert "[red] \\x1b[2J\\u202e" in console.file.getvalue()
    assert "\x1b" not in console.file.getvalue()


def test_a_signed_scale_is_centred_on_zero():
    values = torch.tensor([-1.0, 0, 4])
    assert colours.Scale.of(values, True).colours(torch.tensor([-4.0, 0, 4])) == [
        "#2166ac",
        "#ffffff",
        "#b2182b",
    ]


def test_an_encoder_shows_its_whole_matrix():
    mix = al.alti(tiny.hugging_face("bert"), [3, 4, 5])
    assert f"&lt;3&gt;, &lt;5&gt;: {mix.rollout()[0, 2]:.4g}" in mix.to_svg("rollout")
    with pytest.raises(al.AltiError, match="'tokens' or 'rollout' or 'layers'"):
        mix.to_svg("heads")


def test_a_view_of_1024_tokens_is_small_and_keeps_its_peaks():
    model = tiny.hugging_face("bert", max_position_embeddings=1024, num_hidden_layers=12)
    tokens = tiny.ids(1024)
    for result in (al.alti(model, tokens), al.alti_logit(model, tokens, pos=0)):
        assert max(len(result.to_html().encode()), len(result.to_svg().encode())) < 2e6
    values = torch.zeros(1024, 1024)
    values[501, 3], values[7, 900] = 1, -2
    assert svg.shrunk(values, 100, 100).unique().tolist() == [-2, 0, 1]
