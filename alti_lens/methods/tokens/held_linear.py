"""The objective by input token, through the whole model held linear at the real run."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...equations import value_support as by_values
from ...errors import AltiError
from ...host.adapters import Host
from ...host.interventions import outputs
from ...host.linear.frozen import Frozen
from ...host.rounding import tolerance_of
from ...request import readings
from ...request.questions import Question
from ...request.request import Request, in_order
from ...results.edits import ByHook
from ...text.positions import Feed
from ...text.tokens import Groups
from ...trace.steps import AttentionStep, Step


def frozen_linear(request: Request, asked: Sequence[Question]) -> list[Any]:
    """Score by gradient x input in the model held linear, and give each `Attribution`'s fields."""
    results = {}
    for group, feed, chosen in readings.batches(request, asked, "differentiating"):
        mode = Frozen()
        scores, values, rest = backward(request, feed, chosen, mode)
        _check(request, scores, values - rest, mode)
        edits: dict[str, Any] = defaultdict(int)
        for name, parts in mode.edits:
            edits[name] += parts if len(parts) == len(group) else parts.sum(0, keepdim=True)
        real = torch.cat([padded.mask for padded in feed.values()], 1)
        for b, k in enumerate(group):
            own = {"scores": scores[b, real[b]], "logit": values[b].clone()}
            if not request.paper:
                own["scores"] = without_constant_tokens(request, asked[k], own["scores"])
            own["bias"] = own["logit"] - own["scores"].sum()
            results[k] = own | {
                "edits": ByHook({name: parts[b].clone() for name, parts in edits.items()})
            }
    return in_order(results)


def without_constant_tokens(request: Request, question: Question, scores: Tensor) -> Tensor:
    """Give 0 to a first token that the user did not write, which is the same in every input."""
    scores, first = scores.clone(), question.source or question.row
    if not request.vocabulary.tokens_of(first).authors[0]:
        scores[0] = 0
    if question.source:
        scores[len(question.source.shown)] = 0  # The decoder's start token.
    return scores


def attnlrp(request: Request, asked: Sequence[Question]) -> list[Tensor]:
    """Score as `frozen_linear` does, but also through the patterns (Achtibat et al. 2024)."""
    results: dict[int, Tensor] = {}
    for group, feed, chosen in readings.batches(request, asked, "differentiating"):
        scores, *_ = backward(request, feed, chosen, Frozen(patterns=True))
        real = torch.cat([padded.mask for padded in feed.values()], 1)
        results |= {k: scores[b, real[b]] for b, k in enumerate(group)}
    return in_order(results)


def value_support(request: Request, asked: Sequence[Question]) -> list[Tensor]:
    """Score tokens by `methods.value_support`, in two forward passes and a backward one."""
    if request.host.kind != "decoder":
        raise AltiError('value-support is for decoders. Use method="best".')
    request, results = request.for_logits(), {}
    for group, feed, chosen in readings.batches(request, asked, "differentiating"):
        scores = _value_support(request, feed, chosen)
        for b, k in enumerate(group):
            own = scores[b, feed[request.last].real(b)]
            results[k] = own if request.paper else without_constant_tokens(request, asked[k], own)
    return in_order(results)


def _value_support(request: Request, feed: Feed, asked: Sequence[Question]) -> Tensor:
    own, slopes = _slopes_at_heads(request, feed, asked)
    squares = torch.zeros_like(own)

    def consume(step: Step) -> None:
        if isinstance(step, AttentionStep) and step.layer < len(slopes):
            at_heads = slopes[step.layer].float().reshape(step.attention.z.shape)  # type: ignore[union-attr]
            squares.add_(by_values.squared_support(step.attention, at_heads).cpu())

    request.capture(feed, consume)
    return by_values.scores(squares, own, feed[request.last].marks([q.goal.pos for q in asked]))


@torch.inference_mode(False)
@torch.enable_grad()
def _slopes_at_heads(
    request: Request, feed: Feed, asked: Sequence[Question]
) -> tuple[Tensor, list[Tensor]]:
    """Give frozen-linear's scores, and its gradient at the heads of each layer that runs."""
    heads: list[Tensor] = []
    sites = (f"{layer.block}.{layer.attention[0].z}" for layer in request.host.layers())
    with _from_inputs(request.host, Frozen()) as streams, ExitStack() as hooks:
        for site in dict.fromkeys(sites):
            hooks.enter_context(request.host.intercept(site, heads.append))
        activation = readings.read(request, feed, asked)
    total = readings.objective(request, activation, asked).sum()
    first, *slopes = torch.autograd.grad(total, [*streams, *heads], materialize_grads=True)
    return (first.float() * streams[0].detach()).sum(-1).cpu(), slopes


@torch.inference_mode(False)
@torch.enable_grad()
def attnlrp_of_answer(
    request: Request, feed: Feed, answer: list[int], groups: Groups
) -> list[Tensor]:
    """Give AttnLRP's scores for the summed log-probability of each group of the answer's tokens."""
    with _from_inputs(request.host, Frozen(patterns=True)) as streams:
        values = outputs.logprobs(request.host, feed, answer)[0]
    slopes = (torch.autograd.grad(values[g].sum(), streams, retain_graph=True)[0] for g in groups)
    return [(slope.float() * streams[0].detach()).sum(-1)[0].cpu() for slope in slopes]


@contextmanager
def _from_inputs(host: Host, mode: Frozen) -> Iterator[list[Tensor]]:
    """Wrap a forward pass, and collect each stack's input, where the gradients end."""
    host.require_attention("a model held linear", "alti-logit or integrated-gradients-signed")
    streams: list[Tensor] = []

    def start(index: int, stream: Tensor) -> Tensor | None:
        if len(streams) > index:  # The same block, used as a later layer.
            return None
        streams.append(stream.detach().requires_grad_())
        return streams[-1].clone()

    with host.running(), mode.on(host), ExitStack() as hooks:
        for k, stack in enumerate(host.wiring.stacks):
            site = f"{host.layers(stack)[0].block}.{stack.input}"
            hooks.enter_context(host.intercept(site, partial(start, k), first=True))
        yield streams


@torch.inference_mode(False)
@torch.enable_grad()
def backward(
    request: Request, feed: Feed, asked: Sequence[Question], mode: Frozen
) -> tuple[Tensor, Tensor, Tensor]:
    """Give gradient x input at the stacks' inputs, the objective, and what its slope
    leaves of it.
    """
    with _from_inputs(request.host, mode) as streams:
        activation = readings.read(request, feed, asked)
    values = readings.objective(request, activation, asked)
    slope, *slopes = torch.autograd.grad(
        values.sum(), [activation, *streams], materialize_grads=True
    )
    scores = [(g.float() * u.detach()).sum(-1).cpu() for g, u in zip(slopes, streams, strict=True)]
    rest = values.detach() - (slope * activation.detach()).sum(-1)
    return torch.cat(scores, 1), values.detach().cpu(), rest.cpu()


def _check(request: Request, scores: Tensor, linear: Tensor, mode: Frozen) -> None:
    constants = torch.stack([torch.zeros((), dtype=torch.float32, device="cpu"), *mode.constants])
    size = scores.abs().sum() + constants.abs().sum() + linear.abs().sum()
    error = (scores.sum() + constants.sum() - linear.sum()).abs()
    if not error <= 5 * tolerance_of(request.host.weight) * size:
        raise AltiError(
            f"The scores and biases miss the objective by {error:.3g}, so the model has a step "
            "that could not be held linear. Use alti-logit, or integrated-gradients-signed."
        )
