"""A user's prompt files, as editors and spreadsheets save them."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from soto_env.errors import SotoError
from soto_env.geneval import record_from_json
from soto_env.tasks import Task

MAX_BYTES = 100_000_000
MAX_PROMPTS = 100_000
HEADER_ROWS = 20
DELIMITERS = ",;\t|"
FENCE = re.compile(r"^```\w*$", re.MULTILINE)  # Left by copying from Markdown.
NOT_TEXT = re.compile("[\x00-\x08\x0e-\x1f\ud800-\udfff]")  # Control codes, and halves of characters.
FIELDS = {
    **dict.fromkeys(("prompt", "prompts", "caption"), "prompt"),
    **dict.fromkeys(("tag", "category"), "tag"),
    "reference": "reference",
}


def gather(path: Path, tasks: Iterable[Task]) -> list[Task]:
    """List a file's tasks, refusing none and too many."""
    found = list(islice(tasks, MAX_PROMPTS + 1))
    if not found:
        raise SotoError(f"{path} holds no prompts.")
    if len(found) > MAX_PROMPTS:
        raise SotoError(f"{path} holds more than {MAX_PROMPTS:,} prompts, which is the limit. Split it.")
    return found


def read_text(path: Path, opener: Callable[[], Any] | None = None) -> str:
    """Read UTF-8 text, with any line ends as "\\n". `opener` returns the binary stream, if it is not the file's."""
    try:
        with opener() if opener else path.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise SotoError(f"Cannot read {path}: {error.strerror or error}.") from error
    if len(data) > MAX_BYTES:
        raise SotoError(f"{path} is larger than {MAX_BYTES // 10**6} MB, which is the limit.")
    advice = 'Save it as UTF-8 (in a spreadsheet, as "CSV UTF-8").'
    if b"\0" in data:
        raise SotoError(f"{path} is not UTF-8 text: it has NUL bytes, as UTF-16 does. {advice}")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SotoError(f"{path}, line {line} is not UTF-8 text. {advice}") from error
    return FENCE.sub("", text.replace("\r\n", "\n").replace("\r", "\n"))


def read_lines(path: Path) -> Iterator[Task]:
    """Read one prompt a line."""
    for number, line in _lines(path):
        with _at(path, number):
            task = _task({"prompt": line}, path)
        yield task


def read_jsonl(path: Path) -> Iterator[Task]:
    """Read one JSON object a line, which may be a GenEval record."""
    for number, line in _lines(path):
        with _at(path, number):
            try:
                entry = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise SotoError(f"Expected one whole JSON object a line: {getattr(error, 'msg', error)}.") from error
            if not isinstance(entry, dict):
                raise SotoError('Expected one JSON object a line, such as {"prompt": "a cat"}.')
            task = _task({FIELDS[key]: value for key, value in entry.items() if key in FIELDS}, path)
            if entry.keys() & {"include", "exclude"}:
                record = record_from_json({key: value for key, value in entry.items() if key != "reference"})
                task = Task(task.prompt, record, task.reference)
        yield task


def read_table(path: Path) -> Iterator[Task]:
    """Read the rows below the first one with a `prompt` cell. The delimiter is that which splits that row most."""
    text = read_text(path)
    headers = [(*found, delimiter) for delimiter in DELIMITERS if (found := _find_header(text, delimiter))]
    if not headers:
        raise SotoError(
            f"{path} has no column named 'prompt' in its first {HEADER_ROWS} rows. "
            "Add a header, or save one prompt a line as .txt."
        )
    start, header, delimiter = min(headers, key=lambda found: (found[0], -len(found[1])))
    names = [FIELDS.get(name) for name in header]
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise SotoError(f"{path} has two columns for the {twice}. Rename one.")
    # A single column needs no delimiter, and programs that use semicolons leave its commas unquoted.
    rows = _rows(text, delimiter if len(header) > 1 else "\0", strict=True)
    while True:
        with _at(path, rows.line_num + 1):
            number, row = rows.line_num + 1, next(rows, None)
            if row is None:
                return
            cells = [cell.strip() for cell in row]
            if number <= start or not any(cells) or _names(cells) == header:
                continue
            if len(cells) < len(header) or any(cells[len(header) :]):
                hint = f" Put quotes around text that holds {delimiter!r}." if len(cells) > len(header) else ""
                raise SotoError(f"Expected {len(header)} cells, as in the header, got {len(cells)}.{hint}")
            task = _task({name: cell for name, cell in zip(names, cells, strict=False) if name}, path)
        yield task


READERS: dict[str, Callable[[Path], Iterator[Task]]] = {
    ".txt": read_lines,
    ".csv": read_table,
    ".tsv": read_table,
    ".jsonl": read_jsonl,
}


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, with their numbers. Files that were joined have a byte-order mark within."""
    lines = (line.removeprefix("\ufeff").strip() for line in io.StringIO(read_text(path)))
    return ((number, line) for number, line in enumerate(lines, 1) if line)


def _rows(text: str, delimiter: str, strict: bool = False) -> Any:
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)


def _names(cells: Iterable[str]) -> list[str]:
    return [cell.strip("\ufeff \xa0\t").lower() for cell in cells]


def _find_header(text: str, delimiter: str) -> tuple[int, list[str]] | None:
    """Return the header's line number and its names."""
    rows = _rows(text[: csv.field_size_limit()], delimiter)
    for names in map(_names, islice(rows, HEADER_ROWS)):
        if "prompt" in map(FIELDS.get, names):
            return rows.line_num, names
    return None


def _task(fields: Mapping[str, Any], path: Path) -> Task:
    for name, value in fields.items():
        if not isinstance(value, str | None):
            raise SotoError(f"The {name} must be text, got {value!r:.40}.")
        if stray := NOT_TEXT.search(value or ""):
            raise SotoError(f"The {name} holds {stray[0]!a}, which is not text.")
    prompt, tag, reference = ((fields.get(name) or "").strip() for name in ("prompt", "tag", "reference"))
    if not prompt:
        raise SotoError('The "prompt" is missing or empty.')
    image = (path.parent / Path(reference).expanduser()).resolve() if reference else None
    if image and not image.is_file():
        raise SotoError(f"The reference image {image} does not exist.")
    return Task(unicodedata.normalize("NFC", prompt).replace("\xa0", " "), reference=image, tag=tag or None)


@contextmanager
def _at(path: Path, line: int) -> Iterator[None]:
    try:
        yield
    except csv.Error as error:
        raise SotoError(f"{path}, line {line}: Check the quotes in this row: {error}.") from error
    except ValueError as error:
        raise SotoError(f"{path}, line {line}: {error}") from error
