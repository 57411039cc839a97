"""Read a workbook's cells as a spreadsheet program displays them: 25%, $5, 1/2, 007, 1:02."""

import io
import re
import zipfile
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal
from fractions import Fraction
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from reelqa.datasets.rows import UnreadableCell, convert_integral_float
from reelqa.datasets.text_files import get_suffix, read_bytes
from reelqa.util.errors import ReelqaError

if TYPE_CHECKING:
    from python_calamine import CalamineSheet

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

_NO_RESULT = UnreadableCell(
    "the cell is a formula with no stored result; open the workbook in a spreadsheet program "
    "and save it"
)
_PLAIN_NUMBER = re.compile(r"-?(?!0[0-9])[0-9][0-9.,\s]*(?:E[+-]?[0-9]+)?")

_BUILT_IN_FORMATS = {
    **dict.fromkeys(("5", "6"), '"$"#,##0'),
    **dict.fromkeys(("7", "8"), '"$"#,##0.00'),
    "9": "0%",
    "10": "0.00%",
    "12": "# ?/?",
    "13": "# ??/??",
    "20": "h:mm",
}

_HOURS_AND_MINUTES = re.compile(r"(?:\[\$-\w+\])?\[?hh?\]?\\?:mm", re.IGNORECASE)
_FRACTION = re.compile(r"(#\\? )?[?#]+/(?:(\?+)|([1-9][0-9]*))")
_FORMAT_TOKEN = re.compile(
    r'"(?P<quoted>[^"]*)"|\\(?P<escaped>.)|\[\$(?P<currency>[^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].'
    r"|(?P<digits>[#0?][#0?,]*(?:\.[#0?]*)?|General)|(?P<other>.)"
)


_CellOverride = tuple[int, int, str | UnreadableCell]
"""Row index, column index and display value of a cell. calamine reads only stored values."""


class UnformattedNumber(float):
    """A non-integer from a file type with unreadable formats. 0.25 may be displayed as 25%."""


def read_sheets(path: Path, sheet_name: str | None, verbatim: bool) -> dict[str, list[list[Any]]]:
    """Read the rows of `sheet_name`, or of every sheet. `verbatim` gives the stored values."""
    import python_calamine

    content = read_bytes(path)
    suffix = get_suffix(path.name)
    has_merges = suffix != ".ods"  # calamine cannot read those of ODS
    try:
        workbook = python_calamine.load_workbook(io.BytesIO(content))
        if sheet_name is not None and sheet_name not in workbook.sheet_names:
            names = ", ".join(workbook.sheet_names)
            raise ReelqaError(f"{path} has no sheet {sheet_name!r}; it has {names}")
        sheets = {}
        for name in [sheet_name] if sheet_name else workbook.sheet_names:
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=has_merges)
            rows = _read_values(sheet, verbatim)
            if not verbatim:
                _apply_formats(rows, content, name)
            if has_merges:
                _fill_merged_cells(rows, sheet)
            sheets[name] = rows
    except (python_calamine.CalamineError, expat.ExpatError, zipfile.BadZipFile) as error:
        raise ReelqaError(f"{path} is not a readable workbook: {error}") from None
    return sheets


def _read_values(sheet: "CalamineSheet", verbatim: bool) -> list[list[Any]]:
    from python_calamine import CellError

    def convert_cell(cell: object) -> object:
        if isinstance(cell, CellError):
            return UnreadableCell.from_error(cell.value)
        return convert_integral_float(cell)

    rows = sheet.to_python(skip_empty_area=False, preserve_errors=not verbatim)
    return [list(map(convert_cell, row)) for row in rows]


