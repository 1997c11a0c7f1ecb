"""The methods that ALTI is set beside, in one registry."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..request.questions import Question
from ..request.request import Request
from .circuits import heads as patching
from .circuits.heads import Circuit, Contrast
from .tokens import attention, erasure, gradients
from .tokens import held_linear as frozen


@dataclass(frozen=True)
class Method:
    # For `al.attribute`: for each question a score for each token, or the fields of its result.
    tokens: Callable[[Request, Sequence[Question]], list[Any]] | None = None
    # For `al.compare`: the same for heads and groups of tokens.
    circuit: Callable[[Request, Sequence[Contrast]], list[Circuit]] | None = None
    needs_answer: bool = True
    translates: bool = False  # whether it takes an encoder-decoder


def _random(request: Request, asked: Sequence[Question]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(request.seed)
    return [
        torch.rand(len(question.row.shown), generator=generator, dtype=torch.float32, device="cpu")
        for question in asked
    ]


BASELINES = {
    "attention-rollout": Method(attention.rollout, needs_answer=False),
    "gradient-norm": Method(gradients.norm),
    "gradient-x-input": Method(gradients.times_input),
    "integrated-gradients": Method(partial(gradients.integrated, signed=False)),
    "integrated-gradients-signed": Method(partial(gradients.integrated, signed=True)),
    "frozen-linear": Method(frozen.frozen_linear, translates=True),
    "value-support": Method(frozen.value_support),
    "attnlrp": Method(frozen.attnlrp, translates=True),
    "erasure": Method(partial(erasure.erasure, zero=False)),
    "erasure-zero": Method(partial(erasure.erasure, zero=True)),
    "random": Method(_random, needs_answer=False),
    "attribution-patching": Method(circuit=patching.attribution),
    "activation-patching": Method(circuit=patching.activation),
    "secants": Method(circuit=patching.secants),
}
