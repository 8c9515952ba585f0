"""Detecting the separator, header, quoting and padding of CSV and TSV files."""

import csv
import gzip
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cavcore import InputError

CSV = "sex,age,home town\nFemale,61.5,Köln\nMale,70,Rome\nFemale,30,Oslo\nFemale,60,Bern\n"
WHERE = {"sex": "Female", "age": {"min": 60}}


@pytest.mark.parametrize(
    "content",
    [
        CSV.encode("utf-8-sig"),
        CSV.replace(",", "\t").encode("utf-16"),
        CSV.replace(",", ";").replace("61.5", "61,5").replace("\n", "\r\n").encode(),
        CSV.replace(",", " , ").replace("\n", "\r").encode(),
        ("sep=;\n" + CSV.replace(",", ";")).encode(),
        ("Our survey\nExported,2024,by hand\n\n" + CSV + "\n,,\n  \n").encode(),
        CSV.replace("\n", ",\n").replace("\nMale", "\n# checked\n---,---,---\nMale").encode(),
        CSV.replace("sex,age,home town", "SEX,Age,Home_Town").replace("Female", "female.").encode(),
    ],
    ids=["bom", "utf16", "decimal_comma", "padded", "sep_line", "title", "comments", "spelling"],
)
def test_values_do_not_depend_on_the_dialect(load_items, content):
    Path("people.CSV.gz").write_bytes(gzip.compress(content))
    table = load_items("people.CSV.gz", where=WHERE)
    assert list(table.get_numbers("age")) == [61.5, 60]
    assert list(table.get_categories("home town")) == ["köln", "bern"]


@pytest.mark.parametrize(
    ("content", "where", "message"),
    [
        (CSV, {"sex": "Woman"}, "Its values are 'Female', 'Male'"),
        (CSV, {"sex": ["Male", "Femal"]}, "no row .* 'Femal'"),
        (CSV, {"age": {"min": 99}}, "from 30 to 70"),
        (CSV, {"sex": "Male", "age": 30}, "at once"),
        (CSV, {"agee": 30}, "Did you mean 'age'"),
        (CSV.replace("61.5", '"1,234"'), WHERE, "line 2 has '1,234'"),
        ("age;rate\n1.234;0,5\n60;2,25\n", {"age": {"min": 1}}, "line 2 has '1.234'"),
        ("age;n\n12,345;a\n1500;b\n", {"age": {"min": 1}}, "line 2 has '12,345'"),
        (CSV.replace("70", "70 years"), WHERE, "line 3 has '70 years'"),
        (CSV.replace("Rome", "Rome,Italy"), WHERE, "line 3 has 4 cells"),
        (CSV.replace("Rome", '"Rome'), WHERE, "unmatched quote"),
        (CSV + "Total,221.5,\n", WHERE, "totals"),
        (CSV.splitlines()[0], WHERE, "no rows"),
        ("\n", WHERE, "empty"),
    ],
)
def test_errors_name_the_set_and_the_cause(load_items, content, where, message):
    Path("t.csv").write_text(content, encoding="utf-8")
    with pytest.raises(InputError, match=f"concepts.c: .*{message}"):
        load_items("t.csv", where=where)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "t.tsv",
            'text\tn\n"So, he said\t0\nfine\t1\nthe end"\t0\n',
            ['"So, he said', "fine", 'the end"'],
        ),
        ("t.tsv", 'id\ttext\n1\t"Well\n2\tso\n3\the said"\n', ['"Well', "so", 'he said"']),
        ("t.tsv", 'text\tn\n"two\nlines"\t0\nfine\t1\n', ["two\nlines", "fine"]),
        ("t.csv", 'text\ngood\nbad, dull; long\n"a, b"\n', ["good", "bad, dull; long", "a, b"]),
        ("t.csv", "text\nyes, it is\nno\n", ["yes, it is", "no"]),
    ],
)
def test_texts_may_contain_unescaped_quotes_and_separators(load_items, name, content, expected):
    Path(name).write_text(content)
    assert load_items(name, column="text") == expected


def test_a_hashtag_is_a_text_and_a_spreadsheet_error_is_not(load_items):
    Path("t.txt").write_text("text\tlabel\ngood\t1\nbad\t0\n#metoo now\t1\n#NAME?\t1\n")
    assert load_items("t.txt", column="text", where={"label": 1}) == ["good", "#metoo now"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("text   , n\na b    , 1\nlong c , 2\n", ["a b", "long c"]),
        ('n, text\n1, a b \n2, " c, d "\n', ["a b ", " c, d "]),
        ('text ,n\na b  ,1\n"c ",2\n', ["a b", "c "]),
        ("text,n\n a b , 1 \n c , 2 \n", ["a b", "c"]),
    ],
)
def test_padding_is_removed_where_the_header_or_the_numbers_have_it(load_items, content, expected):
    Path("t.csv").write_text(content)
    assert load_items("t.csv", column="text") == expected


@given(
    texts=st.lists(
        st.text("ab ,;\t|\"'\né😀", max_size=12).map(lambda t: f"{t}x{t}"), min_size=2, max_size=8
    ),
    separator=st.sampled_from(",;\t"),
    extra_column_count=st.integers(0, 2),
)
def test_texts_round_trip_through_csv(load_items, texts, separator, extra_column_count):
    with open("t.csv", "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(["text", *"uv"[:extra_column_count]])
        writer.writerows([text, *range(extra_column_count)] for text in texts)
    assert load_items("t.csv", column="text") == texts


def test_an_unnamed_index_column_is_dropped(load_items):
    pd.DataFrame({"x": [1, 2], "day": ["2020-01-01"] * 2}).to_csv("t.csv")
    assert load_items("t.csv").column_names == ["x", "day"]
