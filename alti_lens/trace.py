"""The seam between hosts and maths: a run of any model, as steps of one equation.

    output    = norm(residual + attention + local)
    attention = branch_norm(sum(pattern * value @ W_O) + bias)

A block is an attention step (two in a translation decoder) and then a local step, its MLP. Every
explanation asks what is explained (`Objective`), in which run (`Step` and `Edit`), and reads the
attention from whatever the model offers (`Pattern`).

Axes, here and everywhere:
    batch    a row of the padded input        dest     a position that receives
    layer    a block                          src      a position that sends
    head     a query head                     query    a position whose logit is explained
    d_model  the residual stream's width      d_head   a head's width
"""

import functools
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor

from .linear import times
from .scratch import derived, moved

Stream = Float[Tensor, "batch dest d_model"]
Columns = Int[Tensor, "batch query"]
Reads = Float[Tensor, "batch query head d_head"]  # a direction at each head's output
Stack = Literal["encoder", "decoder"]
Kind = Literal["decoder", "encoder", "encoder-decoder"]
ALL = slice(None)


def centre(u: Float[Tensor, "*any d_model"]) -> Float[Tensor, "*any d_model"]:
    return u - u.mean(-1, keepdim=True)


def pick(
    u: Float[Tensor, "batch dest *any"], columns: Columns
) -> Float[Tensor, "batch query *any"]:
    columns = moved(columns, u.device)
    if len(u) == 1:  # `index_select` is the quickest, but first copies what is not contiguous.
        return u.index_select(1, columns[0]) if u.is_contiguous() else u[:, columns[0]]
    rows = derived(
        columns, ("rows", len(u)), lambda: torch.arange(len(u), device=u.device)[:, None]
    )
    return u[rows, columns]


def _like(gain: Tensor | float, u: Tensor) -> Tensor | float:
    return gain.to(u.dtype) if isinstance(gain, Tensor) else gain


@dataclass(frozen=True)
class FrozenNorm:
    """A norm held at the scale of the real run, which makes it affine."""

    centres: bool = False
    gain: Float[Tensor, " d_model"] | float | None = None
    bias: Float[Tensor, " d_model"] | None = None
    sigma: Float[Tensor, "batch dest 1"] | None = None

    def columns(self, u: Float[Tensor, "*any d_model"]) -> Float[Tensor, "*any d_model"]:
        """The part of the map that is the same at every position."""
        u = centre(u) if self.centres else u
        return u if self.gain is None else u * _like(self.gain, u)

    def linear(self, u: Stream) -> Stream:
        u = self.columns(u)
        return u if self.sigma is None else u / self.sigma

    def __call__(self, u: Stream) -> Stream:
        u = self.linear(u)
        return u if self.bias is None else u + self.bias

    def pull(self, direction: Stream) -> Stream:
        """The direction before the norm that reads what `direction` reads after it."""
        w = direction if self.gain is None else direction * self.gain
        w = centre(w) if self.centres else w
        return w if self.sigma is None else w / self.sigma

    def at(self, columns: Columns) -> "FrozenNorm":
        return self if self.sigma is None else replace(self, sigma=pick(self.sigma, columns))


class Pattern(Protocol):
    """Attention weights, given a block at a time."""

    @property
    def shape(self) -> torch.Size: ...

    def block(
        self, rows: slice = ALL, dests: slice = ALL, sources: slice = ALL, fleeting: bool = False
    ) -> Float[Tensor, "batch head dest src"]:
        """A `fleeting` block may be overwritten by the next."""

    def at(self, columns: Columns) -> Float[Tensor, "batch query head src"]: ...


@dataclass(frozen=True)
class StoredPattern:
    weights: Float[Tensor, "batch head dest src"]

    @property
    def shape(self) -> torch.Size:
        return self.weights.shape

    def block(
        self, rows: slice = ALL, dests: slice = ALL, sources: slice = ALL, fleeting: bool = False
    ) -> Tensor:
        return self.weights[rows, :, dests, sources]

    def at(self, columns: Columns) -> Tensor:
        return pick(self.weights.transpose(1, 2), columns).float()


class Jacobian(Protocol):
    def push(self, u: Tensor) -> Tensor: ...

    def pull(self, w: Tensor) -> Tensor: ...

    def at(self, columns: Columns) -> "Jacobian": ...


@dataclass(frozen=True)
class Edit:
    """What a user's hook did, as an affine map at the real run: `x' = J x + offset`.

    `J` is `factor` times the identity, plus `rest`. It never mixes positions.
    """

    name: str  # Empty for what the model does itself: a gate, or a quantised layer's rounding.
    factor: Float[Tensor, "batch dest *head #width"]
    offset: Float[Tensor, "batch dest *head width"]  # It comes from no token.
    rest: Jacobian | None = None

    @property
    def is_scale(self) -> bool:
        """Whether `J` treats all coordinates alike."""
        return self.rest is None and self.factor.shape[-1] == 1

    def push(self, u: Tensor) -> Tensor:
        return self.factor * u if self.rest is None else self.factor * u + self.rest.push(u)

    def pull(self, w: Tensor) -> Tensor:
        return self.factor * w if self.rest is None else self.factor * w + self.rest.pull(w)

    def at(self, columns: Columns) -> "Edit":
        rest = self.rest and self.rest.at(columns)
        return Edit(self.name, pick(self.factor, columns), pick(self.offset, columns), rest)


