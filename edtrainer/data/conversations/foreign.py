"""Rows that were written for a hosted service or another trainer. A converter gives each our own fields.

Only a row's own fields are converted here. messages.py and tools.py read every vendor's turns and tools.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from edtrainer.data.conversations.messages import speaker_of
from edtrainer.data.conversations.tools import with_json_schema
from edtrainer.data.conversations.trees import best_thread
from edtrainer.data.records import BadRow
from edtrainer.data.values import as_list, as_object, as_text, fold, folded, is_empty, objects_in

Fields = dict[str, Any]

# Our own field for the answer, by the field that asks.
ANSWER_TO = {"prompt": "completion", "question": "answer", "instruction": "output"}
# ms-swift takes any of the first with any of the second.
_ASKING = (*ANSWER_TO, "query", "problem", "input")
_ANSWERING = (
    *ANSWER_TO.values(),
    "response",
    "solution",
    "target",
    "targets",
    "answers",
    "answer_key",
    "content",
)
# Vertex's, and Axolotl's.
_COUPLES = (
    ("input_text", "output_text"),
    ("article", "summary"),
    ("message_1", "message_2"),
    ("prompt", "generation"),
    ("instruction", "revision"),
)
_WHOLE_EXAMPLES = {"messages", "conversations", "conversation", "contents", "text", "input_ids", "chosen"}


class Dialect(NamedTuple):
    name: str
    required: tuple[str, ...]
    optional: tuple[str, ...]
    # It takes those fields and returns what replaces them, or None if their values are not the dialect's.
    convert: Callable[[Fields], Fields | None]


def _openai_pair(preferred: str, row: Fields) -> Fields:
    request = folded(as_object(row["input"], "input"))
    if "messages" not in request:
        raise BadRow(f"field `input` has no `messages` (found: {', '.join(request):.200})")
    chosen, rejected = (objects_in(row[name]) or row[name] for name in (preferred, f"non_{preferred}"))
    prompt = as_list(request.pop("messages"), "input.messages")
    request.pop("parallel_tool_calls", None)
    return request | {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def _bedrock_pair(row: Fields) -> Fields | None:
    if isinstance(row["messages"], str) and '"candidates"' not in row["messages"]:
        return None
    *prompt, last = objects_in(row["messages"]) or [{}]
    if not isinstance(last, dict) or not last.get("candidates"):
        return None
    candidates = [folded(as_object(each, "candidates")) for each in as_list(last["candidates"], "candidates")]
    answers = {str(each.pop("preferencelabel", None)): {"role": "assistant"} | each for each in candidates}
    if len(candidates) != 2 or answers.keys() != {"preferred", "non-preferred"}:
        raise BadRow(
            "field `candidates` must have the `preferenceLabel`s preferred and non-preferred, once each"
        )
    return {"prompt": prompt, "chosen": [answers["preferred"]], "rejected": [answers["non-preferred"]]}


def _vertex_pair(row: Fields) -> Fields | None:
    completions = [as_object(each, "completions") for each in objects_in(row["completions"])]
    if not completions:
        return None
    answers = {
        each.get("score"): each.get("completion") for each in completions if each.get("score") in (0, 1)
    }
    if not len(completions) == len(answers) == 2:
        raise BadRow("field `completions` must have one `completion` with a `score` of 1, and one with 0")
    chosen, rejected = ([{"role": "model"} | as_object(answers[score], "completion")] for score in (1, 0))
    system = row.get("system_instruction", row.get("systeminstruction"))
    pair = {"prompt": as_list(row["contents"], "contents"), "chosen": chosen, "rejected": rejected}
    return pair | ({"system": system} if system else {})


def _swift_pair(field: str, row: Fields) -> Fields:
    """`rejected_response` replaces all that follows the user's last turn."""
    turns = as_list(row[field], field)
    asked = max((at for at, turn in enumerate(turns) if speaker_of(turn) == "user"), default=-1)
    rejected = objects_in(row["rejected_response"]) or row["rejected_response"]
    return {"prompt": turns[: asked + 1], "chosen": turns[asked + 1 :], "rejected": rejected}


