"""The links from the report's tables to their CSV files."""

import base64
from collections.abc import Mapping

import pandas as pd

from cavcore.io.tables import format_csv

_MAX_TOTAL_URL_LENGTH = 2_000_000
_SAMPLE_ROW_COUNT = 100  # estimating the size from these saves formatting a very large table


def embed_tables(tables: Mapping[str, pd.DataFrame]) -> dict[str, str]:
    """Return a data URL for each table that fits in the size limit. Earlier ones have priority."""
    urls, remaining_length = {}, _MAX_TOTAL_URL_LENGTH
    for name, table in tables.items():
        sample_length = len(format_csv(table.head(_SAMPLE_ROW_COUNT)))
        if sample_length * len(table) > remaining_length * _SAMPLE_ROW_COUNT:
            continue
        url = f"data:text/csv;base64,{base64.b64encode(format_csv(table).encode()).decode()}"
        if len(url) <= remaining_length:
            urls[name] = url
            remaining_length -= len(url)
    return urls
