"""Circuit analyses to set ALTI beside, by TransformerLens's own tools where it has them.

Each restores a clean activation in the corrupted run, and gives the change in the metric.
"""

import contextlib
import importlib
import io
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from .adapters.base import Host

Ids = Int[Tensor, "batch src"]
Scores = tuple[Float[Tensor, "layer head"], Float[Tensor, " src"]]
# The mean logit difference of the given rows, from those rows' logits.
Metric = Callable[..., Tensor]
_INPUT = "blocks.0.hook_resid_pre"


def direct_logit_attribution(
    host: Host, clean: Ids, answer: Tensor, incorrect: Tensor | None, pos: int
) -> Float[Tensor, "layer head"] | None:
    """None where TransformerLens's tool is missing, or does not hold for this model."""
    tool = _tool("direct_logit_attribution", "direct_logit_attribution")
    step = host.wiring.stacks[0].attention[0]
    scaled = step.branch_norm or host.family in ("granite", "cohere")
    if tool is None or scaled or not getattr(host.model, "compatibility_mode", False):
        return None
    try:
        with torch.no_grad():
            found = tool(host.model, clean, answer, incorrect, unit="head", pos=pos)
    except ValueError:  # The norms are not folded.
        return None
    heads = found.attribution[: host.n_layers * host.n_heads]
    return heads.reshape(host.n_layers, host.n_heads, -1).mean(-1).float().cpu()


def activation_patching(
    host: Host, clean: Ids, corrupted: Ids, metric: Metric, bar: bool
) -> Scores:
    import pandas
    from transformer_lens import ActivationCache, patching

    model, whole = host.model, partial(metric, rows=slice(None))
    tokens = torch.zeros(clean.shape[1])
    # Restoring a token that is the same in both changes nothing.
    differing = (clean != corrupted).any(0).nonzero()[:, 0].tolist()
    quiet = contextlib.nullcontext() if bar else contextlib.redirect_stderr(io.StringIO())
    with torch.no_grad(), quiet:
        cache = _activations(host, clean)
        baseline = whole(model(corrupted)).cpu()
        cache = ActivationCache(cache, model)
        heads = patching.get_act_patch_attn_head_out_all_pos(model, corrupted, cache, whole)
        tokens[differing] = (
            -baseline
            + patching.generic_activation_patch(
                model,
                corrupted,
                cache,
                whole,
                patching.layer_pos_patch_setter,
                "resid_pre",
                index_df=pandas.DataFrame({"layer": 0, "pos": differing}),
            ).cpu()
        )
    return heads.cpu() - baseline, tokens


def attribution_patching(host: Host, clean: Ids, corrupted: Ids, metric: Metric) -> Scores:
    """Activation patching to first order: the gradient times the change in the activation."""
    tool = _tool("attribution_patching", "attribution_patch")
    if tool is None or host.flavour != "bridge" or not host.weight.requires_grad:
        return _first_order(host, clean, corrupted, metric)
    heads, tokens = torch.zeros(host.n_layers, host.n_heads), torch.zeros(clean.shape[1])
    for k in range(len(clean)):
        rows = slice(k, k + 1)
        with torch.enable_grad():
            found = tool(host.model, clean[rows], corrupted[rows], partial(metric, rows=rows))
        for node, score in found.node_scores.items():
            if node.kind == "attn_head_out":
                heads[node.layer, node.head] += score
            elif node.kind == "embed":
                tokens[node.position] += score
    return heads / len(clean), tokens / len(clean)


def _first_order(host: Host, clean: Ids, corrupted: Ids, metric: Metric) -> Scores:
    with torch.no_grad():
        before = _activations(host, clean)
    live: dict[str, Tensor] = {}

    def keep(name: str, activation: Tensor, hook: Any) -> Tensor:
        live[name] = activation if activation.requires_grad else activation.requires_grad_()
        return live[name]

    with torch.enable_grad(), host.model.hooks([(name, partial(keep, name)) for name in before]):
        value = metric(host.model(corrupted), slice(None))
        gradients = torch.autograd.grad(value, [live[name] for name in before])
    effects = [
        ((before[name] - live[name].detach()) * gradient).float().sum((0, -1)).cpu()
        for name, gradient in zip(before, gradients, strict=True)
    ]
    return torch.stack(effects[1:]).sum(1), effects[0]


def _activations(host: Host, tokens: Ids) -> dict[str, Tensor]:
    names = [_INPUT, *(f"blocks.{layer}.attn.hook_z" for layer in range(host.n_layers))]
    found: dict[str, Tensor] = {}

    def keep(name: str, activation: Tensor, hook: Any) -> None:
        found[name] = activation.clone()

    with host.model.hooks([(name, partial(keep, name)) for name in names]):
        host.model(tokens)
    return found


def _tool(module: str, name: str) -> Any:
    try:
        found = importlib.import_module(f"transformer_lens.tools.analysis.{module}")
    except ImportError:
        return None
    return getattr(found, name, None)
