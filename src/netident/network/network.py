"""The `Network` type and its evaluation."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from types import MappingProxyType
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from netident.activations import IDENTITY, Activation, ActivationLike, Grid, get_activation
from netident.arrays import BLOCK_ELEMENTS, Floats, real_array, row_batches
from netident.display import Drawable
from netident.errors import InputError
from netident.network.arithmetic import EXACT, Arithmetic
from netident.network.rounding import BIAS, Rounding, declared_precision, resolve
from netident.network.storage import FLOAT64, Precision, Signature
from netident.scope import Scope

INPUT = -1
"""The source index of the network's input. Layers are 0, 1, and so on."""
_LISTED_LAYERS = 12
"""The widths of more hidden layers would crowd the rest of a sentence off its line."""

Head: TypeAlias = Literal["softmax", "log_softmax"]


def _frozen(values: ArrayLike, ndim: int, what: str) -> Floats:
    array = real_array(values, what)
    if array.ndim != ndim:
        raise InputError(f"{what} must have {ndim} dimension(s), but the shape is {array.shape}.")
    if not np.isfinite(array).all():
        raise InputError(f"{what} contain NaN or infinity.")
    if array.flags.writeable or not array.flags.owndata:
        array = array.copy()
        array.flags.writeable = False
    return array


def _declared(tensors: Mapping[int, Any]) -> dict[int, Rounding]:
    types = {key: declared_precision(tensor) for key, tensor in tensors.items()}
    return {key: Rounding(found) for key, found in types.items() if found}


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Layer:
    """`activation(sum of weights[source] @ values[source] + bias)`.

    Attributes:
        weights: For each source that the layer reads, a (width, source width) matrix.
            A source is `INPUT` or the index of an earlier layer.
        rounding: What is known of how its `tensors` were stored. By default, from their types.
        arithmetic: The types in which its file computes it.
    """

    name: str
    weights: Mapping[int, Floats]
    bias: Floats
    activation: Activation
    rounding: Mapping[int, Rounding]
    arithmetic: Arithmetic

    def __init__(
        self,
        name: str,
        weights: Mapping[int, ArrayLike],
        bias: ArrayLike,
        activation: ActivationLike = IDENTITY,
        rounding: Mapping[int, Rounding] | None = None,
        arithmetic: Arithmetic = EXACT,
    ) -> None:
        if rounding is None:
            rounding = _declared({**weights, BIAS: bias})
        object.__setattr__(self, "rounding", MappingProxyType(dict(rounding)))
        object.__setattr__(self, "arithmetic", arithmetic)
        blocks = {
            int(source): _frozen(weights[source], 2, f"The weights of layer {name!r}")
            for source in sorted(weights)
        }
        # Names come from files and go into every report, where they must not start a line.
        object.__setattr__(self, "name", str(name).replace("\n", "\\n"))
        object.__setattr__(self, "weights", MappingProxyType(blocks))
        object.__setattr__(self, "bias", _frozen(bias, 1, f"The biases of layer {name!r}"))
        object.__setattr__(self, "activation", get_activation(activation))

    @property
    def width(self) -> int:
        return len(self.bias)

    @property
    def tensors(self) -> dict[int, Floats]:
        """The weights by source, and the bias as a column under `BIAS`."""
        return {**self.weights, BIAS: self.bias[:, None]}

    def preactivation(self, values: Mapping[int, Floats]) -> Floats:
        """The (n, width) arguments of the activation, from each source's (n, size) values."""
        if not self.weights:
            return np.tile(self.bias, (len(values[INPUT]), 1))
        products = (values[source] @ block.T for source, block in self.weights.items())
        total = next(products)
        for product in products:
            total += product
        total += self.bias
        return total

    def __repr__(self) -> str:
        return f"Layer({self.name!r}, {self.width} {self.activation}, reads {list(self.weights)})"

    def __reduce__(self) -> tuple[Any, ...]:
        parts = self.name, dict(self.weights), self.bias, self.activation
        return Layer, (*parts, dict(self.rounding), self.arithmetic)


