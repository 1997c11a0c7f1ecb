"""Score an answer while some sources are hidden from a decoder's last positions.

Each trial hides other sources. The positions before the last ones do not change, so only the last
run again, on the first pass's key-value cache. A model that cannot use the cache in this way gets a
whole pass for each trial.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from inspect import signature
from itertools import accumulate, groupby
from typing import TYPE_CHECKING

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from ...errors import AltiError, advice, is_out_of_memory, log
from ...text.positions import ModelInputs, Row
from ...trace import Readout, centre, pick
from ...trace.readout import token_logprobs
from ..adapters import Host
from ..capture import checks
from ..capture.attention import SOFTMAX
from ..intercept import operators
from ..intercept.hooks import intercept
from ..intercept.operators import Args, Kwargs, TorchFunction
from ..intercept.stopping import EarlyStop
from ..rounding import tolerance_of
from . import outputs

if TYPE_CHECKING:
    from transformers import DynamicCache

# Keyword arguments for the model. The first is the cache, and the second is `use_cache`.
CacheArguments = dict[str, "DynamicCache | bool"]
Unseen = Bool[Tensor, "trial last src"]
Logprobs = Float[Tensor, "trial target"]
_PACKED = 512  # Tokens in one pass. Each also scores the other trials' keys, which is wasted.
_CONTROL = 2  # Positions that run again with nothing hidden, as a check.
_PLAINLY_CACHED = {"full_attention", "sliding_attention", "chunked_attention"}
_OF_SCORES = {*SOFTMAX, torch.logsumexp, Tensor.logsumexp}  # Some sinks are weighed by logsumexp.


class _MaskRejected(Exception):
    """The model's own code fails on a cache and a mask of ours."""


def new_cache(host: Host, row: Row) -> CacheArguments | None:
    """Return the arguments that make a pass fill a cache, or None if trials cannot use one."""
    from transformers import DynamicCache

    if torch.is_autocast_enabled(host.device.type):  # A cache would widen the values' type.
        return None
    if row.sight and host.tower and host.tower.family.marks:  # Our mask and positions are plain.
        return None
    if host.inner is None or host.hooks or {*host.setting("layer_types", ())} - _PLAINLY_CACHED:
        return None
    parameters = signature(host.inner.forward).parameters
    name = "cache" if "cache" in parameters else "past_key_values"  # Renamed in transformers 5.24.
    if name not in parameters or "position_ids" not in parameters:
        return None
    return {name: DynamicCache(), "use_cache": True}


def with_kv_cache(
    host: Host, cache: CacheArguments, row: Row, unseen: Unseen, answer: list[int], head: Readout
) -> Logprobs | None:
    """Return the answer's log-probabilities in each trial, run on the first pass's cache.

    The cache is left as it was. Return None if the model rejects our mask, or does not reproduce
    the logits of `head` with nothing hidden.
    """
    run_trials = _run_packed if unseen.shape[1] <= _PACKED else _run_in_pieces
    try:
        logprobs = run_trials(host, cache, row, unseen, answer, head)
    except _MaskRejected as reason:
        log.info("%s does not take our mask: %r", host.name, reason.__cause__)
        logprobs = None
    log.info("Trials run %s", "as whole passes" if logprobs is None else "on the key-value cache")
    return logprobs


def _run_packed(
    host: Host, cache: CacheArguments, row: Row, unseen: Unseen, answer: list[int], head: Readout
) -> Logprobs | None:
    """Run short trials several to a pass. Return None if a pass's control run disagrees."""
    length, count = unseen.shape[2], len(answer)
    parts = []
    control = min(_CONTROL, count)
    expected = _first_pass_logits(head, slice(-control, None))
    for trials in _packed([_needed(trial, count) for trial in unseen]):
        runs = [*trials, unseen.new_zeros(control, length)]
        logits = _pass(host, cache, row, runs, head)
        _shorten(cache, length)
        if not _agree(host, logits[-control:], expected):
            return None
        parts.append(token_logprobs(logits[:-control].unflatten(0, (len(trials), count)), answer))
    return torch.cat(parts)


