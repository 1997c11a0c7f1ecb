"""What every result has: its tokens, its settings, and arithmetic with its own kind."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import AltiError, check_choice, check_count
from ..text.boxes import Box, spread
from ..text.tokens import Tokens
from .combining import combine
from .edits import ByHook
from .info import Info
from .objectives import Explains
from .shown import Shown

R = TypeVar("R", bound="Result")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result(Shown):
    info: Info
    _tokens: Tokens

    _KIND: ClassVar[str]  # its name in a saved file
    _TABLE: ClassVar[str] = "scores"  # the field that `to_frame` gives by default
    # Fields that have to be equal for two results to be compared number by number.
    _ALIGNED: ClassVar[tuple[str, ...]] = ()
    # The axes of each tensor that has a table.
    _AXES: ClassVar[dict[str, list[str]]] = {}

    @property
    def str_tokens(self) -> list[str]:
        """Each input token as text.

        >>> mix = al.alti(al.load("gpt2"), "The keys to the cabinet")
        >>> mix.str_tokens[1:3]
        ['The', ' keys']
        """
        return list(self._tokens.strings)

    @property
    def token_ids(self) -> list[int]:
        """Each input token's id; -1 where tokens were merged.

        >>> mix = al.alti(al.load("gpt2"), "The keys to the cabinet")
        >>> mix.token_ids[:2]
        [50256, 464]
        """
        return list(self._tokens.ids)

    @property
    def boxes(self) -> dict[int, Box]:
        """The place of each token that stands for a part of a picture, by its position.

        >>> al.alti(al.load("gpt2"), "The keys to the cabinet").boxes
        {}
        """
        return {k: box for k, box in enumerate(self._tokens.boxes) if box}

    def _heatmap(self, values: Tensor, index: int) -> Float[Tensor, "height width"]:
        """Spread a value for each token over the pixels of one picture."""
        tokens = self._tokens
        if index not in {box.image for box in self.boxes.values()}:
            raise AltiError(
                f"This result has no picture {index!r}. It has {len(tokens.images)}, counted from "
                "0. Combined results keep pictures only of one size, and a span that mixes a "
                "picture with text has no place in it."
            )
        if (image := tokens.images[index]).is_cropped:
            raise AltiError(
                "The processor has cropped this picture, so its output does not say where the "
                "tokens lie in yours. Explain the chat itself."
            )
        down, across = spread(tokens.boxes, index, image, image.height, image.width)
        return (down * values[:, None]).T @ across

    def __eq__(self, other: object) -> bool:
        def same(a: Any, b: Any) -> bool:
            if isinstance(a, dict) and isinstance(b, dict):
                return a.keys() == b.keys() and all(same(a[name], b[name]) for name in a)
            if not isinstance(a, Tensor) or not isinstance(b, Tensor):
                return type(a) is type(b) and a == b
            return a.shape == b.shape and torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)

        return type(other) is type(self) and all(
            same(getattr(self, f.name), getattr(other, f.name)) for f in fields(self)
        )

    def __sub__(self: R, other: R) -> R:
        """Number by number, such as clean minus corrupted."""
        other = other[0] if isinstance(other, Sequence) and len(other) == 1 else other
        return combine([self, other], lambda pair: pair[0] - pair[1], "difference")

    def __repr__(self) -> str:
        shapes = ", ".join(
            f"{name}={list(value.shape) if value.ndim else format(value, '.4g')}"
            for name, value in vars(self).items()
            if isinstance(value, Tensor) and not name.startswith("_")
        )
        return f"{type(self).__name__}({self.info.model!r}, {len(self._tokens)} tokens, {shapes})"

    @property
    def _explains(self) -> Explains | None:
        """The objective. None if the result has none, or if its file did not record it."""
        return None

    @property
    def _is_difference(self) -> bool:
        return "difference" in self.info.derived

    def _axis_tokens(self, axis: str) -> Tokens | None:
        return self._tokens if axis in ("src", "dest") else None

    def _axis_names(self, axis: str) -> list[Any] | None:
        """Name the places along an axis, where a table should not give their numbers."""
        return None

    def _check_axes(self) -> None:
        sizes: dict[str, int] = {}
        for name, value in vars(self).items():
            if isinstance(value, Tensor) and (names := self._AXES.get(name.lstrip("_"))):
                for axis, size in zip(names, value.shape, strict=True):
                    tokens = self._axis_tokens(axis)
                    if size != sizes.setdefault(axis, size if tokens is None else len(tokens)):
                        raise ValueError(f"{name} does not fit the other fields along {axis}")

    def _settled(self: R) -> R:
        """Compute everything that would be wrong if it were computed after a change."""
        return self

    def _derive(self: R, how: str, **changes: Any) -> R:
        bos = self.info.bos and how != "without_bos"
        info = replace(self.info, bos=bos, derived=(*self.info.derived, how))
        return replace(self, info=info, **changes)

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
    position: int
    token: str
    score: float


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Scored(Result):
    """A result with `scores`, one for each input token."""

    edits: ByHook = field(default_factory=ByHook)  # what each of the user's edits brought

    @property
    def _copies(self) -> int:
        """How often the tokens hold the text. BART's classifier feeds it to both of its stacks."""
        has_task_head = self.info.host.endswith(("Classification", "QuestionAnswering"))
        return 2 if self.info.kind == "encoder-decoder" and has_task_head else 1

    def heatmap(self: Any, image: int = 0) -> Float[Tensor, "height width"]:
        """Spread each token's score evenly over its pixels in your own picture.

        Args:
            image: which of the input's pictures.

        Returns:
            A value for each pixel. They sum to the scores of the tokens that lie in the picture.

        Raises:
            AltiError: if the input had no such picture.

        >>> from PIL import Image
        >>> model = al.load("HuggingFaceTB/SmolVLM-256M-Instruct")
        >>> red = Image.new("RGB", (80, 60), "red")
        >>> parts = [{"type": "image", "image": red}, {"type": "text", "text": "Which colour?"}]
        >>> chat, whole = [{"role": "user", "content": parts}], {"do_image_splitting": False}
        >>> al.alti_logit(model, chat, chat_options=whole).heatmap().shape
        torch.Size([60, 80])
        """
        return self._heatmap(self.scores, image)

    def top(self: Any, k: int = 5, field: str = "scores") -> list[Ranked]:
        """Rank the tokens that you wrote. With `paper=True`, a BOS or a template's count too.

        Args:
            k: how many.
            field: what to rank by: "scores", or ALTI-Logit's "unrouted".

        Returns:
            The `position`, `token` and `score` of each.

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


class Shares(Scored):
    """A result whose `scores` are shares of a whole."""

    @property
    def bos_share(self: Any) -> float:
        """The share of the BOS or [CLS], whether it stands in `scores` or in `sink`.

        >>> mix = al.alti(al.load("gpt2"), "The keys to the cabinet")
        >>> 0 < mix.bos_share < 1
        True
        """
        sink = self.sink.reshape(-1)[getattr(self, "n_forced", 0) :].mean()
        return float(self.scores[0] + sink) if self.info.bos else 0.0


def axes(**shapes: str) -> dict[str, list[str]]:
    return {name: shape.split() for name, shape in shapes.items()}
