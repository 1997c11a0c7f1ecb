"""ALTI: how much of each position's vector comes from each input token.

1. Run the model once. Write each attention step's output `y_i` as a sum of one part `T_ij` for
   each source position. The residual belongs to the position itself.
2. Score each part by its proximity to the output, `max(0, |y_i|_1 - |y_i - T_ij|_1)`, and scale
   each row to sum to 1. That is the layer's matrix (`equations/contributions.py`).
3. Multiply the layers' matrices. That is the rollout, and its row at the explained position holds
   the scores.

Ferrando, Gállego and Costa-jussà (2022), "Measuring the Mixing of Contextual Information in the
Transformer".
"""

import math
from collections.abc import Sequence
from itertools import starmap

import torch
from jaxtyping import Float
from torch import Tensor

from ...equations.contributions import kept_share
from ...equations.rollout import route
from ...errors import AltiError, advice
from ...kernels.triangular import product
from ...request import memory, questions
from ...request.memory import MemoryNeeds
from ...request.request import Request, cpu_copy, cut, in_order
from ...results import AltiResult
from ...results.edits import ByHook
from ...results.grouping import zero_first
from ...text.positions import ModelInputs, Row
from ...trace import Step
from ...trace.steps import AttentionStep, EditStep
from .. import registry


def explain(request: Request, rows: Sequence[Row], every_layer: bool) -> list[AltiResult]:
    """Return ALTI's result for each row, with every layer's matrix or with only the rollout."""
    if request.host.kind not in registry.FUNCTIONS["alti"].kinds:
        alti_plus = advice("al.alti_plus(model, source, target)", "--method alti-plus")
        raise AltiError(
            f"{request.host.name} is an encoder-decoder, which has a source and a target. Use "
            f"{alti_plus}; its result has every layer's matrices too."
        )
    request = request.for_shares()
    kept = MemoryNeeds(while_running=3, in_result=1)
    if every_layer:
        n_layers = request.host.n_layers
        # One row's result uses the run's own matrices. Those of several rows are copies.
        while_running = 1 + n_layers if len(rows) > 1 else 1
        kept = MemoryNeeds(while_running, in_result=n_layers, option=('keep="rollout"', kept))
    results = {}
    for group, model_inputs in request.batches([{request.last: row} for row in rows], kept):
        collected = _Matrices(request, model_inputs, every_layer)
        request.capture(model_inputs, collected.add)
        collected.finish()
        for b, k in enumerate(group):
            real = model_inputs[request.last].real(b)
            results[k] = _result(request, rows[k], collected, b, real)
    return in_order(results)


def rolled_out(request: Request, rows: Sequence[Row]) -> list[Float[Tensor, "dest src"]]:
    """Return each row's rollout over the attention layers that run before `at=`, or over all."""
    stop = request.n_attention_layers
    if stop == request.host.n_layers:
        return [result.rollout() for result in explain(request, rows, every_layer=False)]
    results = explain(request, rows, every_layer=True)
    if stop == 0:
        sizes = [len(result.scores) for result in results]
        return [torch.eye(size, dtype=torch.float32, device="cpu") for size in sizes]
    return [result.rollout(0, stop) for result in results]


class _Matrices:
    """Collects every layer's matrix from a run's steps, or else only their rollout."""

    def __init__(self, request: Request, model_inputs: ModelInputs, every_layer: bool) -> None:
        self.request, self.model_inputs, self.every_layer = request, model_inputs, every_layer
        batch, size = model_inputs[request.last].ids.shape
        n_matrices = request.host.n_layers if every_layer else 1
        shape = batch, n_matrices, size, size
        # The matrices stay on the device if they fit, since each copy to the CPU would stall it.
        has_room = memory.is_ample(request.host.device, 4 * math.prod(shape))
        device = request.host.device if has_room else torch.device("cpu")
        self.kept = torch.empty(shape, dtype=torch.float32, device=device)
        # Each layer's diagonal, before any edit is folded into the matrix.
        self.own_shares: list[Float[Tensor, "batch dest"]] = []
        # By hook name, the share of each position that comes from that hook's edit.
        self.edit_shares: dict[str, Float[Tensor, "batch dest"]] = {}
        # The share of each position that edits have let pass since the last matrix.
        self.passed: Float[Tensor, "batch dest"] | None = None

    def add(self, step: Step) -> None:
        if isinstance(step, EditStep):
            self._add_edit(step)
        elif isinstance(step, AttentionStep):
            self._add_attention(step)

    def _add_edit(self, step: EditStep) -> None:
        share, name = kept_share(step, self.request.measure), step.edit.name
        self.edit_shares = {hook: earlier * share for hook, earlier in self.edit_shares.items()}
        self.edit_shares[name] = self.edit_shares.get(name, 0) + 1 - share
        if self.passed is not None:
            share = self.passed * share
        self.passed = share

    def _add_attention(self, step: AttentionStep) -> None:
        matrix, rollout = self.request.matrix(step, self.model_inputs), self.request.rollout
        self.own_shares.append(matrix.diagonal(dim1=-2, dim2=-1).clone())
        for name, share in self.edit_shares.items():
            mixed = rollout.for_shares(matrix) @ share[..., None].to(matrix)
            self.edit_shares[name] = mixed[..., 0]
        if not self.every_layer:
            matrix = rollout.for_shares(matrix)
        if self.passed is not None:
            matrix = matrix * self.passed[:, None].to(matrix)
            self.passed = None
        if self.every_layer:
            self.kept[:, step.layer] = matrix
        elif step.layer == 0:
            self.kept = matrix[:, None]
        else:
            self.kept = product(matrix, self.kept[:, 0])[:, None]

    def finish(self) -> None:
        """Fold the edits after the last layer into its matrix."""
        if self.passed is not None:
            self.kept[:, -1] *= self.passed[..., None].to(self.kept)


def _result(
    request: Request, row: Row, collected: _Matrices, b: int, real: slice | list[int]
) -> AltiResult:
    """Return the result for row `b` of a batch, whose columns without padding are `real`."""
    matrices = cut(collected.kept[b], real, real)
    pos = questions.find_position(request, row, -1)
    pools = request.host.pools(None)
    explained = slice(None) if pools else slice(pos, pos + 1)
    edits = {
        name: cpu_copy(share[b, real][explained].mean())
        for name, share in collected.edit_shares.items()
    }

    layers = rollout = own_shares = None
    if collected.every_layer:
        layers = matrices
        diagonals = torch.stack([layer[b, real].cpu() for layer in collected.own_shares])
        if edits:
            own_shares = diagonals  # Without edits, the matrices' own diagonals are the same.
        pairs = zip(reversed(layers.unbind()), reversed(diagonals.unbind()), strict=True)
        from_top = starmap(request.rollout.for_shares, pairs)
        scores = route(next(from_top)[explained].mean(0), from_top)
    else:
        rollout = matrices[0]
        scores = rollout[explained].mean(0)

    sink = None
    if request.has_sink:
        sink = scores[0].clone()
        scores = zero_first(scores)
    return AltiResult(
        layers=layers,
        scores=scores,
        pos=None if pools else pos,
        edits=ByHook(edits),
        _sink=sink,
        _rollout=rollout,
        _own_shares=own_shares,
        **request.about(row),
    )
