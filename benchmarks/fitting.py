"""Sample tables, through Python and the command line, beside SciPy's `least_squares`."""

import time

import numpy as np

import netident as ni
from benchmarks.harness import Case, command, require
from benchmarks.training import control_task, train
from netident.formats.tables import read_table
from netident.network.parameters import flatten, parameter_jacobian, unflatten
from tests.support.networks import random_network
from tests.support.oracles import relative_error
from tests.support.tables import sample_table, standard_scores

FIRST_SEED = 600_000
TRAINED_SEEDS = range(610_000, 610_020)
"""The order of the searches was tuned on other seeds."""


def table(layout, n_rows, noise=0.0, seed=0, activation="tanh", bias=0.5):
    truth = random_network(layout, activation, FIRST_SEED + seed, bias=bias)
    return truth, *sample_table(truth, layout[0], n_rows, noise, seed)


def once(*problem, activation="tanh", given=True):
    def prepare(_):
        truth, inputs, targets = table(*problem, activation=activation)

        def job():
            result = ni.fit(inputs, targets, activation=activation if given else None)
            if not result.success or result.network.widths != truth.widths:
                raise RuntimeError(str(result))
            return {"error": lambda: relative_error(result.network, truth)}

        return job

    return prepare


def with_scipy(*problem):
    """Told the true widths and given the exact Jacobian, from one random start."""

    def prepare(_):
        least_squares = require("scipy.optimize").least_squares
        truth, inputs, targets = table(*problem)
        start = random_network(problem[0], "tanh", 1)

        def job():
            solution = least_squares(
                lambda vector: (unflatten(start, vector)(inputs) - targets).ravel(),
                flatten(start),
                lambda vector: parameter_jacobian(unflatten(start, vector), inputs)[:, 0],
                max_nfev=500,
            )
            return {"error": lambda: relative_error(unflatten(start, solution.x), truth)}

        return job

    return prepare


def campaign(layout, n_rows, noise, count):
    """Fresh networks, every other one with large biases."""

    def job():
        failed, false, wrong_width, seconds, errors, scores = 0, 0, 0, [], [], []
        for seed in range(count):
            truth, inputs, targets = table(layout, n_rows, noise, seed, bias=(0.5, 1.5)[seed % 2])
            start = time.perf_counter()
            result = ni.fit(inputs, targets, activation="tanh", rng=seed)
            seconds.append(time.perf_counter() - start)
            if not result.success:
                failed += 1
                continue
            errors.append(relative_error(result.network, truth))
            false += errors[-1] > max(1e-9, 10 * noise / targets.std())
            if result.network.widths != truth.widths:
                wrong_width += 1
            elif noise:
                scores.extend(standard_scores(result, truth))
        figures = {"failed": failed, "false claims": false, "wrong width": wrong_width}
        figures |= {
            "worst error": max(errors),
            "median": np.median(seconds),
            "slowest": max(seconds),
        }
        if noise:
            covered = 100 * np.mean(np.abs(scores) < 1.96)
            figures |= {"% covered": covered, "% missed": 100 - covered}
        return figures

    return lambda _: job


def trained_tables(_):
    """Noisy tables of trained 6-6-1 controllers. Neither depth nor activation is given."""
    tables = []
    for seed in TRAINED_SEEDS:
        rng = np.random.default_rng(seed)
        truth = train("MLPRegressor", *control_task(6, rng), (6,), 0, rng)
        inputs = rng.uniform(-2, 2, (2000, 6))
        tables.append((inputs, truth(inputs)[:, 0] + 0.01 * rng.normal(size=2000)))

    def job():
        results = [ni.fit(*table) for table in tables]
        return {
            "failed": sum(not result.success for result in results),
            "wrong depth": sum(len(result.network.widths) != 1 for result in results),
        }

    return job


def write_csv(folder, *columns):
    values = np.hstack(columns)
    header = ",".join([*(f"x{index}" for index in range(values.shape[1] - 1)), "y"])
    np.savetxt(folder / "table.csv", values, "%.17g", ",", header=header, comments="")
    return folder / "table.csv"


def from_csv(*problem):
    def prepare(folder):
        path = write_csv(folder, *table(*problem)[1:])
        return command("fit", path, "--target", "y", "--activation", "tanh")

    return prepare


def reading(suffix, n_rows=200_000):
    def prepare(folder):
        values = np.random.default_rng(0).normal(size=(n_rows, 10))
        path = write_csv(folder, values)
        np.save(path.with_suffix(".npy"), values)
        require("duckdb").read_csv(str(path)).write_parquet(str(path.with_suffix(".parquet")))
        return lambda: {"rows": len(read_table(path.with_suffix(suffix)).numbers())}

    return prepare


def cases():
    exact, noisy = ((20, 20, 1), 1323), ((6, 9, 1), 5000, 1e-3)
    for name, problem, targets in [
        ("tanh 20-20-1, 1,323 rows", exact, {"error": 1e-9, "seconds": 1.5}),
        ("tanh 6-9-1, 5,000 noisy rows", noisy, {"seconds": 3}),
    ]:
        yield Case(name, once(*problem), targets, {"SciPy": with_scipy(*problem)}, repeats=1)
        yield Case(f"{name}, activation unknown", once(*problem, given=False), repeats=1)
        yield Case(f"{name}, command line", from_csv(*problem), repeats=1)
    yield Case("ReLU 8-12-1, 2,000 rows", once((8, 12, 1), 2000, activation="relu"))
    yield Case("tanh 10-10-10-1, 2,500 rows", once((10, 10, 10, 1), 2500), repeats=1)
    yield Case("tanh 30-20-5, 3,000 rows", once((30, 20, 5), 3000), repeats=1)
    yield Case("tanh 6-9-1, 50,000 noisy rows", once((6, 9, 1), 50_000, 1e-3), repeats=1)
    yield Case(
        "tanh 6-9-1, 300,000 noisy rows, activation unknown",
        once((6, 9, 1), 300_000, 1e-3, given=False),
        repeats=1,
        slow=True,
    )
    for suffix in (".csv", ".parquet", ".npy"):
        yield Case(f"read 200,000 x 10 from {suffix}", reading(suffix))

    honest = {"failed": 2, "false claims": 0, "wrong width": 2}
    yield Case(
        "20 of tanh 20-20-1",
        campaign(*exact, 0.0, 20),
        honest | {"worst error": 1e-9},
        repeats=1,
        slow=True,
    )
    yield Case(
        "20 of noisy tanh 6-9-1",
        campaign(*noisy, 20),
        honest | {"% covered": 99, "% missed": 10},
        repeats=1,
        slow=True,
    )
    targets = {"failed": 2, "wrong depth": 2}
    yield Case("20 of noisy trained ReLU 6-6-1", trained_tables, targets, repeats=1, slow=True)
