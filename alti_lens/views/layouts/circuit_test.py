"""What a result of `al.evaluate_circuit` shows."""

import math

from ...results.circuit_test import CircuitTest
from ..panels import Diagram, Heading, Line, Panel
from .common import Layout


def _heading(result: CircuitTest) -> Heading:
    """Name the smallest circuit that keeps 90%, or whose removal costs 90%, or else the largest."""
    counts = result.n_edges or result.fractions
    by_size = sorted(range(len(counts)), key=lambda k: counts[k])
    passes = result.faithfulness <= 0.1 if result.invert else result.faithfulness >= 0.9
    named = next((k for k in by_size if passes[k]), by_size[-1])
    size, kept = counts[named], float(result.faithfulness[named])
    edges = f"{size:,} edges" if result.n_edges else f"{100 * size:.3g}% of the edges"
    rows = "in the mean" if result.info.derived else f"on {result.n_rows} prompt(s)"
    question = f"How much of the {result.objective} does the circuit keep?"
    answer = f"{edges} keep {kept:.0%} of it, {rows}."
    if result.invert:
        question = f"How much of the {result.objective} is left without the circuit?"
        answer = f"{kept:.0%} of it, {rows}."
        if size:  # A circuit of neurons alone has no edges.
            answer = f"Without {edges}, {answer}"
    if result.control is not None:
        answer += f" For a random circuit of that size, it is {result.control[named]:.0%}."
    if result._is_difference:
        answer = f"The two differ by at most {result.faithfulness.abs().max():.0%} of it."
    if result.cmd is not None:
        answer += f" The CMD is {result.cmd:.3f}."
    return Heading(question, answer, result._prompt, "faithfulness, 0 with no edges and 1 with all")


def _curve(result: CircuitTest) -> list[Panel]:
    """Plot faithfulness against the logarithm of the fraction of edges kept."""
    sizes = [math.log10(max(fraction, 1e-4)) for fraction in result.fractions]
    points = list(zip(sizes, result.faithfulness.tolist(), strict=True))
    errors = result._faithfulness_error
    half_widths = [0.0] * len(points) if errors is None else errors.tolist()
    left = min(sizes) - 0.2

    if result._is_difference:
        level, name = 0, "no difference"
    else:
        level, name = 1, "whole model"
    lines = [Line(points=((left, level), (0, level)), kind=name, weight=-0.1)]
    lines.append(Line(points=tuple(sorted(points)), kind="circuit", weight=0.4))
    if result.control is not None:
        controls = sorted(zip(sizes, result.control.tolist(), strict=True))
        # A single size has no line to draw, so it gets a thick dot.
        weight = -0.3 if len(controls) > 1 else 1.0
        lines.append(Line((*controls, controls[-1]), "random circuit", weight))
    for (x, y), half_width, fraction in zip(points, half_widths, result.fractions, strict=True):
        ends = (x, y - half_width), (x, y + half_width)
        weight = 0.2 if half_width else 1.0  # An interval of no width is drawn as a thick dot.
        label = f"{100 * fraction:.3g}% of the edges"
        lines.append(Line(ends, "95% interval", weight, label, value=y))

    heights = [y for line in lines for _, y in line.points]
    low, high = min(0, *heights) - 0.05, max(heights) + 0.05
    step = 0.25 * math.ceil((high - low) / 2)
    ticks = [step * k for k in range(math.ceil(low / step), math.floor(high / step) + 1)]
    powers = range(math.ceil(min(sizes) - 1e-6), 1)
    across = left, 0.1, [(k, f"{100 * 10.0**k:g}%") for k in powers]
    up = low, high, [(tick, f"{tick:g}") for tick in ticks]
    title = f"Faithfulness under {result.ablate} ablation"
    axis = "edges ablated" if result.invert else "edges kept"
    return [Diagram(title, lines, across, up, ("faithfulness", axis))]


LAYOUT = Layout(_heading, {"curve": _curve})
