"""Saving and replaying the test that two whole models passed."""

import json
from dataclasses import replace

import numpy as np
import pytest

import netident as ni
from netident.comparison.whole import WholeProof, load_proof
from netident.errors import InputError
from tests.support.programs import (
    changed,
    encoder,
    encoder_tensors,
    moved,
)
from tests.support.verdicts import assert_equivalent


def test_a_proof_replays_and_holds_for_nothing_else(tmp_path):
    tensors, path = encoder_tensors(), tmp_path / "proof.json"
    a, b = encoder(tensors), encoder(moved(tensors, "up", "down", scaled=False))
    found = assert_equivalent(a, b)
    found.proof.save(path)
    proof, other = load_proof(path), encoder(changed(tensors, "words.weight", (80, 0), 0.1))
    assert proof.check(a, b) == found.sensitivity
    assert not proof.holds_for(a, other)
    narrowed = proof.values | {"ids": proof.values["ids"]._replace(second=5)}
    assert not replace(proof, values=narrowed).holds_for(a, other)
    wider = (*proof.shapes, {"ids": (9, 9), "mask": (9, 9)})
    assert not replace(proof, shapes=wider).holds_for(a, b)
    json.dumps(found.as_dict(), allow_nan=False)
    for damage in ({"version": 2}, {"shapes": []}, {"seed": -1}, {"values": {"ids": ["x", 0, 1]}}):
        (tmp_path / "bad.json").write_text(json.dumps(json.loads(path.read_text()) | damage))
        with pytest.raises(InputError, match="not a proof"):
            WholeProof.load(tmp_path / "bad.json")


def test_a_dense_proof_opens_through_the_same_function(tmp_path):
    network = ni.Network.from_layers([np.eye(2), np.ones((1, 2))], None, "relu")
    ni.compare(network, network).proof.save(tmp_path / "dense.json")
    assert load_proof(tmp_path / "dense.json").holds_for(network, network)
