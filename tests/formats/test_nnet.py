from itertools import pairwise

import numpy as np
import pytest

from netident.errors import InputError
from netident.formats import CLIP_LAYER, load, save
from netident.formats.precision import weight_arrays
from tests.support.networks import random_network

HEADER = "-1,0,\n1,5,\n0.5,2,10,\n2,4,3,\n"
BODY = "1.234567e-1,-1,\n2,0.5,\n-1,-1,\n0.1,\n-0.2,\n0.3,\n1,-2,3,\n0.25,\n"
X = np.random.default_rng(0).normal(0, 4, (50, 2))


def write(folder, header=HEADER, body=BODY):
    (folder / "model.nnet").write_text(f"// A comment\n2,2,1,3,\n2,3,1,\n0,\n{header}{body}")
    return folder / "model.nnet"


def evaluate(path, x):
    """The format's meaning, step by step."""
    lines = [line for line in path.read_text().splitlines() if not line.startswith("//")]
    _, sizes, _, low, high, means, ranges, *rows = (
        np.array(y.split(",")[:-1], float) for y in lines
    )
    n = x.shape[1]
    x = (np.clip(x, low[:n], high[:n]) - means[:n]) / ranges[:n]
    for _, width in pairwise(sizes.astype(int)):
        z = x @ np.array(rows[:width]).T + np.ravel(rows[width : 2 * width])
        x, rows = np.maximum(z, 0), rows[2 * width :]
    return z * ranges[-1] + means[-1]


@pytest.mark.parametrize(
    "header",
    [
        HEADER,
        "-1,0,7,\n1,5,8,\n0.5,2,9,10,\n2,4,9,3,\n",
        "-3.4028235e38,0,\n1,inf,\n0,0,0,\n1,1,1,\n",
    ],
    ids=["plain", "spare entries", "open sides"],
)
def test_the_header_clips_and_normalises(header, tmp_path):
    path = write(tmp_path, header)
    network = load(path)
    np.testing.assert_allclose(network(X), evaluate(path, X), atol=1e-13)
    assert [layer.name for layer in network.layers] == [CLIP_LAYER, "fc1", "fc2"]
    save(network, tmp_path / "copy.nnet")
    np.testing.assert_allclose(evaluate(tmp_path / "copy.nnet", X), network(X), atol=1e-13)


def test_raw_and_a_header_of_zeros_give_the_layers_alone(tmp_path):
    raw = load(write(tmp_path), raw=True)
    assert (str(raw), raw.precision.name) == ("2-3-1 (relu)", "7 digits")
    assert (load(write(tmp_path, "0\n0\n0\n0\n"))(X) == raw(X)).all()


def test_short_numbers_are_not_taken_for_coarse_ones(tmp_path):
    path = write(tmp_path, body=BODY.replace("1.234567e-1", "1"))
    assert load(path, raw=True).precision.name == "6 digits"


def test_what_we_write_reads_back_exactly(tmp_path):
    network = random_network((2, 5, 4, 3))
    save(network, tmp_path / "model.nnet")
    assert all(
        map(np.array_equal, weight_arrays(load(tmp_path / "model.nnet")), weight_arrays(network))
    )
    np.testing.assert_allclose(evaluate(tmp_path / "model.nnet", X), network(X), atol=1e-13)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_what_we_write_remembers_its_precision(dtype, tmp_path):
    save(random_network((2, 3, 1)), tmp_path / "model.nnet", dtype=dtype)
    assert load(tmp_path / "model.nnet").precision.name == dtype


@pytest.mark.parametrize(
    ("header", "body", "message"),
    [
        (HEADER, BODY[:-6], "ends before a bias of layer 2"),
        (HEADER, BODY[:-3], "cut short"),
        (HEADER, BODY + "1,\n", "line 17 follows the last layer"),
        (HEADER, BODY.replace("0.5", "0,5"), "line 10 should hold weights of layer 1, 2 in all"),
        (HEADER, BODY.replace("0.5", "nan"), "NaN"),
        (HEADER.replace("2,4,3", "2,0,3"), BODY, "range of zero.*--raw"),
        (HEADER.replace(",10,", ","), BODY, "3 means and ranges"),
        (HEADER.replace("0.5", "0,5"), BODY, "4 means but 3 ranges"),
    ],
)
def test_a_bad_file_is_refused(header, body, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(write(tmp_path, header, body))


def test_the_reference_model(shared):
    path = shared / "models" / "acas_1_1.nnet"
    x = np.random.default_rng(0).normal([3e4, 0, 0, 600, 600], [3e4, 3, 3, 600, 600], (50, 5))
    np.testing.assert_allclose(load(path)(x), evaluate(path, x), atol=1e-9)
    pairs = zip(
        *(weight_arrays(load(p, raw=True)) for p in (path, path.with_suffix(".onnx"))), strict=True
    )
    assert all(np.allclose(a, b, rtol=1e-6, atol=1e-30) for a, b in pairs)
