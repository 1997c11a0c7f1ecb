"""AttnLRP's rules (Achtibat et al. 2024): the model held linear, but for its attention patterns.

A softmax passes its true gradient on, so gradient x input is not conserved there. What it loses is
booked as a constant, and the run's sum then still checks every other step.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..intercept import operators
from .held_linear import HeldLinear, with_share
from .rules import Function, Kwargs, is_live

# Each of attention's two products gives half of its gradient to each factor.
_SHARES = {"query": 0.25, "key": 0.25, "value": 0.5}


class AttnLRP(HeldLinear):
    def _rule(self, func: Function, args: list[Any], kwargs: Kwargs, live: list[Tensor]) -> Any:
        name = operators.parse(func).name
        if name == "scaled_dot_product_attention":
            return self._fused_attention(func, operators.sdpa_arguments(args, kwargs))
        if name == "softmax" and args[0].ndim > 2:
            pattern = func(*args, **kwargs)
            pattern.register_hook(partial(self._book_softmax, pattern.detach()))
            return pattern
        output = super()._rule(func, args, kwargs, live)
        if name == "baddbmm" and not is_live(args[0]):  # ALiBi's bias is added to the scores.
            self._count(output, kwargs.get("beta", 1) * args[0])
        return output

    def _fused_attention(self, func: Function, given: Kwargs) -> Tensor:
        factors = {name: with_share(given[name], share) for name, share in _SHARES.items()}
        output = func(**given | factors)
        self._count(output, output.detach())
        for name, factor in factors.items():
            if is_live(factor):
                self._count(factor, -_SHARES[name] * factor.detach())
        return output

    def _book_softmax(self, pattern: Tensor, gradient: Tensor) -> None:
        """Book gradient x pattern, minus gradient x scores.

        Each row of the scores' gradient sums to zero, so `log(pattern)` can stand for the scores.
        """
        pattern, gradient = pattern.float(), gradient.float()
        by_row = (gradient * pattern).sum(-1, keepdim=True)
        at_scores = ((gradient - by_row) * torch.xlogy(pattern, pattern)).sum()
        self.constants.append(by_row.sum() - at_scores)
