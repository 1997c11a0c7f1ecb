"""Spell out a circuit, in any of the ways that papers write one, as a flat list of names.

A name is a node, such as "L9H9", "MLP0" or the neuron "L10N1085", or one edge, such as
"L7H3->L9H9.q". It may end in a position or a span, as in "L9H9@14".
"""

import re
from collections.abc import Iterable, Mapping
from itertools import pairwise
from numbers import Integral, Real

from ...errors import AltiError
from ...text import inputs
from ...trace.graph import without_place

_FORMS = (
    "Write a head as 'L9H9' or (9, 9), an edge as 'L7H3->L9H9.q', and a circuit as a list or a "
    "dict of those."
)


def spelled_out(circuit: object) -> list[str]:
    """Return the names of a circuit's members."""
    circuit = inputs.plain(circuit)
    if isinstance(circuit, Mapping):
        return [name for entry in circuit.items() for name in _of_entry(*entry)]
    if isinstance(circuit, str) or (isinstance(circuit, tuple) and _is_head(circuit)):
        return _of_member(circuit)
    if not isinstance(circuit, Iterable):
        raise AltiError(f"A {type(circuit).__name__} is no circuit. {_FORMS}")
    return [name for member in circuit for name in _of_member(inputs.plain(member))]


def _of_entry(key: object, value: object) -> list[str]:
    """Return the names in one entry of a dict: a class's members, or a layer's heads."""
    value = inputs.plain(value)
    if isinstance(key, Integral):
        heads = value if isinstance(value, Iterable) else [value]
        return spelled_out([(key, head) for head in heads])
    if isinstance(value, bool):
        return _of_member(key) if value else []
    return spelled_out(value)


def _of_member(member: object) -> list[str]:
    """Return the name of a node, or the names of the edges along a path."""
    if isinstance(member, str):
        stops: list[object] = list(member.split("->"))
    elif isinstance(member, tuple | list) and member and not _is_head(member):
        stops = list(member)
        if len(stops) > 1 and isinstance(stops[-1], float):  # `top` and its kin list a score.
            stops.pop()
    else:
        stops = [member]
    nodes = [_node(stop) for stop in stops]
    if len(nodes) == 1:
        return nodes
    return [f"{_as_sender(sender)}->{receiver}" for sender, receiver in pairwise(nodes)]


def _node(stop: object) -> str:
    if isinstance(stop, tuple | list) and _is_head(stop):
        return f"L{stop[0]}H{stop[1]}"
    if isinstance(stop, Real):
        raise AltiError(
            f"The number {stop} is no head, and 9.1 could not be told from 9.10. {_FORMS}"
        )
    if not isinstance(stop, str):
        raise AltiError(f"{stop!r} is no head or edge. {_FORMS}")
    return re.sub(r"^(\d+)\.(\d+)", r"L\1H\2", stop.strip())


def _as_sender(receiver: str) -> str:
    """Return the node behind a receiver, so that a path can go on from a head's input."""
    node, place = without_place(receiver)
    node = re.sub(r"(\.[qkv]|<[qkv]>)$", "", node)
    return node if place is None else f"{node}@{place}"


def _is_head(pair: tuple[object, ...] | list[object]) -> bool:
    return len(pair) == 2 and all(isinstance(number, Integral) for number in pair)
