"""Rounding to 16 bits is allowed for, and hides no change."""

import ml_dtypes
import numpy as np
import pytest

from netident.model import InputPort, elementwise
from tests.support.programs import (
    BATCH,
    WIDTH,
    Written,
    cast,
    changed,
    encoder,
    encoder_tensors,
    mlp,
    mlp_tensors,
    moved,
    tensors_of,
)
from tests.support.verdicts import assert_equivalent, assert_not_equivalent

SEEDS = pytest.mark.parametrize("seed", range(3))
NARROW = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])


@SEEDS
@NARROW
def test_a_disguise_that_was_then_rounded_is_equivalent(seed, dtype):
    tensors = mlp_tensors(seed)
    copy = cast(moved(tensors, "fc1", "fc2", seed), dtype)
    assert assert_equivalent(mlp(tensors), mlp(copy), rng=seed).sensitivity > 1e-4


@NARROW
def test_a_plain_16_bit_copy_is_held_to_float32(dtype):
    tensors = encoder_tensors()
    copy = cast(moved(tensors, "up", "down", scaled=False), dtype)
    found = assert_equivalent(encoder(tensors), encoder(copy))
    assert max(stage.allowed for stage in found.profile) < 1e-4
    assert found.sensitivity == ml_dtypes.finfo(dtype).eps / 2


@SEEDS
@pytest.mark.parametrize("scaled", [False, True])
def test_16_bit_noise_does_not_hide_one_weight(seed, scaled):
    tensors = mlp_tensors(seed)
    copy = moved(changed(tensors, "fc2.weight", (3, 4), 0.02), "fc1", "fc2", seed, scaled=scaled)
    found = assert_not_equivalent(mlp(tensors), mlp(cast(copy, ml_dtypes.bfloat16)), rng=seed)
    assert found.first_difference.a == "fc2"


def test_a_copy_computed_from_16_bit_weights_gets_no_allowance_for_them():
    narrow = cast(mlp_tensors(), ml_dtypes.bfloat16)
    wide = moved(cast(narrow, np.float32), "fc1", "fc2")
    assert assert_equivalent(mlp(narrow), mlp(wide)).sensitivity < 1e-4
    assert_not_equivalent(mlp(narrow), mlp(changed(wide, "fc2.bias", 2, 2e-4)))
    assert_not_equivalent(mlp(narrow), mlp(changed(wide, "fc1.bias", 2, 2e-4)))


def test_a_changed_token_shows_in_a_rotated_16_bit_table():
    tensors = encoder_tensors()
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(WIDTH, WIDTH)))[0]

    def model(table, matrix):
        def forward(b, w, ids):
            return {"y": b.unit("tanh", b.take(w["table"], ids) @ w["matrix"])}

        own = cast({"table": table, "matrix": matrix}, ml_dtypes.bfloat16)
        return Written(forward, own, [InputPort("ids", (BATCH, 5), "int64")])

    table, matrix = tensors["words.weight"], tensors["up.weight"]
    assert_equivalent(model(table, matrix), model(table @ rotation, rotation.T @ matrix))
    other = table * np.where(np.arange(len(table)) == 11, 1.05, 1)[:, None]
    found = assert_not_equivalent(
        model(table, matrix), model(other @ rotation, rotation.T @ matrix)
    )
    assert "token 11" in found.first_difference.cause


@pytest.mark.parametrize(("last", "is_exact"), [(200, True), (299, False)])
def test_whole_numbers_that_16_bits_cannot_hold_are_a_difference(last, is_exact):
    def model(dtype):
        def forward(b, w, steps):
            return {"y": b.unit("sin", elementwise.cast(b, steps, dtype) * w["w"])}

        return Written(
            forward, tensors_of({"w": (4,)}, 0), [InputPort("steps", (9, 1), "int64", (0, last))]
        )

    (assert_equivalent if is_exact else assert_not_equivalent)(model("float32"), model("bfloat16"))


@SEEDS
@NARROW
def test_removing_a_neuron_does_not_hide_a_changed_weight(seed, dtype):
    w = mlp_tensors(seed)
    w["fc2.weight"][-1] = 0
    cut = w | {name: w[name][..., :-1] for name in ("fc1.weight", "fc1.bias")}
    cut["fc2.weight"] = w["fc2.weight"][:-1]
    assert_equivalent(mlp(cast(w, dtype)), mlp(cast(cut, dtype)), rng=seed)
    for name in ("fc1.weight", "fc2.weight"):
        other = changed(cut, name, (3, 4), 0.05 * cut[name][3, 4])
        assert_not_equivalent(mlp(cast(w, dtype)), mlp(cast(other, dtype)), rng=seed)


def test_an_unread_neuron_that_resembles_another_earns_no_allowance_for_rounding():
    w = cast(mlp_tensors(), np.float16)
    wider = w | {
        "fc1.weight": np.hstack([w["fc1.weight"], w["fc1.weight"][:, :1]]),
        "fc1.bias": np.hstack([w["fc1.bias"], w["fc1.bias"][:1] + np.float16(0.1)]),
        "fc2.weight": np.vstack([w["fc2.weight"], 0 * w["fc2.weight"][:1]]),
    }
    assert assert_equivalent(mlp(w), mlp(wider)).sensitivity < 1e-6
