"""`evaluate_circuit` against a naive evaluator, and the ways in which a circuit is written."""

import json
import random

import numpy
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from naive_circuits import naive_run
from tiny import close

import alti_lens as al

LENGTH = 6
CLEANS = [tiny.ids(LENGTH, seed).tolist() for seed in range(2)]
CORRUPTEDS = [[*ids[:1], 9, 10, *ids[3:]] for ids in CLEANS]
OTHERS = [tiny.ids(LENGTH, seed).tolist() for seed in range(5, 8)]
TASK = CLEANS, CORRUPTEDS, 5, 6


@pytest.fixture(scope="module")
def model():
    return tiny.hugging_face("llama").requires_grad_(False)


@pytest.fixture(scope="module")
def found(model):
    return al.circuit(model, *TASK)


@pytest.fixture(scope="module")
def all_edges(found):
    return sorted(edge[:2] for edge in found.top(999))


def test_a_circuit_and_its_test_hold_what_their_pages_name(model, found, all_edges):
    test = al.evaluate_circuit(model, found, *TASK, sizes=[3])
    corrupted = "".join(f" <{id}>" for id in CORRUPTEDS[0])
    for result in (found, test):
        assert (result._corrupted, result._answer, result._incorrect) == (corrupted, "<5>", "<6>")
    assert test.total_edges == len(all_edges)


def baseline(model, row, ablate, reference=CLEANS):
    """What each sender carries when it is ablated, by the definition of each ablation."""
    if ablate == "counterfactual":
        return naive_run(model, CORRUPTEDS[row])[1]
    runs = [naive_run(model, ids)[1] for ids in reference]
    means = {name: torch.stack([run[name] for run in runs]).mean(0) for name in runs[0]}
    if ablate == "pooled-mean":
        return {name: mean.mean(1, True).expand_as(mean) for name, mean in means.items()}
    return means if ablate == "mean" else {name: 0 * mean for name, mean in means.items()}


def naive_value(model, kept, ablate="counterfactual", reference=CLEANS):
    values = []
    for row, ids in enumerate(CLEANS):
        logits, _ = naive_run(model, ids, kept, baseline(model, row, ablate, reference))
        values.append(logits[5] - logits[6])
    return torch.stack(values).mean(0, True)


