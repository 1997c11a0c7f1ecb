"""The result of `al.alti_logit`."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from alti_lens.trace.graph import head_name

from ..errors import AltiError
from ..text.tokens import Tokens
from ..views import scenes, text
from ..views.colours import Scale
from ..views.panels import Heatmap, Panel, Strip, head_map, numbered
from .base import Scored, axes
from .grouping import REST, Grouping, Spans, after_first, head_labels, top_heads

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
    patched: Float[Tensor, "layer head"]  # what hooks put in heads' places; a part of `bias`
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
    probability: Scalar | None = None  # of a class, or of what the model itself predicted

    _sink: Scalar | None = None
    _constants: Float[Tensor, "layer head"] | None = None  # of the values; a part of `bias`

    _ALIGNED = ("n_source",)
    _KIND = "alti_logit"
    _VIEWS = ("tokens", "terms", "layers", "heads")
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
        """The part that rests on the first position whatever stands there. It is inside `bias`.

        >>> why = al.alti_logit(al.load("gpt2"), "The keys to the cabinet", " are", " is")
        >>> float(why.scores[0]), bool(why.sink != 0)
        (0.0, True)
        """
        return torch.zeros_like(self.bias) if self._sink is None else self._sink

    @property
    def unrouted(self) -> Float[Tensor, " src"]:
        """`scores` without ALTI's routing: the paper's baseline "Logit".

        >>> why = al.alti_logit(al.load("gpt2"), "The keys to the cabinet", " are", " is")
        >>> why.unrouted.shape
        torch.Size([6])
        """
        return self.direct.sum((0, 1)) + (self.scores - self.by_layer.sum(0))

    @property
    def heads(self) -> Float[Tensor, "layer head"]:
        """Each head's direct logit attribution. An encoder-decoder has two sets, so it raises.

        >>> why = al.alti_logit(al.load("gpt2"), "The keys to the cabinet", " are", " is")
        >>> why.heads.shape
        torch.Size([12, 12])
        """
        if self.n_source:
            raise AltiError(
                "An encoder-decoder has two sets of heads. Use direct[..., :n_source].sum(-1) for "
                "cross-attention, and direct[..., n_source:].sum(-1) for self-attention."
            )
        written = self.direct.sum(-1) + self.patched
        return written if self._constants is None else written + self._constants

    def head(self, label: str | tuple[int, int]) -> Float[Tensor, " src"]:
        """One head's direct effect.

        Args:
            label: TransformerLens's, such as "L9H9"; or `(layer, head)`.

        Returns:
            Its part from each source.

        Raises:
            AltiError: for a head that the model does not have.

        >>> why = al.alti_logit(al.load("gpt2"), "The keys to the cabinet", " are", " is")
        >>> why.head("L9H9").shape
        torch.Size([6])
        """
        labels = head_labels(*self.patched.shape)
        if (label := head_name(label)) not in labels:
            raise AltiError(f"{label!r} is not a head. Use {labels[0]!r} to {labels[-1]!r}.")
        return self.direct.flatten(0, 1)[labels.index(str(label))]

    def top_heads(self, k: int = 5) -> list[tuple[str, float]]:
        """The heads that add most to the logit.

        Args:
            k: how many. If negative, those that take most away.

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
        """By word, or by named spans. Sources add.

        Args:
            spans: names, each with its text or positions; or "messages", for a chat. By default,
                words.

        Returns:
            A result of this kind, with a token for each word or span.

        Raises:
            AltiError: if a span is not in the text, occurs twice or overlaps another.

        >>> why = al.alti_logit(al.load("gpt2"), "The keys to the cabinet", " are", " is")
        >>> why.merge({"subject": "The keys"}).str_tokens[1:3]
        ['subject', ' to']
        """
        return self._grouped(Grouping.by(self._tokens, spans, self.n_source))

    def _grouped(self, groups: Grouping) -> "LogitResult":
        return self._derive(
            "merge",
            scores=groups.add(self.scores),
            by_layer=groups.add(self.by_layer),
            direct=groups.add(self.direct),
            pos=None if self.pos is None else groups.of[self.pos],
            n_source=groups.tokens.names.get(REST, max(groups.of[: self.n_source], default=-1)) + 1
            if self.n_source
            else 0,
            _tokens=groups.tokens,
        )

    @property
    def bos_share(self) -> float:
        """The BOS's part of the absolute sum of the scores and the sink.

        >>> why = al.alti_logit(al.load("gpt2"), "The keys to the cabinet", " are", " is")
        >>> 0 < why.bos_share < 1
        True
        """
        first, rest = (self.scores[0] + self.sink).abs(), self.scores[1:].abs().sum()
        return float(first / (first + rest)) if self.info.bos and first else 0.0

    def without_bos(self) -> "LogitResult":
        """With the BOS's score moved into `bias`, so that the parts still sum to the logit.

        Returns:
            A result of this kind; this one, if it has no BOS.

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
            _tokens=after_first(self._tokens),
            scores=self.scores[1:].clone(),
            by_layer=self.by_layer[:, 1:].clone(),
            direct=self.direct[..., 1:].clone(),
            bias=self.bias + self.scores[0],
            pos=self.pos - 1 if self.pos else None,
            n_source=max(0, self.n_source - 1),
        )

    def _view_tokens(self) -> list[Panel]:
        question = f"'{self.answer}'" + (f" over '{self.incorrect}'" if self.incorrect else "")
        question = f"the log-probability of {question}" if self.metric == "logprob" else question
        question = self.answer if self.metric == "function" else question
        if self.probability is not None and not self._is_difference:
            question += f" (p = {self.probability:.3g})"
        place, cap = f" at {self.at}" * bool(self.at), " before the soft cap" * bool(self.soft_cap)
        edited = sum(self.edits.values())
        edits = f"edits {edited:+.2f}, " * bool(self.edits)
        sink = "" if self._sink is None else f"sink {self.sink:+.2f}, "
        title = text.visible(
            f"ALTI-Logit for {question}{place}: {self.logit:.2f}{cap} = tokens "
            f"{self.scores.sum():.2f}, MLPs {self.mlp.sum():+.2f}, {edits}"
            f"{sink}biases {self.bias - edited - self.sink:+.2f}"
        )
        return [Strip(title, self._tokens, self.scores, self._scale(self.scores, True))]

    def _view_terms(self) -> list[Panel]:
        """The parts that reach no token."""
        rest = (self.bias - sum(self.edits.values()))[None]
        values = torch.cat([self.mlp, *(part[None] for part in self.edits.values()), rest])
        names = [*(f"MLP{layer}" for layer in range(len(self.mlp))), *self.edits, "biases"]
        scale = Scale.of(torch.cat([self.scores, values[:-1]]), True)
        return [
            Strip(self._advice() or "What reaches no token", Tokens.of_names(names), values, scale)
        ]

    def _advice(self) -> str:
        if self.mlp.sum().abs() <= max(self.scores.sum().abs(), self.logit.abs() / 2):
            return ""
        return 'MLPs hold most of it. al.attribute(..., method="frozen-linear") traces them too'

    def _view_layers(self) -> list[Panel]:
        title, values = "Each layer's attention, routed to the input", self.by_layer
        labels, axes = (numbered(len(values)), text.labels(self._tokens)), ("layer", "input token")
        return [Heatmap(title, values, *labels, self._scale(values, True), axes, self.n_source)]

    def _view_heads(self) -> list[Panel]:
        if not self.n_source:
            return [head_map("Each head's direct effect", self.heads, True)]
        cross, own = (side.sum(-1) for side in self.direct.tensor_split([self.n_source], -1))
        return [
            head_map("Cross-attention heads", cross, True),
            head_map("Self-attention heads", own, True),
        ]

    def _scene(self, room: int) -> scenes.Scene:
        direct, heads = self.direct, self.direct.sum(-1) + self.patched
        layers, count = self.patched.shape
        names = [f"H{head}" for head in range(count)]
        if self.n_source:  # Cross-attention's heads stand beside those of self-attention.
            is_source = torch.arange(len(self._tokens), device="cpu") < self.n_source
            direct = torch.cat([direct * ~is_source, direct * is_source], 1)
            heads, names = direct.sum(-1), names + [f" cross {name}" for name in names]
        edits = {text.visible(name): part for name, part in self.edits.items()}
        terms = {"tokens": self.scores.sum()}
        terms |= {f"MLP{layer}": part for layer, part in enumerate(self.mlp)} | edits
        terms |= {"biases": self.bias - sum(edits.values()), "= the logit": self.logit}
        return {
            "kind": "logit",
            "title": self._view_tokens()[0].title,
            "text": scenes.passage(self._tokens),
            "scores": scenes.numbers(self.scores),
            "routed": scenes.packed(self.by_layer, room // 5),
            "direct": scenes.packed(direct.flatten(0, 1), 4 * room // 5),
            "labels": [f"L{layer}{name}" for layer in range(layers) for name in names],
            "heads": scenes.numbers(heads),
            "terms": [(name, float(part)) for name, part in terms.items()],
            "advice": self._advice(),
        }
