"""Circuits: exact cuts, and an evaluator and attention scores that agree with naive ones."""

import json

import pytest
import tiny
import torch
from naive_circuits import naive_run
from tiny import close

import alti_lens as al
from alti_lens import cli

CLEANS = [tiny.ids(7).tolist(), tiny.ids(5, 1).tolist()]
CORRUPTEDS = [[*ids[:1], 9, 10, *ids[3:]] for ids in CLEANS]
PAIRS = CLEANS, CORRUPTEDS, [5, 7], [6, 8]
FIRST_PAIR = [side[0] for side in PAIRS]
SOME_EDGES = [("L0H1", "L2H3.k"), ("embed", "L1H0.v"), ("L1H2", "MLP1"), ("MLP0", "L1H1.q")]
EXPERTS = ("mixtral", "gpt_oss")
IOI = "When Mary and John went to the store, John gave a drink to"


def gap(model, value=lambda logits, a, b: logits[a] - logits[b]):
    rows = zip(*PAIRS, strict=True)
    each = [
        value(tiny.logits(model, x)[-1], *t) - value(tiny.logits(model, y)[-1], *t)
        for x, y, *t in rows
    ]
    return torch.stack(each).mean()


def cuts(graph):
    """The sum of the edges across each place in the model's order."""
    order = {name: k for k, name in enumerate([*graph.senders, "logits"])}
    owners = torch.tensor([order[name.partition(".")[0]] for name in graph.receivers])
    ends = [k + 1 for k, name in enumerate(graph.senders) if "H" not in name]
    return torch.stack([graph.scores[:end, owners >= end].sum() for end in ends])


@tiny.every(tiny.DECODERS)
def test_every_cut_sums_to_the_gap_and_the_extreme_circuits_are_the_two_runs(make, family):
    model = make(family)
    try:
        graph = al.circuit(model, *PAIRS)
    except al.AltiError:
        assert family in EXPERTS
        graph = al.circuit(model, *PAIRS, method="attribution-patching")
    else:
        close(cuts(graph), gap(model).expand(4), 1e-3)
        close(graph.by_position.sum(1), gap(model).expand(3), 1e-3)
    close(graph.gap, gap(model), 1e-4)
    test = al.evaluate_circuit(model, graph, *PAIRS, fractions=[0, 1])
    close(test.faithfulness, [0.0, 1.0])
    close(test.whole - test.empty, gap(model), 1e-3)


def test_edges_without_a_score_are_never_ranked():
    model, chosen = tiny.hugging_face("llama"), [("embed", "MLP0"), ("MLP0", "logits")]
    patched = al.circuit(model, *PAIRS, method="activation-patching", edges=chosen)
    listed = al.evaluate_circuit(model, [edge[:2] for edge in patched.top()], *PAIRS)
    for scores in (patched, {edge[:2]: edge.score for edge in patched.top()}):
        with pytest.raises(al.AltiError, match="only 2 have a score"):
            al.evaluate_circuit(model, scores, *PAIRS)
        test = al.evaluate_circuit(model, scores, *PAIRS, fractions=[listed.fractions[0], 1])
        close(test.faithfulness, torch.tensor([listed.faithfulness[0], 1]), 1e-4)


@pytest.fixture(scope="module")
def llama():
    return tiny.hugging_face("llama")


@pytest.fixture(scope="module")
def by_gradient(llama):
    return al.circuit(llama, *FIRST_PAIR, method="attribution-patching")


@pytest.fixture(scope="module")
def by_patching(llama):
    return al.circuit(llama, *FIRST_PAIR, method="activation-patching", edges=SOME_EDGES)


@pytest.fixture(scope="module")
def patched_by_hand(llama, by_gradient):
    """The objective, as a function of how far one edge has moved to its corrupted activation."""
    with torch.no_grad():
        clean, corrupted = (naive_run(llama, ids)[1] for ids in FIRST_PAIR[:2])
    all_edges = {edge[:2] for edge in by_gradient.top(999)}

    def value(edge, amount):
        sender = edge[0]
        ablated = {sender: clean[sender] + amount * (corrupted[sender] - clean[sender])}
        logits, _ = naive_run(llama, FIRST_PAIR[0], all_edges - {edge}, ablated)
        return logits[5] - logits[6]

    return value


def score_of(circuit, edge):
    return circuit.scores[circuit.senders.index(edge[0]), circuit.receivers.index(edge[1])]


@pytest.mark.parametrize("edge", SOME_EDGES, ids="->".join)
def test_activation_patching_is_the_loss_from_corrupting_one_edge(
    by_patching, patched_by_hand, edge
):
    loss = patched_by_hand(edge, 0) - patched_by_hand(edge, 1)
    close(score_of(by_patching, edge), loss.detach(), 1e-4)


def test_activation_patching_scores_only_the_chosen_edges(by_patching):
    assert {edge[:2] for edge in by_patching.top(99)} == set(SOME_EDGES)


