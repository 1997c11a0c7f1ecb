"""The methods that ALTI is set beside, in one registry."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..calls.call import Call
from ..calls.questions import Question
from . import attention, erasure, frozen, gradients, patching
from .patching import Circuit


@dataclass(frozen=True)
class Method:
    # For `al.attribute`: a score for each token of each question.
    tokens: Callable[[Call, Sequence[Question]], list[Tensor]] | None = None
    # For `al.compare`: the same for heads and tokens, given each question's corrupted twin.
    circuit: Callable[[Call, Sequence[Question], Sequence[Question]], list[Circuit]] | None = None
    needs_answer: bool = True
    needs_corrupted: bool = False


def _random(call: Call, asked: Sequence[Question]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(call.seed)
    return [torch.rand(len(question.row.shown), generator=generator) for question in asked]


BASELINES = {
    "attention-rollout": Method(attention.rollout, needs_answer=False),
    "gradient-norm": Method(gradients.norm),
    "gradient-x-input": Method(gradients.times_input),
    "integrated-gradients": Method(partial(gradients.integrated, signed=False)),
    "integrated-gradients-signed": Method(partial(gradients.integrated, signed=True)),
    "frozen-linear": Method(frozen.frozen_linear),
    "erasure": Method(partial(erasure.erasure, zero=False)),
    "erasure-zero": Method(partial(erasure.erasure, zero=True)),
    "random": Method(_random, needs_answer=False),
    "attribution-patching": Method(circuit=patching.attribution, needs_corrupted=True),
    "activation-patching": Method(circuit=patching.activation, needs_corrupted=True),
}
