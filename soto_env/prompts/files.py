"""A user's prompt files, as editors, spreadsheets and benchmarks save them."""

import difflib
import io
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from soto_env import questions
from soto_env.errors import SotoError
from soto_env.files import user_path
from soto_env.geneval import record_from_json
from soto_env.prompts.tables import (
    DELIMITERS,
    FIELDS,
    HEADER_ROWS,
    Header,
    RowError,
    find_header,
    read_rows,
    split_names,
)
from soto_env.tasks import Task

MAX_BYTES = 100_000_000
MAX_PROMPTS = 100_000
CLAUSE_KEYS = ("include", "exclude")
FENCE = re.compile(r"^```\w*$", re.MULTILINE)  # Left by copying from Markdown.
NOT_TEXT = re.compile("[\x00-\x08\x0e-\x1f\ud800-\udfff]")  # Control codes, and halves of characters.
BEFORE_ITEM = re.compile(r"\s*[\[,]\s*")  # What precedes each item of a JSON list.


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
    for number, line in _numbered(read_text(path)):
        yield _task({"prompt": line}, path, f"{path}, line {number}")


def read_txt(path: Path) -> Iterator[Task]:
    """Read one prompt a line, or a table if the file has a header: spreadsheets save tab-separated text as .txt."""
    text = read_text(path)
    lines = list(islice(io.StringIO(text), HEADER_ROWS))
    if (header := find_header(lines)) and _heads_table(header, lines):
        yield from read_table(path)
        return
    for task in read_lines(path):
        if "\t" in task.prompt:
            raise SotoError(
                f"{task.origin}: This line has a tab, so it may hold several columns. "
                "Remove the tab, or add a header with a 'prompt' column and name the file .tsv."
            )
        yield task


def read_table(path: Path) -> Iterator[Task]:
    """Read the rows below the header, which names a `prompt` column."""
    lines = io.StringIO(read_text(path)).readlines()
    if (header := find_header(lines)) is None:
        if (line := next(filter(str.strip, lines), None)) is None:
            return
        first = max((split_names(line, delimiter) for delimiter in DELIMITERS), key=len)
        raise SotoError(
            f"{path} has no column named 'prompt' in its first {HEADER_ROWS} rows. It starts with {_listed(first)}. "
            "Name the column of prompts 'prompt', or save one prompt a line as .txt."
        )
    try:
        for number, fields in read_rows(lines, header, MAX_PROMPTS + 1):
            yield _task(fields, path, f"{path}, line {number}")
    except RowError as error:
        raise SotoError(f"{path}, {error}") from error


def read_jsonl(path: Path) -> Iterator[Task]:
    """Read one JSON object or string a line."""
    text = read_text(path)
    if text.lstrip().startswith("["):  # A JSON list under the wrong suffix.
        yield from read_json(path)
        return
    for number, line in _numbered(text):
        origin = f"{path}, line {number}"
        try:
            entry = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise SotoError(
                f"{origin}: Expected one whole JSON object a line: {getattr(error, 'msg', error)}."
            ) from error
        yield _json_task(entry, path, origin)


def read_json(path: Path) -> Iterator[Task]:
    """Read a JSON list of objects or strings, which may be under the key `prompts`."""
    text = read_text(path)
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and text.lstrip().startswith("{"):
            return read_jsonl(path)
        raise SotoError(f"{path}, line {error.lineno}: This is not JSON: {error.msg}.") from error
    except (ValueError, RecursionError) as error:
        raise SotoError(f"Cannot read {path}: {error!s:.80}.") from error
    if isinstance(document, list):
        places = (f"line {line}, item {number}" for number, line in enumerate(_item_lines(text), 1))
        return (_json_task(entry, path, f"{path}, {place}") for entry, place in zip(document, places, strict=False))
    if isinstance(document, dict) and isinstance(entries := document.get("prompts"), list):
        return (_json_task(entry, path, f"{path}, item {number}") for number, entry in enumerate(entries, 1))
    return iter([_json_task(document, path, str(path))])


def read_folder(folder: Path) -> Iterator[Task]:
    """Read one prompt from each .txt file, in order of name, with 2.txt before 10.txt."""
    paths = [path for path in folder.glob("[!.]*.[tT][xX][tT]") if path.is_file()]
    if not paths:
        raise SotoError(
            f"The folder {folder} has neither .txt files of one prompt each nor DreamBench++'s captions/ and images/. "
            "Name a prompt file instead."
        )
    for path in sorted(paths, key=lambda path: (re.sub(r"\d+", lambda n: n[0].zfill(20), path.stem.lower()), path)):
        tasks = gather(path, read_lines(path))
        if len(tasks) > 1:
            raise SotoError(
                f"{path} has {len(tasks):,} lines, but each file in a folder must hold one prompt on one line. "
                "To read one prompt a line, name the file itself."
            )
        yield tasks[0]


