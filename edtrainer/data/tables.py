"""Read files that have columns: CSV and its kin, Parquet, Arrow, and data sets in memory."""

import csv
import io
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

from edtrainer.config.data import IN_MEMORY
from edtrainer.data.records import MAX_ROW_CHARS, BadRow, Record, Skipped, bounded_lines
from edtrainer.data.shapes import candidates, may_be_used, no_shape
from edtrainer.data.sources import File
from edtrainer.io.errors import UserError

_TITLE_ROWS = 30  # How far down a header is looked for.
_BATCH_ROWS = 256
# Given as `columns`, this very object reads a table whole, whether or not it has a shape that trains.
EVERY_COLUMN: Mapping[str, str] = {}


def _find_header(start: str, columns: Mapping[str, str], first: str) -> tuple[str, int, list[str]] | None:
    """The delimiter, row number and cells of the row that names the most fields of a shape."""
    best, most_fields = None, 0
    for delimiter in dict.fromkeys(first + ",\t;|"):
        widest = 0
        rows = csv.reader(io.StringIO(start), delimiter=delimiter)
        for number, cells in enumerate(itertools.islice(rows, _TITLE_ROWS)):
            width = sum(bool(cell.strip()) for cell in cells)
            # Titles are narrower than the header. Below a row as wide, a cell that says "text" is just data.
            if columns is EVERY_COLUMN:
                if widest < 2 and width > most_fields:
                    best, most_fields = (delimiter, number, cells), width
            elif widest < max(width, 2) and (fields := _fields_named(cells, columns)) > most_fields:
                best, most_fields = (delimiter, number, cells), fields
            widest = max(widest, width)
    return best


def _fields_named(cells: list[str], columns: Mapping[str, str]) -> int:
    try:
        found = candidates(tuple(cell.strip(' "') for cell in cells), tuple(columns.items()))
    except BadRow:  # A repeated name: it is the header, and reading it will say what is wrong.
        return len(cells)
    return max((len(fields) for _, fields in found), default=0)


def looks_like_table(start: str, columns: Mapping[str, str]) -> bool:
    """For a file whose extension does not say so. Prose may have the line "question, answer" too."""
    header = _find_header(start, dict(columns), ",")
    if not header or len(header[2]) < 2:
        return False
    delimiter, number, names = header
    rows = [cells for cells in csv.reader(io.StringIO(start), delimiter=delimiter) if any(cells)]
    below = rows[number + 1 : number + 6]
    return bool(below) and sum(len(cells) == len(names) for cells in below) > len(below) / 2


