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
from pages import cells, same, show, shown, table

import alti_lens as al

IOI = "When Mary and John went to the supermarketplace, John gave a drink to"


def wander(page):
    """Move the pointer over every panel that reacts to it."""
    for area in page.locator(".selectable").all():
        area.locator("span, tr").filter(visible=True).last.hover()


def off_the_sink(shares):
    return torch.cat([torch.zeros(1), shares[1:]])


@pytest.fixture(scope="module")
def long_model():
    return tiny.hugging_face("llama", max_position_embeddings=1100)


@pytest.mark.parametrize("size", [300, 1024])
def test_a_long_input_has_a_window_of_layers_only_if_they_fit(long_model, page, size):
    show(page, mix := al.alti(long_model, tiny.ids(size)))
    assert page.get_by_label("From layer").count() == (size < 1024)
    assert ("selections are not offered" in page.locator(".view").inner_text()) == (size == 1024)
    assert len(al.Batch([mix] * 3)._repr_html_().encode()) < 3.5e6


def test_a_selection_stays_while_the_pointer_moves(long_model, page):
    show(page, why := al.alti_logit(long_model, tiny.ids(10), 5, 6))
    page.locator("[data-name=L1H2]").click()
    wander(page)
    same(shown(page, "Input"), why.head("L1H2"))


def test_alti_by_span_direction_and_word(gpt2, page):
    show(page, mix := al.alti(gpt2, IOI, paper=True))
    tokens = cells(page, "Input")
    tokens.nth(4).hover()
    same(shown(page, "Input"), mix.rollout()[4])
    tokens.nth(4).click()
    tokens.nth(6).click(modifiers=["Shift"])
    page.get_by_label("From layer").select_option("3")
    page.get_by_label("To layer").select_option("7")
    same(shown(page, "Input"), mix.rollout(3, 8)[4:7].mean(0))
    page.get_by_label("Show").select_option("where it goes")
    same(shown(page, "Input"), mix.rollout(3, 8)[:, 4:7].sum(1))

    show(page, mix)
    page.get_by_label("Units").select_option("words")
    tokens.nth(8).click()
    words = mix.merge()
    assert words.str_tokens[7] == " supermarketplace"
    same([*table(page, "Input, ranked").values()][:6], words.rollout()[7].topk(6).values)
    show(page, words)
    assert page.get_by_label("From layer").count() == 0


def test_the_keyboard_alone_will_do(gpt2, page):
    show(page, mix := al.alti(gpt2, IOI, paper=True))
    for key in ["Tab"] * 5 + ["Home", "ArrowRight", "ArrowRight", "Shift+ArrowRight"]:
        page.keyboard.press(key)
    same(shown(page, "Input"), mix.rollout()[2:4].mean(0))
    page.keyboard.press("Escape")
    same(shown(page, "Input"), mix.scores)


def test_a_character_has_the_score_of_all_its_bytes(gpt2, page):
    show(page, why := al.alti_logit(gpt2, "東京は"))
    assert cells(page, "Input").nth(1).inner_text() == "東"
    assert float(shown(page, "Input")[1]) == pytest.approx(float(why.scores[1:3].sum()), abs=0.01)
    assert why.scores[2].abs() > 0.02


def test_a_target_is_shown_whole_though_its_characters_have_several_tokens(gpt2, page):
    show(page, parts := al.alti_logit(gpt2, "Tokyo is", target=" 東京は東"))
    assert "".join(cells(page, "Answer").all_text_contents()) == " 東京は東"
    assert "".join(cells(page, "Input").all_text_contents()) == "<|endoftext|>Tokyo is"
    cells(page, "Answer").first.click()
    same(shown(page, "Input"), parts[:3].sum().scores[:4])


@pytest.mark.parametrize("count", [0, 60, 200])
def test_a_statement_lights_its_citations(gpt2, page, count):
    passages = {"ann.md": "Ann is tall.", "bob.md": "Bob is short."}
    prompt = "It rains all day. " * count + "Ann is tall. Bob is short."
    show(page, cited := al.cite(gpt2, prompt, " Bob is short. Ann is not.", passages))

    def sources():
        return [figure for name, figure in sorted(table(page, "Sources").items()) if name[0] == "["]

    same(sources(), cited.scores.sum(0))
    same(shown(page, "Statements"), cited.support)
    cells(page, "Statements").nth(1).click()
    wander(page)
    same(sources(), cited.scores[1])
    assert "[1] bob.md: Bob is short." in table(page, "Sources")


