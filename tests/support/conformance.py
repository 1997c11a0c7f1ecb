"""Every public function with every method of the registry, on one tiny model that reads text."""

import functools
import inspect
import types
from dataclasses import dataclass

import tiny
import tokenizers
import torch
import transformers

import alti_lens as al
from alti_lens.methods import registry

WORDS = [f"{first}{second}" for first in "bdfgklmnprs" for second in "aeiou"]
CLEAN = ["ba de fi go. ku la me ni", "po ru sa be di"]
CORRUPTED = ["ba lo mu go. ku la me ni", "po ga ke be di"]
ANSWER, INCORRECT, SHARED_START = " bo", " du", " fa"
CIRCUIT = ["L0H1", "MLP0", "L1H2", "MLP1", "L2H0", "MLP2"]
EDGES = ["embed->L1H1.v", "MLP0->MLP2", "L1H2->logits"]
NODES = ["L0N3@2", "L0N17@3", "L1N5@3", "L1N8@5", "L2N1@5", "L2N30@5"]
SPANS = {"changed": [2, 3]}
# Options that take another path through a function.
VARIANTS = {
    "positions": {"positions": True},
    "mean": {"ablate": "mean", "reference": CORRUPTED},
    "necessity": {"invert": True, "control": 1},
}
LAST_STREAM = f"blocks.{tiny.LAYERS - 1}.hook_resid_post"  # Its logit lens is the model's logits.


@functools.cache
def tokenizer():
    tokens = [
        "<s>",
        "<pad>",
        "</s>",
        "<unk>",
        ".",
        *(f"\u0120{word}" for word in WORDS),
        "ba",
        "po",
        "a",
        "\u0120a",
    ]
    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({token: k for k, token in enumerate(tokens)}, "<unk>")
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    special = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def plain():
    """A new Llama with grouped queries. It is always the same."""
    model = tiny.hugging_face("llama", vocab_size=len(tokenizer()))
    model.tokenizer = tokenizer()
    return model


def bridge():
    model = tiny.bridge("llama", vocab_size=len(tokenizer()))
    model.tokenizer = tokenizer()
    return model


def hooked():
    from transformer_lens.pretrained.weight_conversions import convert_llama_weights

    source = plain()
    settings = {"act_fn": "silu", "eps": source.config.rms_norm_eps, "d_vocab": len(tokenizer())}
    model = tiny.hooked("llama", **settings)
    model.load_state_dict(convert_llama_weights(source, model.cfg), strict=False)
    for name, weight in model.named_parameters():
        if name.rpartition(".")[2].lstrip("_").startswith("b"):
            weight.data.zero_()
    model.tokenizer = tokenizer()
    return model


class _FusedNorm(torch.autograd.Function):
    """An RMS norm that shows none of its steps, and has its true gradient."""

    @staticmethod
    def forward(context, x, gain, epsilon):
        context.function = lambda u: (
            u * (u.square().mean(-1, keepdim=True) + epsilon).rsqrt() * gain
        )
        context.save_for_backward(x)
        return context.function(x)

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        return torch.autograd.functional.vjp(context.function, x.detach(), gradient)[1], None, None


def with_fused_norms():
    def forward(norm, x):
        return _FusedNorm.apply(x, norm.weight.detach(), norm.variance_epsilon)

    model = plain()
    for module in model.modules():
        if "RMSNorm" in type(module).__name__:
            module.forward = types.MethodType(forward, module)
    return model


@dataclass(frozen=True)
class Subject:
    """One public function, with one of its methods if it has any."""

    function: str
    method: registry.Method | None = None
    variant: str = ""  # A key of `VARIANTS`.

    def __str__(self):
        return "-".join(
            filter(None, (self.function, self.method and self.method.name, self.variant))
        )

    def takes(self, argument):
        return argument in inspect.signature(getattr(al, self.function)).parameters

    @property
    def averages(self):
        """Whether several rows give their mean, and not a `Batch`."""
        return self.takes("corrupted")

    def __call__(self, model, rows=0, answers=(ANSWER, INCORRECT), suffix="", **options):
        """Explain the row of this index, or those of a slice, each with `suffix` after it."""

        def texts(table):
            chosen = table[rows]
            return chosen + suffix if isinstance(chosen, str) else [row + suffix for row in chosen]

        clean, pairs = texts(CLEAN), (texts(CLEAN), texts(CORRUPTED), *answers)
        name = self.method and self.method.name
        if self.takes("progress"):
            options["progress"] = False
        if self.takes("method"):
            options["method"] = name
        if self.takes("spans"):
            options["spans"] = SPANS
        options |= VARIANTS.get(self.variant, {})
        if self.function == "circuit" and name == "activation-patching":
            options["edges"] = EDGES
        arguments = {
            "alti": ([clean], {}),
            "alti_logit": ([clean, *answers], {}),
            "alti_plus": ([clean, _for_each(clean, ANSWER + INCORRECT)], {}),
            "attribute": ([clean, *answers], {}),
            "cite": ([clean, ANSWER + INCORRECT], {}),
            "graph": ([clean, *answers], {"nodes": NODES, "trials": 2}),
            "routes": ([clean], {}),
            "qk": ([clean, "L2H1"], {"src": 2, "against": 3}),
            "compare": (pairs, {"methods": [name]}),
            "circuit": (pairs, {}),
            "evaluate_circuit": ([CIRCUIT, *pairs], {}),
        }
        positional, named = arguments[self.function]
        return getattr(al, self.function)(model, *positional, **named, **options)


def _for_each(texts, value):
    return value if isinstance(texts, str) else [value] * len(texts)


UNITS = {"attribute": "tokens", "compare": "heads", "circuit": "edges", "cite": "sources"}
# Every function whose module lies in `api/`. A new one needs its arguments in `Subject`.
FUNCTIONS = [
    name
    for name in al.__all__
    if inspect.isfunction(getattr(al, name)) and ".api." in getattr(al, name).__module__
    if name != "edit"  # It returns no result.
]
SUBJECTS = [
    Subject(function, method)
    for function in FUNCTIONS
    for method in (registry.methods(UNITS[function]).values() if function in UNITS else [None])
]
SUBJECTS += [
    Subject("circuit", registry.find("secants", "edges"), "positions"),
    Subject("circuit", registry.find("attribution-patching", "edges"), "mean"),
    Subject("evaluate_circuit", variant="mean"),
    Subject("evaluate_circuit", variant="necessity"),
]
_MAIN_FIELDS = ("scores", "head_scores", "token_scores", "values", "query_tokens", "attention")


def numbers(result):
    """A result's main tensors, end to end. What a method leaves out is NaN, and counts as 0."""
    if isinstance(result, al.Graph):  # Only the nodes that it was asked for, with their edges.
        count = len(NODES)
        edges = result._matrix[:, :count].flatten()
        return torch.cat([result.scores[:count], result.activations[:count], edges])
    fields = [getattr(result, name) for name in _MAIN_FIELDS if hasattr(result, name)]
    return torch.cat([u.flatten() for u in fields]).nan_to_num(0)


def on_two_devices(name):
    """Run a subject on a model that a device map has split. This needs the stand-in devices."""
    import accelerate

    early = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], "gpu:0")
    late = dict.fromkeys(["model.layers.1", "model.layers.2", "model.norm", "lm_head"], "gpu:1")
    (subject,) = (one for one in SUBJECTS if str(one) == name)
    return numbers(subject(accelerate.dispatch_model(plain(), early | late))).tolist()
