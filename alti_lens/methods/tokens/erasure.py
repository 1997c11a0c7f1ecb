"""Scores from what the model loses when a token is gone."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ...request.questions import Question
from ...request.readings import batches, comparable, objective, read
from ...request.request import Request
from ...text.positions import Padded
from ...trace import Stream


@torch.no_grad()
def erasure(request: Request, asked: Sequence[Question], zero: bool) -> list[Tensor]:
    """Give the probability lost when attention cannot see a token; or the logit, when it is `zero`.

    With a metric, or outputs that share no softmax, it is that value that is lost.
    """
    trials = [(q, pos) for q in asked for pos in (None, *range(len(q.row.shown)))]
    values = torch.empty(len(trials), device="cpu")
    for group, feed, chosen in batches(request, [question for question, _ in trials], "erasing"):
        gone = [trials[k][1] for k in group]
        if zero:
            outputs = read(
                request, feed, chosen, embedding=partial(_zeroed, feed[request.last], gone)
            )
            outputs = comparable(request, outputs, chosen)
        else:
            # Attention has to see something, so a token that is all there is to see stays.
            last = [q.goal.pos if request.host.causal else len(q.row.shown) - 1 for q in chosen]
            unseen = [pos if others else None for pos, others in zip(gone, last, strict=True)]
            outputs = read(request, feed, chosen, unseen=unseen)
            if not chosen[0].goal.metric and request.competes:
                outputs = outputs.softmax(-1)
        values[group] = objective(request, outputs, chosen).cpu()
    return [part[0] - part[1:] for part in values.split([len(q.row.shown) + 1 for q in asked])]


def _zeroed(padded: Padded, gone: Sequence[int | None], embedded: Stream) -> Stream:
    return embedded.masked_fill(padded.marks(gone)[..., None].to(embedded.device), 0)
