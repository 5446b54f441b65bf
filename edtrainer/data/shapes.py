"""Tell what shape a row has from its own fields, and turn it into an example."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from edtrainer.config.rows import RowShape
from edtrainer.data.messages import as_list, as_text, fold, read_messages, read_tools
from edtrainer.data.records import BadRow
from edtrainer.data.template import Message
from edtrainer.io.errors import UserError

Fields = dict[str, Any]


class Chat(NamedTuple):
    messages: list[Message]
    trained: list[int]  # The turns that are targets.
    tools: list[dict[str, Any]] | None


class Pair(NamedTuple):
    chosen: Chat
    rejected: Chat


class Ids(NamedTuple):
    ids: np.ndarray
    mask: np.ndarray | None
    real: np.ndarray  # Which of the row's `input_ids` are no padding.


Example = str | Chat | Pair | Ids


def _turns(value: Any, role: str, field: str) -> list[Message]:
    """A field that holds either one speaker's text or messages."""
    if isinstance(value, list | dict):
        return read_messages(value if isinstance(value, list) else [value], field)
    return [{"role": role, "content": as_text(value, field)}]


def _chat(row: Fields, context: list[Message], answer: list[Message]) -> Chat:
    """The assistant's turns in `answer` are the targets."""
    system = as_text(row.get("system", ""), "system")
    if system.strip() and not any(turn["role"] == "system" for turn in (context + answer)[:1]):
        context = [{"role": "system", "content": system}, *context]
    messages = context + answer
    roles = [turn["role"] for turn in messages]
    if "assistant" not in roles[len(context) :]:
        raise BadRow(f"no assistant turn (roles found: {', '.join(dict.fromkeys(roles)) or 'none'})")
    trained = [
        number
        for number, turn in enumerate(messages)
        if number >= len(context) and turn["role"] == "assistant" and turn.get("weight", 1)
        if turn["content"].strip() or "tool_calls" in turn
    ]
    return Chat(messages, trained, read_tools(row.get("tools", [])))


def _exchange(asking: str, answering: str, row: Fields) -> Chat:
    return _chat(row, _turns(row[asking], "user", asking), _turns(row[answering], "assistant", answering))


def _alpaca(row: Fields) -> Chat:
    messages = []
    for exchange in as_list(row.get("history", []), "history"):
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise BadRow("field `history` must be a list of [instruction, output] pairs")
        messages += _turns(exchange[0], "user", "history") + _turns(exchange[1], "assistant", "history")
    request = [as_text(row.get(field, ""), field) for field in ("instruction", "input")]
    messages.append({"role": "user", "content": "\n\n".join(text for text in request if text.strip())})
    return _chat(row, [], messages + _turns(row["output"], "assistant", "output"))


def _pair(row: Fields) -> Pair:
    chosen, rejected = (_turns(row[field], "assistant", field) for field in ("chosen", "rejected"))
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    # Answers that repeat the prompt's turns make the `prompt` field a copy.
    prompt = chosen[:shared]
    if not any(turn["role"] == "user" for turn in prompt):
        if "prompt" not in row:
            raise BadRow("a preference pair needs a `prompt`, or two lists of messages that start alike")
        prompt = _turns(row["prompt"], "user", "prompt") + prompt
    return Pair(_chat(row, prompt, chosen[shared:]), _chat(row, prompt, rejected[shared:]))


def _integers(row: Fields, field: str, size: int | None = None) -> np.ndarray:
    values = as_list(row[field], field)
    if not set(map(type, values)) <= {int, bool} or max(map(abs, values), default=0) >= 2**31:
        raise BadRow(f"field `{field}` must be a list of whole numbers below 2^31")
    if size is not None and len(values) != size:
        raise BadRow(f"field `{field}` has {len(values)} entries, but `input_ids` has {size}")
    return np.array(values, np.int32)


def _ids(row: Fields) -> Ids:
    ids = _integers(row, "input_ids")
    masks = {field: _integers(row, field, len(ids)) for field in (*_MASKS, "attention_mask") if field in row}
    if "labels" in row:
        labels = _integers(row, "labels", len(ids))
        if np.any((labels != ids) & (labels != -100)):
            raise BadRow("field `labels` must equal `input_ids` or -100 at each place; do not shift it")
        masks["labels"] = labels != -100
    for field, mask in masks.items():
        if np.any((mask != 0) & (mask != 1)):
            raise BadRow(f"field `{field}` must hold only 0 and 1")
    real = masks.pop("attention_mask", np.ones_like(ids)) == 1
    return Ids(ids[real], np.all(list(masks.values()), axis=0)[real] if masks else None, real)


class Shape(NamedTuple):
    name: str
    required: tuple[str, ...]
    optional: tuple[str, ...]
    read: Callable[[Fields], Example]


