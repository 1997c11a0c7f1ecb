"""Heads, routes, and the comparison with TransformerLens's own analyses."""

import naive
import networkx
import pytest
import tiny
import torch
from tiny import close, same_numbers

import alti_lens as al

TOKENS = tiny.ids(7)
NAMES = [(" Mary", " John"), (" Tom", " James"), (" Dan", " Sid"), (" Amy", " Martin")]
IOI = [
    (f"When{first} and{second} went to the store,{subject} gave a drink to", io, subject)
    for io, subject in NAMES
    for first, second in ((io, subject), (subject, io))
]


@tiny.on_each_host
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_route_shares_agree_with_the_naive_equations(make, family):
    model = make(family)
    steps, final = naive.decoder_steps(model, family, TOKENS)
    found = al.routes(model, TOKENS)

    def near(part, whole):
        return (whole.abs().sum(-1) - (whole - part).abs().sum(-1)).clamp(min=0)

    for layer, (step, out) in enumerate(
        zip(steps, [s.x for s in steps[1:]] + [final], strict=True)
    ):
        parts, residual = near(step.F, step.y[:, None]), near(step.x, step.y)
        total = parts.sum((0, 2)) + residual
        close(found.attention[layer], parts / total[:, None])
        close(found.residual[layer], residual / total)
        mlp = near(out - step.y, out)
        close(found.mlp[layer], mlp / (mlp + near(step.y, out)))
    same_numbers(al.routes(model, [TOKENS.repeat(2), TOKENS])[1], found)


@pytest.mark.parametrize("threshold", [0, 0.05, 0.2, 0.95])
def test_the_graph_is_every_edge_above_the_threshold_that_reaches_the_prediction(threshold):
    found = al.routes(tiny.HOSTS[0]("gpt2"), TOKENS, pos=5, threshold=threshold)
    whole = networkx.MultiDiGraph()
    whole.add_node(goal := ("resid", 2, 5))
    for layer in range(3):
        below = ("resid", layer - 1) if layer else ("embed", -1)
        for i in range(7):
            attn, mlp, out = (("attn", layer, i), ("mlp", layer, i), ("resid", layer, i))
            edges = [
                ((*below, j), attn, "attention", found.attention[layer, :, i, j].sum())
                for j in range(7)
            ]
            edges += [((*below, i), attn, "residual", found.residual[layer, i])]
            edges += [(a, b, "mlp", found.mlp[layer, i]) for a, b in ((attn, mlp), (mlp, out))]
            edges += [(attn, out, "residual", 1 - found.mlp[layer, i])]
            whole.add_edges_from((*edge[:3], {}) for edge in edges if edge[3] > threshold)
    expected = whole.subgraph(networkx.ancestors(whole, goal) | {goal})

    graph = found.to_networkx()
    assert set(graph.edges) == set(expected.edges)
    weights = [w for *_, kind, w in graph.edges(keys=True, data="weight") if kind == "attention"]
    close(found.heads.sum(), sum(weights))


@tiny.on_each_host
def test_patching_columns_equal_patching_by_hand(make):
    model = make("gpt2")
    corrupted = TOKENS.clone()
    corrupted[[2, 4]] = torch.tensor([9, 10])
    found = al.compare(model, TOKENS, corrupted, 5, 6, progress=False)
    heads, tokens = found.table("heads"), found.table("tokens")
    clean_z = model.run_with_cache(TOKENS[None])[1]["blocks.1.attn.hook_z"]

    def gap(tokens, amount=0.0):
        def restore(z, hook):
            z[:, :, 3] += amount * (clean_z - z)[:, :, 3]

        with model.hooks([("blocks.1.attn.hook_z", restore)]):
            logits = tiny.logits(model, tokens)[-1]
        return (logits[5] - logits[6]).item()

    assert heads.activation_patching["L1H3"] == pytest.approx(
        gap(corrupted, 1) - gap(corrupted), abs=1e-4
    )
    slope = (gap(corrupted, 0.05) - gap(corrupted, -0.05)) / 0.1
    assert heads.attribution_patching["L1H3"] == pytest.approx(slope, abs=1e-3)
    half = corrupted.clone()
    half[2] = TOKENS[2]
    assert tokens.activation_patching.iloc[2] == pytest.approx(gap(half) - gap(corrupted), abs=1e-4)
    assert (tokens.attribution_patching != 0).tolist() == [k in (2, 4) for k in range(7)]
    assert all(weight.grad is None for weight in model.parameters())

    frozen = al.compare(
        model.requires_grad_(False), TOKENS, corrupted, 5, 6, methods=["attribution_patching"]
    )
    close(frozen.head_scores[0], found.head_scores[3])
    close(frozen.token_scores[0], found.token_scores[3])


