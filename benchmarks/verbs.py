"""Every verb, through Python and the command line, on trained networks stored in float32."""

from functools import partial

import numpy as np

import netident as ni
from benchmarks.harness import Case, command
from benchmarks.training import control_task, large_digits, train
from tests.support.disguises import disguise, store

SEED = 7
"""No method was tuned on these networks."""
RADIUS = 0.01


def controller(rng, shallow):
    X, y = control_task(6, rng)
    return X, train("MLPRegressor", X, y, (16,) if shallow else (32, 32), 0, rng)


def classifier(rng, shallow):
    X, y = large_digits(rng)
    return X, train("MLPClassifier", X, y, (256,) if shallow else (256, 128), 0, rng, epochs=8)


class Inputs:
    """A network, its disguise and its 8-bit copy, with their files and the training rows."""

    def __init__(self, build, folder, shallow):
        self.folder = folder
        self.rows, self.network = build(np.random.default_rng(SEED), shallow)
        self.twin = store(disguise(self.network, SEED))
        self.rounded = ni.Network.from_layers(
            [in_8_bits(*layer.weights.values()) for layer in self.network.layers],
            [layer.bias for layer in self.network.layers],
            "relu",
        )
        self.a, self.b, self.c = (folder / f"{name}.onnx" for name in "abc")
        for network, path in ((self.network, self.a), (self.twin, self.b), (self.rounded, self.c)):
            ni.save(network, path)
        self.out = "-o", folder / "out.onnx"

    def table(self, rows):
        np.savetxt(path := self.folder / "rows.csv", rows, delimiter=",", fmt="%.17g")
        return path


def in_8_bits(weights):
    step = np.abs(weights).max() / 127
    return np.float32(np.round(weights / step) * step)


def sure(result, answer):
    if not answer(result):
        raise RuntimeError(str(result))


def succeeded(result):
    return result.success


def equivalent(result):
    return result.verdict is ni.Verdict.EQUIVALENT


def recover(x):
    python = partial(ni.recover, x.network, x.network.n_inputs)
    return lambda: sure(python(), succeeded), ["recover", x.a, *x.out]


def fit(x):
    """The small network's own table, or that of the large one's first eight inputs."""
    n_inputs = min(x.network.n_inputs, 8)
    count = 2000 if x.network.n_inputs < 100 else 100_000
    rng = np.random.default_rng(SEED)
    teacher = train("MLPRegressor", *control_task(n_inputs, rng), (n_inputs,), 0, rng)
    X = rng.uniform(-2, 2, (count, n_inputs))
    y = teacher(X)[:, 0] + 0.01 * rng.normal(size=count)
    return lambda: sure(ni.fit(X, y), succeeded), ["fit", x.table(np.column_stack([X, y])), *x.out]


def compare(x):
    return lambda: sure(ni.compare(x.network, x.twin), equivalent), ["compare", x.a, x.b]


def compare_on_data(x):
    return (
        partial(ni.compare, x.a, x.c, data=x.rows, atol=10.0),
        ["compare", x.a, x.c, "--data", x.table(x.rows), "--atol", 10],
    )


def compare_classes_on_a_box(x):
    clearest = np.diff(np.sort(x.network(x.rows)))[:, -1].argmax()
    low, high = x.rows[clearest] - RADIUS, x.rows[clearest] + RADIUS
    box = ",".join(f"{a}:{b}" for a, b in zip(low, high, strict=True))
    return (
        lambda: sure(
            ni.compare(x.network, x.rounded, box=(low, high), same_class=True), equivalent
        ),
        ["compare", x.a, x.c, f"--box={box}", "--same-class"],
    )


def align(x):
    return partial(ni.align, x.network, x.twin), ["align", x.a, x.b, *x.out]


def inspect(x):
    return partial(ni.inspect, x.twin), ["inspect", x.b]


def reduce(x):
    return partial(ni.reduce, x.twin), ["reduce", x.b, *x.out]


def convert(x):
    out = x.folder / "out.safetensors"
    return lambda: ni.save(ni.load(x.a), out), ["convert", x.a, "-o", out]


def probes(x):
    return partial(ni.probes, x.network), ["probes", x.a, "-o", x.folder / "a.probes"]


def verify(x):
    (made := ni.probes(x.network)).save(path := x.folder / "a.probes")
    return lambda: sure(ni.verify(made, x.twin), bool), ["verify", path, x.b]


def twin(x):
    rows = x.rows[:200]
    return partial(ni.twin, x.network, rows), ["twin", x.a, x.table(rows), *x.out]


def amalgam(x):
    return partial(ni.graph.amalgam, x.network, x.rounded), ["amalgam", x.a, x.c, *x.out]


def anchor(x):
    return partial(ni.graph.anchor, x.network, {0: 1.5}), ["anchor", x.a, "0=1.5", *x.out]


VERBS = (
    *(recover, fit, compare, compare_on_data, compare_classes_on_a_box, align, inspect, reduce),
    *(convert, probes, verify, twin, amalgam, anchor),
)


def prepare(verb, build, in_python, folder):
    python, arguments = verb(Inputs(build, folder, shallow=verb is recover))

    def job():
        python()

    return job if in_python else command(*arguments)


def cases():
    for verb in VERBS:
        for size, build in (("small", controller), ("large", classifier)):
            for interface in ("Python", "command"):
                name = f"{verb.__name__.replace('_', ' ')}, {size}, {interface}"
                job = partial(prepare, verb, build, interface == "Python")
                yield Case(name, job, repeats=2 if size == "small" else 1)
