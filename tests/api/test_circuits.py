"""Heads, routes, and the comparison with TransformerLens's own analyses."""

from dataclasses import replace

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
    found = al.routes(model, TOKENS, paper=True)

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
    same_numbers(al.routes(model, [TOKENS.repeat(2), TOKENS], paper=True)[1], found)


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
    found = al.compare(model, TOKENS, corrupted, 5, 6, patching="denoising", progress=False)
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


@tiny.on_each_host
def test_attribution_patching_does_not_need_the_weights_gradients(make):
    model = make("gpt2")
    arguments = TOKENS, TOKENS.flip(0), 5, 6
    options = {"methods": ["attribution_patching"], "patching": "denoising"}
    expected = al.compare(model, *arguments, **options)
    frozen = al.compare(model.requires_grad_(False), *arguments, **options)
    close(frozen.head_scores, expected.head_scores)
    close(frozen.token_scores, expected.token_scores)


@pytest.fixture(scope="module")
def with_flipped():
    """A comparison with one more method, whose head scores are -3 times ALTI-Logit's."""
    comparison = al.compare(tiny.HOSTS[0]("gpt2"), TOKENS)
    return comparison.add("flipped", heads=-3 * comparison.head_scores[1])


@pytest.mark.parametrize(("absolute", "expected"), [(False, -1), (True, 1)])
def test_added_scores_join_the_correlations(with_flipped, absolute, expected):
    correlations = with_flipped.correlations(absolute=absolute)
    assert correlations.flipped["alti_logit"] == pytest.approx(expected)


def test_one_token_is_not_shared_with_a_method_that_ranks_it_third():
    both = al.compare(tiny.hugging_face("llama"), tiny.ids(5), None, 5, 6, methods="alti")
    both = both.add("one", tokens=[0, 0, 0, 2, 0]).add("third", tokens=[0, 9, 8, 1, 0])
    overlap = both.add("first", tokens=[0, 2, 1, 9, 0]).overlap("tokens", k=3)
    assert (overlap.one["third"], overlap.one["first"], overlap.third["first"]) == (0, 1, 1)


def test_added_scores_join_the_overlap(with_flipped):
    assert with_flipped.overlap(k=4).flipped["alti_logit"] == 1


def test_the_overlap_is_the_share_of_top_heads_in_common(with_flipped):
    alti, alti_logit = (
        set(scores.abs().flatten().topk(4).indices.tolist())
        for scores in with_flipped.head_scores[:2]
    )
    assert with_flipped.overlap(k=4).alti["alti_logit"] == len(alti & alti_logit) / 4


def test_added_head_scores_stay_out_of_the_table_of_tokens(with_flipped):
    assert "flipped" not in with_flipped.table("tokens")


def test_added_scores_of_the_wrong_shape_are_refused(with_flipped):
    with pytest.raises(al.AltiError, match=r"must have \[3, 4\]"):
        with_flipped.add("other", heads=[1, 2])


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((TOKENS, TOKENS[:5]), {}, "equal length"),
        ((TOKENS, TOKENS), {}, "equals the clean"),
        (([TOKENS, TOKENS[:5]],), {"spans": [{"a": 1}, {"b": 1}]}, "same names"),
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


@tiny.on_each_host
def test_a_data_set_of_circuits_is_the_mean_of_its_rows(make):
    model, cleans = make("gpt2"), [tiny.ids(n, n) for n in (5, 8, 6)]
    spans = [{"IO": 1, "S": [2, 3]}, {"IO": 4, "S": [0, 1]}, {"IO": 0, "S": [3, 4]}]
    corrupteds, positions = [ids.clone() for ids in cleans], [-1, 6, 5]
    for ids, own in zip(corrupteds, spans, strict=True):
        ids[own["S"]] = 3
    pairs, how = torch.tensor([[5, 6], [7, 8], [9, 10]]), {"progress": False, "invariant": True}
    whole = al.compare(model, cleans, corrupteds, pairs, pos=positions, spans=spans, **how)
    rows = [
        al.compare(model, a, b, *pair, pos=pos, **how)
        for a, b, pair, pos in zip(cleans, corrupteds, pairs, positions, strict=True)
    ]
    close(whole.head_scores, torch.stack([row.head_scores for row in rows]).mean(0), 1e-4)
    table = whole.table("tokens")
    assert list(table.index) == ["IO", "S", "(rest)"]
    close(
        table.alti_logit["IO"],
        sum(r.token_scores[1, s["IO"]] for r, s in zip(rows, spans, strict=True)) / 3,
        1e-4,
    )

    def gap(ids, pos, pair):
        return -tiny.logits(model, ids)[pos, pair].diff()[0]

    gains = [
        gap(a, *rest) - gap(b, *rest)
        for a, b, *rest in zip(cleans, corrupteds, positions, pairs, strict=True)
    ]
    close(table.activation_patching["S"], sum(gains) / 3, 1e-4)
    low, high = whole.intervals("tokens").activation_patching.loc["S"]
    half_width = 4.303 * torch.stack(gains).std() / 3**0.5
    close([low, high], [sum(gains) / 3 - half_width, sum(gains) / 3 + half_width], 1e-3)


def test_an_encoders_circuit():
    model, corrupted = (
        tiny.hugging_face("bert_classifier"),
        torch.cat([TOKENS[:3], TOKENS[:1], TOKENS[4:]]),
    )
    gain = (tiny.logits(model, TOKENS) - tiny.logits(model, corrupted))[1]
    close(
        al.compare(model, TOKENS, corrupted, 1, progress=False, paper=True).token_scores[4, 3],
        gain,
        1e-4,
    )


def test_direct_logit_attribution_does_not_come_from_the_sources(monkeypatch):
    from alti_lens.equations import logit

    model, narrow = tiny.HOSTS[0]("gpt2"), logit.narrow
    expected = al.compare(model, TOKENS, paper=True).head_scores
    close(expected[2], expected[1], 1e-5)

    def without_values(*given):
        step = narrow(*given)
        return replace(
            step,
            attention=step.attention and replace(step.attention, value=0 * step.attention.value),
        )

    monkeypatch.setattr(logit, "narrow", without_values)
    monkeypatch.setattr(logit, "_check_sum", lambda *_: None)
    scores = al.compare(model, TOKENS, paper=True).head_scores
    assert not scores[1].any()
    close(scores[2], expected[2])


@tiny.on_each_host
def test_patching_equals_transformer_lens_own(make):
    from transformer_lens import patching

    model, corrupted = make("gpt2"), TOKENS.flip(0)

    def gap(logits):
        return logits[0, -1, 5] - logits[0, -1, 6]

    with torch.no_grad():
        cache = model.run_with_cache(TOKENS[None])[1]
        theirs = patching.get_act_patch_attn_head_out_all_pos(model, corrupted[None], cache, gap)
        theirs -= gap(model(corrupted[None]))
    found = al.compare(model, TOKENS, corrupted, 5, 6, patching="denoising", progress=False)
    close(found.head_scores[4], theirs, 1e-4)
