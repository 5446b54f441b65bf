"""Rows that were written for another service or trainer give the ids of the same rows in OpenAI's form."""

import csv
import datetime
import json
import random

import pandas as pd
import pytest

from edtrainer import UserError
from edtrainer.data.conversations.tools import with_json_schema
from edtrainer.data.text.prompts import PromptEncoder
from edtrainer.data.text.requests import read_request
from edtrainer.data.text.tokenizer import load_tokenizer
from tests.data.helpers import CHATML, EOS, examples, prepare, turns, write_jsonl


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(role, *given):
    return {"role": role, "parts": list(given)}


def node(role, text, *replies, **more):
    return {"role": role, "text": text, "replies": list(replies), **more}


SYSTEM, ASK, GOOD, BAD = (
    turn("system", "S"),
    turn("user", "Q"),
    turn("assistant", "A"),
    turn("assistant", "B"),
)
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer", "description": "N"}}, "required": ["n"]}
CAPITALS = json.loads(json.dumps(SCHEMA).replace("object", "OBJECT").replace("integer", "INTEGER"))
NAMED = {"name": "add", "description": "Adds"}
TOOLS = [{"type": "function", "function": NAMED | {"parameters": SCHEMA}}]
CALL, OTHER = ({"name": "add", "arguments": {"n": n}} for n in (1, 2))
CALLING = turn("assistant", "", tool_calls=[{"type": "function", "function": CALL}])
RESULT = '{"sum": 2}'

