"""Use every control and every kind of selection on every page, and check all that it then shows.

The pages come from the table of layouts, so a new kind of result fails here until it has cases
below and its numbers in `support/expected_pages.py`.
"""

import contextlib
import functools
import re
from dataclasses import replace
from itertools import product

import expected_pages as expected
import pytest
import seeing
import tiny
import torch
from expected_pages import CLAIMS, PANELS, State
from pages import overlap, show

import alti_lens as al
from alti_lens.views import layouts

MODEL = tiny.hugging_face("llama", vocab_size=400, max_position_embeddings=1100)
TEXT, OTHER = "Ann met 東 Bob", "Tom saw 京 Sue"  # A token is a byte, so each word has several.
LONG = "Ann met Bob today. " * 52
READS = {"tokenizer": seeing.tokenizer()}
TASK = tiny.ids(6), tiny.ids(6, 1), 5, 6


@contextlib.contextmanager
def steered():
    def steer(module, inputs):
        return (inputs[0] + torch.linspace(-9, 9, inputs[0].shape[-1]), *inputs[1:])

    with MODEL.model.layers[1].register_forward_pre_hook(steer):
        yield


def call(function, *arguments, **options):
    return functools.partial(function, MODEL, *arguments, **options, **READS)


def seen(function, *arguments, **options):
    return lambda: function(
        seeing.model("gemma3"), seeing.chat(seeing.noise(0)), *arguments, **options
    )


def tied():
    why = call(al.attribute, TEXT, "a", "b")()
    return replace(why, scores=why.scores.index_fill(0, torch.tensor([1, 5]), 99))


def lone(rank):
    """Explain the likeliest letter for a `rank` of 0, and the least likely for -1."""
    whys = [call(al.alti_logit, TEXT, letter)() for letter in "abcdefgh"]
    return sorted(whys, key=lambda why: -why.centred_logit)[rank]


def evaluated():
    test = al.evaluate_circuit(MODEL, al.circuit(MODEL, *TASK), *TASK, sizes=[9])
    return replace(test, faithfulness=torch.tensor([0.42]))


# Each pair of answers comes in both orders, so that one of the two objectives is negative.
CASES = {
    "alti": {
        "words": call(al.alti, TEXT, prepend_bos=True),
        "steered": steered()(call(al.alti, TEXT)),
        "difference": lambda: call(al.alti, TEXT)() - call(al.alti, OTHER)(),
        "long": call(al.alti, LONG),
        "image": seen(al.alti),
    },
    "alti_logit": {
        "a over b": call(al.alti_logit, TEXT, "a", "b", prepend_bos=True),
        "b over a": call(al.alti_logit, TEXT, "b", "a", prepend_bos=True),
        "likely": lambda: lone(0),
        "unlikely": lambda: lone(-1),
        "log-probability": call(al.alti_logit, TEXT, "a", metric="logprob"),
        "long answers": call(al.alti_logit, TEXT, " is", " are"),
        "steered": steered()(call(al.alti_logit, TEXT, "a", "b")),
        "difference": lambda: lone(0) - lone(-1),
        "long": call(al.alti_logit, LONG, "a", "b"),
        "two stacks": lambda: al.alti_logit(tiny.hugging_face("t5"), [5, 6, 7], 3, 4, prefix=[8]),
        "target": call(al.alti_logit, TEXT, target=" at home"),
        "target on an image": seen(al.alti_logit, target="A dot"),
    },
    "alti_plus": {
        "words": call(al.alti_plus, TEXT, " at home"),
        "steered": steered()(call(al.alti_plus, TEXT, " at home")),
        "long": call(al.alti_plus, LONG, " at home"),
        "image": seen(al.alti_plus, "A dot"),
    },
    "attribution": {
        "a over b": call(al.attribute, TEXT, "a", "b", method="frozen-linear"),
        "b over a": call(al.attribute, TEXT, "b", "a", method="frozen-linear"),
        "steered": steered()(call(al.attribute, TEXT, "b", "a", method="frozen-linear")),
        "lone": call(al.attribute, TEXT, "a", method="frozen-linear"),
        "tie": tied,
        "target": call(al.attribute, TEXT, target=" at home", method="gradient-x-input"),
    },
    "citations": {
        "text": call(al.cite, "Ann is. Bob is. Who?", " Bob is. Ann too.", question="Who?"),
        "image": seen(al.cite, "A dot. A line.", "regions"),
    },
    "qk": {
        "one source": call(al.qk, TEXT, "L1H2", src=2),
        "2 against 5": call(al.qk, TEXT, "L1H2", src=2, against=5),
        "5 against 2": call(al.qk, TEXT, "L1H2", src=5, against=2),
    },
    "comparison": {
        "three methods": lambda: al.compare(MODEL, tiny.ids(8), None, 5, 6),
        "two methods": lambda: al.compare(MODEL, *TASK, methods=["alti", "activation-patching"]),
    },
    "circuit": {
        "5 over 6": lambda: al.circuit(MODEL, *TASK),
        "6 over 5": lambda: al.circuit(MODEL, *TASK[:2], 6, 5),
    },
    "circuit_test": {"one size": evaluated},
    "graph": {
        "5 over 6": lambda: al.graph(MODEL, TASK[0], 5, 6, nodes=8, trials=4),
        "6 over 5": lambda: al.graph(MODEL, TASK[0], 6, 5, nodes=8, trials=4),
    },
    "routes": {"ids": lambda: al.routes(MODEL, tiny.ids(8), threshold=0.01)},
}
PAGES = [(kind, name) for kind in layouts._LAYOUTS for name in CASES.get(kind, ["is missing"])]
# These differ from another case in their headline alone, so a browser would find nothing new.
SAME_PANELS = {"unlikely", "log-probability", "tie", "2 against 5", "5 over 6", "a over b"}
MENUS = {"Units", "Show", "From layer", "To layer", "Across", "Up", "Edges"}
READ = """view => Object.fromEntries([...view.querySelectorAll("section")].map(section => {
    const all = selector => [...section.querySelectorAll(selector)]
    const cells = all(".selectable span")
    const place = node => {
        const [box, origin] = [node, view].map(one => one.getBoundingClientRect())
        return [box.left - origin.left, box.top - origin.top].map(Math.round)
    }
    return [section.querySelector("h3").textContent, {
        cells: cells.map(cell => cell.title),
        names: cells.map(cell => cell.dataset.name),
        points: all("circle").map(point => point.textContent),
        tables: Object.fromEntries(all("table").map(table => [table.ariaLabel,
            [...table.querySelectorAll("tr")].map(row => [...row.cells].map(c => c.textContent))])),
        places: [section, ...all(".ranking"), ...cells.slice(0, 1), ...cells.slice(-1)].map(place),
    }]
}))"""


