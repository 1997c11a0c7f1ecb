"""One call of a verb: its settings, its batches, and its runs of the model."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from .. import compat
from .._version import __version__
from ..equations.contributions import contributions
from ..equations.rollout import Rollout
from ..errors import AltiError, check_choice, check_count
from ..host.adapters import Host, adapt
from ..host.capture.run import Run
from ..host.structure import weights
from ..host.structure.places import Place
from ..kernels.reduction import Measure
from ..results import Batch
from ..results.info import Info
from ..text import inputs
from ..text.positions import ModelInputs, Padded, Row
from ..text.vocabulary import Vocabulary
from ..trace import Readout, Stack, Step
from ..trace.steps import AttentionStep
from . import memory

# One example: a row for each of the model's stacks.
Example = dict[Stack, Row]
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Request:
    """A model, and the settings under which one call explains it."""

    host: Host
    _: KW_ONLY
    measure: Measure = "l1"
    paper: bool = False  # Whether tokens also get the constants and the sink, as in the papers.
    invariant: bool | None = None  # None until `for_shares` or `for_logits` has chosen.
    cache: Any = None
    rows_alone: bool = False  # Whether, under hooks, each row gets a pass of its own.
    batch_tokens: int | None = None
    progress: bool = False
    routes: bool = True  # Whether what heads read is traced to the input, which takes the matrices.
    place: Place | None = None  # Where the objective is read, if not at the logits.

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "measure", check_choice("measure", self.measure, ("l1", "l2_norm"))
        )
        if self.batch_tokens is not None:
            check_count("batch_tokens", self.batch_tokens)

    @classmethod
    def of(
        cls,
        model: Any,
        tokenizer: Any = None,
        *,
        chat_options: Mapping[str, Any] | None = None,
        source_language: str | None = None,
        **settings: Any,
    ) -> "Request":
        """Begin a request for the user's model. `settings` are this class's fields."""
        host = adapt(model, tokenizer)
        host.vocabulary.choose(source_language, chat_options)
        return cls(host, **settings)

    @property
    def vocabulary(self) -> Vocabulary:
        return self.host.vocabulary

    @property
    def last(self) -> Stack:
        """The stack that makes the logits, and that a single-stack model's input goes to."""
        return self.host.wiring.stacks[-1].name

    @property
    def as_given(self) -> bool:
        """Whether the batch must stay as it was given, since hooks and caches index its rows."""
        return self.cache is not None or bool(self.host.hooks)

    @functools.cached_property
    def _info(self) -> Info:
        host = self.host
        return Info(
            model=host.name,
            revision=compat.commit_of(host.config),
            kind=host.kind,
            host=type(host.model).__name__,
            dtype=str(host.weight.dtype).removeprefix("torch."),
            weight_processing=host.processing(),
            bos=False,
            measure=self.measure,
            invariant=bool(self.invariant),
            paper=self.paper,
            hooks=host.hooks if self.cache is None else (),
            version=__version__,
            weights=weights.mark(host.weight),
            rollout=self.rollout,
        )

    @functools.cached_property
    def rollout(self) -> Rollout:
        """How the layers' matrices are chained. Only a decoder's differ from the papers'."""
        if self.paper or self.host.kind != "decoder":
            return Rollout()
        return Rollout.calibrated(any(layer.has_parallel_mlp for layer in self.host.layers()))

    def about(self, *rows: Row | None) -> dict[str, Any]:
        """Give the fields that every result has, for these rows end to end."""
        first, *others = (self.vocabulary.tokens_of(row) for row in rows if row)
        has_bos = first.ids[0] == self.vocabulary.first_id
        info = replace(self._info, bos=has_bos, bos_token=first.strings[0] if has_bos else None)
        return {"_tokens": sum(others, first), "info": info}

    @property
    def attended(self) -> int:
        """How many layers' attention lies below what is read."""
        if self.place is None or self.place.layer is None:
            return len(self.host.layers())
        return self.place.layer + (not self.place.precedes_attention)

    def prediction(self, ids: list[int]) -> int:
        """Find where the model predicts: a decoder's last token, an encoder's mask or [CLS]."""
        host, last = self.host, len(ids) - 1
        if not host.task.has_vocabulary and host.head.pooling == "first":
            return 0
        if host.task.has_classes and host.head.pooling == "last":
            pad = host.setting("pad_token_id")
            return max((k for k, id in enumerate(ids) if id != pad), default=0)
        if host.kind != "encoder" or (host.task.embeds and host.head.pooling == "last"):
            return last
        mask_id = self.vocabulary.special_id("mask")
        has_mask = host.task.has_vocabulary and mask_id is not None and mask_id in ids
        return ids.index(mask_id or 0) if has_mask else 0

    def bos(self, prepend_bos: bool | None) -> bool | None:
        """Choose whether text gets a BOS. The papers use none; None leaves it to the model."""
        is_prompt = self.host.kind == "decoder" and self.vocabulary.conventions.generates
        as_in_papers = self.paper and is_prompt
        return False if prepend_bos is None and as_in_papers else prepend_bos

    def encode(
        self, input: Any, prepend_bos: bool | None = None, *arguments: Any, **options: Any
    ) -> tuple[list[Row], bool]:
        """Turn the user's input into rows, and tell whether it was a single one."""
        return inputs.encode(self.vocabulary, input, self.bos(prepend_bos), *arguments, **options)

    def in_form(self, form: str | None) -> "Request":
        """Settle the form that a method's entry in the registry names, if it names one."""
        if form is None:
            return self
        return self.for_shares() if form == "shares" else self.for_logits()

    def without_autocast(self) -> AbstractContextManager[object]:
        """Return a context in which the model runs in the precision of its weights.

        Patching takes small differences of two runs, which autocast's rounding would swamp.
        """
        return torch.autocast(self.host.device.type, enabled=False)

    def for_shares(self) -> "Request":
        """Settle the form of ALTI's matrices. Only a decoder's differ from the authors'."""
        return self._settled(by_default=self.host.kind == "decoder", reads_one_logit=False)

    def for_logits(self, reads_one_logit: bool = False) -> "Request":
        """Settle the form in which an objective is split."""
        return self._settled(by_default=True, reads_one_logit=reads_one_logit)

    def _settled(self, *, by_default: bool, reads_one_logit: bool) -> "Request":
        chosen = self.invariant
        request = (
            self if chosen is not None else replace(self, invariant=by_default and not self.paper)
        )
        if request.invariant or not (request.paper or chosen is None):
            return request
        if harmful := request.harmful_processing(reads_one_logit):
            raise AltiError(
                f"This model's weights were processed ({', '.join(harmful)}), so the papers' "
                "numbers cannot be recovered from them. Load it with al.load(name), or "
                + ("leave paper=True out." if request.paper else "pass invariant=True.")
            )
        return request

    def harmful_processing(self, reads_one_logit: bool = False) -> list[str]:
        """Name the kinds of weight processing in this model that change the papers' numbers."""
        harmless = {"fold_ln"} if reads_one_logit else {"fold_ln", "center_unembed"}
        return [name for name in self._info.weight_processing if name not in harmless]

    @property
    def has_sink(self) -> bool:
        """Tell whether the first position's share is a term of its own."""
        return self.host.kind == "decoder" and not self.paper

    @property
    def centres_logits(self) -> bool:
        """Tell whether an objective is measured from the mean logit, which a softmax ignores."""
        if self.place and not self.place.lens:
            return False
        return bool(self.invariant) if self.paper else self.competes

    @property
    def centres_gradients(self) -> bool:
        """Tell whether gradients and changes leave out the mean logit. The papers' never do."""
        return self.centres_logits and not self.paper

    @property
    def competes(self) -> bool:
        """Tell whether the model's outputs at one position share a softmax."""
        host = self.host
        has_one_label = host.setting("problem_type") in (None, "single_label_classification")
        has_rivals = host.task.has_classes and has_one_label and len(host.config.id2label) > 1
        return host.task.has_vocabulary or has_rivals

    def capture(
        self, model_inputs: ModelInputs, consume: Callable[[Step], None], **wanted: Any
    ) -> Readout | None:
        return Run(self.host, model_inputs, consume, self.cache, bool(self.invariant), **wanted)()

    def matrix(
        self, step: AttentionStep, model_inputs: ModelInputs
    ) -> Float[Tensor, "batch dest src"]:
        return contributions(
            self.rollout.measured_step(step), model_inputs[step.stack].ends, self.measure
        )

    def batches(
        self, examples: Sequence[Example], kept: memory.Kept
    ) -> Iterator[tuple[list[int], ModelInputs]]:
        """Give the examples' indices and padded feed, longest first so that a failure
        comes early.
        """
        lengths = [sum(len(row.ids) for row in example.values()) for example in examples]
        groups = self.group(lengths)
        if self.as_given:
            rows = list(range(len(examples)))
            groups = [[k] for k in rows] if self.rows_alone else [rows]
        memory.check(self.host, lengths, groups, kept, as_given=self.as_given)
        for group in self.track(groups, "explaining"):
            yield group, {s: self._pad([examples[k][s] for k in group]) for s in examples[0]}

    def trials(
        self, examples: Sequence[Example], doing: str, kept: memory.Kept | None = None
    ) -> Iterator[tuple[list[int], ModelInputs]]:
        """Batch rows of our own making. Hooks may index rows, so under them each runs alone."""
        lengths = [sum(len(row.ids) for row in example.values()) for example in examples]
        groups = [[k] for k in range(len(examples))] if self.as_given else self.group(lengths)
        memory.check(self.host, lengths, groups, kept or memory.for_forward(self.host))
        for group in self.track(groups, doing):
            yield group, {s: Padded.of([examples[k][s] for k in group]) for s in examples[0]}

    def require_memory(self, rows: Sequence[Row], kept: memory.Kept) -> None:
        """Refuse rows that do not fit in memory even one at a time."""
        lengths = [len(row.ids) for row in rows]
        memory.check(self.host, lengths, [[k] for k in range(len(rows))], kept)

    def require_one_row_under_hooks(self, count: int, why: str) -> None:
        """Refuse a batch whose rows would each run alone, and so each be a hook's row 0."""
        if self.host.hooks and count > 1:
            raise AltiError(
                f"{why}, so your hooks would meet other rows than you expect. Give one input a "
                f"call."
            )

    def group(self, lengths: Sequence[int]) -> list[list[int]]:
        groups: list[list[int]] = []
        limit = self.batch_tokens or memory.batch_tokens(self.host)
        for k in sorted(range(len(lengths)), key=lambda k: -lengths[k]):
            if not groups or (len(groups[-1]) + 1) * lengths[groups[-1][0]] > limit:
                groups.append([])
            groups[-1].append(k)
        return groups

    def track(self, groups: Sequence[list[int]], doing: str) -> Iterator[list[int]]:
        total, hidden = sum(map(len, groups)), len(groups) < 2 or not self.progress
        with tqdm(total=total, desc=doing, unit="row", delay=2, leave=False, disable=hidden) as bar:
            for group in groups:
                yield group
                bar.update(len(group))

    def one_by_one(self, items: Sequence[T], doing: str) -> Iterator[T]:
        """Give the items in turn, under a progress bar."""
        for (k,) in self.track([[k] for k in range(len(items))], doing):
            yield items[k]

    def _pad(self, rows: list[Row]) -> Padded:
        if self.cache is not None:
            padded_by_user = any(row.margins != (0, 0) for row in rows)
            side = getattr(self.vocabulary.optional, "padding_side", "right")
            return Padded.of(rows, as_given=True, left=side == "left" and not padded_by_user)
        if self.as_given and any(row.margins[0] for row in rows):
            raise AltiError(
                "Padding on the left is moved to the right for the run, so your hooks would meet "
                "other positions than you expect. Pad on the right."
            )
        return Padded.of(rows, as_given=self.as_given)


def cut(matrices: Tensor, dests: slice | list[int], sources: slice | list[int]) -> Tensor:
    return cpu_copy(matrices[..., dests, :][..., sources])


def cpu_copy(u: Tensor) -> Tensor:
    """Give a tensor on the CPU that is no view, which would keep a whole batch alive."""
    if u.is_cpu and u.is_contiguous() and u.untyped_storage().nbytes() == u.nbytes:
        return u
    return u.to("cpu", copy=True, memory_format=torch.contiguous_format)


def in_order(by_index: dict[int, Any]) -> list[Any]:
    return [by_index[k] for k in range(len(by_index))]


def collect(results: list[Any], single: bool, str_tokens: Any = None) -> Any:
    if str_tokens is not None:
        results = [*map(_labelled, results, inputs.labels(str_tokens, len(results)))]
    return results[0] if single else Batch(results)


def _labelled(result: Any, labels: list[str]) -> Any:
    if isinstance(result, Batch):
        return Batch(_labelled(item, labels) for item in result)
    return replace(result, _tokens=result._tokens.labelled(labels))
