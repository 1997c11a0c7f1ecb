"""Put an explained objective into words that hold whatever its sign."""

from ...results.attribute import Attribution
from ...results.logit import LogitResult
from .common import figure, finding, quoted

Explained = LogitResult | Attribution


def subject(result: Explained, is_reversed: bool = False) -> str:
    """Return what is explained, such as “are” over “is”."""
    if result.answer is None:
        return "the prediction"
    names = [quoted(result.answer)]
    if result.metric == "function":
        names = [result.answer]
    elif result.incorrect is not None:
        names.append(quoted(result.incorrect))
    words = " over ".join(reversed(names) if is_reversed else names)
    return f"{words} at {result.at}" if result.at else words


def is_contrast(result: Explained) -> bool:
    """Tell whether the objective's sign says which of two answers is preferred."""
    return (
        result.incorrect is not None and result.metric != "function" and not result._is_difference
    )


def unit(result: Explained) -> str:
    """Return the name of the objective."""
    if result.metric == "function" or result._explains is None:
        return "value"
    if result.incorrect is not None and result.from_answer is not None:
        return "log-probability difference"
    return result._explains.objective


def colours(result: Explained) -> str:
    """Say what the colours of signed scores mean."""
    if is_contrast(result):
        answer, incorrect = quoted(result.answer or ""), quoted(result.incorrect or "")
        return (
            f"Red is positive and speaks for {answer}. Blue is negative and speaks for {incorrect}."
        )
    return "Red is positive and raises it. Blue is negative and lowers it."


def verdict(result: Explained, value: float) -> tuple[str, str]:
    """Return sentences on what the objective's value means, and on where it comes from."""
    sign, number = -1 if value < 0 else 1, figure(value)
    if getattr(result, "soft_cap", None):
        number += " before the soft cap"
    if is_contrast(result) and value:
        winner = quoted((result.answer if value > 0 else result.incorrect) or "")
        who = "The logit lens" if result.at else "The model"
        if "mean" in result.info.derived:
            who = f"On average, {who.lower()}"
        preference = f"{who} prefers {winner}, with a {unit(result)} of {number}."
        if value < 0:
            preference += f" Negative numbers speak for {winner}."
        return preference, finding(result, f"most for {winner}", sign)
    opening = f"The {unit(result)} is {number}."
    if result._is_difference:
        opening = f"The {unit(result)} differs by {number}."
    elif result.metric != "function":
        sign = 1  # A logit's sign means nothing, and a log-probability is never positive.
    return opening, extreme(result, sign)


def extreme(result: Explained, sign: int) -> str:
    """Say where the highest score comes from, or the lowest for a `sign` of -1."""
    return finding(result, "the highest score" if sign > 0 else "the lowest score", sign)
