"""Read what a model is asked from a row in any of training's dialects: its turns, tools and variables."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from edtrainer.data.conversations import controls, dialects, images, shapes
from edtrainer.data.conversations.columns import filled
from edtrainer.data.conversations.dialects import Chat, Fields, Pair
from edtrainer.data.conversations.messages import read_messages
from edtrainer.data.conversations.token_ids import Ids
from edtrainer.data.records import BadRow, Message, SourceRow
from edtrainer.data.values import as_list, as_text, fold, folded, one_or_many

# A row's prompt is in the first of these fields that it has. In RL, as in TRL, `prompt` always wins.
PROMPT_FIELDS = (
    *("messages", "conversations", "prompt", "question", "instruction"),
    *("conversation", "text", "problem", "contents"),
)
RL_PROMPT_FIELDS = (
    *("prompt", "messages", "conversations", "conversation", "contents"),
    *("question", "instruction", "problem", "chosen"),
)
# These hold a whole conversation, which may end with its answer.
_CONVERSATIONS = ("messages", "conversations", "conversation", "contents", "chosen")


class Request(NamedTuple):
    """What a model is asked, before any tokenizer has seen it."""

    turns: list[Message]
    tools: list[dict[str, Any]] | None = None
    # For the chat template, such as `enable_thinking`.
    variables: Mapping[str, Any] = {}
    # Whether the row gave a text, and not turns.
    is_text: bool = False
    # The assistant's turn that was left off its end.
    answer_turn: Message | None = None
    # The row's fields that are no part of it.
    unused: Collection[str] = ()
    # Of a row that is already tokenised, in place of turns.
    ids: list[int] | None = None
    # Where the paths of its images start. With None, no file or URL is opened for it.
    folder: str | None = None

    @property
    def answer(self) -> str | None:
        return self.answer_turn["content"] if self.answer_turn else None

    def earlier_calls(self) -> list[int]:
        """Return the places of its turns that call a tool, but for those that are kept from training."""
        turns = enumerate(self.turns)
        return [at for at, turn in turns if at and "tool_calls" in turn and "excluded_by" not in turn]


def text_request(text: str) -> Request:
    return Request([{"role": "user", "content": text}], is_text=True)


def given_prompts(texts: Sequence[str], option: str, shown: Sequence[str] = ()) -> list[SourceRow]:
    """`shown` are the paths of images that go with each."""
    rows = ({"prompt": text} | ({"image": list(shown)} if shown else {}) for text in texts)
    return [SourceRow(f"{option} {number}", row, 0) for number, row in enumerate(rows, 1)]


def read_request(
    row: Any, columns: Mapping[str, str] = {}, ignored: Collection[str] = (), for_rl: bool = False
) -> Request:
    """Read a text, a list of turns, or a row with or without its answer.

    With `for_rl` the answers will be trained on, so context that the model would not see is refused.
    """
    if not isinstance(row, dict):
        row = {"messages" if isinstance(row, list) else "prompt": row}
    row, columns = filled(row, columns, needs_answer=False)
    fields = _by_our_names(row, columns, ignored)
    order = RL_PROMPT_FIELDS if for_rl else PROMPT_FIELDS
    field = next((name for name in (*columns, *order) if name in order and name in fields), None)
    needs_answers = field is None or _is_read_as_pair(field, fields, for_rl)
    if needs_answers and shapes.candidates(tuple(fields), ()):
        try:
            if request := trained_request(shapes.read_row(fields, {}, "pairs")):
                return request
        except BadRow:
            # A fault in the answers does not spoil a prompt that has a field of its own.
            if field in (None, "chosen"):
                raise
    if field is not None:
        fields[field] = shapes.without_ignored(fields[field], field, ignored)
        return _request_in(field, fields, for_rl)
    if images.image_fields(tuple(fields)):  # The image is the whole prompt.
        return _request_in("prompt", fields | {"prompt": ""}, for_rl)
    advice = "map yours with --columns prompt=NAME" if for_rl else f"give one of {', '.join(order)}"
    raise BadRow(f"it has no `prompt` (found: {', '.join(map(str, row)):.200}); {advice}")


def trained_request(row: shapes.Row) -> Request | None:
    """Return all that comes before a training row's last answer, or None if it has no such thing."""
    example = row.example.chosen if isinstance(row.example, Pair) else row.example
    if isinstance(example, Ids) and len(example.ids):
        return Request([], unused=row.unused, ids=_ids_before_answer(example.documents()[-1]))
    if not (isinstance(example, Chat) and example.trained and example.trained[-1]):
        return None
    *turns, answer = example.messages[: example.trained[-1] + 1]
    is_text = any(isinstance(row.used.get(name), str) for name in ("prompt", "question", "instruction"))
    return Request(turns, example.tools, example.variables, is_text, answer, row.unused)


