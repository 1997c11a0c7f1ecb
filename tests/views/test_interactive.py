"""Each interaction in real Chromium, with the numbers shown held against the result's."""

import json
import os
import subprocess
import sys
import time

import pandas
import pytest
import tiny
import torch

import alti_lens as al
from alti_lens.views import html

IOI = "When Mary and John went to the supermarketplace, John gave a drink to"


def show(page, *results):
    page.set_content(html.page("".join(result._repr_html_() for result in results)))


def cells(page, name):
    return page.get_by_role("group", name=name, exact=True).locator("span")


def shown(page, name):
    titles = cells(page, name).evaluate_all("cells => cells.map(cell => cell.title)")
    return [float(title.rpartition(": ")[2]) for title in titles if title]


def table(page, name):
    rows = page.get_by_role("table", name=name).locator("tr")
    lines = rows.evaluate_all("rows => rows.map(row => [...row.cells].map(c => c.textContent))")
    return {label: float(value.removeprefix("≥")) for label, value, _ in lines}


def same(numbers, expected):
    """To the three digits that are shown."""
    assert list(numbers) == pytest.approx(expected.flatten().tolist(), rel=6e-3, abs=1e-5)


def test_alti_by_token_span_direction_and_layer(gpt2, page):
    show(page, mix := al.alti(gpt2, IOI))
    tokens, whole = cells(page, "Input"), mix.rollout()
    same(shown(page, "Input"), mix.scores)
    tokens.nth(4).hover()
    same(shown(page, "Input"), whole[4])
    tokens.nth(4).click()
    tokens.nth(6).click(modifiers=["Shift"])
    tokens.nth(1).hover()  # A selection outlasts the pointer.
    same(shown(page, "Input"), whole[4:7].mean(0))
    page.get_by_label("From layer").select_option("3")
    page.get_by_label("To layer").select_option("7")
    same(shown(page, "Input"), mix.rollout(3, 8)[4:7].mean(0))
    page.get_by_label("Show").select_option("where it goes")
    same(shown(page, "Input"), mix.rollout(3, 8)[:, 4:7].sum(1))
    page.get_by_label("To layer").select_option("1")
    same(shown(page, "Input"), mix.layers[1, :, 4:7].sum(1))
    assert "largest entries" not in page.locator(".view").inner_text()


def test_alti_without_the_bos_and_by_word(gpt2, page):
    show(page, mix := al.alti(gpt2, IOI))
    page.get_by_label("BOS").uncheck()
    cells(page, "Input").nth(3).drag_to(cells(page, "Input").nth(5))
    same(shown(page, "Input"), mix.without_bos().rollout()[2:5].mean(0))
    page.get_by_label("Show").select_option("where it goes")
    same(shown(page, "Input"), mix.without_bos().rollout()[:, 2:5].sum(1))

    show(page, mix)
    page.get_by_label("Words").check()
    cells(page, "Input").nth(9).click()
    words = mix.merge()
    assert words.str_tokens[8] == " supermarketplace"
    same(table(page, "Largest").values(), words.rollout()[8].topk(8).values)


def test_a_merged_result_offers_no_window(gpt2, page):
    show(page, words := al.alti(gpt2, IOI).merge())
    assert page.get_by_label("From layer").count() == 0
    page.get_by_label("Layer").select_option("2")
    same(shown(page, "Input"), words.layers[2, -1])


def test_the_keyboard_alone_will_do(gpt2, page):
    show(page, mix := al.alti(gpt2, IOI))
    for key in ["Tab"] * 6 + ["Home", "ArrowRight", "ArrowRight", "Shift+ArrowRight"]:
        page.keyboard.press(key)
    same(shown(page, "Input"), mix.rollout()[2:4].mean(0))
    page.keyboard.press("Escape")
    same(shown(page, "Input"), mix.scores)


def test_alti_logit_links_heads_and_tokens_and_adds_up(gpt2, page):
    with gpt2.hooks([("blocks.6.hook_resid_pre", lambda x, hook: x + torch.arange(768) / 768)]):
        show(page, why := al.alti_logit(gpt2, IOI, " Mary", " John"))
    same(shown(page, "Input"), why.scores)
    same(shown(page, "Heads, direct"), why.heads)
    *terms, logit = table(page, "The whole").values()
    assert sum(terms) == pytest.approx(logit, abs=0.03)
    same([logit, terms[-2]], torch.stack([why.logit, *why.edits.values()]))
    page.locator("[data-head=L9H9]").click()
    same(shown(page, "Input"), why.head("L9H9"))
    page.keyboard.press("ArrowDown")
    same(shown(page, "Input"), why.head("L10H9"))
    cells(page, "Input").nth(2).click()
    same(shown(page, "Heads, direct"), why.direct[..., 2])
    same(table(page, "Layers, routed").values(), why.by_layer[:, 2])


