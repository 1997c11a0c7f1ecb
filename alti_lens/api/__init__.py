"""The verbs: a host's steps, through the methods, into results."""

from ..host.adapters import Host


def choose(host: Host, has_answer: bool, has_target: bool, has_pair: bool = False) -> str:
    """Give the method that fits a model and what was given."""
    classifies_text = host.task.has_classes and host.task.reads_whole_text
    is_usual = classifies_text and host.kind == "encoder" and not has_pair
    if has_answer or not (host.task.has_vocabulary or is_usual):
        return "alti-logit"
    if has_target or host.kind == "encoder-decoder":
        return "alti-plus"
    return "alti" if host.kind == "encoder" else "alti-logit"
