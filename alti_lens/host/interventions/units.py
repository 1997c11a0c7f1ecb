"""The units that can be a graph's nodes: an MLP's neurons, or a dictionary's features.

Both are read at one site and write to another: `written = activations @ decoder + bias + error`.
Neurons have no error.
"""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ...errors import AltiError
from ..adapters import Host
from ..intercept.hooks import Change
from ..rounding import tolerance_of
from ..structure import weights
from ..structure.places import Linear, Place

Activations = Float[Tensor, "batch dest unit"]
Shape = tuple[int, ...]  # The number of rows and of positions.

_NAME = re.compile(r"(L\d+(?:\.\d+)?[NF])(\d+)(?:@(\d+))?")
_MLP_OUTPUTS = ("hook_mlp_out", "mlp.hook_out", "mlp.hook_post")
_WRITABLE = (*_MLP_OUTPUTS, "hook_resid_pre", "hook_resid_post", "hook_attn_out", "attn.hook_z")


@dataclass(frozen=True, eq=False)
class Units:
    """The neurons of one MLP, or the features of one dictionary."""

    prefix: str  # The start of their names, such as "L3N".
    layer: int
    read: Place
    write: str  # The site that they write to.
    linear: Callable[[], Linear]  # Returns the decoder and its bias.
    dictionary: Any = None
    is_mlp_output: bool = True  # Whether they stand for their layer's MLP.

    @property
    def kind(self) -> str:
        return "neuron" if self.dictionary is None else "feature"

    @functools.cached_property
    def _weights(self) -> Linear:
        return self.linear()

    @property
    def decoder(self) -> Float[Tensor, "unit width"]:
        return self._weights[0].detach()

    @property
    def bias(self) -> Float[Tensor, " width"]:
        bias = self._weights[1]
        if bias is None:
            return torch.zeros_like(self.decoder[0]).float()
        return bias.detach().float()

    def encode(self, x: Tensor, shape: Shape) -> Activations:
        """Return the units' activations, from the tensor at the site that they read."""
        if self.dictionary is None:
            return x if x.ndim == 3 else self.read.of(x, shape)
        x = self.read.of(x, shape).to(self.decoder)
        if getattr(self.dictionary, "hook_z_reshaping_mode", False):
            x = x[..., None, :]  # It expects an axis of heads, which it flattens.
        try:
            activations = self.dictionary.encode(x)
        except RuntimeError as error:
            raise AltiError(
                f"The dictionary cannot encode {self.read.name}, which has the width "
                f"{x.shape[-1]} ({error}). Check that it was trained on this model."
            ) from error
        if getattr(activations, "shape", None) != (*shape, len(self.decoder)):
            raise AltiError(
                f"The dictionary at {self.read.name} must encode [batch, position, width] as a "
                f"tensor [batch, position, {len(self.decoder)}], with a feature for each row of "
                "W_dec. Check its encode()."
            )
        return activations.to_dense()

    def check(self, activations: Activations, written: Tensor) -> None:
        """Refuse units that do not write `activations @ decoder + bias`."""
        rebuilt = activations.float() @ self.decoder.float() + self.bias
        if rebuilt.numel() != written.numel():
            raise AltiError(
                f"The decoder of {self.prefix} has the width {rebuilt.shape[-1]}, and its place "
                "has another. Check that the dictionary was trained on this model."
            )
        if self.dictionary is None:
            real = written
            remedy = "Remove the hooks inside its last layer, or give a transcoder in dictionaries="
        elif hasattr(self.dictionary, "decode"):
            real = self.dictionary.decode(activations)
            remedy = "Fold any scaling into its weights. A norm applied at run time cannot be split"
        else:
            return
        error = (real.reshape(rebuilt.shape).to(rebuilt) - rebuilt).norm()
        if not error <= 5 * tolerance_of(real, self.decoder) * rebuilt.norm():
            raise AltiError(
                f"The {self.kind}s of layer {self.layer} do not write their activations times "
                f"their weights. {remedy}."
            )

    def editing(
        self, edit: Callable[[Activations], Activations], shape: Callable[[], Shape]
    ) -> list[tuple[str, Change]]:
        """Return the sites and hooks that apply `edit`. A dictionary's error stays as it is."""
        seen: list[Activations] = []

        def replace(x: Tensor) -> Tensor:
            edited = edit(self.encode(x, shape()))
            return edited if x.ndim == 3 else edited.reshape(x.shape)

        def remember(x: Tensor) -> None:
            seen[:] = [self.encode(x, shape())]

        def add_change(written: Tensor) -> Tensor:
            activations = seen.pop()
            with torch.no_grad():
                self.check(activations, written)
            change = (edit(activations) - activations) @ self.decoder
            return written + change.to(written).reshape(written.shape)

        if self.dictionary is None:
            return [(str(self.read.site), replace)]
        return [(str(self.read.site), remember), (self.write, add_change)]


class Node(NamedTuple):
    """One unit, at one position or at all."""

    units: Units
    unit: int
    position: int | None

    @property
    def name(self) -> str:
        return f"{self.units.prefix}{self.unit}@{self.position}"


