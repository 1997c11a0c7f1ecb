"""The verbs: a host's steps, through the methods, into results."""


def choose(kind: str, has_answer: bool, has_target: bool) -> str:
    """The method that fits a kind of model and what was given."""
    if has_answer:
        return "alti-logit"
    if has_target or kind == "encoder-decoder":
        return "alti-plus"
    return "alti" if kind == "encoder" else "alti-logit"