def test_a_comparison_names_outliers_and_no_rounding(gpt2, page):
    heads = al.alti_logit(gpt2, IOI, " Mary", " John").heads
    mine = heads.clone()
    mine[3, 4] += 2
    table_of_all = al.compare(gpt2, IOI, None, " Mary", " John").add("rounded", heads=heads + 1e-6)
    show(page, table_of_all.add("mine", heads=mine))
    same(shown(page, "Heads by mine"), mine)
    page.get_by_label("Across").first.select_option("alti_logit")
    apart = "Two methods' scores for the heads, furthest apart"
    assert list(table(page, apart)) == ["L3H4"]
    page.get_by_label("Up", exact=True).first.select_option("rounded")
    assert table(page, apart) == {}
    page.get_by_label("Up", exact=True).first.select_option("mine")
    page.get_by_role("table", name=apart).get_by_role("button").click()
    assert page.get_by_text(f"L3H4: {heads[3, 4]:z.2f} across").last.is_visible()


def test_a_batch_keeps_its_settings_and_results_on_one_page_stay_apart(gpt2, page):
    batch = al.alti(gpt2, ["One two", "Three four five"] * 20, paper=True)
    show(page, batch, batch)
    first, second = page.locator(".alti-lens").all()
    second.get_by_label("From layer").select_option("4")
    second.get_by_role("button", name="Next").press("Enter")
    same(shown(first, "Input"), batch[0].scores)
    same(shown(second, "Input"), batch[1].rollout(4)[-1])


@pytest.fixture(scope="module")
def report(gpt2, tmp_path_factory):
    """The page of a run with three good rows and twelve bad ones, and the table of the good."""
    texts = ["The supermarketplace is", "</script><b>$x$ &", "The dog near the door"]
    texts += ["Too long. " * 400, *[""] * 11]
    given = [{"text": text, "answer": " are", "incorrect": " is"} for text in texts]
    folder = tmp_path_factory.mktemp("run")
    al.run(gpt2, given, folder, progress=False)
    return (folder / "_report.html").read_text("utf-8"), pandas.read_parquet(folder)[:3]


def test_a_report_has_the_worst_first_and_shows_how_it_is_sorted(report, page):
    markup, done = report
    page.set_content(markup)
    order, sorted_by = page.locator("tbody button"), page.locator("th[aria-sort]")
    assert order.all_inner_texts() == [*map(str, done.sort_values("logit").row)]
    assert sorted_by.text_content() == "logit difference"
    for expected, direction in (("012", "ascending"), ("210", "descending")):
        page.get_by_role("button", name="row").click()
        assert order.all_inner_texts() == [*expected]
        assert (sorted_by.text_content(), sorted_by.get_attribute("aria-sort")) == (
            "row",
            direction,
        )


def test_a_reports_row_opens_as_parts_that_add_up_to_it(gpt2, report, page):
    markup, done = report
    page.set_content(markup)
    page.get_by_role("button", name="2", exact=True).press("Enter")
    why = al.alti_logit(gpt2, done.text[2], " are", " is")
    words = page.locator(".report header").inner_text()
    assert all(claim in words for claim in ("prefers “is”", "most for “is” comes from “dog”"))
    *parts, total = map(float, table(page, "Scores, ranked").values())
    assert [sum(parts), total] == pytest.approx([float(why.logit)] * 2, abs=0.03)


