"""What is known about each family of models, as data. A new family needs one entry."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

Version = tuple[int, int]


@dataclass(frozen=True)
class Family:
    """Facts about one `config.model_type`.

    Settings are named as in the model's config. A setting that the config lacks has no effect.
    """

    wiring: str = "pre-norm"  # Its key in the tables of wiring.py.
    # Whether the tests show that only a norm and the head follow its last block. Then a run may
    # stop early. Any other family runs to its logits, so that they are checked too.
    has_plain_ending: bool = True
    # Whether it may change a tensor in place after we have seen it, so that we must copy it.
    writes_in_place: bool = False

    # Settings that scale or clip what the weights compute.
    branch_scale: str = "residual_multiplier"
    value_clip: str = "clip_qkv"
    logit_divisor: str = "logits_scaling"
    logit_cap: str = "final_logit_softcapping"
    # The first of these that is set says if the unembedding's input is divided by sqrt(d_model).
    scales_features_if: tuple[str, ...] = ()

    # Pairs of a setting and what it usually equals: a value, or another setting. If a model's
    # setting differs, its wiring is discovered.
    usual: tuple[tuple[str, object], ...] = ()

    unbounded: bool = False  # Whether positions are relative, so that the context has no limit.
    starts_from_last_label: bool = False  # Whether the decoder starts with the target's last id.
    target_opens_with_bos: bool = False
    translation_prompt: str = "{}"

    # By the ending of a class's name: the first TransformerLens version in which `al.load` wraps
    # that class in a bridge. Decoders need no entry.
    bridged_since: Mapping[str, Version] = field(default_factory=dict)
    # Pairs of settings that the bridge needs to be equal in the encoder and the decoder.
    bridge_needs_equal: tuple[tuple[str, str], ...] = ()
    # Whether the bridge of TransformerLens 3 cannot run the family, or gives it other logits.
    old_bridge_fails: bool = False
    old_bridge_differs: bool = False


_UNLISTED = Family(has_plain_ending=False, writes_in_place=True)
_T5 = Family(
    "t5",
    unbounded=True,
    bridged_since={"ConditionalGeneration": (4, 0)},
    bridge_needs_equal=(("num_layers", "num_decoder_layers"),),
    old_bridge_fails=True,
)
_BART = Family(
    "bart",
    bridged_since=dict.fromkeys(("ConditionalGeneration", "MTModel"), (3, 9)),
    bridge_needs_equal=tuple(
        (f"encoder_{size}", f"decoder_{size}") for size in ("layers", "attention_heads", "ffn_dim")
    ),
)

# By `config.model_type`.
FAMILIES = {
    **dict.fromkeys(("gpt2", "gpt_neo", "gptj", "phi3", "llama", "mistral"), Family()),
    **dict.fromkeys(("gemma2", "qwen2", "qwen3"), Family()),
    **dict.fromkeys(("gpt_neox", "phi", "olmo", "mixtral", "granite"), Family()),
    **dict.fromkeys(("gpt_oss", "gemma", "gemma3_text"), Family()),
    "opt": Family(
        "bare-mlp", usual=(("do_layer_norm_before", True), ("word_embed_proj_dim", "hidden_size"))
    ),
    "bloom": Family("bare-mlp", unbounded=True),
    "falcon": Family(writes_in_place=True),
    "cohere": Family(old_bridge_differs=True),
    "cohere2": replace(_UNLISTED, old_bridge_differs=True),
    "olmo2": Family("branch-norm"),
    "olmo3": replace(_UNLISTED, wiring="branch-norm"),
    "bert": Family("bert", bridged_since={"MaskedLM": (3, 9)}),
    "roberta": Family("bert", bridged_since={"MaskedLM": (4, 5)}),
    **dict.fromkeys(("distilbert", "xlm-roberta"), Family("bert")),
    "t5": replace(
        _T5,
        scales_features_if=("scale_decoder_outputs", "tie_word_embeddings"),
        translation_prompt="translate German to English: {}",
    ),
    "mt5": _T5,
    "pegasus": replace(_BART, wiring="mbart"),
    "bart": replace(_BART, target_opens_with_bos=True),
    "marian": _BART,
    "m2m_100": replace(_BART, wiring="mbart"),
    "mbart": replace(_BART, wiring="mbart", starts_from_last_label=True),
}


def family(name: str) -> Family:
    """Return the entry for a `model_type`, or cautious defaults if it has none."""
    return FAMILIES.get(name, _UNLISTED)


@dataclass(frozen=True)
class VisionFamily:
    """How a family takes images. Its vision tower's output enters only at the embedding."""

    layout: str  # How its processor cuts an image up, as in vision/layouts.py.
    language: str = "model.language_model"  # The path of its language model.
    # The argument that marks the image tokens, if the model's masks or positions depend on them.
    marks: str = ""


VISION_FAMILIES = {
    **dict.fromkeys(("idefics3", "smolvlm"), VisionFamily("tiles", "model.text_model")),
    "llava": VisionFamily("crop"),
    "gemma3": VisionFamily("whole", marks="token_type_ids"),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), VisionFamily("grid", marks="mm_token_type_ids")),
}
