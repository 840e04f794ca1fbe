"""One hidden layer: float64, float32 and boxes, through Python and the command line."""

import time
from functools import partial

import numpy as np

import netident as ni
from benchmarks import trained
from benchmarks.harness import Case, command, require, shared
from netident.cli.demo import digits_network
from tests.support.networks import random_network
from tests.support.oracles import black_box, relative_error

SMOOTH = ["elu", "softplus", "silu", "gelu", "gelu_tanh", "tanh", "sigmoid"]
FIRST_SEED = 500_000


class Timed:
    """A function, and the time spent inside it."""

    def __init__(self, function):
        self.function, self.seconds = function, 0.0

    def __call__(self, rows):
        start = time.perf_counter()
        values = self.function(rows)
        self.seconds += time.perf_counter() - start
        return values


def target(layout):
    return ni.load(shared(f"targets/{layout}.npz"), activation="relu")


def in_onnxruntime(network, folder):
    ni.save(network, folder / "model.onnx", dtype="float32")
    session = require("onnxruntime").InferenceSession(folder / "model.onnx")
    name = session.get_inputs()[0].name
    return lambda rows: session.run(None, {name: rows.astype(np.float32)})[0]


def in_float64(network, _):
    return black_box(network)


def in_float32(network, _):
    return black_box(network, np.float32)


def once(make, wrap=in_float64, **options):
    def prepare(folder):
        network = make()
        oracle, points = wrap(network, folder), None
        if "box" in options:
            points = np.random.default_rng(1).uniform(*options["box"], (1000, network.n_inputs))

        def job():
            function, start = Timed(oracle), time.perf_counter()
            result = ni.recover(function, network.n_inputs, **options)
            own = time.perf_counter() - start - function.seconds
            if not result.success:
                raise RuntimeError(str(result))
            return {
                "queries": result.queries,
                "floor": result.floor,
                "error": lambda: relative_error(result.network, network, points),
                "own/oracle time": own / function.seconds,
            }

        return job

    return prepare


def campaign(makers, targets, wrap=in_float64):
    """Many networks, each once. A success with ten times the allowed error counts as false."""

    def prepare(folder):
        def job():
            rows = []
            for seed, make in enumerate(makers):
                network = make()
                function, start = wrap(network, folder), time.perf_counter()
                result = ni.recover(function, network.n_inputs, rng=seed)
                seconds, error = (
                    time.perf_counter() - start,
                    relative_error(result.network, network),
                )
                false = result.success and error > 10 * max(targets["error"], 1e-7)
                false |= result.minimal and sum(result.network.widths) > sum(network.widths)
                rows.append((result.success, false, result.queries, error, seconds))
            success, false, queries, errors, seconds = np.transpose(rows)
            within = (success == 1) & (queries <= targets["queries"]) & (errors <= targets["error"])
            return {
                "failed": len(rows) - success.sum(),
                "false claims": false.sum(),
                "outside targets": len(rows) - within.sum(),
                "most queries": queries.max(),
                "worst error": errors[success == 1].max(),
                "slowest": seconds.max(),
            }

        return job

    return prepare


def row(name, make, queries, error, seconds, wrap=in_float64, repeats=3, **options):
    targets = {"queries": queries, "error": error, "seconds": seconds, "megabytes": 1000}
    if name in ("ReLU 784-128-1", "T5-small block"):
        targets["own/oracle time"] = 1
    return Case(name, once(make, wrap, **options), targets, repeats=repeats)


def many(name, makers, queries, error, wrap=in_float64, may_fail=0):
    prepare = campaign(makers, {"queries": queries, "error": error}, wrap)
    targets = {"failed": may_fail, "false claims": 0}
    return Case(f"{len(makers)} of {name}", prepare, targets, repeats=1, slow=True)


def fresh(layout, activation, count=100):
    return [partial(random_network, layout, activation, FIRST_SEED + k) for k in range(count)]


def from_file(make, *options):
    def prepare(folder):
        ni.save(make(), folder / "hidden.onnx")
        return command("recover", folder / "hidden.onnx", "-o", folder / "found.onnx", *options)

    return prepare


def cases():
    relu = [("64-32-1", 3000, 0.1), ("784-32-1", 30_000, 0.5), ("784-128-1", 120_000, 2)]
    smooth = [(g, (784, 64, 1), 65_000) for g in SMOOTH] + [(g, (20, 100, 1), 9000) for g in SMOOTH]
    smooth.append(("gelu", (64, 128, 64), 5000))
    digits = partial(trained.classifier, "digits", 36)

    for layout, queries, seconds in relu:
        yield row(f"ReLU {layout}", partial(target, layout), queries, 1e-9, seconds)
    yield row("trained 64-36-10", digits, 1200, 1e-8, 0.1)
    yield row("trained 30-128-2", partial(trained.classifier, "breast_cancer", 128), 7000, 1e-8, 2)
    yield row("trained 561-500-6", partial(trained.classifier, "synthetic", 500), 100_000, 1e-8, 3)
    yield row("T5-small block", partial(trained.block, trained.T5, 0), 20_000, 1e-7, 10)
    yield row("MiniLM block", partial(trained.block, trained.MINILM, 0), 30_000, 1e-6, 30)
    for g, layout, queries in smooth:
        yield row(f"{g} {'-'.join(map(str, layout))}", fresh(layout, g)[0], queries, 1e-8, 1)

    yield row("float32 ReLU 784-32-1", partial(target, "784-32-1"), 50_000, 1e-4, 1, in_float32)
    yield row("float32 trained 64-36-10, onnxruntime", digits, 10_000, 1e-4, 5, in_onnxruntime)
    yield row("float32 tanh 50-32-1", fresh((50, 32, 1), "tanh")[0], 17_000, 1e-4, 5, in_float32)
    yield row("demo network in its pixel range", digits_network, 20_000, 1e-8, 5, box=(0, 16))
    yield Case("ReLU 784-1280-1", once(fresh((784, 1280, 1), "relu")[0]), repeats=1, slow=True)

    yield Case("command: --help", lambda _: command("--help"), {"seconds": 0.3})
    yield Case("command: demo", lambda _: command("demo"), {"seconds": 5})
    yield Case("command: recover 64-36-10", from_file(digits_network))
    yield Case("command: recover 784-128-1", from_file(fresh((784, 128, 1), "relu")[0]))

    for layout, queries, _ in relu:
        sizes = tuple(map(int, layout.split("-")))
        yield many(f"ReLU {layout}", fresh(sizes, "relu"), queries, 1e-9, may_fail=1)
    for g, layout, queries in smooth:
        yield many(f"{g} {'-'.join(map(str, layout))}", fresh(layout, g), queries, 1e-8, may_fail=1)
    for name, model, count, queries, error in [
        ("T5-small's blocks", trained.T5, 12, 20_000, 1e-7),
        ("MiniLM's blocks", trained.MINILM, 6, 30_000, 1e-6),
    ]:
        yield many(name, [partial(trained.block, model, k) for k in range(count)], queries, error)
    yield many("float32 ReLU 784-32-1", fresh((784, 32, 1), "relu"), 50_000, 1e-4, in_float32, 1)
    yield many("float32 tanh 50-32-1", fresh((50, 32, 1), "tanh"), 17_000, 1e-4, in_float32, 10)
