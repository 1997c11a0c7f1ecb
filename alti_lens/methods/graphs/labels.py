"""Label nodes by the tokens that they raise, and by their strongest contexts in a corpus."""

import heapq
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from ...host.adapters import Host
from ...host.capture.norms import freeze
from ...host.interventions import outputs
from ...host.interventions.units import Node, Shape, Units
from ...host.structure import norms, weights
from ...kernels.matmul import times
from ...request.request import Request
from ...text.positions import Row

_TOKENS, _CONTEXTS, _CONTEXT_LENGTH = 3, 3, 8


def labels(
    request: Request, nodes: Sequence[Node], activations: Sequence[float], corpus: Sequence[Row]
) -> list[str]:
    """Return each node's label. A node with a negative activation is read in that direction."""
    signs = [-1 if activation < 0 else 1 for activation in activations]
    parts = zip(
        _raised(request, nodes, signs), _contexts(request, nodes, signs, corpus), strict=True
    )
    return ["; ".join(filter(None, pair)) for pair in parts]


def _raised(request: Request, nodes: Sequence[Node], signs: Sequence[int]) -> list[str]:
    """Name the tokens whose logits each node raises most, by the direct path alone."""
    host = request.host
    texts = [""] * len(nodes)
    if host.wiring.head is None or not host.task.has_vocabulary or host.head.dense:
        return texts
    W_U, _ = weights.linear(host.find(host.head.unembed))
    indices, vectors = [], []
    for units in dict.fromkeys(node.units for node in nodes):
        if units.decoder.shape[1] == len(W_U) and not units.read.name.endswith("hook_z"):
            own = [index for index, node in enumerate(nodes) if node.units is units]
            decoder = units.decoder[[nodes[index].unit for index in own]].float()
            decoder = decoder * decoder.new_tensor([signs[index] for index in own])[:, None]
            indices += own
            vectors.append(_at_unembedding(host, units, decoder).to(W_U))
    if vectors:
        top = times(torch.cat(vectors), W_U).topk(min(_TOKENS, W_U.shape[1])).indices
        for index, ids in zip(indices, top.tolist(), strict=True):
            texts[index] = "raises " + ", ".join(repr(request.vocabulary.string(id)) for id in ids)
    return texts


def _at_unembedding(
    host: Host, units: Units, vectors: Float[Tensor, "node d_model"]
) -> Float[Tensor, "node d_model"]:
    """Return some units' decoder vectors after the gains of the norms on their direct path."""
    layer = host.layers()[units.layer]
    paths = [host.wiring.stacks[-1].final_norm]
    if units.dictionary is None:  # Some families normalise the MLP's output.
        names = "ln2_post", str(layer.mlp).removesuffix(".hook_out")
        modules = ((name, host.find(f"{layer.block}.{name}")) for name in names)
        name = next((name for name, module in modules if module and norms.is_norm(module)), None)
        paths.insert(0, name and f"{layer.block}.{name}")
    for path in filter(None, paths):
        norm = host.find(path)
        vectors = vectors.to(next(norm.parameters(), vectors).device)
        vectors = freeze(host, norm, vectors[None], None).columns(vectors)
    return vectors


def _contexts(
    request: Request, nodes: Sequence[Node], signs: Sequence[int], corpus: Sequence[Row]
) -> list[str]:
    """Quote the passages at whose last token each node's unit is most active, one for each text."""
    peaks: list[list[tuple[float, int, int]]] = [[] for _ in nodes]

    def note_peaks(units: Units, group: list[int], shape: Shape, x: Tensor) -> None:
        indices = [index for index, node in enumerate(nodes) if node.units is units]
        active = units.encode(x, shape)[..., [nodes[index].unit for index in indices]].float()
        active = active * active.new_tensor([signs[index] for index in indices])
        active[:, 0] = 0  # The attention sink is large whatever token stands there.
        for row, of_row in zip(group, active.cpu(), strict=True):
            values, positions = of_row[: len(corpus[row].ids)].max(0)
            for index, value, pos in zip(indices, values.tolist(), positions.tolist(), strict=True):
                if value > 0:
                    peaks[index] = heapq.nlargest(_CONTEXTS, [*peaks[index], (value, row, pos)])

    examples = [{request.last: row} for row in corpus]
    for group, model_inputs in request.trials(examples, "reading the corpus"):
        shape = tuple(model_inputs[request.last].ids.shape)
        with ExitStack() as hooks:
            for units in dict.fromkeys(node.units for node in nodes):
                hook = partial(note_peaks, units, group, shape)
                hooks.enter_context(request.host.intercept(str(units.read.site), hook))
            outputs.activation(request.host, model_inputs, [[0]] * len(group), request.place)

    def passage(row: int, position: int) -> str:
        ids = corpus[row].ids[max(0, position + 1 - _CONTEXT_LENGTH) : position + 1]
        return repr("".join(request.vocabulary.tokens(ids).pieces))

    quotes = (", ".join(passage(row, pos) for _, row, pos in of_node) for of_node in peaks)
    return [quote and f"peaks at the end of {quote}" for quote in quotes]
