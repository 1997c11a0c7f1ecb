"""Refuse, before it starts, a request that cannot fit in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import mul
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from .. import compat
from ..errors import AltiError, option
from ..host.adapters import Host
from ..host.attention import needs_pattern

# Where a hook needs a pattern, its scores and masked scores are alive beside it.
_PATTERN_COPIES = 3
# The explained rows of the patterns, their products, and those in one tensor.
_VECTOR_COPIES = 3
# The fewest `[dest, d_model]` tensors that a block makes. An MLP's neurons count as four.
_STREAMS_OF_A_BLOCK = 16
_STREAMS_HELD_LINEAR = 10  # How many of them the backward pass of the model held linear keeps.
# For fewer bytes than this, it is not worth asking the system what is free.
_NEGLIGIBLE_BYTES = 2**27


@dataclass(frozen=True)
class MemoryNeeds:
    """What a method holds in memory for each example."""

    while_running: int = 0  # The number of `[dest, src]` matrices held during the run.
    in_result: int = 0  # The number of `[dest, src]` matrices in the result.
    # A cheaper way to call the method: its wording for an error message, and what it holds.
    option: "tuple[str, MemoryNeeds] | None" = None
    # For each example, the number of `[src]` vectors made for the positions that are explained.
    vectors: Sequence[int] = ()
    routed: int = 0  # The number of layers whose matrix is held, or its inputs if they are smaller.
    # The number of whole attention patterns that the model makes. None in a captured run.
    patterns: int | None = None
    streams: int = 0  # The number of `[dest, d_model]` tensors.


class _Bytes(NamedTuple):
    """The memory that a request needs."""

    running: int  # on the model's device, for the largest batch
    results: int  # on the CPU, for all examples


def for_capture(host: Host) -> MemoryNeeds:
    """Return what a captured run holds, whose attention is computed a block at a time."""
    patterns = _PATTERN_COPIES if needs_pattern(host) else 0
    return MemoryNeeds(patterns=patterns, streams=_STREAMS_OF_A_BLOCK + host.n_layers)


def for_forward(host: Host) -> MemoryNeeds:
    """Return what a plain forward pass holds."""
    return MemoryNeeds(patterns=2 * _is_eager(host), streams=_STREAMS_OF_A_BLOCK)


def for_gradients(host: Host) -> MemoryNeeds:
    """Return what a backward pass holds: every block's activations."""
    patterns = (host.n_layers + 2) * _is_eager(host)
    return MemoryNeeds(patterns=patterns, streams=_STREAMS_OF_A_BLOCK * host.n_layers)


def for_held_linear(host: Host) -> MemoryNeeds:
    """Return what a backward pass holds if it makes self-attention's patterns a block at a time."""
    if needs_pattern(host) or host.kind == "encoder-decoder":
        return for_gradients(host)
    return MemoryNeeds(
        patterns=0, streams=_STREAMS_HELD_LINEAR * host.n_layers + _STREAMS_OF_A_BLOCK
    )


def for_secants(host: Host) -> MemoryNeeds:
    """Return what the secants between two runs hold. They compute whole attention patterns."""
    return MemoryNeeds(patterns=3 * host.n_layers, streams=2 * _STREAMS_OF_A_BLOCK * host.n_layers)


def _is_eager(host: Host) -> bool:
    return compat.attention_implementation(host.config) == "eager"


def check(
    host: Host,
    lengths: Sequence[int],
    groups: list[list[int]],
    kept: MemoryNeeds,
    *,
    keeps_user_batch: bool = False,
) -> None:
    """Raise an error, with a remedy, if the examples would not fit in memory.

    `lengths` has each example's number of tokens, and `groups` has the examples of each batch.
    `keeps_user_batch` says that the user's batch cannot be split, because of hooks or a cache.
    """
    if not lengths:
        return
    needed = _estimate(host, lengths, groups, kept)
    if sum(needed) < _NEGLIGIBLE_BYTES or _fits(host.device, needed):
        return
    remedy = _remedy(host, lengths, groups, kept, keeps_user_batch)
    raise AltiError(
        f"Explaining {len(lengths)} row(s) of up to {max(lengths)} tokens needs about "
        f"{_gb(sum(needed))} of memory, and {_gb(available(host.device))} is free. {remedy}"
    )


def _estimate(
    host: Host, lengths: Sequence[int], groups: list[list[int]], kept: MemoryNeeds
) -> _Bytes:
    """Return the memory that these batches need. Matrices and vectors take 4 bytes a number."""
    shapes = [(len(group), max(lengths[k] for k in group)) for group in groups]
    pairs = max(rows * length**2 for rows, length in shapes)
    running = pairs * (_bytes_for_each_pair(host, kept) + 4 * kept.while_running)
    tokens = max(rows * length for rows, length in shapes)
    running += kept.streams * tokens * host.weight.shape[1] * host.weight.element_size()
    running += kept.routed * max(routed_bytes(host, *shape) for shape in shapes)
    results = 4 * kept.in_result * sum(length**2 for length in lengths)
    if kept.vectors:
        batch_sizes = []
        for group in groups:
            vectors_per_row = max(kept.vectors[k] for k in group)
            batch_sizes.append(len(group) * vectors_per_row * lengths[group[0]])
        running += 4 * _VECTOR_COPIES * max(batch_sizes)
        results += 4 * sum(map(mul, kept.vectors, lengths))
    return _Bytes(running, results)