def _swift_pair_of_chats(row: Fields) -> Fields:
    if "rejected_tools" in row and row["rejected_tools"] != row.get("tools"):
        raise BadRow(
            "field `rejected_tools` differs from `tools`, and a pair's sides must share their prompt"
        )
    chosen, rejected = (as_list(row[name], name) for name in ("messages", "rejected_messages"))
    return {"chosen": chosen, "rejected": rejected, "tools": row.get("tools")}


def _swift_pair_of_images(row: Fields) -> Fields:
    """The same answer is right for `images`, and wrong for `rejected_images`."""
    turns = as_list(row["messages"], "messages")
    return {"chosen": turns, "rejected": turns, "rejected_images": row["rejected_images"]}


def _pair_of_texts(chosen: str, row: Fields) -> Fields:
    return {"chosen": row[chosen], "rejected": row["rejected_response"]}


def _swift_document(row: Fields) -> Fields | None:
    match row:
        case {"messages": [{"role": "assistant", "content": str(text), **more}]} if len(row) == 1:
            return None if folded(more) else {"text": text}
    return None


def _ranked_answers(row: Fields) -> Fields | None:
    """As in Axolotl, the pair is the two best."""
    answers = objects_in(row["answers"])
    ranks = [each.get("rank") if isinstance(each, dict) else None for each in answers]
    if len(ranks) < 2 or not all(isinstance(rank, int | float) for rank in ranks):
        return None
    best, second, *_ = sorted(answers, key=lambda each: each["rank"])
    return {"prompt": row["prompt"], "chosen": best.get("answer"), "rejected": second.get("answer")}


def _labelled_chat(row: Fields) -> Fields | None:
    """The prompt of Axolotl's KTO rows may be in `chosen`, or at the start of `completion`."""
    asked, answered = objects_in(row.get("chosen")), objects_in(row["completion"])
    if (
        row.keys() & {"prompt", "rejected"}
        or not answered
        or speaker_of([*asked, *answered][0]) == "assistant"
    ):
        return None
    if asked and speaker_of(asked[-1]) == "assistant":
        asked = asked[:-1]
    if speaker_of(answered[0]) != "assistant":
        asked = []
    return {"messages": asked + answered, "label": row["label"]}


def _multiple_choice(answer: str, row: Fields) -> Fields | None:
    if "answer" in row:
        return None
    return _with_choices(row) | {"output": row[answer]}


def _unanswered_choice(row: Fields) -> Fields | None:
    return _with_choices(row) if row.keys() == {"question", "choices"} else None


def _with_choices(row: Fields) -> Fields:
    choices = "\n".join(f"- {as_text(choice, 'choices')}" for choice in as_list(row["choices"], "choices"))
    return {"instruction": row["question"], "input": choices}


def _reflection(row: Fields) -> Fields:
    """A draft, what is wrong with it and its correction are one answer."""
    return {"output": "\n\n".join(as_text(row[name], name) for name in ("output", "reflection", "corrected"))}


def _xlam(row: Fields) -> Fields | None:
    if not (calls := objects_in(row["answers"])):
        return None
    turns = [{"role": "user", "content": row["query"]}, {"role": "assistant", "tool_calls": calls}]
    return {"messages": turns, "tools": [with_json_schema(tool) for tool in as_list(row["tools"], "tools")]}


def _xlam_prompt(row: Fields) -> Fields | None:
    tools = objects_in(row["tools"])
    converted = [with_json_schema(tool) for tool in tools]
    return None if converted == tools else row | {"tools": converted}


def _open_assistant(row: Fields) -> Fields | None:
    is_tree = isinstance(row["prompt"], dict) and "text" in row["prompt"]
    return {"messages": best_thread(row["prompt"])} if is_tree else None