@dataclass(frozen=True, eq=False, repr=False)
class Network(Drawable):
    """An immutable graph of dense layers, in topological order. The last layer is the output.

    Attributes:
        head: A softmax applied across the outputs, after the last layer.
        head_grid: In a quantised model, the numbers to which the head's results are rounded.
        precision: The coarsest in which weights were stored. `roundings` has each tensor's.
        signature: Tensor names, shapes and types of the file that it came from.
        scope: What reading left out or had to assume. Empty for a whole model with a graph.
    """

    picture = "network"

    n_inputs: int
    layers: tuple[Layer, ...]
    head: Head | None = field(default=None, kw_only=True)
    head_grid: Grid | None = field(default=None, kw_only=True)
    precision: Precision = field(default=FLOAT64, kw_only=True)
    signature: Signature | None = field(default=None, kw_only=True)
    scope: tuple[Scope, ...] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", tuple(self.layers))
        if not self.layers:
            raise InputError("A network needs at least one layer.")
        if self.head not in (None, "softmax", "log_softmax"):
            raise InputError(f"The head is 'softmax', 'log_softmax' or None, not {self.head!r}.")
        for index, layer in enumerate(self.layers):
            for source, block in layer.weights.items():
                if not INPUT <= source < index:
                    raise InputError(f"Layer {layer.name!r} reads {source}, which is not earlier.")
                if block.shape != (expected := (layer.width, self.size_of(source))):
                    raise InputError(
                        f"Layer {layer.name!r} has weights of shape {block.shape}, but its bias "
                        f"and its source call for {expected} (outputs, inputs)."
                    )

    @classmethod
    def from_layers(
        cls,
        weights: Sequence[ArrayLike],
        biases: Sequence[ArrayLike | None] | None,
        activation: ActivationLike | Sequence[ActivationLike],
        *,
        names: Sequence[str] | None = None,
        head: Head | None = None,
        precision: Precision | None = None,
    ) -> Network:
        """Build a plain chain of layers.

        Args:
            weights: One (outputs, inputs) matrix per layer.
            biases: One vector per layer. None stands for zeros.
            activation: One for all hidden layers, or one for each; the last layer is affine.
                A list with one more entry activates the last layer too.
            precision: By default, that of the coarsest array among the weights.
        """
        precision = precision or Precision.coarsest(*filter(None, map(declared_precision, weights)))
        count = len(weights)
        names = names or [f"fc{index + 1}" for index in range(count)]
        biases = [None] * count if biases is None else biases
        single = isinstance(activation, str) or not isinstance(activation, Sequence)
        activations: list[Any] = [activation] * (count - 1) if single else [*activation]  # type: ignore[misc]
        if len(activations) == count - 1:
            activations.append(IDENTITY)
        if not 0 < count == len(biases) == len(names) == len(activations):
            raise InputError(
                f"Got {count} weight matrices, {len(biases)} biases, {len(names)} names and "
                f"{len(activations)} activations. Each layer needs one of each."
            )
        layers = []
        for index, (name, bias) in enumerate(zip(names, biases, strict=True)):
            block = _frozen(weights[index], 2, f"The weights of layer {name!r}")
            offsets = np.zeros(len(block)) if bias is None else bias
            rounding = _declared({index - 1: weights[index], BIAS: bias})
            layers.append(Layer(name, {index - 1: block}, offsets, activations[index], rounding))
        return cls(layers[0].weights[INPUT].shape[1], tuple(layers), head=head, precision=precision)

    @cached_property
    def roundings(self) -> tuple[dict[int, Rounding], ...]:
        """For each layer, the rounding of each of its `tensors`."""
        tensors = [layer.tensors for layer in self.layers]
        return resolve(tensors, [layer.rounding for layer in self.layers], self.precision)

    @property
    def cast(self) -> Precision | None:
        """The coarsest type to which the file rounds computed values, if it narrows any."""
        casts = [layer.arithmetic.cast for layer in self.layers if layer.arithmetic.cast]
        return Precision.coarsest(*casts) if casts else None

    @property
    def runs_coarsely(self) -> bool:
        """Whether a runtime computes some of it in 16 or 8 bits, beyond what its function says."""
        return any(x.arithmetic.runtime for x in self.layers)

    @property
    def is_quantised(self) -> bool:
        """Whether it rounds computed values to a grid. Quantised weights are only weights."""
        return self.head_grid is not None or any(x.activation.is_quantiser for x in self.layers)

    def require_unquantised(self, action: str) -> None:
        if self.is_quantised:
            first = (x.name for x in self.layers if x.activation.is_quantiser)
            raise InputError(
                f"Cannot {action} a quantised network: it rounds computed values, first in "
                f"{next(first, 'its softmax')}. Use the model that it was made from. To check the "
                "quantised copy against that model, run compare with --data or --box."
            )

    @property
    def hidden(self) -> tuple[Layer, ...]:
        return self.layers[:-1]

    @property
    def output(self) -> Layer:
        return self.layers[-1]

    @property
    def n_outputs(self) -> int:
        return self.output.width

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(layer.width for layer in self.hidden)

    @property
    def n_parameters(self) -> int:
        blocks = (block for layer in self.layers for block in (layer.bias, *layer.weights.values()))
        return sum(block.size for block in blocks)

    @property
    def is_chain(self) -> bool:
        """Whether each layer reads the one before it and nothing else."""
        return all(list(layer.weights) == [index - 1] for index, layer in enumerate(self.layers))

    @property
    def layout(self) -> str:
        """Sizes from input to output, such as `784-128-10`."""
        return "-".join(map(str, (self.n_inputs, *self.widths, self.n_outputs)))

    @property
    def short_layout(self) -> str:
        """`layout` for a sentence. A very deep network is `3-20×50-1`, or has only its ends."""
        if len(self.widths) <= _LISTED_LAYERS:
            return self.layout
        runs = [(width, len(list(run))) for width, run in groupby(self.widths)]
        parts = [f"{width}×{count}" if count > 1 else str(width) for width, count in runs]
        if len(parts) > _LISTED_LAYERS:
            parts = [*parts[:3], "...", *parts[-2:]]
        return "-".join([str(self.n_inputs), *parts, str(self.n_outputs)])

    def size_of(self, source: int) -> int:
        return self.n_inputs if source == INPUT else self.layers[source].width

    def check_rows(self, inputs: ArrayLike) -> Floats:
        """Return `inputs` as an (n, n_inputs) float64 array, or say why they are not one."""
        rows = real_array(inputs, "Inputs")
        if rows.ndim != 2 or rows.shape[1] != self.n_inputs:
            raise InputError(f"Inputs must have shape (n, {self.n_inputs}), not {rows.shape}.")
        return rows

    def trace(self, inputs: ArrayLike) -> tuple[list[Floats], dict[int, Floats]]:
        """Every layer's preactivations, and every source's values, before the head."""
        values = {INPUT: self.check_rows(inputs)}
        preactivations = []
        for index, layer in enumerate(self.layers):
            preactivations.append(layer.preactivation(values))
            values[index] = layer.activation.value(preactivations[-1])
        return preactivations, values

    @cached_property
    def last_reads(self) -> tuple[tuple[int, ...], ...]:
        """For each layer, the hidden layers whose values nothing needs after it."""
        last = {source: index for index, x in enumerate(self.layers) for source in x.weights}
        return tuple(
            tuple(source for source in x.weights if source != INPUT and last[source] == index)
            for index, x in enumerate(self.layers)
        )

    def sweep(self, inputs: ArrayLike) -> Iterator[tuple[Floats, Floats]]:
        """Each layer's preactivations and values in turn. Unlike `trace`, it keeps few at once."""
        values = {INPUT: self.check_rows(inputs)}
        for index, layer in enumerate(self.layers):
            total = layer.preactivation(values)
            values[index] = layer.activation.value(total)
            yield total, values[index]
            for source in self.last_reads[index]:
                del values[source]

    def __call__(self, inputs: ArrayLike) -> Floats:
        """Map (n, n_inputs) to (n, n_outputs), or one input vector to one output vector."""
        if np.shape(inputs) == (self.n_inputs,):
            return self(np.asarray(inputs)[None])[0]
        rows = self.check_rows(inputs)
        outputs = np.empty((len(rows), self.n_outputs))
        widest = max(layer.width for layer in self.layers)
        for batch in row_batches(len(rows), widest, max(BLOCK_ELEMENTS, 256 * widest)):
            outputs[batch] = deque(self.sweep(rows[batch]), maxlen=1)[0][1]
        outputs = apply_head(outputs, self.head)
        return outputs if self.head_grid is None else self.head_grid.rounded(outputs)

    def __repr__(self) -> str:
        used = (x.activation for x in self.layers if x.activation != IDENTITY)
        kinds = dict.fromkeys("quantised" if x.is_quantiser else x.spec for x in used)
        notes = [*(kinds or ["affine"]), *([self.head] if self.head else [])]
        return f"{self.short_layout} ({', '.join(notes)}{'' if self.is_chain else ', with skips'})"


def apply_head(logits: Floats, head: Head | None) -> Floats:
    if head is None:
        return logits
    shifted = logits - logits.max(axis=1, keepdims=True)
    log_probabilities = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return np.exp(log_probabilities) if head == "softmax" else log_probabilities
