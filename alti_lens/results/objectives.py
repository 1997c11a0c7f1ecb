"""Name the objective that a result explains, so that different objectives are never combined."""

from typing import NamedTuple


class ObjectiveLabel(NamedTuple):
    """A result's objective, and the hook point at which it was read if not at the logits."""

    objective: str
    at: str | None

    def __str__(self) -> str:
        if self.at:
            return f"a {self.objective} at {self.at}"
        return f"a {self.objective}"


def objective_name(metric: str | None, has_contrast: bool) -> str:
    """Name an objective by its `metric` field, and by whether it has an incorrect answer."""
    if metric == "function":
        return "metric"
    if has_contrast:  # Two tokens' log-probabilities differ by as much as their logits.
        return "logit difference"
    return "log-probability" if metric == "logprob" else "logit"
