"""`al.alti`: the layers' contribution matrices."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from torch import Tensor

from ..errors import check_choice
from ..kernels.reduction import Measure
from ..methods.alti.shares import explain
from ..request.request import Request, collect
from ..results import AltiResult, Batch
from ..text import inputs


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
    request = Request.of(
        model,
        tokenizer,
        chat_options=chat_options,
        measure=measure,
        paper=paper,
        invariant=invariant,
        cache=cache,
        batch_tokens=batch_tokens,
        progress=progress,
    )
    rows, single = request.encode(input, prepend_bos, attention_mask, token_type_ids)
    return collect(explain(request, rows, keep == "layers"), single, str_tokens)
