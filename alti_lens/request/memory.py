"""Refuse, before it starts, a request that cannot fit in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import mul
from pathlib import Path

import psutil
import torch

from .. import compat
from ..errors import AltiError
from ..host.adapters import Host
from ..host.capture.attention import needs_pattern

# Where a hook needs a pattern, its scores and masked scores are alive beside it.
_PATTERN_COPIES = 3
# The explained rows of the patterns, their products, and those in one tensor.
_VECTOR_COPIES = 3
# The fewest `[dest, d_model]` tensors that a block makes. An MLP's neurons count as four.
_STREAMS_OF_A_BLOCK = 16
_TRIFLE = 2**27  # bytes that are not worth asking the system about


@dataclass(frozen=True)
class Kept:
    """What a method holds in memory for each example."""

    # How many `[dest, src]` matrices.
    while_running: int = 0
    in_result: int = 0
    # A cheaper way to ask: how to say it, and what it holds.
    option: "tuple[str, Kept] | None" = None
    # How many `[src]` vectors it makes for each example, for the positions that it explains.
    vectors: Sequence[int] = ()
    routed: int = 0  # for how many layers it holds the matrix or, if smaller, its inputs
    # How many whole attention patterns, where the model makes them. None in a captured run.
    patterns: int | None = None
    streams: int = 0  # How many `[dest, d_model]` tensors.


def for_capture(host: Host) -> Kept:
    """Return what a captured run holds, whose attention is computed a block at a time."""
    patterns = _PATTERN_COPIES if needs_pattern(host) else 0
    return Kept(patterns=patterns, streams=_STREAMS_OF_A_BLOCK + host.n_layers)


def for_forward(host: Host) -> Kept:
    """Return what a plain forward pass holds."""
    return Kept(patterns=2 * _is_eager(host), streams=_STREAMS_OF_A_BLOCK)


def for_gradients(host: Host) -> Kept:
    """Return what a backward pass holds: every block's activations."""
    patterns = (host.n_layers + 2) * _is_eager(host)
    return Kept(patterns=patterns, streams=_STREAMS_OF_A_BLOCK * host.n_layers)


def for_secants(host: Host) -> Kept:
    """Return what two runs' secants hold. They take fused attention apart."""
    return Kept(patterns=3 * host.n_layers, streams=2 * _STREAMS_OF_A_BLOCK * host.n_layers)


def _is_eager(host: Host) -> bool:
    return compat.attention_implementation(host.config) == "eager"


def check(
    host: Host,
    lengths: Sequence[int],
    groups: list[list[int]],
    kept: Kept,
    *,
    as_given: bool = False,
) -> None:
    def estimate(kept: Kept, groups: list[list[int]]) -> tuple[int, int]:
        shapes = [(len(group), max(lengths[k] for k in group)) for group in groups]
        pairs = max(rows * length**2 for rows, length in shapes)
        running = pairs * (_bytes_for_each_pair(host, kept) + 4 * kept.while_running)
        tokens = max(rows * length for rows, length in shapes)
        running += kept.streams * tokens * host.weight.shape[1] * host.weight.element_size()
        running += kept.routed * max(routed_bytes(host, *shape) for shape in shapes)
        results = 4 * kept.in_result * sum(length**2 for length in lengths)
        if kept.vectors:
            widest = (len(g) * max(kept.vectors[k] for k in g) * lengths[g[0]] for g in groups)
            running += 4 * _VECTOR_COPIES * max(widest)
            results += 4 * sum(map(mul, kept.vectors, lengths))
        return running, results

    def fits(running: int, results: int) -> bool:
        if host.device.type != "cuda":
            return running + results <= available(host.device)
        return running <= available(host.device) and results <= available(torch.device("cpu"))

    if not lengths:
        return
    if sum(needed := estimate(kept, groups)) < _TRIFLE or fits(*needed):
        return
    alone = [[k] for k in range(len(lengths))]
    smaller = "A smaller batch" if as_given else "batch_tokens=1"
    options = [(smaller, kept, alone)]
    if kept.option:
        words, cheaper = kept.option
        options = [(words, cheaper, groups), *options, (f"{smaller} with {words}", cheaper, alone)]
    has_many = max(kept.vectors, default=0) > host.n_layers * (host.n_heads + 1)
    fewer = ", explain fewer positions a call" if has_many else ""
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


def _bytes_for_each_pair(host: Host, kept: Kept) -> int:
    """Count the bytes that attention takes for each pair of positions."""
    if kept.patterns is not None:
        return kept.patterns * host.n_heads * host.weight.element_size()
    return 4 * (_PATTERN_COPIES * host.n_heads if needs_pattern(host) else 2)


def _per_token(host: Host) -> int:
    """Give the bytes that a backward pass keeps."""
    return 32 * host.n_layers * host.weight.shape[1] * host.weight.element_size()


def routed_bytes(host: Host, rows: int, length: int) -> int:
    """Count the bytes of one layer's matrix or, if smaller, of the inputs that it is made from."""
    inputs = host.weight.shape[1] * (4 + 3 * host.weight.element_size())
    return rows * length * (4 * length if needs_pattern(host) else min(4 * length, inputs))


def batch_tokens(host: Host) -> int:
    """Choose the tokens of a batch.

    A CPU gains nothing from more than 1,024. A GPU gets what a backward pass could also hold.
    """
    if host.device.type != "cuda":
        return 1024
    return max(1024, min(16384, available(host.device) // (2 * _per_token(host))))


def is_ample(device: torch.device, size: int) -> bool:
    """Tell whether so many bytes can be held for the sake of speed."""
    return size < _TRIFLE or size < available(device) // 4


def available(device: torch.device) -> int:
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    process, group_limit = psutil.Process(), _group_limit()
    held, bounds = process.memory_info(), [int(psutil.virtual_memory().available)]
    if group_limit is not None:  # Pages of files can be dropped, so they do not count.
        bounds.append(group_limit - int(held.rss - getattr(held, "shared", 0)))
    if hasattr(process, "rlimit"):  # As `ulimit -v` sets it.
        address_limit, _ = process.rlimit(psutil.RLIMIT_AS)
        bounds += [] if address_limit == psutil.RLIM_INFINITY else [address_limit - held.vms]
    return min(bounds)


def _group_limit(root: Path = Path("/")) -> int | None:
    """Give the memory that a container or a Slurm job allows, which psutil does not see."""
    listing, limits = root / "proc/self/cgroup", []
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, name = line.split(":", 2)
        file = "memory.limit_in_bytes" if controllers else "memory.max"
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):  # A limit may stand at any level above.
            path = root / "sys/fs/cgroup" / controllers / level / file
            if path.is_file() and (limit := path.read_text().strip()).isdecimal():
                limits.append(int(limit))
    return min(limits, default=None)


def _gb(size: int) -> str:
    return f"{size / 1e9:.3g} GB"
