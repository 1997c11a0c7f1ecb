"""The contributions of a user's activation edits, by the names of their hooks."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

# TransformerBridge's names for hook points, and their usual names in TransformerLens.
_USUAL_NAMES = {
    "attn.o.hook_in": "attn.hook_z",
    "attn.hook_out": "hook_attn_out",
    "mlp.hook_out": "hook_mlp_out",
    "ln2.hook_in": "hook_resid_mid",
    "hook_in": "hook_resid_pre",
    "hook_out": "hook_resid_post",
}


class ByHook(dict[str, Tensor]):
    """A dict by hook name, which also accepts TransformerBridge's other name for a hook."""

    def __missing__(self, name: str) -> Tensor:
        *block, inside = name.split(".", 2)
        usual = ".".join([*block, _USUAL_NAMES.get(inside, "")])
        if usual not in self:
            raise KeyError(f"No edit at {name} brought a part. There are {list(self)}.")
        return self[usual]

    def map(self, function: Callable[[Tensor], Tensor]) -> "ByHook":
        return ByHook({name: function(part) for name, part in self.items()})


def combined(
    by_result: Sequence[Mapping[str, Tensor]], operation: Callable[[list[Tensor]], Tensor]
) -> ByHook:
    """Combine the results' edits. A result without an edit has zero for it."""
    zeros = {name: 0 * part for edits in by_result for name, part in edits.items()}
    return ByHook(
        {
            name: operation([edits.get(name, zero) for edits in by_result])
            for name, zero in zeros.items()
        }
    )
