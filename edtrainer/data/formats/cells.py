"""Turn the rows of a CSV file or a sheet into records: find the header, and leave out what is no data."""

import collections
import contextlib
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from edtrainer.data.conversations.shapes import candidates, dialects_of_table
from edtrainer.data.formats.tables import EVERY_COLUMN
from edtrainer.data.numerals import Numeral, decimal_mark, is_ambiguous, numeral, to_number
from edtrainer.data.records import CODE_FENCE, FENCE, BadRow, Skipped, SourceRow
from edtrainer.io.errors import UserError

TITLE_ROWS = 30  # How far down a header is looked for.
_TOTAL = re.compile(r"(grand )?totals?|sum|summe|gesamt|totale?|totaal|suma|итого|合计|合計", re.IGNORECASE)
# Above a table of one column, these are as wide as its header: a fence, Excel's `sep=,` and `# Source: x`.
_PREAMBLE = re.compile(rf"{CODE_FENCE.pattern}|sep=.?|#[^:]*: .*")
Rows = Iterator[tuple[str, list[str]]]  # The place and the cells of each.


class Header(NamedTuple):
    fields: int  # How many of a shape's it names.
    number: int  # Of its row, from 0.
    cells: list[str]


class IrregularRow(dict[str, str]):
    """A row under a header with a blank name, as pandas gives its index, or with one name twice."""

    # For a copy of the table, under names such as `column 1` and `note (2)`.
    every_cell: dict[str, str]
    repeated: set[str]


class RaggedRow(BadRow):
    """A row with more or fewer cells than its header."""

    # As that of an `IrregularRow`. Cells beyond the header have no name.
    every_cell: dict[str, str]


def find_header(rows: Iterable[list[str]], columns: Mapping[str, str]) -> Header | None:
    """Find the row that names the most fields of a shape."""
    best = Header(0, 0, [])
    widest = 0
    for number, cells in enumerate(itertools.islice(rows, TITLE_ROWS)):
        width = sum(bool(cell.strip()) for cell in cells)
        if columns is EVERY_COLUMN and width == 1 and _PREAMBLE.fullmatch(cells[0]):
            continue
        # Titles are narrower than the header. Below a row as wide, a cell that says "text" is just data.
        if widest < (2 if columns is EVERY_COLUMN else max(width, 2)):
            fields = width if columns is EVERY_COLUMN else _fields_named(cells, columns)
            best = Header(fields, number, cells) if fields > best.fields else best
        widest = max(widest, width)
    return best if best.fields else None


def _fields_named(cells: list[str], columns: Mapping[str, str]) -> int:
    names = tuple(cell.strip(' "') for cell in cells)
    try:
        found = candidates(names, tuple(columns.items()))
    except BadRow:  # A repeated name: it is the header, and reading it will say what is wrong.
        return len(cells)
    foreign = [len(dialect.required) for dialect in dialects_of_table(names, columns)]
    return max([len(fields) for _, fields in found] or foreign, default=0)


def table_records(
    rows: Rows, header: Header, columns: Mapping[str, str], sample: list[list[str]], delimiter: str
) -> Iterator[SourceRow]:
    """Read a table from its first row. Cells stay the text that was typed; `sample` is some of them."""
    is_fenced = False
    for place, title in itertools.islice(rows, header.number):
        is_fenced |= _is_fence(title)
        if "".join(title).strip():
            yield SourceRow(place, Skipped("above the header"), 0)
    names = [cell.strip(' "') for cell in header.cells]
    place = next(rows)[0]
    try:
        candidates(tuple(names), tuple(columns.items()))
    except BadRow as problem:
        raise UserError(f"{place}: {problem}.") from None
    mark_in = functools.cache(lambda column: decimal_mark(row[column] for row in sample if column < len(row)))
    mark_anywhere = functools.cache(lambda: decimal_mark(itertools.chain(*sample)))
    filled = ((place, cells) for place, cells in rows if "".join(cells).strip("\x1a \t\n"))
    last: list[SourceRow] = []  # A row that is data only if more follow.
    for place, cells in filled:
        if is_fenced and _is_fence(cells):
            yield SourceRow(place, Skipped(FENCE), sum(map(len, cells)))
            continue
        yield from last
        for column, cell in enumerate(cells):
            if is_ambiguous(cell) and not isinstance(cell, Numeral):
                cells[column] = numeral(
                    cell, mark_in(column) or _likely_mark(cell, delimiter, mark_anywhere())
                )
        last = [SourceRow(place, _row(names, cells, delimiter), sum(map(len, cells)))]
        if [cell.strip('\ufeff "') for cell in cells] == names:
            last = [SourceRow(place, Skipped("the header again"), 0)]
        if not _is_totals(cells):
            yield last.pop()
    yield from (record._replace(body=Skipped("the totals")) for record in last)


def _likely_mark(cell: str, delimiter: str, elsewhere: str | None) -> str | None:
    """Settle the decimal mark of a cell whose own column shows none, where the signs agree.

    Spreadsheets put semicolons between cells where the comma marks decimals, and otherwise commas.
    """
    if delimiter == ";" and "." in cell and not elsewhere:
        return None
    usual = "," if delimiter == ";" else "." if delimiter == "," or "." in cell else None
    signs = {usual, elsewhere} - {None}
    return signs.pop() if len(signs) == 1 else None


def _is_fence(cells: list[str]) -> bool:
    return len(cells) == 1 and bool(CODE_FENCE.fullmatch(cells[0]))


def _is_totals(cells: list[str]) -> bool:
    label, *sums = [text for cell in cells if (text := cell.strip())] or [""]
    if sums and _TOTAL.fullmatch(label.rstrip(":")):
        with contextlib.suppress(ValueError):
            return bool([to_number(text) for text in sums if not is_ambiguous(text)] or sums)
    return False


def _row(names: list[str], cells: list[str], delimiter: str) -> dict[str, str] | BadRow:
    width = max(number for number, name in enumerate(names, 1) if name)
    if len(cells) < width or any(cell.strip() for cell in cells[len(names) :]):
        ragged = RaggedRow(
            f"it has {len(cells)} cells, but the header has {width}; "
            f"a cell that holds {delimiter!r} or a line break must be in quotes"
        )
        ragged.every_cell = _every_cell(names + [""] * (len(cells) - len(names)), cells)
        return ragged
    row = {name: cell for name, cell in zip(names, cells, strict=False) if name}
    return row if len(row) == len(names) else _irregular(row, names, cells)


def _irregular(fields: dict[str, str], names: list[str], cells: list[str]) -> IrregularRow:
    row = IrregularRow(fields)
    row.every_cell = _every_cell(names, cells)
    row.repeated = {name for name, count in collections.Counter(names).items() if name and count > 1}
    return row


def _every_cell(names: list[str], cells: list[str]) -> dict[str, str]:
    taken = set(names)
    named: dict[str, str] = {}
    for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        if not (name or cell.strip()):  # Spreadsheets pad their rows.
            continue
        own = stem = name or f"column {number}"
        copies = itertools.count(2)
        while own in named or (own != name and own in taken):
            own = f"{stem} ({next(copies)})"
        named[own] = cell
    return named
