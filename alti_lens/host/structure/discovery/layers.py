"""Turn a traced block into a `StackWiring`, or raise `Unfit` to say why it has none.

1. Split the block into stages. Each scales the residual stream and adds branches, and a norm
   may follow.
2. In each stage, describe every branch that is attention or a mixer.
3. Count the other branches as the MLP. They are allowed in the last stage only.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor, nn

from ....trace import Stack
from .. import mixers
from ..wiring import AttentionWiring, StackWiring
from .tracer import Block, Mixing, Sum, Term


class Unfit(Exception):
    """The model does something that cannot be split. The message says what."""


class _Stage(NamedTuple):
    """One step of a block: `norm(residual_scale * stream + branches)`."""

    residual_scale: float
    branches: Sum
    norm: nn.Module | None


class _AttentionBranch(NamedTuple):
    """A branch that is the output of attention or of a mixer, perhaps after a norm."""

    term: Term
    mixing: Mixing
    norm: nn.Module | None


Paths = dict[nn.Module | None, str]  # Each module's path. None is never a key.


def layer_wiring(block: Block, name: Stack, path: str, has_source: bool) -> StackWiring:
    """Return the wiring of the block at `path`. `has_source` says that it attends to an encoder."""
    paths: Paths = {module: name for name, module in block.module.named_modules()}
    stages = _stages(block.total, block.start, None)
    steps: list[AttentionWiring] = []
    layer = StackWiring(name, path.rpartition(".")[0], (), None, ":in", "", block=path)
    for stage in stages:
        mixed = list(filter(None, map(_as_attention, stage.branches)))
        mixed_terms = [branch.term for branch in mixed]
        local = {term: f for term, f in stage.branches.items() if term not in mixed_terms}
        if any(term.born <= block.start.born for term in stage.branches):
            raise Unfit("it adds terms of an earlier layer to the stream once more")
        if not stage.branches or (local and stage is not stages[-1]):
            raise Unfit("it has a norm or an MLP on the stream where no known block has one")

        residual_scale = stage.residual_scale  # It goes with the stage's first branch.
        mixed.sort(key=lambda branch: block.mixings.index(branch.mixing))
        for branch in mixed:
            step = replace(
                _attention_wiring(block, branch, paths),
                cross=has_source and bool(steps),
                scale=stage.branches[branch.term],
                residual_scale=residual_scale,
            )
            if branch is mixed[-1] and not local:  # The norm goes with the stage's last branch.
                step = replace(step, norm=_path_of(stage.norm, paths))
            steps.append(step)
            residual_scale = 1
        if local:
            mlp_norm = _path_of(stage.norm, paths)
            layer = replace(layer, mlp_norm=mlp_norm, residual_scale=residual_scale)
            layer = _with_mlp(layer, block, local, paths)
        if local and mixed:
            layer = replace(layer, has_parallel_mlp=not _is_read_in_stream(block, mixed_terms))

    if len(steps) != len(block.mixings):
        raise Unfit("its heads' outputs do not reach the stream through one linear layer")
    allowed_counts = (2,) if has_source else (0, 1)
    if len(steps) == 2 and not has_source and _are_parallel(block, steps):
        layer = replace(layer, has_parallel_mixers=True)
    elif len(steps) not in allowed_counts:
        raise Unfit(f"it mixes tokens in {len(steps)} places")
    return replace(layer, attention=tuple(steps))


def _path_of(module: nn.Module | None, paths: Paths) -> str | None:
    return None if module is None else paths[module]


def _attention_wiring(block: Block, branch: _AttentionBranch, paths: Paths) -> AttentionWiring:
    """Return the sites of one attention or mixer, whose modules must all lie inside the block."""
    mixing = branch.mixing
    has_foreign_norm = branch.norm is not None and branch.norm not in paths
    if mixing.out not in paths or mixing.module not in paths or has_foreign_norm:
        raise Unfit("its attention is not its own")
    out = paths[mixing.out]
    step = AttentionWiring(
        module=paths[mixing.module],
        pattern=None,
        value=None,
        z=f"{out}:in",
        out=out,
        weights=out,
        branch_norm=_path_of(branch.norm, paths),
        gated=mixing.gated,
        mixer=mixers.kind(mixing.module),
        inside=tuple(_mixer_sites(mixing.module, paths)),
    )
    return _with_value_layer(step, block, mixing, paths)


def _mixer_sites(module: nn.Module, paths: Paths) -> Iterator[tuple[str, str]]:
    """Yield each name in `mixers.SITES` that a mixer has, with its site in the block."""
    if not mixers.kind(module):
        return
    for site in mixers.SITES:
        name, colon, part = site.partition(":")
        child = getattr(module, name, None)
        if isinstance(child, nn.Module) and child in paths:
            yield site, paths[child] + colon + part


def _with_value_layer(
    step: AttentionWiring, block: Block, mixing: Mixing, paths: Paths
) -> AttentionWiring:
    """Add the linear layer that makes the values, and the norm that it reads, if they are found.

    Families pack queries, keys and values in many ways, so columns are matched by their contents.
    """
    value = mixing.value
    if value is None:
        return step
    heads = mixing.heads if value.ndim == 3 else value.shape[1]
    by_head = value.reshape(-1, heads, *value.shape[-2:])
    wanted = _column_keys(by_head.transpose(1, 2).flatten(2))
    own_modules = set(mixing.module.modules())
    for term in reversed(block.linears):
        if term.module not in own_modules or term.output is None or term.output.ndim != 3:
            continue
        column_of = {key: column for column, key in enumerate(_column_keys(term.output))}
        if all(key in column_of for key in wanted):
            columns = tuple(column_of[key] for key in wanted)
            if columns != tuple(range(term.output.shape[-1])):
                step = replace(step, value_columns=columns)
            norms = (paths.get(read.module) for read in term.source if read.kind == "norm")
            return replace(step, value_layer=paths[term.module], input_norm=next(norms, None))
    return step


def _column_keys(x: Float[Tensor, "batch src width"]) -> list[bytes]:
    """Return the bytes of each column, by which equal columns can be looked up."""
    return [column.tobytes() for column in x.flatten(0, 1).T.float().cpu().contiguous().numpy()]


def _are_parallel(block: Block, steps: list[AttentionWiring]) -> bool:
    """Tell whether a block's two mixers read the same input, and neither output has a norm."""
    first, second = block.mixings
    is_plain = not any(step.norm or step.branch_norm or step.mixer == "mamba" for step in steps)
    return is_plain and first.reads == second.reads != set()


