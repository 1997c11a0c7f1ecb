"""An encoder's logit by input token, through the whole model held linear at the real run.

With the patterns, the norms' scales and each activation's gate `act(a) / a` frozen, the logit is
affine in the first layer's input, and gradient x input splits it exactly, MLPs included.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..calls.call import Call, in_order
from ..calls.questions import Question
from ..errors import AltiError
from ..host.adapters import Host
from ..trace import centre
from .trials import contrast, logits


class _Frozen(TorchFunctionMode):
    """Changes the gradients, never the values."""

    def __init__(self) -> None:
        super().__init__()
        self.met: Counter[str] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func is functional.softmax:
            self.met["pattern"] += 1
            return output.detach()
        if func is functional.layer_norm:
            self.met["norm"] += 1
            given = dict(zip(("shape", "weight", "bias", "eps"), args[1:], strict=False)) | kwargs
            centred = centre(args[0])
            sigma = (centred.detach().square().mean(-1, keepdim=True) + given["eps"]).sqrt()
            linear = centred / sigma * given["weight"]
        elif func in (functional.gelu, functional.relu, torch.tanh):
            self.met["gate"] += 1
            linear = args[0] * (output / args[0].where(args[0] != 0, 1)).detach()
        else:
            return output
        return output.detach() + (linear - linear.detach())


def fits(host: Host) -> bool:
    activation = host.setting("hidden_act") or host.setting("activation")
    return host.kind == "encoder" and host.model is host.inner and activation in ("gelu", "relu")


@torch.inference_mode(False)
@torch.enable_grad()
def frozen_linear(call: Call, asked: Sequence[Question]) -> list[Tensor]:
    host, streams = call.host, []
    by_row: dict[int, Tensor] = {}
    if not fits(host):
        raise AltiError(
            "frozen-linear is for Hugging Face encoders with GELU or ReLU, such as the classifiers "
            "that al.load gives. Here, use alti-logit."
        )

    def keep(stream: Tensor) -> Tensor:
        streams.append(stream.detach().requires_grad_())
        return streams[-1]

    for group, padded in call.trials([question.row for question in asked], "differentiating"):
        chosen = [asked[k] for k in group]
        with _Frozen() as mode:
            total = contrast(
                logits(call, padded, chosen, changes={"^.embeddings": keep}), chosen
            ).sum()
        if min(mode.met["pattern"], mode.met["gate"], mode.met["norm"] // 2) < host.n_layers:
            raise AltiError(
                "Not every layer could be frozen, so the split would not be exact. Load the model "
                'with attn_implementation="eager", as al.load does.'
            )
        stream = streams.pop()
        scores = (torch.autograd.grad(total, stream)[0] * stream.detach()).float().sum(-1).cpu()
        by_row |= {k: scores[b, padded.real(b)].clone() for b, k in enumerate(group)}
    return in_order(by_row)