@functools.cache
def result_of(kind, name):
    return CASES[kind][name]()


def assert_close(figure, value, scale=0.0):
    """Hold a figure against its value, to half a unit of its last digit."""
    mantissa, _, exponent = figure.partition("e")
    unit = 10.0 ** (int(exponent or 0) - len(mantissa.partition(".")[2]))
    # A large matrix is kept in half precision.
    assert float(figure) == pytest.approx(float(value), abs=unit / 2 + 1e-3 * scale + 2e-6)


def units_of(tokens, by_word):
    """Return the positions of each character or word. An image is one of them."""
    starts = [k for k, piece in enumerate(tokens.pieces) if piece]
    if by_word:
        starts = [word[0] for word in tokens.words()]
    image = [k for k, box in enumerate(tokens.boxes) if box]
    starts = [k for k in starts if k not in image[1:]]
    ends = [*starts[1:], len(tokens.pieces)]
    return [list(range(*pair)) for pair in zip(starts, ends, strict=True)]


def positions_of_cells(tokens):
    image = [k for k, box in enumerate(tokens.boxes) if box]
    return [k for k in range(len(tokens.pieces)) if k not in image[1:]]


def assert_list(rows, entries, panel):
    """Check each row, that no larger entry is left out, and that the rest and the total add up."""
    scale, rest = max(map(abs, entries.values())), dict(entries)
    last = dict(panel.others) | ({} if panel.total is None else {"Total": panel.total})
    assert [label for label, *_ in rows[len(rows) - len(last) :]] == list(last)
    listed = []
    for label, figure, _ in rows:
        if label in last:
            assert_close(figure, last[label], scale)
        elif label.startswith("The other "):
            assert label == f"The other {len(rest):,}"
            assert_close(figure, sum(rest.values()), scale)
        else:
            (key,) = [k for k in rest if k == label] or [
                k for k in rest if label.startswith(f"{k} ") or label.endswith(f" {k}")
            ]
            listed.append(rest.pop(key))
            assert_close(figure, listed[-1], scale)
    if rest and not panel.is_partial:
        assert max(map(abs, rest.values())) <= min(map(abs, listed)) + 1e-3 * scale
        has_rest = any(label.startswith("The other ") for label, *_ in rows)
        assert has_rest == (panel.total is not None)


