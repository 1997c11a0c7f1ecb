"""The base classes of all results: their tokens, settings, equality and subtraction."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import AltiError, check_choice, check_count
from ..text.boxes import Box, spread
from ..text.tokens import Tokens
from .combining import combine
from .edits import ByHook
from .grouping import Grouping
from .info import Info
from .objectives import ObjectiveLabel
from .shown import OutputMethods

R = TypeVar("R", bound="Result")
_TIE = 1e-5  # Two scores that differ by a smaller fraction may differ by rounding alone.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result(OutputMethods):
    """The tokens and settings that every result has. Subclasses add the tensors."""

    info: Info
    _tokens: Tokens

    _KIND: ClassVar[str]  # its name in a saved file
    _TABLE: ClassVar[str] = "scores"  # the field that `to_frame` gives by default
    # Fields that have to be equal for two results to be compared number by number.
    _ALIGNED: ClassVar[tuple[str, ...]] = ()
    # The axis names of each tensor that `to_frame` can tabulate.
    _AXES: ClassVar[dict[str, list[str]]] = {}

    @property
    def str_tokens(self) -> list[str]:
        """Each input token as text."""
        return list(self._tokens.strings)

    @property
    def token_ids(self) -> list[int]:
        """Each input token's id, or -1 where tokens were merged."""
        return list(self._tokens.ids)

    @property
    def boxes(self) -> dict[int, Box]:
        """The box that each image token covers, by the token's position."""
        return {k: box for k, box in enumerate(self._tokens.boxes) if box}

    def _heatmap(self, values: Tensor, index: int) -> Float[Tensor, "height width"]:
        """Spread a value for each token over the pixels of one image."""
        tokens = self._tokens
        if index not in {box.image for box in self.boxes.values()}:
            raise AltiError(
                f"This result has no image {index!r}. It has {len(tokens.images)}, counted from "
                "0. Combined results keep images only of one size, and a span that mixes an "
                "image with text has no place in it."
            )
        image = tokens.images[index]
        if image.is_cropped:
            raise AltiError(
                "The processor has cropped this image, so its output does not say where the "
                "tokens lie in yours. Pass the chat itself, and not that output."
            )
        down, across = spread(tokens.boxes, index, image, image.height, image.width)
        return (down * values[:, None]).T @ across

    def __eq__(self, other: object) -> bool:
        def same(a: object, b: object) -> bool:
            if isinstance(a, dict) and isinstance(b, dict):
                return a.keys() == b.keys() and all(same(a[name], b[name]) for name in a)
            if not isinstance(a, Tensor) or not isinstance(b, Tensor):
                return type(a) is type(b) and a == b
            return a.shape == b.shape and torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)

        return type(other) is type(self) and all(
            same(getattr(self, f.name), getattr(other, f.name)) for f in fields(self)
        )

    def __sub__(self: R, other: R) -> R:
        """Subtract element by element, such as a clean run minus a corrupted one."""
        if isinstance(other, Sequence) and len(other) == 1:
            other = other[0]
        return combine([self, other], lambda pair: pair[0] - pair[1], "difference")

    def __repr__(self) -> str:
        descriptions = []
        for name, value in vars(self).items():
            if not isinstance(value, Tensor) or name.startswith("_"):
                continue
            if value.ndim:
                descriptions.append(f"{name}={list(value.shape)}")
            else:
                descriptions.append(f"{name}={value:.4g}")
        shapes = ", ".join(descriptions)
        return f"{type(self).__name__}({self.info.model!r}, {len(self._tokens)} tokens, {shapes})"

    @property
    def _explains(self) -> ObjectiveLabel | None:
        """The objective. None if the result has none, or if its file did not record it."""
        return None

    @property
    def _read_position(self) -> int | None:
        """The position at which the objective is read, if that is one known position."""
        return None

    @property
    def _is_difference(self) -> bool:
        return "difference" in self.info.derived

    def _axis_tokens(self, axis: str) -> Tokens | None:
        """Return the tokens that lie along an axis, or None if it is no axis of tokens."""
        return self._tokens if axis in ("src", "dest") else None

    def _axis_names(self, axis: str) -> Sequence[str | float] | None:
        """Return the labels that a table shows along an axis, or None if it shows indices."""
        return None

    def _check_axes(self) -> None:
        """Raise ValueError if the tensors and tokens disagree on an axis's size."""
        sizes: dict[str, int] = {}
        for name, value in vars(self).items():
            axis_names = self._AXES.get(name.lstrip("_"))
            if not isinstance(value, Tensor) or not axis_names:
                continue
            for axis, size in zip(axis_names, value.shape, strict=True):
                tokens = self._axis_tokens(axis)
                if tokens is not None:
                    sizes.setdefault(axis, len(tokens))
                if size != sizes.setdefault(axis, size):
                    raise ValueError(f"{name} does not fit the other fields along {axis}")

    def _settled(self: R) -> R:
        """Compute any lazy field, such as a rollout, that a mean or a difference will need."""
        return self

    def _derive(self: R, operation: str, **changes: Any) -> R:
        """Return a copy with these changes, and record `operation` in its `info.derived`."""
        bos = self.info.bos and operation != "without_bos"
        info = replace(self.info, bos=bos, derived=(*self.info.derived, operation))
        return replace(self, info=info, **changes)

    def _with_bos_flag(self: R, bos: bool) -> R:
        return replace(self, info=replace(self.info, bos=bos))

    def _require_underived(self, what: str) -> None:
        if self.info.derived:
            raise AltiError(
                f"After {self.info.derived[-1]}, {what} would not mean the same. Take it from the "
                "original result."
            )

    def _require_shares(self, what: str) -> None:
        if self._is_difference:
            raise AltiError(f"A difference has no shares. Apply {what} first, then subtract.")


