import sqlite3
import subprocess
import sys
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import netident as ni
from netident.oracle import Oracle
from netident.oracle.log import open_log
from tests.support.networks import random_network
from tests.support.oracles import Recorder

NETWORK = random_network((30, 12, 1))

REPEATED = 4

KILLED_RUN = """
import os, sys
import netident as ni
from tests.support.networks import random_network

network, asked = random_network((30, 12, 1)), 0

def function(rows):
    global asked
    asked += len(rows)
    if asked > 600:
        os._exit(9)
    return network(rows)

ni.recover(function, 30, log=sys.argv[1])
"""


def logged_rows(path):
    with closing(sqlite3.connect(path)) as database:
        blobs = [
            zlib.decompress(blob) for (blob,) in database.execute("SELECT inputs FROM batches")
        ]
    return np.frombuffer(b"".join(blobs), "<f8").reshape(-1, 30)


def test_a_killed_run_resumes_and_asks_only_four_rows_again(tmp_path):
    log, function = tmp_path / "queries.log", Recorder(NETWORK)
    killed = subprocess.run([sys.executable, "-c", KILLED_RUN, log], cwd=Path(__file__).parents[2])
    before = logged_rows(log)
    result = ni.recover(function, 30, log=log)
    assert killed.returncode == 9
    assert result.success
    assert len(before) > 300
    assert len(before) + len(function.rows) - REPEATED == result.queries == len(logged_rows(log))


def test_a_noisy_run_replays_from_its_log(tmp_path):
    rng = np.random.default_rng(0)
    function = Recorder(lambda x: NETWORK(x) + 1e-9 * rng.normal(size=(len(x), 1)))
    first = ni.recover(function, 30, log=tmp_path / "log")
    second = ni.recover(function, 30, log=tmp_path / "log")
    assert (first.network.output.bias == second.network.output.bias).all()
    # Only those rows and the final check are asked again, and they are not logged twice.
    assert f"on {len(function.rows) - first.queries - REPEATED} fresh points" in second.message
    assert len(logged_rows(tmp_path / "log")) == first.queries == second.queries


def test_a_log_hides_no_change_in_one_corner(tmp_path):
    old = random_network((8, 6, 1), bias=0.1)
    assert ni.recover(old, 8, box=(-1, 1), log=tmp_path / "log").success
    with pytest.raises(ni.OracleError, match="no longer"):
        ni.recover(
            lambda x: old(x)[:, 0] + np.maximum(x @ np.resize([1, -1], 8) - 7.9, 0),
            8,
            box=(-1, 1),
            log=tmp_path / "log",
        )


def test_the_log_of_another_function_gives_no_success(tmp_path):
    assert ni.recover(NETWORK, 30, log=tmp_path / "log").success
    with pytest.raises(ni.OracleError, match="no longer"):
        ni.recover(random_network((30, 12, 1), rng=1), 30, log=tmp_path / "log")
    with pytest.raises(ni.InputError, match="30 inputs, not 5"):
        ni.recover(NETWORK, 5, log=tmp_path / "log")


@pytest.mark.parametrize(
    ("budget", "gain"), [(16, -1), (20, -1), (20, 1.01), (200, -1), (200, 1.01)]
)
def test_another_function_does_not_spoil_an_unfinished_log(tmp_path, budget, gain):
    log = tmp_path / "log"
    ni.recover(NETWORK, 30, log=log, max_queries=budget)
    before = logged_rows(log)
    with pytest.raises(ni.OracleError, match="no longer"):
        ni.recover(lambda x: gain * NETWORK(x), 30, log=log)
    assert np.array_equal(logged_rows(log), before)
    assert ni.recover(NETWORK, 30, log=log).success


@pytest.mark.parametrize("text", ["x", "my notes " * 100])
def test_another_file_is_left_untouched(tmp_path, text):
    (tmp_path / "notes").write_text(text)
    with pytest.raises(ni.InputError, match="query log"):
        ni.recover(NETWORK, 30, log=tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == text


def test_a_log_from_a_newer_release_is_refused(tmp_path):
    ni.recover(NETWORK, 30, log=tmp_path / "log", max_queries=50)
    with closing(sqlite3.connect(tmp_path / "log")) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(ni.InputError, match="newer"):
        ni.recover(NETWORK, 30, log=tmp_path / "log")


@pytest.mark.parametrize("used", [False, True])
def test_two_runs_cannot_share_a_log(tmp_path, used):
    log, function = tmp_path / "log", Recorder(NETWORK)
    if used:
        ni.recover(NETWORK, 30, log=log, max_queries=50)
    with open_log(log, 30), pytest.raises(ni.InputError, match="another run"):
        ni.recover(function, 30, log=log)
    assert not function.batches
    assert ni.recover(function, 30, log=log).success


def test_a_full_disk_is_named_and_loses_no_earlier_answer(tmp_path):
    rows = np.random.default_rng(0).normal(size=(500, 30))
    with open_log(tmp_path / "log", 30) as log:
        oracle = Oracle(NETWORK, 30, log=log)
        oracle(rows[:10])
        log._database.execute("PRAGMA max_page_count = 1")
        with pytest.raises(ni.InputError, match="disk is full"):
            oracle(rows[10:])
    assert (logged_rows(tmp_path / "log") == rows[:10]).all()


def test_a_log_that_cannot_be_created_is_refused(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "gone" / "log")
    with pytest.raises(ni.InputError, match="no folder"):
        ni.recover(NETWORK, 30, log=tmp_path / "link")


def test_the_log_holds_rows_as_asked_and_no_answer_of_the_wrong_width(tmp_path):
    def function(x):
        x *= 2
        return x[:, : len(x)]

    with open_log(tmp_path / "log", 30) as log:
        oracle = Oracle(function, 30, log=log)
        oracle(np.ones((2, 30)))
        with pytest.raises(ni.OracleError, match="changed shape"):
            oracle(np.zeros((3, 30)))
    assert logged_rows(tmp_path / "log").tolist() == np.ones((2, 30)).tolist()


@pytest.mark.parametrize("seed", range(4))
def test_a_slightly_tuned_copy_is_not_judged_by_the_log_of_its_original(tmp_path, seed):
    ni.recover(NETWORK, 30, log=tmp_path / "log", max_queries=400)
    mixing = np.eye(30) + 1e-4 * np.random.default_rng(seed).normal(size=(30, 30))
    with pytest.raises(ni.OracleError, match="no longer"):
        ni.recover(lambda x: NETWORK(x @ mixing), 30, log=tmp_path / "log", max_queries=400)
