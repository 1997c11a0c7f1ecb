"""Print the cost of an explanation in plain forward passes:  python benchmarks/run.py [PART ...]

Every figure is the median, over rounds, of a ratio of two times from the same round, so the
machine's drift cancels. The parts are speed, memory, startup, views and runs; by default all.
"""

import argparse
import os
import platform
import random
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import pandas
import psutil
import torch

import alti_lens as al

GPT2, BERT, T5 = "gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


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
    found = {name: statistics.median(r[name] / r["forward"] for r in rounds) for name in calls}
    return statistics.median(r["forward"] for r in rounds), found


def on_torch_path(call):
    def run():
        os.environ["ALTI_LENS_KERNEL"] = "torch"
        try:
            call()
        finally:
            del os.environ["ALTI_LENS_KERNEL"]

    return run


def gradient_times_input(model, tokens):
    kept = []
    with model.hooks([("blocks.0.hook_resid_pre", lambda stream, hook: kept.append(stream))]):
        logits = model(tokens[None])[0, -1]
    return (torch.autograd.grad(logits[389] - logits[318], kept[0])[0] * kept[0]).sum(-1)


@torch.no_grad()
def dense(model, tokens):
    """The papers' form, which builds [head, dest, src, d_model]."""
    cache = model.run_with_cache(tokens[None])[1]
    for layer, block in enumerate(model.blocks):
        x, y, pattern, value = (
            cache[f"blocks.{layer}.{name}"][0]
            for name in ("hook_resid_pre", "hook_resid_mid", "attn.hook_pattern", "attn.hook_v")
        )
        sent = value.transpose(0, 1) @ block.attn.W_O
        parts = (pattern[..., None] * sent[:, None]).sum(0)
        parts.diagonal().add_(x.T)
        (y.abs().sum(-1)[:, None] - (y[:, None] - parts).abs().sum(-1)).clamp(min=0)


def cases(device):
    model = al.load(GPT2, device=device)
    for length in (16, 32, 64, 128, 512, 1024):
        t = ids(length, device)
        calls = {
            "alti": lambda t=t: al.alti(model, t),
            "alti_logit": lambda t=t: al.alti_logit(model, t, 389, 318),
            "alti, torch path": on_torch_path(lambda t=t: al.alti(model, t)),
            "run_with_cache": torch.no_grad()(lambda t=t: model.run_with_cache(t[None])),
            "gradient x input": lambda t=t: gradient_times_input(model, t),
        }
        if length <= 128:
            calls["dense"] = lambda t=t: dense(model, t)
        yield f"GPT-2, {length:,} tokens", lambda t=t: model(t[None]), calls

    # The forward passes get the same sorted batches, already padded.
    prompts = [ids(6 + k % 12, device).roll(k) for k in range(256)]
    waiting, batches = sorted(prompts, key=len, reverse=True), []
    while waiting:
        count = 1024 // len(waiting[0])
        batches.append(torch.nn.utils.rnn.pad_sequence(waiting[:count], batch_first=True))
        waiting = waiting[count:]
    calls = {
        "alti": lambda: al.alti(model, prompts, progress=False),
        "alti_logit": lambda: al.alti_logit(model, prompts, 389, 318, progress=False),
    }
    yield "GPT-2, 256 prompts of 6 to 17", lambda: [model(b).shape for b in batches], calls

    bert = al.load(BERT, device=device)
    for length in (128, 512):
        t = ids(length, device)
        calls = {
            "alti": lambda t=t: al.alti(bert, t),
            "alti_logit": lambda t=t: al.alti_logit(bert, t, 2024, 2003, pos=3),
        }
        yield f"BERT-base, {length} tokens", lambda t=t: bert(t[None]), calls

    t5, t = al.load(T5, device=device), ids(64, device)
    calls = {"alti": lambda: al.alti_plus(t5, t, t)}
    yield "T5-small, 64 + 64, `alti_plus`", lambda: t5(t[None], decoder_input_ids=t[None]), calls


def speed(options):
    columns = [
        "alti",
        "alti_logit",
        "alti, torch path",
        "run_with_cache",
        "gradient x input",
        "dense",
    ]
    header("case", "forward, ms", *columns)
    for name, forward, calls in cases(options.device):
        if options.only in name:
            calls = {k: v for k, v in calls.items() if k in columns[: 2 if options.quick else None]}
            unit, found = ratios(forward, calls, options.device, 8 if options.quick else 30)
            row(
                name,
                f"{unit * 1e3:,.0f}",
                *(f"{found[c]:.2f}" if c in found else "" for c in columns),
            )


def memory(options):
    header("case", "call", "peak of the process, MB")
    for name, length, calls in (
        (GPT2, 1024, ("forward", "alti", "rollout", "alti_logit")),
        (SMOL, 4096, ("alti_logit",)),
    ):
        for call in calls:
            shown = 'alti, keep="rollout"' if call == "rollout" else call
            row(f"{name}, {length:,} tokens", shown, child("peak", name, length, call))
    print(f"\nGPT-2, growth from call 100 to call 1,100 at 16 tokens: {child('growth')} MB")


def startup(options):
    print(f"Importing llvmlite and compiling the kernel, once a process: {child('compile')} s")


def views(options):
    model, t = al.load(GPT2, device="cpu"), ids(1024)
    header("GPT-2, 1,024 tokens", "time to draw / time to explain", "HTML, MB")
    for name, call in (("alti", al.alti), ("alti_logit", al.alti_logit)):
        result = call(model, t)
        _, found = ratios(lambda c=call: c(model, t), {"draw": result.to_html}, "cpu", 0)
        row(name, f"{found['draw']:.2f}", f"{len(result.to_html().encode()) / 1e6:.2f}")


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
    model, tokens = al.load(name, device="cpu"), ids(int(length))
    Path("/proc/self/clear_refs").write_text("5")  # Forget the peak of loading. Linux only.
    if task == "run":
        timed_run(model, int(length), call)
    elif task == "compile":
        from alti_lens.kernels import llvm

        print(f"{seconds(lambda: llvm.kernel(12, False), 'cpu'):.2f}")
    elif task == "growth":
        sizes = []
        for count in (50, 500):
            for _ in range(count):
                al.alti(model, tokens), al.alti_logit(model, tokens, 389)
            sizes.append(psutil.Process().memory_info().rss)
        print(f"{(sizes[1] - sizes[0]) / 1e6:.1f}")
    else:
        {
            "forward": torch.no_grad()(lambda: model(tokens[None])),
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
    parts = {"speed": speed, "memory": memory, "startup": startup, "views": views, "runs": runs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda", "mps"], help="for speed")
    parser.add_argument("--only", default="", help="only the speed cases with this in their name")
    parser.add_argument("--quick", action="store_true", help="fewer rounds, and no other methods")
    parser.add_argument("--blimp", metavar="PATH", help="for runs (default: download it)")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return as_child(*options.child)
    if unknown := set(options.parts) - set(parts):
        parser.error(f"{unknown.pop()} is not one of {', '.join(parts)}")
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformer-lens"))
    print(
        f"{options.device}, {platform.machine()}, {torch.get_num_threads()} threads, "
        f"float32, {libraries}"
    )
    for name in options.parts or parts:
        print()
        parts[name](options)


if __name__ == "__main__":
    main()
