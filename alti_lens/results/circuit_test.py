"""The result of `al.evaluate_circuit`."""

import math
from dataclasses import dataclass
from typing import Any

from jaxtyping import Float
from torch import Tensor

from ..equations.circuits import area
from ..views.panels import Diagram, Heading, Line, Panel
from .base import Result, axes
from .intervals import with_bounds
from .objectives import Explains

MIB_FRACTIONS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CircuitTest(Result):
    """How much of the objective each size of a circuit keeps: 0 with no edges, and 1 with all.

    >>> pair = "The keys", "The key", " are", " is"
    >>> al.evaluate_circuit(al.load("gpt2"), ["MLP0"], *pair).faithfulness.shape
    torch.Size([1])
    """

    faithfulness: Float[Tensor, " size"]  # (values - empty) / (whole - empty)
    values: Float[Tensor, " size"]  # The mean objective of each circuit.
    whole: Float[Tensor, ""]
    empty: Float[Tensor, ""]
    fractions: tuple[float, ...]
    n_edges: tuple[int, ...]  # Without those of a head or MLP that no edge reaches.
    ablate: str
    objective: str
    at: str | None = None  # Where the objective was read, if not at the logits.
    n_rows: int
    _prompt: str
    _signed: Float[Tensor, " size"] | None = None  # The faithfulness by signed score.
    _faithfulness_error: Tensor | None = None

    _ALIGNED = ("fractions",)
    _KIND = "circuit_test"
    _TABLE = "faithfulness"
    _VIEWS = ("curve",)
    _AXES = axes(faithfulness="fraction", values="fraction")

    @property
    def cmd(self) -> float | None:
        """MIB's circuit-model distance: the area between the curve and 1. Lower is better.

        Like the other areas, it is None unless the fractions are MIB's.

        >>> pair = "The keys", "The key", " are", " is"
        >>> al.evaluate_circuit(al.load("gpt2"), ["MLP0"], *pair).cmd is None
        True
        """
        return area(self.fractions, (1 - self.faithfulness).abs()) if self._has_areas else None

    @property
    def cpr(self) -> float | None:
        """MIB's performance ratio: the area under the curve of edges ranked by signed score.

        >>> pair = "The keys", "The key", " are", " is"
        >>> al.evaluate_circuit(al.load("gpt2"), ["MLP0"], *pair).cpr is None
        True
        """
        return (
            area(self.fractions, self._signed)
            if self._has_areas and self._signed is not None
            else None
        )

    @property
    def log_area(self) -> float | None:
        """The mean distance from 1 over the logarithm of the size, where small circuits count.

        >>> pair = "The keys", "The key", " are", " is"
        >>> al.evaluate_circuit(al.load("gpt2"), ["MLP0"], *pair).log_area is None
        True
        """
        if not self._has_areas:
            return None
        logs = [math.log(fraction) for fraction in self.fractions]
        return area(logs, (1 - self.faithfulness).abs()) / (logs[-1] - logs[0])

    @property
    def _has_areas(self) -> bool:
        return self.fractions == MIB_FRACTIONS and not self._is_difference

    def intervals(self) -> Any:
        """Give 95% intervals of the faithfulness, over the prompts.

        Returns:
            The table of `to_frame`, with the columns `low` and `high`.

        >>> pair = ["The keys", "The dogs"], ["The key", "The dog"], " are", " is"
        >>> list(al.evaluate_circuit(al.load("gpt2"), ["MLP0"], *pair).intervals())
        ['fraction', 'score', 'low', 'high']
        """
        return with_bounds(self.to_frame(), self._faithfulness_error)

    def _axis_names(self, axis: str) -> list[Any] | None:
        return list(self.fractions)

    @property
    def _explains(self) -> Explains:
        return Explains(self.objective, self.at)

    def _heading(self) -> Heading:
        sizes = sorted(zip(self.n_edges, self.faithfulness.tolist(), strict=True))
        count, kept = next((size for size in sizes if size[1] >= 0.9), sizes[-1])
        answer = f"{count:,} edges keep {kept:.0%} of it, on {self.n_rows} prompt(s)."
        answer += "" if self.cmd is None else f" The CMD is {self.cmd:.3f}."
        question = f"How much of the {self.objective} does the circuit keep?"
        return Heading(
            question, answer, self._prompt, "faithfulness, 0 with no edges and 1 with all"
        )

    def _view_curve(self) -> list[Panel]:
        sizes = [math.log10(max(fraction, 1e-4)) for fraction in self.fractions]
        points = list(zip(sizes, self.faithfulness.tolist(), strict=True))
        errors = self._faithfulness_error
        halves = [0.0] * len(points) if errors is None else errors.tolist()
        left = min(sizes) - 0.2
        lines = [Line(points=((left, 1), (0, 1)), kind="whole model", weight=-0.1)]
        lines.append(Line(points=tuple(sorted(points)), kind="circuit", weight=0.4))
        for (x, y), half, fraction in zip(points, halves, self.fractions, strict=True):
            ends, label = ((x, y - half), (x, y + half)), f"{100 * fraction:.3g}% of the edges"
            lines.append(
                Line(
                    points=ends,
                    kind="95% interval",
                    weight=0.8 * (not half) + 0.2,
                    label=label,
                    value=y,
                )
            )
        heights = [y for line in lines for _, y in line.points]
        low, high = min(0, *heights) - 0.05, max(heights) + 0.05
        step = 0.25 * math.ceil((high - low) / 2)
        marks = [step * k for k in range(math.ceil(low / step), math.floor(high / step) + 1)]
        return [
            Diagram(
                title=f"Faithfulness under {self.ablate} ablation",
                lines=lines,
                across=(
                    left,
                    0.1,
                    [(k, f"{100 * 10.0**k:g}%") for k in range(math.ceil(min(sizes) - 1e-6), 1)],
                ),
                up=(low, high, [(mark, f"{mark:g}") for mark in marks]),
                axes=("faithfulness", "edges kept"),
            )
        ]
