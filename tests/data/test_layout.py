"""Quoting, compression, and the rows around the data of a CSV file or a worksheet."""

import gzip
from compression import zstd
from pathlib import Path

import openpyxl
import pytest
import typer

from compass.cli.options import translate_parameters, with_input_options
from compass.data.tables.options import InputOptions
from compass.data.tables.questions import load_questions
from compass.data.tables.table import Table
from compass.errors import UsageError
from tests.bulk.runner import SUFFIXES, interrupt_run, read_rows, run_with_stub

ROWS = [["ref", "text"], ["a", "Lost key"], ["b", "New desk"], ["c", "Slow lift"]]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_grid(name, rows, merged_ranges=()):
    if name.endswith(".csv"):
        Path(name).write_text("".join(",".join(row) + "\n" for row in rows))
        return
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for merged_range in merged_ranges:
        workbook.active.merge_cells(merged_range)
    workbook.save(name)


def read_grid(name, **options):
    table = Table(Path(name), options=InputOptions(**options))
    return [table.columns, *(list(row.cells.values()) for row in table.iter_rows())]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_line_endings_in_a_cell_reach_the_output(suffix):
    Path("in.csv").write_bytes(b'ref,text\r\na,"One\r\ntwo\rthree\nfour"\r\n')
    run_with_stub(f"out{suffix}", state_columns="text")
    assert read_rows(f"out{suffix}")[0]["text"] == "One\r\ntwo\rthree\nfour"


def test_backslash_quoting_is_read_with_its_option():
    lines = ["ref,text", r'a,"Type \"go\", then', r'C:\\"', r"b,\\host\new"]
    Path("in.csv").write_text("\n".join(lines))
    with pytest.raises(UsageError, match=r"line 2: .*`quoting='backslash'`"):
        read_grid("in.csv")
    expected = [["a", 'Type "go", then\nC:\\'], ["b", r"\\host\new"]]
    assert read_grid("in.csv", quoting="backslash")[1:] == expected


@pytest.mark.parametrize(
    ("index", "row", "option"),
    [(4, ["Total", "", "9"], "footer_rows"), (1, ["", "", "EUR"], "extra_header_rows")],
)
def test_possible_totals_or_units_are_rejected_until_an_option_settles_them(index, row, option):
    rows = [[*cells, amount] for cells, amount in zip(ROWS, ["amount", "2", "3", "4"], strict=True)]
    write_grid("in.csv", with_row := [*rows[:index], row, *rows[index:]])
    with pytest.raises(UsageError, match=f"Pass `{option}=1`"):
        read_grid("in.csv")
    assert read_grid("in.csv", **{option: 1}) == rows
    assert read_grid("in.csv", **{option: 0}) == with_row


@pytest.mark.parametrize("name", ["in.csv", "in.xlsx"])
def test_possible_footer_is_rejected_until_its_size_is_given(name):
    write_grid(name, [*ROWS, [], ["Page 1"], [], ["Draft"]])
    with pytest.raises(UsageError, match="6: 'Page 1' may start a footer") as error_info:
        read_grid(name)
    assert "--footer-rows 2 to skip it" in translate_parameters(str(error_info.value))
    assert read_grid(name, footer_rows=2) == ROWS
    assert read_grid(name, footer_rows=0) == [*ROWS, ["Page 1", ""], ["Draft", ""]]


@pytest.mark.parametrize("name", ["in.csv", "in.xlsx"])
def test_header_rows_are_skipped(name, caplog):
    wording = ["Your number", "Any comments?"]
    write_grid(name, [["Period", "May"], [], ROWS[0], wording, *ROWS[1:]])
    assert read_grid(name, header_line=3, extra_header_rows=1) == ROWS
    with pytest.raises(UsageError, match="`header_line=2` names is empty"):
        read_grid(name, header_line=2)
    write_grid(name, [ROWS[0], wording, ['{"ImportId":"r"}', '{"ImportId":"t"}'], *ROWS[1:]])
    assert read_grid(name) == ROWS
    assert "2: Skipped 2 extra header rows" in caplog.text


def test_merged_cell_is_read_in_each_row_that_it_spans():
    rows = [["Title"], ["text", "site"], ["a", "north"], ["b"], ["c"], ["d", "south"], [], ["e"]]
    write_grid("in.xlsx", rows, ["A1:B1", "B3:B4", "A6:A7", "B6:B7"])
    expected = [["a", "north"], ["b", "north"], ["c", ""], ["d", "south"], ["e", ""]]
    assert read_grid("in.xlsx", header_line=2, footer_rows=0)[1:] == expected


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx"])
def test_layout_options_do_not_apply_to_an_output(suffix):
    options = {"header_line": 2, "extra_header_rows": 1, "footer_rows": 1, "quoting": "none"}
    write_grid("in.csv", [["Title"], ROWS[0], ["x", "y"], *ROWS[1:], ["d", '15"'], ["Sum", "4"]])
    run_with_stub(f"out{suffix}", **options)
    assert [row[:2] for row in read_grid(f"out{suffix}", **options)] == [*ROWS, ["d", '15"']]


def test_run_with_another_layout_does_not_resume():
    write_grid("in.csv", ROWS)
    interrupt_run(after=1, footer_rows=1)
    with pytest.raises(UsageError, match=r"another layout \(`footer_rows=1`\)"):
        run_with_stub(extra_header_rows=1)
    assert run_with_stub(footer_rows=1).resumed == 1


def test_layout_options_come_from_the_questions_file():
    reading = "reading: {header_line: 3, footer_rows: 2, quoting: none}\n"
    Path("q.yaml").write_text(reading + "questions: {a: {type: noul, instructions: A}}")
    _, options = load_questions(Path("q.yaml"), InputOptions(footer_rows=0))
    assert options.layout == {"header_line": 3, "footer_rows": 0, "quoting": "none"}
    for name, value in {"header_line": 0, "footer_rows": "2", "quoting": "single"}.items():
        with pytest.raises(UsageError, match=f"`{name}=`"):
            InputOptions(**{name: value})


@pytest.mark.parametrize(("suffix", "compress"), [(".gz", gzip.compress), (".zst", zstd.compress)])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.tsv", "ref\ttext\na\tZoë, hi\n".encode("utf-16")),
        ("in.log", '{"ref": "a", "text": "Zoë, hi"}\n'.encode()),
    ],
)
def test_compressed_file_is_read_as_its_content(name, content, suffix, compress):
    Path(name + suffix).write_bytes(compress(content))
    assert read_rows(name + suffix) == [{"ref": "a", "text": "Zoë, hi"}]
    for corrupt_bytes in (compress(content)[:-6], content):
        Path(name + suffix).write_bytes(corrupt_bytes)
        with pytest.raises(UsageError, match="cannot be decompressed"):
            read_rows(name + suffix)


def test_every_input_option_has_a_flag():
    app, parsed = typer.Typer(), []

    @app.command()
    @with_input_options
    def command(input_options: InputOptions):
        parsed.append(input_options)

    flags = (
        "--state-column a --label-column q=b --tag-column c --id-column d --html-column e "
        "--unlabelled f --encoding cp1252 --quoting none --header-line 1 --extra-header-rows 2 "
        "--footer-rows 3 --records g --request-column h --response-column i"
    )
    app(flags.split(), standalone_mode=False)
    expected = InputOptions("a", {"q": "b"}, "d", "e", "f", "cp1252", "none", 1, 2, 3, *"ghic")
    assert parsed == [expected]
    assert None not in vars(expected).values()