Edits = tuple[Edit, ...]


class BranchEdits(NamedTuple):
    """Along an attention's way to the stream, in order."""

    heads: Edits = ()  # of `pattern * value`
    results: Edits = ()  # of each head's part after W_O
    output: Edits = ()  # of their sum, with the bias
    added: Edits = ()  # of that after the branch's norm


@dataclass(frozen=True)
class Attention:
    pattern: Pattern
    # Both in the model's dtype. The heads of a group share their values.
    value: Float[Tensor, "batch src group d_head"]
    W_O: Float[Tensor, "head d_head d_model"]
    bias: Float[Tensor, " d_model"] | None = None
    norm: FrozenNorm = FrozenNorm()
    cross: bool = False
    edits: BranchEdits = field(default_factory=BranchEdits)
    # What the invariant form took out of `value`.
    value_bias: Float[Tensor, "head d_head"] | None = None
    # Whether the pattern is known to be zero above its diagonal.
    causal: bool = False
    # The heads' outputs as the model computed them, before any edit.
    z: Float[Tensor, "batch dest head d_head"] | None = None
    # After a short convolution: what each source sends by way of the next token, and the next.
    delayed: tuple[Float[Tensor, "batch src head d_head"], ...] = ()
    as_one: bool = False  # whether results count its heads as one

    def routes(self) -> list["Attention"]:
        """Attentions without a convolution, whose sum this is."""
        if not self.delayed:
            return [self]
        weights = torch.nn.functional.pad(self.pattern.block(), (0, len(self.delayed)))
        patterns = weights.unfold(-1, self.pattern.shape[-1], 1).unbind(-2)
        return [
            replace(self, pattern=StoredPattern(pattern), value=value, delayed=())
            for pattern, value in zip(patterns, (self.value, *self.delayed), strict=True)
        ]

    def values(self, sources: slice = ALL) -> Float[Tensor, "batch src head d_head"]:
        value = self.value[:, sources].float()
        groups, heads = value.shape[2], len(self.W_O)
        return value if groups == heads else value.repeat_interleave(heads // groups, 2)

    def sent(self, reads: Reads, sources: slice = ALL) -> Float[Tensor, "batch head query src"]:
        """Each source's value along `reads`, laid out as a pattern is."""
        return (self.values(sources).transpose(1, 2) @ reads.permute(0, 2, 3, 1)).mT


@dataclass(frozen=True)
class Step:
    stack: Stack
    layer: int
    residual: Stream
    output: Stream
    attention: Attention | None = None
    local: Stream | None = None
    norm: FrozenNorm = FrozenNorm()
    # The invariant form ignores the stream's mean, where the model's own norms do.
    centred: bool = False
    # With `local`, the edits that made it what it is. Alone, the step is one edit of the stream.
    edits: Edits = ()
    # Where an edit comes between the sum and its norm: that norm without it, to measure parts in.
    unedited_norm: FrozenNorm | None = None
    total: Stream | None = None  # the sum before `norm`, where there is one

    @property
    def edits_stream(self) -> bool:
        return bool(self.edits) and self.local is None


@dataclass(frozen=True)
class Dense:
    """A dense layer of a model's head, with its activation frozen as `act(a) / a`."""

    weight: Float[Tensor, "d_model d_model"]
    bias: Float[Tensor, " d_model"]
    gate: Float[Tensor, "batch query d_model"]


@dataclass(frozen=True)
class Readout:
    """From the last step's output at the explained positions to the explained activation.

    That is `W_U` and `b_U` on `features`, or `features` itself where there is no `W_U`.
    """

    dense: Dense | None
    norm: FrozenNorm
    features: Float[Tensor, "batch query d_model"]
    tolerance: float
    W_U: Float[Tensor, "d_model d_vocab"] | None = None
    b_U: Float[Tensor, " d_vocab"] | None = None
    scale: float = 1
    cap: float | None = None
    edits: Edits = ()  # of the activation, before `scale`

    def uncapped(self) -> Float[Tensor, "batch query d_vocab"]:
        values = self.features
        if self.W_U is not None:
            values = times(values, self.W_U).float()
        if self.b_U is not None:
            values = values + self.b_U
        for edit in self.edits:
            values = edit.push(values) + edit.offset
        return values if self.scale == 1 else values * self.scale

    @functools.cached_property
    def logits(self) -> Float[Tensor, "batch query d_vocab"]:
        """The activation, for those who do not change it."""
        return self.activation()

    def activation(self) -> Float[Tensor, "batch query d_vocab"]:
        values = self.uncapped()
        return values if self.cap is None else self.cap * torch.tanh(values / self.cap)


@dataclass(frozen=True)
class Objective:
    """What is explained: `value = direction . stream + remainder`, after the run's last step."""

    direction: Float[Tensor, "batch query d_model"]
    remainder: Float[Tensor, "batch query"]
    value: Float[Tensor, "batch query"]
    rounding: Float[Tensor, "batch query"]  # how far the parts may miss `value`
    edits: tuple[tuple[str, Float[Tensor, "batch query"]], ...] = ()  # inside `remainder`
