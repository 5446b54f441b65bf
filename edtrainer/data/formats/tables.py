"""Read Parquet and Arrow files, and data sets in memory."""

import collections
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

from edtrainer.config.data import IN_MEMORY
from edtrainer.data.conversations.images import suggests_images
from edtrainer.data.conversations.shapes import (
    candidates,
    dialects_of_table,
    may_be_used,
    may_have_bearing,
    no_shape,
)
from edtrainer.data.conversations.trees import FLAT_FIELDS, RATING_FIELDS
from edtrainer.data.images.photos import starts_as_image
from edtrainer.data.records import MAX_ROW_CHARS, BadRow, SourceRow
from edtrainer.data.values import fold, items_of
from edtrainer.io.errors import UserError

_BATCH_ROWS = 256
_BATCH_ROWS_WITH_FILES = 16
# The type of a column of `datasets.Image`.
_FILES = re.compile(r"struct<bytes: (large_)?binary")
# How Arrow spells the type of a column that may hold turns or tools.
_TURNS_OR_TOOLS = re.compile(r"list<.*(\b(role|from|function|name): |json>)")
# Given as `columns`, this very object reads a table whole, whether or not it has a shape that trains.
EVERY_COLUMN: Mapping[str, str] = {}


def arrow_records(
    path: str, stream: IO[bytes], kind: str, columns: Mapping[str, str], block: int, blocks: int
) -> Iterator[SourceRow]:
    import pyarrow
    import pyarrow.parquet

    first_row = 0
    batches: Any
    try:
        if kind == "parquet":
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=2**22, pre_buffer=False)
            schema = table.schema_arrow
            count = table.num_row_groups
            groups = range(count * block // blocks, count * (block + 1) // blocks)
            first_row = sum(table.metadata.row_group(group).num_rows for group in range(groups.start))
            used = _used(path, schema, columns)
            has_files = any(_FILES.search(str(field.type)) for field in schema if field.name in used)
            rows = _BATCH_ROWS_WITH_FILES if has_files else _BATCH_ROWS
            batches = (
                batch
                for group in groups
                for batch in table.iter_batches(rows, [group], used, use_threads=False)
            )
        elif block:
            return
        elif kind == "arrow file":
            table = pyarrow.ipc.open_file(stream)
            schema = table.schema
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(stream)
            schema = batches.schema
        yield from _batch_records(path, batches, schema, columns, first_row)
    except pyarrow.ArrowException as error:
        raise UserError(
            f"{path}: this {kind} is cut short or damaged ({error!s:.200}). Copy it again."
        ) from None


def dataset_batches(dataset: Any) -> Iterator[Any]:
    return dataset.with_format("arrow").iter(_BATCH_ROWS)


def dataset_records(dataset: Any, columns: Mapping[str, str]) -> Iterator[SourceRow]:
    return _batch_records(IN_MEMORY, dataset_batches(dataset), dataset.features.arrow_schema, columns, 0)


def _used(path: str, schema: Any, columns: Mapping[str, str]) -> list[str]:
    """Only these columns are read, so that no other can fail or slow the load."""
    names: list[str] = schema.names
    if columns is EVERY_COLUMN:
        if twice := [name for name, count in collections.Counter(names).items() if count > 1]:
            raise UserError(f"{path}: it has several columns named `{twice[0]}`. Rename all but one.")
        return names
    try:
        found = candidates(tuple(names), tuple(columns.items()))
    except BadRow as problem:
        raise UserError(f"{path}: {problem}.") from None
    wanted = {name for each in dialects_of_table(names, columns) for name in each.required + each.optional}
    wanted |= {fold(name) for _, fields in found for name in fields.values()}
    if not wanted:
        raise UserError(f"{path}: {no_shape(names, tuple(names), columns)}.")
    if FLAT_FIELDS.issubset(map(fold, names)):
        wanted |= FLAT_FIELDS | RATING_FIELDS
    return [
        name
        for name, kind in zip(names, schema.types, strict=True)
        if may_be_used(name, columns)
        or may_have_bearing(name, columns)
        or fold(name) in wanted
        or _TURNS_OR_TOOLS.search(str(kind))
        or (suggests_images(name) and str(kind).endswith("string"))
    ]


def _batch_records(
    path: str, batches: Iterable[Any], schema: Any, columns: Mapping[str, str], row: int
) -> Iterator[SourceRow]:
    used = _used(path, schema, columns)
    # So that they are reported as unused, and refused if they hold images that the model could see.
    unread = {field.name: b"" if _holds_files(field) else "" for field in schema}
    # A stream's order follows from its records' sizes, so these count only the columns of the shapes.
    sized = [name for name in used if columns is EVERY_COLUMN or may_be_used(name, columns)]
    sized = sized or used  # A dialect's may be all that it has.
    with_files = [name for name in used if "binary" in str(schema.field(name).type)]
    for batch in batches:
        for offset in range(0, batch.num_rows, _BATCH_ROWS):
            part = batch.select(used).slice(offset, _BATCH_ROWS)
            as_json = [field.name for field in part.schema if "json>" in str(field.type)]
            for values in part.to_pylist():
                row += 1
                fields = {name: _without_nulls(value) for name, value in values.items()}
                for name in as_json:
                    fields[name] = _from_json(fields[name], part.schema.field(name).type)
                in_files = {name: _image_bytes(fields[name]) for name in with_files}
                measured = (fields[name] for name in sized if not in_files.get(name))
                size = sum(len(value if isinstance(value, str) else repr(value)) for value in measured)
                too_long = BadRow(f"it is longer than {MAX_ROW_CHARS:,} characters, the limit")
                body = unread | fields if size <= MAX_ROW_CHARS else too_long
                yield SourceRow(f"{path}, row {row}", body, size + sum(in_files.values()))


def _holds_files(field: Any) -> bool:
    return bool(_FILES.search(str(field.type))) or (
        "binary" in str(field.type) and suggests_images(field.name)
    )


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        present = ((key, item) for key, item in value.items() if item is not None)
        return {key: item if key == "bytes" else _without_nulls(item) for key, item in present}
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return [_without_nulls(item) for item in value]
    is_text = isinstance(value, bytes) and not starts_as_image(value)
    return value.decode("utf-8", "surrogateescape") if is_text else value


def _image_bytes(value: Any) -> int:
    if isinstance(value, list | dict):
        return sum(map(_image_bytes, items_of(value)))
    return len(value) if isinstance(value, bytes) else 0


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
