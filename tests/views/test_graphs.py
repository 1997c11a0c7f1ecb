"""Graphs as they are drawn: their geometry, their files, and their pages in a real browser."""

import functools
import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy
import pygraphviz
import pytest
import tiny
import torch
from matplotlib.patches import Polygon
from pages import overlap, same, show, table

import alti_lens as al

MODEL = tiny.hugging_face("gpt2", num_hidden_layers=6)
KINDS = ("circuit", "positions", "routes", "graph")
ODD = '"<b>x</b>" \\N &amp; $a$\n東京\\'
ODD_AS_SHOWN = '"<b>x</b>" \\N &amp; $a$ 東京\\'


def task(seed=0):
    return tiny.ids(8, seed), tiny.ids(8, seed + 50), 5, 6


@functools.cache
def result_of(kind, seed=0):
    if kind == "routes":
        return al.routes(MODEL, tiny.ids(14, seed), threshold=0.005)
    if kind == "graph":
        return al.graph(MODEL, tiny.ids(8, seed), 5, 6, nodes=60, trials=5, heads=False)
    return al.circuit(MODEL, *task(seed), positions=kind == "positions")


def grouped(kind, seed=0, name="first"):
    """Return a result with two groups whose members alternate, so that they feed each other."""
    result = result_of(kind, seed)
    if kind == "graph":
        members = list(result.top(6).name)
    else:
        members = [head for head, _ in result.top_heads(8)]
    return result.group({name: members[::2], "second": members[1::2]})


def drawn(svg):
    """Return points along each edge of an SVG, and each node's left, top, right and bottom."""
    curves, boxes = [], []
    t = numpy.linspace(0, 1, 150)[:, None]
    for element in ElementTree.fromstring(svg).iter():
        if element.get("class") == "node":
            x, y, width, height = (float(element.get(a)) for a in ("x", "y", "width", "height"))
            boxes.append((x, y, x + width, y + height))
        elif element.get("class") == "edge":
            p = numpy.array(re.findall(r"-?[\d.]+", element.get("d")), float).reshape(-1, 2)
            segments = [
                (1 - t) ** 3 * a + 3 * t * (1 - t) ** 2 * b + 3 * t**2 * (1 - t) * c + t**3 * d
                for a, b, c, d in zip(p[:-1:3], p[1::3], p[2::3], p[3::3], strict=True)
            ]
            curves.append(numpy.vstack(segments))
    return curves, numpy.array(boxes)


def count_crossed(curve, boxes):
    """Count the nodes that a curve enters, but for the nearest to each of its ends."""
    gaps = numpy.maximum(boxes[:, :2] - curve[:, None], curve[:, None] - boxes[:, 2:]).max(-1)
    entered = set(numpy.flatnonzero((gaps < 0).any(0)))
    return len(entered - {gaps[0].argmin(), gaps[-1].argmin()})


@pytest.mark.parametrize("k", [30, 150])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", KINDS)
def test_no_edge_passes_through_a_node_that_it_does_not_join(kind, seed, k, capfd):
    result = grouped(kind, seed) if seed and kind != "routes" else result_of(kind, seed)
    curves, boxes = drawn(result.to_svg("graph", k=k))
    assert [count_crossed(curve, boxes) for curve in curves] == [0] * k
    assert capfd.readouterr().err == ""  # Graphviz writes its complaints there.


@pytest.mark.parametrize("seed", [0, 2])
def test_a_groups_title_moves_to_where_no_edge_crosses_it(seed):
    svg = grouped("circuit", seed, name="my title").to_svg("graph", k=30)
    points = numpy.vstack(drawn(svg)[0])
    titles = [e for e in ElementTree.fromstring(svg).iter() if (e.text or "").endswith("title")]
    (centre,) = [(float(title.get("x")), float(title.get("y")) - 4) for title in titles]
    assert not (abs(points - centre) < (7.2 * 4, 4)).all(1).any()


@pytest.mark.parametrize("seed", range(3))
def test_positions_go_across_and_layers_up(seed):
    root = ElementTree.fromstring(result_of("graph", seed).to_svg("graph", k=80))
    nodes = []
    for element in root.iter():
        name = re.fullmatch(r"L(\d+)N\d+@(\d+)", element.text or "")
        if name:
            nodes.append(
                (*map(int, name.groups()), float(element.get("x")), float(element.get("y")))
            )
    assert len(nodes) > 10
    for layer, position, x, y in nodes:
        assert all(x < other[2] for other in nodes if position < other[1])
        assert all(y > other[3] for other in nodes if layer < other[0])


