"""What each result shows, as plain panels that any renderer can draw."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import AltiError, check_choice
from ..methods.routes import Edge
from ..results import (
    AltiResult,
    Attribution,
    Batch,
    Comparison,
    LogitResult,
    PlusResult,
    Result,
    RouteResult,
)
from ..text.tokens import Tokens
from . import text
from .colours import Scale

_BATCH_ROWS = 8


@dataclass(frozen=True)
class Strip:
    """Running text, each token on its score's colour."""

    title: str
    tokens: Tokens
    values: Float[Tensor, " src"]
    scale: Scale


@dataclass(frozen=True)
class Heatmap:
    title: str
    values: Float[Tensor, "row column"]
    rows: list[str]
    columns: list[str]
    scale: Scale
    axes: tuple[str, str]  # what the rows are, and the columns
    divider: int = 0  # a line before this column
    numbers: bool = False


@dataclass(frozen=True)
class Multiples:
    """Small matrices with the same axes and one scale."""

    title: str
    names: list[str]
    values: Float[Tensor, "name row column"]
    rows: list[str]
    columns: list[str]
    scale: Scale


@dataclass(frozen=True)
class Graph:
    title: str
    edges: list[Edge]
    columns: list[str]
    layers: int

    @staticmethod
    def place(node: tuple[str, int, int]) -> tuple[float, float]:
        """Across in positions, and up in layers."""
        kind, layer, position = node
        return position + 0.3 * (kind == "mlp"), layer + {"attn": 0.55, "mlp": 0.78}.get(kind, 1)


Panel = Strip | Heatmap | Multiples | Graph
Views = dict[str, Callable[[], list[Panel]]]


def panels(result: Any, view: str | None = None) -> list[Panel]:
    if isinstance(result, Batch):
        return _batch(result, view)
    views = _VIEWS[type(result)](result)
    if view is not None:
        check_choice("view", view, tuple(views))
    return [panel for name, make in views.items() if view in (None, name) for panel in make()]


def caption(result: Any) -> str:
    if isinstance(result, Batch):
        shown = f"the first {_BATCH_ROWS} of " if len(result) > _BATCH_ROWS else ""
        return f"{caption(result[0])} · {shown}{len(result)} results"
    info = result.info
    notes = [info.model, info.dtype, *info.derived]
    notes += ["L2 norm"] * (info.measure != "l1") + ["invariant"] * info.invariant
    notes += ["processed weights"] * bool(info.weight_processing)
    notes += [f"{len(info.hooks)} hook(s)"] * bool(info.hooks)
    return text.visible(" · ".join(notes))


def _batch(batch: Batch[Any], view: str | None) -> list[Panel]:
    if not batch:
        raise AltiError("The batch is empty.")
    found = []
    for k, result in enumerate(batch[:_BATCH_ROWS]):
        if view is None and not isinstance(result, Batch):
            shown = next(iter(_VIEWS[type(result)](result).values()))()
        else:
            shown = panels(result, view)
        found += [replace(panel, title=f"[{k}] {panel.title}") for panel in shown]
    return found


def _scale(result: Result, values: Tensor, signed: bool = False) -> Scale:
    return Scale.of(values, signed or "difference" in result.info.derived)


def _numbers(count: int) -> list[str]:
    return [str(k) for k in range(count)]


def _heads(title: str, values: Tensor, scale: Scale) -> Heatmap:
    layers, heads = map(_numbers, values.shape)
    return Heatmap(title, values, layers, heads, scale, ("layer", "head"))


def _alti(mix: AltiResult) -> Views:
    names = text.labels(mix._tokens)
    title = "ALTI" if mix.pos is None else f"ALTI: what '{names[mix.pos]}' draws on"

    def rollout() -> list[Panel]:
        values = mix.rollout()
        axes = "destination", "source"
        return [
            Heatmap("Rolled out over all layers", values, names, names, _scale(mix, values), axes)
        ]

    def layers() -> list[Panel]:
        if mix.layers is None:
            return []
        # The diagonal, and often the first layer, are so large that all else would be white.
        peaks = [(m - m.diagonal().diag()).abs().max() for m in mix.layers]
        values = torch.stack(peaks).median()
        heading = "Each layer, on the same axes; larger values than the bar's share its last colour"
        labels = [f"layer {k}" for k in range(len(peaks))]
        return [Multiples(heading, labels, mix.layers, names, names, _scale(mix, values))]

    return {
        "tokens": lambda: [Strip(title, mix._tokens, mix.scores, _scale(mix, mix.scores))],
        "rollout": rollout,
        "layers": layers,
    }


