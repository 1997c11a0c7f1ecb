"""Any architecture of transformers as a tiny random model, by shrinking its default config."""

import copy
import inspect

import tiny
import torch
import transformers
from transformers.models.auto import modeling_auto

import alti_lens as al

KINDS = {
    "decoder": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "encoder": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "encoder-decoder": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
ROWS = [tiny.ids(10).clamp_min(6), tiny.ids(6, 1).clamp_min(6)]
TARGET = [7, 9, 11, 8]
_LAYERS = 4
_OF_SOUND = ("whisper", "musicgen", "musicgen_melody", "seamless_m4t", "seamless_m4t_v2", "moshi")
_SIZES = {
    32: "hidden_size d_model n_embd n_embed emb_dim dim embedding_size embed_dim "
    "word_embed_proj_dim "
    "true_hidden_size intra_bottleneck_size pooler_hidden_size cross_attention_hidden_size "
    "input_embedding_size output_embedding_size embedding_dim lru_width attention_hidden_size",
    40: "intermediate_size ffn_dim d_ff n_inner dff hidden_dim encoder_ffn_dim decoder_ffn_dim "
    "ffn_hidden_size d_inner dense_intermediate_size intermediate_size_mlp",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size kv_lora_rank q_lora_rank "
    "mamba_d_head mamba_head_dim mamba_headdim entity_emb_size entity_vocab_size",
    8: "head_dim d_kv d_head kv_channels v_head_dim global_head_dim linear_key_head_dim "
    "qk_head_dim "
    "linear_value_head_dim state_size mamba_d_state ssm_state_size hidden_size_per_layer_input "
    "chunk_size mamba_chunk_size index_head_dim swa_head_dim swa_v_head_dim attention_head_dim",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads "
    "attention_heads num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim "
    "qk_rope_head_dim qk_nope_head_dim linear_num_value_heads mamba_n_heads mamba_num_heads "
    "n_mamba_heads sliding_window local_attention zero_expert_num swa_num_attention_heads "
    "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers "
    "num_decoder_layers num_encoder_layers depth",
    2: "num_key_value_heads num_kv_heads num_experts_per_tok moe_k moe_topk top_k_experts "
    "linear_num_key_heads index_n_heads attn_layer_period swa_num_key_value_heads",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace attn_layer_offset",
    tiny.VOCAB: "vocab_size vocab_size_per_layer_input decoder_vocab_size src_vocab_size "
    "tgt_vocab_size",
    64: "max_position_embeddings n_positions max_seq_len mamba_d_ssm",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
SPECIAL = {
    "qwen2_5_vl_text": {"rope_parameters": _MROPE},
    "qwen3_vl_text": {"rope_parameters": _MROPE},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "mamba2": {"num_heads": 8},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "conv_bias": True},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "gemma4_text": {
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "esmc": {"num_key_value_heads": 4},
    "zaya": {"num_experts_per_tok": 1},
    "zamba": {"attention_hidden_size": 64, "attention_head_dim": 16},
    "reformer": {"axial_pos_embds": False},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2}},
    "xmod": {"default_language": "en_XX"},
    "esm": {"position_embedding_type": "rotary"},
}


def every():
    """A family that has several kinds of head counts once, as the last of those kinds."""
    kinds = {name: kind for kind, names in KINDS.items() for name in names}
    # Those that also hear sound are decoders on text.
    kinds |= {n: "decoder" for n, kind in kinds.items() if kind == "encoder-decoder" and _hears(n)}
    return sorted((kind, name) for name, kind in kinds.items() if name not in _OF_SOUND)


def _hears(name):
    return "text_config" in transformers.CONFIG_MAPPING[name].sub_configs


def shrunk(config, **overrides):
    cls, given = type(config), {}
    accepted = {*inspect.signature(cls.__init__).parameters}
    layers = getattr(config, "num_hidden_layers", None)
    for name in accepted & {*vars(config)}:
        value = vars(config)[name]
        if isinstance(value, transformers.PretrainedConfig):
            given[name] = shrunk(value).to_dict()
        elif name in SIZES and (type(value) is int or value is None):
            given[name] = (
                SIZES[name]
                if value or name in ("vocab_size", "head_dim", "num_key_value_heads")
                else value
            )
        elif name.endswith(("token_id", "token_index")) and value is not None:
            given[name] = {"pad": 1, "bos": 0, "eos": 2}.get(name[:3], 3)
        elif isinstance(value, list) and len(value) == layers and len(value) > _LAYERS:
            kinds = [*dict.fromkeys(value)] if isinstance(value[0], str | int) else value
            given[name] = [SIZES.get(name, v) for v in (kinds * _LAYERS)[:_LAYERS]]
    if "kv_lora_rank" in given:
        given["num_key_value_heads"] = 4
        given.pop("head_dim", None)
    given |= {"pad_token_id": 1} if "pad_token_id" in accepted else {}
    return cls(**given | SPECIAL.get(config.model_type, {}) | overrides)


def build(kind, name, cls=None, **overrides):
    config = shrunk(transformers.CONFIG_MAPPING[name](), **overrides)
    cls = getattr(transformers, cls or KINDS[kind].get(name) or KINDS["encoder-decoder"][name])
    config = config if isinstance(config, cls.config_class) else config.get_text_config()
    if kind == "encoder-decoder" and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 2
    with torch.device("meta"):
        size = sum(weight.numel() for weight in cls(copy.deepcopy(config)).parameters())
    if size > 3e7:
        raise ValueError(f"{size} weights")
    config.architectures = [cls.__name__]
    return tiny.randomise(cls(config))


def bridged(model):
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    model.config._attn_implementation = "eager"
    return build_bridge_from_module(model, type(model).__name__, hf_config=model.config).eval()


def logits(model, kind, ids):
    """At the position that `faults` explains."""
    decoder = None
    if kind == "encoder-decoder":
        decoder = [getattr(model, "original_model", model).config.decoder_start_token_id, *TARGET]
    options = {} if kind == "encoder" else {"use_cache": False}
    values = tiny.logits(model, ids, decoder, **options)[4]
    assert values.isfinite().all()
    return values


def faults(model, kind):
    where = {"prefix": TARGET} if kind == "encoder-decoder" else {"pos": 4}
    if kind == "encoder-decoder":
        where = {"prefix": [TARGET] * 2}
    whys, wrong = al.alti_logit(model, ROWS, 5, **where), []
    for ids, why in zip(ROWS, whys, strict=True):
        alone = al.alti_logit(
            model, ids, 5, **{k: v[0] if k == "prefix" else v for k, v in where.items()}
        )
        if not abs(tiny.total(why) - (real := logits(model, kind, ids)[5])) < 1e-3 * (
            1 + abs(real)
        ):
            wrong.append(f"the parts are {tiny.total(why):.4f}, and the logit is {real:.4f}")
        if not torch.allclose(why.scores, alone.scores, atol=1e-3, rtol=1e-3):
            wrong.append("a row differs in a batch")
    if kind == "encoder-decoder":
        plus = al.alti_plus(model, ROWS[0], TARGET)
        shares = torch.cat([plus.source, plus.prefix], -1)
    else:
        shares = al.alti(model, ROWS[0]).layers
    if shares.min() < 0 or not (shares.sum(-1) - 1).abs().max() < 1e-4:
        wrong.append("the matrices are not shares")
    return wrong
