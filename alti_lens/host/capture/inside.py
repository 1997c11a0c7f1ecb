"""Express an activation inside the model as an affine function of the residual stream."""

from collections.abc import Iterator
from dataclasses import replace

from ...errors import AltiError, advice
from ...trace import Columns, Edits, FrozenNorm, Readout, Step, Stream, pick
from ...trace.steps import AttentionStep, LocalStep, SumStep
from ..structure.norms import is_norm
from ..structure.places import Place
from . import checks, readout
from .blocks import BlockReader
from .norms import freeze


def read_place(
    reader: BlockReader, place: Place, start: Stream | None, steps: list[Step], columns: Columns
) -> tuple[list[Step], Readout]:
    """Return the steps that lead to the place, and the readout from the last step to it.

    Blocks differ in which residual stream and which norm an activation reads, so each pair is tried
    against what the model really computed there.
    """
    assert place.site is not None
    assert start is not None
    start = start.to(reader.device)
    edited_value = reader.activations.get(place.site)
    if edited_value is None:
        raise AltiError(
            f"The cache lacks {place.name}. Make it with names_filter=al.names_filter(model, "
            f"at={place.name!r}), or leave cache= out."
        )
    edited_value = place.of(edited_value.to(start), reader.shape)
    W = b = None
    if place.linear:
        W, b = place.linear()
    unedited_value = reader.activations.unedited(place.site)
    # An edit of the residual stream is a step. An edit of a layer's output joins the readout.
    if W is None or unedited_value is None:
        unedited_value = edited_value
    else:
        unedited_value = place.of(unedited_value.to(start), reader.shape)
    real = pick(unedited_value, columns)
    if W is not None and place.part is not None:
        W = W[:, place.part]
        if b is not None:
            b = b[place.part]

    def relative_error(path: list[Step]) -> float:
        rebuilt = Readout(None, FrozenNorm(), pick(path[-1].output, columns), 0, W, b).activation()
        if rebuilt.shape != real.shape:
            return float("inf")
        return float((checks.size(rebuilt - real) / checks.size(real)).nan_to_num(0).max())

    first = reader.step(LocalStep, start, start)
    path = min(_candidate_paths(reader, place, [first, *steps]), key=relative_error)
    if W is not None:
        path = [*path, *reader.edit_steps(path[-1].output)[0]]
    has_attention = any(isinstance(step, AttentionStep) for step in path)
    if relative_error(path) > 2 * reader.tolerance or (
        "resid_mid" in place.name and not has_attention
    ):
        other_method = advice("al.attribute(..., method='frozen-linear')", "--method frozen-linear")
        raise AltiError(
            f"{place.name} is not a linear function of the residual stream in this run, so it "
            "cannot be split among the heads. Choose hook_resid_pre, hook_resid_mid, "
            f"hook_resid_post or mlp.hook_pre, or use {other_method}."
        )
    if place.lens:
        return _lens(reader, place, path, columns)
    edits: Edits = ()
    if W is not None and place.part is None:
        edits, _ = reader.follow(unedited_value)
    head = Readout(None, FrozenNorm(), pick(path[-1].output, columns), reader.tolerance, W, b)
    head = replace(head, edits=tuple(edit.at(columns) for edit in edits))
    distance = checks.size(head.activation() - pick(edited_value, columns))
    if (distance > 2 * reader.tolerance * checks.size(real)).any():
        raise reader.blame.mismatch(
            f"{place.name} is not what its layer computes", "Choose another place"
        )
    return path, head


def _candidate_paths(reader: BlockReader, place: Place, steps: list[Step]) -> Iterator[list[Step]]:
    """Yield each prefix of the steps, alone and with each norm that the place may read."""
    host = reader.host
    block = None if place.layer is None else host.find(reader.block)
    is_stream = place.linear is None and "ln" not in place.name
    norms = []
    if block is not None and not is_stream:
        norms = [module for module in block.modules() if is_norm(module)]
    for index, step in enumerate(steps):
        yield steps[: index + 1]
        if isinstance(step, SumStep) and step.norm.sigma is not None:
            # The place may lie before the step's norm, or before that norm's gain.
            total = step.residual if step.total is None else step.total
            for norm in (FrozenNorm(), replace(step.norm, gain=None, bias=None)):
                yield [*steps[:index], replace(step, output=norm(total), norm=norm)]
        for module in norms:
            weight = getattr(module, "weight", getattr(module, "w", step.output))
            if weight.shape[-1] == step.output.shape[-1]:
                frozen = freeze(host, module, step.output, None)
                for norm in (frozen, replace(frozen, gain=None, bias=None)):
                    yield [*steps[: index + 1], reader.norm_step(step.output, norm)]


def _lens(
    reader: BlockReader, place: Place, path: list[Step], columns: Columns
) -> tuple[list[Step], Readout]:
    """Apply the model's head to the path's output, as if that were the last layer's."""
    host, stream = reader.host, path[-1].output
    place.require_stream()
    name = reader.stack.final_norm
    if name and place.layer is not None:
        norm = freeze(host, host.find(name), stream, None)
        path = [*path, reader.norm_step(stream, norm)]
    return path, readout.rebuilt(host, None, path[-1].output, columns, reader.tolerance)
