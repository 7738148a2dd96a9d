"""Rows of a CSV or TSV file of prompts, whether a spreadsheet saved it or a person typed it."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from soto_env.errors import SotoError

HEADER_ROWS = 20
DELIMITERS = ",;\t|"
FIELDS = {
    **dict.fromkeys(("prompt", "prompts", "caption"), "prompt"),
    **dict.fromkeys(("tag", "category"), "tag"),
    "reference": "reference",
}


class RowError(SotoError):
    """A row that is malformed, or that can be read in two ways."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


@dataclass(frozen=True)
class Header:
    """A row that names a prompt column. `line` counts from 1, and `names` are in lower case."""

    line: int
    names: list[str]
    delimiter: str

    @property
    def fields(self) -> list[str | None]:
        """What each column holds, or None if it is ignored."""
        return [FIELDS.get(name) for name in self.names]


def find_header(lines: list[str]) -> Header | None:
    """Return the first row with a prompt column, split by the delimiter that gives the most columns.

    A lone "Prompts" above a wider header is the sheet's title.
    """
    found, has_data = None, False
    for number, line in enumerate(lines[:HEADER_ROWS], 1):
        splits = (Header(number, split_names(line, delimiter), delimiter) for delimiter in DELIMITERS)
        header = max((split for split in splits if "prompt" in split.fields), key=_width, default=None)
        if header is None:
            has_data |= found is not None and bool(line.strip(DELIMITERS + " \n"))
        elif found is None:
            found = header
        elif _width(found) == 1 and (_width(header) > 1 or not has_data):
            # A prompt such as "a meme, caption, funny" is no header.
            is_prose = f"{header.delimiter} " in line and sum(map(bool, header.fields)) == 1
            found = found if is_prose else header
    return found


def split_names(line: str, delimiter: str) -> list[str]:
    """Read a line as column names."""
    return _names(next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), []))


def read_rows(lines: list[str], header: Header, limit: int) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the line number and the fields of up to `limit` rows below the header, or raise `RowError`."""
    fields, width = header.fields, len(header.names)
    if twice := next((name for name in fields if name and fields.count(name) > 1), None):
        raise RowError(header.line, f"There are two columns for the {twice}. Rename one.")
    # A single column needs no delimiter, and programs that use semicolons leave its commas unquoted.
    delimiter, column = header.delimiter if width > 1 else "\0", fields.index("prompt")
    records = _records(lines, header.line, delimiter)
    rows = list(islice((row for row in records if any(row[1]) and _names(row[1]) != header.names), limit))

    # An empty cell too many or a space after the delimiter is a habit if every row has it, and otherwise a sign that
    # the prompt has spilled into the next column.
    can_spill = delimiter != "\t" and column < width - 1
    all_long = all(len(cells) > width for _, cells in rows)
    spaced_header = f"{delimiter} " in lines[header.line - 1]
    is_spaced = _spaced_after(column, delimiter).match
    all_spaced = all(is_spaced(lines[number - 1]) for number, _ in rows)
    advice = f"Put quotes around text that holds {delimiter!r}."
    for number, cells in rows:
        spaced = can_spill and not spaced_header and is_spaced(lines[number - 1])
        if any(cells[width:]) or (len(cells) > width and can_spill and (spaced or not all_long)):
            raise RowError(number, f"Expected {width} cells, as in the header, got {len(cells)}. {advice}")
        if spaced and not all_spaced and any(cells[column + 1 :]):
            raise RowError(number, f"Is {cells[column + 1]!r:.40} part of the prompt? Put quotes around the prompt.")
        if len(cells) < width and not _ends_early(cells, column):
            raise RowError(number, f"Expected {width} cells, as in the header, got {len(cells)}.")
        yield number, {name: cell for name, cell in zip(fields, cells, strict=False) if name}


def _records(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each record's first line number and its cells, from index `start` on."""
    while start < len(lines):
        try:
            cells, count = _record(lines, start, delimiter)
        except csv.Error as error:
            try:
                cells, count = _record([_quote_cells(lines[start], delimiter)], 0, delimiter)
            except csv.Error:
                raise RowError(start + 1, f"Check the quotes in this row: {error}.") from error
        if count > 1 and _joins_rows(lines[start : start + count], cells, delimiter):
            raise RowError(
                start + 1,
                f"A quote opens here and closes on line {start + count}, which would make one row of them. "
                "Put quotes around each prompt that holds one, and double those inside it.",
            )
        yield start + 1, [cell.strip() for cell in cells]
        start += count


def _record(lines: list[str], start: int, delimiter: str) -> tuple[list[str], int]:
    """Return the cells of the record at index `start`, and how many lines it takes."""
    rest = map(lines.__getitem__, range(start, len(lines)))
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
    return next(reader), reader.line_num


def _quote_cells(line: str, delimiter: str) -> str:
    """Quote the cells that only begin with a quotation, as in `"OPEN" on a door`. TSV files often leave them bare."""

    def quote(match: re.Match[str]) -> str:
        before, quotation, rest = match.groups()
        return before + ('"' + (quotation + rest).replace('"', '""') + '"' if rest.strip() else quotation)

    mark = re.escape(delimiter)
    return re.sub(rf'(^|{mark}) *("[^"]*[^"\s]")([^"\n{mark}][^\n{mark}]*)', quote, line)


def _joins_rows(lines: list[str], cells: list[str], delimiter: str) -> bool:
    """Whether a record of several lines is more likely rows between two stray quotes than a cell with line breaks."""
    long_cells = [cell for cell in cells if "\n" in cell]
    if delimiter == "\0":
        return long_cells[0][-1].isdigit()  # The closing quote may be an inch mark.
    separator = re.compile("\t" if delimiter == "\t" else re.escape(delimiter) + "(?! )")
    return any(separator.search(cell) for cell in long_cells) and all(map(separator.search, filter(str.strip, lines)))


def _spaced_after(column: int, delimiter: str) -> re.Pattern[str]:
    """Match a row whose cell in `column` is unquoted and followed by the delimiter and a space, as in a sentence."""
    mark = re.escape(delimiter)
    cell = rf'(?> *"(?:[^"]|"")*+" *|[^{mark}]*)'
    return re.compile(rf'(?:{cell}{mark}){{{column}}} *+(?!")[^{mark}]*{mark} ')


def _ends_early(cells: list[str], column: int) -> bool:
    """Whether a short row lacks only its last cells. If it lacked an earlier one, the prompt would be too far left."""
    return len(cells) > column and all(len(cell.split()) <= len(cells[column].split()) for cell in cells[:column])


def _names(cells: list[str]) -> list[str]:
    return [cell.strip("\ufeff \xa0\t").lower() for cell in cells]


def _width(header: Header) -> int:
    return sum(map(bool, header.names))
