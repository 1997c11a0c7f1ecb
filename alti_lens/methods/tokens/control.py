"""Random scores, which show what a method gains over chance."""

from collections.abc import Iterator, Sequence

import torch

from ...request.questions import Question
from ...request.request import Request
from .terms import Terms


def random(request: Request, asked: Sequence[Question], seed: int) -> Iterator[Terms]:
    """Yield a uniform random score from 0 to 1 for each token."""
    generator = torch.Generator().manual_seed(seed)
    for question in asked:
        size = len(question.row.shown)
        yield Terms(torch.rand(size, generator=generator, dtype=torch.float32, device="cpu"))
