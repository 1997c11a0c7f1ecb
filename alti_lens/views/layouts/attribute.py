"""What a result of `al.attribute` shows."""

from ...results.attribute import Attribution
from ..panels import Heading, Panel
from .common import Layout, edits_strip, excerpt, leader, quoted, token_strip


def _heading(result: Attribution) -> Heading:
    name, score = leader(result, result.scores)
    answer = f"{name} matters most, with {score:.3g}."
    if result.logit is not None and result.bias is not None:
        answer += f" Tokens give {result.scores.sum():.2f} of {result.logit:.2f}, biases the rest."
    subject = "the prediction" if result.answer is None else quoted(result.answer)
    if result.incorrect is not None:
        subject += f" over {quoted(result.incorrect)}"
    question = f"Which tokens matter for {subject}, by {result.method}?"
    return Heading(question, answer, excerpt(result), f"{result.method} score")


def _tokens(result: Attribution) -> list[Panel]:
    strip = token_strip(result, "Input", result.scores, bool((result.scores < 0).any()))
    return [strip, *edits_strip(result, "Your edits, among the biases", strip.scale)]


LAYOUT = Layout(_heading, {"tokens": _tokens})
