"""What to tell the user when a block does not add up."""

from dataclasses import dataclass

from ...errors import AltiError
from ..attention import NO_PATTERN


@dataclass(frozen=True)
class Blame:
    """Builds the errors for one block. It holds no tensor, so it can outlive the activations."""

    block: str  # The block's path.
    where: str  # The block in words, such as "layer 3".
    live: bool  # Whether the model is running, rather than read from a cache.
    hooks: tuple[str, ...]  # The names of the user's hooks.

    def mismatch(self, finding: str, architecture: str) -> AltiError:
        """Return the error for a failed check, with its likeliest cause.

        `architecture` is the cause to name if neither a cache nor a hook can explain the `finding`.
        """
        # In a path, ^ stands for the base model, which users need not see.
        prefix = self.block.removeprefix("^")
        hooks = [name for name in self.hooks if f"{prefix}." in f".{name}."]
        if not self.live:
            cause = (
                "The cache comes from another model, or from a run edited inside this block. For "
                "an edited run, leave cache= out and call inside `with model.hooks(...)`"
            )
        elif hooks:
            cause = (
                f"The edit by your hook on {' or '.join(hooks)} cannot be followed. Make it at "
                "hook_z, hook_attn_out, hook_mlp_out or hook_resid_post"
            )
        else:
            cause = f"{architecture}. See docs/models.md for the families that work"
        return AltiError(f"In {self.where}, {finding}, so any attribution would be wrong. {cause}.")

    def missing(self, name: str) -> AltiError:
        """Return the error for an activation that was not captured."""
        if self.live:
            return AltiError(
                f"In {self.where}, {self.block}.{name} never ran, so the block cannot be split. "
                "This architecture is not wired: see docs/models.md."
            )
        return AltiError(
            f"The cache lacks {self.block}.{name}. Make it with model.run_with_cache(input), "
            "without a names_filter and with eager attention, or leave cache= out."
        )

    def no_pattern(self) -> AltiError:
        return AltiError(f"In {self.where}, the attention {NO_PATTERN}")

    def shape(self, name: str | None, shape: tuple[int, ...], tokens: tuple[int, ...]) -> AltiError:
        """Return the error for an activation whose shape does not fit the input."""
        if self.live:
            remedy = "This architecture is not wired: see docs/models.md."
        else:
            remedy = "Give the very tokens that the cache was made from, and mind prepend_bos."
        return AltiError(
            f"{self.block}.{name} has shape {tuple(shape)}, which does not fit an input of "
            f"{tokens[0]} x {tokens[1]} tokens. {remedy}"
        )

    def padding(self) -> AltiError:
        if self.live:
            remedy = (
                "The model, or a hook on its pattern, ignores the mask: explain one row at a time"
            )
        else:
            remedy = "Give run_with_cache the same attention_mask, or leave cache= out"
        return AltiError(f"In {self.where}, real tokens attend to the padding. {remedy}.")

    def looks_ahead(self) -> AltiError:
        return AltiError(
            f"In {self.where}, a token attends to later ones, although the model's config says "
            "that it is causal. Set model.config.is_causal = False."
        )

    def huge_scores(self) -> AltiError:
        return AltiError(
            f"In {self.where}, the attention scores are so large that rounding decides the "
            "pattern. Check the weights of its queries and keys, and your hooks."
        )

    def broken(self, name: str) -> AltiError:
        """Return the error for a block whose input is not the previous block's output."""
        if self.live:
            remedy = "This architecture does something there that is not wired: see docs/models.md"
        else:
            remedy = (
                "A cache does not show what an edit did. Leave cache= out, and call inside "
                "`with model.hooks(...)`"
            )
        return AltiError(
            f"The residual stream changes between two blocks, at {self.block}.{name}. {remedy}."
        )
