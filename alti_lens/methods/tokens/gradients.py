"""Scores from the plain gradient at the tokens' embeddings.

Integrated gradients (Sundararajan et al. 2017) average that gradient along the line from a blank
input to the real one. An encoder's blank input is masks between its special tokens, and a decoder's
is zero.
"""

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from ...host.adapters.base import TOKEN_EMBEDDING
from ...host.linear.rules import Rules
from ...request import memory, readings
from ...request.questions import Question
from ...request.request import Request
from ...text.positions import Padded
from ...trace import Stream
from .terms import Terms

Embeddings = Float[Tensor, "src d_model"]
_AT_THE_INPUT = [(1.0, 1.0)]  # As a path: the one point at its end, with all the weight.
_CHUNK = 512  # Questions whose gradients are held at once.


def norm(request: Request, asked: Sequence[Question]) -> Iterator[Terms]:
    for gradient, _ in _along_path(request, asked, _AT_THE_INPUT):
        yield Terms(gradient, _l1_norm)


def times_input(request: Request, asked: Sequence[Question]) -> Iterator[Terms]:
    for gradient, embedded in _along_path(request, asked, _AT_THE_INPUT, from_masks=False):
        yield Terms((gradient * embedded).sum(-1))


def integrated(request: Request, asked: Sequence[Question], steps: int) -> Iterator[Terms]:
    for gradient, line in _along_path(request, asked, readings.path_points(steps)):
        yield Terms(gradient * line, _l1_norm)


def integrated_signed(request: Request, asked: Sequence[Question], steps: int) -> Iterator[Terms]:
    return (Terms(terms.values.sum(-1)) for terms in integrated(request, asked, steps))


def _l1_norm(terms: Embeddings) -> Float[Tensor, " src"]:
    return terms.abs().sum(-1)


def _along_path(
    request: Request,
    asked: Sequence[Question],
    points: list[tuple[float, float]],
    from_masks: bool = True,
) -> Iterator[tuple[Embeddings, Embeddings]]:
    """Yield the weighted gradient at points of the line from a blank input, and that line."""
    needs = memory.for_gradients(request.host)
    for start in range(0, len(asked), _CHUNK):
        chunk = asked[start : start + _CHUNK]
        trials = [(k, *point) for k in range(len(chunk)) for point in points]
        repeated = [chunk[k] for k, *_ in trials]
        totals: dict[int, Tensor] = {}
        lines: dict[int, Tensor] = {}
        for group, model_inputs, batch in readings.batches(
            request, repeated, "differentiating", needs
        ):
            padded = model_inputs[request.last]
            owners, fractions, weights = zip(*(trials[k] for k in group), strict=True)
            gradient, line = _gradients(request, padded, batch, fractions, from_masks)
            for b, k in enumerate(owners):
                totals[k] = totals.get(k, 0) + weights[b] * gradient[b, padded.real(b)]
                lines[k] = line[b, padded.real(b)]
        yield from ((totals[k], lines[k]) for k in range(len(chunk)))


def _gradients(
    request: Request,
    padded: Padded,
    asked: Sequence[Question],
    fractions: Sequence[float],
    from_masks: bool,
) -> tuple[Stream, Stream]:
    """Return each row's gradient at a fraction of its line, and that line."""
    host, vocabulary = request.host, request.vocabulary
    mask_id = vocabulary.special_id("mask") if from_masks and host.kind == "encoder" else None
    lines: list[Stream] = []

    def move(embedded: Stream) -> Stream:
        line = embedded
        if mask_id is not None:
            line = embedded - host.weight[mask_id].detach()
            line[torch.isin(padded.ids, padded.ids.new_tensor([*vocabulary.special_ids]))] = 0
        lines.append(line)
        # In half precision, a point near the blank input would be lost to rounding.
        left_out = 1 - embedded.new_tensor(fractions, dtype=torch.float32)
        return embedded.float() - left_out[:, None, None] * line

    model_inputs = {request.last: padded}
    run = readings.linearise(
        request, model_inputs, asked, Rules(), inputs=[TOKEN_EMBEDDING], start=move
    )
    (gradient,) = run.pull(readings.objective(request, run.output, asked).direction).inputs
    return gradient.float().cpu(), lines[0].float().cpu()
