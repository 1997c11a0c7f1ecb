"""An answer's log-probabilities, when a decoder's last positions cannot see some earlier ones.

Those earlier ones do not change, so only the last are run again, on the first pass's keys and
values. A model that cannot do that gets a whole pass for each trial.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from inspect import signature
from itertools import accumulate, groupby
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from ...errors import AltiError, is_out_of_memory, log
from ...text.positions import ModelInputs, Row
from ...trace import Readout, centre, pick
from ...trace.readout import token_logprobs
from ..adapters import Host
from ..capture import checks
from ..capture.attention import SOFTMAX
from ..intercept import operators
from ..intercept.hooks import intercept
from ..intercept.stopping import EarlyStop
from ..rounding import tolerance_of
from . import outputs

Cached = dict[str, Any]  # the cache first
Unseen = Bool[Tensor, "trial last src"]
Logprobs = Float[Tensor, "trial target"]
_PACKED = 512  # tokens in one pass; each also scores the other trials' keys, for nothing
_CONTROL = 2  # positions that run again with nothing hidden
_PLAINLY_CACHED = {"full_attention", "sliding_attention", "chunked_attention"}
_OF_SCORES = {*SOFTMAX, torch.logsumexp, Tensor.logsumexp}  # Some weigh their sinks by the latter.


class _Unfit(Exception):
    """The model's own code fails on a cache and a mask of ours."""


def new_cache(host: Host, row: Row) -> Cached | None:
    """Give the arguments with which the first pass fills a cache, or None if trials
    cannot use one.
    """
    from transformers import DynamicCache

    if torch.is_autocast_enabled(host.device.type):  # A cache would widen the values' type.
        return None
    if row.sight and host.tower and host.tower.family.marks:  # Our mask and positions are plain.
        return None
    if host.inner is None or host.hooks or {*host.setting("layer_types", ())} - _PLAINLY_CACHED:
        return None
    takes = signature(host.inner.forward).parameters
    name = "cache" if "cache" in takes else "past_key_values"  # Renamed in transformers 5.24.
    return {name: DynamicCache(), "use_cache": True} if {name, "position_ids"} <= {*takes} else None


def with_kv_cache(
    host: Host, cache: Cached, row: Row, unseen: Unseen, answer: list[int], head: Readout
) -> Logprobs | None:
    """Run trials on the first pass's cache, which is left as it was.

    Gives None unless, with nothing hidden, the model gives `head`'s logits again.
    """
    how = _side_by_side if unseen.shape[1] <= _PACKED else _in_pieces
    try:
        left = how(host, cache, row, unseen, answer, head)
    except _Unfit as reason:
        log.info("%s does not take our mask: %r", host.name, reason.__cause__)
        left = None
    log.info("Trials run %s", "as whole passes" if left is None else "on the key-value cache")
    return left


def _side_by_side(
    host: Host, cache: Cached, row: Row, unseen: Unseen, answer: list[int], head: Readout
) -> Logprobs | None:
    length, count, parts = unseen.shape[2], len(answer), []
    control = min(_CONTROL, count)
    expected = _as_before(head, slice(-control, None))
    for some in _packed([_needed(trial, count) for trial in unseen]):
        runs = [*some, unseen.new_zeros(control, length)]
        logits = _pass(host, cache, row, runs, head)
        _shorten(cache, length)
        if not _agree(host, logits[-control:], expected):
            return None
        parts.append(token_logprobs(logits[:-control].unflatten(0, (len(some), count)), answer))
    return torch.cat(parts)


