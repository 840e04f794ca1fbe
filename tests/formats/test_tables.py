import csv
import io

import duckdb
import numpy as np
import pytest

from netident.errors import InputError
from netident.formats.data import open_data
from netident.formats.tables import read_batches, read_table

VALUES = [[1.5, -2.0, 1234.25], [0.25, 4e-3, 6.0], [7.0, 8.5, -9.0]]
CLEAN = "a,b,y\n1.5,-2,1234.25\n0.25,4e-3,6\n7,8.5,-9\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
HEADLESS = CLEAN.partition("\n")[2]


@pytest.fixture
def read(tmp_path):
    def run(content, name="table.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(tmp_path / name, **options)

    return run


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        GERMAN,
        GERMAN.replace("1234", "1.234"),
        GERMAN.replace(";", "\t"),
        "sep=;\n" + GERMAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ", "),
        CLEAN.replace(",", "|"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\n,,\n\n"),
        CLEAN.replace("-2", "−2").replace("1234.25", '"1,234.25"'),
        "# " + CLEAN.replace(",", "   "),
        "Run 7,,\nExported,2024,\n\n" + CLEAN,
        ",a,b,y\n0,1.5,-2,1234.25\n1,0.25,4e-3,6\n2,7,8.5,-9\n",
        "Run 7 of the second rig\n" + CLEAN.replace(",", " "),
        "Rig,left,cold\n\n" + CLEAN,
        '"a" "b" "y"\n"1" 1.5 -2 1234.25\n"2" 0.25 4e-3 6\n"3" 7 8.5 -9\n',
        '"a";"b";"y"\n"7";1,5;-2;1234,25\n"7.1";0,25;4e-3;6\n"3";7;8,5;-9\n',
        "a b y\n1 1.5 -2 1234.25\n5 0.25 4e-3 6\n2 7 8.5 -9\n",
        "Cars\na\tb\ty\nFiat 128\t1.5\t-2\t1234.25\nValiant\t0.25\t4e-3\t6\nVolvo\t7\t8.5\t-9\n",
        "      a     b        y\n0  1.50    -2  1234.25\n1  0.25  4e-3        6\n2  7  8.5  -9\n",
        'a,b,y\n"1,5",-2,"1234,25"\n"0,25",4e-3,6\n7,"8,5",-9\n',
    ],
)
def test_files_as_people_save_them_read_alike(read, text):
    table = read(text)
    assert table.names == ("a", "b", "y")
    assert table.numbers().tolist() == VALUES


@pytest.mark.parametrize("title", ["", "Measurements\n\n", "# rig 2, 3, 4\n"])
def test_without_a_header_the_first_row_is_kept(read, title):
    table = read(title + HEADLESS)
    assert table.names == ("1", "2", "3")
    assert table.numbers().tolist() == VALUES


@pytest.mark.parametrize("title", ["Run\n", "Run,seven,\n", "Rig,left\n\n"])
def test_a_title_takes_no_column_for_row_labels(read, title):
    rows = "1,0.5\n2,0.25\n" if title == "Run\n" else "1,0.5,3\n2,0.25,4\n"
    assert read(title + rows).numbers()[:, 0].tolist() == [1, 2]


@pytest.mark.parametrize(
    "title",
    [
        "",
        "Results\n",
        "Results\n\n",
        "Outputs of run 7\n",
        "Outputs, run 7, rig\n",
        "# rig\n",
    ],
)
@pytest.mark.parametrize("name", ["", "y0\n", "force\n"])
@pytest.mark.parametrize("rows", ["1.5\n-0.25\n7\n3\n", "1,5\n-0,25\n7\n3,0\n"])
def test_a_single_column(read, title, name, rows):
    table = read(title + name + rows)
    assert table.numbers().tolist() == [[1.5], [-0.25], [7], [3]]
    assert not name or table.names == (name.strip(),)


def test_one_column_of_r(read):
    assert read('"x"\n"1" 0.5\n"2" 7\n').numbers().tolist() == [[0.5], [7]]
    assert read("x\n1 0.5\n2 7\n", header=True).numbers().tolist() == [[0.5], [7]]


def test_a_first_row_that_counts_is_not_dropped_on_a_guess(read):
    text = "0,1,2\n1,1,2.5\n2,3,0.25\n"
    with pytest.raises(InputError, match="--no-header"):
        read(text)
    assert [len(read(text, header=header)) for header in (True, False)] == [2, 3]