def assert_numbers(shown, panel, by_word):
    values = panel.values.tolist()
    if panel.tokens:
        units = units_of(panel.tokens, by_word)
        sums = [
            sum(values[k] for k in unit) / (len(unit) if panel.is_rate else 1) for unit in units
        ]
        entries = {f"({unit[0]})": value for unit, value in zip(units, sums, strict=True)}
        by_position = {k: value for unit, value in zip(units, sums, strict=True) for k in unit}
        values = [by_position[k] for k in positions_of_cells(panel.tokens)]
    else:
        entries = dict(zip(panel.labels or shown["names"], values, strict=True))
    if not panel.labels:
        scale = max(map(abs, values))
        for title, value in zip(shown["cells"], values, strict=True):
            assert_close(title.rpartition(": ")[2], value, scale)
    assert shown["tables"] or panel.total is None
    for rows in shown["tables"].values():
        assert_list(rows, entries, panel)


class Reader:
    """Uses a result's page, and checks the whole page after each step."""

    def __init__(self, page, result):
        self.page, self.result = page, result
        self.view = page.locator(".view")

    def expected(self, state):
        if isinstance(self.result, al.Batch):
            return expected.whole_answer(self.result, state)
        return PANELS[self.result._KIND](self.result, state)

    def section(self, title):
        return self.view.locator("section", has=self.page.get_by_text(title, exact=True)).first

    def check(self, state):
        """Hold the page against the result, and return where its parts lie."""
        shown, panels = self.view.evaluate(READ), self.expected(state)
        assert shown.keys() == panels.keys()
        for title, panel in panels.items():
            if isinstance(panel, expected.Numbers):
                assert_numbers(shown[title], panel, state.menus.get("Units") == "words")
        return {title: panel["places"] for title, panel in shown.items()}

    def settings(self):
        """Set the page's own menus to each combination that differs in kind, and yield it."""
        read = "menus => menus.map(menu => [menu.ariaLabel, [...menu.options].map(o => o.text)])"
        options = dict(self.view.locator(".picture > .controls select").evaluate_all(read))
        if "To layer" in options:
            options["To layer"] = options["To layer"][-1:]
        menus = {label: choices[0] for label, choices in options.items()}
        for values in product(*(choices[:2] for choices in options.values())):
            for label, value in zip(options, values, strict=True):
                if menus[label] != value:
                    self.page.get_by_label(label, exact=True).select_option(value)
                    menus[label] = value
            yield dict(menus)

    def select_in(self, title, panel, menus, is_thorough):
        """Make each kind of selection in a panel, and yield the positions that it must hold."""
        section, mouse, keyboard = self.section(title), self.page.mouse, self.page.keyboard
        cells = section.locator(".selectable span")
        count = cells.count()

        def span(first, last):
            if not panel.tokens:
                return range(first, last + 1)
            first, last = (positions_of_cells(panel.tokens)[k] for k in (first, last))
            units = units_of(panel.tokens, menus.get("Units") == "words")
            return [k for unit in units if unit[-1] >= first and unit[0] <= last for k in unit]

        def point_at(k):
            find = """cell => { cell.scrollIntoView({block: "nearest"})
                const box = [...cell.getClientRects()].at(-1)
                return [box.left + box.width / 2, box.top + box.height / 2] }"""
            mouse.move(*cells.nth(k).evaluate(find))

        if count:
            point_at(count - 1)
            mouse.down()
            mouse.up()
            yield span(count - 1, count - 1)
            keyboard.press("Home")
            yield span(0, 0)
        if count > 4 and is_thorough:
            keyboard.press("Shift+End")
            yield span(0, count - 1)
            point_at(count - 4)
            mouse.down()
            point_at(count - 2)
            mouse.up()
            yield span(count - 4, count - 2)
        names = section.locator(".rows .link")
        if is_thorough and names.count():
            keyboard.press("Escape")
            mouse.move(0, 0)
            key = int(names.first.get_attribute("data-key"))
            names.first.click(force=True)
            yield span(key, key) if count else [key]
        keyboard.press("Escape")
        mouse.move(0, 0)

    def use_network(self, title, network):
        section = self.section(title)
        slider = section.get_by_label("Edges", exact=True)
        for step in range(int(slider.get_attribute("max")) + 1):
            if slider.is_visible():
                slider.fill(str(step))
            for label, figure, _ in self.view.evaluate(READ)[title]["tables"][title]:
                assert_close(figure, network.edges[label])
        nodes = section.locator("g.node")
        for node in (nodes.first, nodes.nth(1), nodes.last):
            node.press("Enter")
            tables = self.view.evaluate(READ)[title]["tables"]
            for name, total in network.totals(node.get_attribute("aria-label")).items():
                *parts, last = (figure for _, figure, _ in tables[name])
                assert_close(last, total)
                assert sum(map(float, parts)) == pytest.approx(total, abs=0.05)
        for name in ("Zoom in", "Zoom out", "Fit", "Clear"):
            section.get_by_role("button", name=name, exact=True).click(force=True)
        assert title in self.view.evaluate(READ)[title]["tables"]

    def use_scatter(self, title, scatter):
        section, table = self.section(title), scatter.table
        for first, second in product(table, table):
            section.get_by_label("Across").select_option(first)
            section.get_by_label("Up", exact=True).select_option(second)
            shown = self.view.evaluate(READ)[title]
            for point, *values in zip(shown["points"], table[first], table[second], strict=True):
                figures = re.fullmatch(r".*: (\S+) across, (\S+) up", point).groups()
                for figure, value in zip(figures, values, strict=True):
                    assert_close(figure, value)
            (rows,), apart = shown["tables"].values(), scatter.outliers(first, second)
            for (label, figure, _), (name, value) in zip(rows, apart.items(), strict=True):
                assert label.endswith(scatter.labels[table.index.get_loc(name)])
                assert_close(figure, value)
            if rows:
                assert section.locator("text.name").first.text_content() == rows[0][0]


