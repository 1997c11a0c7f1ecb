"""Read a traced block as the steps of our equation, or say why it is none."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn

from ....trace import Stack
from .. import mixers
from ..wiring import AttentionWiring, StackWiring
from .tracer import Block, Mixing, Sum, Term


class Unfit(Exception):
    """The model does something that cannot be split. The message says what."""


def layer_wiring(block: Block, name: Stack, path: str, has_source: bool) -> StackWiring:
    names: dict[Any, Any] = {None: None} | {m: n for n, m in block.module.named_modules()}
    stages = _stages(block.total, block.start, None)
    steps: list[AttentionWiring] = []
    layer = StackWiring(name, path.rpartition(".")[0], (), None, ":in", "", block=path)
    for k, (kept, added, norm) in enumerate(stages):
        branches = {term: _branch(term) for term in added}
        mixed = [(term, *both) for term, both in branches.items() if both]
        local = {term: factor for term, factor in added.items() if not branches[term]}
        if any(term.born <= block.start.born for term in added):
            raise Unfit("it adds terms of an earlier layer to the stream once more")
        if not added or (local and k < len(stages) - 1):
            raise Unfit("it has a norm or an MLP on the stream where no known block has one")
        mixed.sort(key=lambda entry: block.mixings.index(entry[1].mixing))  # type: ignore[arg-type]
        for term, attention, branch_norm in mixed:
            mixing = attention.mixing
            assert mixing is not None
            out, is_last = names.get(mixing.out), term is mixed[-1][0] and not local
            if out is None or mixing.module not in names or branch_norm not in names:
                raise Unfit("its attention is not its own")
            step = AttentionWiring(names[mixing.module], None, None, f"{out}:in", out, out)
            steps.append(
                replace(
                    step,
                    branch_norm=names[branch_norm],
                    norm=names[norm] if is_last else None,
                    cross=has_source and bool(steps),
                    scale=added[term],
                    residual_scale=kept,
                    gated=mixing.gated,
                    mixer=mixers.kind(mixing.module),
                    inside=tuple(_inside(mixing.module, names)),
                    **_values(block, mixing, names),
                )
            )
            kept = 1
        if local:
            layer = replace(layer, mlp_norm=names[norm], residual_scale=kept)
            layer = replace(layer, **_local(block, local, names))
        if local and mixed:
            outputs = [term for term, *_ in mixed]
            layer = replace(layer, has_parallel_mlp=not _is_read_in_stream(block, outputs))
    if len(steps) != len(block.mixings):
        raise Unfit("its heads' outputs do not reach the stream through one linear layer")
    if len(steps) == 2 and not has_source and _are_parallel(block, steps):
        layer = replace(layer, has_parallel_mixers=True)
    elif len(steps) not in ((2,) if has_source else (0, 1)):
        raise Unfit(f"it mixes tokens in {len(steps)} places")
    return replace(layer, attention=tuple(steps))


def _inside(module: nn.Module, names: dict[Any, Any]) -> Iterator[tuple[str, str]]:
    for site in mixers.SITES if mixers.kind(module) else ():
        name, colon, part = site.partition(":")
        if isinstance(child := getattr(module, name, None), nn.Module) and child in names:
            yield site, names[child] + colon + part


def _values(block: Block, mixing: Mixing, names: dict[Any, Any]) -> dict[str, Any]:
    """Find the linear layer that makes the values, and the norm that it reads.

    Families pack queries, keys and values in many ways, so the columns are found by their numbers.
    """
    if mixing.value is None:
        return {}
    by_head = mixing.value.reshape(
        -1,
        mixing.heads if mixing.value.ndim == 3 else mixing.value.shape[1],
        *mixing.value.shape[-2:],
    )
    wanted = _column_keys(by_head.transpose(1, 2).flatten(2))
    inside = set(mixing.module.modules())
    for term in reversed(block.linears):
        if term.module not in inside or term.made is None or term.made.ndim != 3:
            continue
        found = {key: column for column, key in enumerate(_column_keys(term.made))}
        if all(key in found for key in wanted):
            columns = tuple(found[key] for key in wanted)
            norms = (names.get(read.module) for read in term.source if read.kind == "norm")
            return {
                "value_layer": names[term.module],
                "value_columns": None if columns == tuple(range(term.made.shape[-1])) else columns,
                "input_norm": next(norms, None),
            }
    return {}


def _column_keys(u: Float[Tensor, "batch src width"]) -> list[bytes]:
    return [column.tobytes() for column in u.flatten(0, 1).T.float().cpu().contiguous().numpy()]


def _are_parallel(block: Block, steps: list[AttentionWiring]) -> bool:
    first, second = block.mixings
    is_plain = not any(step.norm or step.branch_norm or step.mixer == "mamba" for step in steps)
    return is_plain and first.reads == second.reads != set()


def _is_read_in_stream(block: Block, terms: list[Term]) -> bool:
    """Tell whether a norm or a linear layer reads the stream after these terms were added to it."""
    return any(len(read) > 1 and term in read for read in block.layer_inputs for term in terms)


def _holds(term: Term, start: Term) -> bool:
    """Tell whether the stream goes on through it."""
    return term is start or (term.kind == "norm" and any(_holds(t, start) for t in term.source))


def _stages(total: Sum, start: Term, norm: Any) -> list[tuple[float, Sum, nn.Module | None]]:
    """List a block's stages from below: the stream's factor, what is added, and the norm after."""
    if len(carriers := [term for term in total if _holds(term, start)]) != 1:
        raise Unfit("its output is not its input plus branches")
    (carrier,) = carriers
    stage = total[carrier], {t: f for t, f in total.items() if t is not carrier}, norm
    below = [] if carrier is start else _stages(carrier.source, start, carrier.module)
    return below if below and stage == (1, {}, None) else [*below, stage]


def _branch(term: Term) -> tuple[Term, nn.Module | None] | None:
    """Give the attention that a term is, and any norm on it."""
    if term.kind == "attention":
        return term, None
    if term.kind == "norm" and [*term.source.values()] == [1]:
        (inner,) = term.source
        return (inner, term.module) if inner.kind == "attention" else None
    return None


def _local(block: Block, terms: Sum, names: dict[Any, Any]) -> dict[str, Any]:
    """Name the module whose output a term is. Otherwise the term is what the attention leaves."""
    for term, factor in terms.items() if len(terms) == 1 else ():
        for module, shown in reversed(term.shown_by):
            if block.calls[module] == 1 and not isinstance(module, nn.Dropout):
                return {"mlp": names[module], "mlp_scale": factor / shown}
    return {"has_rest": True}
