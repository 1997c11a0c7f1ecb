"""A model's "wiring": where in its modules each term of the residual stream can be read.

This file has the data classes, and tables for TransformerLens's models. A Hugging Face model needs
no table: `discovery` finds its wiring.

A "site" names a tensor by a module's path. `path` is that module's output, `path:in` is its input,
and `path:last` is the last item of its output. Paths inside a block are relative to the block.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor

from ...trace import Kind, Stack
from .tasks import LANGUAGE_MODELLING, TaskHead

Pooling = Literal["first", "last", "mean"]


@dataclass(frozen=True)
class AttentionWiring:
    """The sites of one attention layer, or of another layer that mixes tokens."""

    module: str
    # The attention pattern and the values. None: they are captured from inside `module`.
    pattern: str | None
    value: str | None
    z: str  # The heads' outputs, before the output projection.
    out: str | None  # The output, before any norm. None: it is computed from `z`.
    weights: str  # A module with `W_O`, or the output projection itself.
    input_norm: str | None = None  # The norm that the layer reads.
    branch_norm: str | None = None  # A norm on the output, before it joins the residual stream.
    norm: str | None = None  # A norm on the residual stream, after the output is added.
    cross: bool = False  # Whether it attends to the encoder's output.
    scale: float | None = None  # The factor on the output. None: the family's setting.
    residual_scale: float = 1  # The factor on the residual stream, before the output is added.
    gated: bool = False  # Whether a gate scales the heads' outputs before `z`.
    mixer: str | None = None  # The kind of mixer in mixers.py, if the layer is not attention.
    # The linear layer that makes the values, and which of its outputs they are, head by head.
    value_layer: str | None = None
    value_columns: tuple[int, ...] | None = None  # None: all of them, in order.
    inside: tuple[tuple[str, str], ...] = ()  # A mixer's (name in `mixers.SITES`, site) pairs.


@dataclass(frozen=True)
class StackWiring:
    """The sites of the blocks of an encoder or decoder, or of one block if `block` is set."""

    name: Stack
    blocks: str  # The path of the list of blocks.
    attention: tuple[AttentionWiring, ...]
    mlp: str | None  # The MLP's output.
    input: str = "hook_in"
    output: str = "hook_out"
    mlp_norm: str | None = None  # A norm on the residual stream, after the MLP is added.
    final_norm: str | None = None  # The norm after the last block.
    mlp_scale: float | None = None  # The factor on the MLP's output. None: the family's setting.
    residual_scale: float = 1  # The factor on the residual stream, before the MLP is added.
    # Whether no single module is the MLP, so that all that attention does not add counts as it.
    has_rest: bool = False
    has_parallel_mixers: bool = False  # Whether its two attention layers read the same input.
    has_parallel_mlp: bool = False  # Whether its MLP reads the stream before attention adds to it.
    block: str = ""  # The block's path, if this is the wiring of one layer.
    layers: tuple["StackWiring", ...] = ()  # Each layer's wiring, if it was discovered.


@dataclass(frozen=True)
class HeadWiring:
    """The model's head: an optional dense layer, activation and norm, then the unembedding."""

    unembed: str
    dense: str | None = None
    activation: str | None = None  # None: the one that the config names.
    norm: str | None = None
    task: TaskHead = LANGUAGE_MODELLING
    pooling: Pooling = "first"  # The positions that a prediction for the whole text reads.
    # These three are set by discovery. Otherwise they come from the family's settings.
    feature_scale: float | None = None  # The factor on the unembedding's input.
    logit_scale: float | None = None
    logit_cap: float | None = None
    bias: Tensor | None = None  # Added to the unembedding's output.
    tail: Any = None  # An embedder's function from the pooled vector to the embedding.
    is_last: bool = True  # Whether only the scale, cap and bias were seen after the unembedding.


