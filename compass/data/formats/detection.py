"""Determines the format of a file, or of the parts of a directory, as a suffix."""

from collections.abc import Sequence
from pathlib import Path

from compass.data.formats import delimited, jsonl
from compass.data.formats.text import (
    DecompressionError,
    check_file,
    format_values,
    get_format_suffix,
)
from compass.errors import UsageError

DOCUMENT_SUFFIX = ".json"
_NON_JSON_SUFFIXES = (*delimited.SUFFIXES, ".xlsx", ".parquet")


def detect_format(path: Path, files: Sequence[Path]) -> str:
    if not files:
        raise UsageError(f"{path} has no files.")
    if path.is_dir() and path.suffix.lower() == ".parquet":  # Hive's parts have no suffix
        return ".parquet"
    return get_common_format(path, set(map(_detect_file_format, files)))


def get_common_format(path: Path | str, suffixes: set[str]) -> str:
    if len(suffixes) > 1:
        raise UsageError(
            f"{path} mixes the formats {format_values(sorted(suffixes))}. Name a file."
        )
    return suffixes.pop()


def _detect_file_format(path: Path) -> str:
    check_file(path)
    suffix = get_format_suffix(path)
    if suffix in (".xlsx", ".parquet") and suffix != path.suffix.lower():
        raise UsageError(f"{path} needs random access. Decompress it first.")
    if suffix in (*_NON_JSON_SUFFIXES, *jsonl.SUFFIXES):
        return suffix
    if suffix == DOCUMENT_SUFFIX:
        return suffix if jsonl.is_document(path) else ".jsonl"
    try:
        next(jsonl.read_objects(path), None)
    except DecompressionError:
        raise
    except UsageError:
        raise UsageError(
            f"{path} is not JSON Lines, with one object per line. The name of any other table "
            f"should end in {', '.join(_NON_JSON_SUFFIXES)} or {DOCUMENT_SUFFIX}."
        ) from None
    return ".jsonl"
