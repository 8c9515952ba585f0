"""Reading tables from JSON Lines files."""

import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cavcore import InputError

NONBLANK_TEXTS = st.text(min_size=1).map(lambda text: text.strip("\0")).filter(str.strip)


@given(texts=st.lists(NONBLANK_TEXTS, min_size=2), ensure_ascii=st.booleans())
def test_texts_round_trip(load_items, texts, ensure_ascii):
    lines = [json.dumps({"text": text}, ensure_ascii=ensure_ascii) for text in texts]
    Path("t.jsonl.gz").write_bytes(gzip.compress("\r\n\r\n".join(lines).encode()))
    assert load_items("t.jsonl.gz", column="text") == texts


def test_nested_and_missing_keys(load_items):
    records = [
        {"text": "a", "meta": {"ok": True}},
        {"Text": "b", "meta": {"ok": True}, "turns": [{}]},
        {"text": "c"},
        {"text": None, "meta": {"ok": True}},
    ]
    Path("t.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert load_items("t.jsonl", column="text", where={"meta.ok": "yes"}) == ["a", "b"]
    with pytest.raises(InputError, match="'turns' holds lists"):
        load_items("t.jsonl", column="turns")
    with pytest.raises(InputError, match="line 3 has only one of"):
        load_items("t.jsonl", column=["text", "meta.ok"])


def test_an_indented_json_array_is_rejected(load_items):
    Path("t.jsonl").write_text(json.dumps([{"text": "a"}, {"text": "b"}], indent=1))
    with pytest.raises(InputError, match="line 1 is not JSON"):
        load_items("t.jsonl", column="text")
