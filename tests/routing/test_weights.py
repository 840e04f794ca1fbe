import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from netident import Verdict, compare_checkpoints


def state(seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"embed.weight": (50, 8), "conv.weight": (4, 2, 3)}
    for k in range(3):
        shapes |= {f"layer.{k}.{x}.weight": (8, 8) for x in ("query", "key", "dense")}
        shapes |= {f"layer.{k}.dense.bias": (8,), f"layer.{k}.norm.gamma": (8,)}
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def renamed(rename):
    return {rename(name): array for name, array in state().items()}


@pytest.fixture
def diff(tmp_path):
    def run(a, b):
        for name, tensors in (("a", a), ("b", b)):
            arrays = {key: np.array(x, order="C") for key, x in tensors.items()}
            save_file(arrays, tmp_path / f"{name}.safetensors")
        return compare_checkpoints(tmp_path / "a.safetensors", tmp_path / "b.safetensors")

    return run


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "bert.", "module._orig_mod."])
def test_a_wrapper_changes_nothing(diff, prefix):
    wrapped = renamed(lambda name: prefix + name)
    assert diff(state(), wrapped).verdict is diff(wrapped, state()).verdict is Verdict.EQUIVALENT


def test_compiled_parts_change_nothing(diff):
    assert diff(state(), renamed(lambda x: x.replace(".dense", "._orig_mod.dense"))).exact


def test_one_prefix_for_another_is_paired_but_not_vouched_for(diff):
    result = diff(renamed("encoder.{}".format), renamed("decoder.{}".format))
    assert (result.verdict, len(result.identical)) == (Verdict.UNDECIDED, len(state()))
    assert "only their names differ" in result.message


def test_unrelated_layers_with_one_name_stay_unpaired(diff):
    heads = [
        {f"{head}.dense.{x}": state(seed)[f"layer.0.dense.{x}"] for x in ("weight", "bias")}
        for head, seed in (("pooler", 1), ("cls", 2))
    ]
    result = diff(state() | heads[0], renamed("bert.{}".format) | heads[1])
    assert (set(result.only_in_a), set(result.only_in_b)) == (set(heads[0]), set(heads[1]))
    assert not result.changes


def test_renamed_cast_and_transposed_tensors_find_their_partners(diff):
    rng, a = np.random.default_rng(1), state()
    names = dict(zip(a, (f"t{k}" for k in rng.permutation(len(a))), strict=True))
    b = {names[x]: (y.T if y.ndim == 2 else y).astype(ml_dtypes.bfloat16) for x, y in a.items()}
    result = diff(a, b)
    assert result.renamed == names
    assert {change.kind for change in result.changes} == {"cast"}
    assert all(x.transposed == (a[x.a].ndim == 2) for x in result.changes)
    assert result.verdict is Verdict.UNDECIDED


def test_swapped_tensors_are_changes(diff):
    swapped = renamed(lambda x: x.replace("query", "?").replace("key", "query").replace("?", "key"))
    result = diff(state(), swapped)
    assert (result.verdict, len(result.changes)) == (Verdict.UNDECIDED, 6)


def test_changes_are_measured_and_listed_largest_first(diff):
    a, b = state(), state()
    b["embed.weight"][17] *= 1.01
    b["layer.1.key.weight"][2, 5] += 3
    b["layer.2.dense.weight"] = b["layer.2.dense.weight"][::-1]
    b["conv.weight"] = b["conv.weight"][:3]
    result = diff(a, {f"module.{name}": x for name, x in b.items()})
    shape, reordered, entry, row = result.changes
    assert (shape.kind, reordered.kind) == ("shape", "reordered")
    assert (entry.index, entry.entries, entry.largest) == ((2, 5), 1, pytest.approx(3))
    norms = [np.linalg.norm(x) for x in (a[row.a] - b[row.a], b[row.a])]
    assert (row.rows, row.relative) == ((17,), pytest.approx(norms[0] / norms[1], rel=1e-4))
    assert str(result).index("layer.1.key") < str(result).index("in row 17")


def test_a_square_matrix_is_seen_to_be_transposed(diff):
    name = "layer.0.key.weight"
    result = diff(state(), state() | {name: state()[name].T})
    assert (result.verdict, result.changes[0].transposed) == (Verdict.UNDECIDED, True)


def test_scalars_masks_and_nan(diff):
    a = {"step": np.array(3), "mask": np.array([0, -np.inf, 1]), "w": np.ones(2), "e": np.ones(0)}
    b = a | {"step": np.array(4), "mask": np.array([0, -np.inf, 2]), "w": np.array([1, np.nan])}
    sizes = {change.a: change.relative for change in diff(a, b).changes}
    assert sizes == {"w": np.inf, "mask": 0.5, "step": 0.25}


def test_a_diff_that_runs_out_of_time_passes_nothing(tmp_path, cli):
    a, b = tmp_path / "a.npz", tmp_path / "b.npz"
    for path in (a, b):
        np.savez(path, **{f"conv{k}.weight": np.ones((2, 2, 3)) for k in range(40)})
    assert cli("compare", a, b).code == 0
    run = cli("compare", a, b, "--timeout", "0")
    assert (run.code, "time ran out with 8 tensors left" in run.out) == (3, True)