# Each example in OpenAI's or TRL's form, and then as others write it.
EQUIVALENTS = {
    "answer": [
        {"messages": [ASK, GOOD]},
        {"messages": [turn("user", [{"text": "Q"}, {"cachePoint": {}}]), turn("assistant", [{"text": "A"}])]},
        {"messages": [ASK, turn("assistant", [{"type": "text", "content": "A"}])], "rejected_response": ""},
        {"conversation": [{"human": "Q", "assistant": "A"}]},
        {"conversations": [{"role": "human", "value": "Q"}, {"role": "model", "value": "A"}]},
        {"query": "Q", "response": "A"},
        {"problem": "Q", "solution": "A"},
        {"input": "Q", "output": "A"},
        {"input_text": "Q", "output_text": "A"},
        {"INSTRUCTION": "Q", "RESPONSE": "A"},
        {"article": "Q", "summary": "A"},
        {"message_1": "Q", "message_2": "A"},
        {"prompt": "Q", "generation": "A"},
        {"instruction": "Q", "revision": "A"},
        {"instruction": "Q", "completion": "A", "label": True},
        {"chosen": [ASK], "completion": [GOOD], "label": True},
        {"completion": [ASK, GOOD], "label": True},
    ],
    "history": [
        {"messages": [SYSTEM, *turns("q", "a"), ASK, GOOD]},
        {"system": "S", "query": "Q", "response": "A", "history": [["q", "a"]]},
        {"system": [{"type": "text", "text": "S"}], "messages": [*turns("q", "a"), ASK, GOOD]},
        {"schemaVersion": "2024", "system": [{"text": "S"}], "messages": [*turns("q", "a"), ASK, GOOD]},
    ],
    "choice": [
        {"messages": turns("Q\n\n- x\n- y", "A")},
        {"question": "Q", "choices": ["x", "y"], "solution": "A", "explanation": "E"},
    ],
    "reflection": [
        {"messages": turns("Q", "B\n\nR\n\nA")},
        {"instruction": "Q", "output": "B", "reflection": "R", "corrected": "A"},
    ],
    "tree": [
        {"messages": turns("q", "a", "Q", "A")},
        {
            "message_tree_id": "t",
            "prompt": node(
                "prompter",
                "q",
                node("assistant", "gone", rank=0, deleted=True),
                node("assistant", "worse", rank=2),
                node(
                    "assistant",
                    "a",
                    node("prompter", "?"),
                    node("prompter", "Q", node("assistant", "A")),
                    rank=1,
                ),
            ),
        },
    ],
    "calls": [
        {"messages": [ASK, turn("assistant", "", tool_calls=[CALL, OTHER])], "tools": TOOLS},
        {"messages": [ASK, *(turn("tool_call", json.dumps(each)) for each in (CALL, OTHER))], "tools": TOOLS},
        {
            "query": "Q",
            "answers": json.dumps([CALL, OTHER]),
            "tools": json.dumps([NAMED | {"parameters": {"n": {"description": "N", "type": "int"}}}]),
        },
    ],
    "result": [
        {"messages": [ASK, CALLING | {"content": "T"}, turn("tool", RESULT), GOOD], "tools": TOOLS},
        {
            "messages": [
                ASK,
                turn("assistant", "T"),
                turn("tool_call", json.dumps(CALL)),
                turn("tool_response", RESULT),
                GOOD,
            ],
            "tools": json.dumps([NAMED | {"parameters": json.dumps(SCHEMA)}]),
        },
        {
            "messages": [
                ASK,
                turn(
                    "assistant",
                    [{"text": "T"}, {"type": "tool_use", "id": "1", "name": "add", "input": {"n": 1}}],
                ),
                turn("user", [{"type": "tool_result", "tool_use_id": "1", "content": RESULT}]),
                GOOD,
            ],
            "tools": [NAMED | {"input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}],
        },
        {
            "messages": [
                ASK,
                turn(
                    "assistant",
                    [{"text": "T"}, {"toolUse": {"toolUseId": "1", "name": "add", "input": {"n": 1}}}],
                ),
                turn("user", [{"toolResult": {"toolUseId": "1", "content": [{"json": {"sum": 2}}]}}]),
                GOOD,
            ],
            "toolConfig": {"tools": [{"toolSpec": NAMED | {"inputSchema": {"json": SCHEMA}}}]},
        },
        {
            "contents": [
                parts("user", {"text": "Q"}),
                parts("model", {"text": "T"}, {"functionCall": {"name": "add", "args": {"n": 1}}}),
                parts("user", {"functionResponse": {"name": "add", "response": {"sum": 2}}}),
                parts("model", {"text": "A"}),
            ],
            "tools": [{"functionDeclarations": [NAMED | {"parameters": CAPITALS}]}],
        },
    ],
    "pair": [
        {"prompt": [SYSTEM, ASK], "chosen": [GOOD], "rejected": [BAD]},
        {"input": {"messages": [SYSTEM, ASK]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        {"messages": [SYSTEM, ASK, GOOD], "rejected_response": "B"},
        {"messages": [SYSTEM, ASK, GOOD], "rejected_messages": [SYSTEM, ASK, BAD]},
        {"system": "S", "query": "Q", "response": "A", "rejected_response": "B"},
        {"system": "S", "instruction": "Q", "chosen_response": "A", "rejected_response": "B"},
        {
            "system": "S",
            "prompt": "Q",
            "answers": [{"answer": text, "rank": n} for n, text in [(3, "C"), (1, "A"), (2, "B")]],
        },
        {
            "system": [{"text": "S"}],
            "messages": [
                ASK,
                {
                    "role": "assistant",
                    "candidates": [
                        {"content": [{"text": "B"}], "preferenceLabel": "non-preferred"},
                        {"content": [{"text": "A"}], "preferenceLabel": "preferred"},
                    ],
                },
            ],
        },
        {
            "system_instruction": {"parts": [{"text": "S"}]},
            "contents": [parts("user", {"text": "Q"})],
            "completions": [
                {"score": n, "completion": parts("model", {"text": text})} for n, text in enumerate("BA")
            ],
        },
    ],
    "pair with tools": [
        {"prompt": [ASK], "chosen": [CALLING], "rejected": [BAD], "tools": TOOLS},
        {
            "input": {"messages": [ASK], "tools": TOOLS, "parallel_tool_calls": True},
            "preferred_output": [CALLING],
            "non_preferred_output": [BAD],
        },
        {"messages": [ASK, turn("tool_call", json.dumps(CALL))], "rejected_response": [BAD], "tools": TOOLS},
    ],
}
CASES = [
    pytest.param(row, rows[0], id=f"{name}-{number}")
    for name, rows in EQUIVALENTS.items()
    for number, row in enumerate(rows[1:], 1)
]


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    (path := tmp_path_factory.mktemp("template") / "chatml.jinja").write_text(CHATML)
    return path


@pytest.mark.parametrize(("row", "plain"), CASES)
def test_equivalent_rows_train_and_ask_in_the_same_ids(template, row, plain):
    assert examples([row], chat_template=template) == examples([plain], chat_template=template)
    encoder = PromptEncoder(load_tokenizer("bytes").with_template({"default": CHATML}), datetime.date.today())
    for for_rl in (False, True):
        asked, expected = (encoder.encode("row", read_request(each, for_rl=for_rl)) for each in (row, plain))
        assert asked.tokens == expected.tokens


@pytest.mark.parametrize(
    ("name", "number"), [("answer", 5), ("calls", 2), ("pair", 1), ("pair", 2), ("pair", 5)]
)
def test_a_table_may_be_in_a_dialect(template, tmp_path, name, number):
    row = EQUIVALENTS[name][number]
    pd.DataFrame([row]).to_parquet(tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", newline="") as file:
        cells = [value if isinstance(value, str) else json.dumps(value) for value in row.values()]
        csv.writer(file).writerows([row, cells])
    for path in (tmp_path / "a.parquet", tmp_path / "a.csv"):
        assert examples(path, chat_template=template) == examples([row], chat_template=template)


def test_the_options_come_before_a_dialect():
    [swift, answer] = EQUIVALENTS["pair"][2], examples([{"messages": [SYSTEM, ASK, GOOD]}])
    assert examples([swift], ignore_fields="rejected_response") == answer
    assert examples([swift], columns="completion=chosen") == answer
    row = {"system": "S", "query": "A", "response": "Q"}
    assert examples([row], columns="question=response,answer=query") == answer
    with pytest.raises(UserError, match=r"\(problem, solution, answer\) fit no shape"):
        examples([{"problem": "Q", "solution": "Since...", "answer": "A"}])


def test_a_lone_turn_of_the_assistant_is_a_document():
    assert examples([{"messages": [GOOD]}]) == examples([{"text": "A"}])


def test_segments_are_joined_as_they_are_and_marked_as_they_say():
    segments = [
        {"label": label, "text": text} for label, text in [(False, "ab"), (True, "c<|eos|>"), (False, "d")]
    ]
    assert examples([{"segments": segments}]) == [
        {"input_ids": [*b"abc", EOS, *b"d"], "loss_mask": [0, 0, 1, 1, 0]}
    ]
    assert examples([{"segments": segments, "text": "T"}]) == examples([{"text": "T"}])


def test_a_prompt_alone_is_read_in_its_dialect():
    row = EQUIVALENTS["calls"][2]
    alone = read_request({"query": row["query"], "tools": row["tools"]})
    assert (alone.turns, alone.tools) == ([ASK], TOOLS)


def test_xlams_types_become_a_schema():
    listed = {
        "a": {"type": "List[float]"},
        "b": {"type": "str, optional"},
        "c": {"type": "Union[int, str]", "default": 1},
    }
    properties = {
        "a": {"type": "array", "items": {"type": "number"}},
        "b": {"type": "string"},
        "c": {"default": 1},
    }
    schema = {"type": "object", "properties": properties, "required": ["a"]}
    assert with_json_schema({"parameters": listed}) == {"parameters": schema}
    assert with_json_schema({"parameters": schema}) == {"parameters": schema}


def flat_messages():
    tree = [
        ("1", None, "q", None),
        ("2", "1", "worse", 1),
        ("3", "1", "a", 0),
        ("4", "3", "Q", None),
        ("5", "4", "A", 0),
    ]
    return [
        {"message_id": own, "parent_id": parent, "text": text, "rank": rank, "deleted": False}
        | {"role": "prompter" if text in "qQ" else "assistant"}
        for own, parent, text, rank in tree
    ]


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet"])
def test_messages_that_span_rows_are_joined_in_any_order(tmp_path, form):
    rows, path = flat_messages(), tmp_path / f"a.{form}"
    random.Random(form).shuffle(rows)
    if form == "jsonl":
        write_jsonl(path, rows)
    else:
        getattr(pd.DataFrame(rows), f"to_{form}")(path, index=False)
    assert examples(path) == examples(EQUIVALENTS["tree"][:1])
    assert sum(prepare(path)[0].accounts[0].skipped_rows.values()) == 1
    assert len(examples(path, columns="text=text")) == len(rows)


def test_a_message_that_cannot_be_joined_is_a_bad_row():
    with pytest.raises(UserError, match="line 2: it is one message of a tree"):
        examples([{"text": "T"}, *flat_messages()])
    with pytest.raises(UserError, match="line 1: it is one message of a tree"):
        examples(flat_messages()[1:])


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("dialog", turns("q", "a"), "holds turns.*--columns messages=dialog"),
        ("apis", TOOLS, "holds tools.*--columns tools=apis"),
        ("rejected_answer", "B", "holds a rejected answer"),
        ("rejected", "B", "holds a rejected answer"),
    ],
)
def test_an_unknown_field_that_holds_part_of_an_example_is_refused(tmp_path, form, name, value, cause):
    row, path = {"prompt": "Q", "completion": "A", name: value}, tmp_path / f"a.{form}"
    if form == "jsonl":
        write_jsonl(path, [row])
    else:
        pd.DataFrame([row]).to_parquet(path)
    with pytest.raises(UserError, match=f"(?s)`{name}` {cause}.*--ignore-fields {name}"):
        examples(path)
    assert len(examples(path, ignore_fields=name)) == 1


def test_a_copy_of_the_example_is_only_unused():
    row = {"prompt": "Q", "completion": "A", "dialog": turns("Q", "A"), "cast": [{"role": "Hamlet"}]}
    assert prepare([row])[0].accounts[0].unused_fields == ["cast", "dialog"]


def test_a_new_multiple_choice_question_is_asked_with_its_choices():
    assert read_request({"question": "Q", "choices": ["x", "y"]}).turns == [turn("user", "Q\n\n- x\n- y")]
