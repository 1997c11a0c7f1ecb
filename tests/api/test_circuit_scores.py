"""`circuit` at positions, against a mean, for KL, as a causal trace, and under hooks."""

import copy

import pytest
import tiny
import torch
from naive_circuits import naive_run
from tiny import close

import alti_lens as al

CLEANS = [tiny.ids(6, seed).tolist() for seed in range(2)]
CORRUPTEDS = [[*ids[:1], 9, 10, *ids[3:]] for ids in CLEANS]
TASK = CLEANS, CORRUPTEDS, 5, 6
PAIR = CLEANS[0], CORRUPTEDS[0], 5, 6
UNEQUAL = [CLEANS[0], CLEANS[1][:4]], [CORRUPTEDS[0], CORRUPTEDS[1][:4]], 5, 6
SPANS = {"changed": [1, 2], "END": -1}


@pytest.fixture(scope="module")
def model():
    return tiny.hugging_face("llama").requires_grad_(False)


@pytest.fixture(scope="module")
def found(model):
    return al.circuit(model, *TASK)


@pytest.mark.parametrize("method", ["secants", "attribution-patching", "eap-ig"])
@pytest.mark.parametrize(
    ("task", "spans", "places"),
    [
        (TASK, None, tuple("012345")),
        (UNEQUAL, SPANS, ("changed", "END", "(rest)")),
        ((*TASK[:2], [[5, 7, 8]] * 2, [[6, 7, 8]] * 2), None, (*"012345", "(answer)")),
    ],
    ids=["positions", "spans", "long answers"],
)
def test_edges_at_places_add_up_to_the_edges(model, method, task, spans, places):
    placed = al.circuit(model, *task, method=method, positions=True, spans=spans)
    assert placed.places == places
    close(placed.scores_by_place.sum(-1), al.circuit(model, *task, method=method).scores, 1e-4)


def gradient_of_one_edge(model, edge, position, ablated):
    """The derivative of the objective as one edge moves from `ablated` to clean at one position."""
    clean, amount = naive_run(model, CLEANS[0])[1], torch.zeros((), requires_grad=True)
    sender = edge[0]
    moved = clean[sender] + amount * (clean[sender] - ablated[sender])
    everywhere = torch.ones(6, dtype=torch.bool)
    kept = {one[:2]: everywhere for one in al.circuit(model, *PAIR).top(999)}
    kept[edge] = torch.arange(6) != position
    logits, _ = naive_run(model, CLEANS[0], kept, clean | {sender: moved})
    return torch.autograd.grad(logits[5] - logits[6], amount)[0]


@pytest.mark.parametrize("ablate", ["counterfactual", "mean", "zero"])
def test_attribution_patching_at_a_position_is_the_gradient_of_that_edge(model, ablate):
    ablated = naive_run(model, CORRUPTEDS[0])[1]  # The mean of one reference prompt is that prompt.
    if ablate == "zero":
        ablated = {name: 0 * output for name, output in ablated.items()}
    options = {"reference": [CORRUPTEDS[0]]} if ablate == "mean" else {}
    placed = al.circuit(
        model, *PAIR, method="attribution-patching", positions=True, ablate=ablate, **options
    )
    (score,) = (edge.score for edge in placed.upstream("L2H3.k@2", 99) if edge.sender == "MLP0@2")
    close(score, gradient_of_one_edge(model, ("MLP0", "L2H3.k"), 2, ablated), 1e-5)


@pytest.mark.parametrize("ablate", ["mean", "pooled-mean", "zero"])
def test_the_gap_against_a_mean_or_zero_is_that_of_the_test(model, ablate):
    test = al.evaluate_circuit(model, [], CLEANS, None, 5, 6, ablate=ablate)
    close(al.circuit(model, CLEANS, None, 5, 6, ablate=ablate).gap, test.whole - test.empty, 1e-4)


def test_patching_an_edge_at_a_position_is_the_test_without_it(model):
    edge = "embed@2->L1H0.v@2"
    patched = al.circuit(model, *TASK, method="activation-patching", edges=[edge], positions=True)
    test = al.evaluate_circuit(model, [edge], *TASK, invert=True)
    assert patched.top() == [
        ("embed@2", "L1H0.v@2", pytest.approx(float(test.whole - test.values), abs=1e-6))
    ]


