"""Column values, conditions and indexes, in tables of any format."""

from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cavcore.datasets.loading import SetLoader
from cavcore.datasets.tables.loading import convert_frame_to_table

PROMPTS = [" Say: ", "Q:\xa0cafe\u0301\nA:\n", "  two, words "]
FRAME = pd.DataFrame({"id": [0, 1, 2], "sex": ["f", "m", "f"], "age": [30, 40, 50]})


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet", "xlsx"])
def test_a_prompt_keeps_its_whitespace(load_items, suffix):
    frame, path = pd.DataFrame({"n": range(3), "text": PROMPTS}), f"t.{suffix}"
    writers = {
        "csv": frame.to_csv,
        "tsv": lambda path: frame.to_csv(path, sep="\t", lineterminator="\r\n"),
        "jsonl": lambda path: frame.to_json(path, orient="records", lines=True),
        "parquet": frame.to_parquet,
        "xlsx": lambda path: frame.to_excel(path, index=False),
    }
    writers[suffix](path)
    assert load_items(path, column="text") == PROMPTS
    assert [row["text"] for row in load_items(path).to_records()] == PROMPTS


def test_conditions_match_booleans_and_equal_numbers(load_items):
    columns = {"ok": [True, False, True, True], "n": [1, 2, None, 1], "text": list("abcd")}
    pd.DataFrame(columns).to_parquet("t.parquet")
    assert load_items("t.parquet", where={"ok": True, "n": "1E+00"}, column="text") == ["a", "d"]


def test_a_condition_matches_a_date(load_items):
    pd.DataFrame({"x": [1, 2], "day": ["2020-01-01"] * 2}).to_csv("t.csv")
    assert len(load_items("t.csv", where={"day": date(2020, 1, 1)})) == 2


def test_float32_booleans_and_numeric_codes_keep_their_values(load_items):
    columns = {
        "a": np.float32([0.1, 0.2, 0.3]),
        "ok": [True, False, True],
        "code": ["2.1", "2.10", "2.10"],
    }
    pd.DataFrame(columns).to_parquet("t.parquet")
    rows = load_items("t.parquet", where={"a": {"max": 0.2}}).to_records()
    assert [(row["a"], row["ok"]) for row in rows] == [(0.1, True), (0.2, False)]
    assert len(load_items("t.parquet", where={"code": "2.10"})) == 2


def test_a_concept_without_a_path_filters_the_rows_of_the_pool(make_study):
    Path("t.csv").write_text("age\n" + "\n".join(map(str, range(100))))
    study = make_study(
        random={"path": "t.csv", "where": {"age": {"min": 18}}},
        concepts={"young": {"where": {"age": {"max": 30}}}},
    )
    assert len(SetLoader(0).open_set(study.sets[1])) == 13


@pytest.mark.parametrize(
    "frame",
    [
        FRAME.set_index("sex"),
        FRAME.set_index(["id", "sex"]),
        FRAME.set_axis([9, 7, 8]).set_index("sex", append=True),  # the first level has no name
        FRAME.set_index("sex", drop=False),
        FRAME.drop(columns="id").rename_axis("id"),  # Parquet stores a range only as metadata
        FRAME.set_axis([7, 8, 9]),
    ],
)
def test_each_named_index_level_is_a_column_exactly_once(load_items, frame):
    frame.to_parquet("t.parquet")
    for table in (convert_frame_to_table("t", frame), load_items("t.parquet")):
        assert sorted(table.column_names) == sorted(FRAME)
        assert table.frame.to_dict("list") == FRAME.to_dict("list")
