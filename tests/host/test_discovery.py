"""Families that have no row: each against its own modules, run on one source at a time."""

import sys

import architectures
import naive
import pytest
import tiny
import torch
import transformers
from tiny import close
from torch.overrides import TorchFunctionMode

import alti_lens as al
from alti_lens.host.adapters import adapt

TOKENS = architectures.ROWS[0]
POST_NORM_OPT = {"do_layer_norm_before": False, "word_embed_proj_dim": 16}
# The blocks, and in each the attention's output, the norm on that, and the norm after the sum.
LLAMA = "model.layers", "self_attn.o_proj", None, None
SANDWICH = "self_attn.o_proj", "post_attention_layernorm", None
BERT = "attention.output.dense", None, "attention.output.LayerNorm"
ATTENTION = {
    "qwen3_next": ("decoder", *LLAMA),
    "qwen3_5_text": ("decoder", *LLAMA),
    "deepseek_v2": ("decoder", *LLAMA),
    "deepseek_v3": ("decoder", *LLAMA),
    "lfm2": ("decoder", "model.layers", "self_attn.out_proj", None, None),
    "gemma4_text": ("decoder", "model.layers", *SANDWICH),
    "gemma3": ("decoder", "model.language_model.layers", *SANDWICH),
    "qwen2_5_vl": ("decoder", "model.language_model.layers", *LLAMA[1:]),
    "qwen3_vl": ("decoder", "model.language_model.layers", *LLAMA[1:]),
    "mpt": ("decoder", "transformer.blocks", "attn.out_proj", None, None),
    "opt": ("decoder", "model.decoder.layers", "self_attn.out_proj", None, "self_attn_layer_norm"),
    "modernbert": ("encoder", "model.layers", "attn.Wo", None, None),
    "deberta-v2": ("encoder", "deberta.encoder.layer", *BERT),
    "electra": ("encoder", "electra.encoder.layer", *BERT),
    "mpnet": ("encoder", "mpnet.encoder.layer", "attention.attn.o", None, "attention.LayerNorm"),
    "albert": (
        *("encoder", "albert.encoder.albert_layer_groups.0.albert_layers"),
        *("attention.dense", None, "attention.LayerNorm"),
    ),
    "t5gemma": (
        *("encoder-decoder", "model.encoder.layers"),
        *("self_attn.o_proj", "post_self_attn_layernorm", None),
    ),
}
OPTIONS = {
    "qwen2_5_vl": {"cls": "Qwen2_5_VLForConditionalGeneration"},
    "qwen3_vl": {"cls": "Qwen3VLForConditionalGeneration"},
    "opt": POST_NORM_OPT,
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "albert": {"num_hidden_layers": 1},
}
MIXERS = {
    "qwen3_next": "linear_attn",
    "qwen3_5_text": "linear_attn",
    "olmo_hybrid": "linear_attn",
    "lfm2": "conv",
    "mamba2": "mixer",
    "bamba": "mamba",
    "granitemoehybrid": "mamba",
    "mamba": "mixer",
    "jamba": "mamba",
}


def build(kind, name, **overrides):
    if name not in transformers.CONFIG_MAPPING or tiny.TL < (3, 0):
        pytest.skip("needs a newer transformers")
    return architectures.build(kind, name, **OPTIONS.get(name, {}) | overrides)


class OneSource(TorchFunctionMode):
    """While it is `on`, a pattern keeps only one column."""

    on, source = False, None

    def __torch_function__(self, func, types, args=(), kwargs=None):
        output = func(*args, **kwargs or {})
        if self.on and func.__name__ == "softmax":
            return output * (torch.arange(len(TOKENS)) == self.source)
        return output


