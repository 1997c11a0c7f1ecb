"""Print the cost of an explanation in sdpa forward passes:  python benchmarks/run.py [PART ...]

Every figure is the median, over rounds, of a ratio of two times from the same round, so the
machine's drift cancels. The parts are speed, cite, mixers, memory, startup, views and runs; by
default all.
"""

import argparse
import os
import platform
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from functools import lru_cache, partial
from importlib.metadata import version
from pathlib import Path

import pandas
import psutil
import torch
import transformers

import alti_lens as al

GPT2, BERT, T5 = "gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA = {
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
SHAPES = {
    "1B": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
_CALLED = {
    "rollout": 'alti, keep="rollout"',
    "answer": "forward, with logits only at an answer",
    "cite": 'cite, method="removal-direct"',
}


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


def ratios(forward, calls, device, budget):
    forward = torch.no_grad()(forward)
    once = sum(seconds(call, device) for call in (forward, *calls.values()))  # Also warms up.
    rounds = []
    for _ in range(max(3, min(25, int(budget / once)))):
        order = random.sample(["forward", *calls], len(calls) + 1)
        rounds.append({name: seconds(calls.get(name, forward), device) for name in order})
    costs = {name: statistics.median(r[name] / r["forward"] for r in rounds) for name in calls}
    return statistics.median(r["forward"] for r in rounds), costs


def on_torch_path(call):
    def run():
        os.environ["ALTI_LENS_KERNEL"] = "torch"
        try:
            call()
        finally:
            del os.environ["ALTI_LENS_KERNEL"]

    return run


def gradient_times_input(model, tokens, pos=-1):
    """With no gradient for the weights, and a decoder's logits only where they are read."""
    embedded = model.get_input_embeddings()(tokens[None]).detach().requires_grad_()
    options = {"logits_to_keep": 1, "use_cache": False} if pos == -1 else {}
    logits = model(inputs_embeds=embedded, **options).logits[0, pos]
    return (torch.autograd.grad(logits[389] - logits[318], embedded)[0] * embedded).sum(-1)


def plain(name, device, cls=transformers.AutoModelForCausalLM):
    """The model at its fastest: no wrapper, and sdpa attention."""
    if name in SHAPES:
        config = transformers.LlamaConfig(**SHAPES[name], **LLAMA)
        with torch.device(device):
            model = cls.from_config(
                config, dtype=torch.float32 if device == "cpu" else torch.bfloat16
            )
    else:
        model = cls.from_pretrained(name, dtype=torch.float32).to(device)
    for weight in model.parameters():  # Mapped from a file, they can be misaligned and slow.
        weight.data = weight.data.clone()
    return model.eval().requires_grad_(False)


def single(model, length, device, pos=-1, loaded=None):
    t = ids(length, device)
    options = {"use_cache": False} if pos == -1 else {}
    calls = {
        "alti": lambda: al.alti(model, t),
        "alti_logit": lambda: al.alti_logit(model, t, 389, 318, pos=pos),
    }
    if length <= 1024:
        calls["alti, torch path"] = on_torch_path(calls["alti"])
    if length <= 1024 or device != "cpu":
        calls["gradient x input"] = lambda: gradient_times_input(model, t, pos)
    if loaded:
        calls["alti_logit, from al.load"] = lambda: al.alti_logit(loaded(), t, 389, 318, pos=pos)
    return lambda: model(t[None], **options), calls


def prompts(model, device):
    """The forward passes get the same sorted batches, already padded."""
    rows = [ids(6 + k % 12, device).roll(k) for k in range(256)]
    waiting, batches = sorted(rows, key=len, reverse=True), []
    while waiting:
        count = 1024 // len(waiting[0])
        batches.append(torch.nn.utils.rnn.pad_sequence(waiting[:count], batch_first=True))
        waiting = waiting[count:]
    calls = {
        "alti": lambda: al.alti(model, rows, progress=False),
        "alti_logit": lambda: al.alti_logit(model, rows, 389, 318, progress=False),
    }
    return lambda: [model(batch, use_cache=False).logits.shape for batch in batches], calls


def translation(model, device):
    t = ids(64, device)
    calls = {"alti": lambda: al.alti_plus(model, t, t)}
    return lambda: model(t[None], decoder_input_ids=t[None], use_cache=False), calls


def cases(device):
    """Each case's name, and a function that prepares it."""
    model = lru_cache(maxsize=1)(lambda *arguments: plain(arguments[0], device, *arguments[1:]))
    loaded = lru_cache(maxsize=1)(partial(al.load, device=device))
    on_cpu = device == "cpu"
    table = [
        ("GPT-2", (GPT2,), (16, 32, 64, 128, 512, 1024), -1),
        ("BERT-base", (BERT, transformers.AutoModelForMaskedLM), (128, 512), 3),
        ("SmolLM2-135M", (SMOL,), (128, 1024, 4096), -1),
        ("Llama 1B shape", ("1B",), (128,) if on_cpu else (1024, 4096), -1),
        ("Llama 8B shape", ("8B",), () if on_cpu else (1024, 4096), -1),
    ]
    for title, made, lengths, pos in table:
        for n in lengths:
            other = partial(loaded, made[0]) if made[0] not in SHAPES else None
            yield (
                f"{title}, {n:,} tokens",
                lambda made=made, n=n, pos=pos, other=other: single(
                    model(*made), n, device, pos, other
                ),
            )
    yield "GPT-2, 256 prompts of 6 to 17", lambda: prompts(model(GPT2), device)
    seq2seq = transformers.AutoModelForSeq2SeqLM
    yield "T5-small, 64 + 64, `alti_plus`", lambda: translation(model(T5, seq2seq), device)


def speed(options):
    columns = [
        "alti",
        "alti_logit",
        "alti_logit, from al.load",
        "alti, torch path",
        "gradient x input",
    ]
    header("case", "forward, ms", *columns)
    for name, prepare in cases(options.device):
        if re.search(options.only, name):
            forward, calls = prepare()
            calls = {k: v for k, v in calls.items() if k in columns[: 2 if options.quick else None]}
            unit, costs = ratios(forward, calls, options.device, 8 if options.quick else 30)
            row(
                name,
                f"{unit * 1e3:,.0f}",
                *(f"{costs[c]:.2f}" if c in costs else "" for c in columns),
            )
            del forward, calls


def retrieval(model, context, answer, reasons=False):
    """A forward pass with logits only at the answer, and `cite`, on about these many tokens."""
    sentence = "The room {} holds some old maps and a brass lamp.".format
    prompt, said = (" ".join(map(sentence, range(100, 100 + n // 15))) for n in (context, answer))
    said = f"<think>{said}</think> {sentence(101)}" if reasons else said
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    tokens = tokenizer(f"{prompt} {said}", return_tensors="pt").input_ids.to(model.device)
    kept = tokens.shape[1] - len(tokenizer(prompt).input_ids) + 1
    calls = {
        method: partial(al.cite, model, prompt, f" {said}", method=method, progress=False)
        for method in ("removal-direct", "removal")
    }
    return lambda: model(tokens, logits_to_keep=kept, use_cache=False), calls


def cite(options):
    model = plain(SMOL, options.device)
    header("SmolLM2-135M, context + answer", "forward, ms", "removal-direct", "removal")
    lengths = [(1020, 30), *((330, n) for n in (15, 120, 330, 1500)), (60, 600), (60, 15), (30, 15)]
    table = {"{:,} + {:,}".format(*pair): retrieval(model, *pair) for pair in lengths}
    for length in (1500, 4000):
        table[f"330 + {length:,} of reasoning"] = retrieval(model, 330, length, reasons=True)
    for name, (forward, calls) in table.items():
        if re.search(options.only, name):
            unit, costs = ratios(forward, calls, options.device, 15 if options.quick else 75)
            row(name, f"{unit * 1e3:,.0f}", *(f"{cost:.2f}" for cost in costs.values()))


def mixers(options):
    """A block of Qwen3.5-0.8B's shape: three delta nets and a gated attention."""
    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
    config = transformers.Qwen3_5TextConfig(vocab_size=20000, **sizes, **heads)
    model = transformers.AutoModelForCausalLM.from_config(config).to(options.device).eval()
    header("Qwen3.5-0.8B shape, 4 layers", "forward, ms", "alti_logit")
    for length in (16, 64, 128):
        forward, calls = single(model, length, options.device)
        unit, costs = ratios(forward, {"it": calls["alti_logit"]}, options.device, 5)
        row(f"{length} tokens", f"{unit * 1e3:,.0f}", f"{costs['it']:.1f}")


def memory(options):
    if options.device == "cuda":
        model = plain("8B", "cuda")
        torch.cuda.reset_peak_memory_stats()
        al.alti_logit(model, ids(32768), 389, 318)
        return print(
            f"Llama 8B shape, 32,768 tokens: {torch.cuda.max_memory_reserved() / 1e9:.0f} GB"
        )
    header("case", "call", "peak of the process, MB")
    for name, length, calls in (
        (GPT2, 1024, ("forward", "alti", "rollout", "alti_logit")),
        (SMOL, 4096, ("forward", "alti_logit", "alti_plus", "answer", "cite")),
    ):
        for call in calls:
            shown = _CALLED.get(call, call)
            row(f"{name}, {length:,} tokens", shown, child("peak", name, length, call))
    print(f"\nGPT-2, growth from call 100 to call 1,100 at 16 tokens: {child('growth')} MB")


def startup(options):
    print(f"Importing llvmlite and compiling the kernel, once a process: {child('compile')} s")


def views(options):
    model, t = al.load(GPT2, device="cpu"), ids(1024)
    header("GPT-2, 1,024 tokens", "time to draw / time to explain", "HTML, MB")
    for name, call in (("alti", al.alti), ("alti_logit", al.alti_logit)):
        draw = partial(call(model, t).to_html, interactive=True)
        _, costs = ratios(lambda c=call: c(model, t), {"draw": draw}, "cpu", 0)
        row(name, f"{costs['draw']:.2f}", f"{len(draw().encode()) / 1e6:.2f}")


def runs(options):
    from alti_lens.evals.datasets import locate

    paths = locate(options.blimp, ["blimp"])
    columns = {"prefix": "text", "word_good": "answer", "word_bad": "incorrect"}
    frame = pandas.concat(pandas.read_csv(path, keep_default_na=False) for path in paths)
    frame = frame[[f"one_prefix_{name}" for name in columns]].set_axis(columns.values(), axis=1)
    model = al.load(GPT2, device="cpu")
    # The first token of each word, as in the paper, so that every timed row is explained.
    for role in ("answer", "incorrect"):
        frame[role] = [model.to_str_tokens(f" {w}", prepend_bos=False)[0] for w in frame[role]]
    frame = frame[frame.answer != frame.incorrect].sample(5000, random_state=0)
    del model
    header("BLiMP rows", "seconds", "peak, MB", "rows a second", "times a loop of 23 passes a row")
    with tempfile.TemporaryDirectory() as folder:
        for count in (500, 5000):
            frame[:count].to_parquet(path := Path(folder, f"{count}.parquet"), index=False)
            row(f"{count:,}", child("run", GPT2, count, path))


def timed_run(model, count, path):
    texts = pandas.read_parquet(path).text[:50]
    rows = [model.to_tokens(text, prepend_bos=False) for text in texts]
    loop = torch.no_grad()(lambda: [model(tokens).shape for tokens in rows])
    loop()
    before = seconds(loop, "cpu")
    took = seconds(lambda: al.run(model, path, f"{path}.out", prepend_bos=False), "cpu")
    one_pass = (before + seconds(loop, "cpu")) / 2 / len(rows)
    assert pandas.read_parquet(f"{path}.out").error.isna().all()
    print(f"{took:.1f} | {peak()} | {count / took:.0f} | {23 * one_pass * count / took:.0f}")


def peak():
    kilobytes = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return f"{int(kilobytes) * 1024 / 1e6:,.0f}"


def child(*arguments):
    """A fresh process, since a peak never comes down."""
    command = [sys.executable, __file__, "--child", *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def as_child(task, name=GPT2, length=16, call=None):
    model = al.load(name, device="cpu") if task == "run" else plain(name, "cpu")
    tokens = ids(int(length))
    Path("/proc/self/clear_refs").write_text("5")  # Forget the peak of loading. Linux only.
    if task == "run":
        timed_run(model, int(length), call)
    elif task == "compile":
        from alti_lens.kernels import cpu

        print(f"{seconds(lambda: cpu.kernel(12, False, False), 'cpu'):.2f}")
    elif task == "growth":
        sizes = []
        for count in (50, 500):
            for _ in range(count):
                al.alti(model, tokens), al.alti_logit(model, tokens, 389)
            sizes.append(psutil.Process().memory_info().rss)
        print(f"{(sizes[1] - sizes[0]) / 1e6:.1f}")
    elif call in ("answer", "cite"):
        forward, calls = retrieval(model, int(length) - 30, 30)
        (torch.no_grad()(forward) if call == "answer" else calls["removal-direct"])()
        print(peak())
    else:
        {
            "forward": torch.no_grad()(lambda: model(tokens[None], use_cache=False)),
            "alti_plus": lambda: al.alti_plus(model, tokens[:-32], tokens[-32:]),
            "alti": lambda: al.alti(model, tokens),
            "rollout": lambda: al.alti(model, tokens, keep="rollout"),
            "alti_logit": lambda: al.alti_logit(model, tokens, 389, 318),
        }[call]()
        print(peak())


def header(*cells):
    row(*cells)
    print("|---" * len(cells) + "|")


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def main():
    parts = {part.__name__: part for part in (speed, cite, mixers, memory, startup, views, runs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument(
        "--device", default="cpu", choices=["cpu", "cuda", "mps"], help="for speed and memory"
    )
    parser.add_argument("--only", default="", help="only the timed cases whose name matches this")
    parser.add_argument("--quick", action="store_true", help="fewer rounds, and no other methods")
    parser.add_argument("--blimp", metavar="PATH", help="for runs (default: download it)")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return as_child(*options.child)
    if unknown := set(options.parts) - set(parts):
        parser.error(f"{unknown.pop()} is not one of {', '.join(parts)}")
    libraries = ", ".join(
        f"{name} {version(name)}" for name in ("torch", "transformers", "transformer-lens")
    )
    print(f"{options.device}, {platform.machine()}, {torch.get_num_threads()} threads, {libraries}")
    for name in options.parts or parts:
        print()
        parts[name](options)


if __name__ == "__main__":
    main()
