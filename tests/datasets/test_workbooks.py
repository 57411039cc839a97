import zipfile

import pytest

from reelqa import ReelqaError
from tests.datasets.helpers import open_directory
from tests.datasets.test_tables import write_workbook

HEADER = ("clip", "question", "A", "B", "start", "end")
ROW = {"clip": "k", "question": "Which?", "A": "x", "B": "y", "start": 1, "end": 99_999}
ERROR_CELL = '<c t="e"><f>1/0</f><v>#DIV/0!</v></c>'
FORMULA_CELL = "<c><f>1+1</f><v></v></c>"


def load_xlsx_row(directory, cells, format_code="General", **options):
    """`cells` gives XML for some columns. A cell with s="1" has `format_code`."""
    path = directory / "test.xlsx"
    row = ROW | {column: f"@{column}@" for column in cells}
    write_workbook(path, {"One": [list(row), list(row.values())]})
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name).decode() for name in archive.namelist()}
    sheet = members["xl/worksheets/One.xml"]
    for column, cell in cells.items():
        sheet = sheet.replace(f'<c t="inlineStr"><is><t>@{column}@</t></is></c>', cell)
    members["xl/worksheets/One.xml"] = sheet
    members["xl/styles.xml"] = (
        f"<styleSheet><numFmts><numFmt numFmtId='164' formatCode='{format_code}'/></numFmts>"
        "<cellXfs><xf numFmtId='0'/><xf numFmtId='164'/></cellXfs></styleSheet>"
    )
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return open_directory(directory, **options).load("test")[0]


def load_ods_row(directory, cells):
    def write_cell(text):
        paragraph = f"<text:p>{text}</text:p>"
        return f'<table:table-cell office:value-type="string">{paragraph}</table:table-cell>'

    lines = [map(write_cell, HEADER), [cells.get(name) or write_cell(ROW[name]) for name in HEADER]]
    rows = "".join(f"<table:table-row>{''.join(line)}</table:table-row>" for line in lines)
    with zipfile.ZipFile(directory / "test.ods", "w") as file:
        file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        file.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        file.writestr("content.xml", f'<table:table table:name="One">{rows}</table:table>')
    return open_directory(directory).load("test")[0]


def create_number_cell(value):
    return f'<c s="1"><v>{value}</v></c>'


@pytest.mark.parametrize(
    ("value", "format_code", "expected"),
    [
        (0.25, "0%", "25%"),
        (1, "0%", "100%"),
        (0.33333, "0.0%", "33.3%"),
        (1200, '"$"#,##0.00', "$1,200.00"),
        (5, r"0\ [$€-407]", "5 €"),
        (1.5, "# ?/?", "1 1/2"),
        (7, "000", "007"),
        (62 / 1440, "h:mm", "1:02"),
        (2.5, "0.00", "2.5"),
    ],
)
def test_choice_is_read_as_displayed(value, format_code, expected, tmp_path):
    question = load_xlsx_row(tmp_path, {"B": create_number_cell(value)}, format_code)
    assert question.choices == ("x", expected)


def test_verbatim_cells_gives_the_stored_number(tmp_path):
    cells = {"B": create_number_cell(0.25)}
    assert load_xlsx_row(tmp_path, cells, "0%", verbatim_cells=True).choices == ("x", "0.25")


def test_time_displayed_as_1_02_is_62_seconds(tmp_path):
    cells = {"start": create_number_cell(30 / 86_400), "end": create_number_cell(62 / 1440)}
    assert load_xlsx_row(tmp_path, cells, "h:mm").span == (30, 62)


def test_whole_minute_far_beyond_the_other_times_is_refused(tmp_path):
    cells = {"start": create_number_cell(30 / 86_400), "end": create_number_cell(62 / 1440)}
    with pytest.raises(ReelqaError, match="01:02:00"):
        load_xlsx_row(tmp_path, cells, "h:mm:ss")


@pytest.mark.parametrize(("cell", "cause"), [(ERROR_CELL, "#DIV/0!"), (FORMULA_CELL, "formula")])
@pytest.mark.parametrize("columns", [("answer",), ("start", "end"), ("C",)])
def test_cell_without_a_value_is_refused(columns, cell, cause, tmp_path):
    with pytest.raises(ReelqaError, match=f"row 2, field '{columns[0]}'.*{cause}"):
        load_xlsx_row(tmp_path, dict.fromkeys(columns, cell))


def test_error_in_an_unused_column_is_ignored(tmp_path):
    assert load_xlsx_row(tmp_path, {"notes": ERROR_CELL}).text == "Which?"


def test_formula_with_an_empty_result_is_empty(tmp_path):
    cell = '<c t="str"><f>""</f><v></v></c>'
    assert load_xlsx_row(tmp_path, {"C": cell}).choices == ("x", "y")


def test_error_exported_to_csv_is_refused(tmp_path):
    (tmp_path / "test.csv").write_text("clip,question,answer\nk,Who?,#REF!")
    with pytest.raises(ReelqaError, match="#REF!"):
        open_directory(tmp_path).load("test")


def test_ods_percentage_is_read_as_displayed(tmp_path):
    attributes = 'office:value-type="percentage" office:value="0.25"'
    cell = f"<table:table-cell {attributes}><text:p>25%</text:p></table:table-cell>"
    assert load_ods_row(tmp_path, {"B": cell}).choices == ("x", "25%")


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ('<table:table-cell table:formula="of:=1+1"/>', "formula"),
        (
            '<table:table-cell office:value-type="string" office:string-value="" '
            'calcext:value-type="error"><text:p>#DIV/0!</text:p></table:table-cell>',
            "#DIV/0!",
        ),
    ],
)
def test_ods_cell_without_a_value_is_refused(cell, cause, tmp_path):
    with pytest.raises(ReelqaError, match=cause):
        load_ods_row(tmp_path, {"start": cell, "end": cell})