def _apply_formats(rows: list[list[Any]], content: bytes, sheet_name: str) -> None:
    """Replace stored values by displayed ones. As in calamine, content determines the type."""
    is_archive = content.startswith(b"PK")
    members = zipfile.ZipFile(io.BytesIO(content)).namelist() if is_archive else []
    if "xl/workbook.xml" in members:
        overrides = _find_xlsx_overrides(zipfile.Path(io.BytesIO(content)), sheet_name)
    elif "content.xml" in members:
        overrides = _find_ods_overrides(zipfile.Path(io.BytesIO(content)), sheet_name)
    else:
        for row in rows:
            row[:] = [UnformattedNumber(cell) if type(cell) is float else cell for cell in row]
        return
    for row_index, column_index, value in overrides:
        rows.extend([] for _ in range(row_index + 1 - len(rows)))
        row = rows[row_index]
        row.extend([""] * (column_index + 1 - len(row)))
        row[column_index] = value


def _fill_merged_cells(rows: list[list[Any]], sheet: "CalamineSheet") -> None:
    """Copy the value of each vertically merged cell to all of its rows."""
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            if left < min(len(row), len(rows[top])):
                row[left] = rows[top][left]


def _parse_xml(member: zipfile.Path) -> Element:
    """Parse `member` without namespace prefixes, which differ between writers."""
    builder = TreeBuilder()
    parser = expat.ParserCreate()
    parser.StartElementHandler = lambda tag, attributes: builder.start(
        _remove_prefix(tag), {_remove_prefix(name): value for name, value in attributes.items()}
    )
    parser.EndElementHandler = lambda tag: builder.end(_remove_prefix(tag))
    parser.CharacterDataHandler = builder.data
    parser.Parse(member.read_bytes(), True)
    return builder.close()


def _remove_prefix(name: str) -> str:
    return name.rpartition(":")[2]


def _find_xlsx_overrides(root: zipfile.Path, sheet_name: str) -> Iterator[_CellOverride]:
    format_codes = _read_format_codes(root / "xl/styles.xml")
    row_index = -1
    for row in _parse_xml(_find_xlsx_sheet(root, sheet_name)).iterfind("sheetData/row"):
        row_index = int(row.get("r", row_index + 2)) - 1
        column_index = -1
        for cell in row.iterfind("c"):
            column_index = _get_column_index(cell.get("r")) if cell.get("r") else column_index + 1
            stored_text = cell.findtext("v")
            # A formula whose result is the empty string has the type str and an empty value.
            has_result = stored_text or (cell.get("t") == "str" and stored_text is not None)
            if cell.find("f") is not None and not has_result and cell.find("is") is None:
                yield row_index, column_index, _NO_RESULT
            elif stored_text and cell.get("t", "n") == "n":
                format_code = format_codes.get(cell.get("s", "0"), "")
                if display_text := _format_number(stored_text, format_code):
                    yield row_index, column_index, display_text


def _find_xlsx_sheet(root: zipfile.Path, sheet_name: str) -> zipfile.Path:
    sheets = _parse_xml(root / "xl/workbook.xml").iter("sheet")
    relationship_id = next(sheet.get("id") for sheet in sheets if sheet.get("name") == sheet_name)
    relationships = _parse_xml(root / "xl/_rels/workbook.xml.rels")
    target = next(
        item.attrib["Target"] for item in relationships if item.get("Id") == relationship_id
    )
    return root / "xl" / target.removeprefix("/").removeprefix("xl/")


def _read_format_codes(styles_member: zipfile.Path) -> dict[str, str]:
    """Map the index of each cell style to its number format."""
    if not styles_member.exists():
        return {}
    styles = _parse_xml(styles_member)
    codes = dict(_BUILT_IN_FORMATS)
    for number_format in styles.iterfind("numFmts/numFmt"):
        codes[number_format.get("numFmtId", "")] = number_format.get("formatCode", "")
    cell_styles = enumerate(styles.iterfind("cellXfs/xf"))
    return {str(index): codes.get(style.get("numFmtId", ""), "") for index, style in cell_styles}


def _get_column_index(reference: str | None) -> int:
    """The cell AB7 has the column index 27."""
    number = 0
    for letter in filter(str.isalpha, str(reference).upper()):
        number = 26 * number + ord(letter) - ord("A") + 1
    return number - 1


