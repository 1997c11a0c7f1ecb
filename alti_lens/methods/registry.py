"""Every method: its name, what it scores, which models it takes, and which options it reads.

Python, `run`, `eval`, `compare` and the command line all read this table. It imports no torch, so
that `alti-lens --help` is quick. A method's code is imported when it is first used.
"""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

from ..errors import AltiError, check_choice, check_count, option

# What a method scores. `al.attribute` scores tokens, `al.compare` heads, `al.circuit` edges and
# `al.cite` sources.
Unit = Literal["tokens", "heads", "edges", "sources"]

_DECODERS = ("decoder",)
_SINGLE_STACKS = ("decoder", "encoder")
_ALL_KINDS = ("decoder", "encoder", "encoder-decoder")
# "noising" corrupts one activation of the clean run. "denoising" restores one in the corrupted run.
PATCHING = ("noising", "denoising")
# What an ablated edge carries. methods/circuits/means.py describes the two means.
ABLATIONS = ("counterfactual", "mean", "pooled-mean", "zero")


@dataclass(frozen=True)
class Method:
    """One method's entry in the registry."""

    name: str
    summary: str  # What the score of one token, head, edge or source means.
    # For each unit that it scores, the function that does so: "module:function", under `methods`.
    tokens: str | None = None
    heads: str | None = None
    edges: str | None = None
    sources: str | None = None

    kinds: tuple[str, ...] = _SINGLE_STACKS  # The kinds of model that it takes.
    takes_mixers: bool = True  # Whether it is defined for layers that mix tokens without attention.
    needs_answer: bool = True
    needs_corrupted: bool = False
    ablations: tuple[str, ...] = ABLATIONS[:1]  # What its edges can be scored against.
    # For a method on ALTI's parts: whether it scores shares of a vector, or splits an objective.
    form: Literal["shares", "logits"] | None = None
    chains_layers: bool = False  # Whether its scores depend on the rollout.
    # The options that it reads, with their defaults.
    options: Mapping[str, object] = field(default_factory=dict, hash=False)

    def scores(self, unit: Unit) -> bool:
        """Tell whether the method scores a unit. Token scores also serve `compare` and `cite`."""
        return bool(getattr(self, unit) or (self.tokens and unit != "edges"))

    def with_options(self, **options: object) -> "Method":
        """Return the method with these options set. None leaves an option at its default."""
        changed = {name: value for name, value in options.items() if value is not None}
        for name in changed.keys() - self.options.keys():
            raise unread_option(name)
        if "steps" in changed:
            check_count("steps", changed["steps"])
        if "patching" in changed:
            changed["patching"] = check_choice("patching", changed["patching"], PATCHING)
        return replace(self, options={**self.options, **changed})

    def function(self, unit: Unit) -> Callable[..., Any]:
        """Import the function that scores a unit, and return it with the options bound."""
        module, _, name = getattr(self, unit).partition(":")
        function = getattr(importlib.import_module(f".{module}", __package__), name)
        # Denoising is noising on the reversed pair, so no function has to know the direction.
        options = {key: value for key, value in self.options.items() if key != "patching"}
        return partial(function, **options)


