"""What the benchmarks share: the models, the clock and the tables."""

import random
import re
import statistics
import time

import torch
import transformers

GPT2 = "gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA = {
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
# Each makes the config of a model with random weights.
SHAPES = {
    "8B": lambda: transformers.LlamaConfig(
        hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, **LLAMA
    ),
    "Gemma": lambda: transformers.Gemma3TextConfig(
        vocab_size=262144,
        hidden_size=1152,
        intermediate_size=6912,
        num_hidden_layers=6,
        num_attention_heads=4,
        num_key_value_heads=1,
        sliding_window=512,
    ),
    # Three delta nets and a gated attention.
    "Qwen": lambda: transformers.Qwen3_5TextConfig(
        vocab_size=20000,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
    ),
}
LAST = {"logits_to_keep": 1, "use_cache": False}


def ids(length, device="cpu"):
    return torch.randint(
        1000, 20000, (length,), generator=torch.Generator().manual_seed(length)
    ).to(device)


def seconds(call, device):
    wait = getattr(torch, device).synchronize
    wait()
    start = time.perf_counter()
    call()
    wait()
    return time.perf_counter() - start


def ratios(forward, calls, options, is_warm=False):
    """Return the time of `forward`, and each call's time over that, from interleaved rounds."""
    timed_calls = {"forward": torch.no_grad()(forward), **calls}
    for name in ["forward"] if is_warm else timed_calls:
        timed_calls[name]()
    rounds, end = [], time.perf_counter() + (4 if options.quick else 30)
    while len(rounds) < 3 or (len(rounds) < 25 and time.perf_counter() < end):
        order = random.sample([*timed_calls], len(timed_calls))
        rounds.append({name: seconds(timed_calls[name], options.device) for name in order})
    costs = {name: statistics.median(r[name] / r["forward"] for r in rounds) for name in calls}
    return statistics.median(r["forward"] for r in rounds), costs


def plain(name, device, cls=transformers.AutoModelForCausalLM):
    """The model at its fastest: no wrapper, and sdpa attention."""
    if name in SHAPES:
        torch.manual_seed(0)
        config = SHAPES[name]()
        with torch.device(device):
            model = cls.from_config(
                config, dtype=torch.float32 if device == "cpu" else torch.bfloat16
            )
    else:
        model = cls.from_pretrained(name, dtype=torch.float32).to(device)
    for weight in model.parameters():  # Mapped from a file, they can be misaligned and slow.
        weight.data = weight.data.clone()
    return model.eval().requires_grad_(False)


def timed(options, name, prepare):
    """Print a case's row. `prepare` gives its forward pass and its calls."""
    if re.search(options.only, name):
        unit, costs = ratios(*prepare(), options)
        row(name, f"{unit * 1e3:,.0f}", *(f"{cost:.2f}" for cost in costs.values()))


def header(*cells):
    row(*cells)
    print("|---" * len(cells) + "|")


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)
