"""The command line and the scikit-learn estimator."""

import pickle

import numpy as np
import pytest

import netident as ni
from tests.support.networks import random_network
from tests.support.oracles import relative_error
from tests.support.tables import sample_table

TRUTH = random_network((2, 2, 1), "tanh", 3)
INPUTS, TARGETS = sample_table(TRUTH, 2, 120)


@pytest.fixture
def sheet(tmp_path):
    """As a German spreadsheet saves it, with the target first and a column of names."""
    rows = [
        f"run {i};{y!r};{a!r};{b!r}" for i, (y, a, b) in enumerate(np.c_[TARGETS, INPUTS].tolist())
    ]
    text = "\r\n".join(["Messreihe;;;", "", "name;Ertrag;a;b", *rows]).replace(".", ",")
    (tmp_path / "data.csv").write_bytes(text.encode("utf-8-sig"))
    return tmp_path / "data.csv"


def test_a_spreadsheet_becomes_a_model(cli, sheet, tmp_path):
    options = ["--target", "ertrag", "-o", tmp_path / "net.npz"]
    run = cli("fit", sheet, *options, "--plot", tmp_path / "fit.svg")
    assert run.code == 0
    assert "2-2-1 (tanh)" in run.out
    assert "left out      name" in run.out
    assert "standard error" in run.out
    assert relative_error(ni.load(tmp_path / "net.npz"), TRUTH) < 1e-9
    assert "Held-out rows" in (tmp_path / "fit.svg").read_text()


def test_json(cli, sheet):
    data = cli("fit", sheet, "--target", "2", "--inputs", "b,a", "--json").json
    assert (data["status"], data["inputs"], data["targets"]) == ("success", ["b", "a"], ["Ertrag"])
    assert np.shape(data["layers"][0]["weight_errors"]) == (2, 2)


def test_a_failed_fit_writes_no_model(cli, sheet, tmp_path):
    options = ["--target", "Ertrag", "--inputs", "a,b", "--depth", 0, "-o", tmp_path / "net.npz"]
    run = cli("fit", sheet, *options)
    assert run.code == 3
    assert not (tmp_path / "net.npz").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--inputs", "name"], "line 4, column 'name'"),
        (["--target", "yield"], "no column 'yield'"),
        (["--target", "a", "--inputs", "a,b"], "both an input and a target"),
        (["--ignore", "name,Ertrag,a"], "no column left"),
    ],
)
def test_bad_columns(cli, sheet, options, message):
    run = cli("fit", sheet, *options)
    assert run.code == 2
    assert message in run.err


def test_an_archive_is_read_by_its_array_names_and_never_overwritten(cli, tmp_path):
    np.savez(tmp_path / "table.npz", y=TARGETS, X=INPUTS)
    assert cli("fit", tmp_path / "table.npz", "--json").json["inputs"] == ["X[0]", "X[1]"]
    assert cli("fit", tmp_path / "table.npz", "-o", tmp_path / "table.npz").code == 2


def test_the_estimator_works_in_a_pipeline():
    pytest.importorskip("sklearn")
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.model_selection import cross_val_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    from netident.fitting.estimator import NetworkRegressor

    pipeline = make_pipeline(StandardScaler(), NetworkRegressor(activation="tanh"))
    assert cross_val_score(pipeline, INPUTS, TARGETS[:, 0], cv=2).min() > 1 - 1e-12
    model = pickle.loads(pickle.dumps(NetworkRegressor().fit(INPUTS, TARGETS)))
    assert model.predict(INPUTS).shape == TARGETS.shape
    assert model.network_.widths == (2,)
    with pytest.warns(ConvergenceWarning, match="pattern"):
        NetworkRegressor(depth=0).fit(INPUTS, TARGETS)


def test_a_row_of_totals_is_named_and_not_fitted(cli, tmp_path):
    values = np.c_[INPUTS, TARGETS]
    rows = [*(("run", *row) for row in values), ("Summe", *values.sum(axis=0).round(4))]
    (tmp_path / "t.csv").write_text("id,a,b,y\n" + "\n".join(",".join(map(str, x)) for x in rows))
    run = cli("fit", tmp_path / "t.csv")
    assert run.code == 2
    assert "line 122: this row is the sum" in run.err


@pytest.mark.parametrize("cell", ["{} kg", "{}%", "${}", "({})"])
def test_a_column_of_numbers_with_units_is_not_left_out(cli, tmp_path, cell):
    rows = [f"2024-03-01,{cell.format(k / 4)},{k**2},{k**2 + 1}" for k in range(40)]
    (tmp_path / "units.csv").write_text("\n".join(["day,load,x,y", *rows]))
    run = cli("fit", tmp_path / "units.csv", "--depth", "0")
    assert run.code == 2
    assert "'load' holds numbers with a unit" in run.err
    assert cli("fit", tmp_path / "units.csv", "--depth", "0", "--ignore", "load").code == 0