def _packed(runs: list[Tensor]) -> list[list[Tensor]]:
    """Share runs among as few passes as hold them, in order and about evenly."""
    total = sum(map(len, runs))
    size = total / -(-total // _PACKED)
    ends = accumulate(map(len, runs))
    by_pass = groupby(zip(runs, ends, strict=True), lambda pair: (pair[1] - 1) // size)
    return [[run for run, _ in pairs] for _, pairs in by_pass]


def _needed(trial: Bool[Tensor, "last src"], read: int) -> Bool[Tensor, "needed src"]:
    """Cut a trial to start at the first position that is read, or that changes and is
    seen later.
    """
    before = trial.shape[1] - len(trial)
    matters = (trial.tril(before).any(1).cumsum(0) > 0) & (~trial[:, before:]).tril(-1).any(0)
    matters[-read:] = True
    return trial[int(matters.nonzero()[0]) :]


def _in_pieces(
    host: Host, cache: Cached, row: Row, unseen: Unseen, answer: list[int], head: Readout
) -> Logprobs | None:
    """Run long trials one at a time.

    A long trial takes the answer's place in the cache, so it scores no keys for nothing.
    """
    (_, last, length), parts = unseen.shape, []
    first, control = length - len(answer), min(_CONTROL, len(answer))
    logits = _pass(host, cache, row, [unseen.new_zeros(control, length)], head)
    if not _agree(host, logits, _as_before(head, slice(-control, None))):
        return None
    # Some rotary embeddings depend on the last position in a pass, so each has the input's.
    end = unseen.new_zeros(1, length)
    for trial in unseen:
        stop = length - last
        for piece in trial.chunk(-(-last // _PACKED)):
            start, stop = stop, stop + len(piece)
            _shorten(cache, start)
            logits = _pass(host, cache, row, [piece[:, :stop], end], head)[:-1]
            parts.append(token_logprobs(logits, answer[max(0, start - first) :][: len(logits)]))
    _shorten(cache, length - last)  # It now holds the last trial, so the real run goes back in.
    for stop in (*range(length - last + _PACKED, length, _PACKED), length):
        held = _held(cache).get_seq_length()
        _pass(host, cache, row, [unseen.new_zeros(stop - held, stop), end], head)
        _shorten(cache, stop)
    return torch.cat(parts).view(len(unseen), -1)


def _pass(
    host: Host, cache: Cached, row: Row, runs: list[Bool[Tensor, "last stop"]], head: Readout
) -> Float[Tensor, "read d_vocab"]:
    """Run some trials on the cache.

    One row holds all runs. Each sees the cache up to its first position, and then itself.
    """
    held, device = _held(cache).get_seq_length(), host.device
    ids = torch.tensor(row.ids, device="cpu")
    spans = [(run, run.shape[1] - len(run)) for run in runs]
    positions = torch.cat([torch.arange(start, run.shape[1], device="cpu") for run, start in spans])
    cached = torch.cat([pad(~run[:, :start], (0, held - start)) for run, start in spans])
    own = torch.block_diag(*(~run[:, start:] for run, start in spans)).tril()
    distance = positions[:, None] - torch.cat([torch.arange(held, device="cpu"), positions])
    mask = _as_the_model_takes(host, torch.cat([cached, own], 1), distance)
    kept = (positions >= len(ids) - head.features.shape[1]).nonzero().T
    features, stop = [], EarlyStop()

    def at_unembedding(u: Tensor) -> Tensor:
        features.append(pick(u, kept))
        if host.has_stock_head:  # Its logits are then made as the first pass's were.
            stop.now()
        return features[0]

    pictures: Any = nullcontext()
    if row.sight and host.tower:
        is_seen = ids == row.sight.token_id
        which = (is_seen.cumsum(0) - 1)[positions][is_seen[positions]]
        pictures = host.tower.placing(is_seen[None, positions], row.sight.features[which])
    with (
        pictures,
        host.running(),
        intercept(host.find(host.head.unembed), "in", at_unembedding),
        stop,
    ):
        given = {"attention_mask": mask, "position_ids": positions[None].to(device), **cache}
        try:
            return host.inner(ids[positions][None].to(device), **given).logits[0]
        except (RuntimeError, TypeError, ValueError, LookupError, AttributeError) as error:
            if is_out_of_memory(error):
                raise
            raise _Unfit from error  # Each model that makes its own masks refuses ours in its way.
    return replace(head, features=features[0]).activation()[0]


def _held(cache: Cached) -> Any:
    return next(iter(cache.values()))


def _shorten(cache: Cached, length: int) -> None:
    _held(cache).crop(length - _held(cache).get_seq_length())


def _as_before(head: Readout, targets: slice) -> Float[Tensor, "1 read d_vocab"]:
    return centre(replace(head, features=head.features[:, targets]).logits)


def _agree(
    host: Host, logits: Float[Tensor, "read d_vocab"], expected: Float[Tensor, "1 read d_vocab"]
) -> bool:
    again = centre(logits[None].to(expected))
    # Two passes round differently in every layer, so one step's tolerance is too little.
    tolerance = 5 * tolerance_of(logits, host.weight)
    return bool(checks.excess(again, expected, tolerance, checks.size(expected)).max() <= 0)


def _as_the_model_takes(
    host: Host, seen: Bool[Tensor, "dest src"], distance: Int[Tensor, "dest src"]
) -> Tensor | dict[str, Tensor]:
    def added(allowed: Tensor) -> Tensor:
        zeros = torch.zeros(1, 1, *allowed.shape, dtype=host.weight.dtype, device=host.device)
        return zeros.masked_fill_(~allowed.to(host.device), torch.finfo(zeros.dtype).min)

    window = host.setting("sliding_window")
    if not window or distance.max() < window:
        return added(seen)
    near = added(seen & (distance < window))
    if host.setting("layer_types") is None:
        return near
    return {"full_attention": added(seen), "sliding_attention": near}


def with_full_passes(
    host: Host, model_inputs: ModelInputs, unseen: Unseen, answer: list[int]
) -> Logprobs:
    """Run each trial as a whole pass. `feed` has a row for each."""
    _, last, length = unseen.shape
    with _Hiding(pad(unseen, (0, 0, length - last, 0))) as mode:
        logprobs = outputs.logprobs(host, model_inputs, answer)
    if mode.count < sum(len(layer.attention) for layer in host.layers()):
        raise AltiError(
            f"{host.name} has attention without torch's softmax, so no source can be hidden from "
            'it. Use method="delete".'
        )
    return logprobs


class _Hiding(TorchFunctionMode):
    def __init__(self, unseen: Bool[Tensor, "batch dest src"]) -> None:
        super().__init__()
        self.unseen, self.count = unseen[:, None], 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, length = kwargs or {}, self.unseen.shape[-1]
        if func is scaled_dot_product_attention:
            self.count += 1
            return self._sdpa(func, **operators.sdpa_arguments(args, kwargs))
        # A sink is one more column.
        shapes = (length, length), (length, length + 1)
        if func in _OF_SCORES and args and args[0].ndim > 2 and args[0].shape[-2:] in shapes:
            self.count += func in SOFTMAX
            scores = args[0].reshape(len(self.unseen), -1, *args[0].shape[-2:])
            args = self._hidden(scores).reshape(args[0].shape), *args[1:]
        return func(*args, **kwargs)

    def _sdpa(
        self,
        func: Callable[..., Tensor],
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
        **given: Any,
    ) -> Tensor:
        bias = given["query"].new_zeros(self.unseen.shape)
        if is_causal:
            attn_mask = torch.ones_like(bias[0], dtype=torch.bool).tril()
        if attn_mask is not None:
            is_bias = attn_mask.is_floating_point()
            bias = bias + attn_mask if is_bias else bias.where(attn_mask, -torch.inf)
        return func(**given, attn_mask=self._hidden(bias))

    def _hidden(self, scores: Float[Tensor, "batch head dest src"]) -> Tensor:
        unseen = pad(self.unseen, (0, scores.shape[-1] - self.unseen.shape[-1]))
        return scores.masked_fill(unseen.to(scores.device), -torch.inf)