def _is_read_in_stream(block: Block, terms: list[Term]) -> bool:
    """Tell whether a norm or a linear layer reads the stream after these terms were added to it."""
    return any(len(read) > 1 and term in read for read in block.layer_inputs for term in terms)


def _holds(term: Term, start: Term) -> bool:
    """Tell whether a term is the residual stream: `start`, or a norm of a sum that holds it."""
    return term is start or (term.kind == "norm" and any(_holds(t, start) for t in term.source))


def _stages(total: Sum, start: Term, norm: nn.Module | None) -> list[_Stage]:
    """Return the stages that lead from a block's input `start` to `norm(total)`, in order."""
    carriers = [term for term in total if _holds(term, start)]
    if len(carriers) != 1:
        raise Unfit("its output is not its input plus branches")
    (carrier,) = carriers
    branches = {term: factor for term, factor in total.items() if term is not carrier}
    stage = _Stage(total[carrier], branches, norm)
    if carrier is start:
        return [stage]
    earlier = _stages(carrier.source, start, carrier.module)
    if stage == _Stage(1, {}, None):  # The block ends in a norm, and nothing follows that.
        return earlier
    return [*earlier, stage]


def _as_attention(term: Term) -> _AttentionBranch | None:
    """Return the attention or mixer that a term is the output of, perhaps through a norm."""
    inner, norm = term, None
    if term.kind == "norm" and list(term.source.values()) == [1]:
        (inner,) = term.source
        norm = term.module
    if inner.kind != "attention":
        return None
    assert inner.mixing is not None
    return _AttentionBranch(term, inner.mixing, norm)


def _with_mlp(layer: StackWiring, block: Block, terms: Sum, paths: Paths) -> StackWiring:
    """Add the outermost module that outputs these terms as the MLP, or else set `has_rest`."""
    if len(terms) == 1:
        ((term, factor),) = terms.items()
        for module, factor_in_output in reversed(term.shown_by):
            if block.calls[module] == 1 and not isinstance(module, nn.Dropout):
                return replace(layer, mlp=paths[module], mlp_scale=factor / factor_in_output)
    return replace(layer, has_rest=True)