def test_own_scores_join_the_table_and_its_statistics():
    found = al.compare(tiny.HOSTS[0]("gpt2"), TOKENS)
    found = found.add("flipped", heads=-3 * found.head_scores[1])
    assert found.correlations().flipped["alti_logit"] == pytest.approx(-1)
    assert found.correlations(absolute=True).flipped["alti_logit"] == pytest.approx(1)
    assert found.overlap(k=4).flipped["alti_logit"] == 1
    top = [set(scores.abs().flatten().topk(4).indices.tolist()) for scores in found.head_scores[:2]]
    assert found.overlap(k=4).alti["alti_logit"] == len(top[0] & top[1]) / 4
    assert "flipped" not in found.table("tokens")
    with pytest.raises(al.AltiError, match=r"must have \[3, 4\]"):
        found.add("other", heads=[1, 2])


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((TOKENS, TOKENS[:5]), {}, "equal length"),
        ((TOKENS, TOKENS), {}, "equals the clean"),
        (([TOKENS, TOKENS[:5]],), {}, "one template"),
        ((TOKENS,), {"methods": ["activation_patching"]}, "corrupted="),
        ((TOKENS,), {"methods": ["lime"]}, "unknown"),
    ],
)
def test_a_comparison_that_cannot_be_made_is_refused(arguments, options, message):
    with pytest.raises(al.AltiError, match=message):
        al.compare(tiny.HOSTS[0]("gpt2"), *arguments, **options)


@pytest.mark.filterwarnings("ignore:This model's weights were processed")
@pytest.mark.pretrained
def test_heads_equal_direct_logit_attribution_on_gpt2():
    text, answer, incorrect = IOI[0]
    model = al.load("gpt2", device="cpu")
    if tiny.HAS_BRIDGE:
        model.enable_compatibility_mode(disable_warnings=True)
    else:
        model = type(model).from_pretrained("gpt2", device="cpu")
    cache = model.run_with_cache(text)[1]
    theirs = cache.logit_attrs(
        cache.stack_head_results(pos_slice=-1), answer, incorrect, pos_slice=-1
    )
    heads = al.alti_logit(model, text, answer, incorrect).heads
    close(heads, theirs.view(12, 12), 1e-3)
    close(al.compare(model, text, None, answer, incorrect).head_scores[2], heads, 1e-3)


def test_the_ioi_circuit_shows(gpt2):
    texts, answers, subjects = map(list, zip(*IOI, strict=True))
    batch = al.alti_logit(gpt2, texts, answers, subjects)
    leaders = [label for label, _ in batch.mean().top_heads(5)]
    assert set(leaders[:2]) == {"L9H9", "L9H6"}
    assert "L10H0" in leaders
    assert {label for label, _ in batch.mean().top_heads(-2)} == {"L10H7", "L11H10"}
    for why, answer in zip(batch, answers, strict=True):
        for label in ("L9H9", "L9H6"):
            assert why.str_tokens[why.head(label).argmax()] == answer


@tiny.on_each_host
def test_compare_under_hooks_that_edit_in_place_and_in_inference_mode(make):
    model, corrupted = make("gpt2"), TOKENS.flip(0)

    def in_place(z, hook):
        z[:, :, 1] = 0

    def compared(hook):
        with model.hooks([("blocks.1.attn.hook_z", hook)]):
            return al.compare(model, TOKENS, corrupted, 5, 6, pos=torch.tensor(-1), progress=False)

    expected = compared(lambda z, hook: z * (torch.arange(4) != 1)[:, None])
    same_numbers(compared(in_place), expected)
    with torch.inference_mode():
        same_numbers(compared(in_place), expected)
