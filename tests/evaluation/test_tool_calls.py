"""What scores and reward models make of reasoning and tool calls. A stand-in writes the answers."""

import datetime
import json
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest

import edtrainer
from edtrainer.config.data import DataOptions
from edtrainer.config.rows import RowSpec
from edtrainer.config.training import TrainOptions
from edtrainer.data.answers.stream import ParsedAnswer
from edtrainer.data.prepare import prepare_training, tokenizer_for
from edtrainer.data.text.prompts import Prompt
from edtrainer.data.text.requests import text_request
from edtrainer.data.text.template import BUILT_IN_TEMPLATES
from edtrainer.data.text.tokenizer import load_tokenizer
from edtrainer.evaluation.built_in_scores import exact_match, tool_call, valid_json
from edtrainer.evaluation.measures import Measures, default_scores
from edtrainer.evaluation.reward_model import RewardModel
from edtrainer.hf.source import ModelSource
from edtrainer.io.errors import UserError
from edtrainer.io.folders import write_files
from edtrainer.sharding.hosts import Hosts
from tests.data.stand_ins import serving
from tests.data.text.chats import TOOLS, template_source
from tests.helpers import mesh_of, records, write_config, write_rows
from tests.objectives.test_reward import write_reward_model

TODAY = datetime.date.today()


