"""Every kind of source reaches the workers, once."""

import os
import shlex
import sys
import threading

import numpy as np
import onnxruntime
import pytest

import netident as ni
from netident.oracle import Oracle
from netident.parallel import pickling
from tests.cluster.functions import NETWORK, CannotArrive, Heavy
from tests.cluster.local import eventually, is_running

ROWS = np.arange(32.0).reshape(8, 4)

SCRIPT = """
import os, pathlib, sys, uuid
from spread_weights import network

(pathlib.Path(__file__).parent / f"{os.getpid()}.{uuid.uuid4()}.start").touch()
if __name__ == "__main__":
    for line in sys.stdin:
        print(*network([list(map(float, line.split()))])[0], flush=True)
"""
WEIGHTS = """
import numpy as np
network = lambda x: np.maximum(x @ np.array({0}) + {1}, 0) @ np.array({2}) + {3}
"""
BY_NAME = [
    ["spread_model.py:network"],
    ["spread_model:network"],
    ["--command", shlex.join([sys.executable, "spread_model.py"])],
]


@pytest.fixture
def sources(folder):
    hidden, output = NETWORK.layers
    arrays = hidden.weights[-1].T, hidden.bias, output.weights[0].T, output.bias
    (folder / "spread_weights.py").write_text(WEIGHTS.format(*(x.tolist() for x in arrays)))
    (folder / "spread_model.py").write_text(SCRIPT)
    ni.save(NETWORK, "model.onnx")
    ni.probes(NETWORK).save("model.probes")
    return folder


@pytest.mark.parametrize("source", [["model.onnx"], ["model.onnx", "--runtime", "onnxruntime"]])
def test_model_files(cli, scheduler, sources, source):
    assert cli("verify", "model.probes", *source, *scheduler).code == 0


@pytest.mark.parametrize("source", BY_NAME)
def test_code_starts_once_on_each_worker_and_is_never_stale(cli, scheduler, sources, source):
    assert cli("verify", "model.probes", *source, *scheduler).code == 0
    pids = [int(path.name.split(".")[0]) for path in sources.glob("*.start")]
    assert len(set(pids)) == len(pids) in (1, 2)
    assert os.getpid() not in pids
    if "--command" in source:
        eventually(lambda: not any(map(is_running, pids)))
    (sources / "spread_weights.py").write_text("network = lambda x: [[1.0]] * len(x)")
    assert cli("verify", "model.probes", *source, *scheduler).code == 1


def test_recover_with_a_scheduler_resumes_without_one(cli, scheduler, sources):
    arguments = "recover", "spread_model.py:network", "--inputs", 4, "--log", "log", "--json"
    spread = cli(*arguments, *scheduler).json
    assert (spread["success"], spread["layout"]) == (True, "4-2-1")
    assert len(list(sources.glob("*.start"))) <= 2
    resumed = cli(*arguments).json
    assert (resumed["error"], resumed["queries"]) == (spread["error"], spread["queries"])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (["spread_model:other"], "nothing named 'other'"),
        (["absent.py:f"], "Cannot import absent.py"),
        (["--command", "no-such-program"], "Cannot start"),
    ],
)
def test_a_bad_source_is_named_by_the_workers(cli, scheduler, sources, source, cause):
    run = cli("recover", *source, "--inputs", 4, *scheduler)
    assert run.code == 2
    assert cause in run.err
    assert "Traceback" not in run.err


def test_a_torch_module(dask):
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.Dropout())
    with Oracle(module, 4, executor=dask) as oracle:
        np.testing.assert_allclose(oracle(ROWS[:1]), Oracle(module, 4)(ROWS[:1]), rtol=1e-6)


def test_a_big_model_is_sent_once(remote, tmp_path):
    with Oracle(Heavy(tmp_path), 4, executor=remote) as oracle:
        for _ in range(3):
            assert (oracle(ROWS) == ROWS[:, :1]).all()
    assert len(list(tmp_path.glob("packed-*"))) == 1
    assert len(list(tmp_path.glob("unpacked-*"))) <= 2


def test_nothing_stays_on_the_cluster(client, dask, tmp_path):
    def held(dask_worker):
        return {*dask_worker.plugins, *pickling._unpacked}

    before = set().union(*client.run(held).values())
    ni.recover(Heavy(tmp_path), 4, executor=dask, max_queries=20)
    assert set().union(*client.run(held).values()) <= before


def test_what_cannot_be_pickled_is_refused_at_once(remote, sources):
    lock = threading.Lock()
    for function in (lambda x: lock and x, onnxruntime.InferenceSession("model.onnx")):
        with pytest.raises(ni.InputError, match=r"cannot be pickled.*ThreadPoolExecutor"):
            ni.recover(function, 4, executor=remote)


@pytest.mark.parametrize("kind", ["threads", "dask"])
def test_a_closure(request, kind):
    factor = 3
    with Oracle(lambda x: factor * x, 4, executor=request.getfixturevalue(kind)) as oracle:
        assert (oracle(ROWS) == 3 * ROWS).all()


def test_a_function_that_the_workers_cannot_load(remote):
    with pytest.raises(ni.InputError, match=r"cannot load.*module_of_the_client"):
        ni.recover(CannotArrive(), 4, executor=remote)
