"""Every job that can be spread gives the same result on any workers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import netident as ni
from netident.checkpoints import compare_checkpoints, group_files
from netident.network.parameters import flatten
from tests.cluster.functions import NETWORK, row_by_row
from tests.routing.test_files import BLOCKS, write
from tests.support.disguises import disguise, store
from tests.support.networks import random_network
from tests.support.planting import plant_rare

X = np.random.default_rng(0).normal(size=(200, 2))
Y = random_network((2, 2, 1), "tanh")(X)


def outcome(result):
    return result.success, result.queries, flatten(result.network).tobytes()


@pytest.fixture
def checkpoints(tmp_path):
    changed = [disguise(BLOCKS[0]), store(plant_rare(BLOCKS[1], 0)), BLOCKS[2]]
    return write(tmp_path / "a"), write(tmp_path / "b", changed)


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f"{k}.npz" for k in range(4)]
    for k, path in enumerate(paths):
        ni.save(disguise(BLOCKS[k % 2], k), path)
    return paths


def test_recovery_is_the_same_on_any_workers(executor):
    with ThreadPoolExecutor(1) as one:
        expected = ni.recover(NETWORK, 4, executor=one)
    assert expected.success
    assert outcome(ni.recover(NETWORK, 4, executor=executor)) == outcome(expected)


def test_recovery_needs_no_executor_to_repeat_if_batches_do_not_change_rounding(threads):
    assert outcome(ni.recover(row_by_row, 4, executor=threads)) == outcome(
        ni.recover(row_by_row, 4)
    )


def test_fit(executor):
    options = {"activation": "tanh", "depth": 1}
    found = ni.fit(X, Y, executor=executor, **options)
    assert found.success
    assert outcome(found) == outcome(ni.fit(X, Y, **options))


def test_probes_and_verify(executor):
    probes = ni.probes(NETWORK, executor=executor)
    assert (probes.outputs == ni.probes(NETWORK).outputs).all()
    for source in (row_by_row, NETWORK, random_network((4, 2, 1))):
        assert str(ni.verify(probes, source, executor=executor)) == str(ni.verify(probes, source))


def test_checkpoints_and_groups(executor, checkpoints, files):
    found = compare_checkpoints(*checkpoints, executor=executor)
    assert found.changes
    assert str(found) == str(compare_checkpoints(*checkpoints))
    assert str(group_files(files, executor=executor)) == str(group_files(files))


def test_commands_print_the_same_with_a_scheduler(cli, scheduler, folder, checkpoints, files):
    ni.save(NETWORK, "model.npz")
    ni.save(random_network((12, 5, 5, 1)), "deep.npz")
    np.savez("table.npz", X=X, y=Y)
    for code, *arguments in [
        (0, "probes", "model.npz", "-o", "model.probes"),
        (0, "verify", "model.probes", "model.npz"),
        (0, "fit", "table.npz", "--activation", "tanh", "--depth", 1),
        (0, "reduce", "deep.npz", "--box", "0:0.5", "--timeout", 600),
        (3, "compare", *(path.name for path in checkpoints)),
        (1, "compare", *(path.name for path in files)),
    ]:
        spread = cli(*arguments, *scheduler)
        assert (spread.code, spread.out) == (code, cli(*arguments).out), spread.err
