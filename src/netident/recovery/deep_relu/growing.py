"""Several missing neurons at once. Nothing here asks the oracle.

After a fit, the known neurons make up for most of a missing one, so that a new neuron gains little
on its own. A joint fit with a few to spare lets each find its place, and the rest are dropped.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from netident.network import Layer, Network
from netident.network.parameters import features_of, rows_of, with_rows
from netident.recovery.deep_relu.answers import Answers, robust_loss
from netident.recovery.deep_relu.descending import descended
from netident.recovery.deep_relu.mending import Mender, Place
from netident.recovery.deep_relu.neuron_fit import with_ridge
from netident.recovery.deep_relu.view import View

NARROW = 3
"""A last layer with fewer neurons is mostly one that tracing has put a level too high."""
MOST_FAINT = 10
"""Added in a row. Weight decay leaves up to five in a layer of 64."""
WIDESPREAD = 0.95
"""A quantile of the misfit. Rarer faults are mended after the fit, when they stand out."""
CLEAR_GAIN = 0.85
"""Of the loss. A neuron that only takes up errors of tracing leaves more."""
AT_ONCE = 3
"""In the last layer, besides one in another. About every second finds a place."""
SPARE = 1.05, 5.0
"""A factor on the loss, and a loss besides. A neuron whose removal costs no more is not needed."""


def likely_layers(widths: Sequence[int]) -> tuple[list[int], list[int]]:
    """For a missing neuron: the last layer, where most are faint; and the others."""
    last = max((k for k, x in enumerate(widths) if x >= NARROW), default=0)
    return [last], [k for k in range(len(widths)) if k != last]


def with_faint_neurons(view: View, network: Network, answers: Answers) -> Network:
    """One by one. They show best beside traced neurons, before a fit has bent those."""
    for _ in range(MOST_FAINT if any(network.widths) else 0):
        mender = Mender(network, answers, view.rng)
        if np.quantile(mender.misfits, WIDESPREAD) < 1:
            break
        goal = CLEAR_GAIN * robust_loss(mender.misfits)
        for depths in filter(None, likely_layers(network.widths)):
            view.search.oracle.check_time()
            if answers.robust_loss(wider := mender.with_neuron_added(depths).network) < goal:
                break
        else:
            break
        network = wider
    return network


def grown(view: View, network: Network, answers: Answers) -> Network:
    """With a few more neurons, as far as a joint fit needs them."""
    widths, (last, others) = network.widths, likely_layers(network.widths)
    for depths in filter(None, [last] * AT_ONCE + [others]):
        view.search.oracle.check_time()
        wider = Mender(network, answers, view.rng).with_neuron_added(depths).network
        network = min(wider, network, key=answers.robust_loss)
    return pruned(descended(view, network, answers), answers, widths)


def pruned(network: Network, answers: Answers, kept: Sequence[int]) -> Network:
    """Without the spare neurons among those after the first `kept` of each layer."""
    for place in added_places(network, kept):
        fewer = without_neuron(network, place, answers)
        if answers.robust_loss(fewer) < SPARE[0] * answers.robust_loss(network) + SPARE[1]:
            network = fewer
    return network


def added_places(network: Network, kept: Sequence[int]) -> list[Place]:
    """From the last to the first, so that each stays valid when earlier ones in the list go."""
    pairs = enumerate(zip(kept, network.widths, strict=False))
    return [Place(depth, k) for depth, (old, new) in pairs for k in range(max(old, 1), new)][::-1]


def without_neuron(network: Network, place: Place, answers: Answers) -> Network:
    """Its readers take the closest mixture of what else they read."""
    (depth, index), values = place, network.trace(answers.points)[1]
    scale, layers = 1 / answers.tolerances[:, None], list[Layer]()
    output = values[depth][:, [index]] * scale
    values[depth] = np.delete(values[depth], index, axis=1)
    for number, layer in enumerate(network.layers):
        if number == depth:
            layer = with_rows(layer, np.delete(rows_of(layer), index, axis=0))
        elif (block := layer.weights.get(depth)) is not None:
            layer = replace(layer, weights={**layer.weights, depth: np.delete(block, index, 1)})
            read = features_of(layer, values) * scale
            mixture = np.linalg.solve(with_ridge(read.T @ read), read.T @ output)
            layer = with_rows(layer, rows_of(layer) + block[:, [index]] * mixture.T)
        layers.append(layer)
    return replace(network, layers=tuple(layers))
