"""The result of `al.evaluate_circuit`."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jaxtyping import Float
from torch import Tensor

from ..equations.circuits import area
from ..errors import AltiError
from .base import Result, axes
from .intervals import with_bounds
from .objectives import ObjectiveLabel

if TYPE_CHECKING:
    from pandas import DataFrame

MIB_FRACTIONS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CircuitTest(Result):
    """A circuit's faithfulness at each size: 0 with no edges, and 1 with all edges.

    With `invert`, it is the faithfulness of everything but the circuit. A necessary circuit then
    has a value near 0.

    >>> pair = "The keys", "The key", " are", " is"
    >>> al.evaluate_circuit(al.load("gpt2"), ["MLP0"], *pair).faithfulness.shape
    torch.Size([1])
    """

    faithfulness: Float[Tensor, " size"]  # (values - empty) / (whole - empty)
    values: Float[Tensor, " size"]  # The mean objective of each circuit.
    whole: Float[Tensor, ""]  # The mean objective with all edges.
    empty: Float[Tensor, ""]  # The mean objective with no edges.
    control: Float[Tensor, " size"] | None = None  # The faithfulness of random circuits.
    fractions: tuple[float, ...]
    # Of a ranking's top edges, dead ends do not count. An edge counts once for each of its places.
    n_edges: tuple[int, ...] | None
    total_edges: int | None = None  # How many the model has. None if the file did not record it.
    places: tuple[str, ...] = ()  # The positions or spans of the edges, if they have any.
    invert: bool = False
    ablate: str
    objective: str
    at: str | None = None  # Where the objective was read, if not at the logits.
    n_rows: int | None  # None in a mean or difference of results that disagree on it.
    # The first clean prompt, with its corrupted twin and its answers as in `Circuit`.
    _prompt: str
    _corrupted: str | None = None
    _answer: str | None = None
    _incorrect: str | None = None
    _signed: Float[Tensor, " size"] | None = None  # The faithfulness if signed scores rank edges.
    _faithfulness_error: Tensor | None = None
    # Each row's objective with all edges, with none, and at each size.
    _objective_rows: Float[Tensor, "run row"] | None = None

    _ALIGNED = ("fractions", "invert")
    _KIND = "circuit_test"
    _TABLE = "faithfulness"
    _AXES = axes(faithfulness="fraction", values="fraction", control="fraction")

    @property
    def cmd(self) -> float | None:
        """MIB's circuit-model distance: the area between the curve and 1. Lower is better.

        Like the other areas, it is None unless the test is MIB's: of sufficiency, at MIB's
        fractions, and without positions.
        """
        if not self._has_areas:
            return None
        return area(self.fractions, (1 - self.faithfulness).abs())

    @property
    def cpr(self) -> float | None:
        """MIB's performance ratio: the area under the curve of edges ranked by signed score."""
        if not self._has_areas or self._signed is None:
            return None
        return area(self.fractions, self._signed)

    @property
    def log_area(self) -> float | None:
        """The curve's mean distance from 1 on a log scale of size, so small circuits count too."""
        if not self._has_areas:
            return None
        logs = [math.log(fraction) for fraction in self.fractions]
        return area(logs, (1 - self.faithfulness).abs()) / (logs[-1] - logs[0])

    @property
    def _has_areas(self) -> bool:
        is_mibs = self.fractions == MIB_FRACTIONS and not self.invert and not self.places
        return is_mibs and not self._is_difference

    def enough(self, tolerance: float = 0.1) -> int | None:
        """Find the smallest size from which on the faithfulness stays near its goal.

        The goal is 1, or 0 with `invert`. A curve that overshoots it, or that only passes through
        it, has not reached it.

        Args:
            tolerance: how far from the goal the faithfulness may lie.

        Returns:
            An index into `faithfulness` and `n_edges`. None if the largest size misses the goal.

        Raises:
            AltiError: for a difference of two tests, which has no goal.

        >>> pair = "The keys", "The key", " are", " is"
        >>> al.evaluate_circuit(al.load("gpt2"), ["MLP0"], *pair).enough(tolerance=10)
        0
        """
        if self._is_difference:
            raise AltiError("A difference of tests has no goal. Call enough() on each test.")
        is_near = (self._distances <= tolerance).tolist()
        reached = None
        for index in reversed(self._by_size):
            if not is_near[index]:
                break
            reached = index
        return reached

    @property
    def _goal(self) -> int:
        return 0 if self.invert else 1

    @property
    def _distances(self) -> Float[Tensor, " size"]:
        return (self.faithfulness - self._goal).abs()

    @property
    def _by_size(self) -> list[int]:
        """The indices of the sizes, smallest first."""
        return sorted(range(len(self.fractions)), key=self.fractions.__getitem__)

    def intervals(self) -> "DataFrame":
        """Return 95% confidence intervals of the faithfulness, over the prompts.

        Returns:
            The table of `to_frame`, with the columns `low` and `high`.

        >>> pair = ["The keys", "The dogs"], ["The key", "The dog"], " are", " is"
        >>> list(al.evaluate_circuit(al.load("gpt2"), ["MLP0"], *pair).intervals())
        ['fraction', 'score', 'low', 'high']
        """
        return with_bounds(self.to_frame(), self._faithfulness_error)

    def _axis_names(self, axis: str) -> list[float]:
        return list(self.fractions)

    @property
    def _explains(self) -> ObjectiveLabel:
        return ObjectiveLabel(self.objective, self.at)
