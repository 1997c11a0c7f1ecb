"""The methods from which pages take their numbers and claims."""

from dataclasses import replace

import pytest
import seeing
import tiny
import torch
from tiny import close

import alti_lens as al

MODEL = tiny.hugging_face("gpt2")
READER = tiny.hugging_face("llama", vocab_size=400, max_position_embeddings=200)
IDS = tiny.ids(6)


def test_a_lone_answer_has_its_centred_logit_and_its_probability():
    why, logits = al.alti_logit(MODEL, IDS, 5), tiny.logits(MODEL, IDS)[-1]
    close(why.logit, logits[5])
    close(why.centred_logit, logits[5] - logits.mean())
    close(why.probability, logits.softmax(0)[5])


def test_the_terms_of_a_lone_answer_leave_out_the_mean_logit(gpt2):
    why = al.alti_logit(gpt2, "When Mary and John met, John waved to", " Mary")
    assert sum(why.terms.values()) == pytest.approx(float(why.centred_logit), abs=1e-3)
    assert abs(why.terms["biases"]) < 10 < -why.bias


def test_a_contrast_has_no_centred_logit_even_beside_a_lone_answer():
    lone, contrast = al.alti_logit(MODEL, [IDS.tolist()] * 2, [5, 5], [None, 6])
    assert (contrast.centred_logit, contrast.probability) == (None, None)
    close(lone.centred_logit, al.alti_logit(MODEL, IDS, 5).centred_logit)


def test_a_sum_has_no_probability():
    assert al.alti_logit(MODEL, IDS, pos=[2, 4]).sum().probability is None


def test_leaders_join_a_characters_bytes_and_keep_ties():
    why = al.attribute(READER, "a東bc", "x", tokenizer=seeing.tokenizer(), prepend_bos=True)
    why = replace(why, scores=torch.tensor([9.0, 3, 1, 1, 1, -2, 2]))
    assert why.leaders() == [(1, "a", 3), (2, "東", 3)]
    assert why.leaders(lowest=True) == [(5, "b", -2)]


@pytest.mark.parametrize("explain", [al.alti_logit, al.attribute])
def test_a_target_on_its_prompt_sums_to_the_answer_of_several_tokens(explain):
    reads = {"tokenizer": seeing.tokenizer()}
    total = explain(READER, "Ann is", target=" tall", **reads).on_prompt().sum()
    whole = explain(READER, "Ann is", " tall", **reads)
    assert (total.answer, total.str_tokens) == (whole.answer, whole.str_tokens)
    assert total.terms == pytest.approx(whole.terms, abs=1e-3)


@pytest.mark.parametrize("explain", [al.alti_logit, al.attribute])
@pytest.mark.parametrize("positions", [(2, 5), (5, 5)])
def test_rows_whose_answer_happens_to_end_their_prompt_are_no_target(explain, positions):
    rows = al.Batch(explain(MODEL, IDS, int(IDS[-1]), pos=pos) for pos in positions)
    with pytest.raises(al.AltiError, match="not for the tokens of one answer"):
        rows.on_prompt()


def test_outliers_are_where_two_methods_differ_and_not_where_they_are_large():
    both = al.compare(MODEL, IDS, None, 5, 6)
    both = both.add("a", tokens=[10, -8, 1, 0, 0, 2]).add("b", tokens=[20, -16, 2, 6, 0, -4])
    apart = both.outliers("a", "b", "tokens")
    assert [position for position, _ in apart.index] == [5, 3]
    assert apart.tolist() == pytest.approx([-0.4, 0.3])


def test_outliers_compare_magnitudes_with_a_method_that_has_no_sign():
    both = al.compare(MODEL, IDS, None, 5, 6)
    both = both.add("a", tokens=[1, -8, 1, 0, 0, 2]).add("b", tokens=[1, 8, 1, 0, 0, 2])
    assert both.outliers("a", "b", "tokens").empty


def test_without_all_is_what_deleting_all_sources_together_costs():
    reads = {"tokenizer": seeing.tokenizer(), "method": "delete", "question": "Who?"}
    apart = al.cite(READER, "Ann is.Bob is. Who?", " Bob.", ["Ann is.", "Bob is."], **reads)
    joined = al.cite(READER, "Ann is.Bob is. Who?", " Bob.", ["Ann is.Bob is."], **reads)
    close(apart.without_all, joined.scores[:, 0], 1e-4)


def test_an_image_is_cited_whole_though_no_block_of_it_matters_alone():
    cited = al.cite(seeing.model("gemma3"), seeing.chat(seeing.noise(0)), "A dot.", "regions")
    scores = torch.tensor([[0.1] * 16 + [2.0]])
    cited = replace(cited, scores=scores, without_all=torch.tensor([5.0]))
    assert [(one.name, one.score) for one in cited.footnotes(0)] == [("image", 5), ("16", 2)]
    assert "A dot. [image][16]" in cited.to_html()


def test_a_difference_keeps_its_sink_apart_when_its_first_tokens_differ():
    first, second = al.alti(MODEL, IDS), al.alti(MODEL, tiny.ids(6, 1))
    spans = {"start": [0, 1]}
    close(
        (first - second).merge(spans).rollout(),
        (first.merge(spans) - second.merge(spans)).rollout(),
    )