def _packed(runs: list[Tensor]) -> list[list[Tensor]]:
    """Share runs among as few passes as hold them, in order and about evenly."""
    total = sum(map(len, runs))
    size = total / math.ceil(total / _PACKED)
    ends = accumulate(map(len, runs))
    by_pass = groupby(zip(runs, ends, strict=True), lambda pair: (pair[1] - 1) // size)
    return [[run for run, _ in pairs] for _, pairs in by_pass]


def _needed(trial: Bool[Tensor, "last src"], n_read: int) -> Bool[Tensor, "needed src"]:
    """Drop the leading positions that cannot affect the last `n_read` ones."""
    before = trial.shape[1] - len(trial)
    may_change = trial.tril(before).any(1).cumsum(0) > 0
    is_seen_later = (~trial[:, before:]).tril(-1).any(0)
    is_needed = may_change & is_seen_later
    is_needed[-n_read:] = True
    return trial[int(is_needed.nonzero()[0]) :]


def _run_in_pieces(
    host: Host, cache: CacheArguments, row: Row, unseen: Unseen, answer: list[int], head: Readout
) -> Logprobs | None:
    """Run long trials one at a time. Return None if the control run disagrees.

    A long trial takes the answer's place in the cache, so it wastes no scores on other keys.
    """
    _, last, length = unseen.shape
    parts = []
    first, control = length - len(answer), min(_CONTROL, len(answer))
    logits = _pass(host, cache, row, [unseen.new_zeros(control, length)], head)
    if not _agree(host, logits, _first_pass_logits(head, slice(-control, None))):
        return None
    # Some rotary embeddings depend on the last position in a pass, so each pass includes the
    # input's last position.
    end = unseen.new_zeros(1, length)
    for trial in unseen:
        stop = length - last
        for piece in trial.chunk(math.ceil(last / _PACKED)):
            start, stop = stop, stop + len(piece)
            _shorten(cache, start)
            logits = _pass(host, cache, row, [piece[:, :stop], end], head)[:-1]
            parts.append(token_logprobs(logits, answer[max(0, start - first) :][: len(logits)]))
    _shorten(cache, length - last)  # The cache holds the last trial, so restore the real run.
    for stop in (*range(length - last + _PACKED, length, _PACKED), length):
        cached_length = _kv_cache(cache).get_seq_length()
        _pass(host, cache, row, [unseen.new_zeros(stop - cached_length, stop), end], head)
        _shorten(cache, stop)
    return torch.cat(parts).view(len(unseen), -1)


def _pass(
    host: Host,
    cache: CacheArguments,
    row: Row,
    runs: list[Bool[Tensor, "last stop"]],
    head: Readout,
) -> Float[Tensor, "read d_vocab"]:
    """Run some trials on the cache, and return their logits where the answer is predicted.

    One row holds all the runs. Each run sees the cache up to its first position, and then itself.
    """
    cached_length, device = _kv_cache(cache).get_seq_length(), host.device
    ids = torch.tensor(row.ids, device="cpu")
    spans = [(run, run.shape[1] - len(run)) for run in runs]
    positions = torch.cat([torch.arange(start, run.shape[1], device="cpu") for run, start in spans])
    cached = torch.cat([pad(~run[:, :start], (0, cached_length - start)) for run, start in spans])
    own = torch.block_diag(*(~run[:, start:] for run, start in spans)).tril()
    distance = positions[:, None] - torch.cat(
        [torch.arange(cached_length, device="cpu"), positions]
    )
    mask = _model_attention_mask(host, torch.cat([cached, own], 1), distance)
    kept = (positions >= len(ids) - head.features.shape[1]).nonzero().T
    features, stop = [], EarlyStop()

    def at_unembedding(unembed_input: Tensor) -> Tensor:
        features.append(pick(unembed_input, kept))
        if host.has_stock_head:  # Its logits are then made as the first pass's were.
            stop.now()
        return features[0]

    images: AbstractContextManager[object] = nullcontext()
    if row.sight and host.tower:
        is_image = ids == row.sight.token_id
        feature_rows = (is_image.cumsum(0) - 1)[positions][is_image[positions]]
        images = host.tower.placing(is_image[None, positions], row.sight.features[feature_rows])
    with (
        images,
        host.running(),
        intercept(host.find(host.head.unembed), "in", at_unembedding),
        stop,
    ):
        arguments = {"attention_mask": mask, "position_ids": positions[None].to(device), **cache}
        try:
            return host.inner(ids[positions][None].to(device), **arguments).logits[0]
        except (RuntimeError, TypeError, ValueError, LookupError, AttributeError) as error:
            if is_out_of_memory(error):
                raise
            raise _MaskRejected from error  # Models that make their own masks fail in many ways.
    return replace(head, features=features[0]).activation()[0]


def _kv_cache(cache: CacheArguments) -> "DynamicCache":
    kv_cache = next(iter(cache.values()))
    assert not isinstance(kv_cache, bool)
    return kv_cache


def _shorten(cache: CacheArguments, length: int) -> None:
    _kv_cache(cache).crop(length - _kv_cache(cache).get_seq_length())


def _first_pass_logits(head: Readout, targets: slice) -> Float[Tensor, "1 read d_vocab"]:
    return centre(replace(head, features=head.features[:, targets]).logits)


def _agree(
    host: Host, logits: Float[Tensor, "read d_vocab"], expected: Float[Tensor, "1 read d_vocab"]
) -> bool:
    """Tell whether a control run's logits match the first pass's centred logits."""
    centred = centre(logits[None].to(expected))
    # Two passes round differently in every layer, so one step's tolerance is too little.
    tolerance = 5 * tolerance_of(logits, host.weight)
    return bool(checks.excess(centred, expected, tolerance, checks.size(expected)).max() <= 0)


def _model_attention_mask(
    host: Host, visible: Bool[Tensor, "dest src"], distance: Int[Tensor, "dest src"]
) -> Tensor | dict[str, Tensor]:
    """Return an additive mask with any sliding window applied, or one for each layer type."""

    def additive_mask(allowed: Tensor) -> Tensor:
        zeros = torch.zeros(1, 1, *allowed.shape, dtype=host.weight.dtype, device=host.device)
        return zeros.masked_fill_(~allowed.to(host.device), torch.finfo(zeros.dtype).min)

    window = host.setting("sliding_window")
    if not window or distance.max() < window:
        return additive_mask(visible)
    windowed = additive_mask(visible & (distance < window))
    if host.setting("layer_types") is None:
        return windowed
    return {"full_attention": additive_mask(visible), "sliding_attention": windowed}


def with_full_passes(
    host: Host, model_inputs: ModelInputs, unseen: Unseen, answer: list[int]
) -> Logprobs:
    """Return the answer's log-probabilities in each trial, from whole passes.

    `model_inputs` has a row for each trial.
    """
    _, last, length = unseen.shape
    with _Hiding(pad(unseen, (0, 0, length - last, 0))) as mode:
        logprobs = outputs.logprobs(host, model_inputs, answer)
    if mode.count < sum(len(layer.attention) for layer in host.layers()):
        method = advice('method="delete"', "--method delete")
        raise AltiError(
            f"{host.name} has attention without torch's softmax, so no source can be hidden from "
            f"it. Use {method}."
        )
    return logprobs


class _Hiding(TorchFunctionMode):
    """A function mode that masks the unseen sources in each attention, and counts attentions."""

    def __init__(self, unseen: Bool[Tensor, "batch dest src"]) -> None:
        super().__init__()
        self.unseen, self.count = unseen[:, None], 0

    def __torch_function__(
        self, func: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs, length = kwargs or {}, self.unseen.shape[-1]
        if func is scaled_dot_product_attention:
            self.count += 1
            return self._sdpa(func, **operators.sdpa_arguments(args, kwargs))
        # A sink is one more column.
        shapes = (length, length), (length, length + 1)
        if func in _OF_SCORES and args and args[0].ndim > 2 and args[0].shape[-2:] in shapes:
            if func in SOFTMAX:
                self.count += 1
            scores = args[0].reshape(len(self.unseen), -1, *args[0].shape[-2:])
            args = self._masked(scores).reshape(args[0].shape), *args[1:]
        return func(*args, **kwargs)

    def _sdpa(
        self,
        func: TorchFunction,
        query: Tensor,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
        **options: object,
    ) -> Tensor:
        bias = query.new_zeros(self.unseen.shape)
        if is_causal:
            attn_mask = torch.ones_like(bias[0], dtype=torch.bool).tril()
        if attn_mask is not None and attn_mask.is_floating_point():
            bias = bias + attn_mask
        elif attn_mask is not None:
            bias = bias.where(attn_mask, -torch.inf)
        return func(query=query, **options, attn_mask=self._masked(bias))

    def _masked(self, scores: Float[Tensor, "batch head dest src"]) -> Tensor:
        unseen = pad(self.unseen, (0, scores.shape[-1] - self.unseen.shape[-1]))
        return scores.masked_fill(unseen.to(scores.device), -torch.inf)