def test_a_figure_has_an_arrowhead_for_each_of_k_edges():
    (axes,) = result_of("circuit").plot("graph", k=150).axes
    assert sum(isinstance(patch, Polygon) for patch in axes.patches) == 150


def test_a_dot_file_has_the_top_edges_and_the_groups(tmp_path):
    circuit = result_of("circuit").group({"late": ["MLP5", (5, 0)], "early": ["embed"]})
    circuit.save(tmp_path / "circuit.dot", k=150)
    graph = pygraphviz.AGraph(tmp_path / "circuit.dot")
    expected = {(edge.sender, edge.receiver.partition(".")[0]) for edge in circuit.top(150)}
    assert set(graph.edges()) == expected
    assert graph.number_of_edges() == 150
    members = {box.graph_attr["label"]: set(box.nodes()) for box in graph.subgraphs()}
    assert members == {"late": {"MLP5", "L5H0"} & set(graph.nodes()), "early": {"embed"}}


def test_a_dot_file_of_routes_keeps_its_columns_when_graphviz_draws_it(tmp_path):
    result_of("routes").save(tmp_path / "routes.dot", k=40)
    graph = pygraphviz.AGraph(tmp_path / "routes.dot")
    graph.layout("dot")
    from_left = sorted(graph.nodes(), key=lambda node: float(node.attr["pos"].split(",")[0]))
    positions = [int(name.partition("@")[2]) for name in from_left]
    assert positions == sorted(positions)
    assert (
        sum(edge[0].partition("@")[2] != edge[1].partition("@")[2] for edge in graph.edges()) == 40
    )


@pytest.mark.parametrize("kind", ["circuit", "graph"])
def test_a_groups_name_stays_text_for_graphviz(kind, tmp_path):
    grouped(kind, name=ODD).save(tmp_path / "graph.dot", k=80)
    svg = pygraphviz.AGraph(tmp_path / "graph.dot").draw(format="svg", prog="dot")
    assert ODD_AS_SHOWN in ElementTree.fromstring(svg).itertext()


@pytest.mark.parametrize("kind", ["circuit", "graph"])
def test_a_groups_name_stays_text_in_svg_and_on_the_page(kind, page):
    result = grouped(kind, name=ODD)
    texts = ElementTree.fromstring(result.to_svg("graph", k=80)).itertext()
    assert ODD_AS_SHOWN in [words.replace("\u00a0", " ") for words in texts]
    page.set_content(result.to_html("graph", interactive=True, k=80))
    assert ODD_AS_SHOWN in page.locator(".view svg text").all_text_contents()
    assert page.locator("b").count() == 0


def test_groups_are_saved_with_a_circuit(tmp_path):
    grouped("circuit").save(tmp_path / "circuit")
    assert al.read(tmp_path / "circuit").to_svg() == grouped("circuit").to_svg()


