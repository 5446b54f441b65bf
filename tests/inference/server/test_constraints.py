"""A request's grammar takes the calls that a template writes, in any family's format, and no others."""

import datetime
import json

import pytest

from edtrainer.data.answers.parser import AnswerParser
from edtrainer.data.text.prompts import PromptEncoder
from edtrainer.data.text.requests import read_request
from edtrainer.data.text.tokenizer import load_tokenizer
from edtrainer.inference.server.bodies import ChatBody
from edtrainer.inference.server.constraints import Constraints
from edtrainer.inference.server.errors import ApiError
from tests.data.text.chats import TOOLS, encode, template_source, tokenizer_of, trained_turns

ASKING = [{"role": "user", "content": "When?"}]
STRICT = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
TIDE = {"type": "function", "function": {"name": "tide_at"}}
OF_TRL = ["qwen2_5", "qwen3", "qwen3_6", "llama3_1", "gptoss", "glm4moe"]


@pytest.fixture(
    scope="module",
    params=["chatml", "spelt out", *(pytest.param(name, marks=pytest.mark.reference) for name in OF_TRL)],
)
def tokenizer(request):
    if request.param != "spelt out":
        return tokenizer_of(request.param)
    # As in SmolLM2, only the markers of turns are tokens.
    markers = ["<|im_start|>", "<|im_end|>"]
    bare = load_tokenizer("bytes").with_template({"default": template_source("chatml")})
    return bare.with_tokens(markers, special=markers)


def calling(name="tide_at", **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def allows(tokenizer, turn, **fields):
    """Whether the model may write this turn in the tokens that it would be trained on."""
    if "think" not in tokenizer.templates["default"]:
        turn = turn | {"reasoning_content": None}
    [(_, answer)] = trained_turns(encode(tokenizer, {"messages": [*ASKING, turn], "tools": TOOLS}))
    body = ChatBody.read(json.dumps({"messages": ASKING, "tools": TOOLS} | fields).encode())
    request = read_request({"messages": ASKING, "tools": TOOLS})
    prompt = PromptEncoder(tokenizer, datetime.date.today()).encode("", request)
    constraint = (
        Constraints(tokenizer, AnswerParser(tokenizer), answer[-1:]).grammar(body, prompt).constraint()
    )
    for token in answer:
        if not constraint.allowed()[token] or constraint.error:
            return False
        constraint.add(token)
    return True


def test_tool_choice_allows_the_calls_that_it_names(tokenizer):
    call = calling(port="Hull", hour=7)
    assert allows(tokenizer, call, tool_choice=TIDE)
    assert allows(tokenizer, call | {"reasoning_content": "Hm, 1 < 2."}, tool_choice=TIDE)
    assert allows(tokenizer, calling("wind_at", port="Hull"), tool_choice="required")
    assert not allows(tokenizer, calling("wind_at", port="Hull"), tool_choice=TIDE)
    assert not allows(tokenizer, {"role": "assistant", "content": "At noon."}, tool_choice="required")


def test_a_strict_tool_is_held_to_its_schema_or_refused_by_name(tokenizer):
    try:
        assert allows(tokenizer, calling(port="Hull"), tools=STRICT)
    except ApiError as error:
        assert (
            error.param == "tools.function.strict" and "<tool_call>\\n{" not in tokenizer.templates["default"]
        )
        return
    assert allows(
        tokenizer, calling(port="Hull") | {"content": "Wait.", "reasoning_content": "Hm."}, tools=STRICT
    )
    assert allows(tokenizer, {"role": "assistant", "content": "If 1 < 2, at noon."}, tools=STRICT)
    assert not allows(tokenizer, calling(port=7), tools=STRICT)
    assert not allows(
        tokenizer, calling(port=7) | {"content": "Wait.", "reasoning_content": "Hm."}, tools=STRICT
    )