def _by_our_names(row: Fields, columns: Mapping[str, str], ignored: Collection[str]) -> Fields:
    fields = {name: value for name, value in folded(row).items() if name not in ignored}
    # Rows of text may be mixed in with those that have images.
    columns = {
        ours: theirs
        for ours, theirs in columns.items()
        if ours not in images.MAPPED or fold(theirs) in fields
    }
    if missing := [theirs for theirs in columns.values() if fold(theirs) not in fields]:
        raise BadRow(f"it has no field `{missing[0]}`, which --columns names (found: {', '.join(row):.200})")
    mapped = {ours: fields[fold(theirs)] for ours, theirs in columns.items()}
    taken = set(map(fold, columns.values()))
    return {name: value for name, value in fields.items() if name not in taken} | mapped


def _is_read_as_pair(field: str, fields: Fields, for_rl: bool) -> bool:
    """A pair's prompt may be in its answers. RL looks there only if the row has it nowhere else."""
    if for_rl:
        return field == "chosen" and not _holds_turns(fields["chosen"])
    return "chosen" in fields and "rejected" in fields


def _holds_turns(value: Any) -> bool:
    """Spreadsheets keep turns as JSON text."""
    return isinstance(value, list) or str(value).lstrip().startswith(('[{"', "[{'"))


def _request_in(field: str, others: Fields, for_rl: bool) -> Request:
    """Read the prompt in `field`, and take out of `others` all that goes with it."""
    value = others.pop(field)
    if field in _CONVERSATIONS or (for_rl and field != "instruction" and _holds_turns(value)):
        value = as_list(value, field)
    answer = None
    if field == "instruction":
        turns = dialects.instructed({field: value} | shapes.take(others, "input", "history"))
    elif isinstance(value, list | dict):
        turns, answer = _without_last_answer(one_or_many(value), field, for_rl)
    else:
        turns = text_request(as_text(value, field)).turns
    chat = dialects.unanswered(field, turns, shapes.take(others, "system", "tools"), others)
    turns = images.with_images(chat.messages, images.take_images(others, tuple(others)))
    if for_rl:
        if answer is not None and field not in _CONVERSATIONS:
            raise BadRow(f"field `{field}` ends with an assistant's turn, and answers start from nothing")
        controls.check_context(others)
        if field in ("question", "problem"):
            controls.check_material(others, chat.messages)
    is_text = not isinstance(value, list | dict)
    return Request(turns, chat.tools, chat.variables, is_text, answer, set(others))


def _without_last_answer(given: list[Any], field: str, for_rl: bool) -> tuple[list[Message], Message | None]:
    turns = read_messages(given, field, to_train=False)
    answer = turns.pop() if turns and turns[-1]["role"] == "assistant" else None
    if for_rl:  # This refuses what the other turns' flags and fields would ask of training.
        read_messages(given[:-1] if answer else given, field)
    return turns, answer


def _ids_before_answer(document: Ids) -> list[int]:
    """Return the ids before the last run of targets, or all of them if they hold no prompt."""
    if document.mask is None:
        return document.ids.tolist()
    starts = np.flatnonzero(document.mask[1:] & ~document.mask[:-1]) + 1
    return document.ids[: starts[-1] if len(starts) else None].tolist()
