"""Whether networks' maps and the constant are linearly independent (Theorems 2 and 4)."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from netident.arrays import DEFAULT_SEED, Floats, Seed, generator
from netident.errors import InputError
from netident.graph.amalgams import side_by_side
from netident.graph.queries import node_clones
from netident.graph.view import Graph, on_same_inputs
from netident.network import INPUT, Layer, Network
from netident.network.intervals import forward_error
from netident.numerics.error_free import exact_matrix
from netident.numerics.float64 import UNIT
from netident.structure.reducing.merging import merge_clones
from netident.structure.theory import theorems

_SCALES = (0.1, 1.0, 3.0, 10.0, 100.0)
"""Of the inputs: from where activations are nearly linear to where they saturate."""
_LARGEST_ERROR = 1e-10
"""Relative: a million roundings of float64, which only a network that cancels heavily reaches."""
_MARGIN = 4
"""How many times the rounding error a combination must vary by, to count as not constant."""
_CLEAR_FAILURE = 1e-7
"""A share of the maps' size that the rounding of fitted coefficients does not reach."""
_SEARCH_SECONDS = 2.0
"""The answer is unproved however long the search runs, so it is kept short."""
_SIZE_SAMPLES = 64
"""Only the outputs' order of magnitude is needed."""


@dataclass(frozen=True, eq=False)
class Independence:
    """Whether some nonzero combination of the maps is constant.

    Attributes:
        proved: False when `independent` rests on sampled values. A dependence that is not
            proved may fail between the samples, or by less than rounding.
        coefficients: For a dependence, `sum(coefficients[j] * map_j) + constant` is zero. They
            are rounded to floats, and the largest has size 1.
        constant: One number for each output.
    """

    independent: bool
    proved: bool
    reason: str
    coefficients: Floats | None = None
    constant: Floats | None = None

    def __bool__(self) -> bool:
        raise TypeError("Ask for .independent, and .proved, of an Independence.")

    def __str__(self) -> str:
        verdict = "Independent" if self.independent else "Dependent"
        lines = [
            f"{verdict} ({'proved' if self.proved else 'numerical, not proved'}): {self.reason}"
        ]
        if self.coefficients is not None and self.constant is not None:
            terms = (f"{c:+.6g} f{j}" for j, c in enumerate(self.coefficients) if c)
            lines.append(f"{' '.join(terms)} = {np.array2string(0.0 - self.constant, precision=6)}")
        return "\n".join(lines)


def independence(
    networks: Network | Iterable[Network], *, samples: int = 4_000, rng: Seed = DEFAULT_SEED
) -> Independence:
    """Decide whether the maps of several networks are independent, also of the constants.

    Given one network instead of a list, this concerns its outputs.

    Args:
        samples: Random inputs for the numerical test, which runs where no theorem applies.
    """
    alone = isinstance(networks, Network)
    graphs = on_same_inputs([networks] if isinstance(networks, Network) else networks)
    count = len(graphs[0].outputs) if alone else len(graphs)
    if len({len(graph.outputs) for graph in graphs}) > 1 or not len(graphs[0].outputs):
        raise InputError("The networks must all have the same number of outputs, one or more.")
    proof = None if any(graph.head for graph in graphs) else _prove(graphs, count)
    return _test(graphs, count, samples, generator(rng)) if proof is None else proof


def _prove(graphs: list[Graph], count: int) -> Independence | None:
    """Write each map as a combination of the inputs and of distinct neurons, and compare."""
    joint = side_by_side(graphs)[0]
    if joint.numbers and not all(map(_ignores_arithmetic, graphs)):
        return None
    merged = merge_clones(_with_affine_readout(joint), linear=True)
    if merged.bound:
        return None
    readout = merged.network.output
    rows = np.hstack([np.zeros((readout.width, 1)), *readout.weights.values()]).reshape(count, -1)
    coefficients = _null_vector(rows[:, rows.any(axis=0)])
    if coefficients is not None:
        constant = -coefficients @ readout.bias.reshape(count, -1)
        return Independence(False, True, "the same neurons cancel.", coefficients, constant)
    reason = _why_neurons_are_independent(merged.network)
    return None if reason is None else Independence(True, True, reason)


def _ignores_arithmetic(graph: Graph) -> bool:
    """Whether the proof only compares weights, so that floats can stand in for exact numbers.

    Sums and ratios cannot: three times the float nearest to 1/3 is not 1.
    """
    return all(layer.activation.identifiable for layer in graph.layers) and not node_clones(graph)


def _with_affine_readout(graph: Graph) -> Network:
    """The same map, with a last layer that takes over the weights of the affine outputs."""
    affine = graph.is_affine(graph.outputs)
    blocks = {s: w * affine[:, None] for s, w in graph.incoming(graph.outputs).items()}
    for source, block in graph.picker(graph.outputs).weights.items():
        blocks[source] = blocks.get(source, 0.0) + block * ~affine[:, None]
    return graph.hidden_network(Layer("output", blocks, graph.biases[graph.outputs] * affine))


