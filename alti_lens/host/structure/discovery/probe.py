"""Discover a model's wiring from two passes over two rows that differ in one token.

1. Trace the first pass, and read each block and the head from the trace.
2. In the second pass, set the heads' outputs to zero. If all other positions are then equal in
   both rows, no token reaches another by a path that the trace has missed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from .... import compat
from ....errors import AltiError, log
from ....trace import Kind, Stack
from ...intercept.hooks import Survey, intercept
from .. import remembered
from ..tasks import task_of
from ..wiring import StackWiring, Wiring
from . import head, layers
from .layers import Paths, Unfit
from .tracer import Block, Tracer

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The lengths of the input and of a decoder's target. No other axis is likely to have these sizes.
_LENGTH, _TARGET = 11, 9
_CHANGED = 4  # The position at which the two rows differ.
# Takes the input ids and perhaps a decoder's ids. Returns the logits, if the model has any.
Forward = Callable[..., Tensor | None]


def discover(model: nn.Module, inner: PreTrainedModel, survey: Survey, forward: Forward) -> Wiring:
    """Return a model's wiring, which is cached until its modules, settings or scales change.

    `inner` is the Hugging Face model: `model` itself, or the one inside a bridge.
    """
    settings = [v for v in vars(inner.config).values() if isinstance(v, int | float | None)]
    structure = survey.modules, settings
    memory = remembered.about(model)
    if memory.discovery is not None and memory.discovery.is_current(structure):
        return memory.discovery.wiring
    try:
        with _undisturbed(survey):
            wiring, scalars = _discover(model, inner, forward)
    except Unfit as reason:
        raise AltiError(
            f"{type(inner).__name__} cannot be explained: {reason}. Any attribution would be "
            "wrong. See docs/models.md for the models that can."
        ) from reason.__cause__
    values = [float(scalar) for scalar in scalars]
    memory.discovery = remembered.DiscoveredWiring(wiring, structure, scalars, values)
    return wiring


@contextmanager
def _undisturbed(survey: Survey) -> Iterator[None]:
    """Set the user's hooks aside, since they expect the user's input and may count their calls."""
    with ExitStack() as stack, torch.inference_mode(False), torch.no_grad():
        stack.enter_context(torch.random.fork_rng([]))
        for module in survey.hooked.values():
            for part in ("in", ""):
                hooks = compat.hook_table(module, part)
                stack.callback(hooks.update, dict(hooks))
                hooks.clear()
        yield


def _rows(inner: PreTrainedModel, length: int) -> Tensor:
    """Return two rows of token ids that differ only at `_CHANGED`."""
    weight = inner.get_input_embeddings().weight
    ids = (len(weight) // 3 + torch.arange(length, device="cpu")).repeat(2, 1) % len(weight)
    ids[1, _CHANGED] = len(weight) // 4
    if _reads_end(inner):
        ids[:, -1] = inner.config.eos_token_id
    return ids if weight.is_meta else ids.to(weight.device)


def _reads_end(inner: PreTrainedModel) -> bool:
    """Tell whether the model is an encoder-decoder classifier, which reads the EOS position."""
    return task_of(inner).reads_whole_text and getattr(inner.config, "is_encoder_decoder", False)


def _traced(inner: PreTrainedModel, forward: Forward) -> tuple[Tracer, Tensor | None]:
    """Run one traced pass, and return the tracer and the logits."""
    tracer = Tracer(2, {_LENGTH, _TARGET})
    try:
        ids = [_rows(inner, _LENGTH)]
        if getattr(inner.config, "is_encoder_decoder", False):
            ids.append(_rows(inner, _LENGTH if _reads_end(inner) else _TARGET))
        with tracer.on(inner), torch.autocast(ids[0].device.type, enabled=False):
            return tracer, forward(*ids)
    except (AltiError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Each model fails in its own way without its image or sound.
        cause = str(error).strip().partition("\n")[0][:120]
        raise Unfit(f"it does not run on token ids alone ({cause})") from error


def _discover(
    model: nn.Module, inner: PreTrainedModel, forward: Forward
) -> tuple[Wiring, list[Tensor]]:
    """Return the wiring, and the model's scalar tensors whose values it depends on."""
    tracer, logits = _traced(inner, forward)
    paths: Paths = {module: f"~.{name}" for name, module in inner.named_modules()}
    paths.update((module, name) for name, module in model.named_modules())
    groups = [list(group) for _, group in groupby(tracer.blocks, lambda block: block.owner)]
    groups = [group for group in groups if any(block.mixings for block in group)]
    is_seq2seq = getattr(inner.config, "is_encoder_decoder", False)
    if not groups:
        raise Unfit("it has no layers of softmax attention, or of a mixer that is known")
    if len(groups) != 1 + is_seq2seq:
        raise Unfit(f"its layers stand in {len(groups)} stacks")

    kind: Kind
    if is_seq2seq:
        kind = "encoder-decoder"
        stacks = [
            _stack(groups[0], "encoder", paths, is_seq2seq),
            _stack(groups[1], "decoder", paths, is_seq2seq),
        ]
    else:
        kind = direction = _direction(inner, groups[0][-1])
        stacks = [_stack(groups[0], direction, paths, is_seq2seq)]
    blocks = [block for group in groups for block in group]
    head_counts = {_head_count(block, is_seq2seq) for block in blocks}
    simple_modules = {block.module for block in blocks if len(block.mixings) == 1}
    is_even = len(head_counts) == 1 and len(simple_modules) == len(blocks)
    _prove(inner, forward, blocks)

    task = task_of(inner)
    model_head = None
    if logits is not None and (logits.ndim == 3 or not task.has_vocabulary):
        model_head = head.head_wiring(blocks[-1], tracer.sum_of(logits), task, paths)
    wiring = Wiring(
        kind, tuple(stacks), model_head, max(head_counts), is_even, uses_hook_points=False
    )
    log.info("Discovered the wiring of %s: %s", type(inner).__name__, stacks[-1].layers[0])
    return wiring, tracer.scalars


