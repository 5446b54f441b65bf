"""Tell what shape a row has from its own fields, and turn it into an example."""

import functools
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from edtrainer.config.rows import RowShape
from edtrainer.data.conversations import controls, dialects, images, segments, token_ids, trees, unread
from edtrainer.data.conversations.columns import (
    ANSWER,
    DEFAULT_SYSTEM,
    IGNORED,
    PROMPT,
    hidden_from_dialects,
    mapping_for,
    named_columns,
    templates,
    with_given,
)
from edtrainer.data.conversations.dialects import Chat, Fields, Pair
from edtrainer.data.conversations.foreign import ANSWER_TO, Dialect, dialects_for, in_our_fields
from edtrainer.data.conversations.messages import unused_keys
from edtrainer.data.conversations.token_ids import Ids
from edtrainer.data.records import BadRow, Skipped
from edtrainer.data.values import as_list, as_text, fold
from edtrainer.io.errors import UserError

Example = str | Chat | Pair | Ids | segments.Segments


class Row(NamedTuple):
    shape: str
    example: Example | Skipped
    used: Fields  # By our names.
    unused: set[str]


class Shape(NamedTuple):
    name: str
    required: tuple[str, ...]
    optional: tuple[str, ...]
    # It takes the shape's fields, and the row's others, from which it removes those that it honours.
    read: Callable[[Fields, Fields], Example]


_CHAT = ("system", "tools")
_WITH_TURNS = {"messages", "contents", "prompt", "completion", "chosen", "rejected"}
TEXT = Shape("text", ("text",), (), lambda row, _: as_text(row["text"], "text"))
IDS = Shape("token ids", ("input_ids",), ("labels", "attention_mask", *token_ids.MASKS), token_ids.read)
PAIR = Shape("preference pairs", ("chosen", "rejected"), ("prompt", *_CHAT), dialects.pair)
MESSAGES = Shape("messages", ("messages",), _CHAT, functools.partial(dialects.whole, "messages"))
GEMINI = Shape("Gemini", ("contents",), _CHAT, functools.partial(dialects.whole, "contents"))
# It is not among `SHAPES`, so that no table of another shape has a column of this name read.
SEGMENTS = Shape("segments", ("segments",), (), segments.read)
SHAPES = [
    MESSAGES,
    Shape("Alpaca", ("instruction", "output"), ("input", "history", *_CHAT), dialects.alpaca),
    *(
        Shape(" and ".join(fields), fields, _CHAT, functools.partial(dialects.exchange, *fields))
        for fields in [("prompt", "completion"), ("question", "answer")]
    ),
    PAIR,
    IDS,
    TEXT,
    GEMINI,
]
# Other names for a field, used when the row lacks the first.
_ALIASES = {
    "messages": ("conversations", "conversation"),
    "output": ("response",),
    "input": ("context",),
    "completion": ("response",),
    "answer": ("response",),
    "system": ("system_prompt", DEFAULT_SYSTEM),
    "tools": ("functions", "toolconfig"),
}
FIELDS = list(dict.fromkeys(field for shape in SHAPES for field in shape.required + shape.optional))
_OWN_NAMES = {*FIELDS, *itertools.chain(*_ALIASES.values())}


def may_be_used(name: str, columns: Mapping[str, str]) -> bool:
    return fold(name) in _OWN_NAMES or fold(name) in named_columns(columns)


def may_have_bearing(name: str, columns: Mapping[str, str]) -> bool:
    """Whether a field that gives no row its shape may still change what is learned."""
    name = fold(name)
    honoured = dialects.OTHER_FIELDS | token_ids.OTHER_FIELDS
    is_watched = controls.is_control(name) or name == images.REJECTED or unread.names_rejected_answer(name)
    return (name in honoured or is_watched) and IGNORED + name not in columns


def check_columns(columns: Mapping[str, str], extra: list[str]) -> None:
    """Refuse a mapping that fits no row shape. `extra` names the objective's fields, which any may have."""
    extra = [*extra, *images.MAPPED]
    known = FIELDS + extra
    columns = mapping_for((), columns)
    for ours, theirs in columns.items():
        if ours not in known:
            swap = f" Did you mean {theirs}={ours}?" if theirs in known else ""
            raise UserError(
                f"columns: `{ours}` is not a field that is read.{swap} They are: {', '.join(known)}."
            )
    if not any(set(columns) <= {*shape.required, *shape.optional, *extra} for shape in SHAPES):
        raise UserError(f"columns: no shape of row has all of {', '.join(columns)}. {_KNOWN}.")


_KNOWN = "Known shapes: " + "; ".join(" + ".join(shape.required) for shape in SHAPES)


