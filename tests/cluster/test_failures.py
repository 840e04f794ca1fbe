"""Failing workers, clusters and functions end in a clear error, and lose no logged answer."""

import multiprocessing
import os
import socket
import sys
from concurrent.futures import Future, ProcessPoolExecutor

import numpy as np
import pytest
from dask import config

import netident as ni
from netident.network.parameters import flatten
from netident.oracle import Oracle
from netident.oracle.log import open_log
from netident.parallel import WorkerError, spread
from tests.cluster.functions import DiesOnce, Stumbles, exits, raises_awkwardly, row_by_row
from tests.cluster.local import local_cluster

RECOVER = "recover", "tests.cluster.functions:row_by_row", "--inputs", 4


@pytest.fixture
def impatient():
    with config.set({"netident.patience": 2}):
        yield


def is_the_usual(result):
    return result.success and np.array_equal(
        flatten(result.network), flatten(ni.recover(row_by_row, 4).network)
    )


@pytest.mark.parametrize("logged", [False, True])
def test_dask_outlives_a_killed_worker(dask, tmp_path, logged):
    function, log = DiesOnce(tmp_path), tmp_path / "log" if logged else None
    # Large enough to be uploaded, which the worker's replacement must find too.
    function.ballast = bytes(1 << 16 if logged else 0)
    # For this long, the scheduler tries to fetch the dead worker's last results.
    with config.set({"distributed.comm.timeouts.connect": "3s"}):
        result = ni.recover(function, 4, executor=dask, log=log)
    assert (tmp_path / "died").exists()
    assert is_the_usual(result)
    if logged:
        with open_log(log, 4) as opened:
            assert opened.stored == result.queries


def test_a_pool_with_a_killed_worker_stops_and_resumes_from_its_log(tmp_path):
    function, log = DiesOnce(tmp_path), tmp_path / "log"
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        pytest.raises(WorkerError, match="terminated abruptly"),
    ):
        ni.recover(function, 4, executor=pool, log=log)
    with open_log(log, 4) as opened:
        assert opened.stored >= 60
    assert is_the_usual(ni.recover(function, 4, log=log))


@pytest.mark.parametrize("error", [ni.OracleError, KeyboardInterrupt])
def test_the_log_keeps_every_answer(executor, tmp_path, error, usual_handler):
    function = Stumbles(tmp_path, os.getpid() if error is KeyboardInterrupt else None)
    rows = np.arange(32.0)[:, None]

    def ask():
        with (
            open_log(tmp_path / "log", 1) as log,
            Oracle(function, 1, executor=executor, log=log) as oracle,
        ):
            return oracle(rows)

    with pytest.raises(error):
        ask()
    answered = function.answered()
    with open_log(tmp_path / "log", 1) as log:
        known, _ = log.recall(rows)
    assert np.flatnonzero(known).tolist() == answered
    assert (ask() == 2 * rows).all()
    assert function.answered() == list(range(32))


def test_an_error_keeps_its_message(executor):
    with pytest.raises(ni.OracleError, match=r"raised AwkwardError.*licence expired \(7\)"):
        ni.recover(raises_awkwardly, 4, executor=executor)
    with pytest.raises(ValueError, match="'first'"):
        list(spread(int, ["1", "first", "second"], executor))


def test_a_call_of_exit_ends_no_worker(remote):
    with pytest.raises(ni.InputError, match=r"exit\(5\)"):
        ni.recover(exits, 4, executor=remote)


def test_dask_neither_merges_repeats_nor_runs_items(dask):
    assert len(set(spread(os.urandom, [16, 16, 16], dask))) == 3
    assert list(spread(len, [(abs, -1)], dask)) == [2]


def test_what_is_no_live_executor(client, threads):
    with pytest.raises(ni.InputError, match="get_executor"):
        ni.recover(row_by_row, 4, executor=client)
    threads.shutdown()
    with pytest.raises(WorkerError, match="no more work"):
        ni.recover(row_by_row, 4, executor=threads)


def test_a_scheduler_that_is_not_there(cli, impatient):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        run = cli(*RECOVER, "--scheduler", "tcp://{}:{}".format(*closed.getsockname()))
    assert run.code == 2
    assert "no Dask scheduler at tcp://127.0.0.1" in run.err
    assert "needs an address" in cli(*RECOVER, "--scheduler", " ").err


def test_a_cluster_without_workers(cli, impatient):
    with local_cluster(0) as client:
        with pytest.raises(WorkerError, match="no workers"):
            ni.recover(row_by_row, 4, executor=client.get_executor())
        run = cli(*RECOVER, "--scheduler", client.scheduler.address)
    assert run.code == 2
    assert "no workers" in run.err


def test_a_missing_extra(cli, scheduler, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    run = cli(*RECOVER, *scheduler)
    assert run.code == 2
    assert ".[cluster]" in run.err


def test_a_result_that_dask_misreads_is_computed_again(dask, monkeypatch):
    submit, misread = dask.submit, []

    def misread_once(*arguments, **options):
        if misread:
            return submit(*arguments, **options)
        misread.append(Future())
        misread[0].set_exception(ValueError("not enough values to unpack (expected 3, got 2)"))
        return misread[0]

    monkeypatch.setattr(dask, "submit", misread_once)
    assert is_the_usual(ni.recover(row_by_row, 4, executor=dask))
    assert misread
