"""Every architecture against its disguises, planted changes and the known faults of porting."""

import pytest

import netident as ni

pytest.importorskip("torch")
pytest.importorskip("transformers")

from tests.support.whole.planting import PLANTS
from tests.support.whole.porting import PORTS
from tests.support.whole.trials import compare_disguised, compare_planted, names_the_layer
from tests.support.whole.zoo import ZOO

SEEDS = {name: seed for seed, name in enumerate(ZOO)}


@pytest.mark.parametrize("name", ZOO)
def test_a_rearranged_copy_is_equivalent(name, tmp_path):
    found = compare_disguised(name, "rearranged", SEEDS[name], tmp_path)
    assert found.verdict is ni.Verdict.EQUIVALENT, found


@pytest.mark.parametrize("disguise", ["float16", "bfloat16"])
def test_rearranged_16_bit_copies_are_never_different_and_nearly_all_pass(disguise, tmp_path):
    verdicts = [compare_disguised(name, disguise, SEEDS[name], tmp_path).verdict for name in ZOO]
    assert ni.Verdict.DIFFERENT not in verdicts
    # Rounding that happens to move little is not told from a small change.
    assert verdicts.count(ni.Verdict.UNDECIDED) <= 2


@pytest.mark.parametrize("name", ["lenet", "unet", "resnet", "vit", "bert", "t5", "llama"])
def test_a_disguised_export_is_equivalent(name, tmp_path):
    pytest.importorskip("onnxscript")
    found = compare_disguised(name, "exported", SEEDS[name], tmp_path)
    assert found.verdict is ni.Verdict.EQUIVALENT, found


@pytest.mark.parametrize("name", ZOO)
def test_no_planted_change_is_equivalent(name):
    results = [compare_planted(name, kind, SEEDS[name]) for kind in PLANTS]
    assert any(results)
    for found, layer in filter(None, results):
        assert found.verdict is not ni.Verdict.EQUIVALENT, found
        assert names_the_layer(found, layer), found


@pytest.mark.parametrize("port", PORTS)
def test_a_fault_of_porting_is_placed_and_its_correction_passes(port):
    original, faulty, corrected, example = port(0)
    found = ni.compare(original, faulty, example=example)
    assert found.verdict is ni.Verdict.DIFFERENT, found
    assert names_the_layer(found, "ported"), found
    assert ni.compare(original, corrected, example=example).verdict is ni.Verdict.EQUIVALENT


def test_a_proof_is_checked_on_the_modules_themselves():
    original, faulty, corrected, example = PORTS[0](0)
    proof = ni.compare(original, corrected, example=example).proof
    assert proof.holds_for(original, corrected)
    assert not proof.holds_for(original, faulty)


def test_a_softmax_spelled_without_its_maximum_is_not_equivalent():
    import torch

    class Naive(torch.nn.Module):
        def forward(self, x):
            return x.exp() / x.exp().sum(-1, keepdim=True)

    found = ni.compare(torch.nn.Softmax(-1), Naive(), example=torch.randn(2, 5))
    assert found.verdict is ni.Verdict.UNDECIDED
    assert "finite only in A" in found.message


def test_the_verdict_leaves_out_inputs_that_overflow():
    original, _, corrected, example = PORTS[0](0)
    assert "overflows or underflows" in ni.compare(original, corrected, example=example).message


def test_a_batch_at_which_a_dense_module_takes_another_path_is_tried():
    import torch

    class Chunked(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(x) * (2 if len(x) > 64 else 1)

    layers = torch.nn.Linear(3, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2)
    plain, chunked, x = torch.nn.Sequential(*layers), Chunked(*layers), torch.randn(2, 3)
    found = ni.compare(plain, chunked, example=x)
    assert found.verdict is ni.Verdict.DIFFERENT
    assert len(found.witness) > 64
    assert ni.compare(chunked, chunked, example=x).proof.holds_for(chunked, chunked)
