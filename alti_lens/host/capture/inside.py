"""An activation inside the model, as an affine function of the residual stream."""

from collections.abc import Iterator
from dataclasses import replace

from ...errors import AltiError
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
    """Give the steps that lead to the place, and the way from there.

    Blocks differ in which stream and which norm an activation reads, so each pair is tried
    against what the model really computed there.
    """
    assert place.site is not None
    assert start is not None
    start = start.to(reader.device)
    if (shown := reader.seen.get(place.site)) is None:
        raise AltiError(
            f"The cache lacks {place.name}. Make it with names_filter=al.names_filter(model, "
            f"at={place.name!r}), or leave cache= out."
        )
    shown = place.of(shown.to(start), reader.shape)
    W, b = place.linear() if place.linear else (None, None)
    made = reader.seen.unedited(place.site)
    # An edit of the stream is a step. An edit of a layer's output comes after the way there.
    made = shown if W is None or made is None else place.of(made.to(start), reader.shape)
    real = pick(made, columns)
    if W is not None and place.part is not None:
        W, b = W[:, place.part], None if b is None else b[place.part]

    def error(way: list[Step]) -> float:
        rebuilt = Readout(None, FrozenNorm(), pick(way[-1].output, columns), 0, W, b).activation()
        if rebuilt.shape != real.shape:
            return float("inf")
        return float((checks.size(rebuilt - real) / checks.size(real)).nan_to_num(0).max())

    first = reader.step(LocalStep, start, start)
    way = min(_ways(reader, place, [first, *steps]), key=error)
    if W is not None:
        way = [*way, *reader.edited(way[-1].output)[0]]
    if error(way) > 2 * reader.tolerance or (
        "resid_mid" in place.name and not any(isinstance(s, AttentionStep) for s in way)
    ):
        raise AltiError(
            f"{place.name} is not a linear function of the residual stream in this run, so it "
            "cannot be split among the heads. Choose hook_resid_pre, hook_resid_mid, "
            "hook_resid_post or mlp.hook_pre, or use al.attribute(..., method='frozen-linear')."
        )
    if place.lens:
        return _lens(reader, place, way, columns)
    edits: Edits = ()
    if W is not None and place.part is None:
        edits, _ = reader.follow(made)
    head = Readout(None, FrozenNorm(), pick(way[-1].output, columns), reader.tolerance, W, b)
    head = replace(head, edits=tuple(edit.at(columns) for edit in edits))
    if (
        checks.size(head.activation() - pick(shown, columns))
        .gt(2 * reader.tolerance * checks.size(real))
        .any()
    ):
        raise reader.blame.mismatch(
            f"{place.name} is not what its layer computes", "Choose another place"
        )
    return way, head


def _ways(reader: BlockReader, place: Place, steps: list[Step]) -> Iterator[list[Step]]:
    host = reader.host
    block = host.find(reader.block) if place.layer is not None else None
    is_stream = place.linear is None and "ln" not in place.name
    norms = [] if block is None or is_stream else [m for m in block.modules() if is_norm(m)]
    for k, step in enumerate(steps):
        yield steps[: k + 1]
        if (
            isinstance(step, SumStep) and step.norm.sigma is not None
        ):  # Before its norm, or before that norm's gain.
            total = step.residual if step.total is None else step.total
            for norm in (FrozenNorm(), replace(step.norm, gain=None, bias=None)):
                yield [*steps[:k], replace(step, output=norm(total), norm=norm)]
        for module in norms:
            if (
                getattr(module, "weight", getattr(module, "w", step.output)).shape[-1]
                == step.output.shape[-1]
            ):
                whole = freeze(host, module, step.output, None)
                for norm in (whole, replace(whole, gain=None, bias=None)):
                    yield [*steps[: k + 1], reader.normed(step.output, norm)]


def _lens(
    reader: BlockReader, place: Place, way: list[Step], columns: Columns
) -> tuple[list[Step], Readout]:
    """Give the model's own head, on this stream as if it were the last."""
    host, stream = reader.host, way[-1].output
    place.require_stream()
    if (name := reader.stack.final_norm) and place.layer is not None:
        norm = freeze(host, host.find(name), stream, None)
        way = [*way, reader.normed(stream, norm)]
    return way, readout.rebuilt(host, None, way[-1].output, columns, reader.tolerance)
