"""The name of what a result explains. Results of different objectives do not subtract."""

from typing import NamedTuple


class Explains(NamedTuple):
    """What a result explains, and the place where that was read if not at the logits."""

    objective: str
    at: str | None

    def __str__(self) -> str:
        return f"a {self.objective}" + (f" at {self.at}" if self.at else "")


def objective_name(metric: str | None, has_contrast: bool) -> str:
    """Name an objective by its `metric` field, and by whether it has an incorrect answer."""
    if metric == "function":
        return "metric"
    if has_contrast:  # Of two single tokens, the log-probabilities differ as the logits do.
        return "logit difference"
    return "log-probability" if metric == "logprob" else "logit"