def test_patching_a_silent_head_in_bfloat16_gives_zero():
    model = tiny.hugging_face("llama")
    model.model.layers[0].self_attn.o_proj.weight.data[:, :8] = 0
    options = {"method": "activation-patching", "edges": ["L0H0->logits"]}
    assert al.circuit(model.bfloat16(), *PAIR, **options).top(1)[0].score == 0


def patched_by_hand(model, base, source, layer, positions):
    block, saved = model.model.layers[layer], []
    with block.register_forward_pre_hook(lambda _, inputs: saved.append(inputs[0])):
        tiny.logits(model, source)

    def patch(_, inputs):
        stream = inputs[0].clone()
        stream[:, positions] = saved[0][:, positions]
        return (stream, *inputs[1:])

    before = tiny.logits(model, base)[-1]
    with block.register_forward_pre_hook(patch):
        change = tiny.logits(model, base)[-1] - before
    return change[5] - change[6]


@pytest.mark.parametrize("patching", ["noising", "denoising"])
def test_the_causal_trace_is_real_patching(model, patching):
    options = {"method": "activation-patching", "edges": [], "patching": patching}
    trace = al.circuit(model, *PAIR, **options).by_position
    runs, sign = (PAIR[:2], -1) if patching == "noising" else (PAIR[1::-1], 1)
    expected = [
        [sign * patched_by_hand(model, *runs, layer, [k]) for k in range(6)] for layer in range(3)
    ]
    close(trace, expected, 1e-4)


def test_the_causal_trace_patches_a_span_as_a_whole(model):
    traced = al.circuit(model, *UNEQUAL, method="activation-patching", edges=[], spans=SPANS)
    rows = zip(*UNEQUAL[:2], strict=True)
    close(
        traced.by_position[1, 0],
        -sum(patched_by_hand(model, *row, 1, [1, 2]) for row in rows) / 2,
        1e-4,
    )
    assert "Causal\xa0trace" in traced.to_svg()


def test_the_secants_map_of_positions_is_not_called_a_trace(found):
    assert "trace" not in found.to_svg("positions")


def test_eap_ig_takes_mibs_points(model):
    clean, corrupted = model.get_input_embeddings()(torch.tensor(PAIR[:2]))
    expected = 0
    for k in range(3):
        point = torch.lerp(corrupted, clean, k / 3).requires_grad_()
        logits = model(inputs_embeds=point[None]).logits[0, -1]
        expected += (
            torch.autograd.grad(logits[5] - logits[6], point)[0] * (clean - corrupted)
        ).sum()
    close(al.circuit(model, *PAIR, method="eap-ig", steps=3).scores[0].sum(), expected / 3, 1e-4)


def test_one_segment_is_the_secants(model, found):
    close(al.circuit(model, *TASK, method="segmented-secants", steps=1).scores, found.scores, 1e-5)


def test_the_edges_of_several_segments_sum_to_the_gap(model, found):
    scores = al.circuit(model, *TASK, method="segmented-secants", steps=3).scores
    close(torch.stack([scores[0].sum(), scores[:, -1].sum()]), found.gap.expand(2), 1e-4)


def test_the_edges_of_the_kl_divergence_sum_to_it(model):
    clean, corrupted = (
        model(torch.tensor(rows)).logits[:, -1].log_softmax(-1) for rows in TASK[:2]
    )
    divergence = torch.nn.functional.kl_div(
        corrupted, clean, reduction="batchmean", log_target=True
    )
    found = al.circuit(model, CLEANS, CORRUPTEDS, metric="kl")
    close(torch.stack([found.gap, found.scores[0].sum()]), -divergence.expand(2), 1e-4)
    assert "raises the KL divergence" in found.to_html()


def test_the_top_heads_and_neurons_are_named_as_a_test_takes_them(model, found):
    ((head, effect),) = found.top_heads(1)
    close(effect, sum(edge.score for edge in found.top(999) if edge.sender == head))
    assert effect == found.heads.max()
    assert found.top_neurons(-1)[0][1] == found.neurons.min()
    members = found.top_heads(2) + found.top_neurons(2)
    names = [name for name, _ in members]
    close(*(al.evaluate_circuit(model, listed, *TASK).values for listed in (members, names)))


