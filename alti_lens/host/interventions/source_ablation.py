"""Score an answer after some tokens are deleted, or are hidden from a decoder's last positions.

The positions before a trial's first change stay as they were, so only the later ones run again, on
the first pass's key-value cache. A model that cannot use the cache in this way gets a whole pass
for each trial.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from inspect import signature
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
from ..attention import SOFTMAX
from ..capture import checks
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
Unseen = Bool[Tensor, "trial dest src"]
Logprobs = Float[Tensor, " target"]
_PACKED = 512  # Tokens in one pass. Each also scores the other trials' keys, which is wasted.
_CONTROL = 2  # Positions that run again with nothing hidden, as a check.
_PLAINLY_CACHED = {"full_attention", "sliding_attention", "chunked_attention"}
_OF_SCORES = {*SOFTMAX, torch.logsumexp, Tensor.logsumexp}  # Some sinks are weighed by logsumexp.


class _MaskRejected(Exception):
    """The model's own code fails on a cache and a mask of ours, or ignores them."""


@dataclass(frozen=True)
class Trial:
    """A changed input, whose last positions run again."""

    row: Row
    targets: list[int]  # The tokens that its last positions predict.
    unseen: Bool[Tensor, "last src"]  # What each position that runs again cannot see.

    @classmethod
    def from_position(cls, row: Row, targets: list[int], start: int) -> "Trial":
        """Return a trial that hides nothing, and runs again from `start` on."""
        nothing = torch.zeros((), dtype=torch.bool, device="cpu")
        return cls(row, targets, nothing.expand(len(row.ids) - start, len(row.ids)))

    @property
    def start(self) -> int:
        return len(self.row.ids) - len(self.unseen)

    def pieces(self, size: int) -> Iterator["Trial"]:
        """Yield the trial in consecutive pieces of at most `size` positions.

        A pass has to read some logits, so a piece before the targets gets an arbitrary one.
        """
        first_read = len(self.row.ids) - len(self.targets)
        stop = self.start
        for unseen in self.unseen.split(size):
            start, stop = stop, stop + len(unseen)
            targets = self.targets[max(0, start - first_read) : max(0, stop - first_read)] or [0]
            yield Trial(replace(self.row, ids=self.row.ids[:stop]), targets, unseen[:, :stop])


def new_cache(host: Host, row: Row) -> CacheArguments | None:
    """Return the arguments that make a pass fill a cache, or None if trials cannot use one."""
    from transformers import DynamicCache

    if torch.is_autocast_enabled(host.device.type):  # A cache would widen the values' type.
        return None
    if row.sight and host.tower and host.tower.family.marks:  # Our mask and positions are plain.
        return None
    if host.inner is None or host.hooks or {*host.setting("layer_types", ())} - _PLAINLY_CACHED:
        return None
    # These rotary embeddings depend on the input's length, which a deletion changes.
    rotary = str(host.setting("rope_parameters") or host.setting("rope_scaling"))
    if "longrope" in rotary:
        return None
    if "dynamic" in rotary and len(row.ids) > host.setting("max_position_embeddings", 0):
        return None
    parameters = signature(host.inner.forward).parameters
    name = "cache" if "cache" in parameters else "past_key_values"  # Renamed in transformers 5.24.
    if name not in parameters or "position_ids" not in parameters:
        return None
    return {name: DynamicCache(), "use_cache": True}