@pytest.mark.parametrize("edge", SOME_EDGES, ids="->".join)
def test_attribution_patching_is_the_derivative_of_that_loss(by_gradient, patched_by_hand, edge):
    amount = torch.zeros((), requires_grad=True)
    (gradient,) = torch.autograd.grad(patched_by_hand(edge, amount), amount)
    close(score_of(by_gradient, edge), -gradient, 1e-4)


def test_with_many_steps_eap_igs_edges_from_the_embedding_sum_to_the_gap(llama):
    graph = al.circuit(llama, *FIRST_PAIR, method="eap-ig", steps=200)
    close(graph.scores[0].sum(), graph.gap, 0.05 * float(graph.gap.abs()))


def test_the_routes_into_each_receiver_sum_to_one(llama):
    close(al.circuit(llama, *FIRST_PAIR, method="routes").scores.sum(0), torch.ones(40), 1e-4)


def test_a_table_has_a_column_for_each_method(by_gradient, by_patching):
    assert list(by_gradient.table(by_patching)) == ["attribution-patching", "activation-patching"]


@tiny.on_each_host
@pytest.mark.parametrize("family", ["gpt2", "pythia"])
@pytest.mark.parametrize(
    "at",
    [
        None,
        "blocks.0.hook_resid_pre",
        "blocks.2.hook_resid_pre",
        "blocks.1.hook_resid_post",
        "blocks.2.mlp.hook_pre",
    ],
)
def test_a_metric_that_is_not_linear_at_any_place(make, family, at):
    model, how = make(family), {"metric": lambda x: x.softmax(0)[:9].sum(), "at": at, "pos": [2, 2]}
    graph = al.circuit(model, CLEANS, CORRUPTEDS, **how)
    both = al.compare(model, CLEANS, CORRUPTEDS, methods=["secants", "activation_patching"], **how)
    close(graph.gap, both.token_scores[1].sum())
    close(graph.scores[0].sum(), graph.gap)
    close(graph.heads, both.head_scores[0], 1e-4)
    test = al.evaluate_circuit(model, graph, CLEANS, CORRUPTEDS, fractions=[1], **how)
    close(test.whole - test.empty, graph.gap, 1e-4)


@pytest.fixture(scope="module")
def tiny_gpt2():
    return tiny.hugging_face("gpt2")


@pytest.fixture(scope="module")
def circuit(tiny_gpt2):
    return al.circuit(tiny_gpt2, *PAIRS, spans={"changed": [1, 2]})


@pytest.fixture(scope="module")
def by_row(tiny_gpt2):
    return [al.circuit(tiny_gpt2, *pair) for pair in zip(*PAIRS, strict=True)]


@pytest.fixture(scope="module")
def evaluation(tiny_gpt2, circuit):
    return al.evaluate_circuit(tiny_gpt2, circuit, *PAIRS)


@pytest.fixture(scope="module")
def query_key(tiny_gpt2):
    return al.qk(tiny_gpt2, CLEANS[0], (1, 1), src=2)


def test_a_data_sets_scores_are_the_mean_of_its_rows(circuit, by_row):
    close(circuit.scores, (by_row[0].scores + by_row[1].scores) / 2, 1e-4)


def test_before_the_first_layer_the_changed_span_holds_the_whole_gap(circuit):
    close(circuit.by_position[0], [circuit.gap, 0], 1e-4)


def test_an_mlps_neurons_sum_to_its_outgoing_edges(circuit):
    close(circuit.neurons.sum(1), circuit.scores[5::5].sum(1), 1e-4)


def test_the_interval_of_two_rows_is_students(circuit, by_row):
    table = circuit.intervals("heads")
    half_width = 12.706 * (by_row[0].heads - by_row[1].heads).abs() / 2
    close(half_width.flatten(), (table.high - table.score).tolist(), 1e-3)


def test_the_tables_and_the_graph_have_as_many_edges(circuit):
    n_edges = circuit.to_networkx().number_of_edges()
    assert len(circuit.to_frame()) == len(circuit.intervals()) == n_edges


def test_upstream_of_a_head_are_the_edges_into_its_three_inputs(circuit):
    receivers = {edge.receiver for edge in circuit.upstream((1, 2), 99)}
    assert receivers == {"L1H2.q", "L1H2.k", "L1H2.v"}


def test_a_file_for_mib_has_mibs_names(circuit, tmp_path):
    path = tmp_path / "importances.json"
    circuit.to_mib(path)
    assert "a0.h1->a2.h3<v>" in json.loads(path.read_text())["edges"]


def test_a_file_for_mib_is_evaluated_as_its_circuit(tiny_gpt2, circuit, evaluation, tmp_path):
    path = tmp_path / "importances.json"
    circuit.to_mib(path)
    assert al.evaluate_circuit(tiny_gpt2, path, *PAIRS) == evaluation


def test_cmd_is_the_area_between_the_faithfulness_and_one(evaluation):
    distances = (1 - evaluation.faithfulness).abs()
    area = torch.trapezoid(distances, torch.tensor(evaluation.fractions))
    assert evaluation.cmd == pytest.approx(float(area), abs=1e-5)