def csv_records(file: File, text: IO[str], start: str, columns: Mapping[str, str]) -> Iterator[Record]:
    """Read a CSV file. Cells stay the text that was typed: no guessing at numbers, dates or nulls."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    header = _find_header(start, columns, "\t" if file.suffix == ".tsv" else ",")
    if not header:
        if not start.strip():
            return
        first = start.lstrip().partition("\n")[0]
        names = next(csv.reader([first], delimiter=max(",\t;|", key=first.count)))
        raise UserError(f"{file.path}, first row: {no_shape(names, tuple(names), columns)}.")
    delimiter, title_rows, cells = header
    names = [cell.strip(' "') for cell in cells]
    lines = bounded_lines(file.path, text)
    titles = csv.reader(lines, delimiter=delimiter)
    for title in itertools.islice(titles, title_rows):
        if "".join(title).strip():
            yield Record(file.path, Skipped("above the header"), 0)
    header_cells = next(titles)
    try:
        candidates(tuple(names), tuple(columns.items()))
    except BadRow as problem:
        raise UserError(f"{file.path}, line {titles.line_num}: {problem}.") from None
    is_spaced = len(names) > 1 and all(cell.startswith(" ") for cell in header_cells[1:])  # As in "a, b".
    rows = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    while True:
        place = f"{file.path}, line {titles.line_num + rows.line_num + 1}"
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            raise UserError(
                f"{place}: the quotes of this row do not match, or it is too long ({error}).\n"
                'Put a cell that holds quotes inside quotes, and double its own: "a ""b"" c".'
            ) from None
        if [cell.strip('\ufeff "') for cell in cells] == names:
            yield Record(place, Skipped("the header again"), 0)
        elif "".join(cells).strip("\x1a \t\n"):
            yield Record(place, _csv_row(names, cells, delimiter), sum(map(len, cells)))


def _csv_row(names: list[str], cells: list[str], delimiter: str) -> dict[str, str] | BadRow:
    width = max(number for number, name in enumerate(names, 1) if name)
    if len(cells) < width or any(cell.strip() for cell in cells[len(names) :]):
        return BadRow(
            f"it has {len(cells)} cells, but the header has {width}; "
            f"a cell that holds {delimiter!r} or a line break must be in quotes"
        )
    return {name: cell for name, cell in zip(names, cells, strict=False) if name}


def arrow_records(
    path: str, stream: IO[bytes], kind: str, columns: Mapping[str, str], block: int, blocks: int
) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    first_row = 0
    batches: Any
    try:
        if kind == "parquet":
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=2**22, pre_buffer=False)
            names, count = table.schema_arrow.names, table.num_row_groups
            groups = range(count * block // blocks, count * (block + 1) // blocks)
            first_row = sum(table.metadata.row_group(group).num_rows for group in range(groups.start))
            used = _used(path, names, columns)
            batches = (
                batch
                for group in groups
                for batch in table.iter_batches(_BATCH_ROWS, [group], used, use_threads=False)
            )
        elif block:
            return
        elif kind == "arrow file":
            table = pyarrow.ipc.open_file(stream)
            names, batches = table.schema.names, map(table.get_batch, range(table.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(stream)
            names = batches.schema.names
        yield from _batch_records(path, batches, names, columns, first_row)
    except pyarrow.ArrowException as error:
        raise UserError(
            f"{path}: this {kind} is cut short or damaged ({error!s:.200}). Copy it again."
        ) from None


def dataset_batches(dataset: Any) -> Iterator[Any]:
    return dataset.with_format("arrow").iter(_BATCH_ROWS)


def dataset_records(dataset: Any, columns: Mapping[str, str]) -> Iterator[Record]:
    return _batch_records(IN_MEMORY, dataset_batches(dataset), dataset.column_names, columns, 0)


def _used(path: str, names: list[str], columns: Mapping[str, str]) -> list[str]:
    """Only these columns are read, so that no other can fail or slow the load."""
    if columns is EVERY_COLUMN:
        return names
    try:
        found = candidates(tuple(names), tuple(columns.items()))
    except BadRow as problem:
        raise UserError(f"{path}: {problem}.") from None
    if not found:
        raise UserError(f"{path}: {no_shape(names, tuple(names), columns)}.")
    return [name for name in names if may_be_used(name, columns)]


def _batch_records(
    path: str, batches: Iterable[Any], names: list[str], columns: Mapping[str, str], row: int
) -> Iterator[Record]:
    used = _used(path, names, columns)
    unread = dict.fromkeys(names, "")  # So that they are reported as unused.
    for batch in batches:
        for offset in range(0, batch.num_rows, _BATCH_ROWS):
            part = batch.select(used).slice(offset, _BATCH_ROWS)
            as_json = [field.name for field in part.schema if "json>" in str(field.type)]
            for values in part.to_pylist():
                row += 1
                fields = {name: _without_nulls(value) for name, value in values.items()}
                for name in as_json:
                    fields[name] = _from_json(fields[name], part.schema.field(name).type)
                size = sum(len(value if isinstance(value, str) else repr(value)) for value in fields.values())
                too_long = BadRow(f"it is longer than {MAX_ROW_CHARS:,} characters, the limit")
                yield Record(
                    f"{path}, row {row}", unread | fields if size <= MAX_ROW_CHARS else too_long, size
                )


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return [_without_nulls(item) for item in value]
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else value


def _from_json(value: Any, kind: Any) -> Any:
    """`datasets` keeps values of mixed types as JSON text, under Arrow's JSON type."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    if isinstance(value, list):
        return [_from_json(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        return {key: _from_json(item, kind.field(key).type) for key, item in value.items()}
    return value
