"""Task heads: each explains what the model itself predicts."""

import json

import architectures
import naive
import pandas
import pytest
import tiny
import torch
import transformers
from tiny import close

import alti_lens as al
from alti_lens import cli

ROWS = architectures.ROWS
QA = "distilbert/distilbert-base-cased-distilled-squad"
EMBEDDER, RANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
CONTEXT = "The weather was cold. The bridge was built by Maria Costa in 1921. Few people came."


def cpu_copy(model, *texts):
    with torch.no_grad():
        return model(**model.tokenizer(*texts, return_tensors="pt"))


@pytest.mark.parametrize(
    ("kind", "name", "cls", "options"),
    [
        ("decoder", "llama", "Llama", {"num_labels": 1, "pad_token_id": None}),
        ("decoder", "gpt2", "GPT2", {"pad_token_id": int(ROWS[0][-1])}),
        ("encoder", "modernbert", "ModernBert", {"classifier_pooling": "mean"}),
        ("encoder", "modernbert", "ModernBert", {"classifier_pooling": "cls"}),
        ("encoder", "deberta-v2", "DebertaV2", {}),
        ("encoder", "albert", "Albert", {}),
        ("encoder", "electra", "Electra", {}),
        ("encoder-decoder", "bart", "Bart", {"num_labels": 3}),
    ],
)
def test_a_classifier_is_explained_where_it_reads(kind, name, cls, options):
    model = architectures.build(kind, name, f"{cls}ForSequenceClassification", **options)
    rows = [[*row.tolist(), *[2] * (name == "bart")] for row in ROWS]
    masks = {"attention_mask": [[1] * len(row) for row in rows]}
    for row, why in zip(rows, al.alti_logit(model, rows, **masks), strict=True):
        logits = tiny.logits(model, row)
        assert why.answer_id == logits.argmax()
        close(tiny.total(why), logits.max(), 1e-4)
        if len(logits) > 1:
            close(why.probability, logits.softmax(0).max(), 1e-4)
    linear = al.attribute(model, rows, method="frozen-linear", **masks)[1]
    close(linear.scores.sum() + linear.bias, logits.max(), 1e-4)


def test_a_mean_is_the_mean_of_its_positions():
    options = {"classifier_pooling": "mean"}
    model = architectures.build(
        "encoder", "modernbert", "ModernBertForSequenceClassification", **options
    )
    mix = al.alti(model, ROWS[0], paper=True)
    close(mix.scores, mix.rollout().mean(0))
    assert mix.pos is None
    why, feature = al.alti_logit(model, ROWS, 1, paper=True)[1], {}
    model.head.register_forward_hook(lambda _, given, made: feature.update(pooled=given[0][0]))
    logit = tiny.logits(model, ROWS[1])[1]
    # The head with its activation and its norm's scale held, as a direction in the pooled vector.
    before = model.head.dense(feature["pooled"])
    after = model.head.act(before)
    norm = naive.frozen(model.head.norm, after[None])
    through = norm((model.head.dense.weight.T * after / before)[None].double())[0].float()
    how = {"direction": through @ model.classifier.weight[1], "at": "ln_final.hook_out"}
    close(
        why.scores,
        al.alti_logit(model, ROWS[1], pos=slice(None), **how, paper=True).mean("scores"),
        1e-4,
    )
    close(why.logit, logit, 1e-4)


def test_the_span_that_a_qa_model_extracts(pretrained):
    model, pair = pretrained(QA), ("Who built the bridge?", CONTEXT)
    why, output = al.alti_logit(model, pair), cpu_copy(model, *pair)
    assert why.answer == "Maria Costa"
    assert why.probability > 0.9
    close(tiny.total(why), output.start_logits.max() + output.end_logits.max(), 1e-3)
    near = why._tokens.find(pair[0]) + why._tokens.find(CONTEXT.split(". ")[1] + ".")
    words = [r.position for r in why.top(6) if not why._tokens.special[r.position]]
    assert set(words[:3]) <= set(near)
    start = al.alti_logit(model, pair, "start", pos=why.pos)
    end = al.alti_logit(model, pair, "end", pos=int(output.end_logits.argmax()))
    close(start.scores + end.scores, why.scores, 1e-3)
    assert al.alti_logit(model, pair, "1921").probability < 0.01
    assert al.alti(model, pair).pos == why.pos


def test_each_entity(pretrained, tmp_path):
    model, text = pretrained("dslim/bert-base-NER"), "Wolfgang Schmidt flew to Berlin."
    whys, logits = al.alti_logit(model, text), cpu_copy(model, text).logits[0]
    assert [why.answer for why in whys] == ["PER: Wolfgang Schmidt", "LOC: Berlin"]
    close(tiny.total(whys[0]), logits[1:3].amax(1).sum(), 1e-3)
    assert whys[1].top(1)[0].token.strip() == "Berlin"
    assert al.alti_logit(model, "it rained").answer == "O: no entity"
    assert len(al.attribute(model, text, method="gradient-x-input")) == 2
    al.run(model, [text], tmp_path, progress=False)
    assert pandas.read_parquet(tmp_path).answer_token[0] == "PER: Wolfgang Schmidt; LOC: Berlin"


def test_an_embedders_vector_and_similarity(pretrained):
    pytest.importorskip("sentence_transformers")
    model, pair = pretrained(EMBEDDER), ("A dog runs in the park.", "The puppy is outside.")
    a, b = (cpu_copy(model, text).last_hidden_state[0].mean(0) for text in pair)
    close(tiny.total(al.alti_logit(model, pair[0])), a.norm(), 1e-4)
    along = al.alti_logit(model, list(pair), direction=b)[0]
    close(tiny.total(along), a @ b / a.norm(), 1e-3)
    why = al.alti_logit(model, pair)
    close(tiny.total(why), torch.cosine_similarity(a, b, 0), 1e-4)
    close(why.scores[: len(along.scores)], along.scores / (2 * b.norm()), 1e-4)
    assert {r.token.strip() for r in why.top(2)} == {"dog", "puppy"}
    linear = al.attribute(transformers.AutoModel.from_pretrained(EMBEDDER), pair, method="best")
    close(linear.scores.sum() + linear.bias, why.logit, 1e-4)


def test_a_cross_encoder_in_a_call_a_run_and_the_command(pretrained, tmp_path, capsys):
    model, pair = pretrained(RANKER), ("Who built the bridge?", CONTEXT)
    score = cpu_copy(model, *pair).logits.item()
    close(tiny.total(al.alti_logit(model, pair)), score, 1e-3)
    al.run(model, [{"text": pair[0], "pair": pair[1]}], tmp_path / "a", progress=False)
    columns = {"text": "query", "pair": "passage"}
    al.run(model, [{"query": pair[0], "passage": pair[1]}], tmp_path / "b", columns=columns)
    for name in "ab":
        close(pandas.read_parquet(tmp_path / name).logit[0], score, 1e-3)
    assert cli.main(["explain", pair[0], "--pair", pair[1], "--model", RANKER, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["answer"], printed["logit"]) == ("score", pytest.approx(score, abs=1e-3))


def test_modernberts_masked_word(pretrained):
    model, text = pretrained("answerdotai/ModernBERT-base"), "The capital of France is [MASK]."
    why = al.alti_logit(model, text)
    assert why.answer == " Paris"
    close(tiny.total(why), cpu_copy(model, text).logits[0, why.pos].max(), 1e-3)
    assert " France" in [r.token for r in al.alti_logit(model, text, "Paris", "Rome").top(2)]