def test_an_encoder_decoders_two_sets_of_heads(page):
    show(page, why := al.alti_logit(tiny.hugging_face("t5"), [5, 6, 7], prefix=[8, 9]))
    page.locator("[data-head='L1 cross H2']").click()
    same(shown(page, "Input"), why.direct[1, 2] * (torch.arange(6) < 3))


def test_words_of_an_answer_light_their_sources(gpt2, page):
    show(page, out := al.alti_plus(gpt2, "The code is red and the day is warm", " so we say red"))
    same(shown(page, "Source"), out.scores)
    same(shown(page, "Answer"), out.share())
    cells(page, "Answer").nth(2).drag_to(cells(page, "Answer").nth(3))
    same(shown(page, "Source"), out.source[2:].mean(0))
    cells(page, "Source").nth(4).click()
    same(shown(page, "Answer"), out.share(4))


def test_a_statement_lights_its_citations(gpt2, page):
    show(page, cited := al.cite(gpt2, "Ann is tall. Bob is short.", " Bob is short. Ann is not."))
    same(shown(page, "Source"), cited.scores.sum(0))
    cells(page, "Answer").nth(4).drag_to(cells(page, "Answer").nth(7))
    same(shown(page, "Source"), cited.scores[1])
    same(table(page, "Support").values(), cited.support)


def test_routes_follow_the_slider_and_name_their_heads(gpt2, page):
    show(page, al.routes(gpt2, IOI))
    for threshold in (0.04, 0.015, 0.07):
        page.get_by_label("Threshold").fill(str(threshold))
        routes = al.routes(gpt2, IOI, threshold=threshold)
        moving = [edge for edge in routes.edges() if edge.kind == "attention"]
        assert page.locator(".view path.attention").count() == len(moving)
        heaviest = max(moving, key=lambda edge: edge.weight)
        (*_, src), (_, layer, dest) = heaviest[:2]
        label, weight = next(iter(table(page, "Heaviest edges").items()))
        assert label.startswith(f"L{layer}H{routes.attention[layer, :, dest, src].argmax()} ")
        assert weight == pytest.approx(heaviest.weight, rel=6e-3)
        used = sorted({edge.start[2] for edge in routes.edges()})
        labels = [f"{routes.str_tokens[k].strip()} ({k})" for k in used]
        assert page.locator(".view text.column").all_text_contents() == labels


def test_a_comparison_has_maps_and_names_the_outliers(gpt2, page):
    heads = al.alti_logit(gpt2, IOI, " Mary", " John").heads
    mine = heads.clone()
    mine[3, 4] += 2
    show(page, al.compare(gpt2, IOI, None, " Mary", " John").add("mine", heads=mine))
    same(shown(page, "mine"), mine)
    page.get_by_label("Across").select_option("alti_logit")
    assert next(iter(table(page, "Outliers"))) == "L3H4"
    assert page.locator("circle").count() == 144
    cells(page, "mine").nth(40).click()
    same(list(table(page, "Selected head").values())[-2:], torch.stack([heads, mine])[:, 3, 4])
    page.get_by_label("Compare").select_option("tokens")
    assert page.locator("circle").count() == 16


def test_a_batch_steps_and_results_on_one_page_stay_apart(gpt2, page):
    batch = al.attribute(gpt2, ["One two", "Three four five"], method="gradient-x-input")
    show(page, batch, batch)
    first, second = page.locator(".alti-lens").all()
    second.get_by_role("button", name="Next").press("Enter")
    same(shown(first, "gradient-x-input"), batch[0].scores)
    same(shown(second, "gradient-x-input"), batch[1].scores)


