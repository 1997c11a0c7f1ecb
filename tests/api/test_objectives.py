"""Any objective: directions, metrics and places, against what the model really computed."""

import pandas
import pytest
import tiny
import torch
from tiny import close, same_numbers, total

import alti_lens as al

TOKENS = tiny.ids(8)
PLACES = [
    *("blocks.0.hook_resid_pre", "blocks.1.hook_resid_pre", "blocks.1.hook_resid_mid"),
    *("blocks.1.hook_resid_post", "blocks.2.hook_resid_post", "blocks.1.mlp.hook_pre"),
    *("blocks.1.attn.hook_q", "blocks.2.attn.hook_v", "blocks.1.ln2.hook_normalized"),
    "ln_final.hook_normalized",
]


def parts(why):
    return why.scores.sum() + why.mlp.sum() + why.bias


def feature(x):
    """Not linear, and as wide as whatever it is given."""
    return (x @ torch.linspace(-1, 1, len(x)) + 9).square() / 30


def activation(model, at, pos=5):
    return model.run_with_cache(TOKENS[None])[1][at][0, pos].flatten().detach()


def probed(model, tokens, at, probe):
    return model.run_with_cache(tokens[None])[1][at][0, -1].detach() @ probe


@tiny.every(tiny.DECODERS)
def test_the_logit_difference_by_a_metric_or_a_direction_gives_the_same_scores(make, family):
    model = make(family)
    why = al.alti_logit(model, TOKENS, 5, 6)
    logits = tiny.logits(model, TOKENS)[-1]
    by_metric = al.alti_logit(model, TOKENS, metric=lambda z: z[5] - z[6])
    close(torch.stack([by_metric.logit, parts(by_metric)]), (logits[5] - logits[6]).expand(2), 1e-4)
    if why.soft_cap is None:
        same_numbers(by_metric, why)
        same_numbers(
            al.alti_logit(model, TOKENS, direction=torch.eye(61)[5] - torch.eye(61)[6]), why
        )
    if family in ("gpt2", "llama", "pythia"):
        W_U = model.get_output_embeddings().weight.T if make is tiny.hugging_face else model.W_U
        close(al.alti_logit(model, TOKENS, direction=W_U[:, 5] - W_U[:, 6]).scores, why.scores)


@tiny.on_each_host
@pytest.mark.parametrize("family", ["gpt2", "llama", "pythia", "gemma2"])
def test_a_metric_at_any_place_sums_to_its_real_value(make, family):
    model = make(family)
    cache = model.run_with_cache(TOKENS[None])[1]
    for at in (at for at in PLACES if family != "pythia" or "mid" not in at):
        why = al.alti_logit(model, TOKENS, metric=feature, at=at, pos=5)
        close(why.logit, feature(activation(model, at)), 1e-3)
        close(parts(why), why.logit, 1e-3)
        same_numbers(
            al.alti_logit(model, TOKENS, metric=feature, at=at, pos=5, cache=cache), why, 1e-4
        )
        frozen = al.attribute(model, TOKENS, metric=feature, at=at, pos=5, method="frozen-linear")
        close(frozen.logit, why.logit, 1e-3)


@tiny.on_each_host
def test_a_direction_at_a_layer_is_a_logit_of_the_model_cut_off_there(make):
    model, probe = make("gpt2"), torch.randn(32)
    whole = al.alti(model, TOKENS, paper=True).layers
    cache = model.run_with_cache(TOKENS[None])[1]
    sent = torch.einsum(
        "hj,jhe,hed,d->hj", cache["pattern", 1][0, :, -1], cache["v", 1][0], model.W_O[1], probe
    )
    model.blocks[2].attn.forward = None  # The layers above do not run.
    why = al.alti_logit(model, TOKENS, direction=probe, at="blocks.2.hook_resid_pre", paper=True)
    close(why.direct[1], sent.detach(), 1e-4)
    close(why.by_layer[1], (sent.sum(0) @ whole[0]).detach(), 1e-4)
    close(why.mlp[1], (cache["mlp_out", 1][0, -1] @ probe).detach(), 1e-4)
    assert not why.direct[2].any()
    assert why.mlp[2] == 0


@tiny.on_each_host
def test_a_set_of_answers_stands_for_their_mean(make):
    model = make("gpt2")
    five, six, seven = (al.alti_logit(model, TOKENS, id).scores for id in (5, 6, 7))
    close(al.alti_logit(model, TOKENS, {5, 6}, {7}).scores, (five + six) / 2 - seven)


