"""The result of `al.attribute`."""

from dataclasses import dataclass, replace

from jaxtyping import Float
from torch import Tensor

from .base import Scored, axes
from .grouping import Grouping, Spans, tokens_without_bos
from .objectives import ObjectiveLabel, objective_name


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Attribution(Scored):
    """One score for each input token, by any method.

    >>> keys = al.attribute(al.load("gpt2"), "The keys to the cabinet", method="erasure")
    >>> keys.method
    'erasure'
    """

    scores: Float[Tensor, " src"]
    method: str
    answer: str | None = None  # The explained answer, if the method needs one.
    incorrect: str | None = None
    at: str | None = None  # Where the objective was read, if not at the logits.
    metric: str | None = None  # "logprob", or "function" for a direction or your own.
    # For frozen-linear: the objective, and the part of it that comes from no token.
    logit: Float[Tensor, ""] | None = None
    bias: Float[Tensor, ""] | None = None
    # For an answer of several tokens: the summed scores of its own earlier tokens.
    from_answer: Float[Tensor, ""] | None = None
    _pos: int | None = None  # The position of the prediction, if it is one token.

    _KIND = "attribution"
    _AXES = axes(scores="src")

    @property
    def terms(self) -> dict[str, float]:
        """The summed scores by name: of the tokens, your edits and the answer's earlier tokens.

        With frozen-linear, "biases" makes them sum to `logit`. A lone logit has no such term, since
        that would mostly be the mean logit, which a softmax ignores.
        """
        terms = {"tokens": float(self.scores.sum())} | self._edit_terms()
        if self.from_answer is not None:
            terms["the answer's earlier tokens"] = float(self.from_answer)
        if self.logit is not None and (self.incorrect is not None or self.metric):
            terms["biases"] = float(self.logit) - sum(terms.values())
        return terms

    @property
    def _read_position(self) -> int | None:
        return self._pos

    def _on_prompt(self, length: int) -> "Attribution":
        """Keep the first `length` tokens, and move the forced answer's scores into any `bias`."""
        from_answer = self.scores[length:].sum()
        return replace(
            self,
            scores=self.scores[:length],
            bias=None if self.bias is None else self.bias + from_answer,
            from_answer=from_answer,
            _tokens=self._tokens.take(range(length)),
        )

    def merge(self, spans: Spans | None = None) -> "Attribution":
        """Merge tokens into words or named spans, whose scores add.

        Args:
            spans: a dict from each span's name to its text, positions or `Box`. "messages" merges
                each message of a chat, and "regions" each region of an image. By default, tokens
                merge into words.

        Returns:
            A new result in which each word or span counts as one token.

        Raises:
            AltiError: if a span is not in the text, occurs twice or overlaps another.

        >>> keys = al.attribute(al.load("gpt2"), "The keys to the cabinet", method="erasure")
        >>> keys.merge({"subject": "The keys"}).str_tokens[1:3]
        ['subject', ' to']
        """
        return self._grouped(Grouping.by(self._tokens, spans, copies=self._copies))

    def _grouped(self, groups: Grouping) -> "Attribution":
        scores, pos = groups.add(self.scores), groups.new_position(self._pos)
        return self._derive("merge", scores=scores, _pos=pos, _tokens=groups.tokens)

    def without_bos(self) -> "Attribution":
        """Drop the BOS or [CLS]. The other scores stay as they are.

        Returns:
            A new result, or this same result if it has no BOS.

        Raises:
            AltiError: if the BOS is the only token.

        >>> keys = al.attribute(al.load("gpt2"), "The keys to the cabinet", method="erasure")
        >>> keys.without_bos().str_tokens[0]
        'The'
        """
        if not self.info.bos:
            return self
        bias = self.bias
        if bias is not None:
            bias = bias + self.scores[0]  # The parts still sum to the logit.
        tokens = tokens_without_bos(self._tokens)
        scores, pos = self.scores[1:].clone(), self._pos - 1 if self._pos else None
        return self._derive("without_bos", scores=scores, bias=bias, _pos=pos, _tokens=tokens)

    @property
    def _explains(self) -> ObjectiveLabel | None:
        if self.answer is None:
            return None
        return ObjectiveLabel(objective_name(self.metric, self.incorrect is not None), self.at)