def call(name="tide_at", **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def written(made):
    return f"<tool_call>\n{json.dumps(made['function'])}\n</tool_call>"


def tool(parameters):
    return [{"type": "function", "function": {"name": "tide_at", "parameters": parameters}}]


def turn(role, content, *calls):
    return {"role": role, "content": content} | ({"tool_calls": list(calls)} if calls else {})


HULL, CORK = call(port="Hull"), call(port="Cork")
CHAT = [
    *(turn("user", "Hull?"), turn("assistant", "", HULL), turn("tool", "6 m")),
    *(turn("assistant", "And Cork.", CORK), turn("tool", "4 m"), turn("assistant", "Six and four.")),
]


class Evaluation:
    def __init__(self, folder, rows, **given):
        data = write_rows(folder / "rows.jsonl", rows)
        model = str(write_config(folder / "model", vocab_size=272, max_position_embeddings=8192))
        given = {"data": data, "eval_data": data, "tokenizer": "bytes", "chat_template": "chatml"} | given
        self.options = TrainOptions(model=model, out="-", **given)
        self.tokenizer = tokenizer_for(self.options, None)
        _, held_out = prepare_training(self.options, self.tokenizer, 2048, RowSpec())
        self.setting = held_out, RowSpec(), ModelSource.open(model), self.tokenizer, TODAY
        self.rooms = []

    def run(self, reply):
        """`reply` gives the text that the model would write after a prompt's turns, if it had room."""

        def answer(answering, batch_size):
            self.rooms.append(room := answering.decoding.max_new_tokens)
            for prompt in answering.prompts:
                tokens = self.tokenizer.encode(reply(prompt.request.turns))
                text = self.tokenizer.decode(tokens[:room])
                yield SimpleNamespace(
                    text=text, tokens=tokens, finish="stop" if len(tokens) < room else "length"
                )

        self.measures = Measures(self.options, *self.setting)
        return self.measures.run(
            SimpleNamespace(answer=answer, hosts=Hosts(), decoder=SimpleNamespace(mesh=mesh_of()))
        )


@pytest.mark.parametrize(
    ("made", "own", "score"),
    [
        ([call(hour=6.0, port="Hull")], [call(port="Hull", hour=6)], 1),
        ([CORK, HULL], [HULL, CORK], 1),
        ([HULL], [HULL, HULL], 0),
        ([CORK], [HULL], 0),
        ([call("wind_at", port="Hull")], [HULL], 0),
        ([call(port="Hull", more=True)], [call(port="Hull", more=1)], 0),
        ([], [HULL], 0),
        ([call(port=7)], [call(port=7)], 0),
        ([HULL], [], None),
        ([CORK], None, 1),
        ([call(hour=6)], None, 0),
        ([call("moon_at")], None, 0),
    ],
)
def test_a_call_must_fit_its_schema_and_be_the_rows_own(made, own, score):
    reference = None if own is None else ParsedAnswer("Text.", tool_calls=own)
    assert tool_call([ParsedAnswer(tool_calls=made)], [TOOLS], [reference]) == [score]


def test_a_default_or_an_optional_argument_may_be_spelt_out():
    tools = tool({"properties": {"hour": {"default": 0}, "port": {"type": "string", "nullable": True}}})
    made, own = (ParsedAnswer(tool_calls=[each]) for each in (call(hour=0, port=None), call(port=None)))
    assert tool_call([made], [tools], [own]) == [1]


def test_a_malformed_call_spoils_the_sound_one_beside_it():
    answers = [ParsedAnswer(tool_calls=[HULL]), ParsedAnswer("{", tool_calls=[HULL], malformed_calls=["{"])]
    for score in (tool_call, exact_match, valid_json):
        assert score(completions=answers, tools=[TOOLS] * 2, reference=answers[:1] * 2) == [1, 0]


def test_a_faulty_schema_is_not_applied_and_no_reference_in_it_is_fetched():
    class Schemas(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.downloads.append(self.path)
            self.send_error(404)

    answer = ParsedAnswer(tool_calls=[HULL])
    with serving(Schemas) as server:
        for schema in (
            {"$ref": f"{server.url}/a.json"},
            {"$ref": "#"},
            {"type": "dict"},
            {"$schema": 1},
            "a",
        ):
            assert tool_call([answer], [tool(schema)], [answer]) == [1]
    assert server.downloads == []


def test_every_call_of_a_chat_is_scored_and_other_scores_keep_to_its_last_answer(tmp_path):
    def length(completions):
        return [len(each[0]["content"]) for each in completions]

    evaluation = Evaluation(tmp_path, [{"messages": CHAT, "tools": TOOLS}], scores=["tool_call", length])
    measured = evaluation.run(lambda turns: "Ten." if len(turns) == 5 else written(HULL))
    assert [(each.place.partition("line ")[2], each.scores) for each in measured.scored] == [
        ("1, turn 2", {"tool_call": 1, "length": None}),
        ("1, turn 4", {"tool_call": 0, "length": None}),
        ("1", {"tool_call": None, "length": 4}),
    ]
    wrong = measured.scored[1]
    assert (wrong.text, wrong.reference) == (
        'tide_at({"port": "Hull"})',
        'And Cork.\ntide_at({"port": "Cork"})',
    )


def test_tool_chats_are_scored_by_their_calls_with_no_flag(tmp_path):
    evaluation = Evaluation(tmp_path, [{"messages": CHAT, "tools": TOOLS}], scores="tool_call")
    assert default_scores(*evaluation.setting) == ["tool_call"]
    assert len(evaluation.run(lambda turns: "No.").scored) == 2


@pytest.mark.slow
@pytest.mark.usefixtures("one_device")
def test_a_run_that_holds_out_tool_chats_scores_their_calls_and_takes_none_for_a_label(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"messages": CHAT}] * 20)
    model = write_config(tmp_path / "model", vocab_size=272, max_position_embeddings=512)
    given = {
        "init": "random",
        "tokenizer": "bytes",
        "chat_template": "chatml",
        "scoring": {"max_new_tokens": 2},
    }
    edtrainer.train(model=model, data=data, eval_data=data, steps=1, out=tmp_path / "run", **given)
    [line] = records(tmp_path / "run", "eval")
    assert (line["scores/tool_call"], line["scores/tool_call_examples"]) == (0, 40)
    assert "macro_f1" not in line


def test_data_that_tool_call_cannot_judge_is_named(tmp_path):
    with pytest.raises(UserError, match="Give rows that have a turn with `tool_calls`"):
        Evaluation(tmp_path, [{"prompt": "a", "completion": "b"}], scores="tool_call").run(str)
    row = {"messages": [CHAT[0], turn("assistant", "", call(port=7))], "tools": TOOLS}
    evaluation = Evaluation(tmp_path, [row], scores="tool_call")
    evaluation.run(str)
    assert "line 1: 7 is not of type 'string'" in "\n".join(evaluation.measures.describe())


