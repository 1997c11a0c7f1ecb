"""The cost of every function and every method in the registry, on both kinds of host.

The inputs are cut from the English help texts that ship with Python. `--start` moves the cut.
"""

import ctypes
import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import transformers
from timing import GPT2, LAST, SMOL, header, plain, ratios, row

import alti_lens as al
from alti_lens.methods import registry

MODELS = {"GPT-2": GPT2, "SmolLM2": SMOL}
ANSWERS = 389, 318
QUIET = {"progress": False}


class Case(NamedTuple):
    """One call, and the tokens of the pass that it is measured in."""

    size: str
    tokens: torch.Tensor
    # Takes a model, and returns the call. What it does before returning is not timed.
    prepare: Callable


class Text:
    """Cuts inputs from one long text."""

    def __init__(self, name, options):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        prose = re.sub(r"[\s*=-]+", " ", " ".join(topics.values()))[options.start :][:20_000]
        self.ids = torch.tensor(self.tokenizer(prose, verbose=False).input_ids).to(options.device)

    def rows(self, count, length):
        return self.ids[: count * length].view(count, length)

    def pairs(self, count, length):
        """Return clean and corrupted rows, which differ in three tokens, and the answers."""
        clean = self.rows(count, length)
        corrupted, changed = clean.clone(), [1, length // 3, 2 * length // 3]
        corrupted[:, changed] += 1
        return clean, corrupted, *ANSWERS


def calling(function, *arguments, **options):
    return lambda model: partial(function, model, *arguments, **QUIET | options)


def of_one_text(function, text, lengths, *arguments, **options):
    for length in lengths:
        tokens = text.rows(1, length)
        yield Case(
            f"{length:,} tokens", tokens, calling(function, tokens[0], *arguments, **options)
        )


def of_pairs(function, text, shapes, **options):
    for count, length in shapes:
        task = text.pairs(count, length)
        yield Case(f"{count} x {length} tokens", task[0], calling(function, *task, **options))


def alti(text):
    return of_one_text(al.alti, text, (16, 128, 1024))


def alti_logit(text):
    yield from of_one_text(al.alti_logit, text, (16, 128, 700, 1024), *ANSWERS)
    tokens = text.rows(1, 128)
    answers = tokens[0, :3].tolist(), tokens[0, 3:6].tolist()
    yield Case("128, two answers of 3", tokens, calling(al.alti_logit, tokens[0], *answers))


def alti_plus(text):
    for source, target in ((48, 16), (600, 100)):
        tokens = text.rows(1, source + target)
        prepare = calling(al.alti_plus, tokens[0, :source], tokens[0, source:])
        yield Case(f"{source} + {target} tokens", tokens, prepare)


def attribute(text):
    yield from of_one_text(al.attribute, text, (16, 70, 700), *ANSWERS)
    tokens = text.rows(1, 708)
    prepare = calling(al.attribute, tokens[0, :700], target=tokens[0, 700:])
    yield Case("700, a target of 8", tokens, prepare)


def cite(text, lengths=(100, 1000), **options):
    for length in lengths:
        tokens = text.rows(1, length)
        # The answer quotes the middle of its context.
        answer = tokens[:, length // 2 :][:, :15]
        prompt, said = (text.tokenizer.decode(ids[0]) for ids in (tokens, answer))
        prepare = calling(al.cite, prompt, said, **options)
        yield Case(f"{length:,} + 15 tokens", torch.cat([tokens, answer], 1), prepare)


def routes(text):
    return of_one_text(al.routes, text, (16, 160))


def compare(text):
    return of_pairs(al.compare, text, ((1, 16), (1, 160)))


def circuit(text):
    return of_pairs(al.circuit, text, ((4, 16), (32, 16), (1, 128)))


def evaluate_circuit(text):
    def prepare(task, options, model):
        found = al.circuit(model, *task, **QUIET)
        return partial(al.evaluate_circuit, model, found, *task, **QUIET | options)

    for count, sizes, options in (
        (4, "default sizes", {}),
        (4, "1% of the edges", {"fractions": [0.01]}),
        (32, "1% of the edges", {"fractions": [0.01]}),
    ):
        task = text.pairs(count, 16)
        yield Case(f"{count} x 16, {sizes}", task[0], partial(prepare, task, options))


def graph(text):
    yield from of_one_text(al.graph, text, (20, 200), *ANSWERS)
    (case,) = of_one_text(al.graph, text, [20], *ANSWERS, trials=0, heads=False)
    yield case._replace(size="20, no trials or heads")


def qk(text):
    def prepare(tokens, model):
        return partial(al.qk, model, tokens, "L9H5", src=5)

    for length in (16, 700):
        tokens = text.rows(1, length)
        yield Case(f"{length} tokens", tokens, partial(prepare, tokens[0]))


_MAKERS = alti, alti_logit, alti_plus, attribute, cite, routes, compare, circuit, evaluate_circuit
CASES = {maker.__name__: maker for maker in (*_MAKERS, graph, qk)}


def cases_of_functions(text):
    """Yield a title and a case for each size of each function in the registry."""
    for name in registry.FUNCTIONS:
        for case in CASES[name](text):
            yield f"`{name}`", case


def cases_of_methods(text):
    """Yield a title and a small case for each method, in each function that has code for it."""
    by_unit = {
        "tokens": lambda name: of_one_text(al.attribute, text, [32], *ANSWERS, method=name),
        "heads": lambda name: of_pairs(al.compare, text, [(1, 16)], methods=[name]),
        "edges": lambda name: of_pairs(al.circuit, text, [(4, 16)], **circuit_options(name)),
        "sources": lambda name: cite(text, [100], method=name),
    }
    for unit, cases in by_unit.items():
        for method in registry.METHODS:
            if getattr(method, unit):
                yield from ((f"`{method.name}`, of {unit}", case) for case in cases(method.name))
    for options in ({"positions": True}, *({"ablate": name} for name in registry.ABLATIONS[1:])):
        for case in of_pairs(al.circuit, text, [(4, 16)], **options):
            yield f"`circuit`, {options}", case


def circuit_options(method):
    if method == "activation-patching":  # It runs once for each edge, so it needs a list of them.
        return {"method": method, "edges": ["embed->L1H1.v", "MLP0->MLP1"]}
    return {"method": method}


def extra_memory(call, device):
    """Make a call, and return by how many MB it raised the memory in use, at its peak."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 1e6

    def megabytes(field):
        return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) * 1024 / 1e6

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Forget the earlier peak. Linux only.
    before = megabytes("VmRSS:")
    call()
    return megabytes("VmHWM:") - before


@cache
def hosts(name, device):
    """Return the plain model and `al.load`'s, with the kernels already compiled."""
    models = plain(name, device), al.load(name, device=device)
    for length in (16, 512):
        al.alti(models[0], torch.arange(length))
    return models


def table(cases_of, models, options):
    """Print a row for each case. Each pair of figures is the plain model's and `al.load`'s."""
    columns = [f"{title}, {unit}" for title in models for unit in ("passes", "MB")]
    header("call", "input", *columns)
    by_model = [cases_of(Text(name, options)) for name in models.values()]
    for entries in zip(*by_model, strict=True):
        title, size = entries[0][0], entries[0][1].size
        if re.search(options.only, f"{title} {size}"):
            pairs = zip(models.values(), entries, strict=True)
            cells = [measured(name, case, options) for name, (_, case) in pairs]
            row(title, size, *(cell for of_model in cells for cell in of_model))


def measured(name, case, options):
    """Return one model's cells: the passes, and the memory beyond the model."""
    models = hosts(name, options.device)
    calls = dict(enumerate(map(case.prepare, models)))
    forward = partial(models[0], case.tokens, **LAST)
    memory = [extra_memory(call, options.device) for call in calls.values()]
    _, costs = ratios(forward, calls, options, is_warm=True)
    passes = [f"{cost:.1f}" if cost < 10 else f"{cost:.0f}" for cost in costs.values()]
    return " / ".join(passes), " / ".join(f"{round(size, -1):,.0f}" for size in memory)


def functions(options):
    table(cases_of_functions, MODELS, options)


def methods(options):
    table(cases_of_methods, {"GPT-2": GPT2}, options)
