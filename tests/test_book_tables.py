import json

import numpy as np
import pytest
import shared
from numpy.testing import assert_allclose, assert_array_equal

from examples import book_tables

NAMES = ["age", "famhist"]
TEXT = "row.names,age,famhist\n1, 52.5,Present\n2, 63,Absent\n"


def test_tables_match_the_book(capsys):
    book = json.loads(shared.path("reference", "book.json").read_text())
    book_tables.main([str(shared.path("data"))])
    blocks = {b[:9]: b for b in capsys.readouterr().out.strip().split("\n\n")}

    def printed(number, rows, columns):
        lines = blocks[f"Table {number}"].split("\n")[2 : 2 + rows]
        return np.float64([line.split()[-columns:] for line in lines])

    def cells(entry):
        return np.column_stack(list(entry.values()))

    assert_array_equal(printed("3.2", 9, 3), cells(book["table_3_2"]["printed"]))
    assert "F = 1.67 on 4 and 58 degrees of freedom, p = 0.17" in blocks["Dropping "]
    methods = "ls", "best_subset", "ridge", "lasso", "pcr", "pls"
    for column, method in zip(printed("3.3", 11, 6).T, methods, strict=True):
        entry = book[f"table_3_3_{method}"]
        fit = entry.get("standard", entry["computed"])
        assert_allclose(
            column, [*fit["coef"], fit["test_error"], fit["std_error"]], atol=5e-4
        )
    assert_array_equal(printed("4.1", 4, 2).T, cells(book["table_4_1"]["printed"]))
    assert_allclose(
        printed("4.2", 8, 3), cells(book["table_4_2"]["computed"]), atol=5e-4
    )
    assert_allclose(
        printed("4.3", 5, 3), cells(book["table_4_3"]["computed"]), atol=5e-4
    )


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        "\ufeff" + TEXT.replace("\n", "\r\n\r\n"),
        TEXT.replace("Present", "1.0").replace("Absent", "0"),
        "Heart study\n" + TEXT.replace(",", ";").upper(),
        "\tage\tfamhist\n1\t  52.5\tPresent\n2\t  63\tAbsent\n",
        '"famhist"\t"age"\n"Present"\t52.5\n"Absent"\t63',
    ],
)
def test_files_are_read_however_they_were_saved(tmp_path, text):
    (file := tmp_path / "heart.csv").write_text(text, encoding="utf-8")
    assert_array_equal(book_tables.read(file, NAMES, 2), [[52.5, 1], [63, 0]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header names the columns age, famhist"),
        (TEXT.replace("age", "years"), "no header names the columns age"),
        (TEXT.replace("63", "NaN"), "line 3: age is 'NaN'"),
        (TEXT.replace("Absent", "Maybe"), "line 3: famhist is 'Maybe'"),
        (TEXT.replace("52.5", "52,5"), "line 2 has 4 fields"),
        (TEXT + "3,40,Absent", "has 3 rows"),
    ],
)
def test_malformed_file_is_named(tmp_path, text, message):
    (file := tmp_path / "heart.csv").write_text(text)
    with pytest.raises(book_tables.DataError, match=f"heart.csv.*{message}"):
        book_tables.read(file, NAMES, 2)


def test_missing_file_is_named(tmp_path):
    with pytest.raises(SystemExit, match=r"prostate\.data"):
        book_tables.main([str(tmp_path)])