def test_a_report_has_the_worst_first_sorts_and_opens(gpt2, page, tmp_path):
    texts = ["The supermarketplace is", "</script><b>$x$ &", "A dog"]
    al.run(gpt2, texts, tmp_path, progress=False)
    rows = pandas.read_parquet(tmp_path)
    page.set_content((tmp_path / "_report.html").read_text("utf-8"))
    order = page.locator("tbody button")
    assert order.all_inner_texts() == [*map(str, rows.sort_values("logit").row)]
    for expected in ("012", "210"):
        page.get_by_role("button", name="row").click()
        assert order.all_inner_texts() == [*expected]
    assert texts[1] in page.locator(".report").inner_text()
    order.last.press("Enter")
    assert table(page, "Largest")["2 supermarketplace"] == pytest.approx(
        rows.scores[0][2:4].sum(), rel=6e-3
    )


def test_tokens_stay_text_in_the_data_too(results, page):
    for name, result in results.items():
        show(page, result)
        assert page.evaluate("window.hit") is None
        assert page.locator("script").count() == 2
        assert page.locator("img, b, i").count() == 0
        assert not page.locator("div.mathjax_ignore > div.mathjax_ignore").is_visible()
        if name in ("span", "logit"):
            assert "<script>window.hit=1</script></svg>$x$ &" in page.locator(".view").inner_text()


def test_text_takes_the_themes_colour(gpt2, page):
    show(page, al.alti(gpt2, IOI))
    for theme, colour in (("dark", "rgb(255, 255, 255)"), ("light", "rgb(0, 0, 0)")):
        page.emulate_media(color_scheme=theme)
        assert cells(page, "Input").first.evaluate("cell => getComputedStyle(cell).color") == colour


def test_without_scripts_the_still_picture_shows(gpt2, browser):
    page = browser.new_page(java_script_enabled=False)
    show(page, al.alti(gpt2, IOI))
    assert page.get_by_text("Rolled out over all layers").is_visible()
    page.close()


def test_a_long_input_makes_a_small_page_that_says_what_it_left_out(page):
    model = tiny.hugging_face("bert", max_position_embeddings=1024, num_hidden_layers=12)
    why, mix = al.alti_logit(model, tiny.ids(1024), pos=0), al.alti(model, tiny.ids(1024))
    for result in (why, al.Batch([mix] * 3), mix):
        assert len(result._repr_html_().encode()) < 3e6
    show(page, mix)
    cells(page, "Input").nth(700).click()
    same(table(page, "Largest").values(), mix.rollout()[700].topk(8).values)
    assert "keeps only the largest entries" in page.locator(".view").inner_text()


def test_in_jupyterlab(browser, tmp_path):
    if not os.environ.get("ALTI_LENS_REQUIRE_BROWSER"):
        pytest.importorskip("jupyterlab")
    import nbformat

    mix = al.alti(tiny.hugging_face("gpt2"), [5, 6, 7, 8], str_tokens=["$x$", "</script>", *"ab"])
    mix.save(tmp_path / "mix")
    cell = nbformat.v4.new_code_cell("import alti_lens as al\nal.read('mix')")
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=[cell], metadata=kernel), tmp_path / "a.ipynb")
    homes = {f"JUPYTER_{name}_DIR": str(tmp_path / name) for name in ("RUNTIME", "CONFIG", "DATA")}
    options = "--no-browser --allow-root --ip=127.0.0.1 --port=0 --LabApp.news_url=None"
    options += " --LabApp.extension_manager=readonly"
    options += " --LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"
    command = [sys.executable, "-m", "jupyterlab", *options.split()]
    server, page = subprocess.Popen(command, cwd=tmp_path, env=os.environ | homes), None
    try:
        while not (started := list(tmp_path.glob("RUNTIME/jpserver-*-open.html"))):
            assert server.poll() is None
            time.sleep(0.2)
        about = json.loads(next(started[0].parent.glob("jpserver-*.json")).read_text())
        page = browser.new_page()
        page.set_default_timeout(120_000)
        page.goto(f"{about['url']}lab/tree/a.ipynb?token={about['token']}")
        page.get_by_text("| Idle").wait_for()
        page.locator(".jp-CodeCell .cm-content").click()
        page.keyboard.press("Control+Enter")
        cells(page, "Input").nth(1).click()
        page.keyboard.press("ArrowRight")
        same(shown(page, "Input"), mix.rollout()[2])
        assert cells(page, "Input").all_inner_texts()[:2] == [" $x$", " </script>"]
    finally:
        if page:
            page.close()
        server.terminate()
        server.wait()
