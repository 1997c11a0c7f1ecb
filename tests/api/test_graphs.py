"""`al.graph` and `al.edit`, against plain torch hooks and edges that are computed by hand."""

import json
from contextlib import ExitStack

import conformance
import pytest
import tiny
import torch
from tiny import close

import alti_lens as al
from alti_lens import cli

IDS = tiny.ids(6).tolist()
EXPERTS = ("mixtral", "gpt_oss")


def graph_of(model, *answers, **options):
    return al.graph(model, IDS, *(answers or (5, 6)), **{"nodes": 12, "trials": 4} | options)


def assert_sums(graph):
    totals = graph.edges.groupby("receiver").score.sum()
    nodes = graph.nodes.set_index("name").dropna(subset="activation")
    close(
        torch.tensor(totals.reindex(nodes.index, fill_value=0).tolist()),
        nodes.activation.tolist(),
        1e-4,
    )


def difference(model):
    logits = tiny.logits(model, IDS)[-1]
    return logits[5] - logits[6]


def setting(model, nodes, value=0.0):
    """Plain hooks on a Llama, which set the neurons in these rows of `graph.nodes`."""
    hooks = ExitStack()
    for node in nodes:

        def hook(_, args, node=node):
            neurons = args[0].clone()
            neurons[:, node.position, node.unit] = value
            return (neurons,)

        layer = model.model.layers[node.layer].mlp.down_proj
        hooks.enter_context(layer.register_forward_pre_hook(hook))
    return hooks


def measured(graph):
    return list(graph.nodes.dropna(subset="effect").itertuples())


@pytest.fixture(scope="module")
def llama():
    return tiny.hugging_face("llama")


@pytest.fixture(scope="module")
def graph(llama):
    return graph_of(llama)


@tiny.every(tiny.DECODERS)
def test_edges_sum_to_activations_and_effects_are_real(make, family):
    model = make(family)
    if family in EXPERTS and not (make is tiny.hooked and family == "gpt_oss"):
        with pytest.raises(al.AltiError, match="mixture of experts"):
            graph_of(model)
        return
    graph = graph_of(model, nodes=5, trials=1)
    assert_sums(graph)
    close(graph.objective, difference(model), 1e-4)
    for node in measured(graph):
        with al.edit(model, {node.name: 0.0}):
            close(graph.objective - difference(model), node.effect, 1e-4)


def test_fused_attention_gives_the_same_graph(graph):
    close(graph_of(tiny.hugging_face("llama", attn_implementation="sdpa"))._matrix, graph._matrix)


def test_an_effect_is_that_of_a_plain_hook(llama, graph):
    assert len(measured(graph)) == 4
    for node in measured(graph):
        with setting(llama, [node]):
            close(graph.objective - difference(llama), node.effect)


def test_removed_is_the_effect_of_all_measured_nodes_together(llama, graph):
    with setting(llama, measured(graph)):
        close(graph.objective - difference(llama), graph.removed)


def test_a_score_is_the_slope_of_the_objective_times_the_activation(llama, graph):
    node, ends = measured(graph)[0], []
    for factor in (1.01, 0.99):
        with setting(llama, [node], factor * node.activation):
            ends.append(difference(llama))
    close((ends[0] - ends[1]) / 0.02, node.score, 1e-3)


def test_top_ranks_measured_nodes_by_effect_before_the_others(graph):
    top = graph.top(12)
    assert top.effect[:4].is_monotonic_decreasing
    assert top.effect[4:].isna().all()
    assert top.score[4:].is_monotonic_decreasing


