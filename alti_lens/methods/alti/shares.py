"""ALTI's contribution matrices, and their rollout."""

import math
from collections.abc import Sequence
from itertools import starmap

import torch
from jaxtyping import Float
from torch import Tensor

from ...equations.contributions import kept_share
from ...equations.rollout import route
from ...errors import AltiError
from ...kernels.triangular import product
from ...request import memory, questions
from ...request.memory import Kept
from ...request.request import Request, cpu_copy, cut, in_order
from ...results import AltiResult
from ...results.edits import ByHook
from ...results.grouping import zero_first
from ...text.positions import ModelInputs, Row
from ...trace import Step
from ...trace.steps import AttentionStep, EditStep


def explain(request: Request, rows: Sequence[Row], every_layer: bool) -> list[AltiResult]:
    if request.host.kind == "encoder-decoder":
        raise AltiError(
            f"{request.host.name} is an encoder-decoder, which has a source and a target. Use "
            "al.alti_plus(model, source, target); its result has every layer's matrices too."
        )
    request = request.for_shares()
    kept, layers = Kept(3, 1), request.host.n_layers
    if every_layer:
        kept = Kept(1 + layers * (len(rows) > 1), layers, ('keep="rollout"', kept))
    results = {}
    for group, model_inputs in request.batches([{request.last: row} for row in rows], kept):
        found = _Matrices(request, model_inputs, every_layer)
        request.capture(model_inputs, found.add)
        found.finish()
        for b, k in enumerate(group):
            results[k] = _result(request, rows[k], found, b, model_inputs[request.last].real(b))
    return in_order(results)


def rolled_out(request: Request, rows: Sequence[Row]) -> list[Float[Tensor, "dest src"]]:
    """Give each row's rollout over the layers below the call's place, or over all."""
    if (stop := request.attended) == request.host.n_layers:
        return [mix.rollout() for mix in explain(request, rows, every_layer=False)]
    return [
        mix.rollout(0, stop)
        if stop
        else torch.eye(len(mix.scores), dtype=torch.float32, device="cpu")
        for mix in explain(request, rows, True)
    ]


class _Matrices:
    """Collects every layer's matrix from a run's steps, or else only their rollout."""

    def __init__(self, request: Request, model_inputs: ModelInputs, every_layer: bool) -> None:
        self.request, self.model_inputs, self.every_layer = request, model_inputs, every_layer
        batch, size = model_inputs[request.last].ids.shape
        shape = batch, request.host.n_layers if every_layer else 1, size, size
        # Each copy to the host would stop the device.
        has_room = memory.is_ample(request.host.device, 4 * math.prod(shape))
        device = request.host.device if has_room else torch.device("cpu")
        self.kept = torch.empty(shape, dtype=torch.float32, device=device)
        self.own_shares: list[Float[Tensor, "batch dest"]] = []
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
        self.edit_shares = {other: u * share for other, u in self.edit_shares.items()}
        self.edit_shares[name] = self.edit_shares.get(name, 0) + 1 - share
        self.passed = share if self.passed is None else self.passed * share

    def _add_attention(self, step: AttentionStep) -> None:
        matrix, rollout = self.request.matrix(step, self.model_inputs), self.request.rollout
        self.own_shares.append(matrix.diagonal(dim1=-2, dim2=-1).clone())
        for name, share in self.edit_shares.items():
            mixed = rollout.for_shares(matrix) @ share[..., None].to(matrix)
            self.edit_shares[name] = mixed[..., 0]
        if not self.every_layer:
            matrix = rollout.for_shares(matrix)
        if self.passed is not None:
            matrix, self.passed = matrix * self.passed[:, None].to(matrix), None
        if self.every_layer:
            self.kept[:, step.layer] = matrix
        else:
            self.kept = (product(matrix, self.kept[:, 0]) if step.layer else matrix)[:, None]

    def finish(self) -> None:
        """Fold the edits after the last layer into its matrix."""
        if self.passed is not None:
            self.kept[:, -1] *= self.passed[..., None].to(self.kept)


def _result(
    request: Request, row: Row, found: _Matrices, b: int, real: slice | list[int]
) -> AltiResult:
    """Return the result for row `b` of a batch, whose real columns are `real`."""
    matrices, pools = cut(found.kept[b], real, real), request.host.pools(None)
    pos = questions.place(request, row, -1)
    read = slice(None) if pools else slice(pos, pos + 1)
    own_shares = None
    if found.every_layer:
        own_shares = torch.stack([layer[b, real].cpu() for layer in found.own_shares])
        layers = zip(reversed(matrices.unbind()), reversed(own_shares.unbind()), strict=True)
        from_top = starmap(request.rollout.for_shares, layers)
        scores = route(next(from_top)[read].mean(0), from_top)
    else:
        scores = matrices[0, read].mean(0)
    edits = {name: cpu_copy(u[b, real][read].mean()) for name, u in found.edit_shares.items()}
    return AltiResult(
        layers=matrices if found.every_layer else None,
        scores=zero_first(scores) if request.has_sink else scores,
        pos=None if pools else pos,
        edits=ByHook(edits),
        _sink=scores[0].clone() if request.has_sink else None,
        _rollout=None if found.every_layer else matrices[0],
        _own_shares=own_shares if edits else None,
        **request.about(row),
    )
