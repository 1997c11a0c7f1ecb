"""`al.names_filter`: the least that a cache has to hold."""

from collections.abc import Callable
from typing import Any

from .adapters import adapt
from .capture import blocks, readout
from .capture.norms import scale_sites


def names_filter(model: Any, *, at: str | None = None) -> Callable[[str], bool]:
    """Give the `names_filter` for the smallest cache that `cache=` accepts.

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
    # The input's ids or embeddings, by which a cache of another text is noticed.
    sites = [
        next(
            (
                site
                for site in ("embed.hook_in", "hook_embed", "embed.hook_embed")
                if host.find(site)
            ),
            "",
        )
    ]
    for stack in host.wiring.stacks:
        sites += scale_sites(host, stack.final_norm)
        for layer in host.layers(stack):
            sites += [*blocks.sites(host, layer), f"{layer.block}.{layer.output}"]
    if at is not None:
        sites.append(host.place(at).site or readout.input_site(host))
    wanted = {id(host.find(site)) for site in sites if ":" not in site}
    return {name for name, point in points.items() if id(point) in wanted}.__contains__
