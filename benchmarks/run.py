"""Print the cost of an explanation in forward passes:  python benchmarks/run.py [PART ...]

A pass is the plain model's with sdpa attention. It makes only the last logits, and no key-value
cache. Every figure is the median, over rounds, of a ratio of two times from the same round, so the
machine's drift cancels. The parts are functions, methods, shapes, cite, kernels, memory, startup
and runs; by default all.
"""

import argparse
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
from functools import lru_cache, partial
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

import pandas
import psutil
import torch
import transformers
from functions import functions, methods
from timing import GPT2, LAST, SMOL, header, ids, plain, row, seconds, timed

import alti_lens as al
from alti_lens.evals import scenes
from alti_lens.text.chats import user_message

SEEING = "HuggingFaceTB/SmolVLM-256M-Instruct"
# MKL asks these functions whose processor it runs on, and takes slower code on AMD's.
QUICK_MKL = """
int mkl_serv_intel_cpu_true(void) { return 1; }
int mkl_serv_intel_cpu(void) { return 1; }
int mkl_serv_cpuiszen(void) { return 0; }
"""
ONE_PASS = """
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("gpt2")
ids = transformers.AutoTokenizer.from_pretrained("gpt2")("The keys to the cabinet").input_ids
with torch.no_grad():
    model(torch.tensor([ids]), logits_to_keep=1, use_cache=False)
"""
MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3)
"""
_CALLED = {
    "answer": "forward, with logits only at an answer",
    "cite": 'cite, method="removal-direct"',
}


def single(model, length, device):
    t = ids(length, device)
    calls = {
        "alti": partial(al.alti, model, t),
        "alti_logit": partial(al.alti_logit, model, t, 389, 318),
    }
    return lambda: model(t[None], **LAST), calls


def without_decay(model):
    """Make every scan remember everything, which is our kernel's worst case."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.fill_(-20)
    return model


def shapes(options):
    device = options.device
    table = [
        ("Gemma-3-1B's shape, 6 layers", partial(plain, "Gemma", device), (2048,)),
        ("Qwen3.5-0.8B's shape, 4 layers", partial(plain, "Qwen", device), (128, 512)),
        ("the same without decay", lambda: without_decay(plain("Qwen", device)), (128, 512)),
        ("Llama 8B's shape", partial(plain, "8B", device), () if device == "cpu" else (1024, 4096)),
    ]
    header("case", "forward, ms", "alti", "alti_logit")
    for title, make, lengths in table:
        model = lru_cache(make)
        for length in lengths:
            timed(
                options,
                f"{title}, {length:,} tokens",
                lambda m=model, n=length: single(m(), n, device),
            )
    timed(options, "SmolVLM-256M, one image", partial(on_image, device))


def on_image(device):
    """The pass runs the processor too, as the call does."""
    model, scene = al.load(SEEING, device=device), scenes.scene(0)
    chat, whole = [user_message(scene.question, [scene.image])], {"do_image_splitting": False}
    how = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}

    def forward():
        given = model.processor.apply_chat_template(
            chat, return_tensors="pt", processor_kwargs=dict(whole), **how
        )
        return model(**given.to(device), **LAST)

    calls = {"alti": al.alti, "alti_logit": al.alti_logit}
    return forward, {k: partial(f, model, chat, chat_options=whole) for k, f in calls.items()}


def kernels(options):
    """Give the time of a call with one kernel switched off, over its time with that kernel."""
    from alti_lens.equations import parts
    from alti_lens.kernels import cpu
    from alti_lens.kernels.cpu import sparse

    smol, qwen = plain(SMOL, "cpu"), plain("Qwen", "cpu")
    short, long = (partial(al.alti, smol, ids(length)) for length in (256, 1024))
    table = {
        "dense, SmolLM2 at 256 tokens": (short, patch.object(cpu, "kernel", lambda *_: None)),
        "sparse, at 1,024": (long, patch.object(sparse.SparseKernel, "suits", lambda *_: False)),
        "gated, Qwen's shape at 128": (
            partial(al.alti, qwen, ids(128)),
            patch.object(parts, "_fits_a_kernel", lambda _: False),
        ),
    }
    header("kernel", "call, ms", "without it")
    for name, (call, off) in table.items():
        timed(options, name, lambda c=call, o=off: (c, {"off": o(lambda *_: c())}))