@dataclass(frozen=True)
class Wiring:
    """The wiring of a whole model."""

    kind: Kind
    stacks: tuple[StackWiring, ...]
    head: HeadWiring | None
    heads: int = 0  # The most attention heads in any layer, if discovery counted them.
    is_even: bool = True  # Whether each layer has that many heads, in a block of its own.
    # Whether its sites are TransformerLens's hook points, which a cache holds. If not, they are
    # the model's own modules.
    uses_hook_points: bool = True


def is_ordinary(wiring: Wiring) -> bool:
    """Tell whether a discovered model is a decoder whose blocks each have one plain attention.

    Such a block has no gate, no norm on the residual stream itself, and no scaled branch.
    """
    steps = [(layer, step) for layer in wiring.stacks[0].layers for step in layer.attention]
    return (
        wiring.kind == "decoder"
        and len(steps) == len(wiring.stacks[0].layers)
        and not any(step.gated or step.mixer or step.norm for _, step in steps)
        and all(layer.mlp_scale == step.scale == step.residual_scale == 1 for layer, step in steps)
    )


def _decoder(attention: AttentionWiring, mlp: str, **sites: Any) -> Wiring:
    stack = StackWiring("decoder", "blocks", (attention,), mlp, final_norm="ln_final", **sites)
    return Wiring("decoder", (stack,), HeadWiring("unembed"))


def _encoder(attention: AttentionWiring, mlp: str, head: HeadWiring, **sites: Any) -> Wiring:
    stack = StackWiring("encoder", "blocks", (attention,), mlp, mlp_norm="ln2", **sites)
    return Wiring("encoder", (stack,), head)


# HookedTransformer, HookedEncoder and HookedEncoderDecoder


def _hooked(name: str, **fields: object) -> AttentionWiring:
    sites = (f"{name}.hook_pattern", f"{name}.hook_v", f"{name}.hook_z", f"hook_{name}_out")
    return replace(AttentionWiring(name, *sites, weights=name), **fields)  # type: ignore[arg-type]


def _hooked_t5(name: Stack, *steps: AttentionWiring) -> StackWiring:
    return StackWiring(name, name, steps, "hook_mlp_out", final_norm=f"{name}_final_ln", **_RESID)


_RESID: dict[str, Any] = {"input": "hook_resid_pre", "output": "hook_resid_post"}
_HOOKED_SELF = _hooked("attn", input_norm="ln1")
HOOKED = {
    "pre-norm": _decoder(_HOOKED_SELF, "hook_mlp_out", **_RESID),
    "sandwich": _decoder(
        replace(_HOOKED_SELF, out=None, branch_norm="ln1_post"), "hook_mlp_out", **_RESID
    ),
    "branch-norm": _decoder(_hooked("attn", out=None, branch_norm="ln1"), "hook_mlp_out", **_RESID),
    "bert": _encoder(
        _hooked("attn", norm="ln1"),
        "hook_mlp_out",
        HeadWiring("unembed", "mlm_head", "gelu", "mlm_head.ln"),
        input="hook_resid_pre",
        output="hook_normalized_resid_post",
    ),
    "t5": Wiring(
        "encoder-decoder",
        (
            _hooked_t5("encoder", _HOOKED_SELF),
            _hooked_t5("decoder", _HOOKED_SELF, _hooked("cross_attn", cross=True)),
        ),
        HeadWiring("unembed"),
    ),
}


# TransformerBridge


def _bridged(name: str, **fields: object) -> AttentionWiring:
    sites = (f"{name}.hook_pattern", f"{name}.v.hook_out", f"{name}.o.hook_in")
    wiring = AttentionWiring(name, *sites, out=f"{name}.o.hook_out", weights=name)
    return replace(wiring, **fields)  # type: ignore[arg-type]


