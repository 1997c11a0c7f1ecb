"""Post-norm encoders, against the naive equations and Hugging Face's logits."""

import naive
import pytest
import tiny
import torch
from tiny import close, same_numbers, total

import alti_lens as al

TOKENS = tiny.ids(8)


def reference(make, family):
    """The same weights, in a form that the naive equations read."""
    return (tiny.hugging_face if make is tiny.bridge else make)(family)


@tiny.every(tiny.ENCODERS)
def test_matrices_agree_with_the_naive_equations(make, family):
    types = {"token_type_ids": (torch.arange(8) > 4).long()[None]} if family == "bert" else {}
    steps, _ = naive.encoder_steps(reference(make, family), TOKENS, **types)
    for measure in ("l1", "l2_norm"):
        mix = al.alti(make(family), TOKENS, measure=measure, **types)
        close(mix.layers, torch.stack([naive.matrix(step, measure) for step in steps]))
        close(mix.scores, mix.rollout()[0])


@tiny.every(tiny.ENCODERS | tiny.CLASSIFIERS)
def test_the_parts_sum_to_the_logit(make, family):
    model = make(family)
    logits = tiny.logits(reference(make, family), TOKENS)
    pos, logits = (0, logits) if family in tiny.CLASSIFIERS else (3, logits[3])
    close(total(al.alti_logit(model, TOKENS, 2, 1, pos=pos)), logits[2] - logits[1], 1e-4)
    assert al.alti_logit(model, TOKENS, pos=pos).answer_id == logits.argmax()


@tiny.every(tiny.ENCODERS | tiny.CLASSIFIERS)
def test_a_padded_batch_equals_single_runs(make, family):
    model = make(family)
    pos = 0 if family in tiny.CLASSIFIERS else 3
    rows = [TOKENS[:5], TOKENS]
    for row, mix, why in zip(
        rows, al.alti(model, rows), al.alti_logit(model, rows, pos=pos), strict=True
    ):
        same_numbers(mix, al.alti(model, row))
        same_numbers(why, al.alti_logit(model, row, pos=pos))


def test_a_class_logit_is_carried_through_every_norm_above():
    model = tiny.hugging_face("bert_classifier")
    steps, seen = naive.encoder_steps(model, TOKENS)
    pooler = model.bert.pooler
    gate = (seen[pooler][1] / seen[pooler.dense][1])[0].double()
    w = ((model.classifier.weight[2] * gate) @ pooler.dense.weight.double()).detach()
    direct = []
    for layer, step in enumerate(steps):
        part = step.F
        for above in steps[layer:]:
            part = above.mlp_norm(above.norm(part))
        direct.append(part[:, 0] @ w)
    R = naive.rollouts([naive.matrix(step) for step in steps])

    why = al.alti_logit(model, TOKENS, "LABEL_2", paper=True)
    close(why.direct, torch.stack(direct))
    close(why.by_layer, torch.stack([d.sum(0) @ R[k] for k, d in enumerate(direct)]))


def test_a_token_classifier_is_explained_at_a_position(monkeypatch):
    monkeypatch.setitem(tiny.FAMILIES, "tagger", ("BertForTokenClassification", tiny._MLP))
    model = tiny.hugging_face("tagger")
    close(total(al.alti_logit(model, TOKENS, 1, pos=4)), tiny.logits(model, TOKENS)[4, 1], 1e-4)


def test_a_token_masked_inside_a_row_keeps_the_others_in_place():
    model, mask = tiny.hugging_face("bert"), torch.tensor([1, 1, 0, 1, 1, 1, 0, 0])
    steps, _ = naive.encoder_steps(model, TOKENS, attention_mask=mask[None])
    expected = torch.stack([naive.matrix(step) for step in steps])[:, mask == 1][..., mask == 1]
    close(al.alti(model, TOKENS, attention_mask=mask).layers, expected)


def test_a_model_without_a_head_has_the_same_matrices():
    model = tiny.hugging_face("bert")
    same_numbers(al.alti(model.bert, TOKENS), al.alti(model, TOKENS))


def test_a_model_without_a_head_has_no_logit_to_explain():
    model = tiny.hugging_face("bert")
    with pytest.raises(al.AltiError, match=r"no logit.*al\.alti"):
        al.alti_logit(model.bert, TOKENS)
