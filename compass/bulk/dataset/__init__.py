"""Answers a table in parts, and writes them as a Parquet dataset."""
