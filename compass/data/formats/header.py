"""Header detection for grids of cells: CSV files and worksheets."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from compass.data.formats.text import format_value, normalize_name
from compass.errors import UsageError

SAMPLE_SIZE = 200
"""The number of leading rows that are searched for the header."""
# Matches 7, 1.50, 2026-03-01 and SUP-12.
NUMERIC = re.compile(r"\s*([A-Z]{1,10}-|[-+#$])?\d[\d.,:/%TZ+ -]*")
_MAX_WORDS_PER_NAME = 3


class GridRow(NamedTuple):
    line_number: int
    """The 1-based line on which the row starts."""
    cells: list[str]


class Grid(NamedTuple):
    iter_rows: Callable[[], Iterator[GridRow]]
    """Rereads the file and yields all rows, including any title, the header and empty rows."""
    header: GridRow | None
    sample: Sequence[GridRow]
    """The rows that were searched for the header."""


def get_width(cells: Sequence[str]) -> int:
    """Return the number of cells up to and including the last non-blank one."""
    return next((i for i in range(len(cells), 0, -1) if cells[i - 1].strip()), 0)


def get_modal_width(widths: Sequence[int]) -> int:
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def contains_name(row: GridRow, names: Collection[str]) -> bool:
    return not set(map(normalize_name, names)).isdisjoint(map(normalize_name, row.cells))


def find_header(
    sample: Sequence[GridRow], expected_names: Collection[str], header_line: int | None = None
) -> GridRow | None:
    """Return the header among the rows of `sample`, or None if all are empty.

    The header is the first row, unless there is evidence for a later one. These two files have the
    same shape, and treating the first line on the right as a title would lose a row:

        Tickets of March        Customer message
        id,text                 Hello, is it late?
        1,Where is it?          Thanks, it came

    On the left, `id,text` is wider than the rows above it and meets one of these conditions: it
    contains `id` or one of `expected_names`, it has text above a numeric column, or it follows an
    empty row. On the right no row does. `Customer message` is the header if it is in
    `expected_names`, and otherwise the file is rejected as ambiguous.
    """
    rows = [row for row in sample if get_width(row.cells)]
    if header_line and not (rows and rows[0].line_number == header_line):
        raise UsageError(f"The line that `header_line={header_line}` names is empty.")
    if header_line or not rows:
        return rows[0] if rows else None
    first, candidates = rows[0], _find_widening_rows(rows)
    matches = [row for row in candidates if contains_name(row, [*expected_names, "id"])]
    matches = [row for row in matches if row is first or _is_plausible_header(row, rows)]
    if matches:
        # A title may equal a column name, so prefer a row with several names.
        return next((row for row in matches if count_non_blank(row) > 1), matches[0])
    if header := _find_header_after_gap(sample, expected_names):
        return header
    widest = candidates[-1]
    if widest is not first and _is_below_title(widest, sample):
        return widest
    if widest is not first and count_non_blank(first) == 1:
        raise UsageError(
            f"{format_value(''.join(first.cells))} may be a title above the header "
            f"{format_value(widest.cells)}, or may itself be the header. "
            f"Pass `header_line={widest.line_number}` or `header_line={first.line_number}`."
        )
    if _is_numeric_data(first, rows):
        raise UsageError(
            f"The first row, {format_value(first.cells)}, looks like data and not like a header. "
            f"Add a header, or if it is one, pass `header_line={first.line_number}`."
        )
    return first


def labels_numeric_columns(row: GridRow, rows: Sequence[GridRow]) -> bool:
    """Whether there are numeric columns below `row`, and its cell above each is non-numeric."""
    cells = get_cells_above_numbers(row, rows)
    return bool(cells) and not any(map(NUMERIC.fullmatch, cells))


def has_columns_below(row: GridRow, rows: Sequence[GridRow]) -> bool:
    """Whether `row` and at least half of the non-empty rows below it have several cells."""
    below = [cells for cells in get_cells_below(row, rows) if get_width(cells)]
    return len(row.cells) > 1 and 2 * sum(len(cells) > 1 for cells in below) >= len(below)


def has_uniform_width(row: GridRow, rows: Sequence[GridRow]) -> bool:
    """Whether `row` has several cells, and every non-empty row below it has as many."""
    below = filter(get_width, get_cells_below(row, rows))
    return len(row.cells) > 1 and all(len(cells) == len(row.cells) for cells in below)


def is_prose(row: GridRow) -> bool:
    """Whether a space follows a delimiter, as after a comma in a sentence."""
    return any(cell.startswith(" ") and cell.strip() for cell in row.cells[1:])


def is_sentence(row: GridRow) -> bool:
    has_long_cell = any(len(cell.split()) > _MAX_WORDS_PER_NAME for cell in row.cells)
    return is_prose(row) or has_long_cell or row.cells[-1].rstrip().endswith((".", "?", "!"))


def get_cells_below(row: GridRow, rows: Sequence[GridRow]) -> list[list[str]]:
    return [cells for line_number, cells in rows if line_number > row.line_number]


def _find_widening_rows(rows: Sequence[GridRow]) -> list[GridRow]:
    """Return each row that is wider than all above it, up to the first as wide as the table."""
    table_width = max(2, get_modal_width([get_width(row.cells) for row in rows]))
    widening_rows = [rows[0]]
    for row in rows:
        if (max_width := get_width(widening_rows[-1].cells)) >= table_width:
            break
        if get_width(row.cells) > max_width:
            widening_rows.append(row)
    return widening_rows


def _is_plausible_header(row: GridRow, rows: Sequence[GridRow]) -> bool:
    """Whether `row` is neither a sentence split at its commas nor numeric data."""
    if not has_columns_below(row, rows) or _is_numeric_data(row, rows):
        return False
    return not is_prose(row) or (has_uniform_width(row, rows) and labels_numeric_columns(row, rows))


def _is_numeric_data(row: GridRow, rows: Sequence[GridRow]) -> bool:
    cells = get_cells_above_numbers(row, rows)
    return bool(cells) and all(map(NUMERIC.fullmatch, cells))


def _find_header_after_gap(sample: Sequence[GridRow], names: Collection[str]) -> GridRow | None:
    """A header that is no wider than its title must meet more than one condition."""
    rows = [row for row in sample if get_width(row.cells)]
    for previous, row in pairwise(sample):
        if not get_width(previous.cells) and contains_name(row, names):
            is_single_column = (
                row is rows[1] and get_width(rows[0].cells) == get_width(row.cells) == 1
            )
            return row if is_single_column or labels_numeric_columns(row, rows) else None
    return None


def _is_below_title(row: GridRow, sample: Sequence[GridRow]) -> bool:
    above, rows = sample[: sample.index(row)], [r for r in sample if get_width(r.cells)]
    are_single_cells = all(count_non_blank(title) <= 1 for title in above)
    return _is_plausible_header(row, rows) and (
        not get_width(above[-1].cells) or (are_single_cells and labels_numeric_columns(row, rows))
    )


def get_cells_above_numbers(row: GridRow, rows: Sequence[GridRow]) -> list[str]:
    """Return the non-blank cells of `row` that have only numbers, dates or ticket keys below."""
    below = get_cells_below(row, rows)

    def is_numeric_column(index: int) -> bool:
        column = [cells[index] for cells in below if index < len(cells) and cells[index].strip()]
        return 2 * len(column) > len(below) and all(map(NUMERIC.fullmatch, column))

    return [cell for i, cell in enumerate(row.cells) if cell.strip() and is_numeric_column(i)]


def count_non_blank(row: GridRow) -> int:
    return sum(bool(cell.strip()) for cell in row.cells)
