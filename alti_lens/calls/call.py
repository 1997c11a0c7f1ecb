"""What every verb does round its maths: read the input, batch it, and record the settings."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .._version import __version__
from ..errors import AltiError, check_choice
from ..host import weights
from ..host.adapters.base import Feed, Host, Padded
from ..kernels.reduction import Measure
from ..results import Batch, Info
from ..text import inputs
from ..text.inputs import Row
from ..text.vocabulary import Vocabulary
from . import memory

# One example: a row for each of the model's stacks.
Example = dict[str, Row]
BATCH_TOKENS = 1024


class Call:
    def __init__(
        self,
        model: Any,
        measure: Measure,
        invariant: bool,
        cache: Any,
        batch_tokens: int,
        progress: bool,
    ) -> None:
        check_choice("measure", measure, ("l1", "l2_norm"))
        check_count("batch_tokens", batch_tokens)
        self.host = host = Host(model)
        self.vocabulary = Vocabulary(host)
        self.cache, self.batch_tokens, self.progress = cache, batch_tokens, progress
        # The stack that a single-stack model's input goes to, and that makes the logits.
        self.last = host.wiring.stacks[-1].name
        # Hooks and caches index by row and position, so their batches stay as they were given.
        self.as_given = cache is not None or bool(host.hooks)
        self._info = Info(
            model=host.name,
            revision=getattr(host.config, "_commit_hash", None),
            kind=host.kind,
            host=type(model).__name__,
            dtype=str(host.weight.dtype).removeprefix("torch."),
            weight_processing=weights.processing(host),
            bos=False,
            measure=measure,
            invariant=invariant,
            hooks=host.hooks if cache is None else (),
            version=__version__,
        )

    def info(self, ids: Sequence[int]) -> Info:
        return replace(self._info, bos=ids[0] == self.vocabulary.first_id)

    def prediction(self, ids: list[int]) -> int:
        """Where the model predicts: a decoder's last token, an encoder's first mask or [CLS]."""
        if self.host.kind != "encoder":
            return len(ids) - 1
        mask_id = self.vocabulary.special_id("mask")
        return ids.index(mask_id) if mask_id is not None and mask_id in ids else 0

    def warn_of_processing(self, *, single_logit: bool = False) -> None:
        if not self._info.invariant:
            processed = self._info.weight_processing
            weights.warn_of_processing(self.host, processed, single_logit=single_logit)

    def batches(
        self, examples: Sequence[Example], kept: memory.Kept
    ) -> Iterator[tuple[list[int], Feed]]:
        """The examples' indices and padded feed, longest first so that a failure comes early."""
        lengths = [sum(len(row.ids) for row in example.values()) for example in examples]
        groups = [list(range(len(examples)))] if self.as_given else self.group(lengths)
        memory.check(self.host, lengths, groups, kept, as_given=self.as_given)
        with self.bar(len(examples), "explaining", len(groups) > 1) as bar:
            for group in groups:
                yield group, {s: self._pad([examples[k][s] for k in group]) for s in examples[0]}
                bar.update(len(group))

    def group(self, lengths: Sequence[int]) -> list[list[int]]:
        groups: list[list[int]] = []
        for k in sorted(range(len(lengths)), key=lambda k: -lengths[k]):
            if not groups or (len(groups[-1]) + 1) * lengths[groups[-1][0]] > self.batch_tokens:
                groups.append([])
            groups[-1].append(k)
        return groups

    def bar(self, total: int, doing: str, wanted: bool) -> tqdm:
        hidden = not (wanted and self.progress)
        return tqdm(total=total, desc=doing, unit="row", delay=2, leave=False, disable=hidden)

    def _pad(self, rows: list[Row]) -> Padded:
        if self.cache is not None:
            padded_by_user = any(row.margins != (0, 0) for row in rows)
            side = getattr(self.vocabulary.optional, "padding_side", "right")
            return inputs.pad(rows, as_given=True, left=side == "left" and not padded_by_user)
        if self.as_given and any(row.margins[0] for row in rows):
            raise AltiError(
                "Padding on the left is moved to the right for the run, so your hooks would meet "
                "other positions than you expect. Pad on the right."
            )
        return inputs.pad(rows, as_given=self.as_given)


def check_count(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise AltiError(f"{name}={value!r} must be a whole number of at least 1.")


def real(mask: Tensor) -> slice | Tensor:
    """An index for the real tokens of one padded row."""
    flags = mask.tolist()
    count = sum(flags)
    return slice(count) if all(flags[:count]) else mask.nonzero()[:, 0]


def cut(matrices: Tensor, dests: slice | Tensor, sources: slice | Tensor) -> Tensor:
    return own(matrices[..., dests, :][..., sources])


def own(u: Tensor) -> Tensor:
    """On the CPU, and not a view that keeps a whole batch alive."""
    if u.is_cpu and u.is_contiguous() and u.untyped_storage().nbytes() == u.nbytes:
        return u
    return u.to("cpu", copy=True, memory_format=torch.contiguous_format)


def collect(results: dict[int, Any], single: bool) -> Any:
    return results[0] if single else Batch(results[k] for k in range(len(results)))
