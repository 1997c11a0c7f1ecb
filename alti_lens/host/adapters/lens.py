"""What TransformerLens's two kinds of model have in common."""

import functools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jaxtyping import Float
from torch import Tensor

from ...errors import AltiError
from ..structure.places import Linear, Place
from ..structure.weights import linear, parameter, vector
from ..structure.wiring import AttentionWiring, Wiring
from .base import Host


class Lens(Host):
    def _read_cfg(self) -> None:
        cfg = self.model.cfg
        self.name = str(cfg.model_name or self.setting("name_or_path") or type(self.model).__name__)
        self.n_heads = self.wiring.heads or int(cfg.n_heads)

    def _wiring_from(self, table: dict[str, Wiring]) -> Wiring:
        row = table.get("sandwich" if self.find("blocks.0.ln1_post") else self.family.wiring)
        if row is None or any(self.find(stack.blocks) is None for stack in row.stacks):
            raise AltiError(
                f"There is no wiring for {self.model_type} models: their blocks are not where a "
                "known family keeps them. See docs/models.md."
            )
        if row.kind != "decoder":
            return row
        (stack,) = row.stacks
        mlp = None if getattr(self.model.cfg, "attn_only", False) else stack.mlp
        final_norm = stack.final_norm if self.find("ln_final") else None
        return replace(row, stacks=(replace(stack, mlp=mlp, final_norm=final_norm),))

    def value_bias(self, block: str, wiring: AttentionWiring) -> Tensor | None:
        attention = self.find(f"{block}.{wiring.weights}")
        total = vector(attention, "b_V")
        norm = self.find(f"{block}.{wiring.input_norm}") if wiring.input_norm else None
        if (shift := vector(norm, "b", "bias")) is not None:
            through = shift @ attention.W_V.float()
            total = through if total is None else total.view_as(through) + through
        return None if total is None else total.flatten()

    def processing(self) -> tuple[str, ...]:
        stack, head = self.wiring.stacks[0], self.wiring.head
        step = stack.attention[0]
        attention = self.find(f"{stack.blocks}.0.{step.weights}")
        if attention is None or not getattr(self.model, "_weights_processed", True):
            return ()
        norm = self.find(f"{stack.blocks}.0.{step.input_norm}") if step.input_norm else None
        b_Q, b_V = parameter(attention, "b_Q"), parameter(attention, "b_V")
        shown = {
            "fold_ln": self._is_folded(norm),
            "center_writing_weights": _has_zero_mean(attention.W_O[0]),
            "center_unembed": head and _has_zero_mean(linear(self.find(head.unembed))[0][:4]),
            # No family has query biases without value biases, unless the latter were folded.
            "fold_value_biases": b_Q is not None
            and b_V is not None
            and b_Q.any()
            and not b_V.any(),
        }
        return tuple(name for name, present in shown.items() if present)

    def _is_folded(self, norm: Any) -> bool:
        return type(norm).__name__.endswith("Pre")

    def _place(self, place: Place, block: str, name: str) -> Place | None:
        points = self.hook_points()
        point = next(
            (points[n] for n in (block + name, f"{block}self_{name}") if n in points), None
        )
        if point is None and not block:
            point = points.get(f"decoder_{name}")
        if point is None:
            return None
        site = next(n for n, p in points.items() if p is point and self.find(n) is point)
        return replace(
            place, site=site, linear=self._linear(*site.rsplit(".", 1)) if "." in site else None
        )

    @abstractmethod
    def _linear(self, owner: str, point: str) -> Callable[[], Linear] | None:
        """The layer whose output a hook point shows."""

    def hook_points(self) -> dict[str, Any]:
        return self._points

    @functools.cached_property
    def _points(self) -> dict[str, Any]:
        return dict(self.model.hook_dict)


def _has_zero_mean(rows: Float[Tensor, "row column"]) -> bool:
    # Rows that were not centred have a sum about as large as their norm.
    tolerance = 1e-3 if rows.element_size() >= 4 else 2e-2
    rows = rows.float()
    return bool(rows.sum(-1).norm() < tolerance * rows.norm())
