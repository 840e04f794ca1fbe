"""Damaged files end in an `InputError`, whatever the format."""

import ast
import gc
from contextlib import suppress

import numpy as np
import pytest

from netident.errors import InputError
from netident.formats import load, save, to_torch
from tests.support.keras_files import layer, write_keras
from tests.support.networks import random_network

SUFFIXES = [".onnx", ".npz", ".safetensors", ".nnet", ".h5", ".keras", ".pt"]


@pytest.fixture(params=SUFFIXES)
def path(request, tmp_path):
    path, network = tmp_path / f"model{request.param}", random_network((3, 4, 2))
    if path.suffix == ".pt":
        pytest.importorskip("torch").save(to_torch(network).state_dict(), path)
    elif path.suffix in (".h5", ".keras"):
        write_keras(path, [3], [layer("Dense", "d", "x", weights=[np.eye(3), np.ones(3)])])
    else:
        save(network, path)
    return path


def trials(path):
    """Each Keras file costs a process."""
    return 4 if path.suffix in (".h5", ".keras") else 60


def test_a_truncated_file_is_refused_or_has_lost_nothing(path):
    whole, x = path.read_bytes(), np.ones(3)
    expected = load(path, activation="relu")(x)
    for length in np.linspace(0, len(whole) - 1, trials(path), dtype=int):
        path.write_bytes(whole[:length])
        with suppress(InputError):
            assert (load(path, activation="relu")(x) == expected).all()


def test_changed_bytes_raise_no_other_error(path):
    whole, rng, messages = np.frombuffer(path.read_bytes(), np.uint8), np.random.default_rng(0), []
    for _ in range(trials(path)):
        damaged = whole.copy()
        damaged[rng.integers(len(whole), size=4)] = rng.integers(256, size=4)
        path.write_bytes(damaged.tobytes())
        try:
            load(path, activation="relu")
        except InputError as error:
            messages.append(str(error))
    assert messages or path.suffix == ".h5"  # It is mostly padding.
    assert all(message.startswith(f"{path}: ") for message in messages)


def test_damage_that_stops_the_hdf5_library(tmp_path):
    path = write_keras(tmp_path / "model.h5", [3], [layer("Flatten", "flat", "x")])
    content = bytearray(path.read_bytes())
    heap = content.index(b"GCOL") + 16
    content[heap : heap + 600] = bytes(600)
    path.write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        load(path)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "web page"),
    ],
)
def test_things_that_stand_in_for_a_model(suffix, content, message, tmp_path):
    (tmp_path / f"model{suffix}").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load(tmp_path / f"model{suffix}")


def test_sizes_past_the_limit_are_refused_before_reading(tmp_path):
    (tmp_path / "model.nnet").write_text("1,100000,100000,100000,\n100000,100000,\n")
    with pytest.raises(InputError, match="past the limit of 268,435,456"):
        load(tmp_path / "model.nnet")


@pytest.mark.parametrize(
    ("name", "message"), [("a.joblib", "run code"), ("a.txt", "ends in one of")]
)
def test_other_kinds_of_file(name, message, tmp_path):
    (tmp_path / name).write_text("x")
    with pytest.raises(InputError, match=message):
        load(tmp_path / name)


def test_a_sound_npz_file_is_not_called_damaged_while_other_threads_parse(tmp_path):
    """A collection lets other threads run. Here each one parses, as such a thread might."""
    network, thresholds = random_network((3, 4, 2)), gc.get_threshold()
    save(network, tmp_path / "model.npz")
    load(tmp_path / "model.npz")

    def parse(*_):
        ast.parse("0")

    gc.callbacks.append(parse)
    gc.set_threshold(1)
    try:
        loaded = load(tmp_path / "model.npz")
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(parse)
    assert gc.isenabled()
    assert (loaded(np.ones(3)) == network(np.ones(3))).all()
