"""Deep tanh and sigmoid networks, with the layout unknown."""

from functools import partial

import netident as ni
from benchmarks.harness import Case, shared
from benchmarks.recovery import fresh, from_file, many, row
from tests.support.networks import random_network

FIRST_SEED = 700_000


def with_large_biases(layout, count):
    return [partial(random_network, layout, "tanh", FIRST_SEED + k, bias=2) for k in range(count)]


def mnist():
    return ni.load(shared("models/mnist_sigmoid.onnx"))


def cases():
    for layout, queries, seconds in [((10, 10, 10, 1), 3000, 2), ((20, 20, 20, 1), 10_000, 60)]:
        name, makers = f"tanh {'-'.join(map(str, layout))}", fresh(layout, "tanh", 10)
        yield row(name, makers[0], queries, 1e-9, seconds)
        yield Case(f"{name}, command line", from_file(makers[0]), repeats=1)
        yield many(name, makers, queries, 1e-9, may_fail=1)
        yield many(
            f"{name}, large biases", with_large_biases(layout, 10), queries, 1e-9, may_fail=1
        )
    yield row("sigmoid MNIST 784-64-32-10", mnist, 120_000, 1e-6, 120, repeats=1)
