"""Networks in a box with neurons that are always on, and those as tracing finds them."""

from dataclasses import replace

import numpy as np

from netident.network import Box, Network
from netident.oracle import Oracle
from netident.recovery.aiming_form import AimingForm
from netident.recovery.deep_relu.evidence import Evidence
from netident.recovery.deep_relu.measuring import Facet
from netident.recovery.deep_relu.partial_network import PartialNetwork, TracedNeuron
from netident.recovery.deep_relu.view import View
from netident.recovery.hinges import Hinges
from tests.support.deep import mixed_scales, plain_search

BOX = -1, 1


def network_with_always_on(layout, rng, always_on=1):
    """In the box, the last neurons of each middle layer are on, and the others switch evenly."""
    values, weights, biases = mixed_scales(20_000, layout[0], rng, BOX), [], []
    for index, width in enumerate(layout[1:]):
        weights.append(rng.normal(size=(width, len(values.T))) / len(values.T) ** 0.5 * 2)
        heights = values @ weights[-1].T
        biases.append(-np.quantile(heights, 0.4, axis=0))
        if 0 < index < len(layout) - 3:
            biases[-1][width - always_on :] = 2 * np.abs(heights[:, width - always_on :]).max(0)
        values = np.maximum(heights + biases[-1], 0)
    return Network.from_layers(weights, biases, "relu")


def view_of(network, rng, noise=1e-16):
    size = network.n_inputs
    search = plain_search(Oracle(network, size), rng)
    return View(replace(search, box=Box(-np.ones(size), np.ones(size)), noise=noise))


def traced_neurons(network, rng, kinks):
    """Those that switch, with exact weights and this many kinks each, found by bisection."""
    form, points = AimingForm.of(network), mixed_scales(20_000, network.n_inputs, rng, BOX)
    heights = form.hinges.evaluate(points)[0]
    kept = np.flatnonzero((heights < 0).any(axis=0))
    for level in form.hinges.levels:
        form = form.turned(np.setdiff1d(np.arange(level.start, level.stop), kept))
    first, neurons = form.hinges.first, []
    rows = form.hinges.weights[np.ix_(kept, np.r_[:first, first + kept])]
    hinges = Hinges(network.n_inputs, rows, form.hinges.level_of[kept])
    for key, row in enumerate(rows):
        on, off = (rng.choice(points[x * heights[:, kept[key]] > 0], kinks) for x in (1, -1))
        for _ in range(60):
            is_on = hinges.evaluate(middle := (on + off) / 2)[0][:, [key]] > 0
            on, off = np.where(is_on, middle, on), np.where(is_on, off, middle)
        slope = hinges.gradients(hinges.evaluate(on[:1])[0], row)[0, :-1]
        facet = Facet(on[0], slope / np.linalg.norm(slope), 1e-13, 1e-12, np.zeros((2, first - 1)))
        evidence, reads = Evidence(facet, on, np.full(kinks, 1e-13)), np.flatnonzero(row[first:])
        weights = row[:first], reads, row[first:][reads]
        neurons.append(
            TracedNeuron(key, evidence, *weights, reads[:0], hinges.level_of[key], 1e-13)
        )
    return PartialNetwork(network.n_inputs, neurons)