def record(model, kind):
    more = {} if kind == "encoder" else {"use_cache": False}
    more |= {"decoder_input_ids": TOKENS[None, :3]} if kind == "encoder-decoder" else {}
    return naive.record(model, TOKENS[None], **more)


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_is_the_equations(name):
    kind, blocks, out, branch, norm = ATTENTION[name]
    model = build(kind, name)
    assert architectures.faults(model, kind) == []
    if kind == "encoder-decoder":
        layers = al.alti_plus(model, TOKENS, architectures.TARGET, paper=True).encoder_self
    else:
        layers = al.alti(model, TOKENS, paper=True).layers
    model.set_attn_implementation("eager")
    attending = [b for b in model.get_submodule(blocks) if out in dict(b.named_modules())]
    block, mode, seen = attending[-1], OneSource(), record(model, kind)
    block.register_forward_pre_hook(lambda *_: setattr(mode, "on", True))
    (projection := block.get_submodule(out)).register_forward_hook(
        lambda *_: setattr(mode, "on", False)
    )

    def sent(source):
        mode.source = source
        with mode:
            return record(model, kind)[projection][1].view(len(TOKENS), -1)

    F = (torch.stack([*map(sent, range(len(TOKENS)))], 1) - sent(-1)[:, None]).double()[None]
    x, added = seen[block][0][0], seen[projection][1].view(len(TOKENS), -1)
    if branch:
        branch = block.get_submodule(branch)
        F, added = naive.frozen(branch, added)(F), seen[branch][1][0]
    step = naive.Step(x.double(), F, (x + added).double())
    if norm:
        step.y = seen[norm := block.get_submodule(norm)][1][0].double()
        step.norm = naive.frozen(norm, x + added)
    close(layers[list(model.get_submodule(blocks)).index(block)], naive.matrix(step), 1e-4)


@pytest.mark.parametrize("name", MIXERS)
def test_a_mixer_is_its_own_scan_of_one_source(name, monkeypatch):
    model = build("decoder", name)
    assert architectures.faults(model, "decoder") == []
    layers, why = (
        al.alti(model, TOKENS, paper=True).layers,
        al.alti_logit(model, TOKENS, 5, paper=True),
    )
    block = model.base_model.layers[0]
    mixer, seen = block.get_submodule(MIXERS[name]), record(model, "decoder")
    home = sys.modules[type(mixer).__module__]
    scans = {"torch_chunk_gated_delta_rule": 2, "mamba2_chunk_scan": 0, "mamba_selective_scan": 0}
    if not hasattr(home, "causal_conv1d_fn") or not hasattr(home, "causal_conv1d_update"):
        pytest.skip("this transformers has other functions")
    convolve, part = home.causal_conv1d_fn, {}

    def conv(u, weight, bias=None, activation=None, **_):
        own = torch.arange(len(TOKENS)) == part["source"]
        part["value"] = convolve(u * own, weight, None) + (
            0 if bias is None else bias[:, None] * own
        )
        if activation is None:
            return part["value"]
        part["value"] *= convolve(u, weight, bias).sigmoid()
        return convolve(u, weight, bias, activation=activation)

    def scanning(scan, k):
        def scanned(*given, **options):
            width = given[k].numel() // len(TOKENS)
            value = part["value"][:, -width:] if k else part["value"][:, :width]
            value = value if given[k].ndim == 3 else value.mT.reshape(given[k].shape)
            return scan(*given[:k], value, *given[k + 1 :], **options)

        return scanned

    monkeypatch.setattr(home, "causal_conv1d_fn", conv)
    for function in filter(vars(home).__contains__, scans):
        monkeypatch.setattr(home, function, scanning(getattr(home, function), scans[function]))
    if norm := getattr(mixer, "norm", getattr(mixer, "o_norm", None)):
        norm.register_forward_hook(lambda _, given, __: given[0] * seen[norm][1] / seen[norm][0])
    projection = getattr(mixer, "out_proj", None) or mixer.o_proj

    def sent(source):
        part["source"] = source
        return record(model, "decoder")[projection][1][0]

    F = (torch.stack([*map(sent, range(len(TOKENS)))], 1) - sent(-1)[:, None]).double()
    x, added = seen[block][0][0].double(), seen[projection][1][0]
    close(layers[0], naive.matrix(naive.Step(x, F[None], x + added)), 2e-4)
    final = [m for m in model.base_model.children() if "Norm" in type(m).__name__][-1]
    direct = naive.frozen(final, seen[final][0][0])(F)[-1] @ model.lm_head.weight[5].double()
    close(why.direct[0].sum(0), direct.detach(), 2e-4)


