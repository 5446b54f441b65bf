"""Whole runs in which the model calls tools. Its vocabulary has whole calls, so random weights make them."""

import asyncio
import json

import numpy as np
import psutil
import pytest
import yaml
from transformers.utils import get_json_schema

import edtrainer
from edtrainer import RunFailed, UserError
from tests.exhaustive import exhaustive
from tests.helpers import records, write_rows
from tests.inference.agents.players import BARE_RESULTS, CODE, call, write_caller
from tests.inference.agents.tools import toss
from tests.models.families import FAMILIES
from tests.processes import ended, hosts_running

pytestmark = pytest.mark.usefixtures("one_device")
ROWS = [{"prompt": [{"role": "user", "content": text}]} for text in ("Go", "Look", "Why?", "On and on")]


def options_for(folder, **settings):
    return {
        "model": str(write_caller(folder / "model", weights=True, **settings)),
        "data": str(write_rows(folder / "tasks.jsonl", ROWS)),
        "tools": [f"{CODE}:look"],
        "rewards": [f"{CODE}:parity"],
        "seq_len": 128,
        "micro_batch_size": 1,
        "rl": {"prompts": 4, "group_size": 4, "max_new_tokens": 96},
        "optimizer": {"lr": 0.003, "schedule": "constant"},
    }


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    return options_for(tmp_path_factory.mktemp("task"))


def steps_of(run, *names):
    return [[line[name] for name in ("step", "reward", "length", "calls", *names)] for line in records(run)]


def tool_processes():
    children = psutil.Process().children(recursive=True)
    return {each.pid for each in children if "edtrainer.inference.agents.fork_server" in each.cmdline()}


@pytest.mark.slow
def test_a_run_logs_its_calls_shows_its_episodes_and_is_measured_with_its_tools(options, tmp_path, capsys):
    others = tool_processes()
    rewards = [*options["rewards"], f"{CODE}:weighted(2)", f"{CODE}:weighted(1, role='assistant')"]
    given = options | {"rewards": rewards, "scoring": {"max_new_tokens": 96}}
    edtrainer.train(**given, eval_data=options["data"], steps=2, out=tmp_path)
    assert tool_processes() <= others

    for line in records(tmp_path):
        assert line["turns"] == line["rewards/weighted_2"] > 1.2 and line["sampler_gap"] < 1e-5
        assert line["calls"] >= line["rewards/weighted"] / 2 > 0.5 and line["tool_s"] > 0
        assert line["calls"] > line["failed_calls"] >= line["malformed_calls"]
    assert "  | look({" in (said := capsys.readouterr().err) and "  | -> " in said
    page = (tmp_path / "report.html").read_text()
    assert "Tool calls in an episode" in page and "-&gt; " in page

    with pytest.raises(UserError, match=f"pass --tools {CODE}:look"):
        edtrainer.evaluate(model=tmp_path, scores=rewards)
    out = tmp_path / "episodes.jsonl"
    found = edtrainer.evaluate(model=tmp_path, tools=options["tools"], scores=rewards, out=str(out))
    logged = records(tmp_path, "eval")[-1]
    for name in ("scores/parity", "scores/weighted", "scores/weighted_2"):
        assert found.metrics[name] == logged[name]
    assert ["episode" in json.loads(line) for line in out.read_text().splitlines()] == [True] * 4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma2", "qwen3_next"], ids=["windowed", "recurrent"])
def test_the_sampler_and_the_trainer_agree_across_turns(family, tmp_path):
    """The first test has plain attention."""
    edtrainer.train(**options_for(tmp_path, **FAMILIES[family]), steps=1, out=tmp_path / "run")
    [line] = records(tmp_path / "run")
    assert line["turns"] > 1.2 and line["sampler_gap"] < 1e-5


