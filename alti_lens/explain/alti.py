"""`al.alti`: the layers' contribution matrices."""

from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from ..calls.call import BATCH_TOKENS, Call, collect, cut, own, real
from ..calls.memory import Kept
from ..errors import AltiError, check_choice
from ..host.capture.run import capture
from ..kernels.reduction import Measure
from ..methods.contributions import contributions
from ..methods.rollout import compose, route
from ..results import AltiResult, Batch
from ..text import inputs
from ..trace import Step


def alti(
    model: Any,
    input: inputs.Input,
    *,
    measure: Measure = "l1",
    prepend_bos: bool | None = None,
    attention_mask: Tensor | None = None,
    token_type_ids: Tensor | None = None,
    cache: Any = None,
    invariant: bool = False,
    keep: Literal["layers", "rollout"] = "layers",
    batch_tokens: int = BATCH_TOKENS,
    progress: bool = True,
) -> AltiResult | Batch[AltiResult]:
    """How much each token draws on each other token, in every layer of a decoder or an encoder.

    Args:
        input: text, ids, a chat, or an encoder's `(first, second)` pair. A list of those, or a
            2-D tensor, gives a `Batch`.
        measure: `"l1"` is ALTI; `"l2_norm"` is the earlier measure that it corrects.
        prepend_bos: for a decoder's text; by default what the model does. The papers use False.
        cache: an `ActivationCache` of this input, used in place of a forward pass.
        invariant: the form that is the same under every weight processing.
        keep: `"rollout"` keeps only the running product, not a matrix for each layer.
        batch_tokens: the most tokens, padding included, in one forward pass of a batch.
    """
    check_choice("keep", keep, ("layers", "rollout"))
    call = Call(model, measure, invariant, cache, batch_tokens, progress)
    host, vocabulary = call.host, call.vocabulary
    if host.kind == "encoder-decoder":
        raise AltiError(
            f"{host.name} is an encoder-decoder, which has a source and a target. Use "
            "al.alti_plus(model, source, target); its result has every layer's matrices too."
        )
    rows, single = inputs.encode(vocabulary, input, prepend_bos, attention_mask, token_type_ids)
    call.warn_of_processing()

    kept = Kept(3, 1)
    if keep == "layers":
        kept = Kept(1 + host.n_layers * (not single), host.n_layers, ('keep="rollout"', kept))
    results = {}
    for group, feed in call.batches([{call.last: row} for row in rows], kept):
        padded = feed[call.last]
        matrices = _Matrices(host.n_layers, padded.ends, measure, keep == "layers")
        capture(host, feed, matrices.add, cache=cache, invariant=invariant)
        for b, k in enumerate(group):
            ids, shown = rows[k].shown, real(padded.mask[b])
            found = cut(matrices.kept[b], shown, shown)
            pos = call.prediction(ids)
            results[k] = AltiResult(
                layers=found if keep == "layers" else None,
                scores=own(route(found[-1, pos], found[:-1])),
                pos=pos,
                _rollout=None if keep == "layers" else found[0],
                _tokens=vocabulary.tokens(ids),
                info=call.info(ids),
            )
    return collect(results, single)


class _Matrices:
    """Every layer's matrix, or only their running product."""

    kept: Float[Tensor, "batch layer dest src"]

    def __init__(self, layers: int, lengths: Tensor, measure: Measure, every: bool) -> None:
        self.layers, self.lengths, self.measure, self.every = layers, lengths, measure, every

    def add(self, step: Step) -> None:
        if step.attention is None:
            return
        matrix = contributions(step, self.lengths, self.measure)
        if not self.every:
            self.kept = compose(matrix, self.kept[:, 0] if step.layer else None)[:, None]
            return
        if step.layer == 0:
            shape = (len(matrix), self.layers, *matrix.shape[1:])
            self.kept = torch.empty(shape, dtype=torch.float32, device="cpu")
        self.kept[:, step.layer] = matrix