def _head_count(block: Block, is_seq2seq: bool) -> int:
    """Count a block's heads. Parallel mixers add up, but self- and cross-attention do not."""
    counts = [mixing.heads for mixing in block.mixings]
    if is_seq2seq:
        return max(counts, default=0)
    return sum(counts)


def _direction(inner: PreTrainedModel, last: Block) -> Stack:
    """Return "decoder" if the changed token has no effect on earlier positions, else "encoder"."""
    if type(inner).__name__.endswith(("CausalLM", "LMHeadModel")):
        return "decoder"
    if last.end is None or last.end.output is None:
        return "encoder"
    earlier = last.end.output[:, :_CHANGED].float()
    return "decoder" if _alike(earlier, 1e-4) else "encoder"


def _stack(blocks: list[Block], name: Stack, paths: Paths, is_seq2seq: bool) -> StackWiring:
    """Return the wiring of an encoder or a decoder, with that of each layer."""
    has_source = is_seq2seq and name == "decoder"
    label = f"{name} layer" if is_seq2seq else "layer"
    wired = []
    for k, block in enumerate(blocks):
        try:
            wired.append(layers.layer_wiring(block, name, paths[block.module], has_source))
        except Unfit as reason:
            raise Unfit(f"in {label} {k}, {reason}") from None
    final = head.final_norm(blocks[-1])
    if final:
        wired = [replace(layer, final_norm=paths[final.module]) for layer in wired]
    return replace(wired[0], layers=tuple(wired))


def _prove(inner: PreTrainedModel, forward: Forward, blocks: list[Block]) -> None:
    """Raise `Unfit` if tokens still affect each other once the heads' outputs are zero."""
    if not _is_local(blocks[0].start.input):
        raise Unfit("its embeddings mix neighbouring tokens")
    with ExitStack() as hooks:
        for out in {mixing.out for block in blocks for mixing in block.mixings}:
            hooks.enter_context(intercept(out, "in", torch.zeros_like))  # type: ignore[arg-type]
        for module in {block.module for block in blocks}:
            hooks.enter_context(intercept(module, "in", _evened))
        tracer, _ = _traced(inner, forward)
    owners = {block.owner for block in blocks}
    for k, block in enumerate(block for block in tracer.blocks if block.owner in owners):
        values = [m.value for m in block.mixings if m.value is not None]
        if not all(
            _is_local(value.reshape(2, -1, *value.shape[-2:]).transpose(1, 2)) for value in values
        ):
            raise Unfit(f"in layer {k}, a value is made from more tokens than its own")
        if block.end is None or not _is_local(block.end.output):
            raise Unfit(f"in layer {k}, tokens also mix by a step that is not known")


def _evened(stream: Tensor) -> Tensor:
    """Make the two rows equal except at the changed token, to remove rounding differences."""
    evened = stream[:1].repeat(2, 1, 1)
    evened[1, _CHANGED] = stream[1, _CHANGED]
    return evened


def _is_local(x: Tensor | None) -> bool:
    """Tell whether the two rows of an activation differ only at the changed token."""
    if x is None or x.shape[1] not in (_LENGTH, _TARGET):
        return False
    others = torch.cat([x[:, :_CHANGED], x[:, _CHANGED + 1 :]], 1)
    tolerance = 1e-4 if x.element_size() > 2 else 1e-2
    return _alike(others.float(), tolerance)


def _alike(rows: Tensor, tolerance: float) -> bool:
    """Tell whether two rows are equal at every position, within a relative tolerance."""
    first, second = rows.flatten(2).nan_to_num(0, 0, 0)
    return bool(((first - second).norm(dim=1) <= tolerance * first.norm(dim=1)).all())
