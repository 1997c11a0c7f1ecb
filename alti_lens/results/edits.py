"""The parts that a user's edits brought, by the names of their hooks."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

# The bridge has two names for these places.
_USUAL = {
    "attn.o.hook_in": "attn.hook_z",
    "attn.hook_out": "hook_attn_out",
    "mlp.hook_out": "hook_mlp_out",
    "ln2.hook_in": "hook_resid_mid",
    "hook_in": "hook_resid_pre",
    "hook_out": "hook_resid_post",
}


class ByHook(dict[str, Tensor]):
    """A dict that also knows a hook by the bridge's other name for it."""

    def __missing__(self, name: str) -> Tensor:
        *block, inside = name.split(".", 2)
        if (usual := ".".join([*block, _USUAL.get(inside, "")])) not in self:
            raise KeyError(f"No edit at {name} brought a part. There are {list(self)}.")
        return self[usual]

    def map(self, function: Callable[[Tensor], Tensor]) -> "ByHook":
        return ByHook({name: function(part) for name, part in self.items()})


def combined(
    each: Sequence[Mapping[str, Tensor]], operation: Callable[[list[Tensor]], Tensor]
) -> ByHook:
    """Combine the results' edits. A result without an edit has zero for it."""
    zeros = {name: 0 * part for edits in each for name, part in edits.items()}
    return ByHook(
        {name: operation([edits.get(name, zero) for edits in each]) for name, zero in zeros.items()}
    )