def test_the_log_area_is_the_mean_distance_from_one_over_the_log_of_the_size(evaluation):
    log_sizes = torch.tensor(evaluation.fractions).log()
    distances = (1 - evaluation.faithfulness).abs()
    area = torch.trapezoid(distances, log_sizes) / (log_sizes[-1] - log_sizes[0])
    assert evaluation.log_area == pytest.approx(float(area), abs=1e-5)


@pytest.mark.parametrize("name", ["circuit", "evaluation", "query_key"])
def test_a_saved_result_is_read_back_equal(name, request, tmp_path):
    result = request.getfixturevalue(name)
    result.save(tmp_path / "saved")
    assert al.read(tmp_path / "saved") == result


@pytest.mark.parametrize("name", ["circuit", "evaluation", "query_key"])
def test_a_result_minus_itself_is_zero(name, request):
    result = request.getfixturevalue(name)
    assert not (result - result).to_frame().score.any()


def test_a_list_of_all_senders_is_the_whole_model(tiny_gpt2, circuit):
    everything = al.evaluate_circuit(tiny_gpt2, circuit.senders, *PAIRS, ablate="pooled-mean")
    close(everything.faithfulness, [1.0])


def test_without_corrupted_prompts_every_cut_still_sums_to_the_gap(tiny_gpt2):
    graph = al.circuit(tiny_gpt2, CLEANS, None, *PAIRS[2:])
    close(cuts(graph), graph.gap.expand(4), 1e-3)


def test_an_edge_that_points_backwards_is_refused(tiny_gpt2):
    with pytest.raises(al.AltiError, match="must write before"):
        al.evaluate_circuit(tiny_gpt2, ["L2H0->L1H0.q"], *PAIRS)


def test_an_encoder_is_refused():
    with pytest.raises(al.AltiError, match="no decoder"):
        al.circuit(tiny.hugging_face("bert"), *PAIRS, pos=1)


@tiny.every(tiny.DECODERS)
def test_a_difference_of_scores_is_the_log_of_the_patterns_ratio(make, family):
    model = make(family)
    look = al.qk(model, CLEANS[0], "L2H3", dest=5, src=3, against=4)
    if make is tiny.hooked:
        pattern = model.run_with_cache(torch.tensor(CLEANS[:1]))[1]["pattern", 2]
    else:
        pattern = tiny.hugging_face(family)(
            torch.tensor(CLEANS[:1]), output_attentions=True
        ).attentions[2]
    close(look.score, (pattern[0, 3, 5, 3] / pattern[0, 3, 5, 4]).log().detach(), 1e-3)
    for parts, tokens in ((look.by_query, look.query_tokens), (look.by_key, look.key_tokens)):
        close(look.score, sum(parts.values()), 1e-4)
        close(tokens.sum(), look.score - parts["bias"], 1e-4)
        if make is not tiny.hooked and family in ("llama", "qwen3", "gemma2", "gemma3", "olmo2"):
            assert abs(parts["bias"]) < 1e-3  # These have no biases, so the senders are all.
    with pytest.raises(al.AltiError, match="mask hides"):
        al.qk(model, CLEANS[0], "L2H3", dest=2, src=4)


def test_gpt2s_name_mover_takes_its_query_from_the_s_inhibition_heads(gpt2):
    graph = al.circuit(gpt2, IOI, IOI.replace(", John", ", Mary"), " Mary", " John")
    assert {edge.sender for edge in graph.upstream("L9H9.q", 4)} == {
        "L7H3",
        "L7H9",
        "L8H6",
        "L8H10",
    }


def test_gpt2s_induction_head_takes_its_key_from_the_previous_token_head(gpt2):
    ids = [50256, *(1000 + 37 * torch.arange(8)).tolist() * 2]
    look = al.qk(gpt2, ids, "L5H5", dest=12, src=5)
    assert max((name for name in look.by_key if "H" in name), key=look.by_key.get) == "L4H11"


def test_the_command_gives_the_calls_edges(small, folder, tmp_path, capsys):
    (path := tmp_path / "rows.csv").write_text(
        "clean,corrupted,answer,incorrect\nThe keys,The key,are,is"
    )
    assert cli.main(["circuit", str(path), "--model", folder("gpt2"), "--json", "--top", "3"]) == 0
    expected = al.circuit(small("gpt2"), "The keys", "The key", " are", " is").top(3)
    assert [
        tuple(edge.values()) for edge in json.loads(capsys.readouterr().out)["edges"]
    ] == expected


@pytest.mark.parametrize("method", ["secants", "eap-ig"])
def test_a_circuit_keeps_no_graph_of_its_passes(method):
    model = tiny.hugging_face("llama").requires_grad_(True)
    graph = al.circuit(model, [[3, 4, 5], [6, 7, 8]], [[3, 9, 5], [6, 2, 8]], 5, 6, method=method)
    assert not any(getattr(field, "requires_grad", False) for field in vars(graph).values())