@pytest.mark.parametrize(("kind", "name"), [one for one in PAGES if one[1] not in SAME_PANELS])
def test_every_control_and_selection_shows_the_results_numbers_and_moves_nothing(kind, name, page):
    show(page, result_of(kind, name))
    reader = Reader(page, result_of(kind, name))
    controls = reader.view.locator("select, input").evaluate_all("all => all.map(c => c.ariaLabel)")
    assert set(controls) <= MENUS
    for k, menus in enumerate(reader.settings()):
        places = reader.check(State(menus))
        for title, panel in reader.expected(State(menus)).items():
            if isinstance(panel, expected.Numbers) and (panel.tokens or not k):
                is_thorough = not k and name not in ("long", "steered", "difference")
                for chosen in reader.select_in(title, panel, menus, is_thorough):
                    assert reader.check(State(menus, title, tuple(chosen))) == places
    for button in reader.view.get_by_role("button", name="Show all").element_handles():
        button.click(force=True)
    reader.check(State(menus))
    for title, panel in reader.expected(State(menus)).items():
        if isinstance(panel, expected.Network):
            reader.use_network(title, panel)
        elif isinstance(panel, expected.Scatter):
            reader.use_scatter(title, panel)


@pytest.mark.parametrize(("kind", "name"), PAGES)
def test_each_claim_of_the_headline_is_the_results(kind, name):
    result = result_of(kind, name)
    heading = layouts.static_figure(result, None).heading
    claims = CLAIMS[kind](result.on_prompt().sum() if isinstance(result, al.Batch) else result)
    words = [claim for claim in claims if isinstance(claim, str)]
    assert [claim for claim in words if claim not in f"{heading.question} {heading.answer}"] == []
    figures = re.findall(r"(?<![\w.])-?\d+(?:\.\d+(?:e-\d+)?|e-\d+)", heading.answer)
    for figure, value in zip(figures, [c for c in claims if c not in words], strict=True):
        assert_close(figure, value)


@pytest.mark.parametrize(
    ("kind", "field"),
    [("alti_logit", "logit"), ("attribution", "logit"), ("qk", "score"), ("circuit", "gap")],
)
def test_the_browser_meets_a_negative_objective(kind, field):
    results = (result_of(kind, name) for name in CASES[kind] if name not in SAME_PANELS)
    values = [getattr(result, field, None) for result in results]
    assert any(value is not None and value < 0 for value in values)


@pytest.mark.parametrize("kind", layouts._LAYOUTS)
def test_a_page_has_its_headline_names_its_inputs_and_explains_itself(kind, page):
    result = result_of(kind, next(iter(CASES[kind])))
    show(page, result)
    heading, header = layouts.static_figure(result, None).heading, page.locator(".view header")
    assert header.locator("h2, p").all_text_contents() == [heading.question, heading.answer]
    assert header.locator(".explanation").inner_text().count(". ") > 0
    given = header.locator("dd").all_text_contents()
    assert "".join(result.str_tokens[-2:]).replace(" ", "") in "".join(given).replace(" ", "")
    for answer in (getattr(result, name, None) for name in ("answer", "incorrect")):
        assert answer is None or expected.quoted(answer) in given


