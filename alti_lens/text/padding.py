"""Find the padding in ids that came without a mask, or refuse where it might also be text."""

from collections.abc import Sequence
from itertools import takewhile

from ..errors import AltiError
from .vocabulary import Vocabulary


def masks(vocabulary: Vocabulary, rows: Sequence[Sequence[int]]) -> list[list[int]]:
    """Return each row's attention mask, by TransformerLens's rule.

    Pad tokens at either end are padding, except for a BOS that is also the pad token.
    """
    pad, eos = vocabulary.special_id("pad"), vocabulary.special_id("eos")
    is_rectangular = len(rows) > 1 and len({*map(len, rows)}) == 1
    if vocabulary.optional is not None:
        # People also pad with the end token, or with zeros. No rule tells those from text.
        for filler in {eos, 0} - {pad, None}:
            leading, trailing = _count_at_ends(rows, filler)
            is_ragged = is_rectangular and (len({*leading}) > 1 or len({*trailing}) > 1)
            if is_ragged or (filler == eos and max(trailing) > 1):
                raise _ambiguous(vocabulary, filler)
    before, after = _count_at_ends(rows, pad)
    # Where the pad token also opens or closes a text, the one next to the text is no padding.
    if pad == vocabulary.first_id and (min(before) > 0 or not is_rectangular):
        before = [max(0, count - 1) for count in before]
        if any(before) and not is_rectangular and _padding_side(vocabulary) != "left":
            raise _ambiguous(vocabulary, pad)
    if pad in vocabulary.closing:
        after = [max(0, count - 1) for count in after]
    elif pad == eos and any(after) and (min(after) > 0 or not is_rectangular):
        raise _ambiguous(vocabulary, pad)
    return [
        [0] * start + [1] * (len(ids) - start - end) + [0] * end
        for ids, start, end in zip(rows, before, after, strict=True)
    ]


def without_padding(vocabulary: Vocabulary, target: list[int]) -> list[int]:
    """Drop the padding after a target. The target keeps its first end-of-sequence token."""
    pad, eos = vocabulary.special_id("pad"), vocabulary.special_id("eos")
    while len(target) > 1 and (target[-1] == pad != eos or target[-2:] == [eos, eos]):
        target = target[:-1]
    return target


def _count_at_ends(
    rows: Sequence[Sequence[int]], filler: int | None
) -> tuple[list[int], list[int]]:
    """Count `filler` at the start of each row, and at the end of the rest of the row."""

    def count(ids: Sequence[int]) -> int:
        return len([*takewhile(lambda id: id == filler, ids)])

    leading = [count(ids) for ids in rows]
    return leading, [count(ids[k:][::-1]) for ids, k in zip(rows, leading, strict=True)]


def _padding_side(vocabulary: Vocabulary) -> str:
    return getattr(vocabulary.optional, "padding_side", "right")


def _ambiguous(vocabulary: Vocabulary, filler: int | None) -> AltiError:
    return AltiError(
        f"These ids start or end with {vocabulary.string(filler or 0)!r}, which may be padding or "
        "text. Pass attention_mask= (all ones, if it is text), or give a list of strings."
    )
