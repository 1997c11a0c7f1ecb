"""Refuse, before it starts, a request that cannot fit in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import mul
from pathlib import Path

import psutil
import torch

from ..errors import AltiError
from ..host.adapters import Host

# A layer's scores, masked scores and pattern are alive together in the model's own attention.
_PATTERN_COPIES = 3
# The explained rows of the patterns, their products, and those in one tensor.
_VECTOR_COPIES = 3


@dataclass(frozen=True)
class Kept:
    """How many `[dest, src]` matrices a verb holds for each example."""

    while_running: int
    in_result: int
    # A cheaper way to ask: how to say it, and what it holds.
    option: "tuple[str, Kept] | None" = None
    # How many `[src]` vectors it makes for each example, for the positions that it explains.
    vectors: Sequence[int] = ()


def check(
    host: Host, lengths: Sequence[int], groups: list[list[int]], kept: Kept, *, as_given: bool
) -> None:
    def estimate(kept: Kept, groups: list[list[int]]) -> tuple[int, int]:
        pairs = max(len(group) * max(lengths[k] for k in group) ** 2 for group in groups)
        running = 4 * pairs * (_PATTERN_COPIES * host.n_heads + kept.while_running)
        results = 4 * kept.in_result * sum(length**2 for length in lengths)
        if kept.vectors:
            widest = (len(g) * max(kept.vectors[k] for k in g) * lengths[g[0]] for g in groups)
            running += 4 * _VECTOR_COPIES * max(widest)
            results += 4 * sum(map(mul, kept.vectors, lengths))
        return running, results

    def fits(running: int, results: int) -> bool:
        if running + results < 2**27:  # Not worth asking the system.
            return True
        if host.device.type != "cuda":
            return running + results <= available(host.device)
        return running <= available(host.device) and results <= available(torch.device("cpu"))

    if fits(*(needed := estimate(kept, groups))):
        return
    alone = [[k] for k in range(len(lengths))]
    smaller = "A smaller batch" if as_given else "batch_tokens=1"
    options = [(smaller, kept, alone)]
    if kept.option:
        words, cheaper = kept.option
        options = [(words, cheaper, groups), *options, (f"{smaller} with {words}", cheaper, alone)]
    fewer = ", explain fewer positions a call" * (
        max(kept.vectors, default=0) > host.n_layers * (host.n_heads + 1)
    )
    remedy = f"Shorten the input{fewer}" + (
        ", or explain fewer rows a call." if len(lengths) > 1 else "."
    )
    for words, option, grouping in options:
        if fits(*(other := estimate(option, grouping))):
            remedy = f"{words} would need about {_gb(sum(other))}."
            break
    raise AltiError(
        f"Explaining {len(lengths)} row(s) of up to {max(lengths)} tokens needs about "
        f"{_gb(sum(needed))} of memory, and {_gb(available(host.device))} is free. {remedy}"
    )


def available(device: torch.device) -> int:
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    free = int(psutil.virtual_memory().available)
    try:  # A container's limit, which psutil does not see.
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):
        return free
    return min(free, limit - int(psutil.Process().memory_full_info().uss))


def _gb(size: int) -> str:
    return f"{size / 1e9:.3g} GB"
