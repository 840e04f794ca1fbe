"""A slow oracle on eight workers, against the same recovery with no executor.

The oracle sleeps for each row, so that the number of cores does not limit the gain.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import netident as ni
from benchmarks.harness import Case, require
from tests.support.networks import random_network
from tests.support.oracles import Recorder, relative_error

WORKERS = 8
LEAST_SPEEDUP = 6
SEED = 800_000


@dataclass
class Slow:
    network: ni.Network
    seconds_per_row: float

    def __call__(self, rows):
        time.sleep(self.seconds_per_row * len(rows))
        return self.network(rows)


def threads():
    return ThreadPoolExecutor(WORKERS)


@contextmanager
def dask():
    require("distributed")
    from tests.cluster.local import local_cluster

    with local_cluster(WORKERS) as client:
        client.run(lambda: ni.recover and None)  # Workers import netident before the clock starts.
        yield client.get_executor()


def rounds(network):
    """With no executor, each request of these small networks is one call."""
    function = Recorder(network)
    ni.recover(function, network.n_inputs)
    return len(function.batches)


def spread_over(workers, layout, activation, seconds_per_row):
    def prepare(_):
        network, stack = random_network(layout, activation, SEED), ExitStack()
        requests, executor = rounds(network), stack.enter_context(workers())

        def timed(executor):
            start = time.perf_counter()
            result = ni.recover(Slow(network, seconds_per_row), layout[0], executor=executor)
            seconds = time.perf_counter() - start
            if not result.success or relative_error(result.network, network) > 1e-6:
                raise RuntimeError(result.message)
            return result.queries, seconds

        def job():
            with stack:
                (queries, seconds), (_, alone) = timed(executor), timed(None)
            return {
                "seconds": seconds,
                "seconds alone": alone,
                "speedup": alone / seconds,
                "share of the time alone": seconds / alone,
                "queries": queries,
                "rounds": requests,
            }

        return job

    return prepare


def cases():
    # Dask adds tens of milliseconds to each round, so it needs slower rows than threads do.
    for workers, layout, seconds_per_row in (
        (threads, (10, 8, 1), 0.05),
        (threads, (64, 16, 1), 0.02),
        (dask, (10, 8, 1), 0.25),
        (dask, (64, 16, 1), 0.1),
    ):
        for activation in ("relu", "tanh"):
            yield Case(
                f"{'-'.join(map(str, layout))} {activation}, {seconds_per_row:g} s a row, "
                f"{workers.__name__}",
                spread_over(workers, layout, activation, seconds_per_row),
                targets={"share of the time alone": 1 / LEAST_SPEEDUP},
                repeats=1,
                slow=workers is dask,
            )