@functools.lru_cache(maxsize=1024)
def candidates(
    names: tuple[str, ...], columns: tuple[tuple[str, str], ...]
) -> list[tuple[Shape, dict[str, str]]]:
    """Each shape that a row with these field names could have, with the row's name for each field."""
    mapped = {ours: fold(theirs) for ours, theirs in mapping_for(names, dict(columns)).items()}
    # A header that has a template's columns will have its text.
    present = set(map(fold, names))
    names += tuple(key for key, template in templates(dict(columns)).items() if template.columns & present)
    extra = tuple(ours for ours in mapped if ours not in FIELDS)  # The objective's fields.
    found = []
    for shape in (*SHAPES, SEGMENTS):
        fields = {}
        for field in shape.required + shape.optional + extra:
            others = [name for name in (field, *_ALIASES.get(field, ())) if name not in mapped.values()]
            spellings = [mapped[field]] if field in mapped else others
            for spelling in reversed(spellings):
                if matches := [name for name in names if fold(name) == spelling]:
                    if len(matches) > 1:
                        raise BadRow(f"it has {len(matches)} fields named `{spelling}`; keep one")
                    fields[field] = matches[0]
        if set(shape.required) <= set(fields) and set(mapped) <= {*shape.required, *shape.optional, *extra}:
            found.append((shape, fields))
    if not found and (asking := _asking_by_image(names, mapped)):
        return candidates((*names, asking), columns)
    # Beside another shape, a field of so common a name is just a field.
    return [(shape, fields) for shape, fields in found if shape not in (GEMINI, SEGMENTS)] or found[:1]


def _asking_by_image(names: tuple[str, ...], mapped: Mapping[str, str]) -> str | None:
    """Return the field that a row of only an image and its answer lacks. The image is then its prompt."""
    present = set(map(fold, names))
    shown = {fold(name) for name in images.image_fields(names)}
    shown |= present & {mapped.get(name) for name in images.MAPPED}
    if not shown or ANSWER_TO.keys() & (present | mapped.keys()):
        return None
    # Unless the user has named the answer, any other column may be the question.
    others = present - shown - {DEFAULT_SYSTEM}
    return next(
        (asking for asking, answer in ANSWER_TO.items() if answer in mapped or others == {answer}), None
    )


def dialects_of_table(names: Collection[str], columns: Mapping[str, str]) -> list[Dialect]:
    """Return those that a table with this header may be in. One name alone shows none."""
    visible = frozenset(map(fold, names)) - hidden_from_dialects(names, columns)
    return [dialect for dialect in dialects_for(visible) if len(dialect.required) > 1]


def read_row(row: Any, columns: Mapping[str, str], wanted: RowShape) -> Row:
    if isinstance(row, list) and row and isinstance(row[0], dict):
        row = {"messages": row}
    if not isinstance(row, dict):
        raise BadRow(f"a row must be an object with named fields, not {row!r:.60}")
    given = list(row)
    row, dialect = in_our_fields(row, hidden_from_dialects(row, columns))
    row, columns = with_given(row, columns)
    names = tuple(name for name, value in row.items() if value is not None)
    found = candidates(names, tuple(columns.items()))
    if len(found) > 1:
        found = _narrow(found, row, wanted)
    if len(found) != 1:
        listed, not_null = (given, tuple(given)) if dialect else (list(row), names)
        raise BadRow(_ambiguous(listed, found) if found else no_shape(listed, not_null, columns))
    shape, fields = found[0]
    used = {field: row.get(name, "") for field, name in fields.items()}
    if ignored := {theirs for ours, theirs in columns.items() if ours.startswith(IGNORED)}:
        used = {field: without_ignored(value, field, ignored) for field, value in used.items()}
    unused = set(names).difference(fields.values())
    others = {fold(name): row[name] for name in unused}
    if shape is TEXT and "message_id" in others and "text" not in columns and trees.is_message(row):
        raise BadRow(
            "it is one message of a tree, and those are joined only in a file whose first row is one.\n"
            "Take out the other rows, or pass --columns text=text to train on each message as a document"
        )
    example = shape.read(used, others)
    is_dialogue = isinstance(example, Chat | Pair)
    if isinstance(example, Chat | Pair):
        example = _with_row_images(example, row, columns, others)
        asking = shape.required[0]
        if (
            fields[asking] not in names
            and isinstance(example, Chat)
            and not images.images_of(example.messages)
        ):
            raise BadRow("it has neither a prompt nor an image")
    elif mapped := used.keys() & images.MAPPED:
        others["images"] = used[mapped.pop()]  # To be refused.
    answer = example.answer if isinstance(example, Chat) else ""
    skipped = controls.check_row(others, is_dialogue, shape is PAIR, shape is IDS, answer)
    if shape is not IDS:
        unknown = {name: value for name, value in others.items() if name not in _OWN_NAMES}
        if "rejected" in others and "chosen" not in map(fold, names):
            unknown["rejected"] = others["rejected"]
        unread.check_nothing_is_lost(unknown, used, shape is PAIR)
    unused = {name for name in unused if fold(name) in others}
    for field in used.keys() & _WITH_TURNS:
        if isinstance(used[field], list):
            unused |= {f"{fields[field]}[].{key}" for key in unused_keys(used[field])}
    return Row(_shape_name(shape, dialect, fields, used), skipped or example, used, unused)


