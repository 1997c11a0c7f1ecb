"""Score a task's edges batch by batch, and average the scores into a `Circuit`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ...errors import AltiError, option
from ...request import memory
from ...results.circuit import Circuit, sum_edges_by_head
from ...results.intervals import RunningMean
from .. import registry
from ..registry import Method
from . import edges, selection
from .task import CircuitTask, with_unlike_corrupted

_PATCHED_BY_DEFAULT = 20  # Activation patching tests this many of an estimate's top edges.
_BY_PLAIN_GRADIENT = ("attribution-patching", "eap-ig")
# The memory that a method needs, if it differs from that of one backward pass.
_MEMORY_NEEDS = {
    "secants": memory.for_secants,
    "segmented-secants": memory.for_secants,
    "activation-patching": memory.for_forward,
    "routes": memory.for_forward,
}


def default_method(ablate: str) -> str:
    """Name the default method. The secants need a second run, and a mean or zero is no run."""
    return "secants" if ablate == "counterfactual" else "attribution-patching"


def require_defined(method: Method, task: CircuitTask) -> None:
    """Refuse a method that is not defined for this task, and name one that is."""
    if task.ablate not in method.ablations:
        usable = [m.name for m in registry.methods("edges").values() if task.ablate in m.ablations]
        raise AltiError(
            f"The method {method.name} is not defined for {option('ablate', task.ablate)}. Use "
            f"{' or '.join(usable)}."
        )
    is_denoising = method.options.get("patching") == "denoising"
    if is_denoising and task.ablate != "counterfactual":
        raise AltiError(
            "Denoising patches into a corrupted run, and a mean or zero is no run. Leave out "
            f"{option('patching')}."
        )
    if task.places and method.name == "routes":
        raise AltiError("These routes are a mean over positions. For each position, use al.routes.")
    if task.is_kl and method.name == "attribution-patching" and not is_denoising:
        raise AltiError(
            "The KL divergence has a gradient of zero at the clean run, so attribution patching "
            "would score every edge 0. Use another method, such as eap-ig."
        )


def patch_edges(task: CircuitTask, method: Method, names: object) -> Circuit:
    """Patch the named edges, or else an estimate's top edges and each layer's positions."""
    is_empty = isinstance(names, Sequence) and not names
    with_trace = task.is_lined_up and (names is None or is_empty or task.has_spans)
    if names is None:
        estimate = default_method(task.ablate)
        if task.is_kl and estimate != "secants":
            raise AltiError("Name the edges to patch in edges=, or pass [] for the trace alone.")
        names = score_edges(task, registry.find(estimate, "edges")).top(_PATCHED_BY_DEFAULT)
    return score_edges(
        task, method, edges=selection.edge_indices(task, names), with_trace=with_trace
    )


def score_edges(task: CircuitTask, method: Method, **arguments: object) -> Circuit:
    """Return the mean scores of the edges. `arguments` go to the method's function."""
    host, graph = task.request.host, task.model.graph
    score = method.function("edges")
    needs = _MEMORY_NEEDS.get(method.name, memory.for_gradients)(host)
    means = defaultdict[str, RunningMean](RunningMean)
    for batch in task.batches("scoring edges", needs, method.options.get("patching")):
        if host.hooks and method.name in _BY_PLAIN_GRADIENT:
            # A hook can hide its edit from autograd. The secants' sums would show that.
            edges.secants(with_unlike_corrupted(batch.runs))
        effects = score(batch.runs, **arguments)
        by_place = batch.by_pair(effects.scores)
        scores = by_place.sum(-1)
        means["scores"].add(scores)
        means["heads"].add(sum_edges_by_head(graph, scores))
        means["gap"].add(batch.by_pair(effects.gaps))
        if task.places:
            means["scores_by_place"].add(by_place)
        if effects.neurons is not None:
            means["neurons"].add(batch.by_pair(effects.neurons))
        if effects.by_position is not None:
            means["by_position"].add(batch.by_pair(effects.by_position))
    # `Circuit` derives the heads' means from the edges', so only their error is stored.
    fields: dict[str, Any] = {
        name: running.mean for name, running in means.items() if name != "heads"
    }
    for name in means.keys() & {"scores", "scores_by_place", "heads", "by_position"}:
        fields[f"_{name}_error"] = means[name].error
    return Circuit(
        method=method.name,
        _d_model=host.weight.shape[1],
        _shape=(graph.layers, graph.heads, graph.is_parallel, graph.has_mlps, graph.depth),
        **fields,
        **task.about(),
    )
