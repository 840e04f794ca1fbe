"""Trained layers and blocks, from the answers that they really give."""

from dataclasses import replace
from functools import partial

import numpy as np

import netident as ni
from benchmarks import trained
from benchmarks.harness import Case, require, shared
from benchmarks.one_layer_training import COUNT, HELD_OUT_SEED, trained_layer
from benchmarks.recovery import in_float32, many, row, target
from tests.support.oracles import black_box, misidentified, relative_error


def as_it_is(network, _):
    return network


def through_softmax(network):
    logits, softmax = black_box(network, np.float32), require("scipy.special").softmax
    return lambda rows: softmax(logits(rows).astype(np.float32), axis=1)


ANSWERS = {
    "float64": (black_box, None),
    "float64 in a box": (black_box, (-1, 1)),
    "float32": (partial(black_box, dtype=np.float32), None),
    "float32 in a box": (partial(black_box, dtype=np.float32), (-1, 1)),
    "float32 softmax": (through_softmax, None),
    "6 decimals": (lambda network: lambda rows: network(rows).round(6), None),
    "4 decimals": (lambda network: lambda rows: network(rows).round(4), None),
}


def held_out(kind):
    """The method was tuned on another seed's networks. A false success is ten times too far off."""
    wrap, box = ANSWERS[kind]

    def prepare(_):
        networks = [trained_layer(index, HELD_OUT_SEED) for index in range(COUNT)]
        if "softmax" in kind:
            networks = [x for x in networks if x.n_outputs > 1]

        def job():
            rows, rng = [], np.random.default_rng(1)
            for network in networks:
                result = ni.recover(wrap(network), network.n_inputs, box=box, timeout=30)
                truth = replace(network, head="softmax") if "softmax" in kind else network
                points = rng.uniform(*box, (1000, network.n_inputs)) if box else None
                error = relative_error(result.network, truth, points) if result.success else 0
                marks = sum(map(np.sum, result.identified))
                wrong = misidentified(result, network)
                rows.append((result.success, error, result.queries, marks, wrong))
            success, errors, queries, marks, wrong = np.transpose(rows)
            return {
                "networks": len(rows),
                "failed": len(rows) - success.sum(),
                "worst error": errors.max(),
                "most queries": queries[success == 1].max(),
                "% identified": 100 * marks.sum() / sum(x.widths[0] for x in networks),
                "wrongly identified": wrong.sum(),
            }

        return job

    return Case(
        f"held-out layers, {kind}", prepare, {"wrongly identified": 0}, repeats=1, slow=True
    )


def close_neurons(result, truth):
    everything = replace(result, identified=(np.ones(result.network.widths[0], dtype=bool),))
    return result.network.widths[0] - misidentified(everything, truth)


def docking(_):
    network = ni.load(shared("models/docking_tanh.onnx"))

    def job():
        result = ni.recover(network, network.n_inputs)
        return {
            "queries": result.queries,
            "not within 1e-3": network.widths[0] - close_neurons(result, network),
            "not identified": network.widths[0] - result.identified[0].sum(),
            "wrongly identified": misidentified(result, network),
        }

    return job


def cases():
    for name, queries in [("trained_10-32-1", 20_000), ("trained_4-300-2", 100_000)]:
        yield row(f"float32 {name}", partial(target, name), queries, 1e-4, 5, in_float32)
    t5 = partial(trained.block, trained.T5, 0)
    yield replace(row("float32 T5-small block", t5, 200_000, 1e-4, 60, in_float32, 1), slow=True)
    blocks = [partial(trained.gated_block, index) for index in range(30)]
    yield row("SmolLM2 block", blocks[12], 40_000, 1e-6, 30, as_it_is, repeats=1)
    yield many("SmolLM2's blocks", blocks, 40_000, 1e-6, as_it_is)
    targets = {"seconds": 120, "megabytes": 1000, "not identified": 0, "wrongly identified": 0}
    yield Case("first layer of docking_tanh", docking, targets, repeats=1, slow=True)
    yield from map(held_out, ANSWERS)