class Ranked(NamedTuple):
    """A token with its position and score."""

    position: int
    token: str
    score: float


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Scored(Result):
    """A result with `scores`, one for each input token."""

    edits: ByHook = field(default_factory=ByHook)  # the contribution of each of the user's edits

    if TYPE_CHECKING:  # Each subclass has this as a field or a property.

        @property
        def scores(self) -> Float[Tensor, " src"]: ...
        @property
        def terms(self) -> dict[str, float]: ...

    @property
    def _copies(self) -> int:
        """How many copies of the text the tokens hold. BART's classifier reads its text twice."""
        has_task_head = self.info.host.endswith(("Classification", "QuestionAnswering"))
        return 2 if self.info.kind == "encoder-decoder" and has_task_head else 1

    def heatmap(self, image: int = 0) -> Float[Tensor, "height width"]:
        """Spread each token's score evenly over its pixels in your own image.

        Args:
            image: the index of the image in the input.

        Returns:
            A value for each pixel. They sum to the scores of the tokens that lie in the image.

        Raises:
            AltiError: if the input had no such image.

        >>> from PIL import Image
        >>> model = al.load("HuggingFaceTB/SmolVLM-256M-Instruct")
        >>> red = Image.new("RGB", (80, 60), "red")
        >>> parts = [{"type": "image", "image": red}, {"type": "text", "text": "Which colour?"}]
        >>> chat, options = [{"role": "user", "content": parts}], {"do_image_splitting": False}
        >>> al.alti_logit(model, chat, chat_options=options).heatmap().shape
        torch.Size([60, 80])
        """
        return self._heatmap(self.scores, image)

    def top(self, k: int = 5, field: str = "scores") -> list[Ranked]:
        """Return the input tokens with the highest scores.

        Only tokens that you wrote are ranked. With `paper=True`, so are the BOS and the tokens of a
        chat template.

        Args:
            k: how many to return.
            field: what to rank by: "scores", or ALTI-Logit's "unrouted".

        Returns:
            The `position`, `token` and `score` of each token, highest score first.

        Raises:
            AltiError: if `k` is below 1, or for another field.

        >>> why = al.alti_logit(al.load("gpt2"), "The keys to the cabinet", " are", " is")
        >>> why.top(1)[0].token
        ' keys'
        """
        check_count("k", k)
        fields = (name for name, axes in self._AXES.items() if axes == ["src"])
        scores = getattr(self, check_choice("field", field, fields))
        order = scores.argsort(descending=True, stable=True).tolist()
        order = [j for j in order if self.info.paper or self._tokens.authors[j]]
        return [Ranked(j, self._tokens.strings[j], float(scores[j])) for j in order[:k]]

    def leaders(self, *, lowest: bool = False) -> list[Ranked]:
        """Return the token that you wrote with the highest score, or all that tie for it.

        A character of several tokens counts as one, with their sum, and so does a whole image.

        Args:
            lowest: return those with the lowest score instead.

        Returns:
            The `position`, `token` and `score` of each. The list is empty if you wrote no token.

        >>> why = al.alti_logit(al.load("gpt2"), "The dog near the door", " are", " is")
        >>> why.leaders(lowest=True)[0].token
        ' dog'
        """
        units = Grouping.as_read(self._tokens)
        scores, tokens = units.add(self.scores).tolist(), units.tokens
        written = [k for k in range(len(tokens)) if tokens.authors[k]]
        extreme = min if lowest else max
        best = extreme((scores[k] for k in written), default=0)
        tied = [k for k in written if math.isclose(scores[k], best, rel_tol=_TIE)]
        starts = units.starts
        return [Ranked(starts[k], tokens.pieces[k], scores[k]) for k in tied]

    def _edit_terms(self) -> dict[str, float]:
        return {f"your edit at {name}": float(part) for name, part in self.edits.items()}


class Shares(Scored):
    """A result whose `scores` are shares of a whole."""

    if TYPE_CHECKING:

        @property
        def sink(self) -> Tensor: ...

    @property
    def bos_share(self) -> float:
        """The share of the BOS or [CLS], whether it stands in `scores` or in `sink`."""
        if not self.info.bos:
            return 0.0
        n_forced = getattr(self, "n_forced", 0)  # ALTI+ has a sink for each target token.
        sink = self.sink.reshape(-1)[n_forced:].mean()
        return float(self.scores[0] + sink)


def axes(**shapes: str) -> dict[str, list[str]]:
    """Split each shape, such as "layer src", into its axis names."""
    return {name: shape.split() for name, shape in shapes.items()}