class CachedPass:
    """The first pass with its key-value cache, on which trials run. The cache never changes."""

    def __init__(
        self, host: Host, cache: CacheArguments, row: Row, head: Readout, batch_tokens: int | None
    ) -> None:
        self.host = host
        self.cache = cache
        self.head = head
        n_control = min(_CONTROL, head.features.shape[1])
        # Only the control's logits are read, so any ids serve as its targets.
        self.control = Trial.from_position(row, [0] * n_control, len(row.ids) - n_control)
        self.expected = _first_pass_logits(head, slice(-n_control, None))
        self.size = max(1, min(_PACKED, batch_tokens or _PACKED) - n_control)
        self.is_checked = False

    def run(self, trials: Sequence[Trial]) -> list[Logprobs] | None:
        """Return the log-probabilities of each trial's targets.

        Return None if the model rejects our mask, or does not reproduce the first pass's logits.
        """
        short = [trial for trial in trials if len(trial.unseen) <= self.size]
        try:
            of_short = iter([part for pack in self._packs(short) for part in self._run_pack(pack)])
            if not self.is_checked:
                self._run_pack([])
            return [
                next(of_short) if len(trial.unseen) <= self.size else self._run_in_pieces(trial)
                for trial in trials
            ]
        except _MaskRejected as reason:
            log.info("%s gets whole passes: %r", self.host.name, reason.__cause__ or reason)
            return None

    def _packs(self, trials: Sequence[Trial]) -> list[list[Trial]]:
        """Share the trials among passes, in order."""
        packs: list[list[Trial]] = []
        room = 0
        for trial in trials:
            if len(trial.unseen) > room:
                packs.append([])
                room = self.size
            packs[-1].append(trial)
            room -= len(trial.unseen)
        return packs

    def _run_pack(self, trials: list[Trial]) -> list[Logprobs]:
        """Run short trials in one pass, beside a control that must give the first pass's logits."""
        runs = [*trials, self.control]
        logits = _pass(self.host, _cropped(self.cache, self.control.start), runs, self.head)
        *by_trial, of_control = logits.split([len(run.targets) for run in runs])
        if not _agree(self.host, of_control, self.expected):
            raise _MaskRejected("The control differs from the first pass.")
        self.is_checked = True
        pairs = zip(by_trial, trials, strict=True)
        return [token_logprobs(part, trial.targets).cpu() for part, trial in pairs]

    def _run_in_pieces(self, trial: Trial) -> Logprobs:
        """Run a long trial alone, on a cache that ends where it starts, to waste no scores."""
        cache = _cropped(self.cache, trial.start)
        parts = [
            token_logprobs(_pass(self.host, cache, [piece], self.head), piece.targets).cpu()
            for piece in trial.pieces(self.size)
        ]
        return torch.cat(parts)[-len(trial.targets) :]


def _pass(
    host: Host, cache: CacheArguments, trials: list[Trial], head: Readout
) -> Float[Tensor, "read d_vocab"]:
    """Run some trials on the cache, and return the logits that predict their targets.

    One row holds all the trials. Each sees the cache up to its first position, and then itself.
    """
    cached_length, device = _kv_cache(cache).get_seq_length(), host.device
    ids = torch.tensor([id for one in trials for id in one.row.ids[one.start :]], device="cpu")
    positions = torch.cat(
        [torch.arange(one.start, len(one.row.ids), device="cpu") for one in trials]
    )
    cached = torch.cat(
        [pad(~one.unseen[:, : one.start], (0, cached_length - one.start)) for one in trials]
    )
    own = torch.block_diag(*(~one.unseen[:, one.start :] for one in trials)).tril()
    distance = positions[:, None] - torch.cat(
        [torch.arange(cached_length, device="cpu"), positions]
    )
    mask = _model_attention_mask(host, torch.cat([cached, own], 1), distance)
    first_read = [
        len(one.row.ids) - len(one.targets) for one in trials for _ in range(len(one.unseen))
    ]
    kept = (positions >= torch.tensor(first_read, device="cpu")).nonzero().T
    features, stop = [], EarlyStop()

    def at_unembedding(unembed_input: Tensor) -> Tensor:
        features.append(pick(unembed_input, kept))
        if host.has_stock_head:  # Its logits are then made as the first pass's were.
            stop.now()
        return features[0]

    images: AbstractContextManager[object] = nullcontext()
    sight = trials[0].row.sight
    if sight and host.tower:  # No trial deletes an image's tokens, so they keep their order.
        feature_rows = [
            k
            for one in trials
            for k in range(
                one.row.ids[: one.start].count(sight.token_id), one.row.ids.count(sight.token_id)
            )
        ]
        images = host.tower.placing((ids == sight.token_id)[None], sight.features[feature_rows])
    with (
        images,
        host.running(),
        intercept(host.find(host.head.unembed), "in", at_unembedding),
        stop,
    ):
        arguments = {"attention_mask": mask, "position_ids": positions[None].to(device), **cache}
        try:
            return host.inner(ids[None].to(device), **arguments).logits[0]
        except (RuntimeError, TypeError, ValueError, LookupError, AttributeError) as error:
            if is_out_of_memory(error):
                raise
            raise _MaskRejected from error  # Models that make their own masks fail in many ways.
    return replace(head, features=features[0]).activation()[0]


def _kv_cache(cache: CacheArguments) -> "DynamicCache":
    kv_cache = next(iter(cache.values()))
    assert not isinstance(kv_cache, bool)
    return kv_cache


def _cropped(cache: CacheArguments, length: int) -> CacheArguments:
    """Return a cache of the first `length` positions. It shares their memory, and may grow."""
    shorter = copy.copy(_kv_cache(cache))
    shorter.layers = [copy.copy(layer) for layer in shorter.layers]
    shorter.crop(length - shorter.get_seq_length())
    return cache | {next(iter(cache)): shorter}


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
) -> Float[Tensor, "trial target"]:
    """Return the answer's log-probabilities in each trial that hides, from whole passes.

    `model_inputs` has a row for each trial.
    """
    with _Hiding(unseen) as mode:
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
