"""The gradient rules of AttnLRP (Achtibat et al. 2024).

1. Hold the model linear as `HeldLinear` does, except for the attention patterns.
2. Give each factor of attention's two matrix products half of the gradient.
3. Pass the true gradient through the softmax.

Gradient x input is not conserved at a softmax. What it loses there is booked as a constant, so the
run's sum still checks every other step.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..intercept import operators
from ..intercept.operators import Args, Kwargs, TorchFunction
from .held_linear import HeldLinear, with_share
from .rules import needs_gradient

# Each of attention's two products gives half of its gradient to each factor.
_SHARES = {"query": 0.25, "key": 0.25, "value": 0.5}


class AttnLRP(HeldLinear):
    """The rules of the model held linear, with a gradient through its attention patterns."""

    freezes_patterns = False

    def _rule(
        self, func: TorchFunction, args: Args, kwargs: Kwargs, variables: list[Tensor]
    ) -> Any:
        name = operators.parse(func).name
        if name == "scaled_dot_product_attention":
            return self._fused_attention(func, operators.sdpa_arguments(args, kwargs))
        if name == "softmax" and args[0].ndim > 2:
            pattern = func(*args, **kwargs)
            pattern.register_hook(partial(_book_softmax, self.constants, pattern.detach()))
            return pattern
        output = super()._rule(func, args, kwargs, variables)
        # ALiBi's bias is added to the scores.
        if name == "baddbmm" and not needs_gradient(args[0]):
            self._book_constant(output, kwargs.get("beta", 1) * args[0])
        return output

    def _fused_attention(self, func: TorchFunction, arguments: Kwargs) -> Tensor:
        """Apply the rules to an sdpa call, and book what gradient x input loses across it."""
        factors = {name: with_share(arguments[name], share) for name, share in _SHARES.items()}
        output = func(**arguments | factors)
        self._book_constant(output, output.detach())
        for name, factor in factors.items():
            if needs_gradient(factor):
                self._book_constant(factor, -_SHARES[name] * factor.detach())
        return output


def _book_softmax(constants: list[Tensor], pattern: Tensor, gradient: Tensor) -> None:
    """Book gradient x pattern, minus gradient x scores.

    Each row of the scores' gradient sums to zero, so `log(pattern)` can stand for the scores.
    """
    pattern, gradient = pattern.float(), gradient.float()
    by_row = (gradient * pattern).sum(-1, keepdim=True)
    at_scores = ((gradient - by_row) * torch.xlogy(pattern, pattern)).sum()
    constants.append(by_row.sum() - at_scores)
