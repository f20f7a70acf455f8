"""Separates the data rows of a grid from its extra header rows and its footer."""

import logging
import re
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from compass.data.formats.header import (
    NUMERIC,
    Grid,
    GridRow,
    count_non_blank,
    get_cells_above_numbers,
    get_width,
)
from compass.data.formats.text import format_count, format_location, format_value
from compass.errors import UsageError

logger = logging.getLogger(__name__)

_QUALTRICS_MARKER = '{"ImportId":'  # starts each cell of the last header row
_TOTAL = re.compile(r"\s*(grand )?totals?:?\s*", re.IGNORECASE)


def count_extra_header_rows(path: Path, grid: Grid, header: GridRow) -> int:
    """Return the number of Qualtrics header rows, and raise at what may be a row of units."""
    rows = [r for r in grid.sample if r.line_number > header.line_number and get_width(r.cells)]
    for row_count, row in enumerate(rows[:2], 1):
        if row.cells[0].startswith(_QUALTRICS_MARKER):
            location = format_location(path, rows[0].line_number)
            logger.warning("%s: Skipped %s.", location, format_count(row_count, "extra header row"))
            return row_count
    cells = get_cells_above_numbers(rows[0], grid.sample) if len(rows) > 2 else []
    if cells and len(cells) == count_non_blank(rows[0]) and not any(map(NUMERIC.fullmatch, cells)):
        raise UsageError(
            f"{format_location(path, rows[0].line_number)}: {format_value(cells[0])} may be a "
            "unit. Pass `extra_header_rows=1` to skip its row, or `extra_header_rows=0` to "
            "read it as data."
        )
    return 0


def iter_data_rows(
    rows: Iterable[GridRow], header: GridRow, extra_header_rows: int, footer_rows: int
) -> Iterator[GridRow]:
    """Yield the rows below `header`, with the empty ones. The two counts are of non-empty rows."""
    buffered: deque[GridRow] = deque()
    for row in rows:
        if row.line_number <= header.line_number:
            continue
        if not get_width(row.cells):
            yield from () if footer_rows else (row,)
        elif extra_header_rows:
            extra_header_rows -= 1
        else:
            buffered.append(row)
            if len(buffered) > footer_rows:
                yield buffered.popleft()


def _is_total(row: GridRow) -> bool:
    label, *values = filter(str.strip, row.cells)
    return bool(_TOTAL.fullmatch(label)) and all(map(NUMERIC.fullmatch, values))


def reject_ambiguous_footer(path: Path, rows: Iterable[GridRow]) -> Iterator[GridRow]:
    """Yield `rows`, then raise if they end in totals, or in an empty row and single cells."""
    has_table = has_gap = False
    first_row, row_count = None, 0
    for row in rows:
        yield row
        if (cell_count := count_non_blank(row)) > 1:
            has_table, has_gap = True, False
            first_row, row_count = (row, 1) if _is_total(row) else (None, 0)
        elif cell_count == 0:
            has_gap = has_table
        elif has_gap:
            first_row, row_count = first_row or row, row_count + 1
    if first_row:
        raise UsageError(
            f"{format_location(path, first_row.line_number)}: "
            f"{format_value(next(filter(str.strip, first_row.cells)))} may start a footer. Pass "
            f"`footer_rows={row_count}` to skip it, or `footer_rows=0` to read it as data."
        )