METHODS = (
    Method(
        "alti",
        "its share of the explained position's vector, by ALTI's rollout",
        tokens="tokens.alti:shares",
        heads="circuits.direct:alti",
        needs_answer=False,
        form="shares",
        chains_layers=True,
    ),
    Method(
        "l2-norm",
        "the same, by the L2 norm of each part, which is the measure that ALTI corrects",
        tokens="tokens.alti:l2_shares",
        needs_answer=False,
        form="shares",
        chains_layers=True,
    ),
    Method(
        "alti-logit",
        "its part of the objective by way of the heads, routed to the input tokens",
        tokens="tokens.alti:routed",
        heads="circuits.direct:alti_logit",
        sources="citations.by_tokens:routed",
        kinds=_ALL_KINDS,
        form="logits",
        chains_layers=True,
    ),
    Method(
        "logit",
        "the same without routing: what the heads read from its position",
        tokens="tokens.alti:unrouted",
        sources="citations.by_tokens:unrouted",
        kinds=_ALL_KINDS,
        form="logits",
    ),
    Method(
        "alti-logit-support",
        "the positive parts of ALTI-Logit's layers, with a tenth of each MLP's term",
        tokens="tokens.alti:support",
        form="logits",
        chains_layers=True,
    ),
    Method(
        "direct-logit-attribution",
        "what a head's real output adds to the objective directly",
        heads="circuits.direct:direct_logit_attribution",
        form="logits",
    ),
    Method(
        "value-support",
        "how strongly its values support the objective, in the model held linear",
        tokens="tokens.held_linear:value_support",
        kinds=_DECODERS,
        takes_mixers=False,
        form="logits",
    ),
    Method(
        "frozen-linear",
        "gradient x input in the model held linear",
        tokens="tokens.held_linear:frozen_linear",
        kinds=_ALL_KINDS,
        takes_mixers=False,
    ),
    Method(
        "attnlrp",
        "the same, through the attention patterns too",
        tokens="tokens.held_linear:attnlrp",
        sources="citations.by_tokens:attnlrp",
        kinds=_ALL_KINDS,
        takes_mixers=False,
    ),
    Method(
        "attention-rollout",
        "the rollout of half the heads' mean attention plus half the identity",
        tokens="tokens.attention:rollout",
        takes_mixers=False,
        needs_answer=False,
    ),
    Method(
        "gradient-norm",
        "the L1 norm of the gradient at its embedding",
        tokens="tokens.gradients:norm",
    ),
    Method(
        "gradient-x-input",
        "the gradient at its embedding times that embedding",
        tokens="tokens.gradients:times_input",
    ),
    Method(
        "integrated-gradients",
        "the L1 norm of its integrated gradients",
        tokens="tokens.gradients:integrated",
        options={"steps": 20},
    ),
    Method(
        "integrated-gradients-signed",
        "the sum of its integrated gradients",
        tokens="tokens.gradients:integrated_signed",
        options={"steps": 20},
    ),
    Method(
        "erasure",
        "the probability lost when attention cannot see it",
        tokens="tokens.erasure:hidden",
    ),
    Method(
        "erasure-zero",
        "the logit lost when its embedding is zero",
        tokens="tokens.erasure:zeroed",
    ),
    Method(
        "random",
        "a random number, as a control",
        tokens="tokens.control:random",
        needs_answer=False,
        options={"seed": 0},
    ),
    Method(
        "attribution-patching",
        "activation patching to first order: a gradient times the activation's change",
        heads="circuits.heads:attribution_patching",
        edges="circuits.edges:attribution_patching",
        ablations=ABLATIONS,
        needs_corrupted=True,
        options={"patching": "noising"},
    ),
    Method(
        "activation-patching",
        "the real change of the objective when it alone is patched",
        heads="circuits.heads:activation_patching",
        edges="circuits.patching:activation_patching",
        ablations=ABLATIONS,
        needs_corrupted=True,
        options={"patching": "noising"},
    ),
    Method(
        "secants",
        "its exact part of the gap between the clean run and the corrupted one",
        heads="circuits.heads:secants",
        edges="circuits.edges:secants",
        needs_corrupted=True,
    ),
    Method(
        "segmented-secants",
        "the secants, summed over segments of the path between the inputs",
        edges="circuits.edges:segmented_secants",
        kinds=_DECODERS,
        needs_corrupted=True,
        options={"steps": 2},
    ),
    Method(
        "eap-ig",
        "attribution patching with the gradient averaged along the path between the inputs",
        edges="circuits.edges:eap_ig",
        ablations=("counterfactual", "mean", "pooled-mean"),  # At zero, a norm has no gradient.
        kinds=_DECODERS,
        needs_corrupted=True,
        options={"steps": 5},
    ),
    Method(
        "routes",
        "its sender's share of the receiver's input by ALTI, which ignores the answer",
        edges="circuits.edges:routes",
        kinds=_DECODERS,
        needs_answer=False,
    ),
    Method(
        "removal",
        "the log-probability that a statement loses without it, measured where it matters",
        sources="citations.removal:by_trials",
        kinds=_DECODERS,
        takes_mixers=False,
        options={"trials": None},
    ),
    Method(
        "removal-direct",
        "an estimate of the same, from one pass",
        sources="citations.removal:by_estimate",
        kinds=_DECODERS,
        takes_mixers=False,
    ),
    Method(
        "delete",
        "the log-probability that a statement loses when it is deleted",
        sources="citations.removal:by_deleting",
        kinds=_DECODERS,
    ),
)


class Function(NamedTuple):
    """The models that a public function takes."""

    kinds: tuple[str, ...]
    takes_mixers: bool = True


FUNCTIONS = {
    "alti": Function(_SINGLE_STACKS),
    "alti_logit": Function(_ALL_KINDS),
    "alti_plus": Function(("decoder", "encoder-decoder")),
    "attribute": Function(_ALL_KINDS),
    "cite": Function(_DECODERS),
    "routes": Function(_SINGLE_STACKS),
    "compare": Function(_SINGLE_STACKS),
    "circuit": Function(_DECODERS, takes_mixers=False),
    "evaluate_circuit": Function(_DECODERS, takes_mixers=False),
    "graph": Function(_DECODERS, takes_mixers=False),
    "qk": Function(_DECODERS, takes_mixers=False),
}

# What `run` and the command line take besides the methods of `attribute`: other public functions.
_FUNCTIONS_AS_METHODS = {
    "alti-plus": Method(
        "alti-plus",
        "`al.alti_plus`",
        kinds=FUNCTIONS["alti_plus"].kinds,
        needs_answer=False,
        form="shares",
        chains_layers=True,
    ),
    "cite": Method("cite", "`al.cite`", kinds=FUNCTIONS["cite"].kinds),
}


def for_commands() -> dict[str, Method]:
    """Return what `run` and the command line take as their method, by name."""
    return methods("tokens") | _FUNCTIONS_AS_METHODS


def methods(unit: Unit) -> dict[str, Method]:
    """Return the methods that score a unit, by name."""
    return {method.name: method for method in METHODS if method.scores(unit)}


def find(name: object, unit: Unit) -> Method:
    """Return the method of this name for a unit, or refuse and list those that there are."""
    known = methods(unit)
    return known[check_choice("method", name, known)]


def unread_option(name: str) -> AltiError:
    """Return the error for an option that the chosen method does not read."""
    readers = " or ".join(method.name for method in METHODS if name in method.options)
    return AltiError(
        f"{option(name)} is for the method {readers}. Leave it out, or choose that method."
    )
