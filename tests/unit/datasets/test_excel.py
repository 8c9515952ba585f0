"""Reading tables from Excel workbooks."""

from datetime import datetime
from pathlib import Path

import openpyxl
import pytest

from cavcore import InputError


def make_workbook(**rows_by_title):
    workbook = openpyxl.Workbook()
    for title, rows in rows_by_title.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return workbook


def test_titles_merged_cells_and_number_formats(load_items):
    rows = [
        ["Reviews"],
        [],
        [None, "Text", "Zip", "Group", "Day"],
        [None, "a", 1234, "x", datetime(2020, 1, 2)],
        [],
        [None, "b", 1234, None, 0.1],
        [None, 7, 668, "y"],
    ]
    workbook = make_workbook(notes=[["Read me"], ["first"]], data=rows)
    sheet = workbook["data"]
    sheet.merge_cells("D4:D6")
    sheet.merge_cells("A1:E1")
    for cell in sheet["C"]:
        cell.number_format = "00000"
    del sheet["D5"]  # a blank row inside the merged range
    workbook.save("t.xlsx")
    assert load_items("t.xlsx", column="text") == ["a", "b", "7"]
    for where in ({"zip": "01234"}, {"group": "x"}, {"day": ["2020-01-02", 0.1]}):
        assert load_items("t.xlsx", column="text", where=where) == ["a", "b"]


def test_two_matching_sheets_need_the_sheet_option(load_items):
    make_workbook(old=[["text"], ["a"], ["b"]], new=[["text"], ["c"], ["d"]]).save("t.xlsx")
    with pytest.raises(InputError, match=r"'old', 'new'\. Select one with `sheet`"):
        load_items("t.xlsx", column="text")
    assert load_items("t.xlsx", column="text", sheet="New") == ["c", "d"]


def test_a_formula_without_a_value_is_rejected(load_items):
    make_workbook(data=[["text", "n"], ["a", 1], ["b", "=B2+1"]]).save("t.xlsx")
    with pytest.raises(InputError, match="formula in B3 was never computed"):
        load_items("t.xlsx", column="text")


def test_a_text_file_with_the_suffix_xlsx_is_rejected(load_items):
    Path("t.xlsx").write_text("text\na\n")
    with pytest.raises(InputError, match="cannot be read as a workbook"):
        load_items("t.xlsx", column="text")
