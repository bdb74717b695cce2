"""Tables as people save them: any separator, a title above the header, empty rows."""

import contextlib
import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from jaxbellman.errors import InvalidInputError
from jaxbellman.io.paths import open_text, quote
from jaxbellman.io.sheet import Cells, Sheet, is_empty, is_text, trim
from jaxbellman.numerics import threads

_SEPARATORS = ",;\t|"
_MOST_TITLE_ROWS = 100
_HEAD_CHARACTERS = 1 << 20
_BATCH_ROWS = 1 << 10
_OTHER_TITLES = {
    "state": "s states from fromstate source currentstate",
    "action": "a actions",
    "next_state": "s' s\N{RIGHT SINGLE QUOTATION MARK} snext next nextstates to tostate successor",
    "probability": "p prob probabilities transitionprobability",
    "reward": "r rewards",
    "done": "dones isdone terminated terminal isterminal",
}


@dataclasses.dataclass(frozen=True)
class _Header:
    line: int  # its last, should a title hold a line break
    separator: str
    titles: list[str]
    positions: dict[str, list[int]]  # of the titles that mean each wanted column


def read_sheet(
    path: Path,
    required: Sequence[str],
    optional: Sequence[str],
    numeric: Sequence[str],
    decimal: str | None,
    encoding: str | None,
) -> Sheet:
    """The named columns of the rows that have anything in them."""
    if decimal not in (None, ".", ","):
        raise InvalidInputError(f"decimal is {decimal!r}; it must be '.' or ','")
    header = _find_header(path, required, optional, encoding)
    numeric = [name for name in numeric if name in header.positions]
    doubtful = ",." if header.separator == ";" else ","
    columns = None
    if numeric and (decimal == "." or (decimal is None and "." not in doubtful)):
        columns = _read_regular(path, header, encoding, floats=numeric)
    columns = columns or _read_regular(path, header, encoding) or _read_any(path, header, encoding)
    texts = {name: cells for name, cells in columns.items() if is_text(cells)}
    with ThreadPoolExecutor(threads.n_cores()) as pool:
        columns |= zip(texts, pool.map(trim, texts.values()), strict=True)
    filled = np.zeros(len(columns[required[0]]), bool)
    for cells in columns.values():
        if not filled.all():
            filled |= ~is_empty(cells)
    if not filled.any():
        raise InvalidInputError(f"line {header.line}: there are no rows below the header")
    if not filled.all():
        columns = {name: cells.filter(filled) for name, cells in columns.items()}

    def find_row(row: int) -> tuple[int | str, list[str]]:
        # Only a message reads the file again, so that a good file does not pay for lines.
        above = int(np.flatnonzero(filled)[row])
        return next(itertools.islice(_rows(path, header, encoding), above, None), ("?", []))

    def as_written(column: str, row: int) -> str:
        (position,) = header.positions[column]
        return "".join(find_row(row)[1][position : position + 1]).strip()

    sheet = Sheet(columns, lambda row: f"line {find_row(row)[0]}", as_written)
    sheet.decimal = decimal or sheet.find_decimal([n for n in numeric if n in texts], doubtful)
    return sheet


def _find_header(
    path: Path, required: Sequence[str], optional: Sequence[str], encoding: str | None
) -> _Header:
    """The row, and the separator, that name the most columns."""
    with open_text(path, encoding, newline="") as file:
        head = "".join(itertools.islice(io.StringIO(file.read(_HEAD_CHARACTERS), newline=""), 500))
    wanted = [*required, *optional]
    # A column's own title wins over a loose spelling of it, and that over another word for it.
    exact = {name: (0, name) for name in wanted}
    loose = {word: (2, name) for name in wanted for word in _OTHER_TITLES.get(name, "").split()}
    loose |= {_simplify(name): (1, name) for name in wanted if re.fullmatch(r"[\w ]+", name)}
    candidates = []
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(head, newline=""), delimiter=separator)
        with contextlib.suppress(csv.Error):
            for titles in itertools.islice(reader, _MOST_TITLE_ROWS):
                positions = _match(titles, exact, loose)
                candidates.append(_Header(reader.line_num, separator, titles, positions))

    def merit(header: _Header) -> tuple[int, int, int]:
        return len(header.positions.keys() & required), len(header.positions), -header.line

    header = max(candidates, key=merit, default=None)
    if header is None or not header.positions.keys() & required:
        raise InvalidInputError(
            f"line 1: found no header. One of the first {_MOST_TITLE_ROWS} rows must name the "
            f"columns ({', '.join(required)}), with commas, semicolons or tabs between them."
        )
    for name in wanted:
        titles = [quote(header.titles[position]) for position in header.positions.get(name, [])]
        if len(titles) > 1:
            raise InvalidInputError(
                f"line {header.line}: both {titles[0]} and {titles[1]} could be the column {name!r}"
            )
        if not titles and name in required:
            raise InvalidInputError(
                f"line {header.line}: the header has no column {name!r}; it has "
                f"{', '.join(map(quote, header.titles[:20]))}"
            )
    return header