def _logit(why: LogitResult) -> Views:
    question = f"'{why.answer}'" + (f" over '{why.incorrect}'" if why.incorrect else "")
    cap = " before the soft cap" if why.soft_cap else ""
    title = text.visible(
        f"ALTI-Logit for {question}: {why.logit:.2f}{cap} = tokens {why.scores.sum():.2f}, "
        f"MLPs {why.mlp.sum():+.2f}, biases {why.bias:+.2f}"
    )

    def layers() -> list[Panel]:
        values, names = why.by_layer, text.labels(why._tokens)
        scale, axes = Scale.of(values, True), ("layer", "input token")
        heading = "Each layer's attention, routed to the input"
        return [Heatmap(heading, values, _numbers(len(values)), names, scale, axes, why.n_source)]

    def heads() -> list[Panel]:
        if why.n_source:
            sides = why.direct.split([why.n_source, len(why._tokens) - why.n_source], -1)
            found = {
                "Cross-attention heads": sides[0].sum(-1),
                "Self-attention heads": sides[1].sum(-1),
            }
        else:
            found = {"Each head's direct effect": why.heads}
        return [_heads(name, values, Scale.of(values, True)) for name, values in found.items()]

    return {
        "tokens": lambda: [Strip(title, why._tokens, why.scores, Scale.of(why.scores, True))],
        "layers": layers,
        "heads": heads,
    }


def _plus(out: PlusResult) -> Views:
    def tokens() -> list[Panel]:
        share = out.share()
        scale = _scale(out, share) if "difference" in out.info.derived else Scale(0, 1)
        mean = share[out.n_forced :].mean()
        return [
            Strip(
                "ALTI+: each source token's share", out._tokens, out.scores, _scale(out, out.scores)
            ),
            Strip(
                f"Each target token's share from the source (mean {mean:.2f})",
                out._target,
                share,
                scale,
            ),
        ]

    def shares() -> list[Panel]:
        values, rows = torch.cat([out.source, out.prefix], 1), text.labels(out._target)
        rows = [f"{row} (forced)" if k < out.n_forced else row for k, row in enumerate(rows)]
        columns, axes = text.labels(out._tokens + out._history), ("target", "source | prefix")
        scale, divider = _scale(out, values), len(out._tokens)
        return [Heatmap("Source and prefix", values, rows, columns, scale, axes, divider)]

    return {"tokens": tokens, "shares": shares}


def _routes(found: RouteResult) -> Views:
    title = f"Information flow routes above {found.threshold:g}"
    return {
        "graph": lambda: [Graph(title, found.edges(), text.labels(found._tokens), len(found.mlp))],
        "heads": lambda: [_heads("Head importance", found.heads, _scale(found, found.heads))],
    }


def _comparison(found: Comparison) -> Views:
    def view(unit: Any) -> list[Panel]:
        table = found.table(unit)
        methods = [text.visible(name) for name in table.columns]
        values = torch.tensor(table.to_numpy().T)
        values /= values.nan_to_num(0).abs().amax(1, keepdim=True).clamp_min(1e-30)
        names = list(table.index) if unit == "heads" else text.labels(found._tokens)
        title, k = "Tokens", min(3, len(names))
        if unit == "heads":
            leading = values.nan_to_num(0).abs().amax(0).argsort(descending=True, stable=True)[:20]
            leading = leading.sort().values
            values, names = values[:, leading], [names[j] for j in leading]
            title, k = "The leading heads", 10
        agreement = {
            f"Rank correlation over all {unit}": found.correlations(unit),
            f"Overlap of the {k} largest {unit}": found.overlap(unit, k),
        }
        title += ", each method scaled to its largest score"
        scores: list[Panel] = [Heatmap(title, values, methods, names, Scale(-1, 1), ("", unit))]
        return scores + [
            Heatmap(
                name,
                torch.tensor(t.to_numpy()),
                methods,
                methods,
                Scale(-1, 1),
                ("", ""),
                numbers=True,
            )
            for name, t in agreement.items()
        ]

    return {"heads": lambda: view("heads"), "tokens": lambda: view("tokens")}


def _attribution(found: Attribution) -> Views:
    scale = _scale(found, found.scores, bool((found.scores < 0).any()))
    return {
        "tokens": lambda: [Strip(text.visible(found.method), found._tokens, found.scores, scale)]
    }


_VIEWS: dict[type, Callable[[Any], Views]] = {
    AltiResult: _alti,
    LogitResult: _logit,
    PlusResult: _plus,
    RouteResult: _routes,
    Comparison: _comparison,
    Attribution: _attribution,
}
