"""How the flat rows of a dense network relate to the tensors that its model takes and gives."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from netident.arrays import Floats
from netident.errors import InputError
from netident.formats import examples
from netident.network import Network, Port


def need_pairing(a: Network, b: Network) -> bool:
    """Whether two models' tensors correspond otherwise than entry by entry, in order."""
    if a.signature is None or b.signature is None:
        return False
    for ours, theirs in (
        (a.signature.inputs, b.signature.inputs),
        (a.signature.outputs, b.signature.outputs),
    ):
        places = {port.name: k for k, port in enumerate(theirs)}
        is_shuffled = any(places.get(port.name, k) != k for k, port in enumerate(ours))
        sizes = [sum(math.prod(_fixed_sizes(port)) for port in ports) for ports in (ours, theirs)]
        if is_shuffled or (len(ours) != len(theirs) and sizes[0] != sizes[1]):
            return True
    first, second = (_fixed_sizes(x.signature.inputs[0]) for x in (a, b) if x.signature)
    return first != second and sorted(first) == sorted(second)


def _fixed_sizes(port: Port) -> list[int]:
    return [size for size in port.shape if isinstance(size, int) and size > 1]


def witness_shaper(example: Any, network: Network) -> Callable[[Floats], Any]:
    """A function that puts a network's input into the form of the example."""
    arrays = examples.arrays_in(example)
    order = list(arrays)
    names = [port.name for port in network.signature.inputs] if network.signature else []
    if isinstance(example, Mapping) and set(names) == example.keys():
        order = [(name,) for name in names]
    total = sum(math.prod(x.shape) for x in arrays.values())
    batch, rest = divmod(total, network.n_inputs)
    if rest or (batch > 1 and any(x.shape[:1] != (batch,) for x in arrays.values())):
        shapes = ", ".join(str(list(x.shape)) for x in arrays.values())
        raise InputError(
            f"The example has the shape {shapes}, but a sample has {network.n_inputs} entries."
        )
    ends = np.cumsum([math.prod(arrays[place].shape) // batch for place in order])

    def shaped(row: Floats) -> Any:
        parts = dict(zip(order, np.split(row, ends[:-1]), strict=True))
        filled = [np.tile(parts[place], batch).reshape(x.shape) for place, x in arrays.items()]
        return examples.in_form_of(example, filled)

    return shaped