def _find_ods_overrides(root: zipfile.Path, sheet_name: str) -> Iterator[_CellOverride]:
    tables = _parse_xml(root / "content.xml").iter("table")
    table = next(table for table in tables if table.get("name") == sheet_name)
    first_row = 0
    for row in table.iter("table-row"):
        row_count = int(row.get("number-rows-repeated", 1))
        first_column = 0
        for cell in row:
            column_count = int(cell.get("number-columns-repeated", 1))
            if value := _get_ods_override(cell):
                row_indices = range(first_row, first_row + row_count)
                column_indices = range(first_column, first_column + column_count)
                yield from product(row_indices, column_indices, [value])
            first_column += column_count
        first_row += row_count


def _get_ods_override(cell: Element) -> str | UnreadableCell | None:
    """ODS stores a cell's display text in addition to its value."""
    display_text = "".join(text for line in cell.iterfind("p") for text in line.itertext())
    value_type = cell.get("value-type")
    if value_type == "error":
        return UnreadableCell.from_error(display_text)
    if cell.get("formula") and value_type is None and cell.find("p") is None:
        return _NO_RESULT
    if value_type == "time":
        stored = re.fullmatch(r"PT0*([0-9]+)H([0-9]{2})M0+S", cell.get("time-value", ""))
        hides_seconds = stored and re.fullmatch(f"0*{stored[1]}:{stored[2]}", display_text)
        return display_text if hides_seconds else None
    is_number = value_type in ("float", "percentage", "currency")
    return display_text if is_number and not _PLAIN_NUMBER.fullmatch(display_text) else None


def _format_number(stored_text: str, format_code: str) -> str | None:
    """Return a cell's display text, or None if its stored value is equivalent."""
    if not format_code:
        return None
    value = Decimal(repr(float(stored_text)))
    first_section = format_code.partition(";")[0]
    if _HOURS_AND_MINUTES.fullmatch(first_section):
        minutes, seconds = divmod(round(value * 86_400), 60)
        return None if seconds else f"{minutes // 60}:{minutes % 60:02}"
    sign = "-" if value < 0 else ""
    if fraction := _FRACTION.fullmatch(first_section):
        return sign + _format_fraction(abs(value), fraction)
    tokens = list(_FORMAT_TOKEN.finditer(first_section))
    patterns = [token["digits"] for token in tokens if token["digits"]]
    symbols = "".join(token["other"] or "" for token in tokens)
    if len(patterns) != 1 or re.search("[a-zA-Z@]", symbols):  # a date, a time or an exponent
        return None
    digits = _format_digits(abs(value), patterns[0], is_percentage="%" in symbols)
    parts = [digits if token["digits"] else "".join(token.groups("")) for token in tokens]
    text = "".join(parts).strip()
    return None if text == digits and not patterns[0].startswith("00") else sign + text


def _format_digits(value: Decimal, pattern: str, *, is_percentage: bool) -> str:
    """Only percentages are rounded, so that a time such as 1.25 under `0 "s"` stays exact."""
    whole_pattern, _, decimal_pattern = pattern.partition(".")
    if is_percentage:
        scaled = value.scaleb(2 + len(decimal_pattern)).to_integral_value(ROUND_HALF_UP)
        value = scaled.scaleb(-len(decimal_pattern))
    grouping = "," if "," in whole_pattern else ""
    whole, _, decimals = f"{value:{grouping}f}".partition(".")
    whole = whole.zfill(whole_pattern.count("0"))
    decimals = decimals.rstrip("0").ljust(decimal_pattern.count("0"), "0")
    return f"{whole}.{decimals}" if decimals else whole


def _format_fraction(value: Decimal, pattern: re.Match[str]) -> str:
    has_whole_part, denominator_digits, fixed_denominator = pattern.groups()
    if fixed_denominator:
        denominator = int(fixed_denominator)
    else:
        largest_denominator = 10 ** len(denominator_digits) - 1
        denominator = Fraction(value).limit_denominator(largest_denominator).denominator
    numerator = round(value * denominator)
    whole, remainder = divmod(numerator, denominator)
    if not remainder:
        return str(whole)
    if whole and has_whole_part:
        return f"{whole} {remainder}/{denominator}"
    return f"{numerator}/{denominator}"
