"""Boxes, and the convert command."""

import numpy as np
import pytest

from netident.cli.options import parse_box
from netident.errors import InputError
from tests.support.onnx_models import run_rows

PROPERTY = """; A property (with a bracket in a comment
(declare-const X_0 Real) (declare-const X_1 Real) (declare-const Y_0 Real)
(assert (<= X_0 2)) (assert (<= X_0 1.5e0)) (assert (<= (- 1.0) X_0))
(assert (or (and (= X_1 3) (<= Y_0 0)) (and (= X_1 3) (>= Y_0 9))))
(assert (>= Y_0 0.5))
"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-1:2", [[-1, -1], [2, 2]]),
        ("-1,2", [[-1, -1], [2, 2]]),
        ("0:1, -2:1e3", [[0, -2], [1, 1e3]]),
    ],
)
def test_a_box_as_text(text, expected):
    assert np.array(parse_box(text, 2)).tolist() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0", "Write LOW:HIGH"),
        ("0,5:1,5", "Write LOW:HIGH"),
        ("0:1,0:1,0:1", "3 ranges"),
        ("1:0", "empty"),
        ("0:inf", "finite"),
        ("absent.vnnlib", "no such file"),
    ],
)
def test_a_bad_box(text, message):
    with pytest.raises(InputError, match=message):
        parse_box(text, 2)


def test_a_box_from_vnnlib(tmp_path):
    (tmp_path / "p.vnnlib").write_text(PROPERTY)
    assert np.array(parse_box(str(tmp_path / "p.vnnlib"), 2)).tolist() == [[-1, 3], [1.5, 3]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PROPERTY.replace("(= X_1 3) (>=", "(= X_1 4) (>="), "several input boxes"),
        (PROPERTY + "(assert (<= X_0 X_1))", "no box"),
        (PROPERTY + "(assert (<= X_0 1,2))", "no box"),
        (PROPERTY + "(declare-const X_2 Real)", "only 2 inputs"),
        (PROPERTY + "(assert (<= Z_0 1))", "Z_0"),
        (PROPERTY.replace("(<= (- 1.0) X_0)", "true"), "X_0 needs a lower and an upper bound"),
        (PROPERTY[:-3], "never closed"),
        ("(" * 1000, "nesting"),
    ],
)
def test_a_property_that_is_no_box(text, message, tmp_path):
    (tmp_path / "p.vnnlib").write_text(text)
    with pytest.raises(InputError, match=message):
        parse_box(str(tmp_path / "p.vnnlib"), 2)


def test_convert(cli, tmp_path):
    np.savez(tmp_path / "a.npz", W0=[[1.0], [-1.0]], W1=[[1.0, 1.0]])
    arguments = "convert", tmp_path / "a.npz", "-o", tmp_path / "b.onnx", "--json"
    refused = cli(*arguments)
    assert (refused.code, "--activation" in refused.json["error"]) == (2, True)
    assert not (tmp_path / "b.onnx").exists()
    assert cli(*arguments, "--activation", "relu", "--dtype", "float32").json["layout"] == "1-2-1"
    assert run_rows(tmp_path / "b.onnx", np.array([[-3.0]])).tolist() == [[3.0]]
