"""The public functions. Each checks its arguments, runs a method and returns its results."""

from ..host.adapters import Host


def default_method_name(
    host: Host, has_answer: bool, has_target: bool, has_pair: bool = False
) -> str:
    """Return the name of the ALTI method that fits the model and what the user passed."""
    classifies_text = host.task.has_classes and host.task.reads_whole_text
    is_plain_classifier = classifies_text and host.kind == "encoder" and not has_pair
    if has_answer or not (host.task.has_vocabulary or is_plain_classifier):
        return "alti-logit"
    if has_target or host.kind == "encoder-decoder":
        return "alti-plus"
    if host.kind == "encoder":
        return "alti"
    return "alti-logit"
