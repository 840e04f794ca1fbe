import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from netident import InputError
from netident.formats.examples import by_input, in_form_of, read_example, save_example, tidied

X, IDS = np.arange(6, dtype=np.float32).reshape(2, 3), np.array([[4, 5]])


@pytest.mark.parametrize(
    ("example", "name"),
    [(X, "a.npy"), (X, "A.NPY"), ((X, IDS) * 6, "a.npz"), ({"x": X, "file": IDS}, "a.npz")],
)
def test_what_is_saved_is_read_back(tmp_path, example, name):
    save_example(example, tmp_path / name)
    np.testing.assert_equal(read_example(tmp_path / name), example)


def test_files_as_people_save_them(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"ids": IDS.tolist()}), encoding="utf-8-sig")
    save_file({"ids": IDS}, tmp_path / "a.safetensors")
    for name in ("a.json", "a.safetensors"):
        np.testing.assert_equal(read_example(tmp_path / name), {"ids": IDS})


def test_files_from_torch(tmp_path):
    torch = pytest.importorskip("torch")
    x = torch.tensor(X)
    for given, expected in ((x, X), ((x, x.T), (X, X.T)), ({"x": x}, {"x": X})):
        torch.save(given, tmp_path / "a.pt")
        np.testing.assert_equal(read_example(tmp_path / "a.pt"), expected)


@pytest.mark.parametrize("example", [[[1, 2], [3]], "text", np.zeros((0, 2)), np.array(["a"]), {}])
def test_what_is_no_input_is_refused(example):
    with pytest.raises(InputError):
        tidied(example)


def test_arrays_find_their_inputs():
    assert list(by_input((X, IDS), ["a", "b"], ["c", "d"])) == ["a", "b"]
    assert list(by_input({"d": X}, ["a", "b"], ["c", "d"])) == ["d"]
    with pytest.raises(InputError, match="inputs are a, b"):
        by_input({"e": X}, ["a", "b"], ["c", "d"])


def test_a_witness_is_never_rounded_to_fit_the_example(tmp_path):
    example = [X.astype(ml_dtypes.bfloat16), 7, X.astype(np.float16)]
    first, flag, second = in_form_of(example, [X, X + np.float32(1e-4)])
    assert (first.dtype.name, flag, second.dtype.name) == ("bfloat16", 7, "float32")
    save_example(first, tmp_path / "a.npy")
    np.testing.assert_equal(np.load(tmp_path / "a.npy"), X)