def test_an_edge_and_its_heads_equal_those_computed_from_the_weights(llama):
    graph = graph_of(llama, nodes=["L0N3@2", "L1N7@4"])
    first, second = llama.model.layers[:2]
    inputs = {}
    with ExitStack() as hooks, torch.no_grad():
        for module in (first.mlp.down_proj, second.mlp, second.post_attention_layernorm):
            hook = module.register_forward_pre_hook(lambda m, args: inputs.update({m: args[0][0]}))
            hooks.enter_context(hook)
        output = llama(torch.tensor([IDS]), output_attentions=True, output_hidden_states=True)

        def frozen(norm, stream, vector):
            return vector * norm.weight * (stream.square().mean() + norm.variance_epsilon).rsqrt()

        written = inputs[first.mlp.down_proj][2, 3] * first.mlp.down_proj.weight[:, 3]
        normed = frozen(second.input_layernorm, output.hidden_states[1][0, 2], written)
        values = second.self_attn.v_proj(normed).view(2, 8).repeat_interleave(2, 0)
        z = output.attentions[1][0, :, 4, 2, None] * values
        by_head = torch.einsum("he,dhe->hd", z, second.self_attn.o_proj.weight.view(32, 4, 8))
        norm, mlp = second.post_attention_layernorm, second.mlp
        gate, up = mlp.gate_proj.weight[7], mlp.up_proj.weight[7]
        g, u = inputs[mlp][4] @ gate, inputs[mlp][4] @ up
        expected = frozen(norm, inputs[norm][4], by_head) @ (g.sigmoid() * (u * gate + g * up) / 2)
    parts = graph.heads_of("L0N3@2", "L1N7@4")
    close(torch.tensor([parts.pop(f"L1H{head}") for head in range(4)]), expected, 1e-6)
    assert not parts
    close(graph.upstream("L1N7@4").set_index("sender").score["L0N3@2"], expected.sum(), 1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"metric": "logprob"},
        {"at": "blocks.1.hook_resid_post"},
        {"pos": 3},
    ],
    ids=str,
)
def test_other_objectives_are_those_of_alti_logit(llama, options):
    incorrect = None if "metric" in options else 6
    graph = graph_of(llama, 5, incorrect, **options)
    assert_sums(graph)
    close(graph.objective, al.alti_logit(llama, IDS, 5, incorrect, **options).logit, 1e-4)


def test_a_lone_logit_is_measured_from_the_mean_logit(llama):
    graph = graph_of(llama, 5, None)
    node = measured(graph)[0]
    with setting(llama, [node]):
        logits = tiny.logits(llama, IDS)[-1]
    assert_sums(graph)
    close(graph.objective - node.effect, logits[5] - logits.mean())


def test_a_neuron_can_be_the_objective(llama):
    graph = graph_of(llama, None, at="blocks.2.mlp.hook_post", metric=lambda x: x[7])
    named = graph_of(llama, nodes=["L2N7@5"])
    assert_sums(graph)
    close(graph.objective, named.activations[0])


def test_long_answers_are_measured_by_their_log_probabilities(llama):
    def contrast():
        first, second = (tiny.logits(llama, [*IDS, id]).log_softmax(-1) for id in (5, 6))
        return first[-2, 5] + first[-1, 7] - second[-2, 6] - second[-1, 8]

    graph = graph_of(llama, [5, 7], [6, 8])
    assert_sums(graph)
    close(graph.objective, contrast(), 1e-4)
    node = measured(graph)[0]
    with setting(llama, [node]):
        close(graph.objective - contrast(), node.effect, 1e-4)


def test_a_step_that_cannot_be_held_linear_is_refused():
    model = tiny.hugging_face("llama")
    del model.model.layers[1].mlp.act_fn
    model.model.layers[1].mlp.act_fn = torch.sin
    with pytest.raises(al.AltiError, match="could not be held linear"):
        graph_of(model)


class OwnWeights:
    """A transcoder that is one of a Llama's MLPs."""

    def __init__(self, model, layer):
        self.mlp = model.model.layers[layer].mlp
        self.W_dec = self.mlp.down_proj.weight.T
        self.hook_name = f"blocks.{layer}.ln2.hook_out"
        self.hook_name_out = f"blocks.{layer}.hook_mlp_out"

    def encode(self, x):
        gate, up = self.mlp.gate_proj.weight, self.mlp.up_proj.weight
        linear = torch.nn.functional.linear
        return torch.nn.functional.silu(linear(x, gate)) * linear(x, up)


def test_transcoders_of_the_mlps_own_weights_give_the_neurons_graph(llama, graph):
    features = graph_of(llama, dictionaries=[OwnWeights(llama, k) for k in range(tiny.LAYERS)])
    assert [name.replace("F", "N") for name in features.names] == list(graph.names)
    for name in ("_matrix", "_by_head", "scores", "effects"):
        close(getattr(features, name).nan_to_num(), getattr(graph, name).nan_to_num(), 1e-4)


def test_a_mixture_of_experts_works_with_a_transcoder_for_each_layer(llama):
    model, transcoders = tiny.hugging_face("mixtral"), [OwnWeights(llama, k) for k in range(3)]
    graph = graph_of(model, dictionaries=transcoders)
    assert_sums(graph)
    close(graph.objective, difference(model), 1e-4)


def trained_sae(model, kind="Standard", **settings):
    """A small SAE of sae-lens, trained on the input of layer 1."""
    sae_lens = pytest.importorskip("sae_lens")
    config = getattr(sae_lens, f"{kind}SAEConfig")(d_in=32, d_sae=48, **settings)
    config.metadata.hook_name = "blocks.1.hook_resid_pre"
    sae = getattr(sae_lens, f"{kind}SAE")(config)
    with torch.no_grad():
        stream = model(tiny.ids(160).view(8, 20), output_hidden_states=True).hidden_states[1]
    optimiser = torch.optim.Adam(sae.parameters(), 1e-2)
    for _ in range(40):
        features = sae.encode(stream)
        loss = (sae.decode(features) - stream).square().mean() + 0.01 * features.abs().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return sae


