"""The result of `al.alti_plus`."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ..equations.plus import coverage, metrics, pooled
from ..errors import AltiError
from ..text.tokens import Span, Tokens
from .base import Shares, axes
from .grouping import Grouping, Spans, tokens_without_bos, without_first, zero_first


class Link(NamedTuple):
    """Two aligned words. Words are counted from 0, at spaces, without special tokens."""

    source: int
    target: int
    source_word: str
    target_word: str


@dataclass(frozen=True)
class Hallucination:
    """A hallucination score, which is higher the less the target relies on the source.

    Forced tokens, such as a language tag, count in neither `score` nor `logprob`.
    """

    score: float
    token_scores: Float[Tensor, " target"]
    logprob: float  # the mean over tokens
    flagged: bool | None  # None without a threshold


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PlusResult(Shares):
    """How much each target token draws on the source, and on the target tokens before it.

    Row `t` explains target token `t`. A row of `source` and `prefix` together sums to 1.

    `str_tokens` names the columns of `source`, and `prefix_tokens` those of `prefix`.

    >>> t5, source = al.load("google-t5/t5-small"), "translate English to German: My house"
    >>> out = al.alti_plus(t5, source, "Mein Haus")
    >>> out.source.shape
    torch.Size([3, 8])
    """

    source: Float[Tensor, "target src"]
    prefix: Float[Tensor, "target target"]
    logprob: Float[Tensor, " target"]
    # An encoder-decoder's layers. The last column of `cross` is the residual.
    encoder_self: Float[Tensor, "layer src src"] | None
    decoder_self: Float[Tensor, "layer target target"] | None
    cross: Float[Tensor, "layer target src_and_residual"] | None
    n_forced: int  # how many of the first target tokens the model had no choice in
    _target: Tokens
    _history: Tokens  # the columns of `prefix`

    _sink: Float[Tensor, " target"] | None = None

    _ALIGNED = ("n_forced",)
    _KIND = "alti_plus"
    _AXES = axes(scores="src", source="target src", prefix="target prefix", logprob="target")

    def _axis_tokens(self, axis: str) -> Tokens | None:
        return {"src": self._tokens, "target": self._target, "prefix": self._history}.get(axis)

    @property
    def target_tokens(self) -> list[str]:
        """Each target token as text."""
        return list(self._target.strings)

    @property
    def target_ids(self) -> list[int]:
        """Each target token's id."""
        return list(self._target.ids)

    @property
    def prefix_tokens(self) -> list[str]:
        """The columns of `prefix`: in an encoder-decoder, the decoder's input.

        >>> t5, source = al.load("google-t5/t5-small"), "translate English to German: My house"
        >>> out = al.alti_plus(t5, source, "Mein Haus")
        >>> out.prefix_tokens
        ['<pad>', ' Mein', ' Haus']
        """
        return list(self._history.strings)

    @property
    def target_text(self) -> str:
        """The target, without special tokens."""
        pairs = zip(self._target.pieces, self._target.special, strict=True)
        text = "".join(piece for piece, special in pairs if not special)
        return text if self.info.kind == "decoder" else text.strip()

    @property
    def sink(self) -> Float[Tensor, " target"]:
        """Each target token's share from a decoder's first position, which idle heads attend to.

        It is column 0 of `source`, and counts neither in `scores` nor for any span.
        """
        return torch.zeros_like(self.logprob) if self._sink is None else self._sink

    @property
    def _without_sink(self) -> Float[Tensor, "target src"]:
        """`source` with the sink's column zeroed. A merge has already taken the sink out."""
        if self._sink is None or "merge" in self.info.derived:
            return self.source
        return zero_first(self.source)

    @property
    def scores(self) -> Float[Tensor, " src"]:
        """Each source token's mean share of the tokens that the model chose."""
        return self._without_sink[self.n_forced :].mean(0)

    @property
    def terms(self) -> dict[str, float]:
        """The mean shares that sum to 1, by name. "tokens" are those of the source."""
        shares = {"tokens": self.share()} | self._other_shares
        return {name: float(share[self.n_forced :].mean()) for name, share in shares.items()}

    @property
    def _other_shares(self) -> dict[str, Float[Tensor, " target"]]:
        """Each target token's shares from all but the source, by name."""
        shares = {"the answer's earlier tokens": self.prefix.sum(1)}
        if self._sink is not None:
            shares["the sink"] = self._sink
        return shares | {f"your edit at {name}": share for name, share in self.edits.items()}

    def share(self, span: Span | None = None) -> Float[Tensor, " target"]:
        """Return how much the target draws on the source, or on a part of it.

        Args:
            span: a part of the source, as text or positions. By default the whole source.

        Returns:
            Each target token's share.

        Raises:
            AltiError: if the span is not in the source, or occurs twice.

        >>> t5, source = al.load("google-t5/t5-small"), "translate English to German: My house"
        >>> out = al.alti_plus(t5, source, "Mein Haus")
        >>> int(out.share("house").argmax())
        1
        """
        if span is None:
            return self._without_sink.sum(1)
        return self._without_sink[:, self._tokens.find(span)].sum(1)

    def metrics(self) -> dict[str, float]:
        """Return the 18 metrics of Dale et al. (2023).

        Returns:
            Each metric by its name in the stopes library.
            `avg_sc_wo_lang` is NaN for a one-token target.

        Raises:
            AltiError: after `merge` or another change.

        >>> t5, source = al.load("google-t5/t5-small"), "translate English to German: My house"
        >>> out = al.alti_plus(t5, source, "Mein Haus")
        >>> len(out.metrics())
        18
        """
        self._require_underived("the metrics")
        return metrics(self.source)

    def hallucination(self, threshold: float | None = None) -> Hallucination:
        """Return the hallucination score: 1 minus the source's share, with the sink left out.

        Args:
            threshold: flag a score at or above this value. `al.calibrate` chooses one.

        Returns:
            The `score`, `token_scores`, mean `logprob`, and whether it is `flagged`.

        Raises:
            AltiError: after `merge` or another change.

        >>> t5, source = al.load("google-t5/t5-small"), "translate English to German: My house"
        >>> out = al.alti_plus(t5, source, "Mein Haus")
        >>> out.hallucination(0.9).flagged
        False
        """
        self._require_underived("the hallucination score")
        scores = 1 - self.share() / (1 - self.sink).clamp_min(1e-30)
        score = float(scores[self.n_forced :].mean())
        flagged = None if threshold is None else score >= threshold
        return Hallucination(score, scores, float(self.logprob[self.n_forced :].mean()), flagged)

    def coverage(self, span: Span | None = None) -> float:
        """Return how well source and target tokens pair off in cross-attention.

        Args:
            span: the source without its instruction. By default all but the special tokens.

        Returns:
            A number from 0 to 1. A low value suggests a hallucination.

        Raises:
            AltiError: for a decoder-only model, or after `merge` or another change.

        >>> t5, source = al.load("google-t5/t5-small"), "translate English to German: My house"
        >>> out = al.alti_plus(t5, source, "Mein Haus")
        >>> 0 < out.coverage("My house") < 1
        True
        """
        if span is None:
            span = [k for k, special in enumerate(self._tokens.special) if not special]
        columns = self._tokens.find(span)
        return coverage(self._cross("coverage")[:, self.n_forced :, columns])

    def _cross(self, what: str) -> Float[Tensor, "layer target src"]:
        """Return the cross-attention shares without the residual. `what` names their use."""
        self._require_underived(what)
        if self.cross is None:
            raise AltiError(
                f"Without cross-attention there is no {what}. Use merge().source instead."
            )
        return self.cross[..., :-1]

    def alignments(self, layer: int | Literal["pooled"] = -2) -> list[Link]:
        """Link each target word to the source word that contributes most in cross-attention.

        Args:
            layer: a decoder layer's index, or "pooled", which uses all layers and makes fewer
                errors on T5.

        Returns:
            A link for each target word: `source`, `target`, `source_word` and `target_word`.

        Raises:
            AltiError: for a decoder-only model, or after `merge` or another change.

        >>> t5, source = al.load("google-t5/t5-small"), "translate English to German: My house"
        >>> out = al.alti_plus(t5, source, "Mein Haus")
        >>> out.alignments()[1].source_word
        'house'
        """
        cross = self._cross("alignment")
        if layer != "pooled" and layer not in range(-len(cross), len(cross)):
            raise AltiError(f"The decoder has {len(cross)} layers, and no layer {layer!r}.")
        weights = pooled(cross) if layer == "pooled" else cross[layer]
        return align(weights, self._tokens, self._target)

    def merge(self, spans: Spans | None = None) -> "PlusResult":
        """Merge both sides into words, or the source into named spans.

        Args:
            spans: a dict from each span's name to its text, positions or `Box`. "messages" merges
                each message of a chat, and "regions" each region of an image. By default, tokens
                merge into words.

        Returns:
            A new result, without the layers' matrices.

        Raises:
            AltiError: if a span is not in the text, occurs twice or overlaps another.

        >>> t5, source = al.load("google-t5/t5-small"), "translate English to German: My house"
        >>> out = al.alti_plus(t5, source, "Mein Haus")
        >>> out.merge({"task": slice(5)}).str_tokens
        ['task', ' My', ' house', '</s>']
        """
        return self._grouped(Grouping.by(self._tokens, spans), words=spans is None)

    def _grouped(self, source: Grouping, words: bool = False) -> "PlusResult":
        target_spans: Spans | None = None if words else {}  # With no spans, tokens stay apart.
        target = Grouping.by(self._target, target_spans, self.n_forced)
        prefix = Grouping.by(self._history, target_spans)

        def averaged(shares: Float[Tensor, " target"]) -> Tensor:
            return target.average(shares[:, None])[:, 0]

        return self._derive(
            "merge",
            source=target.average(source.add(self._without_sink)),
            _sink=None if self._sink is None else averaged(self._sink),
            prefix=target.average(prefix.add(self.prefix)),
            logprob=target.add(self.logprob),
            edits=self.edits.map(averaged),
            **NO_LAYERS,
            _tokens=source.tokens,
            _target=target.tokens,
            _history=prefix.tokens,
        )

    def without_bos(self) -> "PlusResult":
        """Drop the source's BOS, and scale each row to sum to 1 again.

        Returns:
            A new result, or this same result if it has no BOS.

        Raises:
            AltiError: if the BOS is the only token.

        >>> al.alti_plus(al.load("gpt2"), "The keys", " are").without_bos().str_tokens
        ['The', ' keys']
        """
        if not self.info.bos:
            return self
        self._require_shares("without_bos")
        tokens = tokens_without_bos(self._tokens)
        rows = torch.cat([self._without_sink, self.prefix], 1)
        rows[:, 0] += self.sink
        edits = self.edits.map(lambda share: share / (1 - rows[:, 0]).clamp_min(1e-30))
        rows = without_first(rows, bool(self.edits))
        source, prefix = rows[:, : len(tokens)].clone(), rows[:, len(tokens) :].clone()
        changes = {"source": source, "prefix": prefix, "edits": edits, "_tokens": tokens}
        return self._derive("without_bos", _sink=None, **changes, **NO_LAYERS)


NO_LAYERS: dict[str, Any] = dict.fromkeys(("encoder_self", "decoder_self", "cross"))


def align(weights: Float[Tensor, "target src"], source: Tokens, target: Tokens) -> list[Link]:
    """Link each target word to the source word with the highest weight."""
    sources, targets = source.spoken_words(), target.spoken_words()
    if not sources or not targets:
        return []
    by_word = torch.stack([weights[:, word].sum(1) for word in sources], 1)
    best = [int(by_word[word].mean(0).argmax()) for word in targets]
    return [
        Link(j, i, source.text(sources[j]).strip(), target.text(targets[i]).strip())
        for i, j in enumerate(best)
    ]
