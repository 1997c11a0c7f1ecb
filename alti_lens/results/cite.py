"""The result of `al.cite`."""

from dataclasses import dataclass, replace

from jaxtyping import Float
from torch import Tensor

from ..errors import AltiError, check_count
from ..text.tokens import Tokens
from ..views import scenes, text
from ..views.colours import Scale
from ..views.panels import Heatmap, Panel, Strip
from .base import Ranked, Result, axes


class Cited(Ranked):
    """`position` counts the sources."""

    @property
    def source(self) -> str:
        return self.token


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Citations(Result):
    """How far each statement of an answer rests on each source. `str_tokens` is the prompt.

    >>> cited = al.cite(al.load("gpt2"), "Ann is tall. Bob is short.", " So Bob is short.")
    >>> cited.scores.shape
    torch.Size([1, 2])
    """

    scores: Float[Tensor, "statement source"]
    support: Float[Tensor, " statement"]  # the best source's score, for each token
    logprob: Float[Tensor, " statement"]  # the mean over tokens
    method: str
    _by_token: Float[Tensor, "target source"]
    _sources: tuple[str, ...]
    _names: tuple[str, ...]
    _statements: tuple[str, ...]
    _said: tuple[int, ...]  # the answer's positions that are in statements
    _target: Tokens

    _ALIGNED = ("_sources", "_statements", "_said")
    _KIND = "citations"
    _VIEWS = ("sources", "statements")
    _AXES = axes(
        scores="statement source",
        support="statement",
        logprob="statement",
        by_token="target source",
    )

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

    def top(self, k: int = 3, statement: int | None = None) -> list[Cited]:
        """The sources with the highest scores.

        Args:
            k: how many.
            statement: the index of one. By default the whole answer.

        Returns:
            The `position`, `source` and `score` of each.

        Raises:
            AltiError: if `k` is below 1, or there is no such statement.

        >>> cited = al.cite(al.load("gpt2"), "Ann is tall. Bob is short.", " So Bob is short.")
        >>> cited.top(1, statement=0)[0].source
        'Bob is short.'
        """
        check_count("k", k)
        if statement is not None and statement not in range(-len(self.scores), len(self.scores)):
            raise AltiError(f"statement={statement!r} is not one of 0 to {len(self.scores) - 1}.")
        scores = self.scores.sum(0) if statement is None else self.scores[statement]
        order = scores.argsort(descending=True, stable=True)[:k].tolist()
        return [Cited(j, self._sources[j], float(scores[j])) for j in order]

    def _axis_tokens(self, axis: str) -> Tokens | None:
        texts = {"source": self._sources, "statement": self._statements}
        return Tokens.of_names(texts[axis]) if axis in texts else self._target

    def _passage(self) -> Tokens:
        """The sources as running text, one a line."""
        lines = (
            f"[{n}] {' '.join(s.split())}\n" for n, s in zip(self.names, self._sources, strict=True)
        )
        tokens = Tokens.of_names(list(lines))
        return replace(tokens, pieces=tokens.strings)

    def _view_sources(self) -> list[Panel]:
        scores, said = self.scores.sum(0), Tokens.of_names(self._statements)
        panels: list[Panel] = [
            Strip("Each statement's support", said, self.support, Scale.of(self.support, True)),
            Strip(
                f"The answer's sources, by {self.method}",
                self._passage(),
                scores,
                Scale.of(scores, True),
            ),
        ]
        return panels

    def _view_statements(self) -> list[Panel]:
        rows = [text.clipped(statement, 32) for statement in self._statements]
        columns, scale = [*map(text.visible, self.names)], Scale.of(self.scores, True)
        return [Heatmap("By statement", self.scores, rows, columns, scale, ("", "source"))]

    def _scene(self, room: int) -> scenes.Scene:
        labels = (text.clipped(statement, 48) for statement in self._statements)
        return {
            "kind": "answer",
            "title": f"Citations, by {self.method}",
            "source": scenes.passage(self._passage()),
            "answer": scenes.passage(self._target) | {"sinks": []},
            "matrix": scenes.packed(self._by_token, room),
            "along": scenes.numbers(self._by_token.sum(1)),
            "scored": self._said,
            "adds": True,
            "signed": True,
            "statements": list(zip(labels, self.support.tolist(), strict=True)),
        }