@pytest.mark.parametrize(("kind", "settings"), [("Standard", {}), ("TopK", {"k": 8})])
def test_the_effect_of_a_feature_is_that_of_subtracting_it(llama, kind, settings):
    sae = trained_sae(llama, kind, **settings)
    graph = graph_of(llama, dictionaries=[sae], nodes=30, trials=30)
    assert_sums(graph)
    node = next(node for node in measured(graph) if node.kind == "feature")

    def subtract(_, args):
        stream = args[0].clone()
        stream[:, node.position] -= node.activation * sae.W_dec[node.unit]
        return (stream, *args[1:])

    with llama.model.layers[1].register_forward_pre_hook(subtract):
        expected = difference(llama)
    close(graph.objective - expected, node.effect)
    with al.edit(llama, {node.name: 0}, dictionaries=[sae]):
        close(difference(llama), expected)
        close(al.alti_logit(llama, IDS, 5, 6).logit, expected, 1e-4)


def test_a_transcoder_of_sae_lens_gives_the_graph_of_the_mlp_that_it_copies():
    sae_lens = pytest.importorskip("sae_lens")
    model = tiny.hugging_face("gpt2", activation_function="relu", n_inner=40)
    config = sae_lens.TranscoderConfig(d_in=32, d_sae=40, d_out=32, apply_b_dec_to_input=False)
    config.metadata.hook_name = "blocks.1.ln2.hook_out"
    config.metadata.hook_name_out = "blocks.1.hook_mlp_out"
    transcoder, mlp = sae_lens.Transcoder(config), model.transformer.h[1].mlp
    transcoder.W_enc, transcoder.b_enc = mlp.c_fc.weight, mlp.c_fc.bias
    transcoder.W_dec, transcoder.b_dec = mlp.c_proj.weight, mlp.c_proj.bias
    features = graph_of(model, dictionaries=[transcoder], nodes=40)
    assert "feature" in set(features.nodes.kind)
    close(features._matrix, graph_of(model, nodes=40)._matrix, 1e-4)


@tiny.needs_bridge
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_weight_processing_changes_no_edge_between_neurons_and_no_effect(family):
    model = tiny.bridge(family)
    model.enable_compatibility_mode(disable_warnings=True)
    processed, raw = graph_of(model), graph_of(tiny.hugging_face(family))
    close(processed._matrix[:, :12], raw._matrix[:, :12], 1e-4)
    close(processed.effects.nan_to_num(), raw.effects.nan_to_num(), 1e-4)


def test_a_dictionary_that_rescales_at_run_time_is_refused(llama):
    sae = trained_sae(llama, normalize_activations="constant_norm_rescale")
    with pytest.raises(al.AltiError, match="do not write their activations times"):
        graph_of(llama, dictionaries=[sae])


def test_a_label_names_the_token_that_the_node_raises():
    model = conformance.plain()
    node = al.graph(model, "ba de fi go", nodes=1, trials=0).nodes.iloc[0]
    written = node.activation * model.model.layers[node.layer].mlp.down_proj.weight[:, node.unit]
    top = model.lm_head(written * model.model.norm.weight).argmax()
    assert node.label.startswith(f"raises {model.tokenizer.decode([top])!r}")


def test_a_label_quotes_the_strongest_context():
    model, corpus = conformance.plain(), ["ba lo mu go ku la", "po ru sa"]
    node = al.graph(model, "ba de fi go", nodes=1, trials=0, corpus=corpus).nodes.iloc[0]
    peaks, seen = [], []
    layer = model.model.layers[node.layer].mlp.down_proj
    with layer.register_forward_pre_hook(lambda _, args: seen.append(args[0][0, :, node.unit])):
        for text in corpus:
            ids = model.tokenizer.encode(text)
            tiny.logits(model, ids)
            peaks += [(seen[-1][k] * node.activation, ids[: k + 1]) for k in range(1, len(ids))]
    assert f"end of {model.tokenizer.decode(max(peaks)[1])!r}" in node.label


def test_a_group_adds_edges_but_not_effects(graph):
    members = graph.top(2)
    grouped = graph.group({"pair": list(members.name)})
    row = grouped.nodes.set_index("name").loc["pair"]
    assert_sums(grouped)
    assert row.activation == pytest.approx(members.activation.sum())
    assert row.isna().effect


