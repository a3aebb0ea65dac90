import csv
import io
import random

import numpy as np
import pytest

from dqn_core.text.csv_cells import original_text, write_csv_rows


def written(*rows):
    file = io.BytesIO()
    write_csv_rows(file, rows)
    return file.getvalue().decode()


def cells(text, delimiter=","):
    return [cell for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter) for cell in row]


@pytest.mark.parametrize("name", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "  =1", "\t=1", "\r=1", "\uff1d1+1", "-x"])
def test_a_formula_is_marked_as_text(name):
    (cell,) = cells(written([name]))
    assert cell.startswith("'")
    assert original_text(cell) == name


def test_numbers_and_ordinary_names_are_written_as_they_are():
    row = ["speed", "Δp", "u[1]", "a-b", "y'", "'x", -1, -2.5e-7, np.float32(-0.5), "-3.25", "-1e-05", "-inf", "", None]
    assert written(row) == "speed,Δp,u[1],a-b,y','x,-1,-2.5e-07,-0.5,-3.25,-1e-05,-inf,,\r\n"


def test_any_text_reads_back_and_is_no_formula_wherever_a_spreadsheet_splits():
    rng = random.Random(0)
    for _ in range(2000):
        name = "".join(rng.choices("=+-@'\";,\t\r\n x", k=rng.randint(1, 6)))
        text = written(["time", name, "y"])
        assert [original_text(cell) for cell in cells(text)] == ["time", name, "y"]
        for delimiter in ",;\t":
            assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells(text, delimiter)), text
