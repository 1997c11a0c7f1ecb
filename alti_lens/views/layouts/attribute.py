"""What a result of `al.attribute` shows."""

from ...results.attribute import Attribution
from ..panels import Heading, Panel
from . import objective
from .common import Layout, excerpt, figure, leaders, named_inputs, other_terms, token_strip

_MEANINGS = {
    "alti": "its share of the last layer's vector, by ALTI",
    "l2-norm": "its share of the last layer's vector, by the L2 norm of each part",
    "alti-logit": "what it adds to the objective by way of the heads",
    "logit": "what the heads add to the objective by reading its position",
    "alti-logit-support": "the sum of its positive parts of the objective, by ALTI-Logit",
    "value-support": "how strongly the heads' values at its position support the objective",
    "frozen-linear": "its part of the objective, with attention patterns and norms held fixed",
    "attnlrp": "its relevance for the objective, passed back through the attention patterns too",
    "attention-rollout": "the attention that reaches it through all layers",
    "gradient-norm": "the size of the objective's gradient at its embedding",
    "gradient-x-input": "the objective's gradient at its embedding, times that embedding",
    "integrated-gradients": "the size of its integrated gradients",
    "integrated-gradients-signed": "the sum of its integrated gradients",
    "erasure": "the probability that is lost when attention cannot see it",
    "erasure-zero": "what the objective loses when its embedding is zero",
    "random": "a random number, as a control",
}


def _heading(result: Attribution) -> Heading:
    if result.logit is not None and "biases" in result.terms:
        answer = " ".join(objective.verdict(result, float(result.logit)))
    else:
        answer = objective.extreme(result, 1)
        names, lowest = leaders(result, -1)
        if lowest < 0:
            answer += f" The lowest score comes from {names}: {figure(lowest)}."
    question = f"Which tokens matter for {objective.subject(result)}, by {result.method}?"
    given = named_inputs(excerpt(result), result.answer, result.incorrect)
    return Heading(question, answer, f"{result.method} score", _explanation(result), given)


def _explanation(result: Attribution) -> str:
    meaning = _MEANINGS.get(result.method, f"what {result.method} returns for it")
    sentences = [f"A token's score is {meaning}."]
    if result.answer is not None:
        sentences.append(f"The objective is the {objective.unit(result)}.")
    if result._is_difference:
        sentences.append("Here each score is one result's minus another's.")
    if _is_signed(result):
        sentences.append(objective.colours(result))
    else:
        sentences.append("A stronger colour is a larger score.")
    if objective.is_contrast(result) and result.logit is None:
        sentences.append("The scores do not say which answer the model prefers.")
    return " ".join(sentences)


def _is_signed(result: Attribution) -> bool:
    return result._is_difference or bool((result.scores < 0).any())


def _tokens(result: Attribution) -> list[Panel]:
    note, others = "Each token's score.", other_terms(result)
    return [token_strip(result, "Input", result.scores, _is_signed(result), note, others)]


LAYOUT = Layout(_heading, {"tokens": _tokens})