READERS: dict[str, Callable[[Path], Iterator[Task]]] = {
    ".txt": read_txt,
    ".csv": read_table,
    ".tsv": read_table,
    ".json": read_json,
    ".jsonl": read_jsonl,
}


def _numbered(text: str) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, with their numbers. Files that were joined have a byte-order mark within."""
    lines = (line.removeprefix("\ufeff").strip() for line in io.StringIO(text))
    return ((number, line) for number, line in enumerate(lines, 1) if line)


def _heads_table(header: Header, lines: list[str]) -> bool:
    """Whether a line of a .txt file is a header, and not a prompt such as "a meme, caption, funny"."""
    if len(header.names) > 1 and header.delimiter == "\t":
        return True
    is_first = not "".join(lines[: header.line - 1]).strip()
    is_prose = f"{header.delimiter} " in lines[header.line - 1] and not all(header.fields)
    return is_first and not is_prose and header.names != ["caption"]


def _item_lines(text: str) -> Iterator[int]:
    """Yield the line on which each item of a valid JSON list starts."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while gap := BEFORE_ITEM.match(text, end):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        yield line
        _, end = decoder.raw_decode(text, start)


def _json_task(entry: Any, path: Path, origin: str) -> Task:
    """Read a string, or an object that may have GenEval's clauses or GenEval 2's questions."""
    if isinstance(entry, str):
        return _task({"prompt": entry}, path, origin)
    with _at(origin):
        if not isinstance(entry, dict):
            raise SotoError(f'Expected a prompt, or an object such as {{"prompt": "a cat"}}, got {entry!r:.40}.')
        # A key that is spelt exactly wins over its other cases, and `prompt` over `caption`.
        values = {key.strip().lower(): value for key, value in entry.items()} | entry
        fields = {field: values[key] for key, field in reversed(FIELDS.items()) if key in values}
        if "prompt" not in fields:
            raise SotoError(f"There is no key named 'prompt', only {_listed(entry)}. Name that of the prompt 'prompt'.")
        for key in values:
            if meant := _misspelt_clause_key(key):
                raise SotoError(f"The key {key!r} would be ignored. Did you mean {meant!r}?")
        clauses = {key: values[key] for key in CLAUSE_KEYS if key in values}
        record = record_from_json(clauses | {"tag": fields.get("tag")}) if clauses else None
        asked = questions.questions_from_json(values[questions.KEY]) if questions.KEY in values else ()
    if asked and "atom_count" in values:  # GenEval 2 reports its results by the number of facts in a prompt.
        fields.setdefault("tag", f"{values['atom_count']} atoms")
    task = _task(fields, path, origin)
    return replace(task, record=record, tag=None if record else task.tag, questions=asked) if record or asked else task


@lru_cache(maxsize=256)
def _misspelt_clause_key(key: str) -> str | None:
    matches = [] if key.lower() in CLAUSE_KEYS else difflib.get_close_matches(key, CLAUSE_KEYS, n=1, cutoff=0.85)
    return matches[0] if matches else None


def _task(fields: Mapping[str, Any], path: Path, origin: str) -> Task:
    with _at(origin):
        for name, value in fields.items():
            if not isinstance(value, str | None):
                raise SotoError(f"The {name} must be text, got {value!r:.40}.")
            if stray := NOT_TEXT.search(value or ""):
                raise SotoError(f"The {name} holds {stray[0]!a}, which is not text.")
        prompt, tag, reference = ((fields.get(name) or "").strip() for name in ("prompt", "tag", "reference"))
        if not prompt:
            raise SotoError('The "prompt" is missing or empty.')
        image = (path.parent / user_path(reference)).resolve() if reference else None
        if image and not image.is_file():
            raise SotoError(f"The reference image {image} does not exist.")
    prompt = unicodedata.normalize("NFC", prompt).replace("\xa0", " ")
    return Task(prompt, reference=image, tag=tag or None, origin=origin)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"{name!r:.40}" for name in islice(names, 12)) or "nothing"


@contextmanager
def _at(origin: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        raise SotoError(f"{origin}: {error}") from error