def test_an_mlps_total_is_that_of_its_neurons(found):
    close(found.mlps, found.neurons.sum(1), 1e-4)


def test_a_table_names_its_columns_by_model_where_the_methods_agree(model, found):
    other = tiny.randomise(copy.deepcopy(model), 1)
    other.config.name_or_path = other.name_or_path = "tuned"
    table = found.table(al.circuit(other, *TASK))
    assert list(table) == [found.info.model, "tuned"]
    assert list(found.table(found)) == ["secants (1)", "secants (2)"]


def test_a_circuit_with_places_is_saved_tabulated_and_drawn(model, tmp_path):
    placed = al.circuit(model, *UNEQUAL, positions=True, spans=SPANS)
    placed.save(tmp_path / "c.safetensors")
    assert al.read(tmp_path / "c.safetensors") == placed
    frame, (best,) = placed.intervals("scores_by_place"), placed.top(1)
    row = frame.loc[frame.score.abs().idxmax()]
    assert (f"{row.sender}@{row.place}", f"{row.receiver}@{row.place}") == best[:2]
    assert best.sender in placed.to_html()


@pytest.mark.parametrize(
    ("task", "options", "cause"),
    [
        (UNEQUAL, {"positions": True}, "spans="),
        (TASK, {"positions": True, "method": "routes"}, "al.routes"),
        (TASK, {"ablate": "mean", "method": "secants"}, "Use attribution-patching or"),
        (TASK, {"ablate": "zero", "patching": "denoising"}, "is no run"),
        (TASK[:2], {"metric": "kl", "method": "attribution-patching"}, "gradient of zero"),
        ((CLEANS[0], [5]), {}, "looks like an answer"),
        (TASK, {"method": "activation-patching", "edges": ["embed@1->logits"]}, "positions=True"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(model, task, options, cause):
    with pytest.raises(al.AltiError, match=cause):
        al.circuit(model, *task, **options)


def hook_at(model, name, edit):
    """Put a torch hook on the place that TransformerLens calls `blocks.1.NAME`, on any host."""
    if hasattr(model, "hooks"):
        return model.hooks([(f"blocks.1.{name}", lambda x, hook: edit(x))])
    block = model.model.layers[1]
    if name in ("attn.hook_z", "hook_resid_pre"):
        module = block.self_attn.o_proj if name == "attn.hook_z" else block
        return module.register_forward_pre_hook(lambda _, inputs: (edit(inputs[0]), *inputs[1:]))
    modules = {
        "attn.hook_v": block.self_attn.v_proj,
        "hook_attn_out": block.self_attn.o_proj,
        "hook_mlp_out": block.mlp,
        "hook_resid_post": block,
    }
    return modules[name].register_forward_hook(
        lambda _, __, out: (edit(out[0]), *out[1:]) if isinstance(out, tuple) else edit(out)
    )


def with_halved_weights(model, name):
    """The plain model with the weights that make it do what halving that activation does."""
    model = copy.deepcopy(model)
    block = model.model.layers[1]
    layers = {"attn.hook_z": block.self_attn.o_proj, "attn.hook_v": block.self_attn.v_proj}
    layers.get(name, block.mlp.down_proj).weight.data /= 2
    return model


@pytest.mark.parametrize("name", ["attn.hook_z", "attn.hook_v", "hook_mlp_out"])
@pytest.mark.parametrize("host", [make.__name__ for make in tiny.HOSTS])
def test_a_circuit_under_a_hook_is_that_of_the_edited_model(host, name):
    import conformance

    plain = conformance.plain()
    hooked = conformance.plain() if host == "hugging_face" else getattr(conformance, host)()
    edited = with_halved_weights(plain, name)
    calls = [
        lambda model: al.circuit(model, *TASK).scores,
        lambda model: al.circuit(model, *TASK, method="eap-ig", steps=2).scores,
        lambda model: (
            al.evaluate_circuit(model, ["MLP0", "L1H1", "MLP1"], *TASK, ablate="mean").values
        ),
    ]
    for call in calls:
        with hook_at(hooked, name, lambda x: x / 2):
            under_hook = call(hooked)
        close(under_hook, call(edited), 1e-4)


@pytest.mark.parametrize("name", ["hook_resid_pre", "hook_resid_post"])
@pytest.mark.parametrize("make", tiny.HOSTS)
def test_a_steering_vector_is_a_constant_of_the_stream(make, name):
    model, vector = make("llama"), torch.linspace(-1, 1, 32)
    with hook_at(model, name, lambda x: x + vector):
        clean, corrupted = (tiny.logits(model, ids)[-1] for ids in PAIR[:2])
        found = al.circuit(model, *PAIR)
        test = al.evaluate_circuit(model, found, *PAIR, fractions=[1], ablate="zero")
    gap = clean - corrupted
    close(found.scores[:, -1].sum(), gap[5] - gap[6], 1e-4)
    close(test.whole, clean[5] - clean[6], 1e-4)


def test_a_steering_vector_stays_under_zero_ablation(model):
    vector = torch.linspace(-1, 1, 32)
    with hook_at(model, "hook_resid_post", lambda x: x + vector):
        test = al.evaluate_circuit(model, [], *PAIR, ablate="zero")
    logits = model.lm_head(model.model.norm(vector))
    close(test.empty, logits[5] - logits[6], 1e-4)


def halve_unseen(x):
    with torch.no_grad():
        x[..., :4] /= 2
    return x


@pytest.mark.parametrize(
    ("name", "edit", "cause"),
    [
        ("hook_resid_post", lambda x: x / 2, "depends on the input"),
        ("hook_attn_out", lambda x: x / 2, "no head or MLP wrote"),
        ("hook_mlp_out", halve_unseen, "miss the gap"),
    ],
)
def test_a_hook_that_no_edge_can_carry_is_refused(model, name, edit, cause):
    with hook_at(model, name, edit), pytest.raises(al.AltiError, match=cause):
        al.circuit(model, *TASK, method="attribution-patching")


def test_hooks_never_meet_padding_of_ours(model):
    with (
        hook_at(model, "hook_mlp_out", lambda x: x),
        pytest.raises(al.AltiError, match="one length"),
    ):
        al.circuit(model, *UNEQUAL)


@pytest.mark.skipif(tiny.hooked not in tiny.HOSTS, reason="needs a HookedTransformer")
def test_ungrouped_keys_and_values_change_nothing():
    model = tiny.hooked("llama")
    expected = al.circuit(model, *PAIR).scores
    model.cfg.ungroup_grouped_query_attention = True
    close(al.circuit(model, *PAIR).scores, expected, 1e-4)


def test_qk_of_a_model_that_subtracts_the_largest_score():
    model = tiny.hugging_face("gpt_oss")
    patterns = model(torch.tensor(CLEANS[:1]), output_attentions=True).attentions[1][0, :, -1]
    strongest, weakest = int(patterns[0].argmax()), int(patterns[0].argmin())
    scores = [al.qk(model, CLEANS[0], "L1H0", src=src).score for src in (strongest, weakest)]
    assert scores[0] != 0
    close(scores[0] - scores[1], (patterns[0, strongest] / patterns[0, weakest]).log(), 1e-4)


def test_the_rounding_of_pythias_large_scores_is_allowed(pretrained):
    names = ["Mary", "John", "Tom", "Ann", "Bob", "Sam", "Kate", "Paul"]
    pairs = [(a, b) for a in names for b in names[:2] if a != b]
    text = "When {} and {} went to the store, {} gave a drink to".format
    prompts = [text(a, b, b) for a, b in pairs], [text(a, b, a) for a, b in pairs]
    task = *prompts, [f" {a}" for a, _ in pairs], [f" {b}" for _, b in pairs]
    model = pretrained("EleutherAI/pythia-70m")
    found = al.circuit(model, *task)
    test = al.evaluate_circuit(model, [], *task)
    close(found.scores[0].sum(), test.whole - test.empty, 0.02)


def test_a_circuit_under_an_edit_of_a_neuron_is_that_of_the_model_without_it(model):
    without = copy.deepcopy(model)
    without.model.layers[1].mlp.down_proj.weight.data[:, 3] = 0
    with al.edit(model, {"L1N3": 0.0}):
        edited = al.circuit(model, *TASK)
    close(edited.scores, al.circuit(without, *TASK).scores, 1e-5)
