"""Columns of text, and the numbers, flags and names in them."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute

from jaxbellman.errors import InvalidInputError
from jaxbellman.io.paths import quote
from jaxbellman.numerics import threads

pc: Any = pyarrow.compute  # its functions are made at import, out of a type checker's sight
Cells = Any  # an Arrow array of strings, chunked or not

_TRUE = ("true", "1", "1.0", "yes", "y", "t", "x", "wahr", "vrai")
_FALSE = ("false", "0", "0.0", "no", "n", "f", "", "falsch", "faux")
_WHOLE_NUMBER = r"^(0|-?[1-9]\d{0,14})(\.\d+([eE]\+\d+)?)?$"
# 1,234 may be a thousand or not, but 0,234 and 1,23 and 1234,567 show a decimal comma.
_THOUSANDS = r"^[^\d.,]*[1-9]\d{{0,2}}([{0}]\d{{3}})+([^\d{0}eE]\D*\d*)?$"
_FORMULA = r"'*[=+\-@\t\r]"


class Labels(NamedTuple):
    indices: np.ndarray  # one for each cell
    count: int
    names: list[str] | None  # None where the cells are the indices themselves


@dataclasses.dataclass
class Sheet:
    """Columns of trimmed text. `place` tells where in its file a row is, and may be slow."""

    columns: dict[str, Cells]
    place: Callable[[int], str]
    decimal: str = "."

    def refuse(self, row: int, problem: str) -> NoReturn:
        raise InvalidInputError(f"{self.place(int(row))}: {problem}")

    def refuse_cells(self, wrong: Any, column: str, rule: str) -> None:
        if (wrong := np.asarray(wrong)).any():
            text = self.columns[column][row := int(wrong.argmax())].as_py()
            self.refuse(row, f"{column} is {quote(text) if text else 'empty'}; {rule}")

    def numbers(self, column: str, empty: float = np.nan) -> np.ndarray:
        """Decimals, fractions and percentages. `empty` is what an empty cell means, if anything."""
        chunks = self.columns[column].chunks
        starts = np.cumsum([0, *map(len, chunks)])
        numbers = np.empty(starts[-1])

        def parse(index: int) -> None:
            numbers[starts[index] : starts[index + 1]] = _parse(chunks[index], self.decimal, empty)

        threads.for_each(parse, range(len(chunks)))
        rule = f"it must be a number, such as 0{self.decimal}25 or 1/4"
        self.refuse_cells(np.isnan(numbers), column, rule)
        return numbers

    def indices(self, column: str, limit: int) -> np.ndarray:
        numbers = self.numbers(column)
        wrong = (numbers < 0) | (numbers >= limit) | (numbers != np.floor(numbers))
        self.refuse_cells(wrong, column, f"it must be a whole number from 0 to {limit - 1}")
        return numbers.astype(np.int64)

    def flags(self, column: str) -> np.ndarray:
        cells = pc.ascii_lower(self.columns[column])
        found = np.asarray(pc.index_in(cells, pa.array(_TRUE + _FALSE)).fill_null(-1))
        self.refuse_cells(found < 0, column, "it must be true or false, or 1 or 0")
        return found < len(_TRUE)

    def labels(self, *columns: str) -> Labels:
        """Number the things that some columns name. The indices are those of the columns joined."""
        for column in columns:
            empty = pc.equal(self.columns[column], "")
            self.refuse_cells(empty, column, "it must be a name or a number")
        chunks = itertools.chain(*(self.columns[column].chunks for column in columns))
        return number_labels(pa.chunked_array(chunks, pa.string()))

    def find_decimal(self, columns: Sequence[str], doubtful: str) -> str:
        """The decimal mark that the numbers show. If none does, `doubtful` marks are refused."""
        for column in columns:
            for chunk, mark in itertools.product(self.columns[column].chunks, ".,"):
                marked = chunk.filter(pc.match_substring(chunk, mark))
                if pc.match_substring_regex(marked, _THOUSANDS.format(mark)).false_count:
                    return mark
        for column, mark in itertools.product(columns, doubtful):
            self.refuse_cells(
                pc.match_substring(self.columns[column], mark),
                column,
                f"its {mark!r} could mark decimals or thousands. Give decimal='.' or decimal=','.",
            )
        return "."


def number_labels(cells: Cells) -> Labels:
    """Whole numbers go in numerical order, and names in the order in which they first appear."""
    numbers = _whole_numbers(cells)
    if numbers is None:
        return number_names(cells)
    least = int(numbers.min())
    if int(numbers.max()) - least < len(numbers):  # counting is far quicker than sorting
        indices = numbers - least if least else numbers
        if (counts := np.bincount(indices)).all():
            names = list(map(str, range(least, least + len(counts)))) if least else None
            return Labels(indices, len(counts), names)
    distinct, indices = np.unique(numbers, return_inverse=True)
    return Labels(indices, len(distinct), list(map(str, distinct.tolist())))


def number_names(cells: Cells) -> Labels:
    spelled = cells.dictionary_encode().combine_chunks()
    meant = pc.replace_substring_regex(spelled.dictionary, f"^'({_FORMULA})", r"\1")
    meant = meant.dictionary_encode()
    indices = np.asarray(meant.indices.take(spelled.indices))
    return Labels(indices, len(meant.dictionary), meant.dictionary.to_pylist())


def as_text(cells: Cells) -> Cells:
    """Guard with an apostrophe what a spreadsheet would run. `number_names` takes it off again."""
    guarded = pc.replace_substring_regex(cells, f"^({_FORMULA})", r"'\1")
    return pc.if_else(pc.match_substring_regex(cells, r"^-\d+(\.\d+)?$"), cells, guarded)


def cells_of(texts: Sequence[str]) -> Cells:
    return pa.chunked_array([pa.array(texts, pa.string())])


def _whole_numbers(cells: Cells) -> np.ndarray | None:
    """The numbers, if every cell is one: 7 and 7.0 are, but 007 is a name."""
    with contextlib.suppress(pa.ArrowInvalid):
        numbers = cells.cast(pa.int64())
        odd = pc.and_(pc.starts_with(cells, "0"), pc.not_equal(cells, "0"))
        if pc.any(pc.or_(odd, pc.starts_with(cells, "-0"))).as_py():
            return None
        return np.asarray(numbers)
    if any(pc.match_substring_regex(chunk, _WHOLE_NUMBER).false_count for chunk in cells.chunks):
        return None
    with contextlib.suppress(pa.ArrowInvalid):
        return np.asarray(cells.cast(pa.float64()).cast(pa.int64()))
    return None


def _parse(cells: Cells, decimal: str, empty: float) -> np.ndarray:
    """NaN for what is not a number."""
    if decimal == "." or not pc.match_substring(cells, ".").true_count:
        plain = cells if decimal == "." else pc.replace_substring(cells, ",", ".")
        with contextlib.suppress(pa.ArrowInvalid):
            plain[:16].cast(pa.float64())  # Arrow is slow to fail on many cells
            return np.asarray(plain.cast(pa.float64()))
    encoded = cells.dictionary_encode()
    distinct = [
        _number(text, decimal) if text else empty for text in encoded.dictionary.to_pylist()
    ]
    return np.array(distinct, float)[np.asarray(encoded.indices)]


def _number(text: str, decimal: str) -> float:
    text = text.replace("\N{MINUS SIGN}", "-")
    thousands = f"{'.' if decimal == ',' else ','}' \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
    if re.match(_THOUSANDS.format(thousands), text):
        text = re.sub(f"[{thousands}]", "", text)
    if thousands[0] in text or "_" in text:
        return np.nan
    text = text.replace(decimal, ".")
    above, slash, below = (f"{text[:-1]}/100" if text.endswith("%") else text).partition("/")
    try:
        return float(above) / float(below) if slash else float(above)
    except (ValueError, ZeroDivisionError):
        return np.nan
