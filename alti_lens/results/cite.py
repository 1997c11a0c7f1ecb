"""The result of `al.cite`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Literal

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ..errors import AltiError, check_choice, check_count, option
from ..text.tokens import USER, Span, Tokens
from .base import Ranked, Result, axes
from .objectives import ObjectiveLabel
from .shown import views

_FOOTNOTES = 3  # The most sources that are cited for a statement.
_MINOR = 0.1  # A cited source must score more than this fraction of the statement's best.


class Cited(Ranked):
    """A source with its score. `position` is its index among the sources."""

    name: str  # The name of the passage or file, or else the source's number.
    measured: bool  # Whether the score was measured by deleting the source, and not estimated.

    @property
    def source(self) -> str:
        return self.token

    def __repr__(self) -> str:
        fields = ("position", "name", "source", "score", "measured")
        return f"Cited({', '.join(f'{name}={getattr(self, name)!r}' for name in fields)})"


def _cited(position: int, name: str, source: str, score: Tensor, measured: Tensor | bool) -> Cited:
    cited = Cited(position, source, float(score))
    cited.name, cited.measured = name, bool(measured)
    return cited


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Citations(Result):
    """How much each statement of an answer depends on each source. `str_tokens` is the prompt.

    >>> cited = al.cite(al.load("gpt2"), "Ann is tall. Bob is short.", " So Bob is short.")
    >>> cited.scores.shape
    torch.Size([1, 2])
    """

    scores: Float[Tensor, "statement source"]
    _support: Float[Tensor, " statement"] | None  # None if the question is unknown.
    logprob: Float[Tensor, " statement"]  # the mean over tokens
    method: str
    _by_token: Float[Tensor, "target source"]
    _sources: tuple[str, ...]
    _names: tuple[str, ...]
    _statements: tuple[str, ...]
    _said: tuple[int, ...]  # the answer's positions that are in statements
    _target: Tokens

    # What each of `steps` loses when an earlier one is deleted. None if the method deletes nothing.
    between: Float[Tensor, "step earlier"] | None = None
    # What each statement loses without all sources but the question. None if it was not measured.
    without_all: Float[Tensor, " statement"] | None = None
    _reasoning: tuple[str, ...] = ()  # the sentences before the statements
    incorrect: str | None = None  # the answer whose scores were subtracted
    _measured: Float[Tensor, "statement source"] | None = None  # Format 2 did not record it.
    _authors: tuple[str, ...] = ()  # of each source, as in `Tokens`
    _asked: str = ""  # the prompt's question, if it is known
    # For a prompt with images: the source of each of its tokens, or -1.
    _source_of_token: tuple[int, ...] = ()

    _ALIGNED = ("_sources", "_statements", "_said")
    _KIND = "citations"
    _AXES = axes(
        scores="statement source",
        measured="statement source",
        support="statement",
        logprob="statement",
        without_all="statement",
        between="step earlier",
        by_token="target source",
    )

    @property
    def support(self) -> Float[Tensor, " statement"]:
        """The log-probability that each statement loses per token without all the sources.

        The question is no source here. If it is unknown, this raises an `AltiError`.
        """
        if self._support is None:
            raise AltiError(
                "`support` must not count the question as evidence, and this prompt does not show "
                'which text is the question. Call cite with question="...", or with '
                'question="" if there is none, or pass only the passages as sources=.'
            )
        return self._support

    @property
    def steps(self) -> list[str]:
        """The rows and columns of `between`: the sentences of any reasoning, then the statements.

        >>> cited = al.cite(al.load("gpt2"), "Ann is tall.", " She is. Bob is not.")
        >>> cited.steps, cited.between.shape
        (['She is.', 'Bob is not.'], torch.Size([2, 2]))
        """
        return [*self._reasoning, *self._statements]

    @property
    def measured(self) -> Bool[Tensor, "statement source"]:
        """True where the score was measured by deleting the source, and False for an estimate."""
        if self._measured is None:
            return torch.zeros_like(self.scores, dtype=torch.bool)
        return self._measured >= 1

    @property
    def answer(self) -> str:
        """The answer, with any reasoning before it."""
        return "".join(self._target.pieces)

    @property
    def sources(self) -> list[str]:
        """The columns of `scores`."""
        return list(self._sources)

    @property
    def names(self) -> list[str]:
        """The sources' names: the keys of `sources=` if it was a dict, or else their numbers.

        >>> al.cite(al.load("gpt2"), "Ann is tall.", " She is.", {"note": "Ann is tall."}).names
        ['note']
        """
        return list(self._names or map(str, range(len(self._sources))))

    @property
    def statements(self) -> list[str]:
        """The rows of `scores`: the answer's sentences, after any reasoning.

        >>> al.cite(al.load("gpt2"), "Ann is tall.", " She is. Bob is not.").statements
        ['She is.', 'Bob is not.']
        """
        return list(self._statements)

    def top(
        self, k: int = 3, statement: int | None = None, *, of: Span | None = None
    ) -> list[Cited]:
        """Return the sources with the highest scores.

        Args:
            k: how many to return.
            statement: the index of a statement. By default the scores of all statements are summed.
            of: words of the answer, as text or positions, in place of a statement.

        Returns:
            The `position`, `name`, `source` and `score` of each, and whether it was `measured`.

        Raises:
            AltiError: if `k` is below 1, or there is no such statement.

        >>> cited = al.cite(al.load("gpt2"), "Ann is tall. Bob is short.", " So Bob is short.")
        >>> cited.top(1, statement=0)[0].source
        'Bob is short.'
        """
        check_count("k", k)
        scores = self._scores_for(statement, of)
        measured = self.measured.all(0) if statement is None else self.measured[statement]
        names, order = self.names, scores.argsort(descending=True, stable=True)[:k].tolist()
        return [_cited(j, names[j], self._sources[j], scores[j], measured[j]) for j in order]

    def footnotes(self, statement: int | None = None) -> list[Cited]:
        """Return the sources to cite: at most three, each with over a tenth of the best's score.

        Hiding one block of an image costs little, since its neighbours show the same. So an image
        of several sources also counts as one source, which has the position -1 and the name
        "image". Its score is `without_all` if the question is the only other source, and
        otherwise the sum of its blocks, as an estimate.

        Args:
            statement: the index of a statement. By default the scores of all statements are summed.

        Returns:
            The sources as `top` returns them. The list is empty if none has a positive score.

        Raises:
            AltiError: if there is no such statement.

        >>> cited = al.cite(al.load("gpt2"), "Ann is tall. Bob is short.", " So Bob is short.")
        >>> cited.footnotes(0)[0].source
        'Bob is short.'
        """
        ranked = [*self.top(_FOOTNOTES, statement), *self._whole_image(statement)]
        ranked.sort(key=lambda cited: -cited.score)
        return [one for one in ranked[:_FOOTNOTES] if one.score > _MINOR * ranked[0].score > 0]

    def _whole_image(self, statement: int | None) -> list[Cited]:
        """Return the sources that lie in images as one source, if there are several."""
        owners = zip(self._source_of_token, self._tokens.boxes, strict=False)
        blocks = {source for source, box in owners if box and source >= 0}
        if len(blocks) < 2:
            return []
        score, is_measured = self._scores_for(statement, None)[sorted(blocks)].sum(), False
        texts = (source for j, source in enumerate(self._sources) if j not in blocks)
        if self.without_all is not None and all(text.strip() in self._asked for text in texts):
            score = self.without_all.sum() if statement is None else self.without_all[statement]
            is_measured = True
        what = "the whole image" if len(self._tokens.images) == 1 else "all the images"
        return [_cited(-1, "image", what, score, is_measured)]

    def heatmap(
        self, image: int = 0, statement: int | None = None, *, of: Span | None = None
    ) -> Float[Tensor, "height width"]:
        """Spread the score of each source in an image evenly over its tokens' pixels.

        Args:
            image: the index of the image in the prompt.
            statement: the index of a statement. By default the scores of all statements are summed.
            of: words of the answer, as text or positions, in place of a statement.

        Returns:
            A value for each pixel of your own image.

        Raises:
            AltiError: if the prompt had no such image.

        >>> from PIL import Image
        >>> model = al.load("HuggingFaceTB/SmolVLM-256M-Instruct")
        >>> red = Image.new("RGB", (80, 60), "red")
        >>> parts = [{"type": "image", "image": red}, {"type": "text", "text": "Which colour?"}]
        >>> chat, options = [{"role": "user", "content": parts}], {"do_image_splitting": False}
        >>> al.cite(model, chat, "Red.", "regions", chat_options=options).heatmap().shape
        torch.Size([60, 80])
        """
        return self._heatmap(self._scores_for(statement, of) @ self._to_tokens(), image)

    def _to_tokens(self) -> Float[Tensor, "source src"]:
        """Return the matrix that splits each source's score evenly among its tokens."""
        owners = torch.tensor(self._source_of_token or [-1] * len(self._tokens), device="cpu")
        members = (owners == torch.arange(len(self._sources), device="cpu")[:, None]).float()
        return members / members.sum(1, keepdim=True).clamp_min(1)

    def _scores_for(self, statement: int | None, of: Span | None) -> Float[Tensor, " source"]:
        """Return the sources' scores for one statement, for some words, or for the whole answer."""
        if statement is None:
            if of is None:
                return self.scores.sum(0)
            return self._by_token[self._target.find(of)].sum(0)
        if statement not in range(-len(self.scores), len(self.scores)):
            raise AltiError(f"statement={statement!r} is not one of 0 to {len(self.scores) - 1}.")
        if of is not None:
            raise AltiError("Give statement= or of=, not both.")
        return self.scores[statement]

    def merge(self, spans: Literal["messages"] = "messages") -> "Citations":
        """Add up the sources of each message of a chat.

        Args:
            spans: only "messages".

        Returns:
            Citations with a source for each message. A sum of several scores does not count as
            measured. To measure whole messages, call `cite` with `sources="messages"`.

        Raises:
            AltiError: if the prompt was no chat.

        >>> model = al.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> chat = [{"role": "user", "content": "Ann is tall. Is she?"}]
        >>> al.cite(model, chat, "Yes.").merge("messages").names
        ['0: user']
        """
        check_choice("spans", spans, ["messages"])
        names = [name for name in dict.fromkeys(self._authors) if name not in ("", USER)]
        if not names:
            raise AltiError("This result's prompt was no list of messages. Cite the chat itself.")
        # Two copies of a source each hold the score of both, so only the first counts.
        first_of = {source: j for j, source in reversed(list(enumerate(self._sources)))}
        is_first_copy = [first_of[source] == j for j, source in enumerate(self._sources)]
        in_message = torch.tensor(
            [[author == name for name in names] for author in self._authors], device="cpu"
        )
        to_messages = (in_message & torch.tensor(is_first_copy, device="cpu")[:, None]).float()
        is_measured = (self.measured.float() @ to_messages == 1) & (in_message.sum(0) == 1)
        message_of_source = {
            j: names.index(author) for j, author in enumerate(self._authors) if author in names
        }
        texts = (" ".join(compress(self._sources, column)) for column in in_message.T)
        return self._derive(
            "merge",
            scores=self.scores @ to_messages,
            _by_token=self._by_token @ to_messages,
            _measured=is_measured.float(),
            _sources=tuple(texts),
            _names=tuple(names),
            _authors=tuple(names),
            _source_of_token=tuple(message_of_source.get(j, -1) for j in self._source_of_token),
        )

    def __sub__(self, other: "Citations") -> "Citations":
        """Subtract source by source. Sources pair off by their names, or else by their texts."""
        if isinstance(other, Sequence) and len(other) == 1:
            other = other[0]
        if not isinstance(other, Citations):
            return super().__sub__(other)
        is_named = self._names and self._names == other._names
        if not is_named and self._sources != other._sources:
            raise AltiError(
                "These citations have other sources. Give both calls their passages in a dict with "
                "the same names, in the same order."
            )
        if self.statements != other.statements:
            raise AltiError(
                f"These citations have other statements. Give both calls one {option('answer')}."
            )
        layout = "_sources", "_tokens", "_authors", "_asked", "_source_of_token"
        alike = replace(other, **{name: getattr(self, name) for name in layout})
        difference = super().__sub__(alike)
        return replace(difference, _measured=(self.measured & other.measured).float())

    @property
    def _explains(self) -> ObjectiveLabel:
        if self.incorrect is None:
            return ObjectiveLabel("log-probability", None)
        return ObjectiveLabel("log-probability difference", None)

    def _settled(self) -> "Citations":
        return replace(self, _measured=self.measured.float())

    def __repr__(self) -> str:
        return views().list_citations(self)

    def _axis_tokens(self, axis: str) -> Tokens | None:
        if axis == "source":
            return Tokens.of_names(self._sources)
        if axis == "statement":
            return Tokens.of_names(self._statements)
        if axis in ("step", "earlier"):
            return Tokens.of_names(self.steps)
        return self._target
