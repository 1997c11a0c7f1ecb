"""`al.alti`: the layers' contribution matrices."""

import math
from collections.abc import Mapping, Sequence
from itertools import starmap
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from ..equations.contributions import kept_share
from ..equations.rollout import route
from ..errors import AltiError, check_choice
from ..host.adapters import adapt
from ..kernels.reduction import Measure
from ..kernels.triangular import product
from ..request import memory, questions
from ..request.memory import Kept
from ..request.request import Call, collect, cpu_copy, cut, in_order
from ..results import AltiResult, Batch
from ..results.edits import ByHook
from ..results.grouping import zero_first
from ..text import inputs
from ..text.positions import Feed, Row
from ..trace import Step
from ..trace.steps import AttentionStep, EditStep


def alti(
    model: Any,
    input: inputs.Input,
    *,
    measure: Measure = "l1",
    prepend_bos: bool | None = None,
    chat_options: Mapping[str, Any] | None = None,
    attention_mask: Tensor | None = None,
    token_type_ids: Tensor | None = None,
    cache: Any = None,
    paper: bool = False,
    invariant: bool | None = None,
    tokenizer: Any = None,
    keep: Literal["layers", "rollout"] = "layers",
    str_tokens: Sequence[Any] | None = None,
    batch_tokens: int | None = None,
    progress: bool = True,
) -> AltiResult | Batch[AltiResult]:
    """Measure how much each token draws on each other token, in every layer of a decoder or
    encoder.

    Args:
        model: a TransformerLens or Hugging Face model, such as `al.load` gives.
        input: text, ids, a chat, or an encoder's `(first, second)` pair. A list of those, or a 2-D
            tensor, is a batch.
        measure: `"l1"` is ALTI; `"l2_norm"` is the earlier measure that it corrects.
        prepend_bos: for a decoder's text; by default what the model does.
        chat_options: what the chat template takes, such as `{"enable_thinking": False}`.
        attention_mask: 1 for each real token of padded ids.
        token_type_ids: the segment of each of an encoder's ids.
        cache: an `ActivationCache` of this input, used in place of a forward pass.
        paper: give the authors' numbers: raw weights and logits, the sink left in the first token,
            and no BOS unless you ask for one.
        invariant: use the form that is the same under every weight processing. By default it is
            on, except for an encoder's or an encoder-decoder's shares.
        tokenizer: for a model that does not hold its own.
        keep: `"rollout"` keeps only the running product, not a matrix for each layer.
        str_tokens: a label for each input token, for a model without a tokenizer.
        batch_tokens: the most tokens, padding included, in one forward pass.
        progress: show a bar for work that takes a while.

    Returns:
        An `AltiResult`, or a `Batch` of them.

    Raises:
        AltiError: for input that does not fit the model, or a run that cannot be split exactly.

    >>> mix = al.alti(al.load("gpt2"), "The keys to the cabinet")
    >>> mix.layers.shape
    torch.Size([12, 6, 6])
    """
    check_choice("keep", keep, ("layers", "rollout"))
    call = Call(
        adapt(model, tokenizer),
        measure=measure,
        paper=paper,
        invariant=invariant,
        cache=cache,
        batch_tokens=batch_tokens,
        progress=progress,
    )
    call.vocabulary.choose(None, chat_options)
    rows, single = call.encode(input, prepend_bos, attention_mask, token_type_ids)
    return collect(explain(call, rows, keep == "layers"), single, str_tokens)


def explain(call: Call, rows: Sequence[Row], every_layer: bool) -> list[AltiResult]:
    if call.host.kind == "encoder-decoder":
        raise AltiError(
            f"{call.host.name} is an encoder-decoder, which has a source and a target. Use "
            "al.alti_plus(model, source, target); its result has every layer's matrices too."
        )
    call = call.for_shares()
    kept, layers = Kept(3, 1), call.host.n_layers
    if every_layer:
        kept = Kept(1 + layers * (len(rows) > 1), layers, ('keep="rollout"', kept))
    results = {}
    for group, feed in call.batches([{call.last: row} for row in rows], kept):
        found = _Matrices(call, feed, every_layer)
        call.capture(feed, found.add)
        found.finish()
        for b, k in enumerate(group):
            results[k] = _result(call, rows[k], found, b, feed[call.last].real(b))
    return in_order(results)


