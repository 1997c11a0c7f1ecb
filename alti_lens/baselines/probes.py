"""Scores from the model's answers to changed inputs: gradients and erasure."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy
import torch
from jaxtyping import Float
from torch import Tensor

from ..calls.call import Call
from ..host import outputs
from ..text.inputs import Row
from ..trace import Stream

Embeddings = Float[Tensor, "src d_model"]


@dataclass(frozen=True)
class Case:
    """One logit, or the difference of two. `pos` is a place in `row.ids`."""

    row: Row
    pos: int
    answer: int
    incorrect: int | None = None

    @property
    def shown(self) -> list[int]:
        return [k for k in range(len(self.row.ids)) if k not in self.row.hidden]


def batches(call: Call, rows: Sequence[Row], doing: str) -> Iterator[list[int]]:
    """A user's hooks may index rows, so with hooks each row runs alone."""
    lengths = [len(row.ids) for row in rows]
    groups = [[k] for k in range(len(rows))] if call.as_given else call.group(lengths)
    with call.bar(len(rows), doing, len(groups) > 1) as bar:
        for group in groups:
            yield group
            bar.update(len(group))


@torch.no_grad()
def predictions(call: Call, rows: Sequence[Row], positions: Sequence[int]) -> list[list[int]]:
    """Each row's likeliest answer and its runner-up."""
    found: dict[int, list[int]] = {}
    for group in batches(call, rows, "predicting"):
        values = outputs.logits(call.host, [rows[k] for k in group], [positions[k] for k in group])
        found |= dict(zip(group, values.topk(min(2, values.shape[1]))[1].tolist(), strict=True))
    return [found[k] for k in range(len(rows))]


def gradient_norm(call: Call, cases: Sequence[Case]) -> list[Tensor]:
    return [slope.abs().sum(-1) for slope, _ in _path(call, cases, [1.0], [1.0])]


def gradient_x_input(call: Call, cases: Sequence[Case]) -> list[Tensor]:
    return [(slope * moved).sum(-1) for slope, moved in _path(call, cases, [1.0], [1.0], False)]


def integrated_gradients(
    call: Call, cases: Sequence[Case], steps: int, signed: bool
) -> list[Tensor]:
    nodes, weights = numpy.polynomial.legendre.leggauss(steps)
    found = _path(call, cases, ((nodes + 1) / 2).tolist(), (weights / 2).tolist())
    parts = (slope * moved for slope, moved in found)
    return [(part if signed else part.abs()).sum(-1) for part in parts]


@torch.no_grad()
def erasure(call: Call, cases: Sequence[Case], zero: bool) -> list[Tensor]:
    """The probability lost when attention cannot see a token; or the logit, when it is `zero`."""
    trials = [(case, k) for case in cases for k in (None, *case.shown)]
    values = torch.empty(len(trials))

    def erase(places: Sequence[int | None], embedded: Stream) -> Stream:
        embedded = embedded.clone()
        for line, place in zip(embedded, places, strict=True):
            if place is not None:
                line[place] = 0
        return embedded

    for group in batches(call, [case.row for case, _ in trials], "erasing"):
        chosen, places = zip(*(trials[k] for k in group), strict=True)
        if zero:
            found = logits(call, chosen, edit=partial(erase, places))
        else:
            # Attention has to see something, so a token that is all there is to see stays.
            alone = [c.shown[0] == (c.pos if call.host.causal else c.shown[-1]) for c in chosen]
            unseen = [None if stays else k for k, stays in zip(places, alone, strict=True)]
            found = logits(call, chosen, unseen=unseen).softmax(-1)
        values[group] = contrast(found, chosen).cpu()
    return [part[0] - part[1:] for part in values.split([len(c.shown) + 1 for c in cases])]


def logits(call: Call, cases: Sequence[Case], **change: Any) -> Float[Tensor, "batch d_vocab"]:
    return outputs.logits(call.host, [c.row for c in cases], [c.pos for c in cases], **change)


def contrast(values: Float[Tensor, "batch d_vocab"], cases: Sequence[Case]) -> Tensor:
    answers = values[range(len(cases)), [case.answer for case in cases]]
    others = values[range(len(cases)), [case.incorrect or 0 for case in cases]]
    return answers - others * values.new_tensor([c.incorrect is not None for c in cases])


def _path(
    call: Call,
    cases: Sequence[Case],
    nodes: list[float],
    weights: list[float],
    from_mask: bool = True,
) -> Iterator[tuple[Embeddings, Embeddings]]:
    """The weighted gradients on the line from a blank input to each case, and that line."""
    # A few at a time: each result is as large as its embeddings.
    for start in range(0, len(cases), 512):
        chunk = cases[start : start + 512]
        trials = [
            (k, *point) for k in range(len(chunk)) for point in zip(nodes, weights, strict=True)
        ]
        slopes: dict[int, Tensor] = {}
        moves: dict[int, Tensor] = {}
        for group in batches(call, [chunk[k].row for k, *_ in trials], "differentiating"):
            owners, at, sizes = zip(*(trials[k] for k in group), strict=True)
            slope, moved = _gradients(call, [chunk[k] for k in owners], at, from_mask)
            for b, k in enumerate(owners):
                slopes[k] = slopes.get(k, 0) + sizes[b] * slope[b, chunk[k].shown]
                moves[k] = moved[b, chunk[k].shown]
        yield from ((slopes[k], moves[k]) for k in range(len(chunk)))


@torch.inference_mode(False)
@torch.enable_grad()
def _gradients(
    call: Call, cases: Sequence[Case], at: Sequence[float], from_mask: bool
) -> tuple[Stream, Stream]:
    mask_id = call.vocabulary.special_id("mask") if call.host.kind == "encoder" else None
    found: dict[str, Tensor] = {}

    def move(embedded: Stream) -> Stream:
        moved = embedded = embedded.detach()
        # An encoder's blank input is masks between its special tokens; a decoder's is zero.
        if from_mask and mask_id is not None:
            moved = embedded - call.host.weight[mask_id].detach()
            for line, case in zip(moved, cases, strict=True):
                line[
                    [k for k, id in enumerate(case.row.ids) if id in call.vocabulary.special_ids]
                ] = 0
        point = embedded - (1 - embedded.new_tensor(at))[:, None, None] * moved
        found.update(moved=moved, point=point.requires_grad_())
        return point.clone()  # Some models add their positions in place.

    total = contrast(logits(call, cases, edit=move), cases).sum()
    (slope,) = torch.autograd.grad(total, found["point"])
    return slope.float().cpu(), found["moved"].float().cpu()
