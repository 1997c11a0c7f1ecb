"""The result of `al.cite`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Literal

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ..errors import AltiError, check_choice, check_count
from ..text.tokens import USER, Span, Tokens
from .base import Ranked, Result, axes
from .objectives import Explains
from .shown import views


class Cited(Ranked):
    """A source with its score. `position` counts the sources."""

    name: str  # The passage's or file's, or else its number.
    measured: bool  # Whether a trial gave the score.

    @property
    def source(self) -> str:
        return self.token

    def __repr__(self) -> str:
        fields = ("position", "name", "source", "score", "measured")
        return f"Cited({', '.join(f'{name}={getattr(self, name)!r}' for name in fields)})"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Citations(Result):
    """How far each statement of an answer rests on each source. `str_tokens` is the prompt.

    >>> cited = al.cite(al.load("gpt2"), "Ann is tall. Bob is short.", " So Bob is short.")
    >>> cited.scores.shape
    torch.Size([1, 2])
    """

    scores: Float[Tensor, "statement source"]
    support: Float[Tensor, " statement"]  # what it loses without its sources, a token
    logprob: Float[Tensor, " statement"]  # the mean over tokens
    method: str
    _by_token: Float[Tensor, "target source"]
    _sources: tuple[str, ...]
    _names: tuple[str, ...]
    _statements: tuple[str, ...]
    _said: tuple[int, ...]  # the answer's positions that are in statements
    _target: Tokens

    incorrect: str | None = None  # the answer whose scores were subtracted
    _measured: Float[Tensor, "statement source"] | None = None  # Format 2 did not record it.
    _authors: tuple[str, ...] = ()  # of each source, as in `Tokens`
    _asked: str = ""  # the prompt's final question
    # For a prompt with pictures: the source of each of its tokens, or -1.
    _source_of_token: tuple[int, ...] = ()

    _ALIGNED = ("_sources", "_statements", "_said")
    _KIND = "citations"
    _AXES = axes(
        scores="statement source",
        measured="statement source",
        support="statement",
        logprob="statement",
        by_token="target source",
    )

    @property
    def measured(self) -> Bool[Tensor, "statement source"]:
        """True where a trial gave the score, and False where it is an estimate.

        >>> al.cite(al.load("gpt2"), "Ann is tall. Bob is short.", " So Bob is short.").measured
        tensor([[True, True]])
        """
        trials = torch.zeros_like(self.scores) if self._measured is None else self._measured
        return trials >= 1

    @property
    def answer(self) -> str:
        """The answer, with any reasoning before it.

        >>> al.cite(al.load("gpt2"), "Ann is tall. Bob is short.", " So Bob is short.").answer
        ' So Bob is short.'
        """
        return "".join(self._target.pieces)

    @property
    def sources(self) -> list[str]:
        """The columns of `scores`.

        >>> al.cite(al.load("gpt2"), "Ann is tall. Bob is short.", " So Bob is short.").sources
        ['Ann is tall.', 'Bob is short.']
        """
        return list(self._sources)

    @property
    def names(self) -> list[str]:
        """The keys of `sources=`, where it was a dict; otherwise the sources' numbers.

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
        """Give the sources with the highest scores.

        Args:
            k: how many.
            statement: the index of one. By default the whole answer.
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
        scores, ranked = self._scores_for(statement, of), []
        for j in scores.argsort(descending=True, stable=True)[:k].tolist():
            ranked.append(one := Cited(j, self._sources[j], float(scores[j])))
            one.name, one.measured = self.names[j], bool(self.measured[:, j].all())
        return ranked

    def heatmap(
        self, image: int = 0, statement: int | None = None, *, of: Span | None = None
    ) -> Float[Tensor, "height width"]:
        """Spread the score of each source in a picture evenly over its tokens' pixels.

        Args:
            image: which of the prompt's pictures.
            statement: the index of one. By default the whole answer.
            of: words of the answer, as text or positions, in place of a statement.

        Returns:
            A value for each pixel of your own picture.

        Raises:
            AltiError: if the prompt had no such picture.

        >>> from PIL import Image
        >>> model = al.load("HuggingFaceTB/SmolVLM-256M-Instruct")
        >>> red = Image.new("RGB", (80, 60), "red")
        >>> parts = [{"type": "image", "image": red}, {"type": "text", "text": "Which colour?"}]
        >>> chat, whole = [{"role": "user", "content": parts}], {"do_image_splitting": False}
        >>> al.cite(model, chat, "Red.", "regions", chat_options=whole).heatmap().shape
        torch.Size([60, 80])
        """
        return self._heatmap(self._scores_for(statement, of) @ self._to_tokens(), image)

    def _to_tokens(self) -> Float[Tensor, "source src"]:
        """Give each token an even part of its source."""
        owners = torch.tensor(self._source_of_token or [-1] * len(self._tokens), device="cpu")
        members = (owners == torch.arange(len(self._sources), device="cpu")[:, None]).float()
        return members / members.sum(1, keepdim=True).clamp_min(1)

    def _scores_for(self, statement: int | None, of: Span | None) -> Float[Tensor, " source"]:
        if statement is not None and statement not in range(-len(self.scores), len(self.scores)):
            raise AltiError(f"statement={statement!r} is not one of 0 to {len(self.scores) - 1}.")
        scores = self.scores.sum(0) if statement is None else self.scores[statement]
        if of is not None:
            if statement is not None:
                raise AltiError("Give statement= or of=, not both.")
            scores = self._by_token[self._target.find(of)].sum(0)
        return scores

    def merge(self, spans: Literal["messages"] = "messages") -> "Citations":
        """Add up the sources of each message of a chat.

        Args:
            spans: only "messages".

        Returns:
            Citations with a source for each message. A sum of several is no trial's score, so it
            does not count as measured: `sources="messages"` measures whole messages.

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
        first = [self._sources.index(source) == j for j, source in enumerate(self._sources)]
        member = torch.tensor(
            [[author == name for name in names] for author in self._authors], device="cpu"
        )
        adds = (member & torch.tensor(first, device="cpu")[:, None]).float()
        is_whole = (self.measured.float() @ adds == 1) & (member.sum(0) == 1)
        texts = (" ".join(compress(self._sources, column)) for column in member.T)
        return self._derive(
            "merge",
            scores=self.scores @ adds,
            _by_token=self._by_token @ adds,
            _measured=is_whole.float(),
            _sources=tuple(texts),
            _names=tuple(names),
            _authors=tuple(names),
            _source_of_token=tuple(
                names.index(self._authors[j]) if j >= 0 and self._authors[j] in names else -1
                for j in self._source_of_token
            ),
        )

    def __sub__(self, other: "Citations") -> "Citations":
        """Subtract source by source. Sources pair off by their names, or else by their texts."""
        other = other[0] if isinstance(other, Sequence) and len(other) == 1 else other
        if not isinstance(other, Citations):
            return super().__sub__(other)
        is_named = self._names and self._names == other._names
        if not is_named and self._sources != other._sources:
            raise AltiError(
                "These citations have other sources. Give both calls their passages in a dict with "
                "the same names, in the same order."
            )
        if self.statements != other.statements:
            raise AltiError("These citations have other statements. Give both calls one answer=.")
        layout = "_sources", "_tokens", "_authors", "_asked", "_source_of_token"
        alike = replace(other, **{name: getattr(self, name) for name in layout})
        difference = super().__sub__(alike)
        return replace(difference, _measured=(self.measured & other.measured).float())

    @property
    def _explains(self) -> Explains:
        return Explains("log-probability" + " difference" * (self.incorrect is not None), None)

    def _settled(self) -> "Citations":
        return replace(self, _measured=self.measured.float())

    def __repr__(self) -> str:
        return views().list_citations(self)

    def _axis_tokens(self, axis: str) -> Tokens | None:
        texts = {"source": self._sources, "statement": self._statements}
        return Tokens.of_names(texts[axis]) if axis in texts else self._target
