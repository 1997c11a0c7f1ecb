"""Two passes over two rows that differ in one token: one is traced, and one proves the trace.

In the second, the heads' outputs are set to zero. If the other positions are then the same in both
rows, no token reaches another in any way that the trace has missed.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from .... import compat
from ....errors import AltiError, log
from ....trace import Kind, Stack
from ...intercept.hooks import Survey, intercept
from .. import remembered
from ..tasks import task_of
from ..wiring import StackWiring, Wiring
from . import head, layers
from .layers import Unfit
from .tracer import Block, Tracer

_LENGTH, _TARGET, _CHANGED = 11, 9, 4  # No other axis of a model is likely to be as long.
# Is given the ids and perhaps a decoder's, and gives the logits where there are any.
Forward = Callable[..., Tensor | None]


def discover(model: Any, inner: Any, survey: Survey, forward: Forward) -> Wiring:
    """Find a model's wiring. It is kept until the model's modules, settings or scales change."""
    settings = [v for v in vars(inner.config).values() if isinstance(v, int | float | None)]
    wiring: Any
    key, scalars, values, wiring = remembered.about(model).discovery or (None, (), (), None)
    if key != (survey.modules, settings) or values != [*map(float, scalars)]:
        try:
            with _undisturbed(survey):
                wiring, scalars = _discover(model, inner, forward)
        except Unfit as reason:
            raise AltiError(
                f"{type(inner).__name__} cannot be explained: {reason}. Any attribution would be "
                "wrong. See docs/models.md for the models that can."
            ) from reason.__cause__
        state = (survey.modules, settings), scalars, [*map(float, scalars)]
        remembered.about(model).discovery = *state, wiring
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


def _rows(inner: Any, length: int) -> Tensor:
    weight = inner.get_input_embeddings().weight
    ids = (len(weight) // 3 + torch.arange(length, device="cpu")).repeat(2, 1) % len(weight)
    ids[1, _CHANGED] = len(weight) // 4
    if _reads_end(inner):
        ids[:, -1] = inner.config.eos_token_id
    return ids if weight.is_meta else ids.to(weight.device)


def _reads_end(inner: Any) -> bool:
    return task_of(inner).reads_whole_text and getattr(inner.config, "is_encoder_decoder", False)


def _traced(inner: Any, forward: Forward) -> tuple[Tracer, Any]:
    tracer = Tracer(2, {_LENGTH, _TARGET})
    try:
        given = [_rows(inner, _LENGTH)]
        if getattr(inner.config, "is_encoder_decoder", False):
            given.append(_rows(inner, _LENGTH if _reads_end(inner) else _TARGET))
        with tracer.on(inner), torch.autocast(given[0].device.type, enabled=False):
            return tracer, forward(*given)
    except (AltiError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Each model fails in its own way without its image or sound.
        cause = str(error).strip().partition("\n")[0][:120]
        raise Unfit(f"it does not run on token ids alone ({cause})") from error


def _discover(model: Any, inner: Any, forward: Forward) -> tuple[Wiring, list[Tensor]]:
    tracer, logits = _traced(inner, forward)
    names = {module: f"~.{name}" for name, module in inner.named_modules()}
    names |= {module: name for name, module in model.named_modules()}
    groups = [list(group) for _, group in groupby(tracer.blocks, lambda block: block.owner)]
    groups = [group for group in groups if any(block.mixings for block in group)]
    translates = getattr(inner.config, "is_encoder_decoder", False)
    if not groups:
        raise Unfit("it has no layers of softmax attention, or of a mixer that is known")
    if len(groups) != 1 + translates:
        raise Unfit(f"its layers stand in {len(groups)} stacks")

    kind: Kind = "encoder-decoder" if translates else _direction(inner, groups[0][-1])
    order: list[Stack] = ["encoder", "decoder"] if kind == "encoder-decoder" else [kind]
    stacks = [
        _stack(group, name, names, translates) for group, name in zip(groups, order, strict=True)
    ]
    blocks = [block for group in groups for block in group]
    total: Any = max if translates else sum
    counts = {total([0, *(mixing.heads for mixing in block.mixings)]) for block in blocks}
    is_even = len(counts) == 1 and len({b.module for b in blocks if len(b.mixings) == 1}) == len(
        blocks
    )
    _prove(inner, forward, blocks)
    last = None
    if logits is not None and (logits.ndim == 3 or not task_of(inner).has_vocabulary):
        last = head.head_wiring(groups[-1][-1], tracer.sum_of(logits), task_of(inner), names)
    wiring = Wiring(
        kind, tuple(stacks), last, heads=max(counts), is_even=is_even, uses_hook_points=False
    )
    log.info("Discovered the wiring of %s: %s", type(inner).__name__, stacks[-1].layers[0])
    return wiring, tracer.scalars


def _direction(inner: Any, last: Block) -> Any:
    if type(inner).__name__.endswith(("CausalLM", "LMHeadModel")):
        return "decoder"
    before = last.end and last.end.made is not None and last.end.made[:, :_CHANGED].float()
    return "decoder" if isinstance(before, Tensor) and _alike(before, 1e-4) else "encoder"


def _stack(
    blocks: list[Block], name: Stack, names: dict[Any, str], translates: bool
) -> StackWiring:
    wired = []
    for k, block in enumerate(blocks):
        try:
            wired.append(
                layers.layer_wiring(
                    block, name, names[block.module], translates and name == "decoder"
                )
            )
        except Unfit as reason:
            raise Unfit(f"in {f'{name} ' * translates}layer {k}, {reason}") from None
    final = head.final_norm(blocks[-1])
    wired = [replace(layer, final_norm=names[final.module] if final else None) for layer in wired]
    return replace(wired[0], layers=tuple(wired))


def _prove(inner: Any, forward: Forward, blocks: list[Block]) -> None:
    if not _is_local(blocks[0].start.given):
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
        if not all(_is_local(u.reshape(2, -1, *u.shape[-2:]).transpose(1, 2)) for u in values):
            raise Unfit(f"in layer {k}, a value is made from more tokens than its own")
        if not _is_local(block.end and block.end.made):
            raise Unfit(f"in layer {k}, tokens also mix by a step that is not known")


def _evened(stream: Tensor) -> Tensor:
    """Make the two rows equal again but for the changed token, since rounding leaves
    differences.
    """
    evened = stream[:1].repeat(2, 1, 1)
    evened[1, _CHANGED] = stream[1, _CHANGED]
    return evened


def _is_local(u: Any) -> bool:
    if u is None or u.shape[1] not in (_LENGTH, _TARGET):
        return False
    others = torch.cat([u[:, :_CHANGED], u[:, _CHANGED + 1 :]], 1)
    return _alike(others.float(), 1e-4 if u.element_size() > 2 else 1e-2)


def _alike(rows: Tensor, tolerance: float) -> bool:
    first, second = rows.flatten(2).nan_to_num(0, 0, 0)
    return bool(((first - second).norm(dim=1) <= tolerance * first.norm(dim=1)).all())
