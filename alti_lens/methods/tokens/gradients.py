"""Scores from the gradient at the tokens' embeddings."""

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from ...request.questions import Question
from ...request.readings import batches, path_points, values
from ...request.request import Request
from ...text.positions import Padded
from ...trace import Stream

Embeddings = Float[Tensor, "src d_model"]


def norm(request: Request, asked: Sequence[Question]) -> list[Tensor]:
    return [slope.abs().sum(-1) for slope, _ in _path(request, asked, [(1.0, 1.0)])]


def times_input(request: Request, asked: Sequence[Question]) -> list[Tensor]:
    return [(slope * moved).sum(-1) for slope, moved in _path(request, asked, [(1.0, 1.0)], False)]


def integrated(request: Request, asked: Sequence[Question], signed: bool) -> list[Tensor]:
    parts = (slope * moved for slope, moved in _path(request, asked, path_points(request.steps)))
    return [(part if signed else part.abs()).sum(-1) for part in parts]


def _path(
    request: Request,
    asked: Sequence[Question],
    points: list[tuple[float, float]],
    from_mask: bool = True,
) -> Iterator[tuple[Embeddings, Embeddings]]:
    """Give the weighted gradients at points on the line from a blank input to each, and
    that line.
    """
    # A few at a time: each result is as large as its embeddings.
    for start in range(0, len(asked), 512):
        chunk = asked[start : start + 512]
        trials = [(k, *point) for k in range(len(chunk)) for point in points]
        slopes: dict[int, Tensor] = {}
        moves: dict[int, Tensor] = {}
        for group, feed, chosen in batches(
            request, [chunk[k] for k, *_ in trials], "differentiating"
        ):
            padded = feed[request.last]
            owners, at, sizes = zip(*(trials[k] for k in group), strict=True)
            slope, moved = _gradients(request, padded, chosen, at, from_mask)
            for b, k in enumerate(owners):
                slopes[k] = slopes.get(k, 0) + sizes[b] * slope[b, padded.real(b)]
                moves[k] = moved[b, padded.real(b)]
        yield from ((slopes[k], moves[k]) for k in range(len(chunk)))


@torch.inference_mode(False)
@torch.enable_grad()
def _gradients(
    request: Request,
    padded: Padded,
    asked: Sequence[Question],
    at: Sequence[float],
    from_mask: bool,
) -> tuple[Stream, Stream]:
    mask_id = request.vocabulary.special_id("mask") if request.host.kind == "encoder" else None
    moved = point = torch.empty(0, device="cpu")

    def move(embedded: Stream) -> Stream:
        nonlocal moved, point
        moved = embedded = embedded.detach()
        # An encoder's blank input is masks between its special tokens; a decoder's is zero.
        if from_mask and mask_id is not None:
            moved = embedded - request.host.weight[mask_id].detach()
            moved[
                torch.isin(
                    padded.ids, torch.tensor([*request.vocabulary.special_ids], device="cpu")
                )
            ] = 0
        point = embedded - (1 - embedded.new_tensor(at))[:, None, None] * moved
        return point.requires_grad_().clone()  # Some models add their positions in place.

    total = values(request, {request.last: padded}, asked, embedding=move).sum()
    return torch.autograd.grad(total, point)[0].float().cpu(), moved.float().cpu()