def _bridged_translator(mlp: str, *, post_norm: bool) -> Wiring:
    """Return the wiring of an encoder-decoder, whose norms follow or precede each sublayer."""
    if post_norm:
        attention = _bridged("attn", norm="ln1")
        steps = _bridged("self_attn", norm="ln1"), _bridged("cross_attn", cross=True, norm="ln2")
        encoder = StackWiring("encoder", "encoder_blocks", (attention,), mlp, mlp_norm="ln2")
        decoder = StackWiring("decoder", "decoder_blocks", steps, mlp, mlp_norm="ln3")
    else:
        attention = _bridged("attn", input_norm="ln1")
        steps = _bridged("self_attn", input_norm="ln1"), _bridged("cross_attn", cross=True)
        encoder = StackWiring(
            "encoder", "encoder_blocks", (attention,), mlp, final_norm="encoder_ln_final"
        )
        decoder = StackWiring(
            "decoder", "decoder_blocks", steps, mlp, final_norm="decoder_ln_final"
        )
    return Wiring("encoder-decoder", (encoder, decoder), HeadWiring("unembed"))


_BRIDGED_SELF = _bridged("attn", input_norm="ln1")
BRIDGE = {
    "pre-norm": _decoder(_BRIDGED_SELF, "mlp.hook_out"),
    # OPT has no MLP module, and BLOOM's adds the residual itself.
    "bare-mlp": _decoder(_BRIDGED_SELF, "mlp.out.hook_out"),
    "sandwich": _decoder(replace(_BRIDGED_SELF, branch_norm="ln1_post"), "ln2_post.hook_out"),
    "branch-norm": _decoder(_bridged("attn", branch_norm="ln1"), "ln2.hook_out"),
    "bert": _encoder(
        _bridged("attn", norm="ln1"),
        "mlp.out.hook_out",
        HeadWiring("unembed", "mlm_head", None, "ln_final"),
    ),
    "t5": _bridged_translator("mlp.hook_out", post_norm=False),
    "bart": _bridged_translator("mlp.out.hook_out", post_norm=True),
    "mbart": _bridged_translator("mlp.out.hook_out", post_norm=False),
}


def _projections(letter: str, word: str) -> tuple[str, ...]:
    """Return the paths under which families keep the query, key or value projection."""
    owners = (
        "self_attn",
        "attn",
        "attention",
        "self_attention",
        "attn.attention",
        "attention.self",
        "layer.0.SelfAttention",
    )
    names = (
        f"{letter}_proj",
        f"{letter}_lin",
        word,
        letter,
        "c_attn",
        "qkv_proj",
        "query_key_value",
    )
    return tuple(f"{owner}.{name}" for owner in owners for name in names)


_T5_MLP = "layer.2.DenseReluDense"
# For each TransformerLens name, the modules of a Hugging Face block that may output it, best first.
ROLES = {
    "ln1.hook_out": ("input_layernorm", "ln_1", "self_attn_layer_norm", "layer.0.layer_norm"),
    "ln2.hook_out": (
        *("pre_feedforward_layernorm", "post_attention_layernorm", "ln_2", "final_layer_norm"),
        "layer.2.layer_norm",
    ),
    "mlp.hook_pre": (
        *(
            "mlp.gate_proj",
            "mlp.gate_up_proj",
            "mlp.c_fc",
            "mlp.fc1",
            "mlp.fc_in",
            "fc1",
            "mlp.dense_h_to_4h",
        ),
        *("intermediate.dense", "ffn.lin1", f"{_T5_MLP}.wi", f"{_T5_MLP}.wi_0"),
    ),
    "mlp.hook_pre_linear": ("mlp.up_proj", "mlp.gate_up_proj", f"{_T5_MLP}.wi_1"),
    **{f"attn.hook_{word[0]}": _projections(word[0], word) for word in ("query", "key", "value")},
}
# The modules of a Hugging Face block whose input is its MLP's neurons, `mlp.hook_post`.
NEURON_READERS = (
    *("mlp.c_proj", "mlp.down_proj", "mlp.dense_4h_to_h", "mlp.fc2", "mlp.fc_out", "fc2"),
    *("output.dense", "ffn.lin2", f"{_T5_MLP}.wo"),
)
