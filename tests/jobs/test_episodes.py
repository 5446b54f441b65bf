"""`generate` and `chat` with tools. tests/rl/test_agents.py has `train` and `eval`."""

import io
import itertools
import json
import sys

import pytest

import edtrainer
from edtrainer import UserError
from edtrainer.cli.main import main
from edtrainer.inference.run_reading import RunReading
from tests.helpers import write_rows
from tests.inference.agents.players import CODE, call, write_caller

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_caller(
        tmp_path_factory.mktemp("model"), [call("add", n=n) for n in range(124)], weights=True
    )


def added(turns):
    return [each["function"]["arguments"]["n"] for turn in turns for each in turn.get("tool_calls", ())]


def test_generate_keeps_the_best_episodes_as_chats_that_train(model, tmp_path):
    seen = []

    def total(completions, start, environments, **columns):
        for turns, first, counter in zip(completions, start, environments, strict=True):
            if not turns[-1].get("tool_calls"):
                seen.append((first, counter.total))
        return [0.0] * len(start)

    rows = [{"prompt": [{"role": "user", "content": "Add."}], "start": start} for start in (1, 2, -(10**6))]
    out = tmp_path / "best.jsonl"
    asked = {"model": model, "environment": f"{CODE}:Counter", "max_new_tokens": 200, "rewards": total}
    asked |= {"prompt_file": write_rows(tmp_path / "tasks.jsonl", rows), "out": str(out)}
    edtrainer.generate(**asked)

    chats = [json.loads(line) for line in out.read_text().splitlines()]
    assert len(seen) > 12 and len(chats) == 2  # The third has no reward above 0.
    for start, chat in zip((1, 2), chats, strict=True):
        best = max(reached for first, reached in seen if first == start)
        assert start + sum(added(chat["messages"])) == best > start
        assert chat["messages"][-2] == {"role": "tool", "name": "add", "content": str(best)}
        assert chat["tools"][0]["function"]["name"] == "add"
    written = out.read_bytes()
    edtrainer.generate(**asked)
    assert out.read_bytes() == written
    assert edtrainer.plan(model=model, data=out, out=str(tmp_path / "plan.yaml")).steps > 0


def test_a_file_is_not_resumed_with_other_arguments_of_a_reward(model, tmp_path):
    tasks = write_rows(tmp_path / "tasks.jsonl", [{"prompt": [{"role": "user", "content": "Add."}]}])
    asked = {"model": model, "prompt_file": tasks, "max_new_tokens": 4, "out": str(tmp_path / "best.jsonl")}
    edtrainer.generate(**asked, rewards=f"{CODE}:weighted(1, role='assistant')")
    with pytest.raises(UserError, match="the reward weighted"):
        edtrainer.generate(**asked, rewards=f"{CODE}:weighted(-1, role='assistant')")


def test_episodes_take_the_prompt_files_that_answers_take(model, tmp_path, monkeypatch):
    def prompts(name, text):
        (tmp_path / name).write_text(text)
        given = {"prompt_file": tmp_path / name, "max_new_tokens": 2, "rewards": "stops", "best_of": 2}
        return [each.prompt for each in edtrainer.generate(model=model, **given).completions]

    assert prompts("lines.txt", "Go, now\n\nStay, now\n") == ["Go, now", "Stay, now"]
    with pytest.raises(UserError, match=r"line 2: it has 3 cells.*\nFix the row, or remove it"):
        prompts("ragged.csv", "id,prompt\n1,Go, now\n")
    run = RunReading([{"prompt template": "Do {{ job }}", "completion": "label"}])
    monkeypatch.setattr(RunReading, "of", lambda model: run)
    assert prompts("jobs.csv", "text,job\nno,this\nno,that\n") == ["Do this", "Do that"]


def test_an_environments_columns_are_named_and_a_task_with_no_text_is_refused(model, tmp_path, capsys):
    (table := tmp_path / "tasks.csv").write_text("```csv\nsep=,\n# Source: mine\nlength\n0\n```\n")
    with pytest.raises(edtrainer.RunFailed, match="its reset returned no text, and the row has no prompt"):
        edtrainer.generate(model=model, prompt_file=table, environment=f"{CODE}:Wordy")
    assert "reset gets `length`, `prompt`; the prompt of 1 row is empty" in capsys.readouterr().err


def test_a_conversation_keeps_its_environment_until_it_starts_anew(model, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Go\n" * 7 + b"/new\n" + b"Go\n" * 7)))
    flags = ["--environment", f"{CODE}:Counter", "--temperature", "1", "--json"]
    assert main(["chat", "--model", str(model), *flags]) == 0
    answers = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert sum(bool(added(answer["messages"])) for answer in answers[:7]) > 1
    assert all(answer["cached_tokens"] <= answer["prompt_tokens"] for answer in answers)
    for conversation in answers[:7], answers[7:]:
        turns = [turn for answer in conversation for turn in answer["messages"]]
        results = [int(turn["content"]) for turn in turns if turn["role"] == "tool"]
        assert results == list(itertools.accumulate(added(turns)))[: len(results)] != []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"best_of": 2}, "choose by a reward, and there is none"),
        ({"rewards": "stops", "out": "best.csv"}, "Give a .jsonl file"),
        ({"rewards": "stops", "temperature": 0}, "all 8 answers to a prompt are one"),
        ({"rewards": "stops", "choices": ["a", "b"]}, "do not go with choices"),
    ],
)
def test_what_cannot_choose_an_episode_is_refused(model, options, message):
    with pytest.raises(UserError, match=message):
        edtrainer.generate(model=model, prompt="Go", **options)
