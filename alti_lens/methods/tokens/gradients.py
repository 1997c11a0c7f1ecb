"""Scores from the objective's gradient with respect to the tokens' embeddings.

1. Choose a baseline. An encoder's is the input with a mask token in place of each token that is
   not special. A decoder's is zero, as is that of gradient x input.
2. Take the gradient at the real input. For integrated gradients, average it over points on the
   line from the baseline to the real input.
3. Multiply it by the embedding minus the baseline, except for the gradient norm.
4. Reduce each token's vector to one score, by its sum or its L1 norm.

Integrated gradients are from Sundararajan, Taly and Yan (2017), "Axiomatic Attribution for Deep
Networks".
"""

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from ...host.adapters.base import TOKEN_EMBEDDING
from ...host.linear.rules import Rules
from ...host.linear.run import LinearisedRun
from ...request import memory, pulls, readings
from ...request.questions import Question
from ...request.request import Request
from ...text.positions import ModelInputs, Padded
from ...trace import Stream
from .terms import Terms

Embeddings = Float[Tensor, "src d_model"]
_AT_THE_INPUT = [(1.0, 1.0)]  # A path of one (fraction, weight) point, which is the real input.
_CHUNK = 512  # Questions whose gradients are held at once.


def norm(request: Request, asked: Sequence[Question]) -> Iterator[Terms]:
    """Yield the L1 norm of each token's gradient."""
    for gradient, _ in _along_path(request, asked, _AT_THE_INPUT):
        yield Terms(gradient, _l1_norm)


def times_input(request: Request, asked: Sequence[Question]) -> Iterator[Terms]:
    """Yield the dot product of each token's gradient and embedding."""
    for gradient, embedded in _along_path(request, asked, _AT_THE_INPUT, from_masks=False):
        yield Terms((gradient * embedded).sum(-1))


def integrated(request: Request, asked: Sequence[Question], steps: int) -> Iterator[Terms]:
    """Yield the L1 norm of each token's integrated gradients."""
    for gradient, difference in _along_path(request, asked, readings.path_points(steps)):
        yield Terms(gradient * difference, _l1_norm)


def integrated_signed(request: Request, asked: Sequence[Question], steps: int) -> Iterator[Terms]:
    """Return the sum of each token's integrated gradients."""
    return (Terms(terms.values.sum(-1)) for terms in integrated(request, asked, steps))


def _l1_norm(terms: Embeddings) -> Float[Tensor, " src"]:
    return terms.abs().sum(-1)


def _along_path(
    request: Request,
    asked: Sequence[Question],
    points: list[tuple[float, float]],
    from_masks: bool = True,
) -> Iterator[tuple[Embeddings, Embeddings]]:
    """Yield each question's gradient, summed over `points`, and its embeddings minus the baseline.

    A point is a fraction of the way from the baseline to the input, and its weight in the sum.
    """
    for start in range(0, len(asked), _CHUNK):
        yield from _of_chunk(request, asked[start : start + _CHUNK], points, from_masks)


def _of_chunk(
    request: Request, asked: Sequence[Question], points: list[tuple[float, float]], from_masks: bool
) -> list[tuple[Embeddings, Embeddings]]:
    trials = [(k, *point) for k in range(len(asked)) for point in points]
    owners, fractions, weights = zip(*trials, strict=True)
    totals: dict[int, Tensor] = {}
    differences: dict[int, Tensor] = {}
    of_batch: list[Stream] = []  # The latest batch's embeddings minus their baseline.

    def linearise(
        model_inputs: ModelInputs, batch: Sequence[Question], indices: Sequence[int]
    ) -> LinearisedRun:
        at = [fractions[index] for index in indices]
        run, difference = _run_at(request, model_inputs[request.last], batch, at, from_masks)
        of_batch[:] = [difference]
        return run

    def read(backward: pulls.Backward) -> None:
        padded = backward.model_inputs[request.last]
        gradient = backward.pulled.inputs[0].float().cpu()
        for b, index in backward.indices.items():
            k = owners[index]
            totals[k] = totals.get(k, 0) + weights[index] * gradient[b, padded.real(b)]
            differences[k] = of_batch[0][b, padded.real(b)]

    needs, repeated = memory.for_gradients(request.host), [asked[k] for k in owners]
    pulls.for_each(request, repeated, needs, linearise, read, variants=fractions)
    return [(totals[k], differences[k]) for k in range(len(asked))]


def _run_at(
    request: Request,
    padded: Padded,
    asked: Sequence[Question],
    fractions: Sequence[float],
    from_masks: bool,
) -> tuple[LinearisedRun, Stream]:
    """Run each row at its fraction of the path. Also return its input minus the baseline."""
    host, vocabulary = request.host, request.vocabulary
    mask_id = None
    if from_masks and host.kind == "encoder":
        mask_id = vocabulary.special_id("mask")
    differences: list[Stream] = []

    def move_along_path(embedded: Stream) -> Stream:
        difference = embedded
        if mask_id is not None:
            difference = embedded - host.weight[mask_id].detach()
            special_ids = padded.ids.new_tensor(list(vocabulary.special_ids))
            difference[torch.isin(padded.ids, special_ids)] = 0
        differences.append(difference)
        # In half precision, a point near the baseline would be lost to rounding.
        left_out = 1 - embedded.new_tensor(fractions, dtype=torch.float32)
        return embedded.float() - left_out[:, None, None] * difference

    model_inputs = {request.last: padded}
    run = readings.linearise(
        request, model_inputs, asked, Rules(), inputs=[TOKEN_EMBEDDING], start=move_along_path
    )
    return run, differences[0].float().cpu()