@pytest.mark.slow
def test_a_groups_prompt_is_computed_once_with_the_same_gradients(options, tmp_path):
    rows = [{"prompt": [{"role": "user", "content": letter * 200}]} for letter in "abcd"]
    given = options | {"data": write_rows(tmp_path / "long.jsonl", rows), "seq_len": 320, "steps": 1}
    del given["micro_batch_size"]
    lines = []
    for shares in (True, False):
        edtrainer.train(**given, share_prefixes=shares, out=tmp_path / str(shares))
        lines += records(tmp_path / str(shares))
    shared, plain = lines
    assert shared["grad_norm"] == pytest.approx(plain["grad_norm"], rel=1e-4) and shared["sampler_gap"] < 1e-5
    assert shared["computed_tokens"] < plain["tokens"] / 2


@pytest.mark.slow
def test_a_tiny_model_learns_to_say_how_the_coin_that_it_tossed_fell(tmp_path):
    """SFT shows a call, and an answer that ignores its result. That is right half of the time."""
    tossing = {"role": "assistant", "content": "", "tool_calls": [{"name": "toss", "arguments": {"n": 0}}]}
    chats = [
        [
            *ROWS[0]["prompt"],
            tossing,
            {"role": "tool", "content": coin},
            {"role": "assistant", "content": said},
        ]
        for coin in "01"
        for said in "HT"
    ]
    rows = [{"messages": chat, "tools": [get_json_schema(toss)]} for chat in chats]
    model = write_caller(tmp_path / "model", [call("toss", n=0)], template=BARE_RESULTS)
    taught = edtrainer.train(
        model=model,
        init="random",
        data=write_rows(tmp_path / "chats.jsonl", rows),
        seq_len=64,
        batch_size=1,
        optimizer={"lr": 0.01},
        steps=60,
        out=tmp_path / "sft",
    )
    edtrainer.train(
        model=taught.model,
        data=write_rows(tmp_path / "tasks.jsonl", ROWS[:1]),
        tools=f"{CODE}:toss",
        rewards=f"{CODE}:reported",
        seq_len=64,
        rl={"prompts": 1, "group_size": 32, "max_new_tokens": 6},
        optimizer={"lr": 0.003, "schedule": "constant"},
        steps=45,
        out=tmp_path / "run",
    )
    rewards = [line["reward"] for line in records(tmp_path / "run")]
    assert np.mean(rewards[:2]) < 0.65 and np.mean(rewards[-5:]) > 0.9


@pytest.mark.slow
@exhaustive
def test_a_resume_is_exact_and_slow_tools_or_two_hosts_draw_the_same_episodes(options, tmp_path):
    class Stop:
        def on_step(self, record, control):
            control.stop()

    (config := tmp_path / "run.yaml").write_text(yaml.safe_dump(options | {"steps": 2}))
    whole = edtrainer.train(config, out=tmp_path / "whole").out
    edtrainer.train(config, callbacks=[Stop()], out=tmp_path / "resumed")
    resumed = edtrainer.train(config, out=tmp_path / "resumed").out
    assert [line["step"] for line in records(resumed, "launch")] == [0, 1]
    assert steps_of(resumed, "loss", "batch_id") == steps_of(whole, "loss", "batch_id")
    files = [(run / "model" / "model.safetensors").read_bytes() for run in (resumed, whole)]
    assert files[0] == files[1]

    command = ["train", "--config", config, "--out", tmp_path / "two"]
    with hosts_running(command, command, SLOW_TOOLS="1") as hosts:
        ended(hosts, 0)
    assert min(line["tool_s"] for line in records(tmp_path / "two")) > 2
    assert steps_of(tmp_path / "two", "entropy") == pytest.approx(
        np.array(steps_of(whole, "entropy")), rel=1e-5
    )