_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
_CHAT = ("system", "tools")
TEXT = Shape("text", ("text",), (), lambda row: as_text(row["text"], "text"))
IDS = Shape("token ids", ("input_ids",), ("labels", "attention_mask", *_MASKS), _ids)
PAIR = Shape("preference pairs", ("chosen", "rejected"), ("prompt", *_CHAT), _pair)
SHAPES = [
    Shape(
        "messages",
        ("messages",),
        _CHAT,
        lambda row: _chat(row, [], read_messages(row["messages"], "messages")),
    ),
    Shape("Alpaca", ("instruction", "output"), ("input", "history", *_CHAT), _alpaca),
    *(
        Shape(" and ".join(fields), fields, _CHAT, functools.partial(_exchange, *fields))
        for fields in [("prompt", "completion"), ("question", "answer")]
    ),
    PAIR,
    IDS,
    TEXT,
]
# Other names for a field, used when the row lacks the first.
_ALIASES = {
    "messages": ("conversations", "conversation"),
    "output": ("response",),
    "input": ("context",),
    "completion": ("response",),
    "answer": ("response",),
    "system": ("system_prompt",),
    "tools": ("functions",),
}
FIELDS = list(dict.fromkeys(field for shape in SHAPES for field in shape.required + shape.optional))


def may_be_used(name: str, columns: Mapping[str, str]) -> bool:
    return fold(name) in {*FIELDS, *itertools.chain(*_ALIASES.values()), *map(fold, columns.values())}


def check_columns(columns: Mapping[str, str], extra: list[str]) -> None:
    """Refuse a mapping that fits no row shape. `extra` names the objective's fields, which any may have."""
    known = FIELDS + extra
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
    mapped = {ours: fold(theirs) for ours, theirs in columns}
    extra = tuple(ours for ours in mapped if ours not in FIELDS)  # The objective's fields.
    found = []
    for shape in SHAPES:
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
    return found


def read_row(row: Any, columns: Mapping[str, str], wanted: RowShape) -> tuple[str, Example, Fields, set[str]]:
    """Return the name of the row's shape, its example, the fields used (by our names), and those unused."""
    if isinstance(row, list) and row and isinstance(row[0], dict):
        row = {"messages": row}
    if not isinstance(row, dict):
        raise BadRow(f"a row must be an object with named fields, not {row!r:.60}")
    names = tuple(name for name, value in row.items() if value is not None)
    found = candidates(names, tuple(columns.items()))
    if len(found) > 1:
        found = _narrow(found, row, wanted)
    if len(found) != 1:
        raise BadRow(_ambiguous(list(row), found) if found else no_shape(list(row), names, columns))
    shape, fields = found[0]
    used = {field: row[name] for field, name in fields.items()}
    name = "ShareGPT" if fold(fields.get("messages")) == "conversations" else shape.name
    return name, shape.read(used), used, set(names).difference(fields.values())


def _narrow(found: list[tuple[Shape, dict[str, str]]], row: Fields, wanted: RowShape) -> list[Any]:
    by_shape = dict(found)
    if wanted == "pairs" and PAIR in by_shape:
        return [(PAIR, by_shape[PAIR])]
    if IDS in by_shape:  # Tokenising with `datasets.map` leaves the text beside the ids.
        return [(IDS, by_shape[IDS])]
    if wanted == "lm" and TEXT in by_shape:
        return [(TEXT, by_shape[TEXT])]
    if wanted == "sft":
        return [(shape, fields) for shape, fields in found if shape not in (TEXT, PAIR)] or found
    if TEXT in by_shape and len(found) == 2:  # Published sets often add the whole example, formatted.
        shape, fields = found[0]
        answer, text = row[fields[shape.required[-1]]], row[by_shape[TEXT]["text"]]
        asked = row[fields[shape.required[0]]]
        if all(isinstance(part, str) and part.strip() in str(text) for part in (asked, answer)):
            return found[:1]
    return found


def no_shape(names: list[str], filled: tuple[str, ...], columns: Mapping[str, str]) -> str:
    listed = _listed([name if name in filled else f"{name} (null)" for name in names])
    pairs = ",".join(f"{ours}={theirs}" for ours, theirs in columns.items() if ours in FIELDS)
    mapped = f" with --columns {pairs}" if pairs else ""
    return (
        f"its fields ({listed}) fit no shape{mapped}. {_KNOWN}.\n"
        "If your fields have other names, map them, as in --columns question=A,answer=B or --columns text=C"
    )


def _ambiguous(names: list[str], found: list[tuple[Shape, dict[str, str]]]) -> str:
    choices = [",".join(f"{field}={fields[field]}" for field in shape.required) for shape, fields in found]
    advice = " or ".join(f"--columns {choice}" for choice in choices)
    return f"its fields ({_listed(names)}) fit more than one shape.\nChoose with {advice}"


def _listed(names: list[str]) -> str:
    return ", ".join(f"{name!s:.40}" for name in names[:30]) or "none"
