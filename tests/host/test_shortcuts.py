"""The work that circuits and patching leave out changes no number, and leaves no trace."""

import random
import threading
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from naive_circuits import naive_run
from tiny import close
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import alti_lens as al
from alti_lens.host.adapters import adapt
from alti_lens.host.interventions import split_run
from alti_lens.host.interventions.shortcuts import Shortcuts
from alti_lens.trace.graph import Graph

GRAPH = Graph(layers=tiny.LAYERS, heads=4)
EDGES = [(GRAPH.senders[s], GRAPH.receivers[r]) for s, r in GRAPH.edges.nonzero().tolist()]
CLEAN = tiny.ids(7).tolist()
CORRUPTED = [*CLEAN[:3], 9, 10, *CLEAN[5:]]
# Two rows of unequal length, whose changes begin at different positions.
CLEANS, CORRUPTEDS = [CLEAN, CLEAN[2:]], [CORRUPTED, CORRUPTED[2:]]
SPANS = {"first": 0, "second": 1, "changed": [3, 4]}
# One head of the first two layers is reached, one only sends, and one only receives.
SPARSE = [
    *("embed->L0H1.v", "L0H1->L1H2.k", "L0H1->L1H3.v", "L0H2->L1H2.q", "embed->L1H0.q"),
    *("L1H2->MLP2", "L1H1->MLP2", "L1H3->logits", "MLP2->logits", "MLP0->logits"),
]


def without_shortcuts():
    return patch.object(Shortcuts, "are_sound", False)


def difference(logits):
    return logits[5] - logits[6]


@pytest.fixture(scope="module")
def llama():
    return tiny.hugging_face("llama").requires_grad_(False)


def naive_value(model, edges, ablate="counterfactual"):
    ablated = naive_run(model, CORRUPTED)[1]
    if ablate == "zero":
        ablated = {name: 0 * output for name, output in ablated.items()}
    return difference(naive_run(model, CLEAN, set(edges), ablated)[0])[None]


def naive_patching(model, clean, corrupted):
    """Each head's and each token's loss, from one whole pass of a Llama for each."""

    def lost(module, part):
        seen = []

        def replace(_, inputs):
            if not seen:
                return seen.append(inputs[0])
            patched = inputs[0].clone()
            patched[part] = seen[0][part]
            return (patched, *inputs[1:])

        with module.register_forward_pre_hook(replace):
            tiny.logits(model, corrupted)
            patched = difference(tiny.logits(model, clean)[-1])
        return float(difference(tiny.logits(model, clean)[-1]) - patched)

    blocks = model.model.layers
    heads = [
        [lost(block.self_attn.o_proj, (..., slice(8 * h, 8 * h + 8))) for h in range(4)]
        for block in blocks
    ]
    return torch.tensor(heads), torch.tensor([lost(blocks[0], (0, k)) for k in range(len(clean))])


def patched(model, *pair, **options):
    both = al.compare(model, *pair, 5, 6, methods=["activation_patching"], **options)
    return both.head_scores[0], both.token_scores[0]


@settings(max_examples=8)
@given(seed=st.integers(0, 999), count=st.integers(10, 90))
@pytest.mark.parametrize("ablate", ["counterfactual", "zero"])
def test_a_sparse_circuit_has_the_naive_value(llama, ablate, seed, count):
    edges = random.Random(seed).sample(EDGES, count)
    test = al.evaluate_circuit(llama, edges, CLEAN, CORRUPTED, 5, 6, ablate=ablate)
    close(test.values, naive_value(llama, edges, ablate), 1e-4)


@tiny.every(tiny.DECODERS)
def test_a_sparse_circuit_has_the_value_of_a_run_of_every_node(make, family):
    model = make(family)
    edges = [edge for edge in SPARSE if family != "attn_only" or "MLP" not in edge]
    quick = al.evaluate_circuit(model, edges, CLEANS, CORRUPTEDS, 5, 6)
    with without_shortcuts():
        slow = al.evaluate_circuit(model, edges, CLEANS, CORRUPTEDS, 5, 6)
    close(quick.values, slow.values, 1e-4)


def test_inputs_that_are_made_a_few_tokens_at_a_time_are_the_same(llama):
    edges = torch.rand(*GRAPH.edges.shape, 7, generator=torch.Generator().manual_seed(0)) < 0.5
    task = [CLEAN, CORRUPTED], [CORRUPTED, CLEAN], [5, 7], [6, 8]
    at_once = al.evaluate_circuit(llama, edges, *task)
    with patch.object(split_run, "_CPU_TOKENS", 3):
        close(al.evaluate_circuit(llama, edges, *task).values, at_once.values)


@settings(max_examples=4)
@given(changed=st.sets(st.integers(0, 6), min_size=1), batch_tokens=st.sampled_from([7, 21, None]))
def test_patching_in_batches_is_patching_one_by_one(llama, changed, batch_tokens):
    corrupted = [id + 1 if k in changed else id for k, id in enumerate(CLEAN)]
    scores = patched(llama, CLEAN, corrupted, batch_tokens=batch_tokens)
    for ours, naive in zip(scores, naive_patching(llama, CLEAN, corrupted), strict=True):
        close(ours, naive, 1e-4)