def _match(
    titles: list[str], exact: Mapping[str, tuple[int, str]], loose: Mapping[str, tuple[int, str]]
) -> dict[str, list[int]]:
    found: dict[str, dict[bool, list[int]]] = {}
    for position, title in enumerate(titles):
        if match := exact.get(title.strip()) or loose.get(_simplify(title)):
            found.setdefault(match[1], {}).setdefault(match[0] == 2, []).append(position)
    return {name: positions[min(positions)] for name, positions in found.items()}


def _simplify(title: str) -> str:
    """'Next State', 'next-state' and 'nextState (id)' are one title."""
    return re.sub(r"\(.*|[\s_.#?\"]|(?<=\w)-", "", title.casefold())


def _read_regular(
    path: Path, header: _Header, encoding: str | None, floats: Sequence[str] = ()
) -> dict[str, Cells] | None:
    """At Arrow's speed, if every row is as long as the header and `floats` are plainly written."""
    names = list(map(str, range(len(header.titles))))
    types = dict.fromkeys(names, pa.string())
    types |= {names[header.positions[name][0]]: pa.float64() for name in floats}
    text = {"skip_rows": header.line, "encoding": encoding or "utf-8"}
    try:
        table = pyarrow.csv.read_csv(
            path,
            pyarrow.csv.ReadOptions(column_names=names, **text),
            pyarrow.csv.ParseOptions(delimiter=header.separator),
            pyarrow.csv.ConvertOptions(column_types=types, null_values=[""]),
        )
    except pa.ArrowInvalid:
        return None
    # Arrow lets a quote that is still open swallow the rest of a block.
    last_cells = "".join(str(chunk[-1]) for chunk in table.columns[-1].chunks if len(chunk))
    if not len(table) or re.search("[\r\n]", last_cells):
        return None
    return {name: table[position] for name, (position,) in header.positions.items()}


def _read_any(path: Path, header: _Header, encoding: str | None) -> dict[str, Cells]:
    """The columns, where rows may leave out or add empty cells at the end."""
    width = len(header.titles)
    chunks: dict[str, list[Cells]] = {name: [] for name in header.positions}
    rows = _rows(path, header, encoding)
    while batch := list(itertools.islice(rows, _BATCH_ROWS)):
        for line, cells in batch:
            if len(cells) > width and "".join(cells[width:]).strip():
                raise InvalidInputError(
                    f"line {line}: the row has {len(cells)} cells, but the header has {width}. "
                    f"A name or a number with {header.separator!r} in it needs quotes around it."
                )
        for name, (position,) in header.positions.items():
            column = [cells[position] if position < len(cells) else "" for _, cells in batch]
            chunks[name].append(pa.array(column, pa.string()))
    return {name: pa.chunked_array(column, pa.string()) for name, column in chunks.items()}


def _rows(path: Path, header: _Header, encoding: str | None) -> Iterator[tuple[int, list[str]]]:
    """The rows below the header, each with the line on which it starts."""
    with open_text(path, encoding, newline="") as file:
        lines = itertools.islice(file, header.line, None)
        reader = csv.reader(lines, delimiter=header.separator, strict=True)
        line = header.line + 1
        try:
            for cells in reader:
                if cells:
                    yield line, cells
                line = header.line + reader.line_num + 1
        except csv.Error as error:
            raise InvalidInputError(f"line {line}: the quotes do not pair up ({error})") from None
