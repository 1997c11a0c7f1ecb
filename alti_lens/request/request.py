"""One call of a public function: its settings, its batches, and its runs of the model."""

import functools
from collections.abc import Callable, Iterator, Sequence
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
from ..errors import AltiError, check_choice, check_count, option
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
from .argument_types import Cache, ChatOptions, Labels, Mask, Model, Tokenizer

# One example: a row of ids for each of the model's stacks (its encoder, its decoder, or both).
Example = dict[Stack, Row]
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Request:
    """A model, and the settings under which one call explains it."""

    host: Host
    _: KW_ONLY
    measure: Measure = "l1"
    # Whether tokens' scores include the constants and the attention sink, as in the papers.
    paper: bool = False
    invariant: bool | None = None  # None until `for_shares` or `for_logits` has chosen.
    cache: Cache | None = None
    rows_alone: bool = False  # Whether, under hooks, each row gets a pass of its own.
    batch_tokens: int | None = None
    progress: bool = False
    # Whether the positions that heads read are traced to the input tokens, through the matrices.
    routes: bool = True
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
        model: Model,
        tokenizer: Tokenizer | None = None,
        *,
        chat_options: ChatOptions | None = None,
        source_language: str | None = None,
        **settings: Any,
    ) -> "Request":
        """Return a request for the user's model. `settings` are this class's fields."""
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
    def keeps_user_batch(self) -> bool:
        """Whether the batch must stay as it was given, since hooks and caches index its rows."""
        return self.cache is not None or bool(self.host.hooks)

    @property
    def tokens_per_pass(self) -> int:
        """The most tokens in one forward pass: the user's `batch_tokens`, or else the default."""
        return self.batch_tokens or memory.batch_tokens(self.host)

    @functools.cached_property
    def _info(self) -> Info:
        """The record of the model and the settings that every result carries."""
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
            weights=weights.fingerprint(host.weight),
            rollout=self.rollout,
        )

    @functools.cached_property
    def rollout(self) -> Rollout:
        """How the layers' matrices are chained. Only a decoder's differ from the papers'."""
        if self.paper or self.host.kind != "decoder":
            return Rollout()
        return Rollout.calibrated(any(layer.has_parallel_mlp for layer in self.host.layers()))

    def about(self, *rows: Row | None) -> dict[str, Any]:
        """Return the fields that every result has, for these rows joined end to end."""
        first, *others = (self.vocabulary.tokens_of(row) for row in rows if row)
        has_bos = first.ids[0] == self.vocabulary.first_id
        bos_token = first.strings[0] if has_bos else None
        info = replace(self._info, bos=has_bos, bos_token=bos_token)
        return {"_tokens": sum(others, first), "info": info}

    @property
    def n_attention_layers(self) -> int:
        """The number of attention layers that run before `at=`."""
        if self.place is None or self.place.layer is None:
            return len(self.host.layers())
        if self.place.precedes_attention:
            return self.place.layer
        return self.place.layer + 1

    def prediction(self, ids: list[int]) -> int:
        """Return where the model predicts: a decoder's last token, an encoder's mask or [CLS]."""
        host, last = self.host, len(ids) - 1
        if not host.task.has_vocabulary and host.head.pooling == "first":
            return 0
        if host.task.has_classes and host.head.pooling == "last":
            pad = host.setting("pad_token_id")
            return max((k for k, id in enumerate(ids) if id != pad), default=0)
        if host.kind != "encoder" or (host.task.embeds and host.head.pooling == "last"):
            return last
        mask_id = self.vocabulary.special_id("mask")
        if host.task.has_vocabulary and mask_id is not None and mask_id in ids:
            return ids.index(mask_id)
        return 0

    def bos(self, prepend_bos: bool | None) -> bool | None:
        """Return whether text gets a BOS. The papers use none; None leaves it to the model."""
        is_prompt = self.host.kind == "decoder" and self.vocabulary.conventions.generates
        if prepend_bos is None and self.paper and is_prompt:
            return False
        return prepend_bos

    def encode(
        self,
        input: inputs.Input,
        prepend_bos: bool | None = None,
        attention_mask: Mask | None = None,
        token_type_ids: Mask | None = None,
        what: str = "input",
    ) -> tuple[list[Row], bool]:
        """Return the input as rows of ids, and whether it was a single input and not a batch.

        `what` names the input in error messages.
        """
        bos = self.bos(prepend_bos)
        return inputs.encode(self.vocabulary, input, bos, attention_mask, token_type_ids, what)

    def in_form(self, form: str | None) -> "Request":
        """Return `for_shares()` or `for_logits()`, as a method's `form` in the registry says."""
        if form is None:
            return self
        if form == "shares":
            return self.for_shares()
        return self.for_logits()

    def without_autocast(self) -> AbstractContextManager[object]:
        """Return a context in which the model runs in the precision of its weights.

        Patching takes small differences of two runs, which autocast's rounding would swamp.
        """
        return torch.autocast(self.host.device.type, enabled=False)

    def for_shares(self) -> "Request":
        """Return the request with `invariant` chosen for ALTI's contribution matrices.

        By default, only a decoder's matrices differ from the authors'.
        """
        return self._settled(by_default=self.host.kind == "decoder", reads_one_logit=False)

    def for_logits(self, reads_one_logit: bool = False) -> "Request":
        """Return the request with `invariant` chosen for splitting an objective."""
        return self._settled(by_default=True, reads_one_logit=reads_one_logit)

    def _settled(self, *, by_default: bool, reads_one_logit: bool) -> "Request":
        """Choose `invariant` if the user did not, and refuse weights that would mislead."""
        request = self
        if self.invariant is None:
            request = replace(self, invariant=by_default and not self.paper)
        # A user who passes invariant=False without paper=True wants the weights as they are.
        wants_papers_numbers = self.paper or self.invariant is None
        if request.invariant or not wants_papers_numbers:
            return request
        harmful = request.harmful_processing(reads_one_logit)
        if not harmful:
            return request
        remedy = f"leave {option('paper', True)} out" if self.paper else "pass invariant=True"
        raise AltiError(
            f"This model's weights were processed ({', '.join(harmful)}), so the papers' "
            f"numbers cannot be recovered from them. Load it with al.load(name), or {remedy}."
        )

    def harmful_processing(self, reads_one_logit: bool = False) -> list[str]:
        """Return the kinds of weight processing in this model that change the papers' numbers."""
        harmless = {"fold_ln"}
        if not reads_one_logit:  # Centring shifts all logits alike, so differences do not change.
            harmless.add("center_unembed")
        return [name for name in self._info.weight_processing if name not in harmless]

    @property
    def has_sink(self) -> bool:
        """Whether the first position's share, the attention sink, is a term of its own."""
        return self.host.kind == "decoder" and not self.paper

    @property
    def centres_logits(self) -> bool:
        """Whether an objective is measured from the mean logit, which a softmax ignores."""
        if self.place and not self.place.lens:
            return False
        if self.paper:
            return bool(self.invariant)
        return self.outputs_share_softmax

    @property
    def centres_gradients(self) -> bool:
        """Whether gradients and changes leave out the mean logit. The papers' never do."""
        return self.centres_logits and not self.paper

    @property
    def outputs_share_softmax(self) -> bool:
        """Whether the model's outputs at one position share a softmax."""
        host = self.host
        has_one_label = host.setting("problem_type") in (None, "single_label_classification")
        has_rivals = host.task.has_classes and has_one_label and len(host.config.id2label) > 1
        return host.task.has_vocabulary or has_rivals

    def capture(
        self, model_inputs: ModelInputs, consume: Callable[[Step], None], **run_options: Any
    ) -> Readout | None:
        """Run the model, or read its cache, and pass each step to `consume`.

        `run_options` are fields of `Run`.
        """
        return Run(
            self.host, model_inputs, consume, self.cache, bool(self.invariant), **run_options
        )()

    def matrix(
        self, step: AttentionStep, model_inputs: ModelInputs
    ) -> Float[Tensor, "batch dest src"]:
        """Return ALTI's contribution matrix of one attention step."""
        return contributions(
            self.rollout.measured_step(step), model_inputs[step.stack].ends, self.measure
        )

    def batches(
        self, examples: Sequence[Example], kept: memory.MemoryNeeds
    ) -> Iterator[tuple[list[int], ModelInputs]]:
        """Yield each batch's example indices and padded model inputs.

        The longest examples come first, so that running out of memory happens early.
        """
        lengths = _lengths(examples)
        if not self.keeps_user_batch:
            groups = self.group(lengths)
        elif self.rows_alone:
            groups = _one_row_each(len(examples))
        else:
            groups = [list(range(len(examples)))]
        memory.check(self.host, lengths, groups, kept, keeps_user_batch=self.keeps_user_batch)
        for group in self.track(groups, "explaining"):
            yield group, _model_inputs([examples[k] for k in group], self._pad)

    def trials(
        self, examples: Sequence[Example], doing: str, kept: memory.MemoryNeeds | None = None
    ) -> Iterator[tuple[list[int], ModelInputs]]:
        """Yield batches, as `batches` does, of examples that a method made itself.

        The user's hooks may index rows, so under hooks each example runs alone.
        """
        lengths = _lengths(examples)
        groups = _one_row_each(len(examples)) if self.keeps_user_batch else self.group(lengths)
        memory.check(self.host, lengths, groups, kept or memory.for_forward(self.host))
        for group in self.track(groups, doing):
            yield group, _model_inputs([examples[k] for k in group], Padded.of)

    def require_memory(self, rows: Sequence[Row], kept: memory.MemoryNeeds) -> None:
        """Refuse rows that do not fit in memory even one at a time."""
        lengths = [len(row.ids) for row in rows]
        memory.check(self.host, lengths, _one_row_each(len(rows)), kept)

    def require_one_row_under_hooks(self, count: int, why: str) -> None:
        """Refuse a batch whose rows would each run alone, and so each be a hook's row 0."""
        if self.host.hooks and count > 1:
            raise AltiError(
                f"{why}, so your hooks would meet other rows than you expect. Give one input a "
                f"call."
            )

    def group(self, lengths: Sequence[int]) -> list[list[int]]:
        """Return the indices of each batch's rows: longest first, and within `batch_tokens`."""
        groups: list[list[int]] = []
        limit = self.tokens_per_pass
        for k in sorted(range(len(lengths)), key=lambda k: -lengths[k]):
            if not groups or (len(groups[-1]) + 1) * lengths[groups[-1][0]] > limit:
                groups.append([])
            groups[-1].append(k)
        return groups

    def track(self, groups: Sequence[list[int]], doing: str) -> Iterator[list[int]]:
        """Yield the groups in turn, under a progress bar that is labelled `doing`."""
        total = sum(map(len, groups))
        hidden = len(groups) < 2 or not self.progress
        with tqdm(total=total, desc=doing, unit="row", delay=2, leave=False, disable=hidden) as bar:
            for group in groups:
                yield group
                bar.update(len(group))

    def one_by_one(self, items: Sequence[T], doing: str) -> Iterator[T]:
        """Yield the items in turn, under a progress bar."""
        for (k,) in self.track(_one_row_each(len(items)), doing):
            yield items[k]

    def _pad(self, rows: list[Row]) -> Padded:
        """Pad the rows, and keep the positions that the user's cache or hooks expect."""
        if self.cache is not None:
            padded_by_user = any(row.margins != (0, 0) for row in rows)
            side = getattr(self.vocabulary.optional, "padding_side", "right")
            return Padded.of(
                rows, keeps_user_batch=True, left=side == "left" and not padded_by_user
            )
        if self.keeps_user_batch and any(row.margins[0] for row in rows):
            raise AltiError(
                "Padding on the left is moved to the right for the run, so your hooks would meet "
                "other positions than you expect. Pad on the right."
            )
        return Padded.of(rows, keeps_user_batch=self.keeps_user_batch)


