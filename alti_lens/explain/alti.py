"""`al.alti`: the layers' contribution matrices."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from ..calls import memory, questions
from ..calls.call import Call, collect, cpu_copy, cut, in_order
from ..calls.memory import Kept
from ..errors import AltiError, check_choice
from ..host.adapters import adapt
from ..kernels.reduction import Measure
from ..kernels.triangular import product
from ..methods.contributions import kept_share
from ..methods.rollout import route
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
        batch, edits = _matrices(call, feed, layers if every_layer else 1)
        for b, k in enumerate(group):
            real, pos = feed[call.last].real(b), questions.place(call, rows[k], -1)
            matrices = cut(batch[b], real, real)
            read = slice(None) if call.host.pools(None) else slice(pos, pos + 1)
            scores = cpu_copy(route(matrices[-1, read].mean(0), matrices[:-1]))
            results[k] = AltiResult(
                layers=matrices if every_layer else None,
                scores=zero_first(scores) if call.has_sink else scores,
                _sink=scores[0].clone() if call.has_sink else None,
                pos=None if call.host.pools(None) else pos,
                edits=ByHook(
                    {name: cpu_copy(u[b, real][read].mean()) for name, u in edits.items()}
                ),
                _rollout=None if every_layer else matrices[0],
                **call.about(rows[k]),
            )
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


def _matrices(
    call: Call, feed: Feed, count: int
) -> tuple[Float[Tensor, "batch layer dest src"], dict[str, Float[Tensor, "batch dest"]]]:
    """Give every layer's matrix, or with a `count` of one their product; and each edit's share."""
    batch, size = feed[call.last].ids.shape
    # Each copy to the host would stop the device.
    device = call.host.device
    device = device if memory.is_ample(device, 4 * batch * count * size**2) else torch.device("cpu")
    kept = torch.empty(batch, count, size, size, dtype=torch.float32, device=device)
    edits: dict[str, Tensor] = {}
    passed: Any = None  # what edits let pass since the last matrix

    def consume(step: Step) -> None:
        nonlocal kept, edits, passed
        if isinstance(step, EditStep):
            share, name = kept_share(step, call.measure), step.edit.name
            edits = {other: u * share for other, u in edits.items()}
            edits[name] = edits.get(name, 0) + 1 - share
            passed = share if passed is None else passed * share
        elif isinstance(step, AttentionStep):
            matrix = call.matrix(step, feed)
            edits = {name: (matrix @ u[..., None].to(matrix))[..., 0] for name, u in edits.items()}
            matrix, passed = matrix if passed is None else matrix * passed[:, None].to(matrix), None
            if count > 1:
                kept[:, step.layer] = matrix
            else:
                kept = (product(matrix, kept[:, 0]) if step.layer else matrix)[:, None]

    call.capture(feed, consume)
    if passed is not None:
        kept[:, -1] *= passed[..., None].to(kept)
    return kept, edits