@pytest.mark.parametrize("name", ["falcon_h1", "nemotron_h", "qwen3_5_text", "jamba", "minicpm3"])
def test_every_verb_runs_or_says_why_not(name):
    model = build("decoder", name)
    assert architectures.faults(model, "decoder") == []
    graph = al.routes(model, TOKENS)
    close(graph.attention.sum((1, 3)) + graph.residual, torch.ones_like(graph.residual))
    both = al.compare(model, TOKENS, None, 5, methods=["alti_logit", "direct_logit_attribution"])
    close(*both.head_scores, 1e-4)
    out = al.alti_plus(model, TOKENS[:7], TOKENS[7:])
    close(out.source, al.alti(model, TOKENS).rollout()[6:9, :7], 1e-4)
    if name != "minicpm3":
        with pytest.raises(al.AltiError, match="without attention"):
            al.attribute(model, TOKENS, 5, method="frozen-linear")
    if name not in ("minicpm3", "qwen3_5_text"):  # Those have as many heads in every layer.
        with pytest.raises(al.AltiError, match="head by head"):
            al.compare(model, TOKENS, TOKENS.flip(0), 5)


@pytest.mark.parametrize("name", ["qwen3_5_text", "gemma4_text", "modernbert"])
def test_an_edit_has_its_own_term_and_the_hook_runs_once(name):
    kind = ATTENTION[name][0]
    model, calls = build(kind, name), []

    def steer(_, __, made):
        calls.append(1)
        return made + torch.linspace(-1, 1, 32)

    model.model.layers[1].register_forward_hook(steer)
    why = al.alti_logit(model, TOKENS, 5, pos=4)
    assert (len(calls), list(why.edits)) == (1, ["model.layers.1"])
    close(tiny.total(why), architectures.logits(model, kind, TOKENS)[5], 1e-4)


@pytest.mark.parametrize(
    ("part", "cause"),
    [("mlp", "also mix by a step"), ("self_attn.v_proj", "value is made from more tokens")],
)
def test_hidden_mixing_is_refused(part, cause):
    model = build("decoder", "stablelm")
    module = model.model.layers[2].get_submodule(part)
    module.forward = lambda u, own=module.forward: own(u + 0.1 * u.roll(1, 1))
    with pytest.raises(al.AltiError, match=f"layer 2, .*{cause}"):
        al.alti(model, TOKENS)


def test_what_was_discovered_follows_the_model():
    model = build("decoder", "gemma4_text")
    al.alti(model, TOKENS)
    model.model.layers[1].layer_scalar.mul_(0.5)
    assert architectures.faults(model, "decoder") == []


@tiny.needs_bridge
@pytest.mark.parametrize(
    "name", ["stablelm", "qwen3_5_text", "deepseek_v3", "opt", "mpt", "mamba2"]
)
def test_a_bridge_gives_the_plain_models_numbers(name):
    try:
        bridge = architectures.bridged(build("decoder", name))
        same = torch.allclose(
            *(tiny.logits(m, TOKENS, use_cache=False) for m in (bridge, build("decoder", name))),
            atol=1e-4,
        )
    except (ValueError, NotImplementedError, AttributeError):
        same = False
    if not same:
        pytest.skip("this TransformerLens has no sound bridge for it")
    for verb in (al.alti, al.alti_logit):
        close(verb(bridge, TOKENS).scores, verb(build("decoder", name), TOKENS).scores, 1e-4)


def test_half_precision_and_long_inputs():
    model = build("decoder", "qwen3_5_text", max_position_embeddings=1024)
    tokens = tiny.ids(530)  # Its patterns are made on demand.
    why = al.alti_logit(model, tokens, 5, paper=True)
    close(tiny.total(why), tiny.logits(model, tokens, use_cache=False)[-1, 5], 1e-3)
    short = al.alti_logit(model, TOKENS, 5, paper=True)
    close(al.alti_logit(model.bfloat16(), TOKENS, 5, paper=True).scores, short.scores, 0.1)


@tiny.every(tiny.DECODERS)
def test_parallel_blocks_are_told_from_serial_ones(make, family):
    layers = adapt(make(family)).layers()
    is_parallel = family in ("pythia", "gptj", "phi", "falcon", "cohere")
    assert [layer.has_parallel_mlp for layer in layers] == [is_parallel] * tiny.LAYERS
