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
    assert found.verdict is ni.Verdict.DIFFERENT
    assert "finite only in A" in found.message
    assert Naive()(found.witness).isnan().any()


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


def ending_in(last):
    """A small CNN, and the same with a function of its outputs after it."""
    import torch

    class Extended(torch.nn.Sequential):
        def forward(self, x):
            return last(super().forward(x))

    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU(), torch.nn.Conv2d(4, 2, 3)
    return torch.nn.Sequential(*layers), Extended(*layers), torch.randn(2, 3, 6, 6)


@pytest.mark.parametrize(
    "last",
    [
        lambda y: y + (len(y) == 65),
        lambda y: y * (1.001 if y.shape[0] > 2**6 else 1),
        lambda y: y + y[64:].sum(),
    ],
)
def test_a_batch_at_which_a_convolutional_module_takes_another_path_is_tried(last):
    plain, other, x = ending_in(last)
    found = ni.compare(plain, other, example=x)
    assert found.verdict is ni.Verdict.DIFFERENT
    assert not plain(found.witness).allclose(other(found.witness), rtol=1e-4)


def test_a_module_that_works_in_chunks_is_equivalent():
    import torch

    plain, chunked, x = ending_in(lambda y: torch.cat(y.split(64)) if len(y) > 64 else y)
    assert ni.compare(plain, chunked, example=x).verdict is ni.Verdict.EQUIVALENT


@pytest.mark.parametrize(
    "last", [lambda y: y + 0 * (y - 50).sqrt(), lambda y: y * 1e30 * 1e30 / 1e30 / 1e30]
)
def test_a_number_in_only_one_runtime_is_a_difference(last):
    plain, failing, x = ending_in(last)
    found = ni.compare(plain, failing, example=x)
    assert found.verdict is ni.Verdict.DIFFERENT
    assert found.as_dict()["gap"] is None
    assert plain(found.witness).isfinite().all()
    assert not failing(found.witness).isfinite().all()


def test_a_score_that_is_masked_with_infinity_or_a_huge_number_is_no_witness():
    a, b = (
        ending_in(lambda y, fill=fill: y.masked_fill(y.new_ones(2, 2).triu(1) > 0, fill))
        for fill in (-float("inf"), -1e9)
    )
    assert ni.compare(a[1], b[1], example=a[2], timeout=1).verdict is not ni.Verdict.DIFFERENT


@pytest.mark.parametrize("seed", [2029, 2032])
def test_the_bends_of_a_clip_are_not_moved_apart_on_huge_inputs(seed, tmp_path):
    found = compare_disguised("squeeze-excite", "exported", seed, tmp_path)
    assert found.verdict is ni.Verdict.EQUIVALENT, found
