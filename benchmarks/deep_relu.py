"""Deep ReLU networks of unknown layout, from float64 queries."""

from functools import partial

import numpy as np

import netident as ni
from benchmarks.harness import Case, command, shared
from tests.support.deep import mixed_scales, wrongly_identified
from tests.support.networks import random_network

SEED, FRESH = 5000, 10
ERROR = 1e-8
# Layout: queries and seconds.
LIMITS = {
    "10-10-10-1": (14_000, 10),
    "10-20-20-1": (35_000, 40),
    "40-20-10-10-1": (60_000, 40),
    "80-40-20-1": (95_000, 35),
}
NARROW = (2, 8, 8, 1), (3, 8, 8, 1), (5, 8, 8, 8, 1), (10, 8, 8, 8, 8, 1)
"""Layouts whose neurons often switch on slivers only."""
NARROW_SEEDS = range(70_000, 70_125)


def error(network, truth):
    """The largest difference on 100,000 standard normal inputs, over the outputs' spread."""
    inputs = np.random.default_rng(SEED).standard_normal((100_000, truth.n_inputs))
    values = truth(inputs)
    return float(np.abs(network(inputs) - values).max() / values.std())


def target(layout):
    with np.load(shared(f"targets/{layout}.npz")) as arrays:
        weights, biases = ([arrays[f"{x}{k}"] for k in range(len(arrays) // 2)] for x in "Wb")
    return ni.Network.from_layers(weights, biases, "relu")


def one(build, folder):
    truth = build()

    def job():
        result = ni.recover(truth, truth.n_inputs)
        if not result.success:
            raise RuntimeError(result.message)
        return {"queries": result.queries, "error": partial(error, result.network, truth)}

    return job


def from_shell(layout, folder):
    ni.save(target(layout), folder / "target.safetensors")
    return command("recover", folder / "target.safetensors", "-o", folder / "found.safetensors")


def fresh(layout, bias, folder):
    """Networks that must be recovered within the query limit, or reported as failures."""
    sizes = tuple(map(int, layout.split("-")))
    truths = [random_network(sizes, rng=SEED + k, bias=bias) for k in range(FRESH)]

    def job():
        results = [ni.recover(x, x.n_inputs, max_queries=LIMITS[layout][0]) for x in truths]
        claimed = [(r.network, x) for r, x in zip(results, truths, strict=True) if r.success]
        return {
            "failures": FRESH - len(claimed),
            "queries": int(np.median([result.queries for result in results])),
            "error": lambda: max(error(*pair) for pair in claimed),
        }

    return job


def largest_difference(network, truth, box=None):
    """On a million inputs at mixed scales."""
    rng, largest = np.random.default_rng(0), 0.0
    for _ in range(50):
        inputs = mixed_scales(20_000, truth.n_inputs, rng, box)
        largest = max(largest, np.abs(network(inputs) - truth(inputs)).max())
    return float(largest)


def narrow(layout, seeds, box, folder):
    def job():
        queries, differences, wrong = [], [], 0
        for seed in seeds:
            truth = random_network(layout, rng=seed)
            result = ni.recover(truth, layout[0], box=box, max_queries=150_000)
            queries.append(result.queries)
            wrong += wrongly_identified(result, truth, box)
            if result.success:
                differences.append(largest_difference(result.network, truth, box))
        return {
            "failed": len(seeds) - len(differences),
            "false claims": sum(difference > 1e-6 for difference in differences),
            "wrongly identified": wrong,
            "queries": int(np.median(queries)),
            "worst difference": max(differences),
        }

    return job


def cases():
    for layout, (queries, seconds) in LIMITS.items():
        targets = {"queries": queries, "error": ERROR, "seconds": seconds}
        yield Case(f"recover ReLU {layout}", partial(one, partial(target, layout)), targets)
        for bias in (0.5, 5.0):
            yield Case(
                f"recover {FRESH} fresh ReLU {layout}, biases of size {bias:g}",
                partial(fresh, layout, bias),
                {"failures": 1, "error": ERROR, "seconds": FRESH * seconds},
                repeats=1,
            )
    yield Case("recover ReLU 80-40-20-1, command line", partial(from_shell, "80-40-20-1"))
    for layout, activation in [
        ((784, 32, 32, 10), "relu"),
        ((30, 64, 64, 1), "relu"),
        ((20, 16, 16, 16, 4), "leaky_relu(0.1)"),
    ]:
        build = partial(random_network, layout, activation, SEED)
        name = f"recover {activation} {'-'.join(map(str, layout))}"
        yield Case(name, partial(one, build), {"error": ERROR}, repeats=1)
    for seeds, box in ((NARROW_SEEDS, None), (NARROW_SEEDS[:25], (-1, 1))):
        for layout in NARROW:
            name = f"{len(seeds)} of narrow ReLU {'-'.join(map(str, layout))}"
            name += " in a box" if box else ""
            job = partial(narrow, layout, seeds, box)
            yield Case(
                name, job, {"false claims": 0, "wrongly identified": 0}, repeats=1, slow=True
            )