def test_a_difference_keeps_the_shared_nodes_and_its_sums(llama, graph):
    with al.edit(llama, {"L0N3@2": 4.0}):
        edited = graph_of(llama)
        close(edited.objective, difference(llama), 1e-4)
    assert_sums(edited)
    change = edited - graph
    assert set(change.top(99).name) == set(graph.top(99).name) & set(edited.top(99).name)
    assert_sums(change)


def test_a_neuron_that_is_set_takes_all_from_the_edit(llama):
    with al.edit(llama, {"L1N3@2": 4.0}):
        inputs = graph_of(llama, nodes=["L1N3@2"]).upstream("L1N3@2")
    assert inputs.sender[0] == "edits"
    close(inputs.score[0], 4.0)


def test_networkx_has_every_edge(graph):
    weights = graph.to_networkx().in_degree(weight="weight")
    close(float(weights["objective"]), graph.objective, 1e-4)


def test_neuronpedia_links_sum_to_the_logit(graph, tmp_path):
    graph.to_neuronpedia(tmp_path / "graph.json")
    file = json.loads((tmp_path / "graph.json").read_text())
    (logit,) = (node for node in file["nodes"] if node["feature_type"] == "logit")
    assert f"(p={logit['token_prob']:.3f})" in logit["clerp"]
    assert len({node["node_id"] for node in file["nodes"]}) == len(graph.names)
    total = sum(link["weight"] for link in file["links"] if link["target"] == logit["node_id"])
    close(total, graph.objective, 1e-4)


def test_the_command_prints_the_top_nodes(tmp_path, capsys):
    conformance.plain().save_pretrained(tmp_path)
    conformance.tokenizer().save_pretrained(tmp_path)
    line = ["graph", "ba de fi", "--nodes", "5", "--trials", "2", "--json"]
    assert cli.main([*line, "--model", str(tmp_path)]) == 0
    expected = al.graph(al.load(str(tmp_path)), "ba de fi", nodes=5, trials=2).top()
    nodes = json.loads(capsys.readouterr().out)["nodes"]
    assert [node["name"] for node in nodes] == list(expected.name)


@pytest.mark.parametrize("make", [tiny.hugging_face, *tiny.HOSTS])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_an_edit_keeps_its_position_while_the_model_generates(make, family):
    model, ids = make(family), list(IDS)
    options = {"max_new_tokens": 5, "do_sample": False}
    if make is not tiny.hugging_face:
        options |= {"stop_at_eos": False, "verbose": False}
    if make is tiny.bridge and tiny.TL < (4, 0):  # Its cache changes the tokens by itself.
        options["use_past_kv_cache"] = False
    if make is tiny.hooked:
        model.tokenizer = conformance.tokenizer()
    plain = model.generate(torch.tensor([IDS]), **options)[0].tolist()
    with al.edit(model, {"L1N3@0": 9.0, "L2N5@7": 500.0}):
        generated = model.generate(torch.tensor([IDS]), **options)[0].tolist()
        while len(ids) < len(generated):
            ids.append(int(tiny.logits(model, ids)[-1].argmax()))
    assert generated == ids != plain


def test_an_edit_may_be_a_function_and_ends_with_its_block(llama, graph):
    node = measured(graph)[0]
    with setting(llama, [node], 3 * node.activation):
        expected = difference(llama)
    with al.edit(llama, {node.name: lambda activation: 3 * activation}):
        close(difference(llama), expected)
        close(al.alti_logit(llama, IDS, 5, 6).logit, expected, 1e-4)
    close(difference(llama), graph.objective)


def test_an_edit_refuses_left_padding(llama):
    mask = torch.tensor([[1] * 6, [0] + [1] * 5])
    with pytest.raises(al.AltiError, match="on the left"), al.edit(llama, {"L0N1@2": 0}):
        llama(torch.tensor([IDS, IDS]), attention_mask=mask)


def test_an_edit_that_no_input_reaches_warns(llama):
    with pytest.warns(al.AltiWarning, match="L0N1@20"), al.edit(llama, {"L0N1@20": 0}):
        difference(llama)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"L0H1": 0}, "names no neuron"),
        ({"L9N1@2": 0}, "layers 0 to 2"),
        ({"L0F1@2": 0}, "needs its dictionary"),
        ({"L0N40@2": 0}, "neurons 0 to 39"),
        ({"L0N1@2": "off"}, "finite number"),
    ],
)
def test_a_bad_edit_is_refused(llama, values, cause):
    with pytest.raises(al.AltiError, match=cause):
        al.edit(llama, values)
