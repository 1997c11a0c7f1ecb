"""`al.edit`: set or scale neurons and features by name."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from numbers import Real

from torch import Tensor

from ..errors import AltiError
from ..host.adapters import adapt
from ..host.interventions import node_edits, units
from ..host.interventions.node_edits import Value
from ..request.argument_types import Model


def edit(
    model: Model, values: Mapping[str, Value], *, dictionaries: Sequence[object] = ()
) -> AbstractContextManager[None]:
    """Change neurons or features within a `with` block.

    The edits hold for the model's own calls, for generation, and for the functions of this package.
    They apply to every row of a batch. The model is as before once the block ends.

    Args:
        model: A decoder from TransformerLens or Hugging Face, such as `al.load` returns.
        values: For each node's name, its new activation or a function of its activation.
            `"L10N1085@6"` is neuron 1085 of layer 10 at position 6, where a BOS is position 0.
            `"L10N1085"` is that neuron at every position.
        dictionaries: For features, the same list that `al.graph` was given.

    Returns:
        A context manager.

    Raises:
        AltiError: If the model has no node of that name, or a value is no number or function.

    >>> model = al.load("gpt2")
    >>> with al.edit(model, {"L10N1085@6": 0.0, "L9N12": lambda activation: 2 * activation}):
    ...     why = al.alti_logit(model, "Michael Jordan plays the sport of", " basketball")
    >>> len(why.info.hooks)
    2
    """
    host = adapt(model)
    if host.kind != "decoder":
        raise AltiError(f"al.edit is for decoders, and {host.name} is none. Use a torch hook.")
    if not isinstance(values, Mapping):
        raise AltiError('Give the edits as a dict, such as {"L10N1085@6": 0.0}.')
    features = units.features(host, dictionaries)
    by_node = {}
    for name, value in values.items():
        is_number = isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
        if not (callable(value) or (is_number and math.isfinite(value))):
            raise AltiError(
                f"The value of {name} is {value!r}. Give a finite number, or a function of the "
                "activation."
            )
        by_node[units.parse_node(host, name, features)] = value
    return node_edits.edited(host, by_node)
