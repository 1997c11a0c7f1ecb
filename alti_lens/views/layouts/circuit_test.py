"""What a result of `al.evaluate_circuit` shows."""

import math

from ...results.circuit_test import CircuitTest
from ..panels import Diagram, Heading, Line, Panel
from .common import Layout


def _heading(result: CircuitTest) -> Heading:
    sizes = sorted(zip(result.n_edges, result.faithfulness.tolist(), strict=True))
    count, kept = next((size for size in sizes if size[1] >= 0.9), sizes[-1])
    answer = f"{count:,} edges keep {kept:.0%} of it, on {result.n_rows} prompt(s)."
    answer += "" if result.cmd is None else f" The CMD is {result.cmd:.3f}."
    question = f"How much of the {result.objective} does the circuit keep?"
    return Heading(question, answer, result._prompt, "faithfulness, 0 with no edges and 1 with all")


def _curve(result: CircuitTest) -> list[Panel]:
    sizes = [math.log10(max(fraction, 1e-4)) for fraction in result.fractions]
    points = list(zip(sizes, result.faithfulness.tolist(), strict=True))
    errors = result._faithfulness_error
    halves = [0.0] * len(points) if errors is None else errors.tolist()
    left = min(sizes) - 0.2
    lines = [Line(points=((left, 1), (0, 1)), kind="whole model", weight=-0.1)]
    lines.append(Line(points=tuple(sorted(points)), kind="circuit", weight=0.4))
    for (x, y), half, fraction in zip(points, halves, result.fractions, strict=True):
        ends, label = ((x, y - half), (x, y + half)), f"{100 * fraction:.3g}% of the edges"
        lines.append(Line(ends, "95% interval", 0.8 * (not half) + 0.2, label, value=y))
    heights = [y for line in lines for _, y in line.points]
    low, high = min(0, *heights) - 0.05, max(heights) + 0.05
    step = 0.25 * math.ceil((high - low) / 2)
    marks = [step * k for k in range(math.ceil(low / step), math.floor(high / step) + 1)]
    powers = range(math.ceil(min(sizes) - 1e-6), 1)
    across = left, 0.1, [(k, f"{100 * 10.0**k:g}%") for k in powers]
    up = low, high, [(mark, f"{mark:g}") for mark in marks]
    title = f"Faithfulness under {result.ablate} ablation"
    return [Diagram(title, lines, across, up, ("faithfulness", "edges kept"))]


LAYOUT = Layout(_heading, {"curve": _curve})
