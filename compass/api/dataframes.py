"""Reads a pandas Series or DataFrame as the commands read a file."""

import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from compass.contract.request import Content, Question
from compass.data.formats.text import format_values, normalize_name, to_json_value
from compass.data.tables.options import InputOptions
from compass.data.tables.requests import RequestSource
from compass.data.tables.table import InMemoryTable
from compass.errors import CompassError, UsageError

if TYPE_CHECKING:
    import pandas

_DEFAULT_SERIES_NAME = "state"


def is_pandas(value: object) -> TypeGuard[pandas.Series | pandas.DataFrame]:
    """Does not import pandas: if `value` is a pandas object, it is already imported."""
    module = sys.modules.get("pandas")
    return module is not None and isinstance(value, module.Series | module.DataFrame)


def convert_dataframe(frame: pandas.DataFrame) -> InMemoryTable:
    """Missing values become None, timestamps ISO strings, and NumPy scalars Python ones."""
    names = frame.columns.map(str)
    if names.has_duplicates:
        duplicates = format_values(names[names.duplicated()].unique())
        raise UsageError(f"The DataFrame has more than one column named {duplicates}. Rename them.")
    columns, rows = list(names), frame.itertuples(index=False, name=None)
    cells = [dict(zip(columns, map(_convert_value, row), strict=True)) for row in rows]
    return InMemoryTable("DataFrame", cells, [str(label) for label in frame.index])


def extract_states(
    data: pandas.Series | pandas.DataFrame,
    questions: Mapping[str, Question],
    options: InputOptions,
    defaults: InputOptions,
) -> Iterator[Content | CompassError]:
    """Yield for each row the state that `compass run` would send, or its error.

    `defaults` come from a questions file and describe a whole table, so only their `html_columns`
    apply to a Series.
    """
    if not len(data):
        return
    if data.ndim == 1:
        column = _DEFAULT_SERIES_NAME if data.name is None else str(data.name)
        html = [c for c in defaults.html_columns if normalize_name(c) == normalize_name(column)]
        data, defaults = data.to_frame(column), InputOptions([column], html_columns=html)
    requests = RequestSource(convert_dataframe(data), questions, options.with_defaults(defaults))
    for request in map(requests.try_build_request, requests.table.iter_rows()):
        yield request if isinstance(request, CompassError) else request.state


def _convert_value(value: Any) -> Any:
    import pandas

    if isinstance(value, str):
        return str(value)
    if isinstance(value, dict):
        return {str(key): _convert_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [_convert_value(item) for item in value]
    if pandas.isna(value):
        return None
    if isinstance(value, np.datetime64):
        return pandas.Timestamp(value).isoformat()
    return to_json_value(value.item() if isinstance(value, np.generic) else value)