@tiny.on_each_host
def test_logprob_explains_the_log_probability_of_the_answer_or_the_top_prediction(make):
    model = make("gpt2")
    logprobs = tiny.logits(model, TOKENS)[-1].log_softmax(0)
    close(parts(al.alti_logit(model, TOKENS, 5, metric="logprob")), logprobs[5], 1e-4)
    close(al.alti_logit(model, TOKENS, metric="logprob").logit, logprobs.max(), 1e-4)


@tiny.on_each_host
def test_an_answer_at_a_hook_point_is_read_by_the_logit_lens(make):
    model, at = make("gpt2"), "blocks.1.hook_resid_post"
    stream = activation(model, at, -1)
    lens = model.unembed(model.ln_final(stream[None, None]))[0, 0].detach()
    close(parts(al.alti_logit(model, TOKENS, at=at)), lens.max(), 1e-4)
    close(al.attribute(model, TOKENS, 5, at=at, method="frozen-linear").logit, lens[5], 1e-4)


@tiny.on_each_host
def test_each_row_has_its_own_metric_however_it_is_written(make):
    model, rows, at = make("gpt2"), [TOKENS, TOKENS[:4]], "blocks.1.hook_resid_post"
    with torch.inference_mode():
        probes = torch.randn(2, 32)
    batch = al.alti_logit(model, rows, direction=probes, at=at)
    metrics = [torch.no_grad()(lambda x, v=v: x.detach() @ v) for v in probes]
    for why, other, row, v in zip(
        batch, al.alti_logit(model, rows, metric=metrics, at=at), rows, probes, strict=True
    ):
        same_numbers(why, al.alti_logit(model, row, direction=v.numpy(), at=at))
        same_numbers(why, other)


@tiny.every(tiny.ENCODERS | tiny.CLASSIFIERS)
def test_an_encoders_streams_and_neurons(make, family):
    model, plain = make(family), (tiny.hugging_face if make is tiny.bridge else make)(family)
    if make is tiny.hooked:
        stream, neurons = (
            activation(model, f"blocks.1.{at}", 3) for at in ("hook_resid_pre", "mlp.hook_pre")
        )
    else:
        seen, layers = (
            [],
            plain.base_model.get_submodule(
                "transformer" if "distil" in family else "encoder"
            ).layer,
        )
        layers[1].get_submodule(
            "ffn.lin1" if "distil" in family else "intermediate.dense"
        ).register_forward_hook(lambda *a: seen.append(a[2]))
        stream, neurons = (
            plain(TOKENS[None], output_hidden_states=True).hidden_states[1][0, 3].detach(),
            seen[0][0, 3].detach(),
        )
        model = make(family)
    for at, value in (("blocks.1.hook_resid_pre", stream), ("blocks.1.mlp.hook_pre", neurons)):
        close(
            parts(al.alti_logit(model, TOKENS, metric=feature, at=at, pos=3)), feature(value), 1e-3
        )
    for at in ("blocks.1.hook_resid_mid", "blocks.1.hook_resid_post"):
        why = al.alti_logit(model, TOKENS, metric=feature, at=at, pos=3)
        close(
            parts(why),
            al.attribute(model, TOKENS, metric=feature, at=at, pos=3, method="frozen-linear").logit,
            1e-3,
        )


@tiny.every(tiny.TRANSLATORS)
def test_a_decoders_stream_in_a_translation(make, family):
    model, options = (
        make(family),
        {"metric": feature, "at": "blocks.1.hook_resid_post", "prefix": TOKENS[:2]},
    )
    why = al.alti_logit(model, TOKENS, **options)
    close(parts(why), al.attribute(model, TOKENS, method="frozen-linear", **options).logit, 1e-3)
    assert why.by_layer[:2].any(1).all()


@tiny.on_each_host
def test_compare_reads_a_direction_at_a_hook_point(make):
    model, probe, at = make("gpt2"), torch.randn(32), "blocks.1.hook_resid_post"
    corrupted = torch.cat([TOKENS[:2], TOKENS[:1], TOKENS[3:]])
    gap = probed(model, TOKENS, at, probe) - probed(model, corrupted, at, probe)
    both = al.compare(model, TOKENS, corrupted, direction=probe, at=at, progress=False)
    close(both.table("tokens").activation_patching.iloc[2], gap, 1e-4)
    assert not both.head_scores[:, 2].any()
    close(both.head_scores[1], both.head_scores[2], 1e-4)
    close(both.token_scores[0, 1:], al.alti(model, TOKENS).rollout(0, 2)[-1, 1:])


@tiny.on_each_host
def test_erasure_reads_a_direction_at_a_hook_point(make):
    model, probe, at = make("gpt2"), torch.randn(32), "blocks.1.hook_resid_post"
    with model.hooks([("hook_embed", lambda x, hook: x * (torch.arange(8) != 4)[:, None])]):
        erased = probed(model, TOKENS, at, probe)
    found = al.attribute(model, TOKENS, method="erasure-zero", direction=probe, at=at)
    close(found.scores[4], probed(model, TOKENS, at, probe) - erased, 1e-4)