@pytest.mark.parametrize(
    ("own", "reply"),
    [
        (turn("assistant", "", HULL), written(HULL)),
        (turn("assistant", written(HULL)), written(HULL)),
        (turn("assistant", "[1]") | {"reasoning_content": "Hm. " * 20}, f"<think>{'Hm. ' * 20}</think>[1]"),
        (turn("assistant", "<think>\nOne.\n</think>\n\n[1]"), "<think>Two.</think>[1]"),
        (turn("assistant", "One.\n</think>\n\n[1]"), "<think>Two.</think>[1]"),
    ],
    ids=["call", "inline call", "reasoning", "inline reasoning", "unopened reasoning"],
)
def test_a_right_answer_scores_1_and_has_room_at_once(tmp_path, own, reply):
    for scores in (["exact_match"], ["valid_json"]):
        evaluation = Evaluation(tmp_path, [{"messages": [CHAT[0], own], "tools": TOOLS}], scores=scores)
        [scored] = evaluation.run(lambda turns: reply).scored
        assert (scored.scores, len(evaluation.rooms)) == ({scores[0]: 1}, 1)
        assert scored.text == scored.reference


def test_an_answer_that_reasons_at_length_gets_more_room_or_a_warning(tmp_path, capsys):
    rows = [{"prompt": "6 x 7?", "completion": "42"}]
    reply = f"<think>{'It is 42. ' * 50}</think>42"
    [scored] = Evaluation(tmp_path, rows, scores="exact_match").run(lambda turns: reply).scored
    assert (scored.text, scored.raw, scored.scores) == ("42", reply, {"exact_match": 1})
    short = Evaluation(tmp_path, rows, scores="final_number", scoring={"max_new_tokens": 100})
    assert short.run(lambda turns: reply).scored[0].scores == {"final_number": 0}
    assert "reasoning left 1 of 1 answers no room to end within 100 tokens" in capsys.readouterr().err


def read_by_a_reward_model(folder, template, answer):
    tokenizer = load_tokenizer("bytes").with_template({"default": template})
    write_files(write_reward_model(folder, max_position_embeddings=4096), tokenizer.saved_files)
    judge = RewardModel(str(folder), DataOptions.model_construct(), TODAY)
    return tokenizer.decode(judge._tokens(Prompt("", text_request("Hull?"), [1]), answer)).partition("Hull?")[
        2
    ]


def test_a_reward_model_reads_a_turn_in_its_own_template(tmp_path):
    answer = ParsedAnswer("Wait<|e<|eos|>os|>.", "Hm.", [HULL])
    assert read_by_a_reward_model(tmp_path / "a", BUILT_IN_TEMPLATES["chatml"], answer).endswith(
        f"assistant\n<think>\nHm.\n</think>\n\nWait.\n{written(HULL)}<|im_end|>\n"
    )
    assert read_by_a_reward_model(tmp_path / "b", BUILT_IN_TEMPLATES["simple"], answer).endswith(
        'Wait.\ntide_at({"port": "Hull"})<|eos|>\n'
    )


@pytest.mark.reference
@pytest.mark.parametrize("name", ["gptoss", "llama3_1", "mistral_nemo", "mistral_v2"])
def test_a_strict_template_of_a_reward_model_takes_whatever_the_policy_writes(tmp_path, name):
    answers = {
        "Six.": ParsedAnswer("Six.", "Hm."),
        "Cork": ParsedAnswer("Wait.", "Hm.", [HULL, CORK]),
        "Again": ParsedAnswer("<|channel|>final<|message|>Again"),
        "": ParsedAnswer("", "Hm."),
    }
    for at, (kept, answer) in enumerate(answers.items()):
        assert kept in read_by_a_reward_model(tmp_path / str(at), template_source(name), answer)
