"""Where a block keeps the terms of a step, and tables of that for TransformerLens's models.

A Hugging Face model needs no table: `discovery` finds its wiring.

A site is a module's path, and means that module's output; `path:in` means its input, and
`path:last` the last item of its output. Paths inside a block start at the block.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

from ...trace import Kind, Stack
from .tasks import LANGUAGE_MODELLING, TaskHead


@dataclass(frozen=True)
class AttentionWiring:
    module: str
    # Where a host shows no pattern and values, its attention module is watched for them.
    pattern: str | None
    value: str | None
    z: str
    out: str | None  # Before any norm. Computed from `z` where it cannot be observed.
    weights: str  # A module with `W_O`, or the output projection itself.
    input_norm: str | None = None
    branch_norm: str | None = None
    norm: str | None = None
    cross: bool = False
    scale: float | None = None  # of the branch. None: the family's setting.
    residual_scale: float = 1
    gated: bool = False  # whether the heads' outputs are scaled by a gate before `z`
    mixer: str | None = None  # its kind, if it is no attention
    # The linear layer that makes the values, and which of its outputs they are, head by head.
    value_layer: str | None = None
    value_columns: tuple[int, ...] | None = None  # None: all of them, in order.
    inside: tuple[tuple[str, str], ...] = ()  # a mixer's sites, by the names that it is read with


@dataclass(frozen=True)
class StackWiring:
    name: Stack
    blocks: str
    attention: tuple[AttentionWiring, ...]
    mlp: str | None
    input: str = "hook_in"
    output: str = "hook_out"
    mlp_norm: str | None = None
    final_norm: str | None = None
    mlp_scale: float | None = None  # None: the family's setting
    residual_scale: float = 1  # before the MLP is added
    has_rest: bool = False  # whether, with no one MLP, all that is not attention counts as that
    has_parallel_mixers: bool = False  # Whether its two attentions read the same stream.
    has_parallel_mlp: bool = False  # Whether its MLP reads the stream before attention adds to it.
    block: str = ""  # the path, where this is one layer's wiring
    layers: tuple["StackWiring", ...] = ()  # where they were found one by one


@dataclass(frozen=True)
class HeadWiring:
    unembed: str
    dense: str | None = None
    activation: str | None = None  # None: the one that the config names.
    norm: str | None = None
    task: TaskHead = LANGUAGE_MODELLING
    pooling: Literal["first", "last", "mean"] = "first"  # where it predicts for a whole text
    # As they were observed. Otherwise the family's settings give them.
    feature_scale: float | None = None
    logit_scale: float | None = None
    logit_cap: float | None = None
    bias: Any = None  # a tensor that is added to the unembedding's output
    tail: Any = None  # An embedder's function from the pooled vector to the finished one.
    is_last: bool = True  # Whether nothing but those was seen to follow the unembedding.


@dataclass(frozen=True)
class Wiring:
    kind: Kind
    stacks: tuple[StackWiring, ...]
    head: HeadWiring | None
    heads: int = 0  # the most in any layer, where they were counted
    is_even: bool = True  # whether each layer has that many, in a block of its own
    # Whether its sites are TransformerLens's hook points, which a cache holds. If not, they are
    # the model's own modules.
    uses_hook_points: bool = True


def is_ordinary(wiring: Wiring) -> bool:
    """Tell whether a discovered model is a decoder of pre-norm blocks, each attention and
    one MLP.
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
    norm = "norm" if post_norm else "input_norm"
    cross = _bridged("cross_attn", cross=True, norm="ln2" if post_norm else None)
    encoder = StackWiring("encoder", "encoder_blocks", (_bridged("attn", **{norm: "ln1"}),), mlp)
    steps = (_bridged("self_attn", **{norm: "ln1"}), cross)
    decoder = StackWiring("decoder", "decoder_blocks", steps, mlp)
    stacks: tuple[StackWiring, ...]
    if post_norm:
        stacks = replace(encoder, mlp_norm="ln2"), replace(decoder, mlp_norm="ln3")
    else:
        stacks = tuple(replace(s, final_norm=f"{s.name}_ln_final") for s in (encoder, decoder))
    return Wiring("encoder-decoder", stacks, HeadWiring("unembed"))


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
# The modules of a plain block whose outputs TransformerLens's names mean: the first that it has.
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
# The modules of a plain block whose input is its MLP's neurons, `mlp.hook_post`.
NEURON_READERS = (
    *("mlp.c_proj", "mlp.down_proj", "mlp.dense_4h_to_h", "mlp.fc2", "mlp.fc_out", "fc2"),
    *("output.dense", "ffn.lin2", f"{_T5_MLP}.wo"),
)
