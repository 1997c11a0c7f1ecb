"""Tiny random models of every family, with random biases and norm weights: zeros hide mistakes."""

import importlib.metadata

import pytest
import torch
import transformers

TL = tuple(int(part) for part in importlib.metadata.version("transformer-lens").split(".")[:2])
HAS_BRIDGE = TL >= (3, 0)
HAS_HOOKED = TL < (4, 0)

VOCAB, N_CTX, LAYERS = 61, 48, 3
_IDS = dict(vocab_size=VOCAB, pad_token_id=1, bos_token_id=0, eos_token_id=2)
_SIZE = dict(
    hidden_size=32, num_hidden_layers=LAYERS, num_attention_heads=4, max_position_embeddings=N_CTX
)
_MLP = dict(_SIZE, intermediate_size=40)
_GQA = dict(_MLP, num_key_value_heads=2)
_GEMMA = dict(_GQA, head_dim=16, sliding_window=4, query_pre_attn_scalar=16)
_EXPERTS = dict(_GQA, num_local_experts=4, num_experts_per_tok=2)
_T5 = dict(d_model=32, d_kv=8, d_ff=40, num_layers=LAYERS, num_heads=4, decoder_start_token_id=1)
_BART = dict(
    d_model=32,
    encoder_layers=LAYERS,
    decoder_layers=LAYERS,
    encoder_attention_heads=4,
    decoder_attention_heads=4,
    encoder_ffn_dim=40,
    decoder_ffn_dim=40,
    max_position_embeddings=N_CTX,
    decoder_start_token_id=2,
)

DECODERS = {
    "gpt2": ("GPT2LMHeadModel", _SIZE),
    "gpt_neo": (
        "GPTNeoForCausalLM",
        dict(
            hidden_size=32,
            num_layers=LAYERS,
            num_heads=4,
            max_position_embeddings=N_CTX,
            window_size=4,
            attention_types=[[["global", "local", "global"], 1]],
        ),
    ),
    "opt": ("OPTForCausalLM", dict(_SIZE, ffn_dim=40, word_embed_proj_dim=32)),
    "bloom": ("BloomForCausalLM", dict(hidden_size=32, n_layer=LAYERS, n_head=4)),
    "llama": ("LlamaForCausalLM", _GQA),
    "phi3": ("Phi3ForCausalLM", _GQA),
    "mistral": ("MistralForCausalLM", dict(_GQA, sliding_window=4)),
    "mixtral": ("MixtralForCausalLM", _EXPERTS),
    "qwen2": ("Qwen2ForCausalLM", _GQA),
    "qwen3": ("Qwen3ForCausalLM", dict(_GQA, head_dim=16)),
    "pythia": ("GPTNeoXForCausalLM", _MLP),
    "neox_serial": ("GPTNeoXForCausalLM", dict(_MLP, use_parallel_residual=False)),
    "gptj": ("GPTJForCausalLM", dict(_SIZE, rotary_dim=4)),
    "phi": ("PhiForCausalLM", _MLP),
    "falcon": ("FalconForCausalLM", _SIZE),
    "gemma": ("GemmaForCausalLM", dict(_GQA, head_dim=16)),
    "gemma2": ("Gemma2ForCausalLM", dict(_GEMMA, final_logit_softcapping=3.0)),
    "gemma3": ("Gemma3ForCausalLM", _GEMMA),
    "olmo": ("OlmoForCausalLM", dict(_GQA, clip_qkv=0.5)),
    "olmo2": ("Olmo2ForCausalLM", _GQA),
    "granite": (
        "GraniteForCausalLM",
        dict(_GQA, residual_multiplier=0.4, logits_scaling=3.0, embedding_multiplier=2.0),
    ),
    "cohere": ("CohereForCausalLM", dict(_GQA, logit_scale=0.25)),
    "gpt_oss": ("GptOssForCausalLM", dict(_EXPERTS, head_dim=8, sliding_window=4)),
}
ENCODERS = {
    "bert": ("BertForMaskedLM", _MLP),
    "roberta": ("RobertaForMaskedLM", _MLP),
    "xlm_roberta": ("XLMRobertaForMaskedLM", _MLP),
    "distilbert": ("DistilBertForMaskedLM", dict(_SIZE, hidden_dim=40)),
}
CLASSIFIERS = {
    f"{family}_classifier": (
        name.replace("MaskedLM", "SequenceClassification"),
        dict(config, num_labels=3),
    )
    for family, (name, config) in ENCODERS.items()
}
TRANSLATORS = {
    "t5": ("T5ForConditionalGeneration", _T5),
    "flan_t5": (
        "T5ForConditionalGeneration",
        dict(_T5, feed_forward_proj="gated-gelu", tie_word_embeddings=False),
    ),
    "mt5": ("MT5ForConditionalGeneration", _T5),
    "pegasus": ("PegasusForConditionalGeneration", _BART),
    "bart": ("BartForConditionalGeneration", _BART),
    "marian": ("MarianMTModel", _BART),
    "m2m100": ("M2M100ForConditionalGeneration", _BART),
    "mbart": ("MBartForConditionalGeneration", _BART),
}
FAMILIES = DECODERS | ENCODERS | CLASSIFIERS | TRANSLATORS