def test_numbers_as_column_names(read):
    assert read("0,1,2\n" + HEADLESS).numbers().tolist() == VALUES
    assert len(read("0,1,2\n" + HEADLESS, header=False)) == 4
    assert read("400,410,y\n" + HEADLESS, header=True).names == ("400", "410", "y")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "\n1,,3\n", "line 6, column 'b': the cell is empty"),
        (CLEAN + "1,2\n", "line 5, column 'y': the cell is empty"),
        (CLEAN + "1,2,3,4\n", "line 5: 4 cells"),
        (CLEAN + "1,nan,3\n", "line 5, column 'b': 'nan'"),
        (CLEAN + "1,1_0,3\n", "line 5, column 'b': '1_0'"),
        ("1,oops,3\n" + HEADLESS, "line 1, column '2': 'oops'"),
        ("NA,NA,NA\n" + HEADLESS, "line 1, column '1': 'NA'"),
        ("1,2\n" + HEADLESS, "line 1, column '3'"),
        ("a,b,y\nm,s,kg\n" + HEADLESS, "line 2, column 'a': 'm'"),
        (GERMAN + "1;2.5;3\n", "line 5, column 'b': '2.5'"),
        ("a;y\n1,234;5\n2,500;6\n", "line 2: '1,234' may have decimals"),
        ("y\n1,5\n2,25\n", "one number with a decimal comma, or two"),
        ("y0\ntimeout\n1\n2\n", "line 2, column 'y0': 'timeout'"),
        ("force\n#DIV/0!\n1\n2\n", "line 2, column 'force'"),
        ("about 0.8\n1.5\n2\n", "may name the column or be a faulty first number"),
        ("x0,y0\n1\n2\n", "'y0' holds no number"),
        ("in,out\n1.5,\n2.5,\n", "'out' holds no number"),
        ("a,b,y\n", "no rows"),
        ("\n\n", "empty"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_faults_are_reported_by_line(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text).numbers()


def test_the_decimal_mark_can_be_given(read):
    assert read("a;y\n1,234;5\n", decimal=",").numbers().tolist() == [[1.234, 5]]
    assert read("a;y\n1,234;5\n", decimal=".").numbers().tolist() == [[1234, 5]]


def test_a_text_column_is_a_fault_only_when_asked_for(read):
    table = read("name,X,y\nfirst try,1,2\nsecond try,3,4\n")
    assert table.numbers(table.find("x") + table.find("-1")).tolist() == [[1, 2], [3, 4]]
    with pytest.raises(InputError, match="'name' holds no number"):
        table.numbers()
    with pytest.raises(InputError, match="no column 'z'"):
        table.find("z")


def test_numpy_files(tmp_path):
    values = np.array(VALUES)
    np.save(tmp_path / "plain.npy", values)
    np.savez(tmp_path / "named.npz", X=values[:, :2], y=values[:, 2], version=1)
    np.save(tmp_path / "objects.npy", np.array([{}]))
    assert read_table(tmp_path / "plain.npy").numbers().tolist() == VALUES
    named = read_table(tmp_path / "named.npz")
    assert (named.find("X"), named.find("y"), named.numbers().tolist()) == ([0, 1], [2], VALUES)
    with pytest.raises(InputError, match="not a readable NumPy file"):
        read_table(tmp_path / "objects.npy")


def test_parquet_files(tmp_path):
    path = tmp_path / "run[1].parquet"
    duckdb.sql("from (values (1.5, 2, 1.0), (2.5, 3, null)) t(a, b, y)").write_parquet(str(path))
    table = read_table(path)
    assert table.numbers([0, 1]).tolist() == [[1.5, 2], [2.5, 3]]
    with pytest.raises(InputError, match="row 2, column 'y': the cell is empty"):
        table.numbers()


@pytest.mark.parametrize("name", ["cut.npy", "cut.npz", "cut.parquet"])
def test_truncated_files_end_in_a_clear_error(tmp_path, read, name):
    path = tmp_path / name
    if path.suffix == ".parquet":
        duckdb.sql("from range(100)").write_parquet(str(path))
    else:
        (np.save if path.suffix == ".npy" else np.savez_compressed)(path, np.eye(9))
    content = path.read_bytes()
    for length in (0, 5, 60, len(content) - 9):
        with pytest.raises(InputError, match="not a readable"):
            read(content[:length], name)


def _random_text(rng, n_rows):
    """A table in one of many styles, perhaps with a fault, and what its cells are worth."""
    separator, values = rng.choice([",", ";", "\t", " ", ", "]), rng.normal(size=(n_rows, 3))
    rows = [[repr(value) for value in row] for row in values.tolist()]
    if separator in ";\t" and rng.random() < 0.5:
        rows = [[cell.replace(".", ",") for cell in row] for row in rows]
    if rng.random() < 0.5:
        row, column = rng.integers(n_rows // 2, n_rows), rng.integers(3)
        rows[row][column], values[row, column] = rng.choice(["NA", "1_0", "nan"]), np.nan
    lines = [separator.join([f'"run {k}"', *row]) for k, row in enumerate(rows)]
    if rng.random() < 0.5:
        lines.insert(n_rows - 2, rng.choice(["", separator * 3]))
    return "\n".join([separator.join(["id", "a", "b", "y"]), *lines]), values


@pytest.mark.parametrize("seed", range(40))
def test_every_cell_is_read_exactly_and_found_again(read, seed):
    text, values = _random_text(np.random.default_rng(seed), 30)
    table = read(text)
    np.testing.assert_array_equal(table.cells[:, 1:], values)
    lines = text.split("\n")
    for row in range(len(table)):
        assert lines[int(table.locate(row).split()[1]) - 1].startswith(f'"run {row}"')
        assert table.quote(row, 0) == f"run {row}"


@pytest.mark.parametrize("seed", range(4))
def test_batches_of_text_add_up_to_the_table(tmp_path, seed):
    text, values = _random_text(np.random.default_rng(seed), 20_000)
    (tmp_path / "long.csv").write_text(text)
    batches = list(read_batches(tmp_path / "long.csv", cells=5000))
    assert len(batches) > 5
    assert {batch.names for batch in batches} == {("id", "a", "b", "y")}
    np.testing.assert_array_equal(np.vstack([batch.cells for batch in batches])[:, 1:], values)
    assert batches[-1].locate(len(batches[-1]) - 1) == f"line {len(text.splitlines())}"


@pytest.mark.parametrize("name", ["rows.npy", "rows.npz", "rows.parquet"])
def test_batches_of_binary_files_add_up_to_the_table(tmp_path, name):
    path, values = tmp_path / name, np.arange(100)[:, None] * [1.0, 0.5]
    if path.suffix == ".parquet":
        duckdb.sql("select range a, range / 2 b from range(100)").write_parquet(str(path))
    else:
        (np.save if path.suffix == ".npy" else np.savez)(path, values)
    batches = list(read_batches(path, cells=60))
    assert [len(batch) for batch in batches] == [30, 30, 30, 10]
    assert (np.vstack([batch.numbers() for batch in batches]) == values).all()
    assert batches[1].locate(0) == "row 31"


@pytest.mark.parametrize("codec", ["snappy", "zstd", "gzip", "brotli", "lz4", "uncompressed"])
def test_parquet_columns_of_every_kind(tmp_path, codec):
    path = tmp_path / "kinds.parquet"
    numbers = "0.1::float, 0.1::decimal(38, 20), true, 7::utinyint, -2::bigint"
    others = "'text', date '2020-01-01', [1.0], {'k': 1}, now(), null"
    duckdb.sql(f"select {numbers}, {others}").write_parquet(str(path), compression=codec)
    table = read_table(path)
    assert table.numbers(range(5)).tolist() == [[float(np.float32(0.1)), 0.1, 1, 7, -2]]
    assert np.isnan(table.cells[:, 5:]).all()
    assert table.quote(0, 5) == "text"


@pytest.mark.parametrize("separator", [",", ";", "\t", "|", " "])
@pytest.mark.parametrize("mark", [".", ","])
def test_text_beside_the_numbers_does_not_pass_for_a_separator(read, separator, mark):
    values = np.random.default_rng(0).normal(size=(30, 2))
    notes = [[], ["redo, cold"], ["bad; redo"], ["O'Neil's"]]
    with io.StringIO() as text:
        writer = csv.writer(text, delimiter=separator)
        writer.writerow(["when", "a", "b", "note"])
        for k, row in enumerate(values.tolist()):
            numbers = [repr(x).replace(".", mark) for x in row]
            writer.writerow([f"2024-03-01 10:{k:02}", *numbers, *notes[k % 4]])
        table = read(text.getvalue())
    assert table.names == ("when", "a", "b", "note")
    np.testing.assert_array_equal(table.numbers([1, 2]), values)


def test_a_separator_that_few_rows_show_is_declared_and_not_guessed(read):
    text = "a;note\n" + "1,5\n2,25;redo\n" * 4
    with pytest.raises(InputError, match=r"line 6, '1,5', is not divided .* sep=;"):
        read(text)
    assert read("sep=;\n" + text).numbers([0]).ravel().tolist() == [1.5, 2.25] * 4


def test_a_gap_in_one_column_of_decimal_commas_is_reported(read):
    with pytest.raises(InputError, match="line 4, column 'y': 'NA'"):
        read("y\n-0,3\n1,25\nNA\n2,5\n").numbers()


def test_data_with_the_names_of_an_export_goes_by_them(tmp_path):
    (tmp_path / "rows.csv").write_text("x1,id,x0\n1.5,first,2\n2.5,second,3\n")
    (batch,) = open_data(tmp_path / "rows.csv").batches(10)
    assert batch[""].tolist() == [[2, 1.5], [3, 2.5]]