REFUSALS = {
    "at most 300 edges": lambda path: result_of("circuit").plot("graph", k=301),
    "k=0 must be a whole number": lambda path: result_of("routes").to_svg(k=0),
    "this figure has none": lambda path: result_of("circuit").to_html("heads", k=5),
    "is none": lambda path: result_of("circuit").save(path / "edges.csv", k=5),
    "holds one graph": lambda path: al.alti(MODEL, tiny.ids(3)).save(path / "alti.dot"),
    "'L9H9' is no sender": lambda path: result_of("circuit").group({"a": ["L9H9"]}),
    "in 'a' and in 'b'": lambda path: result_of("circuit").group({"a": ["MLP0"], "b": ["MLP0"]}),
    "a list of members": lambda path: result_of("circuit").group({"a": "MLP0"}),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_what_cannot_be_drawn_is_refused_with_its_cause(cause, tmp_path):
    with pytest.raises(al.AltiError, match=cause):
        REFUSALS[cause](tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_routes_without_an_edge_still_have_a_page(page):
    show(page, replace(result_of("routes"), threshold=0.99))
    assert "No edge into it" in headline(page)
    assert page.locator(".view g.node").count() == 2


def headline(page):
    return page.locator(".view header p").inner_text()


def node(page, name):
    return page.locator(".view svg").get_by_role("button", name=name, exact=True)


def facts(page, where):
    names, words = (page.locator(f"{where} {tag}").all_inner_texts() for tag in ("dt", "dd"))
    return dict(zip(names, words, strict=True))


def assert_breakdown(page, title, parts):
    """Hold a table against all the parts of its sum, by label and largest first."""
    values = torch.tensor(list(parts.values()))
    expected = dict(list(parts.items())[:8])
    if len(parts) > 8:
        expected[f"The other {len(parts) - 8:,}"] = float(values[8:].sum())
    expected["Total"] = float(values.sum())
    shown = table(page, title)
    assert [label.partition(" “")[0] for label in shown] == list(expected)
    same(shown.values(), torch.tensor(list(expected.values())))


def by_label(edges):
    return {f"{sender} → {receiver}": score for sender, receiver, score in edges}


def test_each_size_of_the_slider_draws_and_lists_the_top_edges(page):
    show(page, circuit := result_of("circuit"))
    for step, size in enumerate((10, 20, 30, 50, 80, 150)):
        page.get_by_label("Edges", exact=True).fill(str(step))
        assert page.locator(".view path.edge").count() == size
        listed, expected = table(page, "The strongest edges"), by_label(circuit.top(size))
        assert list(listed) == list(expected)
        same(listed.values(), torch.tensor(list(expected.values())))


@pytest.mark.parametrize("kind", ["circuit", "positions"])
@pytest.mark.parametrize("pattern", [r"L\dH\d", r"MLP\d(@\d)?"])
def test_a_circuits_node_shows_all_its_edges(kind, pattern, page):
    show(page, circuit := result_of(kind))
    name = next(filter(None, (re.match(pattern, edge.sender) for edge in circuit.top(30))))[0]
    node(page, name).click()
    assert_breakdown(page, "Inputs", by_label(circuit.upstream(name, 10**6)))
    assert_breakdown(page, "Outputs", by_label(circuit.downstream(name, 10**6)))


def test_enter_selects_a_node_and_escape_clears_it(page):
    show(page, circuit := result_of("circuit"))
    node(page, "logits").press("Enter")
    assert_breakdown(page, "Inputs", by_label(circuit.upstream("logits", 10**6)))
    page.keyboard.press("Escape")
    assert len(table(page, "The strongest edges")) == 30


def test_a_listed_edge_selects_its_node_which_outlasts_the_slider(page):
    show(page, circuit := result_of("circuit"))
    (edge,) = circuit.top(1)
    page.get_by_role("button", name=f"{edge.sender} → {edge.receiver}", exact=True).click()
    page.get_by_label("Edges", exact=True).fill("0")
    assert node(page, edge.receiver.partition(".")[0]).get_attribute("aria-pressed") == "true"


def test_a_neuron_shows_its_edges_its_label_and_its_measured_effect(page):
    show(page, graph := result_of("graph"))
    row = graph.top(1).iloc[0]
    node(page, row["name"]).click()
    inputs, outputs = graph.upstream(row["name"]), graph.downstream(row["name"])
    assert_breakdown(page, "Inputs", dict(zip(inputs.sender, inputs.score, strict=True)))
    assert_breakdown(page, "Outputs", dict(zip(outputs.receiver, outputs.score, strict=True)))
    about = facts(page, ".details")
    assert (about["Measured effect"], about["Label"]) == (f"{row.effect:.3f}", row.label or "none")


def test_a_graphs_headline_adds_up(page):
    show(page, graph := result_of("graph"))
    whole, *parts, removed = map(float, re.findall(r"-?\d+\.\d+", headline(page)))
    assert (whole, removed) == pytest.approx((graph.objective, float(graph.removed)), abs=0.006)
    assert sum(parts) == pytest.approx(whole, abs=0.021)


def test_a_graphs_headline_says_when_the_other_answer_wins():
    pages = {}
    for answers in ((5, 6), (6, 5)):
        graph = al.graph(MODEL, tiny.ids(4), *answers, nodes=4, trials=0)
        pages[graph.objective < 0] = "The model prefers" in graph.to_html()
    assert pages == {True: True, False: False}


def between_tokens(routes):
    return [edge for edge in routes.edges() if edge.start[2] not in (0, edge.end[2])]


def test_the_slider_of_routes_cuts_by_share(page):
    show(page, routes := result_of("routes"))
    slider = page.get_by_label("Edges", exact=True)
    for step in range(int(slider.get_attribute("max")) + 1):
        slider.fill(str(step))
        share = float(page.locator(".view output").inner_text().rpartition(" ")[2])
        expected = [edge.weight for edge in between_tokens(replace(routes, threshold=share))]
        listed = sorted(table(page, "Routes between tokens").values(), key=float)
        same(listed, torch.tensor(sorted(expected)))
    assert step > 2


def test_routes_credit_a_head_with_its_own_share(page):
    show(page, routes := result_of("routes"))
    into_last = (edge for edge in between_tokens(routes) if edge.end[2] == routes.pos)
    edge = max(into_last, key=lambda edge: edge.weight)
    shares = routes.attention[edge.end[1], :, routes.pos, edge.start[2]]
    own = f"L{edge.end[1]}H{shares.argmax()} carries {shares.max():.2f}."
    assert headline(page).endswith(f"that step is {shares.sum():.2f}, of which {own}")


def test_the_inputs_of_a_step_of_routes_sum_to_one(page):
    show(page, routes := result_of("routes"))
    page.get_by_role("button", name=re.compile(r"^Layer 5 at .*\(13\)$")).click()
    shares = routes.attention[5, :, 13].flatten().sort(descending=True).values
    rows = routes.residual[5, 13], *shares[:7], shares[7:].sum(), 1.0
    same(table(page, "Inputs").values(), torch.tensor(rows))


@pytest.mark.parametrize("kind", KINDS)
def test_labels_are_legible_and_fit_their_nodes_at_the_largest_size(kind, page):
    show(page, result_of(kind))
    page.get_by_label("Edges", exact=True).press("End")
    measure = """texts => texts.map(text => [
        parseFloat(getComputedStyle(text).fontSize) * text.getScreenCTM().a,
        text.parentNode.querySelector("rect").getBBox().width - text.getBBox().width])"""
    sizes, spare = zip(*page.locator(".view g.node text").evaluate_all(measure), strict=True)
    assert min(sizes) >= 11
    assert min(spare) > 0


def test_on_a_phone_a_graph_zooms_within_the_page(page):
    page.set_viewport_size({"width": 360, "height": 700})
    show(page, result_of("graph"))
    drawing = page.locator(".network svg")
    page.get_by_role("button", name="Fit").click()
    fitted = drawing.bounding_box()["width"]
    page.get_by_role("button", name="Zoom in").click()
    assert fitted <= 360
    assert drawing.bounding_box()["width"] > 1.3 * fitted
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


@pytest.mark.parametrize("where", ["start", "end"])
def test_on_a_phone_a_tapped_nodes_details_are_on_the_screen_and_off_the_node(page, where):
    page.set_viewport_size({"width": 360, "height": 700})
    show(page, result_of("graph"))
    tapped = node(page, "objective")
    tapped.evaluate(f"node => node.scrollIntoView({{inline: 'center', block: '{where}'}})")
    tapped.click()
    assert 0 < page.get_by_role("table", name="Inputs").bounding_box()["y"] < 650
    assert not overlap(tapped, page.locator(".sheet").filter(visible=True))


@functools.cache
def evaluated():
    test = al.evaluate_circuit(MODEL, result_of("circuit"), *task(), sizes=[10, 40, 90, 200])
    return replace(test, n_edges=(10, 40, 90, 200), total_edges=1000)


@pytest.mark.parametrize(
    ("curve", "invert", "enough", "claims"),
    [
        ([0.2, 0.95, 1.0, 1.0], False, 1, ["With 40 of 1,000 edges, the faithfulness is 0.95"]),
        ([0.2, 1.6, 1.05, 1.0], False, 2, ["With 90 of", "overshoots to 1.60 at 40 edges"]),
        ([0.95, 0.3, 0.5, 1.0], False, 3, ["With 200 of", "already 0.95 at 10 edges"]),
        ([0.1, 0.2, 0.3, 1.5], False, None, ["With 200 of", "is 1.50", "That overshoots 1."]),
        ([0.9, -0.7, 0.05, 0.0], True, 2, ["Without 90 of", "overshoots to -0.70 at 40 edges"]),
    ],
)
def test_a_tests_headline_is_true_of_any_curve(curve, invert, enough, claims):
    test = replace(evaluated(), faithfulness=torch.tensor(curve), invert=invert)
    assert test.enough() == enough
    words = test.to_html()
    assert [claim for claim in claims if claim not in words] == []
    assert ("stays within" in words) == (enough in (1, 2))


def test_the_curve_gives_counts_of_edges_and_their_total(page):
    show(page, test := evaluated())
    listed = table(page, "Faithfulness under counterfactual ablation")
    assert list(listed) == [f"{count} of 1,000 edges" for count in test.n_edges]
    same(listed.values(), test.faithfulness)
    assert "edges kept, of 1,000" in page.locator(".view svg text").all_text_contents()


def test_a_circuit_and_its_test_name_their_prompts_and_answers(page):
    given = {
        "_prompt": "The <b>keys",
        "_corrupted": "The key",
        "_answer": " are",
        "_incorrect": " is",
    }
    for result in (result_of("circuit"), evaluated()):
        show(page, replace(result, **given))
        assert list(facts(page, "header").values()) == ["The <b>keys", "The key", "“are”", "“is”"]