def test_a_report_ranks_lone_answers_from_the_mean_logit(gpt2, page, tmp_path):
    texts = ["The dogs near the door", "Yes, they", IOI]
    al.run(gpt2, [{"text": text, "answer": " are"} for text in texts], tmp_path, progress=False)
    are, centred = gpt2.to_single_token(" are"), []
    for text in texts:
        logits = gpt2(text)[0, -1].detach()
        centred.append(float(logits[are] - logits.mean()))
    page.set_content((tmp_path / "_report.html").read_text("utf-8"))
    assert page.locator("th[aria-sort]").text_content() == "centred logit"
    shown_values = page.locator("tbody tr td:nth-child(2)").all_inner_texts()
    assert [*map(float, shown_values)] == pytest.approx(sorted(centred), abs=0.01)


def test_a_report_of_steered_shares_names_the_edit(gpt2, page, tmp_path):
    with gpt2.hooks([("blocks.6.hook_resid_pre", lambda x, hook: x + torch.arange(768) / 9)]):
        al.run(gpt2, [IOI], tmp_path, method="alti", progress=False)
        (share,) = al.alti(gpt2, IOI).edits.values()
    page.set_content((tmp_path / "_report.html").read_text("utf-8"))
    page.get_by_role("button", name="0", exact=True).click()
    headline = page.locator(".report header p").inner_text()
    assert "More comes from your edit at blocks.6." in headline
    assert headline.endswith(f": {share:.2f}.")


def test_a_report_lists_its_failures_with_their_input(report, page):
    page.set_content(report[0])
    failures = page.get_by_role("table", name="Failures")
    assert "12 rows failed" in failures.locator("caption").inner_text()
    row, prompt, error = failures.locator("tr").nth(1).locator("td").all_inner_texts()
    assert (row, prompt[:19], "context" in error) == ("3", "Too long. Too long.", True)


def test_a_report_fits_a_phone_and_keeps_its_input_as_text(report, page):
    page.set_viewport_size({"width": 360, "height": 700})
    page.set_content(report[0])
    page.get_by_role("button", name="1", exact=True).click()
    assert report[1].text[1] in page.locator(".view").inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_saved_page_has_a_title_and_fits_a_phone(results, page, tmp_path):
    page.set_viewport_size({"width": 360, "height": 700})
    for result in results.values():
        result.save(tmp_path / "page.html")
        page.set_content((tmp_path / "page.html").read_text("utf-8"))
        assert page.title()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_view_keeps_to_its_name_in_any_encoding(gpt2, page):
    markup = al.alti_logit(gpt2, IOI, " Mary").to_html("heads", interactive=True)
    page.set_content(markup.encode().decode("latin-1"))
    assert page.locator(".view h3").all_inner_texts() == ["Heads"]
    assert page.locator(".view h2").inner_text() == "Why “Mary”?"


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
    if page.context.browser.browser_type.name != "chromium":
        pytest.skip("only Chromium's driver can switch the theme")
    show(page, al.alti(gpt2, IOI))
    for theme, colour in (("dark", "rgb(255, 255, 255)"), ("light", "rgb(0, 0, 0)")):
        page.emulate_media(color_scheme=theme)
        assert cells(page, "Input").first.evaluate("cell => getComputedStyle(cell).color") == colour


def test_without_scripts_the_static_figure_shows(gpt2, browser):
    if browser.browser_type.name != "chromium":
        pytest.skip("only Chromium's driver can switch scripts off")
    page = browser.new_page(java_script_enabled=False)
    show(page, al.alti(gpt2, IOI))
    assert page.get_by_text("Rolled out over all layers").is_visible()
    page.close()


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
        same(shown(page, "Input"), off_the_sink(mix.rollout()[2]))
        assert cells(page, "Input").all_inner_texts()[:2] == [" $x$", " </script>"]
    finally:
        if page:
            page.close()
        server.terminate()
        server.wait()


def test_an_images_citations_show_each_blocks_whole_score_on_the_sources_grid(page):
    seeing = pytest.importorskip("seeing")
    chat = seeing.chat(seeing.noise(0))
    show(page, cited := al.cite(seeing.model("idefics3"), chat, "A dot.", "regions"))
    assert len(cited.boxes) > 16
    scores = dict(zip(cited.sources, cited.scores[0], strict=True))
    blocks = (f"picture 0, row {k // 4}, column {k % 4}" for k in range(16))
    same(shown(page, "Image 0"), torch.tensor([scores.get(block, 0) for block in blocks]))