def neurons(host: Host, index: int) -> Units:
    """Return the neurons of a layer, or refuse a layer that has no one dense MLP."""
    layer = host.layers()[index]
    site = host.neurons_site(layer)
    if site is None:
        raise AltiError(
            f"Layer {index} of {host.name} has no dense MLP whose neurons can be read. It may be a "
            "mixture of experts. Give a transcoder for it in dictionaries=, or use al.circuit."
        )
    path = site.partition(":")[0]
    linear = functools.partial(weights.linear, host.find(path))
    write = path
    if path.endswith("hook_post"):
        write = path.rpartition(".")[0]
        linear = functools.partial(_output_weights, host.find(write))
    elif host.find(f"{path}.hook_in") is not None:  # A bridge's users hook inside the layer.
        site, write = f"{path}.hook_in", f"{path}.hook_out"
    return Units(f"L{index}N", index, Place(f"blocks.{index}.mlp.hook_post", site), write, linear)


def _output_weights(mlp: Any) -> Linear:
    return mlp.W_out, weights.vector(mlp, "b_out")


def features(host: Host, dictionaries: object) -> list[Units]:
    """Return the features of each dictionary. A layer's second dictionary is named "L3.1F"."""
    if not isinstance(dictionaries, Sequence):
        dictionaries = [dictionaries]
    parsed: list[Units] = []
    for dictionary in dictionaries:
        read, write = _places(host, dictionary)
        assert write.layer is not None
        if any(other.write == write.site for other in parsed):
            raise AltiError(f"Two dictionaries write to {write.name}. Give one for each place.")
        earlier = sum(other.layer == write.layer for other in parsed)
        prefix = f"L{write.layer}.{earlier}F" if earlier else f"L{write.layer}F"
        linear = functools.partial(_decoder_weights, dictionary)
        is_mlp_output = write.name.endswith(_MLP_OUTPUTS)
        parsed.append(
            Units(prefix, write.layer, read, str(write.site), linear, dictionary, is_mlp_output)
        )
    return parsed


def _decoder_weights(dictionary: Any) -> Linear:
    return dictionary.W_dec, getattr(dictionary, "b_dec", None)


def _setting(dictionary: object, name: str) -> str | None:
    """Return a dictionary's setting, which sae-lens keeps in its config or its metadata."""
    config = getattr(dictionary, "cfg", None)
    holders = dictionary, config, getattr(config, "metadata", None)
    return next(filter(None, (getattr(holder, name, None) for holder in holders)), None)


def _places(host: Host, dictionary: object) -> tuple[Place, Place]:
    """Return where a dictionary reads and where it writes, or refuse it."""
    name, decoder = _setting(dictionary, "hook_name"), getattr(dictionary, "W_dec", None)
    if not (name and hasattr(dictionary, "encode") and getattr(decoder, "ndim", 0) == 2):
        raise AltiError(
            f"A {type(dictionary).__name__} is no dictionary. Give an SAE or a transcoder of "
            "sae-lens, or an object with encode(), a matrix W_dec and a hook_name."
        )
    output_name = _setting(dictionary, "hook_name_out")
    if output_name is None and "Transcoder" in type(dictionary).__name__:
        raise AltiError(f"The transcoder at {name} names no output. Set its hook_name_out.")
    if _setting(dictionary, "hook_head_index") is not None:
        raise AltiError(f"The dictionary at {name} reads one head. Give one for the whole layer.")
    read, write = host.place(name), host.place(output_name or name)
    # Only HookedTransformer has a hook_resid_mid whose change reaches the residual stream.
    is_writable = write.name.endswith(_WRITABLE) or str(write.site).endswith("hook_resid_mid")
    if not is_writable or write.layer is None or read.layer != write.layer:
        raise AltiError(
            f"A dictionary from {read.name} to {write.name} cannot be a part of this model's "
            f"graph. It must stay within one block, and write to one of {', '.join(_WRITABLE)}."
        )
    return read, write


def parse_node(host: Host, name: object, dictionaries: Sequence[Units]) -> Node:
    """Return the node of a name such as "L10N1085@6", or refuse the name."""
    parts = _NAME.fullmatch(name) if isinstance(name, str) else None
    if parts is None:
        raise AltiError(
            f'{name!r} names no neuron or feature. Write "L10N1085@6" for neuron 1085 of layer 10 '
            'at position 6, or "L10F7@6" for a feature.'
        )
    prefix, unit, position = parts[1], int(parts[2]), parts[3]
    units = next((units for units in dictionaries if units.prefix == prefix), None)
    layers = {f"L{index}N": index for index in range(len(host.layers()))}
    if units is None and prefix in layers:
        units = neurons(host, layers[prefix])
    if units is None:
        raise AltiError(
            f"{name} is in no layer or dictionary here. The model has the layers 0 to "
            f"{len(layers) - 1}, and a feature needs its dictionary in dictionaries=."
        )
    if unit >= len(units.decoder):
        last = len(units.decoder) - 1
        raise AltiError(f"{name} does not exist. Its layer has the {units.kind}s 0 to {last}.")
    return Node(units, unit, None if position is None else int(position))
