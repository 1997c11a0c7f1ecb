"""Answers of several tokens, against the model's own log-probabilities."""

import pandas
import pytest
import tiny
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from tiny import close, total

import alti_lens as al

PROMPT = tiny.ids(6).tolist()
CORRUPTED = [PROMPT[0], 9, 10, *PROMPT[3:]]
ANSWER, INCORRECT = [5, 6, 7], [8, 9]
ANSWERS = st.lists(st.integers(3, tiny.VOCAB - 1), min_size=1, max_size=4)


def logprob(model, prompt, answer):
    logits = tiny.logits(model, prompt + answer[:-1])[-len(answer) :]
    return logits.log_softmax(-1)[range(len(answer)), answer].sum()


def contrast(model, prompt, answer=ANSWER, incorrect=INCORRECT):
    return logprob(model, prompt, answer) - logprob(model, prompt, incorrect)


@tiny.every(tiny.DECODERS)
def test_the_parts_sum_to_the_difference_of_log_probabilities(make, family):
    model = make(family)
    why = al.alti_logit(model, PROMPT, ANSWER, INCORRECT)
    assert why.token_ids == PROMPT
    close(why.logit, contrast(model, PROMPT), 2e-4)
    close(total(why), why.logit, 2e-4)


def test_any_two_answers_in_a_batch_with_single_tokens():
    model = tiny.hugging_face("gemma2")  # Its soft cap makes a logit differ from a metric.
    single = al.alti_logit(model, PROMPT, 5, 6)

    @given(ANSWERS, ANSWERS)
    def check(answer, incorrect):
        assume(answer != incorrect and len(answer + incorrect) > 2)
        long, short = al.alti_logit(model, [CORRUPTED, PROMPT], [answer, 5], [incorrect, 6])
        close(long.logit, contrast(model, CORRUPTED, answer, incorrect), 2e-4)
        tiny.same_numbers(single, short, 1e-4)

    check()


def test_heads_keep_what_they_read_from_the_answer():
    model = tiny.hugging_face("gpt2")
    by_token = al.alti_logit(model, PROMPT, target=ANSWER)
    close(al.alti_logit(model, PROMPT, ANSWER).heads, by_token.stack("heads").sum(0), 1e-4)


def test_an_encoder_decoder_forces_the_answer_after_its_prefix():
    model = tiny.hugging_face("t5")

    def forced(answer):
        logits = tiny.logits(model, PROMPT, [1, 11, *answer[:-1]])[-len(answer) :]
        return logits.log_softmax(-1)[range(len(answer)), answer].sum()

    why = al.alti_logit(model, PROMPT, ANSWER, INCORRECT, prefix=[11])
    assert why.token_ids == [*PROMPT, 1, 11]
    close(total(why), forced(ANSWER) - forced(INCORRECT), 2e-4)


def test_a_gradients_norm_is_that_of_the_whole_objective():
    model = tiny.hugging_face("llama")
    embedded = model.model.embed_tokens(torch.tensor(PROMPT)).detach().requires_grad_()

    def forced(answer):
        stream = torch.cat([embedded, model.model.embed_tokens(torch.tensor(answer[:-1]))])
        logits = model(inputs_embeds=stream[None]).logits[0, -len(answer) :]
        return logits.log_softmax(-1)[range(len(answer)), answer].sum()

    (gradient,) = torch.autograd.grad(forced(ANSWER) - forced(INCORRECT), embedded)
    found = al.attribute(model, PROMPT, ANSWER, INCORRECT, method="gradient-norm")
    close(found.scores, gradient.abs().sum(-1), 1e-3)


def test_erasure_gives_what_the_two_answers_probabilities_lose():
    model = tiny.hugging_face("llama")

    def chance(answer, hidden):
        ids = PROMPT + answer[:-1]
        mask, positions = torch.arange(len(ids))[None] != hidden, torch.arange(len(ids))[None]
        logits = tiny.logits(model, ids, attention_mask=mask.long(), position_ids=positions)
        return logits[-len(answer) :].softmax(-1)[range(len(answer)), answer].prod()

    whole, without = (chance([5, 6], k) - chance(INCORRECT, k) for k in (-1, 2))
    found = al.attribute(model, PROMPT, [5, 6], INCORRECT, method="erasure")
    assert float(found.scores[2]) == pytest.approx(float(whole - without), rel=1e-2)


def test_a_circuit_and_its_test_have_the_models_own_gap():
    model = tiny.hugging_face("llama")
    rows, twins = [PROMPT, CORRUPTED[:5]], [CORRUPTED, PROMPT[:5]]
    task = rows, twins, [ANSWER, [5]], [INCORRECT, [6]]
    gaps = [
        contrast(model, a, c, d) - contrast(model, b, c, d)
        for a, b, c, d in zip(*task, strict=True)
    ]
    found, test = al.circuit(model, *task), al.evaluate_circuit(model, [], *task)
    close(found.gap, sum(gaps) / 2, 2e-4)
    close(found.scores[0].sum(), found.gap, 1e-3)
    close(test.whole - test.empty, found.gap, 2e-4)
    assert found.n_rows == 2


def test_a_file_may_hold_long_answers(small, tmp_path):
    model, text = small("gpt2"), "A niece of most senators"
    (tmp_path / "rows.csv").write_text(f"text,answer,incorrect\n{text},hasn't,haven't\n")
    al.run(model, tmp_path / "rows.csv", tmp_path / "out", progress=False)
    (row,) = pandas.read_parquet(tmp_path / "out").itertuples()
    ids = al.alti(model, text).token_ids
    answers = (
        model.tokenizer.encode(f" {verb}n't", add_special_tokens=False) for verb in ("has", "have")
    )
    assert (row.answer_token, row.incorrect_token) == (" hasn't", " haven't")
    close(row.logit, contrast(model, ids, *answers), 1e-3)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((ANSWER, ANSWER), {}, "same tokens"),
        ((None, ANSWER), {}, "not against a set or the top prediction"),
        (({5, 6}, ANSWER), {}, "not against a set"),
        ((ANSWER,), {"pos": 2}, "needs the one last position"),
        (([5] * tiny.N_CTX,), {}, "The input with its answer"),
    ],
)
def test_what_cannot_be_forced_is_refused(arguments, options, message):
    with pytest.raises(al.AltiError, match=message):
        al.alti_logit(tiny.hugging_face("gpt2"), PROMPT, *arguments, **options)


def test_a_masked_model_takes_one_token():
    with pytest.raises(al.AltiError, match=r"is 3 tokens.*predicts one at a time"):
        al.alti_logit(tiny.hugging_face("bert"), PROMPT, ANSWER, pos=2)
