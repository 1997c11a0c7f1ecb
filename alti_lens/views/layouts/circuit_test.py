"""What a result of `al.evaluate_circuit` shows."""

import math

from ...results.circuit_test import CircuitTest
from ..panels import Axis, Diagram, Heading, Line, Panel
from .circuit import count_prompts, first_row
from .common import Layout

_TOLERANCE = 0.1  # How near to its goal a faithfulness counts as having reached it.


def _size(result: CircuitTest, index: int, has_total: bool = True) -> str:
    """Return a size in words, such as "30 of 32,491 edges"."""
    if result.n_edges is None:
        return f"{100 * result.fractions[index]:.3g}% of the edges"
    if result.total_edges is None or not has_total:
        return f"{result.n_edges[index]:,} edges"
    return f"{result.n_edges[index]:,} of {result.total_edges:,} edges"


def _finding(result: CircuitTest) -> str:
    """Say at which size the faithfulness reaches its goal, and where it goes past that goal."""
    faithfulness, goal, largest = result.faithfulness, result._goal, result._by_size[-1]
    enough = result.enough(_TOLERANCE)
    named = largest if enough is None else enough
    size = _size(result, named)
    if result.n_edges == (0,) and result.invert:  # A circuit of neurons alone has no edges.
        size = "the circuit"
    rows = "in the mean" if result.info.derived else f"on {count_prompts(result)}"
    side = "Without" if result.invert else "With"
    sentences = [f"{side} {size}, the faithfulness is {faithfulness[named]:z.2f}, {rows}."]
    if result.control is not None:
        sentences.append(f"For a random circuit of that size, it is {result.control[named]:z.2f}.")
    if named != largest:
        sentences.append(f"It stays within {_TOLERANCE} of {goal} at every larger size tested.")
    distances = result._distances.tolist()
    smaller = result._by_size[: result._by_size.index(named)]
    closest = min(smaller, key=distances.__getitem__, default=named)
    if closest != named and distances[closest] < max(_TOLERANCE, distances[named]):
        there = f"{faithfulness[closest]:z.2f} at {_size(result, closest, has_total=False)}"
        sentences.append(f"It is already {there}, but does not stay there.")
    beyond = -faithfulness if result.invert else faithfulness - 1
    peak = int(beyond.argmax())
    if beyond[peak] > _TOLERANCE and peak == named:
        sentences.append(f"That overshoots {goal}.")
    elif beyond[peak] > _TOLERANCE:
        there = f"{faithfulness[peak]:.2f} at {_size(result, peak, has_total=False)}"
        sentences.append(f"It overshoots to {there}.")
    return " ".join(sentences)


def _heading(result: CircuitTest) -> Heading:
    question = f"How much of the {result.objective} does the circuit keep?"
    ablated = "Every edge outside the circuit"
    if result.invert:
        question = f"How much of the {result.objective} is left without the circuit?"
        ablated = "Every edge of the circuit"
    if result._is_difference:
        answer = f"The two differ in faithfulness by at most {result.faithfulness.abs().max():.2f}."
    else:
        answer = _finding(result)
    explanation = (
        f"{ablated} is ablated ({result.ablate} ablation). Faithfulness is the {result.objective} "
        "that is left, scaled so that it is 0 with no edges and 1 with all. Above 1 it overshoots "
        "the whole model, which is no better than falling short."
    )
    if result.cmd is not None:
        answer += f" The CMD is {result.cmd:.3f}."
        explanation += " The CMD is the area between the curve and 1, so lower is better."
    return Heading(question, answer, "faithfulness", explanation, first_row(result))


def _size_axis(result: CircuitTest) -> tuple[list[float], Axis, str]:
    """Return each size's place on a logarithmic axis, that axis, and its title."""
    title = "edges ablated" if result.invert else "edges kept"
    if result.n_edges is None:  # The results of a mean or a difference disagree on their counts.
        places = [math.log10(max(fraction, 1e-4)) for fraction in result.fractions]
        ticks = [(float(k), f"{100 * 10.0**k:g}%") for k in range(math.floor(min(places)), 1)]
        return places, (ticks[0][0] - 0.2, 0.1, ticks), title
    # No edges have no logarithm, so they stand a little to the left of one edge.
    places = [math.log10(max(count, 0.4)) for count in result.n_edges]
    end = math.log10(max(result.total_edges or 1, *result.n_edges))
    powers = range(max(0, math.floor(min(places))), math.floor(end) + 1)
    ticks = [(float(k), f"{10**k:,}") for k in powers]
    if 0 in result.n_edges:
        ticks.insert(0, (min(places), "0"))
    if result.total_edges is not None:
        title += f", of {result.total_edges:,}"
    return places, (ticks[0][0] - 0.2, end + 0.1, ticks), title


def _curve(result: CircuitTest) -> list[Panel]:
    """Plot faithfulness against the logarithm of the number of edges."""
    sizes, across, axis = _size_axis(result)
    points = list(zip(sizes, result.faithfulness.tolist(), strict=True))
    errors = result._faithfulness_error
    half_widths = [0.0] * len(points) if errors is None else errors.tolist()

    if result._is_difference:
        level, name = 0, "no difference"
    else:
        level, name = 1, "whole model"
    lines = [Line(points=((across[0], level), (across[1], level)), kind=name, weight=-0.1)]
    lines.append(Line(points=tuple(sorted(points)), kind="circuit", weight=0.4))
    if result.control is not None:
        controls = sorted(zip(sizes, result.control.tolist(), strict=True))
        # A single size has no line to draw, so it gets a thick dot.
        weight = -0.3 if len(controls) > 1 else 1.0
        lines.append(Line((*controls, controls[-1]), "random circuit", weight))
    for k, ((x, y), half_width) in enumerate(zip(points, half_widths, strict=True)):
        ends = (x, y - half_width), (x, y + half_width)
        weight = 0.2 if half_width else 1.0  # An interval of no width is drawn as a thick dot.
        kind = "95% interval" if half_width else "circuit"
        lines.append(Line(ends, kind, weight, _size(result, k), value=y))

    heights = [y for line in lines for _, y in line.points]
    low, high = min(0, *heights) - 0.05, max(heights) + 0.05
    step = 0.25 * math.ceil((high - low) / 2)
    ticks = [step * k for k in range(math.ceil(low / step), math.floor(high / step) + 1)]
    up = low, high, [(tick, f"{tick:g}") for tick in ticks]
    title = f"Faithfulness under {result.ablate} ablation"
    note = "Dead ends, which are edges of a node that receives or sends nothing, are not counted."
    return [Diagram(title, lines, across, up, ("faithfulness", axis), note)]


LAYOUT = Layout(_heading, {"curve": _curve})