@settings(max_examples=2)
@given(seed=st.integers(0, 99), invert=st.booleans())
@pytest.mark.parametrize("ablate", ["counterfactual", "mean", "pooled-mean", "zero"])
def test_any_set_of_edges(model, all_edges, ablate, seed, invert):
    edges = random.Random(seed).sample(all_edges, len(all_edges) * (1 if invert else 3) // 4)
    test = al.evaluate_circuit(model, edges, *TASK, ablate=ablate, invert=invert)
    kept = set(all_edges) - set(edges) if invert else set(edges)
    close(test.values, naive_value(model, kept, ablate), 1e-4)


def test_a_mean_over_reference_prompts(model, all_edges):
    test = al.evaluate_circuit(model, all_edges[::2], *TASK, ablate="mean", reference=OTHERS)
    close(test.values, naive_value(model, set(all_edges[::2]), "mean", OTHERS), 1e-4)


def last_stream_read(model, streams):
    logits = model.lm_head(model.model.norm(torch.stack(streams).mean(0)))
    return logits[5] - logits[6]


def last_streams(model, rows, position=-1):
    streams = []
    with model.model.norm.register_forward_pre_hook(lambda _, x: streams.append(x[0][0, position])):
        for ids in rows:
            model(torch.tensor([ids]))
    return streams


def test_prompts_of_each_length_have_their_own_mean(model):
    shorter = [ids[:4] for ids in OTHERS[:2]]
    test = al.evaluate_circuit(model, [], CLEANS + shorter, None, 5, 6, ablate="mean")
    each = [last_stream_read(model, last_streams(model, rows)) for rows in (CLEANS, shorter)]
    close(test.empty, sum(each) / 2, 1e-4)


@pytest.mark.parametrize("spans", [{"END": -1}, {"other": 2}])
def test_a_mean_by_span_lines_up_prompts_of_any_length(model, spans):
    rows = [CLEANS[0], OTHERS[0][:4], OTHERS[1][:5]]
    test = al.evaluate_circuit(model, [], rows, None, 5, 6, ablate="mean", spans=spans)
    close(test.empty, last_stream_read(model, last_streams(model, rows)), 1e-4)


@pytest.mark.parametrize("rows", [CLEANS[:1], [*CLEANS, OTHERS[0][:4]], [CLEANS[0]] * 2])
def test_a_prompt_is_never_its_own_mean(model, rows):
    with pytest.raises(al.AltiError, match=r"no other prompt of its length.*spans="):
        al.evaluate_circuit(model, [], rows, None, 5, 6, ablate="mean")


def test_the_mean_under_a_long_answer_is_over_prompts_that_end_in_that_answer(model):
    options = {"ablate": "mean", "metric": "logprob"}
    long = al.evaluate_circuit(model, ["MLP1"], CLEANS, None, [[5, 7, 9]] * 2, **options)
    tokens = [([], 5), ([5], 7), ([5, 7], 9)]
    each = [
        al.evaluate_circuit(model, ["MLP1"], [ids + start for ids in CLEANS], None, id, **options)
        for start, id in tokens
    ]
    close(long.values, sum(test.values for test in each), 1e-4)


@settings(max_examples=3)
@given(seed=st.integers(0, 99))
def test_any_set_of_edges_at_positions(model, all_edges, seed):
    generator = torch.Generator().manual_seed(seed)
    kept = {edge: torch.rand(LENGTH, generator=generator) < 0.7 for edge in all_edges}
    names = [
        f"{sender}@{position}->{receiver}@{position}"
        for (sender, receiver), mask in kept.items()
        for position in mask.nonzero()[:, 0].tolist()
    ]
    close(al.evaluate_circuit(model, names, *TASK).values, naive_value(model, kept), 1e-4)


def test_a_span_stands_for_its_positions(model):
    by_span = al.evaluate_circuit(
        model, ["MLP0@changed", "L1H2@END"], *TASK, spans={"changed": [1, 2], "END": -1}
    )
    by_position = al.evaluate_circuit(model, ["MLP0@1", "MLP0@2", "L1H2@-1"], *TASK)
    close(by_span.values, by_position.values)
    assert by_span.faithfulness != 0


@pytest.mark.parametrize("ablate", ["counterfactual", "mean", "zero"])
@pytest.mark.parametrize("invert", [False, True])
def test_neurons_are_kept_or_ablated(model, all_edges, ablate, invert):
    listed = [3, 7, 11]
    kept = {edge for edge in all_edges if invert or edge[0] in ("embed", "MLP2")}
    values = []
    for row, ids in enumerate(CLEANS):
        ablated = baseline(model, row, ablate)

        def at_neurons(layer, neurons, ablated=ablated):
            is_listed = torch.isin(torch.arange(neurons.shape[-1]), torch.tensor(listed))
            return neurons.where(is_listed != invert, ablated["neurons2"]) if layer == 2 else None

        logits, _ = naive_run(model, ids, kept, ablated, at_neurons)
        values.append(logits[5] - logits[6])
    names = [f"L2N{index}" for index in listed]
    test = al.evaluate_circuit(model, names, *TASK, ablate=ablate, invert=invert)
    close(test.values[0], sum(values) / 2, 1e-4)


def test_zero_ablation_leaves_no_rounding_error_for_a_norm_to_amplify(model):
    """The model has no biases, so an MLP that reads zeros writes zeros."""
    edges = ["embed->L2H0", "embed->L2H1", "MLP2->logits"]
    assert al.evaluate_circuit(model, edges, *TASK, ablate="zero").values == 0


def test_sizes_count_the_top_edges(model, found):
    for invert in (False, True):
        by_size = al.evaluate_circuit(model, found, *TASK, sizes=[7, 60], invert=invert)
        listed = [al.evaluate_circuit(model, found.top(k), *TASK, invert=invert) for k in (7, 60)]
        close(by_size.values, torch.cat([test.values for test in listed]), 1e-4)
    assert by_size.n_edges == (7, 60)


def test_cpr_is_the_area_under_the_curve_of_the_highest_signed_scores(model, found):
    test = al.evaluate_circuit(model, found, *TASK)
    by_sign = sorted(found.top(999), key=lambda edge: -edge.score)
    curve = [
        al.evaluate_circuit(model, by_sign[: int(fraction * len(by_sign))], *TASK).faithfulness
        for fraction in test.fractions
    ]
    close(test.cpr, torch.trapezoid(torch.cat(curve), torch.tensor(test.fractions)), 1e-3)


def test_dead_ends_in_either_direction_are_not_counted(model):
    scores = {"embed->logits": 4, "embed->L0H0.v": 3, "L0H0->MLP1": 2, "L1H1->logits": 1}
    assert al.evaluate_circuit(model, scores, *TASK, sizes=[4]).n_edges == (1,)


def test_dropping_dead_ends_at_positions_changes_no_value(model):
    found = al.circuit(model, *TASK, positions=True)
    pruned = al.evaluate_circuit(model, found, *TASK, sizes=[80])
    assert pruned.n_edges[0] < 80
    close(pruned.values, al.evaluate_circuit(model, found.top(80), *TASK).values, 1e-4)


def test_the_control_of_one_mlp_is_a_mean_over_the_mlps(model):
    each = [
        al.evaluate_circuit(model, [f"MLP{k}"], *TASK, invert=True).faithfulness for k in range(3)
    ]
    drawn = [
        al.evaluate_circuit(model, ["MLP0"], *TASK, invert=True, control=1, seed=seed).control
        for seed in range(6)
    ]
    nearest = {int((torch.cat(each) - control).abs().argmin()) for control in drawn}
    assert len(nearest) > 1
    assert all((torch.cat(each) - control).abs().min() < 1e-5 for control in drawn)


def test_the_control_has_the_size_of_the_circuit(model, found, all_edges):
    test = al.evaluate_circuit(model, found, *TASK, sizes=[0, 40, len(all_edges)], control=2)
    close(test.control[[0, 2]], [0.0, 1.0])
    assert abs(test.control[1] - 1) > abs(test.faithfulness[1] - 1)
    assert "random\xa0circuit" in test.to_svg()


@pytest.mark.parametrize("kind", [torch.Tensor.float, bool, lambda is_right: is_right.numpy()])
def test_an_accuracy_is_a_metric(model, kind):
    clean, corrupted = (tiny.logits(model, rows[0])[-1, 5] for rows in (CLEANS, CORRUPTEDS))

    def is_nearer_clean(logits):
        return kind((logits[5] - clean).abs() < (logits[5] - corrupted).abs())

    test = al.evaluate_circuit(model, [], CLEANS[0], CORRUPTEDS[0], metric=is_nearer_clean)
    assert (test.whole, test.empty) == (1, 0)


def test_a_gradient_of_an_accuracy_is_refused(model):
    with pytest.raises(al.AltiError, match="needs the metric's gradient"):
        al.circuit(model, CLEANS, CORRUPTEDS, metric=lambda logits: (logits[5] > 0).float())


def test_the_kl_divergence_of_a_circuit(model, all_edges):
    test = al.evaluate_circuit(model, all_edges[::2], CLEANS[0], CORRUPTEDS[0], metric="kl")
    logits, _ = naive_run(
        model, CLEANS[0], set(all_edges[::2]), baseline(model, 0, "counterfactual")
    )
    clean = tiny.logits(model, CLEANS[0])[-1].softmax(-1)
    expected = torch.nn.functional.kl_div(logits.log_softmax(-1), clean, reduction="sum")
    close(torch.stack([test.whole, test.values[0]]), [0, expected], 1e-5)


HEAD_MASK = torch.zeros(3, 4, dtype=torch.bool).index_put(
    (torch.tensor([1, 2]), torch.tensor([3, 1])), torch.tensor(True)
)


@pytest.mark.parametrize(
    "circuit",
    [
        [(1, 3), (2, 1)],
        {(1, 3), (2, 1)},
        numpy.array([[1, 3], [2, 1]]),
        {"movers": [(2, 1)], "inhibitors": ["L1H3"]},
        {1: [3], 2: 1},
        ["1.3", "a2.h1"],
        [("L1H3", 0.5), ("L2H1", -0.2)],
        HEAD_MASK,
        HEAD_MASK.float().numpy(),
    ],
    ids=str,
)
def test_heads_as_papers_write_them(model, all_edges, circuit):
    kept = {edge for edge in all_edges if edge[0] in ("embed", "L1H3", "L2H1")}
    close(al.evaluate_circuit(model, circuit, *TASK).values, naive_value(model, kept), 1e-4)


@pytest.mark.parametrize(
    "path", ["embed->L0H1.v->MLP1->logits", ("input", "a0.h1<v>", "m1", "logits")], ids=str
)
def test_a_path_keeps_each_of_its_edges(model, path):
    kept = {("embed", "L0H1.v"), ("L0H1", "MLP1"), ("MLP1", "logits")}
    test = al.evaluate_circuit(model, [path], *TASK)
    assert test.n_edges == (3,)
    close(test.values, naive_value(model, kept), 1e-4)


@pytest.mark.parametrize("kind", [torch.Tensor.bool, torch.Tensor.float, torch.Tensor.numpy])
def test_a_mask_of_edges_is_no_ranking(model, found, kind):
    mask = found.scores.abs() >= abs(found.top(30)[-1].score)
    test = al.evaluate_circuit(model, kind(mask), *TASK)
    close(test.values, al.evaluate_circuit(model, found.top(30), *TASK).values)


def mib_file(found, path, **changes):
    found.to_mib(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return path


@pytest.mark.parametrize("score", [{}, {"score": 0.0}, {"score": None}])
def test_mibs_file_of_members(model, found, tmp_path, score):
    is_member = {"input->a0.h1<v>": True, "a0.h1->logits": True, "m0->logits": False}
    edges = {name: {"in_graph": member, **score} for name, member in is_member.items()}
    test = al.evaluate_circuit(model, mib_file(found, tmp_path / "c.json", edges=edges), *TASK)
    close(test.values, naive_value(model, {("embed", "L0H1.v"), ("L0H1", "logits")}), 1e-4)


def test_mibs_file_of_another_model_is_refused(model, found, tmp_path):
    with pytest.raises(al.AltiError, match="whose d_model is 768"):
        al.evaluate_circuit(
            model, mib_file(found, tmp_path / "c.json", cfg={"d_model": 768}), *TASK
        )


def test_a_circuit_of_another_model_is_refused_and_its_scores_are_not(found):
    other = tiny.randomise(tiny.hugging_face("llama"), 1)
    with pytest.raises(al.AltiError, match="of another model"):
        al.evaluate_circuit(other, found, *TASK)
    close(al.evaluate_circuit(other, found.scores, *TASK, fractions=[1]).faithfulness, [1.0])


def test_a_circuit_of_another_place_is_refused(model):
    inner = al.circuit(model, *TASK, at="blocks.1.hook_resid_post")
    with pytest.raises(al.AltiError, match="were scored for at='blocks"):
        al.evaluate_circuit(model, inner, *TASK)


@pytest.mark.parametrize(
    ("circuit", "options", "cause"),
    [
        ([2.1], {}, "could not be told from 9.10"),
        ([2, 1], {}, "is no head"),
        (["L0H0@1->logits@2"], {}, "stays at one position"),
        (["L0H0@6"], {}, "positions from 0 to 5"),
        (["L0H0@IO"], {}, "name it in spans="),
        (["L0N9999"], {}, "is no neuron"),
        (["MLP1->L0H0"], {}, "must write before"),
        ({"L0H0": 0.5}, {}, "is no edge"),
        (["MLP0"], {"sizes": [3]}, "a list has none"),
        ({"embed->logits": 1.0}, {"sizes": [0.5]}, "whole numbers"),
        ({"embed->logits": 1.0}, {"sizes": [1], "fractions": [1]}, "one of them"),
        (["MLP0"], {"reference": OTHERS}, 'ablate="mean"'),
        (["MLP0"], {"ablate": "mean", "reference": [OTHERS[0][:4]]}, "no reference prompt"),
        (["MLP0"], {"seed": 1}, "control="),
        (["MLP0"], {"metric": "kl"}, "Leave out the answers"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(model, circuit, options, cause):
    with pytest.raises(al.AltiError, match=cause):
        al.evaluate_circuit(model, circuit, *TASK, **options)
