"""The result of `al.alti_logit`."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import AltiError
from ..trace.graph import head_name
from .base import Scored, axes
from .grouping import REST, Grouping, Spans, head_labels, tokens_without_bos, top_heads
from .objectives import ObjectiveLabel, objective_name

Scalar = Float[Tensor, ""]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LogitResult(Scored):
    """A logit, and the parts that sum to it.

    In an encoder-decoder, `src` is the `n_source` source tokens and then the decoder's input.

    >>> why = al.alti_logit(al.load("gpt2"), "The keys to the cabinet", " are", " is")
    >>> bool((why.scores.sum() + why.mlp.sum() + why.bias - why.logit).abs() < 1e-3)
    True
    """

    scores: Float[Tensor, " src"]  # by_layer summed, plus `embed` at `pos`
    by_layer: Float[Tensor, "layer src"]  # routed to the input tokens
    direct: Float[Tensor, "layer head src"]  # before routing
    mlp: Float[Tensor, " layer"]
    patched: Float[Tensor, "layer head"]  # head outputs that hooks replaced; a part of `bias`
    embed: Scalar
    bias: Scalar
    logit: Scalar  # before `soft_cap`, where the model has one
    answer: str
    answer_id: int | None
    incorrect: str | None
    incorrect_id: int | None
    pos: int | None
    n_source: int
    soft_cap: float | None
    at: str | None = None  # where the objective was read, if not at the logits
    metric: str | None = None  # "logprob", or "function" for a direction or your own
    probability: Scalar | None = None  # of a class, or of a lone answer of one token
    # A lone logit minus the mean logit, which a softmax ignores. `bias` holds that mean.
    centred_logit: Scalar | None = None
    # For an answer of several tokens: what its own earlier tokens add. It is a part of `bias`.
    from_answer: Scalar | None = None

    _sink: Scalar | None = None
    # What each head passes on from no input token: its values' bias, and what it reads from the
    # answer's own tokens. It is a part of `bias`.
    _constants: Float[Tensor, "layer head"] | None = None

    _ALIGNED = ("n_source",)
    _KIND = "alti_logit"
    _AXES = axes(
        scores="src",
        unrouted="src",
        by_layer="layer src",
        direct="layer head src",
        heads="layer head",
        patched="layer head",
        mlp="layer",
    )

    @property
    def sink(self) -> Scalar:
        """The first position's contribution as an attention sink. It is a part of `bias`."""
        return torch.zeros_like(self.bias) if self._sink is None else self._sink

    @property
    def terms(self) -> dict[str, float]:
        """The parts by name. They sum to `centred_logit` if there is one, and else to `logit`.

        >>> why = al.alti_logit(al.load("gpt2"), "The keys to the cabinet", " are", " is")
        >>> list(why.terms)
        ['tokens', 'MLPs', 'the sink', 'biases']
        """
        terms = {"tokens": float(self.scores.sum()), "MLPs": float(self.mlp.sum())}
        in_bias = self._edit_terms()
        if self.from_answer is not None:
            in_bias["the answer's earlier tokens"] = float(self.from_answer)
        if self._sink is not None:
            in_bias["the sink"] = float(self._sink)
        biases = float(self.bias) - sum(in_bias.values())
        if self.centred_logit is not None:
            biases -= float(self.logit - self.centred_logit)
        return terms | in_bias | {"biases": biases}

    @property
    def unrouted(self) -> Float[Tensor, " src"]:
        """`scores` without ALTI's routing: the paper's baseline "Logit"."""
        return self.direct.sum((0, 1)) + (self.scores - self.by_layer.sum(0))

    @property
    def heads(self) -> Float[Tensor, "layer head"]:
        """Each head's direct logit attribution. It raises for an encoder-decoder's two sets."""
        self._require_heads_apart()
        if self.n_source:
            raise AltiError(
                "An encoder-decoder has two sets of heads. Use direct[..., :n_source].sum(-1) for "
                "cross-attention, and direct[..., n_source:].sum(-1) for self-attention."
            )
        effects = self.direct.sum(-1) + self.patched
        if self._constants is None:
            return effects
        return effects + self._constants

    def head(self, label: str | tuple[int, int]) -> Float[Tensor, " src"]:
        """Return one head's direct effect.

        Args:
            label: the head's label, such as "L9H9", or `(layer, head)`.

        Returns:
            The head's contribution to the logit from each source position.

        Raises:
            AltiError: for a head that the model does not have.

        >>> why = al.alti_logit(al.load("gpt2"), "The keys to the cabinet", " are", " is")
        >>> why.head("L9H9").shape
        torch.Size([6])
        """
        self._require_heads_apart()
        labels = head_labels(*self.patched.shape)
        label = head_name(label)
        if label not in labels:
            raise AltiError(f"{label!r} is not a head. Use {labels[0]!r} to {labels[-1]!r}.")
        return self.direct.flatten(0, 1)[labels.index(str(label))]

    @property
    def _mixes_heads(self) -> bool:
        """Whether a merge has added the parts of cross-attention and self-attention heads."""
        return self.info.kind == "encoder-decoder" and not self.n_source

    def _require_heads_apart(self) -> None:
        if self._mixes_heads:
            raise AltiError(
                "A span here adds what cross-attention and self-attention read. Take the heads "
                "from the result before merge()."
            )

    def top_heads(self, k: int = 5) -> list[tuple[str, float]]:
        """Return the heads that add most to the logit.

        Args:
            k: how many to return. A negative `k` returns the heads that lower the logit most.

        Returns:
            The label and direct effect of each.

        Raises:
            AltiError: for an encoder-decoder.

        >>> why = al.alti_logit(al.load("gpt2"), "The keys to the cabinet", " are", " is")
        >>> len(why.top_heads(-2))
        2
        """
        return top_heads(self.heads, k)

    def merge(self, spans: Spans | None = None) -> "LogitResult":
        """Merge tokens into words or named spans, whose scores add.

        Args:
            spans: a dict from each span's name to its text, positions or `Box`. "messages" merges
                each message of a chat, and "regions" each region of an image. By default, tokens
                merge into words.

        Returns:
            A new result in which each word or span counts as one token.

        Raises:
            AltiError: if a span is not in the text, occurs twice or overlaps another.

        >>> why = al.alti_logit(al.load("gpt2"), "The keys to the cabinet", " are", " is")
        >>> why.merge({"subject": "The keys"}).str_tokens[1:3]
        ['subject', ' to']
        """
        return self._grouped(Grouping.by(self._tokens, spans, self.n_source, self._copies))

    def _grouped(self, groups: Grouping) -> "LogitResult":
        source, prefix = set(groups.of[: self.n_source]), set(groups.of[self.n_source :])
        n_source = 0  # Where a span covers both copies of a text, no boundary is left.
        if source and source.isdisjoint(prefix):
            n_source = groups.tokens.names.get(REST, max(source)) + 1
        return self._derive(
            "merge",
            scores=groups.add(self.scores),
            by_layer=groups.add(self.by_layer),
            direct=groups.add(self.direct),
            pos=groups.new_position(self.pos),
            n_source=n_source,
            _tokens=groups.tokens,
        )

    @property
    def _read_position(self) -> int | None:
        return self.pos

    def _on_prompt(self, length: int) -> "LogitResult":
        """Keep the first `length` tokens, and move the forced answer's scores into `bias`."""
        from_answer = self.scores[length:].sum()
        constants = self.direct[..., length:].sum(-1)
        if self._constants is not None:
            constants = self._constants + constants
        return replace(
            self,
            scores=self.scores[:length],
            by_layer=self.by_layer[:, :length],
            direct=self.direct[..., :length],
            embed=self.scores[length - 1] - self.by_layer[:, length - 1].sum(),
            bias=self.bias + from_answer,
            from_answer=from_answer,
            _constants=constants,
            _tokens=self._tokens.take(range(length)),
        )

    @property
    def bos_share(self) -> float:
        """The BOS's fraction of the summed absolute scores. The sink counts for the BOS."""
        bos = (self.scores[0] + self.sink).abs()
        if not self.info.bos or not bos:
            return 0.0
        others = self.scores[1:].abs().sum()
        return float(bos / (bos + others))

    def without_bos(self) -> "LogitResult":
        """Drop the BOS. Its score moves into `bias`, so the parts still sum to the logit.

        Returns:
            A new result, or this same result if it has no BOS.

        Raises:
            AltiError: if the BOS is the only token.

        >>> why = al.alti_logit(al.load("gpt2"), "The keys to the cabinet", " are", " is")
        >>> why.without_bos().str_tokens[0]
        'The'
        """
        if not self.info.bos:
            return self
        return self._derive(
            "without_bos",
            _tokens=tokens_without_bos(self._tokens),
            scores=self.scores[1:].clone(),
            by_layer=self.by_layer[:, 1:].clone(),
            direct=self.direct[..., 1:].clone(),
            bias=self.bias + self.scores[0],
            pos=self.pos - 1 if self.pos else None,
            n_source=max(0, self.n_source - 1),
        )

    @property
    def _explains(self) -> ObjectiveLabel:
        return ObjectiveLabel(objective_name(self.metric, self.incorrect is not None), self.at)