@tiny.every(tiny.DECODERS, tiny.ENCODERS)
def test_patches_have_the_scores_of_whole_passes(make, family):
    model = make(family)
    quick = patched(model, CLEANS, CORRUPTEDS, spans=SPANS, pos=[5, 4])
    with without_shortcuts():
        slow = patched(model, CLEANS, CORRUPTEDS, spans=SPANS, pos=[5, 4])
    close(torch.cat([quick[0].flatten(), quick[1]]), torch.cat([slow[0].flatten(), slow[1]]), 1e-4)


@pytest.mark.parametrize("make", [tiny.hugging_face, *tiny.HOSTS])
@pytest.mark.parametrize("at", ["hook_resid_pre", "hook_resid_post", "mlp.hook_pre"])
def test_a_trace_up_to_a_place_has_the_scores_of_whole_passes(make, at):
    model = make("llama")
    how = dict(method="activation-patching", edges=[], metric=torch.sum, at=f"blocks.1.{at}")
    quick = al.circuit(model, CLEAN, CORRUPTED, **how)
    with without_shortcuts():
        close(quick.by_position, al.circuit(model, CLEAN, CORRUPTED, **how).by_position, 1e-4)


def test_in_half_precision_a_patch_after_the_prediction_costs_nothing():
    model = tiny.hugging_face("llama").bfloat16()
    heads, _ = patched(model, CLEAN, CORRUPTED, pos=2)
    assert not heads.any()


def test_a_head_runs_if_a_hook_carries_its_output_into_the_circuit():
    model = tiny.hugging_face("gpt2")
    model.transformer.h[1].attn.c_proj.register_forward_pre_hook(lambda _, z: z[0].roll(8, -1))
    test = al.evaluate_circuit(model, ["embed->L1H0.v", "L1H1->logits"], CLEAN, CORRUPTED, 5, 6)
    assert (test.values - test.empty).abs() > 1e-3


def test_in_half_precision_ablating_an_edge_that_carries_no_change_leaves_everything():
    model, edges = tiny.hugging_face("llama").bfloat16(), ["L0H0->L1H0.k"]
    with torch.no_grad():
        model.model.layers[0].self_attn.o_proj.weight[:, :8] = 0
    test = al.evaluate_circuit(model, edges, CLEANS, CORRUPTEDS, 5, 6, invert=True)
    close(test.faithfulness, [1.0])


class Remembering(nn.Module):
    """An MLP that adds what the MLP of an earlier layer read."""

    def __init__(self, inner, inputs):
        super().__init__()
        self.inner, self.inputs = inner, inputs

    def forward(self, x):
        self.inputs.append(x)
        earlier = self.inputs[-2] if self.inner.layer == 2 else 0
        return self.inner(x + earlier)


def test_no_block_is_skipped_if_the_users_own_code_is_in_one():
    model, inputs = tiny.hugging_face("llama").requires_grad_(False), []
    for layer, block in enumerate(model.model.layers):
        block.mlp.layer = layer
        block.mlp = Remembering(block.mlp, inputs)
    close(patched(model, CLEAN, CORRUPTED)[0], naive_patching(model, CLEAN, CORRUPTED)[0], 1e-4)


def test_an_activation_with_a_setting_for_each_neuron_has_a_secant():
    class ScaledGELU(nn.Module):
        def __init__(self):
            super().__init__()
            self.scales = nn.Parameter(torch.linspace(0.5, 2, 40))

        def forward(self, x):
            return nn.functional.gelu(x * self.scales)

    model = tiny.hugging_face("llama")
    model.model.layers[1].mlp.act_fn = ScaledGELU()
    found = al.circuit(model, CLEAN, CORRUPTED, 5, 6)
    close(found.scores[0].sum(), found.gap, 1e-4)


@pytest.mark.parametrize("make", [tiny.hugging_face, *[tiny.bridge] * tiny.HAS_BRIDGE])
@pytest.mark.parametrize(
    "call",
    [
        lambda model: al.evaluate_circuit(model, SPARSE, CLEANS, CORRUPTEDS, 5, 6),
        lambda model: patched(model, CLEAN, CORRUPTED),
    ],
    ids=["circuit", "patching"],
)
def test_the_shortcuts_save_products(make, call):
    model = make("llama")
    call(model)  # The first call also finds the model's wiring.
    with FlopCounterMode(display=False) as quick:
        call(model)
    with without_shortcuts(), FlopCounterMode(display=False) as slow:
        call(model)
    assert quick.get_total_flops() < 0.7 * slow.get_total_flops()


@contextmanager
def skipping_all_blocks(model):
    shortcuts = Shortcuts(adapt(model, None))
    with shortcuts.watching():
        tiny.logits(model, CLEAN)
    with shortcuts.without_blocks(range(tiny.LAYERS)):
        yield


def test_a_failed_pass_leaves_the_model_as_it_was(llama):
    with pytest.raises(ZeroDivisionError), skipping_all_blocks(llama):
        raise ZeroDivisionError
    assert not any("forward" in vars(module) for module in llama.modules())


def test_another_threads_pass_skips_nothing(llama):
    logits = []
    with skipping_all_blocks(llama):
        thread = threading.Thread(target=lambda: logits.append(tiny.logits(llama, CLEAN)))
        thread.start()
        thread.join()
    assert logits[0].equal(tiny.logits(llama, CLEAN))