def _one_row_each(count: int) -> list[list[int]]:
    return [[k] for k in range(count)]


def _lengths(examples: Sequence[Example]) -> list[int]:
    return [sum(len(row.ids) for row in example.values()) for example in examples]


def _model_inputs(batch: list[Example], pad: Callable[[list[Row]], Padded]) -> ModelInputs:
    return {stack: pad([example[stack] for example in batch]) for stack in batch[0]}


def cut(matrices: Tensor, dests: slice | list[int], sources: slice | list[int]) -> Tensor:
    """Return these rows and columns of the matrices, on the CPU."""
    return cpu_copy(matrices[..., dests, :][..., sources])


def cpu_copy(tensor: Tensor) -> Tensor:
    """Return the tensor on the CPU. A view is copied, since it would keep a whole batch alive."""
    fills_storage = tensor.is_cpu and tensor.untyped_storage().nbytes() == tensor.nbytes
    if fills_storage and tensor.is_contiguous():
        return tensor
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


def in_order(by_index: dict[int, T]) -> list[T]:
    """Return the values in the order of their keys, which run from 0."""
    return [by_index[k] for k in range(len(by_index))]


def collect(results: list[Any], single: bool, str_tokens: Labels | None = None) -> Any:
    """Return what the user gets: the one result of a single input, or else a `Batch`."""
    if str_tokens is not None:
        results = list(map(_labelled, results, inputs.labels(str_tokens, len(results))))
    if single:
        return results[0]
    return Batch(results)


def _labelled(result: Any, labels: list[str]) -> Any:
    """Return a result, or a batch of results for one row, with the user's labels on its tokens."""
    if isinstance(result, Batch):
        return Batch(_labelled(item, labels) for item in result)
    return replace(result, _tokens=result._tokens.labelled(labels))
