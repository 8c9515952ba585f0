"""Reading tables: CSV, Excel, JSON Lines, Parquet and attribute lists."""
