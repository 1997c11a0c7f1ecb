"""The verbs: a host's steps, through the methods, into results."""

from ..host.adapters import Host


def choose(host: Host, has_answer: bool, has_target: bool, has_pair: bool = False) -> str:
    """The method that fits a model and what was given."""
    head = host.wiring.head
    predicts = head.predicts if head else "token"
    is_usual = predicts == "sentence class" and host.kind == "encoder" and not has_pair
    if has_answer or not (predicts == "token" or is_usual):
        return "alti-logit"
    if has_target or host.kind == "encoder-decoder":
        return "alti-plus"
    return "alti" if host.kind == "encoder" else "alti-logit"