def _fits(device: torch.device, needed: _Bytes) -> bool:
    if device.type != "cuda":
        return sum(needed) <= available(device)
    return needed.running <= available(device) and needed.results <= available(torch.device("cpu"))


def _remedy(
    host: Host,
    lengths: Sequence[int],
    groups: list[list[int]],
    kept: MemoryNeeds,
    keeps_user_batch: bool,
) -> str:
    """Return a sentence with the first cheaper call that fits, or else with general advice."""
    single_rows = [[k] for k in range(len(lengths))]
    smaller_batch = "A smaller batch" if keeps_user_batch else option("batch_tokens", 1)
    alternatives = [(smaller_batch, kept, single_rows)]
    if kept.option:
        wording, cheaper = kept.option
        alternatives.insert(0, (wording, cheaper, groups))
        alternatives.append((f"{smaller_batch} with {wording}", cheaper, single_rows))
    for wording, held, batches in alternatives:
        needed = _estimate(host, lengths, batches, held)
        if _fits(host.device, needed):
            return f"{wording} would need about {_gb(sum(needed))}."

    remedy = "Shorten the input"
    if max(kept.vectors, default=0) > host.n_layers * (host.n_heads + 1):
        remedy += ", explain fewer positions a call"
    if len(lengths) > 1:
        remedy += ", or explain fewer rows a call"
    return f"{remedy}."


def _bytes_for_each_pair(host: Host, kept: MemoryNeeds) -> int:
    """Count the bytes that attention takes for each pair of positions."""
    if kept.patterns is not None:
        return kept.patterns * host.n_heads * host.weight.element_size()
    if needs_pattern(host):
        return 4 * _PATTERN_COPIES * host.n_heads
    return 4 * 2


def _backward_bytes_per_token(host: Host) -> int:
    """Return the bytes that a backward pass keeps for each token."""
    return 32 * host.n_layers * host.weight.shape[1] * host.weight.element_size()


def routed_bytes(host: Host, rows: int, length: int) -> int:
    """Count the bytes of one layer's matrix or, if smaller, of the inputs that it is made from."""
    inputs = host.weight.shape[1] * (4 + 3 * host.weight.element_size())
    matrix = 4 * length
    if needs_pattern(host):
        return rows * length * matrix
    return rows * length * min(matrix, inputs)


def batch_tokens(host: Host) -> int:
    """Return the default number of tokens in a batch.

    A CPU gains nothing from more than 1,024. A GPU gets what a backward pass could also hold.
    """
    if host.device.type != "cuda":
        return 1024
    return max(1024, min(16384, available(host.device) // (2 * _backward_bytes_per_token(host))))


def small_batch_tokens(host: Host) -> int:
    """Return the default number of tokens in a batch that keeps every layer's activations.

    On a CPU, more would outgrow the memory that the allocator keeps for reuse.
    """
    return 256 if host.device.type == "cpu" else batch_tokens(host)


def is_ample(device: torch.device, size: int) -> bool:
    """Tell whether `size` bytes can be spared for something that only adds speed."""
    return size < _NEGLIGIBLE_BYTES or size < available(device) // 4


def available(device: torch.device) -> int:
    """Return the bytes that this process can still allocate on a device."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    process, group_limit = psutil.Process(), _group_limit()
    held = process.memory_info()
    bounds = [int(psutil.virtual_memory().available)]
    if group_limit is not None:  # Pages of files can be dropped, so they do not count.
        bounds.append(group_limit - int(held.rss - getattr(held, "shared", 0)))
    if hasattr(process, "rlimit"):  # This is the limit that `ulimit -v` sets.
        address_limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if address_limit != psutil.RLIM_INFINITY:
            bounds.append(address_limit - held.vms)
    return min(bounds)


def _group_limit(root: Path = Path("/")) -> int | None:
    """Return the bytes that a container or a Slurm job allows, which psutil does not see."""
    listing = root / "proc/self/cgroup"
    if not listing.exists():
        return None
    limits = []
    for line in listing.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        file = "memory.limit_in_bytes" if controllers else "memory.max"  # cgroup v1, else v2
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):  # A limit may stand at any level above.
            path = root / "sys/fs/cgroup" / controllers / level / file
            if not path.is_file():
                continue
            limit = path.read_text().strip()
            if limit.isdecimal():
                limits.append(int(limit))
    return min(limits, default=None)


def _gb(size: int) -> str:
    return f"{size / 1e9:.3g} GB"