@pytest.mark.parametrize("width", [760, 1400])
def test_pointing_previews_a_head_and_moves_nothing(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    show(page, why := result_of("alti_logit", "target on an image"))
    reader, menus = Reader(page, why), {"Units": "tokens"}
    places = reader.check(State(menus))
    page.locator("[data-name=L1H1]").hover()
    head = why[0].heads.shape[1] + 1
    assert reader.check(State(menus, "Heads", (head,))) == places


@pytest.mark.parametrize("where", ["start", "end"])
def test_on_a_phone_a_tap_shows_its_result_on_the_screen_and_off_the_tapped_cell(page, where):
    page.set_viewport_size({"width": 360, "height": 640})
    show(page, why := result_of("alti_logit", "a over b"))
    cell, sheet = page.locator("[data-name=L1H2]"), page.locator(".sheet")
    cell.evaluate(f"cell => cell.scrollIntoView({{block: '{where}'}})")
    cell.click()
    total = sheet.locator("tr").last
    assert_close(total.locator("td").nth(1).text_content(), why.heads[1, 2])
    assert 0 < total.bounding_box()["y"] < 630
    assert not overlap(cell, sheet)
    sheet.get_by_role("button", name="Clear").click()
    assert not sheet.is_visible()


@pytest.mark.parametrize(("title", "cell"), [("Heads", 6), ("Input", 2)])
def test_a_batch_keeps_its_selection_from_row_to_row(page, title, cell):
    show(page, batch := call(al.alti_logit, ["Ann met Bob", "A", "Tom saw it"], "a", "b")())
    Reader(page, batch[0]).section(title).locator(".selectable span").nth(cell).click()
    for row in (1, 2, 0):
        page.get_by_role("button", name="Next").click()
        fits = title == "Heads" or cell < len(batch[row].scores)
        Reader(page, batch[row]).check(State({}, title, (cell,) if fits else ()))


def test_where_a_word_goes_is_the_column_of_the_merged_rollout(page):
    show(page, mix := result_of("alti", "words"))
    page.get_by_label("Units").select_option("words")
    page.get_by_label("Show").select_option("where it goes")
    page.locator("div.text span").nth(5).click()
    words = mix.merge()
    titles = dict.fromkeys(page.locator(".view").evaluate(READ)["Input"]["cells"])
    for title, share in zip(
        titles, words.rollout()[:, words.str_tokens.index(" met")], strict=True
    ):
        assert_close(title.rpartition(": ")[2], share)


@pytest.mark.parametrize("function", [al.alti_logit, al.attribute, al.graph])
def test_a_prompt_ends_where_its_answer_is_predicted(function):
    at_position = call(function, "Ann met Bob", "a", pos=2)()
    first, _ = call(function, "Ann", target=" m")()
    prompts = [layouts.heading(result).given["Prompt"] for result in (at_position, first)]
    assert prompts == ["Ann", "Ann"]


def test_a_difference_of_graphs_says_so_and_draws_no_rounding_error():
    # The two prompts share their first tokens, so the edges there differ by rounding at most.
    nodes = ["L0N3@1", "L1N7@1", "L1N2@5"]
    ids = TASK[0].tolist()
    first, second = (al.graph(MODEL, row, 5, 6, nodes=nodes) for row in (ids, [*ids[:5], 9]))
    first = replace(first, _matrix=first._matrix * (1 + 2e-7))
    figure = layouts.static_figure(first - second, "graph")
    assert "differs by" in figure.heading.answer
    assert not [arrow for arrow in figure.panels[0].arrows if arrow.receiver.endswith("@1")]


def test_answers_that_differ_by_a_space_can_be_told_apart():
    why = call(al.alti_logit, TEXT, " a", "a")()
    assert [*layouts.heading(why).given.values()][1:] == ["“␣a”", "“a”"]


@pytest.mark.parametrize(
    "function", [al.alti, al.routes, functools.partial(al.qk, head="L1H2", src=1)]
)
def test_a_question_names_the_whole_of_a_split_character(function):
    assert "“東”" in layouts.heading(call(function, "Ann met 東")()).question
