"""Every result draws itself, and no token is anything but text."""

import io
import warnings
from xml.etree import ElementTree

import pytest
import tiny
import torch
from matplotlib.figure import Figure
from rich.console import Console

import alti_lens as al
from alti_lens.views import colours, html, layouts, svg, terminal


def test_svg_is_well_formed_and_holds_only_drawing(results):
    for result in results.values():
        root = ElementTree.fromstring(result.to_svg())
        tags = {element.tag.partition("}")[2] for element in root.iter()}
        assert tags <= {"svg", "g", "rect", "text", "title", "path", "image"}
        assert all(e.get("href", "data:").startswith("data:") for e in root.iter())


def test_in_a_browser_tokens_stay_text_and_nothing_is_cut_off(results, page):
    for result in results.values():
        page.set_content(html.page(result.to_html()))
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


def test_in_a_browser_tokens_are_spelled_out_with_their_scores(results, page):
    page.set_content(html.page(results["alti"].to_html("tokens")))
    shown = page.locator("div[dir]").inner_text()
    assert shown.endswith("</svg> $x$ \\frac{ [red] \\x1b[2J\\u202e↵\n→ 東京 🙂")
    assert (
        page.locator("span").nth(3).get_attribute("title")
        == f"3 >: {results['alti'].scores[3]:.4g}"
    )


def test_right_to_left_text_runs_from_the_right(gpt2, page):
    mix = al.alti(gpt2, "שלום עולם יפה", paper=True).merge()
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
    terminal.show(layouts.static_figure(results["alti"], "tokens"), console)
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


def test_an_unknown_view_is_refused_with_the_known_ones(results):
    with pytest.raises(al.AltiError, match="'tokens' or 'rollout' or 'layers'"):
        results["alti"].to_svg("heads")


def test_a_view_of_1024_tokens_is_small():
    model = tiny.hugging_face("bert", max_position_embeddings=1024, num_hidden_layers=12)
    tokens = tiny.ids(1024)
    for result in (al.alti(model, tokens), al.alti_logit(model, tokens, pos=0)):
        assert max(len(result.to_html().encode()), len(result.to_svg().encode())) < 2e6


def test_a_shrunk_matrix_keeps_its_peaks():
    values = torch.zeros(1024, 1024)
    values[501, 3], values[7, 900] = 1, -2
    assert svg.shrunk(values, 100, 100).unique().tolist() == [-2, 0, 1]


def test_a_sink_and_the_diagonal_do_not_set_the_scale(gpt2):
    mix = al.alti(gpt2, "The keys to the cabinet are on the table. " * 30, paper=True)
    for view in ("tokens", "rollout"):
        (panel,) = layouts.static_figure(mix, view).panels
        values = panel.values[-1] if view == "rollout" else panel.values
        assert values.max() > 3 * panel.scale.high
        assert (panel.scale.levels(values) > 10).float().mean() > 0.5
        assert "beyond" in mix.to_svg(view)


def test_figures_share_a_page_and_a_scale(results):
    figure = Figure()
    left, right = figure.subplots(1, 2)
    assert results["alti"].plot("rollout", ax=left, vmax=0.25, cmap="viridis") is figure
    results["logit"].plot("heads", ax=right, vmax=2)
    assert [axes.images[0].get_clim() for axes in (left, right)] == [(0, 0.25), (-2, 2)]
    assert left.images[0].cmap(1.0) == pytest.approx((0.993, 0.906, 0.144, 1), abs=0.01)


def test_every_result_draws_in_the_users_axes(results):
    for axes, result in zip(Figure().subplots(len(results)), results.values(), strict=True):
        result.plot(ax=axes)
        assert axes.get_title("left") or axes.child_axes


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"vmax": 0}, "vmax=0 must be a number above 0"),
        ({"cmap": "plaid"}, "cmap='plaid' is no colour map"),
        ({"ax": []}, "ax= must be one matplotlib Axes"),
    ],
)
def test_a_wrong_option_of_plot_is_refused(results, options, cause):
    with pytest.raises(al.AltiError, match=cause):
        results["alti"].plot(**options)


@pytest.mark.parametrize(
    ("paper", "note"),
    [(True, "computed as in the papers"), (False, "the same for raw and processed weights")],
)
def test_a_caption_says_how_the_numbers_were_computed(paper, note):
    mix = al.alti(tiny.hugging_face("gpt2"), tiny.ids(4), paper=paper)
    assert layouts.static_figure(mix, "tokens").caption.endswith(f"float32 · {note}")