def rolled_out(call: Call, rows: Sequence[Row]) -> list[Float[Tensor, "dest src"]]:
    """Give each row's rollout over the layers below the call's place, or over all."""
    if (stop := call.attended) == call.host.n_layers:
        return [mix.rollout() for mix in explain(call, rows, every_layer=False)]
    return [
        mix.rollout(0, stop)
        if stop
        else torch.eye(len(mix.scores), dtype=torch.float32, device="cpu")
        for mix in explain(call, rows, True)
    ]


class _Matrices:
    """Collects every layer's matrix from a run's steps, or else only their rollout."""

    def __init__(self, call: Call, feed: Feed, every_layer: bool) -> None:
        self.call, self.feed, self.every_layer = call, feed, every_layer
        batch, size = feed[call.last].ids.shape
        shape = batch, call.host.n_layers if every_layer else 1, size, size
        # Each copy to the host would stop the device.
        has_room = memory.is_ample(call.host.device, 4 * math.prod(shape))
        device = call.host.device if has_room else torch.device("cpu")
        self.kept = torch.empty(shape, dtype=torch.float32, device=device)
        self.own_shares: list[Float[Tensor, "batch dest"]] = []
        self.edit_shares: dict[str, Float[Tensor, "batch dest"]] = {}
        # The share of each position that edits have let pass since the last matrix.
        self.passed: Float[Tensor, "batch dest"] | None = None

    def add(self, step: Step) -> None:
        if isinstance(step, EditStep):
            self._add_edit(step)
        elif isinstance(step, AttentionStep):
            self._add_attention(step)

    def _add_edit(self, step: EditStep) -> None:
        share, name = kept_share(step, self.call.measure), step.edit.name
        self.edit_shares = {other: u * share for other, u in self.edit_shares.items()}
        self.edit_shares[name] = self.edit_shares.get(name, 0) + 1 - share
        self.passed = share if self.passed is None else self.passed * share

    def _add_attention(self, step: AttentionStep) -> None:
        matrix, rollout = self.call.matrix(step, self.feed), self.call.rollout
        self.own_shares.append(matrix.diagonal(dim1=-2, dim2=-1).clone())
        for name, share in self.edit_shares.items():
            mixed = rollout.for_shares(matrix) @ share[..., None].to(matrix)
            self.edit_shares[name] = mixed[..., 0]
        if not self.every_layer:
            matrix = rollout.for_shares(matrix)
        if self.passed is not None:
            matrix, self.passed = matrix * self.passed[:, None].to(matrix), None
        if self.every_layer:
            self.kept[:, step.layer] = matrix
        else:
            self.kept = (product(matrix, self.kept[:, 0]) if step.layer else matrix)[:, None]

    def finish(self) -> None:
        """Fold the edits after the last layer into its matrix."""
        if self.passed is not None:
            self.kept[:, -1] *= self.passed[..., None].to(self.kept)


def _result(call: Call, row: Row, found: _Matrices, b: int, real: slice | list[int]) -> AltiResult:
    """Return the result for row `b` of a batch, whose real columns are `real`."""
    matrices, pools = cut(found.kept[b], real, real), call.host.pools(None)
    pos = questions.place(call, row, -1)
    read = slice(None) if pools else slice(pos, pos + 1)
    own_shares = None
    if found.every_layer:
        own_shares = torch.stack([layer[b, real].cpu() for layer in found.own_shares])
        layers = zip(reversed(matrices.unbind()), reversed(own_shares.unbind()), strict=True)
        from_top = starmap(call.rollout.for_shares, layers)
        scores = route(next(from_top)[read].mean(0), from_top)
    else:
        scores = matrices[0, read].mean(0)
    edits = {name: cpu_copy(u[b, real][read].mean()) for name, u in found.edit_shares.items()}
    return AltiResult(
        layers=matrices if found.every_layer else None,
        scores=zero_first(scores) if call.has_sink else scores,
        pos=None if pools else pos,
        edits=ByHook(edits),
        _sink=scores[0].clone() if call.has_sink else None,
        _rollout=None if found.every_layer else matrices[0],
        _own_shares=own_shares if edits else None,
        **call.about(row),
    )