def test_a_run_takes_a_direction(small, tmp_path):
    model, objective = small("gpt2"), {"direction": torch.randn(32), "at": PLACES[1]}
    al.run(model, ["The keys", "A dog"], tmp_path, progress=False, **objective)
    why = al.alti_logit(model, "A dog", **objective)
    close(why.scores, list(pandas.read_parquet(tmp_path).scores[1]), 1e-4)


def test_a_run_does_not_resume_with_another_direction(small, tmp_path):
    model, probe = small("gpt2"), torch.randn(32)
    al.run(model, ["A dog"], tmp_path, direction=probe, at=PLACES[1], progress=False)
    with pytest.raises(al.AltiError, match="another metric"):
        al.run(model, ["A dog"], tmp_path, direction=-probe, at=PLACES[1], progress=False)


def test_a_run_takes_the_log_probability_of_a_set(small, tmp_path):
    model, rows = small("gpt2"), [{"text": "The keys", "answer": {"are", "were"}}]
    al.run(model, rows, tmp_path, metric="logprob", progress=False)
    why = al.alti_logit(model, "The keys", {" are", " were"}, metric="logprob")
    close(why.logit, pandas.read_parquet(tmp_path).logit[0], 1e-4)


@tiny.on_each_host
def test_a_table_of_two_columns_holds_the_answers_and_the_incorrect_ones(make):
    model, rows = make("gpt2"), [TOKENS, TOKENS[:4]]
    expected = al.alti_logit(model, rows, [5, 7], [6, 8])
    assert al.alti_logit(model, rows, torch.tensor([[5, 6], [7, 8]])) == expected


@tiny.on_each_host
def test_a_batch_of_one_acts_as_its_only_result(make):
    model, labels = make("gpt2"), list("abcdefgh")
    expected = al.alti_logit(model, TOKENS, 5, 6)
    batch = al.alti_logit(model, TOKENS[None], torch.tensor([[5, 6]]), str_tokens=labels)
    assert (batch.top(1)[0].token, len(batch)) == (labels[expected.scores.argmax()], 1)
    close(batch.heads, expected.heads)
    close((batch - expected).scores, torch.zeros(8))


@tiny.on_each_host
def test_names_filter_caches_the_few_activations_that_are_needed(make):
    model = make("gpt2")
    cache = model.run_with_cache(TOKENS[None], names_filter=al.names_filter(model))[1]
    expected = al.alti_logit(model, TOKENS, 5, 6)
    same_numbers(al.alti_logit(model, TOKENS, 5, 6, cache=cache), expected)
    assert len({id(model.hook_dict[name]) for name in cache}) <= 7 * tiny.LAYERS + 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"direction": torch.ones(5)}, "has 5 numbers.*has 61"),
        ({"direction": torch.ones(32), "metric": "logprob"}, "one of them"),
        ({"metric": "kl"}, "metric= must be"),
        ({"metric": lambda z: z[0].item()}, "item"),
        ({"metric": lambda z: z[:2]}, r"shape \[2\]"),
        ({"metric": lambda z: z[99]}, "metric failed"),
        ({"metric": feature, "answer_tokens": 5}, "without answers"),
        ({"metric": feature, "at": "blocks.3.hook_resid_pre"}, "0 to 2"),
        ({"metric": feature, "at": "resid"}, "no place"),
        (
            {"metric": feature, "at": "blocks.1.mlp.hook_post"},
            "not a linear function.*frozen-linear",
        ),
        ({"at": "blocks.1.mlp.hook_pre"}, "metric= or direction="),
        ({"answer_tokens": set()}, "empty set"),
    ],
)
def test_an_objective_that_cannot_be_read_is_refused(options, message):
    with pytest.raises(al.AltiError, match=message):
        al.alti_logit(tiny.HOSTS[0]("gpt2"), TOKENS, **options)


def test_the_view_says_when_the_mlps_hold_most(gpt2):
    later, earlier = ({f"{year:02}" for year in years} for years in (range(33, 100), range(2, 33)))
    why = al.alti_logit(gpt2, "The war lasted from the year 1732 to the year 17", later, earlier)
    assert why.mlp.sum() > 0.9 * total(why)
    assert all(word in why.to_html() for word in ("frozen-linear", "MLP9"))
    assert (
        "frozen-linear"
        not in al.alti_logit(
            gpt2, "When Mary and John met, John waved to", " Mary", " John"
        ).to_html()
    )
