"""Deep ReLU networks of unknown layout, random and trained."""

from functools import partial
from itertools import product

import numpy as np

import netident as ni
from benchmarks.harness import Case, command, shared
from benchmarks.training import COUNT, large_digits, narrow_classifier, train, trained
from tests.support.deep import mixed_scales, wrongly_identified
from tests.support.networks import random_network
from tests.support.oracles import black_box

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
NARROW_SEEDS, BOX_SEEDS = range(940_000, 940_125), range(950_000, 950_025)
TRAINING_SEED = 9
"""The method was tuned on the networks of earlier seeds."""
# Name: file, box, whether answers are float32, queries and seconds.
REAL = {
    "trained 2-25-25-1": ("targets/trained_2-25-25-1.npz", None, False, 100_000, 20),
    "robot dog 5-32-32-5": ("models/cersyve_robot_dog.onnx", None, False, 100_000, 20),
    "trained 64-32-16-10": ("targets/trained_64-32-16-10.npz", None, False, 100_000, 20),
    "MNIST 784-75-75-10": ("models/omlt_logsoftmax.onnx", None, False, 120_000, 10),
    "leaky MNIST, six layers of 20": ("models/mnist_leaky.onnx", None, False, 400_000, 60),
    "ACAS Xu in a box": ("models/acas_1_1.onnx", (-0.5, 0.5), False, 1_920_000, 300),
    "TaxiNet": ("models/taxinet_conv.onnx", None, False, 36_000, 20),
    "TaxiNet in its pixel range": ("models/taxinet_conv.onnx", (0, 1), False, 200_000, 20),
    "MNIST 784-75-75-10 in its pixel range": (
        "models/omlt_logsoftmax.onnx",
        (0, 1),
        False,
        240_000,
        40,
    ),
    "leaky MNIST in its pixel range": ("models/mnist_leaky.onnx", (0, 1), False, 400_000, 60),
    "float32 TaxiNet": ("models/taxinet_conv.onnx", None, True, 108_000, 30),
    "float32 TaxiNet in its pixel range": ("models/taxinet_conv.onnx", (0, 1), True, 300_000, 60),
    "float32 64-32-16-10": ("targets/trained_64-32-16-10.npz", None, True, 100_000, 20),
    "float32 10-20-20-1": ("targets/10-20-20-1.npz", None, True, 60_000, 30),
    "float32 80-40-20-1": ("targets/80-40-20-1.npz", None, True, 156_000, 30),
}


def error(network, truth, box=None):
    """The largest difference on 100,000 normal or uniform inputs, over the outputs' spread."""
    rng, shape = np.random.default_rng(SEED), (100_000, truth.n_inputs)
    inputs = rng.standard_normal(shape) if box is None else rng.uniform(*box, shape)
    values = truth(inputs)
    return float(np.abs(network(inputs) - values).max() / values.std())


def target(layout):
    return reference(f"targets/{layout}.npz")


def reference(file):
    if not file.endswith(".npz"):
        return ni.load(shared(file))
    with np.load(shared(file)) as arrays:
        weights, biases = ([arrays[f"{x}{k}"] for k in range(len(arrays) // 2)] for x in "Wb")
    return ni.Network.from_layers(weights, biases, "relu")


def one(build, folder, box=None, single=False, timeout=600):
    truth = build()
    function = black_box(truth, np.float32) if single else truth

    def job():
        result = ni.recover(function, truth.n_inputs, box=box, timeout=timeout)
        if not result.success:
            raise RuntimeError(result.message)
        return {"queries": result.queries, "error": partial(error, result.network, truth, box)}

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
            "worst difference": max(differences, default=0.0),
        }

    return job


def is_false(network, truth, box, single):
    """In float32: off by ten times the tolerance, which grows with the point outside a box."""
    if not single:
        return largest_difference(network, truth, box) > 1e-5
    inputs = mixed_scales(200_000, truth.n_inputs, np.random.default_rng(0), box)
    sizes = np.sqrt(np.mean(inputs**2, axis=1, keepdims=True)).clip(min=1)
    values = truth(inputs) / sizes
    return np.abs(network(inputs) / sizes - values).max() > 1e-3 * values.std()


def held_out(indices, box, single, folder):
    truths = [trained(index, TRAINING_SEED) for index in indices]

    def job():
        run = partial(ni.recover, box=box, max_queries=600_000, timeout=180)
        pairs = [(run(black_box(x, np.float32) if single else x, x.n_inputs), x) for x in truths]
        claimed = [(result.network, x, box) for result, x in pairs if result.success]
        return {
            "failed": len(pairs) - len(claimed),
            "false claims": lambda: sum(is_false(*x, single) for x in claimed),
            "wrongly identified": sum(wrongly_identified(*pair, box) for pair in pairs),
            "queries": int(np.median([result.queries for result, _ in pairs])),
        }

    return job


def wide_classifier():
    rng = np.random.default_rng(1)
    return train("MLPClassifier", *large_digits(rng), (256,) * 4, 0, rng, epochs=20)


def first_layer(folder):
    truth = wide_classifier()

    def job():
        result = ni.recover(truth, truth.n_inputs, timeout=100)
        return {
            "queries": result.queries,
            "not identified": truth.widths[0] - result.identified[0].sum(),
            "wrongly identified": partial(wrongly_identified, result, truth),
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
    for seeds, box in ((NARROW_SEEDS, None), (BOX_SEEDS, (-1, 1))):
        for layout in NARROW:
            name = f"{len(seeds)} of narrow ReLU {'-'.join(map(str, layout))}"
            name += " in a box" if box else ""
            job = partial(narrow, layout, seeds, box)
            yield Case(
                name, job, {"false claims": 0, "wrongly identified": 0}, repeats=1, slow=True
            )
    for name, (file, box, single, queries, seconds) in REAL.items():
        targets = {"queries": queries, "error": 1e-4 if single else 1e-7, "seconds": seconds}
        job = partial(one, partial(reference, file), box=box, single=single)
        yield Case(f"recover {name}", job, targets, repeats=1, slow=seconds > 60)
    for seed in (0, 1):
        targets = {"queries": 200_000, "error": 1e-7, "seconds": 60}
        job = partial(one, partial(narrow_classifier, seed), timeout=120)
        yield Case(f"recover trained 784-8x8-1, seed {seed}", job, targets, repeats=1, slow=True)
    targets = {"seconds": 120, "megabytes": 1000, "not identified": 0, "wrongly identified": 0}
    yield Case("first layer of trained 784-256x4-10", first_layer, targets, repeats=1, slow=True)
    targets = {"failed": COUNT // 10, "false claims": 0, "wrongly identified": 0}
    for single, box in product((False, True), (None, (-1, 1))):
        name = f"{COUNT} of trained deep ReLU{' in float32' * single}{' in a box' * bool(box)}"
        job = partial(held_out, range(COUNT), box, single)
        yield Case(name, job, targets, repeats=1, slow=True)
