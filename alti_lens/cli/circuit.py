"""`alti-lens circuit`: the edges that matter for a file of prompts."""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

from ..methods import registry
from ..tables import roles
from . import options as shared
from . import reading


def register(commands: shared.Commands) -> None:
    """Add the command `circuit` and its options."""
    parser = commands.add_parser(
        "circuit",
        help="find a circuit",
        description="Score the edges between heads and MLPs. The file has the column clean, and "
        "perhaps corrupted, answer and incorrect.",
    )
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="the prompts, one in each row")
    methods = registry.methods("edges")
    about = "default: secants, or attribution-patching against a mean or zero"
    add("--method", choices=methods, type=shared.with_hyphens, help=about)
    about = "what the clean run is compared with (default: the corrupted run)"
    add("--ablate", choices=registry.ABLATIONS, default="counterfactual", help=about)
    add("--positions", action="store_true", help="score each edge at each position")
    add("--kl", action="store_true", help="explain the KL divergence, and not the answers")
    add(
        "--patching", choices=registry.PATCHING, help="the direction of patching (default: noising)"
    )
    add("--steps", type=shared.count, metavar="N", help="eap-ig's points (5), or segments (2)")
    add("--limit", type=shared.count, metavar="N", help="use only the first rows")
    add("--top", type=shared.count, default=20, metavar="N", help="edges to print (default: 20)")
    add("--mib", type=Path, metavar="FILE", help="also write MIB's importances.json")
    add("--skip-unequal", action="store_true", help="leave out pairs that differ in length")
    reading.add(parser, roles.CIRCUIT)
    shared.add_graph_output(parser)
    shared.add_model(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    """Score the edges for a file of prompts, and print the top edges."""
    from ..api.circuit import circuit
    from ..evals import circuit_tasks
    from ..host.adapters import adapt
    from ..views.layouts.circuit import describe_gap

    shared.check_graph_output(options)
    if options.mib:
        shared.require_folder(options.mib)
    task = circuit_tasks.read(options.file, options.limit, True, reading.take(options))
    model = shared.load(options)
    pairs = circuit_tasks.pairs(adapt(model).vocabulary, task, options.skip_unequal)
    if pairs.unequal:
        print(f"Left out {pairs.unequal} pair(s) that differ in length.", file=sys.stderr)
    objective = {"metric": "kl"} if options.kl else pairs.objective
    graph = circuit(
        model,
        pairs.clean,
        pairs.corrupted,
        method=options.method,
        patching=options.patching,
        steps=options.steps,
        ablate=options.ablate,
        positions=options.positions,
        **objective,
    )
    if options.out:
        graph.save(options.out, k=options.edges)
    if options.mib:
        graph.to_mib(options.mib)
    top = graph.top(options.top)
    if options.json:
        summary = {"method": graph.method, "rows": graph.n_rows, "gap": float(graph.gap)}
        summary["skipped"] = pairs.unequal
        edges = [edge._asdict() for edge in top]
        print(json.dumps({**summary, "edges": edges, "info": asdict(graph.info)}))
        return
    print(f"{describe_gap(graph, f'{graph.n_rows} prompt(s)')} by {graph.gap.abs():.3f}.")
    for sender, receiver, score in top:
        print(f"{score:9.3f}  {sender} -> {receiver}")