def retrieval(model, context, answer):
    """A forward pass with logits only at the answer, and `cite`, on about these many tokens."""
    sentence = "The room {} holds some old maps and a brass lamp.".format
    prompt, said = (" ".join(map(sentence, range(100, 100 + n // 15))) for n in (context, answer))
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
    for pair in ((1020, 15), (330, 15), (330, 120), (60, 15)):
        timed(options, "{:,} + {:,}".format(*pair), partial(retrieval, model, *pair))


def memory(options):
    if options.device == "cuda":
        model = plain("8B", "cuda")
        torch.cuda.reset_peak_memory_stats()
        al.alti_logit(model, ids(32768), 389, 318)
        return print(
            f"Llama 8B shape, 32,768 tokens: {torch.cuda.max_memory_reserved() / 1e9:.0f} GB"
        )
    header("case", "call", "peak of the process, MB")
    for call in ("forward", "alti_logit", "alti_plus", "attribute", "answer", "cite"):
        row(f"{SMOL}, 4,096 tokens", _CALLED.get(call, call), child("peak", SMOL, 4096, call))
    print(f"\nGPT-2, growth from call 100 to call 1,100 at 16 tokens: {child('growth')} MB")


def startup(options):
    """Set the README's first command beside a script that runs GPT-2 once."""

    def used(*arguments):
        # Through a small process, since a child's peak starts at its parent's size.
        launch = [sys.executable, "-c", MEASURE, sys.executable, *arguments]
        return [*map(float, subprocess.run(launch, check=True, capture_output=True).stdout.split())]

    command = ["explain", "The keys to the cabinet", "--answer", " are", "--incorrect", " is"]
    pairs = [(used("-c", ONE_PASS), used("-m", "alti_lens", *command)) for _ in range(5)]
    header("the README's first command", "one pass", "the command over that")
    for k, name in enumerate(("seconds", "peak, MB")):
        ratio = statistics.median(ours[k] / theirs[k] for theirs, ours in pairs)
        row(name, f"{statistics.median(theirs[k] for theirs, _ in pairs):,.1f}", f"{ratio:.2f}")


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
            "forward": torch.no_grad()(lambda: model(tokens[None], **LAST)),
            "alti_plus": lambda: al.alti_plus(model, tokens[:-32], tokens[-32:]),
            "attribute": lambda: al.attribute(model, tokens, 389, 318),
            "alti_logit": lambda: al.alti_logit(model, tokens, 389, 318),
        }[call]()
        print(peak())


def is_amd():
    listing = Path("/proc/cpuinfo")
    return listing.exists() and "AuthenticAMD" in listing.read_text()


def with_quick_mkl():
    """Run this script again with MKL's quick code on, which must be switched at the start."""
    if not shutil.which("cc"):
        sys.exit("On AMD the ratios would flatter us. Install a C compiler, so that they do not.")
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder, "quick_mkl.so"))
        build = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
        subprocess.run(build, input=QUICK_MKL, text=True, check=True)
        preloaded = f"{library} {os.environ.get('LD_PRELOAD', '')}".strip()
        return subprocess.call(
            [sys.executable, *sys.argv], env=os.environ | {"LD_PRELOAD": preloaded}
        )


def main():
    parts = {
        part.__name__: part
        for part in (functions, methods, shapes, cite, kernels, memory, startup, runs)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument(
        "--device", default="cpu", choices=["cpu", "cuda", "mps"], help="where the models run"
    )
    parser.add_argument("--only", default="", help="only the timed cases whose name matches this")
    parser.add_argument("--quick", action="store_true", help="fewer rounds")
    parser.add_argument("--start", type=int, default=0, help="where in the text the inputs start")
    parser.add_argument("--blimp", metavar="PATH", help="for runs (default: download it)")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return as_child(*options.child)
    if unknown := set(options.parts) - set(parts):
        parser.error(f"{unknown.pop()} is not one of {', '.join(parts)}")
    if options.device == "cpu" and is_amd() and "quick_mkl" not in os.environ.get("LD_PRELOAD", ""):
        sys.exit(with_quick_mkl())
    libraries = ", ".join(
        f"{name} {version(name)}" for name in ("torch", "transformers", "transformer-lens")
    )
    print(f"{options.device}, {platform.machine()}, {torch.get_num_threads()} threads, {libraries}")
    for name in options.parts or parts:
        print()
        parts[name](options)


if __name__ == "__main__":
    main()