def randomise(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("embed_positions.weight") and "Marian" in type(model).__name__:
                continue  # Sinusoids, which are not saved.
            noise = torch.randn(weight.shape, generator=generator)
            is_gain = weight.ndim == 1 and name.endswith(("weight", ".w"))
            weight.copy_(1 + 0.3 * noise if is_gain else 0.2 * noise)
        if hasattr(model, "final_logits_bias"):
            model.final_logits_bias.normal_(generator=generator)
    return model.eval()


def hugging_face(family, **overrides):
    name, config = FAMILIES[family]
    cls = getattr(transformers, name)
    config = cls.config_class(**{**_IDS, **config, "attn_implementation": "eager", **overrides})
    config.architectures = [name]
    return randomise(cls(config))


def bridge(family, **overrides):
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    model = hugging_face(family, **overrides)
    return build_bridge_from_module(model, type(model).__name__, hf_config=model.config).eval()


def with_hook_points(model, family):
    """The model itself; for a plain decoder, a bridge with the same weights."""
    if not isinstance(model, transformers.PreTrainedModel):
        return model
    if not HAS_BRIDGE or (family == "cohere" and TL < (4, 0)):
        pytest.skip("needs a sound bridge")
    return bridge(family)


def ids(length, seed=0):
    return torch.randint(3, VOCAB, (length,), generator=torch.Generator().manual_seed(seed))


_ROTARY = dict(positional_embedding_type="rotary", rotary_dim=8)
_LLAMA = dict(
    _ROTARY, normalization_type="RMS", final_rms=True, gated_mlp=True, n_key_value_heads=2
)
HOOKED = {
    "gpt2": {},
    "gpt_neo": dict(use_local_attn=True, window_size=4, attn_types=["global", "local", "global"]),
    "bloom": dict(positional_embedding_type="alibi", post_embedding_ln=True),
    "pythia": dict(_ROTARY, parallel_attn_mlp=True),
    "llama": _LLAMA,
    "mixtral": dict(_LLAMA, num_experts=4, experts_per_token=2),
    "gemma2": dict(_LLAMA, use_normalization_before_and_after=True, output_logits_soft_cap=3.0),
    "attn_only": dict(attn_only=True),
    "no_norm": dict(normalization_type=None),
    "per_head": dict(use_attn_result=True, use_split_qkv_input=True, use_hook_mlp_in=True),
}
if TL >= (3, 9):
    HOOKED |= {
        "olmo": dict(_LLAMA, clip_qkv=0.5),
        "olmo2": dict(_LLAMA, original_architecture="Olmo2ForCausalLM"),
        "gpt_oss": dict(_LLAMA, use_attention_sinks=True),
    }


def hooked(family, **overrides):
    import transformer_lens as tl

    size = dict(n_layers=LAYERS, d_model=32, d_head=8, n_heads=4, d_mlp=40, n_ctx=N_CTX)
    config = dict(size, d_vocab=VOCAB, act_fn="gelu", device="cpu") | overrides
    if family == "bert":
        config = tl.HookedTransformerConfig(**config, attention_dir="bidirectional")
        return randomise(tl.HookedEncoder(config))
    if family == "t5":
        config = tl.HookedTransformerConfig(
            **config,
            attention_dir="bidirectional",
            positional_embedding_type="relative_positional_bias",
            relative_attention_max_distance=16,
            relative_attention_num_buckets=8,
            use_attn_scale=False,
            tie_word_embeddings=True,
            decoder_start_token_id=1,
        )
        return randomise(tl.HookedEncoderDecoder(config))
    return randomise(tl.HookedTransformer(tl.HookedTransformerConfig(**config | HOOKED[family])))


def cases(families):
    """Every (maker, family) among `families` that the installed TransformerLens can run."""
    unbridged = {"xlm_roberta", "distilbert", *CLASSIFIERS}
    unbridged |= {"roberta", *(f for f in families if "t5" in f)} if TL < (4, 0) else set()
    unbridged |= {"cohere"} if TL < (4, 0) else set()
    found = [(bridge, f) for f in families if HAS_BRIDGE and f not in unbridged]
    if families is DECODERS:
        found += [(hooked, f) for f in HOOKED if HAS_HOOKED]
        return found + [(hugging_face, f) for f in families]
    old = ["bert"] if TL < (3, 9) else ["bert", "t5"]
    found += [(hooked, f) for f in old if HAS_HOOKED and f in families]
    return found + [(hugging_face, f) for f in families]


def every(*groups):
    """Parametrise `make` and `family`."""
    return pytest.mark.parametrize(
        ("make", "family"),
        [
            pytest.param(*case, id=f"{case[0].__name__}-{case[1]}")
            for families in groups
            for case in cases(families)
        ],
    )


HOSTS = [make for make, has in ((bridge, HAS_BRIDGE), (hooked, HAS_HOOKED)) if has]
on_each_host = pytest.mark.parametrize("make", HOSTS)
needs_bridge = pytest.mark.skipif(not HAS_BRIDGE, reason="TransformerLens 2 has no bridge")
needs_hooked = pytest.mark.skipif(not HAS_HOOKED, reason="TransformerLens 4 has only the bridge")


def logits(model, tokens, decoder=None, **options):
    """The model's own logits for one row."""
    if decoder is not None:
        name = "decoder_input" if type(model).__name__.startswith("Hooked") else "decoder_input_ids"
        options[name] = torch.as_tensor(decoder)[None]
    with torch.no_grad():
        output = model(torch.as_tensor(tokens)[None], **options)
    return getattr(output, "logits", output)[0]


def total(why):
    """The logit that a result's parts add up to, after any soft cap."""
    parts = why.scores.sum() + why.mlp.sum() + why.bias
    return parts if why.soft_cap is None else why.soft_cap * torch.tanh(parts / why.soft_cap)


def close(actual, expected, atol=2e-5):
    expected = torch.as_tensor(expected).float()
    torch.testing.assert_close(torch.as_tensor(actual), expected, atol=atol, rtol=0)


def same_numbers(a, b, atol=2e-5):
    assert a.token_ids == b.token_ids
    for name, value in vars(a).items():
        if torch.is_tensor(value):
            close(value, getattr(b, name), atol)
