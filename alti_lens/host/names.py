"""`al.names_filter`: which hook points an ActivationCache needs for use with `cache=`."""

from collections.abc import Callable

from torch import nn

from .adapters import adapt
from .capture import blocks, readout
from .capture.norms import scale_sites


def names_filter(model: nn.Module, *, at: str | None = None) -> Callable[[str], bool]:
    """Return the `names_filter` for the smallest cache that `cache=` accepts.

    Args:
        model: a TransformerLens model.
        at: a place that you will also read, as in `alti_logit`.

    Returns:
        A function from a hook's name to whether it is needed.

    Raises:
        AltiError: for a plain Hugging Face model, which has no cache.

    >>> model = al.load("gpt2")
    >>> _, cache = model.run_with_cache("The keys", names_filter=al.names_filter(model))
    >>> al.alti_logit(model, "The keys", " are", cache=cache).answer
    ' are'
    """
    host = adapt(model)
    points = host.hook_points
    # Keep the input's ids or embeddings, so that a cache of another text can be recognised.
    input_sites = ("embed.hook_in", "hook_embed", "embed.hook_embed")
    sites = [next((site for site in input_sites if host.find(site)), "")]
    for stack in host.wiring.stacks:
        sites += scale_sites(host, stack.final_norm)
        for layer in host.layers(stack):
            sites += [*blocks.sites(host, layer), f"{layer.block}.{layer.output}"]
    if at is not None:
        sites.append(host.place(at).site or readout.input_site(host))
    wanted = {id(host.find(site)) for site in sites if ":" not in site}
    return {name for name, point in points.items() if id(point) in wanted}.__contains__