DIALECTS = [
    *(
        Dialect("OpenAI", ("input", name, f"non_{name}"), (), functools.partial(_openai_pair, name))
        for name in ("preferred_output", "preferred_completion")
    ),
    Dialect("Bedrock", ("messages",), (), _bedrock_pair),
    Dialect("Vertex", ("contents", "completions"), ("system_instruction", "systeminstruction"), _vertex_pair),
    Dialect("ms-swift", ("messages", "rejected_messages"), ("tools", "rejected_tools"), _swift_pair_of_chats),
    *(
        Dialect("ms-swift", (name, "rejected_response"), (), functools.partial(_swift_pair, name))
        for name in ("messages", "conversations")
    ),
    Dialect("ms-swift", ("messages", "rejected_images"), (), _swift_pair_of_images),
    Dialect("ms-swift documents", ("messages",), ("system", "tools"), _swift_document),
    Dialect("xLAM", ("query", "answers", "tools"), (), _xlam),
    Dialect("xLAM", ("query", "tools"), (), _xlam_prompt),
    Dialect("Axolotl", ("prompt", "answers"), (), _ranked_answers),
    Dialect("Axolotl", ("completion", "label"), ("chosen", "prompt", "rejected"), _labelled_chat),
    *(
        Dialect(
            "multiple choice",
            ("question", "choices", name),
            ("answer",),
            functools.partial(_multiple_choice, name),
        )
        for name in ("solution", "explanation")
    ),
    Dialect("multiple choice", ("question", "choices"), (*_ANSWERING, "label"), _unanswered_choice),
    Dialect("reflection", ("output", "reflection", "corrected"), (), _reflection),
    Dialect(
        "OpenAssistant trees, by their best-ranked threads",
        ("prompt", "message_tree_id"),
        (),
        _open_assistant,
    ),
]
# These come last, since their prompt may first need one of our names.
_PAIRS_OF_TEXTS = [
    Dialect("pairs", (name, "rejected_response"), (), functools.partial(_pair_of_texts, name))
    for name in ("chosen_response", "chosen", "response", *ANSWER_TO.values())
]


def _exchange(names: frozenset[str]) -> Dialect | None:
    """Find a question and its answer under other names than ours. If two would do, the user chooses."""
    if names & _WHOLE_EXAMPLES or any(
        ask in names and names & {own, "response"} for ask, own in ANSWER_TO.items()
    ):
        return None
    couples = [couple for couple in _COUPLES if names.issuperset(couple)]
    asking = [name for name in _ASKING if name in names and not (name == "input" and "instruction" in names)]
    couples += [(ask, answer) for ask in asking for answer in _ANSWERING if answer in names]
    if not couples and not names & {*ANSWER_TO, "problem"}:  # A prompt with no answer.
        return next(
            (_renaming(name, None) for name in ("query", "input_text", "input") if name in names), None
        )
    return _renaming(*couples[0]) if len(couples) == 1 else None


def _renaming(asking: str, answering: str | None) -> Dialect:
    def convert(row: Fields) -> Fields | None:
        if not all(isinstance(row[name], str | int | float) for name in required):
            return None
        own = asking if asking in ANSWER_TO else "question"
        if history := row.get("history"):
            own = "instruction"
        answer = row[answering] if answering else None
        return {own: row[asking], ANSWER_TO[own]: answer, "history": history or None}

    required = (asking, answering) if answering else (asking,)
    return Dialect(" and ".join(required), required, ("history",), convert)


@functools.lru_cache(maxsize=1024)
def dialects_for(names: frozenset[str]) -> list[Dialect]:
    """Return those that a row with these folded names may be in."""
    listed = [*DIALECTS, *filter(None, [_exchange(names)]), *_PAIRS_OF_TEXTS]
    return [dialect for dialect in listed if names.issuperset(dialect.required)]


def in_our_fields(row: Fields, hidden: Collection[str] = ()) -> tuple[Fields, str | None]:
    """Return the row, converted if it is in a dialect, and that dialect's name. `hidden` fields stay."""
    fields = {name: value for name, value in folded(row).items() if name not in hidden}
    for dialect in dialects_for(frozenset(fields)):
        taken = {name: fields[name] for name in (*dialect.required, *dialect.optional) if name in fields}
        if any(name.startswith("rejected_") and is_empty(taken[name]) for name in dialect.required):
            continue  # In a table of pairs and other rows, the cell is blank.
        if (converted := dialect.convert(taken)) is not None:
            kept = {name: value for name, value in row.items() if fold(name) not in taken}
            given = {name: value for name, value in converted.items() if value is not None}
            return in_our_fields(kept | given, hidden)[0], dialect.name
    return row, None
