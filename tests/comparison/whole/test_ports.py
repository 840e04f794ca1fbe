"""Which inputs and outputs of two whole models are compared with each other."""

import pytest

from netident.comparison import Verdict
from netident.comparison.whole import compare_whole
from netident.errors import InputError
from netident.model import InputPort, elementwise
from tests.support.programs import (
    BATCH,
    LENGTH,
    Written,
    linear,
    mlp,
    mlp_tensors,
    tensors_of,
)
from tests.support.verdicts import assert_equivalent


def test_ports_pair_by_shape_and_the_rest_are_named():
    tensors = mlp_tensors()

    def forward(b, w, rows):
        hidden = b.unit("tanh", linear(b, w, "fc2", elementwise.relu(b, linear(b, w, "fc1", rows))))
        return {"hidden": hidden, "scores": linear(b, w, "fc3", hidden)}

    other = Written(forward, tensors, [InputPort("rows", (BATCH, 6), "float32")])
    found = assert_equivalent(mlp(tensors), other)
    assert found.unpaired == ("hidden of B",)
    assert "hidden of B" in found.message.splitlines()[0]
    other.inputs = [InputPort("rows", (BATCH, 7), "float32")]
    with pytest.raises(InputError, match="do not fit"):
        compare_whole(mlp(tensors), other)


def test_outputs_of_one_shape_and_other_names_pair_by_their_order():
    def model(names, order):
        def forward(b, w, x):
            both = x @ w["w"], b.unit("tanh", x @ w["w"])
            return {name: both[k] for name, k in zip(names, order, strict=True)}

        return Written(forward, tensors_of({"w": (3, 4)}, 0), [InputPort("x", (2, 3), "float32")])

    assert "by their order" in assert_equivalent(model("ab", (0, 1)), model("cd", (0, 1))).message
    assert compare_whole(model("ab", (0, 1)), model("cd", (1, 0))).verdict is Verdict.DIFFERENT


@pytest.mark.parametrize("axis", [0, 1])
def test_outputs_whose_shapes_part_only_at_a_large_size_are_different(axis):
    def model(most):
        return Written(
            lambda b, w, x: {"y": b.slice(x, axis, 0, most)},
            {},
            [InputPort("x", (BATCH, LENGTH, 3), "float32")],
            settings={f"possible window {most}": most} if most else {},
        )

    found = compare_whole(model(None), model(500))
    assert found.verdict is Verdict.DIFFERENT, found
    assert found.witness["x"].shape[axis] > 500
    assert found.as_dict()["gap"] is None
