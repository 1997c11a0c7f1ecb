"""`alti-lens graph`: the neurons that lead from one prompt to its answer."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from . import options as shared


def register(commands: shared.Commands) -> None:
    """Add the command `graph` and its options."""
    parser = commands.add_parser(
        "graph",
        help="trace one prompt through neurons",
        description="Find the neurons that lead to an answer, and measure the top ones.",
    )
    add = parser.add_argument
    add("text", metavar="TEXT", help="the prompt; - reads standard input")
    add("--answer", help="a token with its leading space (default: the top prediction)")
    add("--incorrect", help="a token whose logit is subtracted")
    add("--chat", action="store_true", help="send TEXT through the chat template")
    add("--nodes", type=shared.count, default=200, metavar="N", help="neurons (default: 200)")
    add("--trials", type=int, default=50, metavar="N", help="neurons to measure (default: 50)")
    add("--top", type=shared.count, default=20, metavar="N", help="nodes to print (default: 20)")
    add("--neuronpedia", type=Path, metavar="FILE", help="also write Neuronpedia's JSON")
    shared.add_graph_output(parser)
    shared.add_model(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    """Build the graph, and print its top nodes."""
    from ..api.graph import graph
    from ..results import Graph
    from ..views import layouts
    from ..views.text import visible

    text = shared.text(options.text)
    shared.check_graph_output(options)
    if options.neuronpedia:
        shared.require_folder(options.neuronpedia)
    result = graph(
        shared.load(options),
        [{"role": "user", "content": text}] if options.chat else text,
        options.answer,
        options.incorrect,
        nodes=options.nodes,
        trials=options.trials,
        heads=bool(options.out) and options.out.suffix.lower() == ".safetensors",
    )
    assert isinstance(result, Graph)
    if options.out:
        result.save(options.out, k=options.edges)
    if options.neuronpedia:
        result.to_neuronpedia(options.neuronpedia)
    top = result.top(options.top)
    if options.json:
        summary = {name: getattr(result, name) for name in ("objective", "explained", "rest")}
        nodes = json.loads(top.to_json(orient="records"))
        print(json.dumps({**summary, "nodes": nodes, "info": asdict(result.info)}))
        return
    heading = layouts.heading(result)
    print(visible(f"{heading.question} {heading.answer}"))
    print(f"{'effect':>9}{'score':>9}  node")
    for row in top.itertuples():
        print(f"{row.effect:9.3f}{row.score:9.3f}  {row.name:<14} {row.label}")
