"""All that is known of each family of models, as data. A new family is one row."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .tasks import TEXT_CLASSIFICATION, TOKEN_CLASSIFICATION
from .wiring import HeadWiring

Version = tuple[int, int]


@dataclass(frozen=True)
class Family:
    """A setting is named as in the model's config. One that the config lacks has no effect."""

    wiring: str = "pre-norm"  # its row in the tables of wiring.py
    plain: str | None = None  # its row for a plain model, where that is another
    old_names: Mapping[str, str] = field(default_factory=dict)  # of modules, in transformers 4
    # Only a family whose whole forward pass the tests cover has its runs cut short. Any other
    # runs to its logits, so that what lies after the last attention is checked too.
    tested: bool = True
    # An encoder's heads, by what follows "For" in the name of the model's class.
    heads: Mapping[str, HeadWiring] = field(default_factory=dict)

    # Settings that scale or clip what the weights compute.
    branch_scale: str = "residual_multiplier"
    value_clip: str = "clip_qkv"
    logit_divisor: str = "logits_scaling"
    logit_cap: str = "final_logit_softcapping"
    # The first of these that is set says if the unembedding's input is divided by sqrt(d_model).
    scales_features_if: tuple[str, ...] = ()
    norms_add_one: bool = False  # to their weights
    mlp_holds_attention: bool = False  # the attention's output is added to the MLP's, in place

    # Pairs of a setting and what it usually equals: a value, or another setting. Where one does
    # not, the wiring is discovered.
    usual: tuple[tuple[str, Any], ...] = ()

    unbounded: bool = False  # its positions are relative, so its context has no limit
    starts_from_last_label: bool = False
    target_opens_with_bos: bool = False
    translation_prompt: str = "{}"

    # The TransformerLens from which on `load` bridges a class that also works as it is.
    bridged_since: Mapping[str, Version] = field(default_factory=dict)
    # Settings that the bridge needs to be the same in both stacks.
    bridge_needs_equal: tuple[tuple[str, str], ...] = ()
    old_bridge_fails: bool = False  # that of TransformerLens 3
    old_bridge_differs: bool = False


def _encoder(wiring: str, masked: HeadWiring, sentence: HeadWiring) -> Family:
    heads = {
        "MaskedLM": masked,
        "SequenceClassification": replace(sentence, task=TEXT_CLASSIFICATION),
        "TokenClassification": HeadWiring("classifier", task=TOKEN_CLASSIFICATION),
    }
    return Family(wiring, heads=heads)


_BERT = _encoder(
    "bert",
    HeadWiring(
        "cls.predictions.decoder",
        "cls.predictions.transform.dense",
        norm="cls.predictions.transform.LayerNorm",
    ),
    HeadWiring("classifier", "^.pooler.dense", "tanh"),
)
_DISTILBERT = _encoder(
    "distilbert",
    HeadWiring("vocab_projector", "vocab_transform", norm="vocab_layer_norm"),
    HeadWiring("classifier", "pre_classifier", "relu"),
)
_ROBERTA = _encoder(
    "bert",
    HeadWiring("lm_head.decoder", "lm_head.dense", "gelu", "lm_head.layer_norm"),
    HeadWiring("classifier.out_proj", "classifier.dense", "tanh"),
)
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
    **{name: Family(plain=name) for name in ("gpt2", "gpt_neo", "gpt_neox", "gptj", "phi")},
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "granite"), Family()),
    **dict.fromkeys(("gpt_oss", "phi3", "olmo"), Family()),
    "mixtral": Family(old_names={"mlp": "block_sparse_moe"}),
    "gemma": Family(norms_add_one=True),
    **dict.fromkeys(("gemma2", "gemma3_text"), Family(plain="sandwich", norms_add_one=True)),
    "opt": Family(
        "bare-mlp",
        "opt",
        usual=(("do_layer_norm_before", True), ("word_embed_proj_dim", "hidden_size")),
    ),
    "bloom": Family("bare-mlp", "bloom", unbounded=True),
    "falcon": Family(plain="falcon", mlp_holds_attention=True),
    "cohere": Family(old_bridge_differs=True),
    "cohere2": Family(tested=False, old_bridge_differs=True),
    "olmo2": Family("branch-norm"),
    "olmo3": Family("branch-norm", tested=False),
    "bert": replace(_BERT, bridged_since={"MaskedLM": (3, 9)}),
    "distilbert": _DISTILBERT,
    "roberta": replace(_ROBERTA, bridged_since={"MaskedLM": (4, 5)}),
    "xlm-roberta": _ROBERTA,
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
    return FAMILIES.get(name, Family(tested=False))
