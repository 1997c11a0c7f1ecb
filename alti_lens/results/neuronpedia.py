"""Describe a graph in the format of Neuronpedia's graph viewer."""

import re
from math import isnan
from typing import Any

# The viewer has no type for neurons.
_TYPES = {
    "token": "embedding",
    "neuron": "cross layer transcoder",
    "feature": "cross layer transcoder",
    "rest": "mlp reconstruction error",
    "objective": "logit",
}


def described(graph: Any, scan: str | None) -> dict[str, object]:
    """Return the file's content for a `Graph`.

    `feature` is null, since the site would show one of its own transcoders' features for a number.
    """
    influence = graph._influence()
    influence[graph.names.index("objective")] = 0
    order = influence.argsort(descending=True, stable=True)
    # The viewer's influence is cumulative, so that a smaller one is more important.
    cumulative = influence[order].cumsum(0) / influence.sum().clamp_min(1e-30)
    ranks = cumulative[order.argsort()].tolist()
    nodes, ids = [], {}
    for index, row in enumerate(graph._rows):
        layer = "E" if row.kind == "token" else str(max(row.layer, 0))
        position = max(row.position, 0)
        ids[row.name] = f"{layer}_{index}_{position}"
        node = {
            "node_id": ids[row.name],
            "jsNodeId": f"{layer}_{index}-{position}",
            "feature": None,
            "layer": layer,
            "ctx_idx": position,
            "feature_type": _TYPES[row.kind],
            "clerp": f"{row.name} {row.label}".strip(),
            "influence": ranks[index],
            "activation": None if isnan(row.activation) else row.activation,
        }
        if row.kind == "objective":
            node["clerp"] = f"Output {row.label} (p={graph.probability:.3f})"
            node |= {"token_prob": graph.probability, "is_target_logit": True, "influence": None}
        nodes.append(node)
    links = [
        {"source": ids[sender], "target": ids[receiver], "weight": float(score)}
        for sender, receiver, score in graph.edges.itertuples(index=False)
    ]
    prompt = "".join(graph._tokens.pieces)
    metadata = {
        "slug": "-".join(["graph", *re.findall("[a-z0-9]+", prompt.lower())[-8:]]),
        "scan": scan or graph.info.model,
        "prompt_tokens": graph.str_tokens,
        "prompt": prompt,
        "node_threshold": 1.0,
    }
    return {"metadata": metadata, "qParams": {}, "nodes": nodes, "links": links}