@pytest.mark.slow
@exhaustive
def test_with_slow_tools_that_are_waited_for_a_resume_on_two_hosts_is_exact(options, tmp_path):
    given = options | {"steps": 2, "dtype": "bfloat16", "wait_for_tools": True}
    (config := tmp_path / "run.yaml").write_text(yaml.safe_dump(given))
    (tmp_path / "stop.py").write_text("class Stop:\n  def on_step(self, record, control): control.stop()\n")

    def train(out, *flags, **variables):
        command = ["train", "--config", config, "--out", tmp_path / out, *flags]
        with hosts_running(command, command, **variables) as hosts:
            ended(hosts, 0)

    train("whole")
    train("resumed", "--callbacks", f"{tmp_path}/stop.py:Stop", SLOW_TOOLS="1")
    train("resumed", SLOW_TOOLS="1")
    runs = whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    assert [line["step"] for line in records(resumed, "launch")] == [0, 1]
    assert min(line["tool_s"] for line in records(resumed)) > 2
    assert steps_of(resumed, "loss", "batch_id") == steps_of(whole, "loss", "batch_id")
    assert len({(run / "model" / "model.safetensors").read_bytes() for run in runs}) == 1


def test_tools_that_always_fail_are_found_before_the_first_step(options, tmp_path):
    with pytest.raises(UserError, match=r"Before the first step, all \d+ calls .*the database is down"):
        edtrainer.train(**options | {"tools": f"{CODE}:broken"}, steps=2, out=tmp_path)
    assert records(tmp_path) == []


def test_an_environment_that_never_starts_ends_the_run(options, tmp_path):
    data = write_rows(tmp_path / "tasks.jsonl", [{"start": "fail"}])
    given = {"data": data, "tools": None, "rewards": None, "environment": f"{CODE}:Counter"}
    with pytest.raises(RunFailed, match=r"(?s)in every episode, the environment failed.*no board"):
        edtrainer.train(**options | given, steps=2, out=tmp_path / "run")


@pytest.mark.slow
@exhaustive
def test_held_out_episodes_have_the_room_that_seq_len_gave_the_first_observation(tmp_path):
    model = write_caller(tmp_path / "model", weights=True)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 4096}))
    data = write_rows(tmp_path / "tasks.jsonl", [{"length": 2100}])
    given = {"environment": f"{CODE}:Wordy", "out": tmp_path / "run"}
    rl = {"prompts": 1, "group_size": 2, "max_new_tokens": 8}
    edtrainer.train(model=model, data=data, eval_data=data, seq_len=2304, rl=rl, steps=1, **given)
    assert records(tmp_path / "run", "eval")[-1].get("scores/Wordy") == 1
    found = edtrainer.evaluate(model=tmp_path / "run", environment=given["environment"])
    assert found.metrics.get("scores/Wordy") == 1


def test_from_python_an_environment_makes_its_own_tasks_and_async_rewards_run_together(options, tmp_path):
    class Game:
        def reset(self, **row):
            self.looks = 0
            return "Play"

        async def look(self, n: int) -> int:
            """Look.

            Args:
                n: Any number.
            """
            self.looks += 1
            return self.looks

        def get_reward(self):
            return self.looks

    waiting = []

    async def looks(prompts, environments, **columns):
        assert {turns[-1]["content"] for turns in prompts} == {"Play"}
        waiting.append(len(prompts))
        while len(waiting) < 4:  # Each group has a call of its own.
            await asyncio.sleep(0.01)
        return [game.looks for game in environments]

    given = {"data": None, "tools": None, "environment": Game, "rewards": looks, "reward_timeout": 30}
    edtrainer.train(**options | given, steps=1, out=tmp_path)
    [line] = records(tmp_path)
    assert line["rewards/Game"] == line["rewards/looks"] == line["calls"] - line["failed_calls"] > 0.5
    assert waiting == [4] * 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objective": "sft", "rewards": None, "rl": {}}, "tools and environment have no effect"),
        ({"tools": None, "rl": {"max_turns": 2}}, "rl.max_turns has no effect with no tools"),
        ({"rewards": f"{CODE}:weighted(open('x'))"}, "its arguments cannot be read"),
        ({"environment": f"{CODE}:InTurn"}, "all would get the first task"),
        ({"chat_template": "plain"}, "chatml"),
        ({"environment": f"{CODE}:Counter", "rl": {"prompts": 4096}}, "over the limit of 4,096 environments"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(options, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        edtrainer.train(**options | changes, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