def _with_row_images(
    example: Chat | Pair, row: Fields, columns: Mapping[str, str], others: Fields
) -> Chat | Pair:
    if mapped := [fold(columns[name]) for name in images.MAPPED if name in columns]:
        cells = [(fold(name), row[name]) for name in row if fold(name) in mapped]
        given = images.listed_images(cells) if cells else None
    else:
        names = tuple(name for name in row if IGNORED + fold(name) not in columns) if columns else tuple(row)
        given = images.take_images(others, names)
    if isinstance(example, Chat):
        turns = images.with_images(example.messages, given)
        return example if turns is example.messages else example._replace(messages=turns)
    rejected = images.listed_images([(images.REJECTED, others.pop(images.REJECTED, None))]) or given
    sides = zip(example, (given, rejected), strict=True)
    return Pair(*(side._replace(messages=images.with_images(side.messages, own)) for side, own in sides))


def _shape_name(shape: Shape, dialect: str | None, fields: Mapping[str, str], used: Fields) -> str:
    """What the account calls a row. It is "A and B" only where those are two texts."""
    if shape in (PAIR, TEXT):
        return shape.name
    if isinstance(used.get("prompt"), list):
        return "turns with their completion"
    return dialect or ("ShareGPT" if fold(fields.get("messages")) == "conversations" else shape.name)


def take(others: Fields, *fields: str) -> Fields:
    """Remove these fields from a row's `others`, each under the first of its names that is there."""
    taken = {}
    for field in fields:
        if names := [name for name in (field, *_ALIASES.get(field, ())) if name in others]:
            taken[field] = others.pop(names[0])
    return taken


def without_ignored(value: Any, field: str, ignored: Collection[str]) -> Any:
    """Take the ignored fields out of each turn."""
    turns = as_list(value, field) if field in ("messages", "contents") else value
    if field == "tools" or not isinstance(turns, list):
        return value
    return [
        {key: item for key, item in turn.items() if fold(key) not in ignored}
        if isinstance(turn, dict)
        else turn
        for turn in turns
    ]


def _narrow(found: list[tuple[Shape, dict[str, str]]], row: Fields, wanted: RowShape) -> list[Any]:
    by_shape = dict(found)
    # Beside a pair, `messages` is its prompt or a copy of the chosen side.
    if PAIR in by_shape and (
        wanted in ("pairs", "labelled") or (wanted == "auto" and by_shape.keys() == {PAIR, MESSAGES})
    ):
        return [(PAIR, by_shape[PAIR])]
    if IDS in by_shape:  # Tokenising with `datasets.map` leaves the text beside the ids.
        return [(IDS, by_shape[IDS])]
    if wanted == "lm" and TEXT in by_shape:
        return [(TEXT, by_shape[TEXT])]
    if wanted == "sft":
        return [(shape, fields) for shape, fields in found if shape not in (TEXT, PAIR)] or found
    if TEXT in by_shape and len(found) == 2:  # Published sets often add the whole example, formatted.
        shape, fields = found[0]
        answer = row[fields[shape.required[-1]]]
        text = row[by_shape[TEXT]["text"]]
        asked = row[fields[shape.required[0]]]
        if all(isinstance(part, str) and part.strip() in str(text) for part in (asked, answer)):
            return found[:1]
    return found


def no_shape(names: list[str], not_null: tuple[str, ...], columns: Mapping[str, str]) -> str:
    for template in templates(columns).values():
        if absent := template.absent_from(names):
            return absent
    listed = _listed([name if name in not_null else f"{name} (null)" for name in names])
    mapping = mapping_for(names, columns)
    if (PROMPT in mapping.values()) != (ANSWER in mapping.values()):
        lacks, field = ("answer", "completion") if PROMPT in mapping.values() else ("prompt", "prompt")
        advice = f"Name its column with --columns {field}=NAME, or pass --{lacks}-template"
        return f"its fields ({listed}) hold no {lacks}.\n{advice}"
    pairs = ",".join(f"{ours}={theirs}" for ours, theirs in mapping.items() if ours in FIELDS)
    mapped = f" with --columns {pairs}" if pairs else ""
    other = "text=C"
    if images.image_fields(tuple(names)):
        other = "completion=B for an answer to the image alone"
    return (
        f"its fields ({listed}) fit no shape{mapped}. {_KNOWN}.\n"
        f"If your fields have other names, map them, as in --columns question=A,answer=B or --columns {other}"
    )


def _ambiguous(names: list[str], found: list[tuple[Shape, dict[str, str]]]) -> str:
    choices = [",".join(f"{field}={fields[field]}" for field in shape.required) for shape, fields in found]
    advice = " or ".join(f"--columns {choice}" for choice in choices)
    return f"its fields ({_listed(names)}) fit more than one shape.\nChoose with {advice}"


def _listed(names: list[str]) -> str:
    return ", ".join(f"{name!s:.40}" for name in names[:30]) or "none"
