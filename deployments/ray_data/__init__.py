"""Bulk runs on Ray Data. The library loads them through the entry points of `pyproject.toml`."""