def _null_vector(rows: Floats) -> Floats | None:
    """In exact arithmetic, the dependence of the first row that depends on earlier ones."""
    # Rows past that one would only add costly dependences, so they join in doubling steps.
    for power in range((len(rows) - 1).bit_length() + 1):
        leading = exact_matrix(rows[: 1 << power])
        echelon, rank = (leading * leading.transpose()).rref()
        if rank < leading.nrows():
            free = next(j for j in range(rank + 1) if echelon[j, j] == 0)
            entries = [*(-echelon[j, free] for j in range(free)), 1]
            largest = max(entries, key=abs)
            return np.pad([float(entry / largest) for entry in entries], (0, len(rows) - free - 1))
    return None


def _why_neurons_are_independent(network: Network) -> str | None:
    """For a network that is exactly merged and pruned. The inputs count as neurons too."""
    activations = {layer.activation for layer in network.hidden}
    if not activations:
        return "the maps are affine, with independent weights."
    activation, *others = activations
    if others or not (
        theorems.is_well_scaled(network) and theorems.is_layered(network, len(network.hidden))
    ):
        return None
    if activation.identifiable:
        return f"{theorems.IDENTIFIABLE_FAMILY}."
    shallow = all(set(layer.weights) == {INPUT} for layer in network.hidden)
    if theorems.is_tanh_like(activation):
        return f"{'Sussmann 1992' if shallow else theorems.AFFINE_SYMMETRIES}."
    if shallow and theorems.has_independent_kinks(activation):
        return f"{activation} neurons that bend in different places are independent."
    return None


def _test(graphs: list[Graph], count: int, samples: int, rng: np.random.Generator) -> Independence:
    """Sample the maps, and add the inputs at which a search refutes what the samples suggest."""
    scales = np.resize(_SCALES, max(samples, 8 * count))[:, None]
    points = scales * rng.normal(size=(len(scales), graphs[0].n_inputs))
    result = _test_on(graphs, count, points, scales)
    # Each counterexample rules out one dimension of the combinations.
    for _ in range(count):
        if (point := _counterexample(graphs, result, rng)) is None:
            break
        points = np.vstack([points, point])
        scales = np.vstack([scales, np.abs(point).max(initial=1.0)])
        result = _test_on(graphs, count, points, scales)
    return result


def _counterexample(
    graphs: list[Graph], found: Independence, rng: np.random.Generator
) -> Floats | None:
    """An input at which a sampled dependence fails, as behind a kink that no sample crossed."""
    if found.coefficients is None or found.constant is None or any(x.head for x in graphs):
        return None
    from netident.comparison import compare

    joint = _with_affine_readout(side_by_side(graphs)[0])
    mixing = np.kron(found.coefficients, np.eye(len(found.constant)))
    blocks = {source: mixing @ block for source, block in joint.output.weights.items()}
    readout = Layer("output", blocks, mixing @ joint.output.bias + found.constant)
    combination = Network(joint.n_inputs, (*joint.hidden, readout))
    zero = Network.from_layers([np.zeros((readout.width, joint.n_inputs))], None, [])
    size = np.abs(joint(rng.normal(size=(_SIZE_SAMPLES, joint.n_inputs)))).max() or 1.0
    return compare(
        combination, zero, atol=_CLEAR_FAILURE * size, timeout=_SEARCH_SECONDS, rng=rng
    ).witness


def _test_on(graphs: list[Graph], count: int, samples: Floats, scales: Floats) -> Independence:
    """Look for a combination whose change from its value at zero is no more than rounding."""
    total, points = len(samples), np.insert(samples, 0, 0.0, axis=0)
    networks = [graph.network() for graph in graphs]
    with np.errstate(all="ignore"):
        values, errors = (
            np.hstack([measure(x, points) for x in networks]).reshape(len(points), count, -1)
            for measure in (Network.__call__, forward_error)
        )
    if not np.isfinite(values).all():
        raise InputError("The networks overflow on inputs of size 100, so they cannot be sampled.")
    # The proved bound grows with depth until it would explain any difference.
    errors = np.fmin(errors, _LARGEST_ERROR * (1 + np.abs(values)))
    # Far points must not drown the rest, and each map is measured in its own rounding errors.
    weights = 1 / np.maximum(scales, 1)[:, :, None]
    changes = ((values[1:] - values[0]) * weights).swapaxes(1, 2).reshape(-1, count)
    noise = np.sqrt(np.sum(((errors[1:] + errors[0]) * weights) ** 2, axis=(0, 2)))
    noise = np.maximum(noise, 8 * UNIT * np.linalg.norm(changes, axis=0)) + 2.0**-500
    _, spreads, directions = np.linalg.svd(changes / noise, full_matrices=False)
    if spreads[-1] > _MARGIN * np.sqrt(count):
        reason = f"on {total:,} inputs, every combination varies by more than rounding."
        return Independence(True, False, reason)
    coefficients = directions[-1] / noise
    coefficients /= coefficients[np.argmax(np.abs(coefficients))]
    spread = np.abs(changes @ coefficients).max()
    reason = f"on {total:,} inputs, one combination varies by only {spread:.1e}."
    return Independence(False, False, reason, coefficients, -coefficients @ values[0])
