"""Whole runs of GRPO."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

import edtrainer
from edtrainer import RunFailed, UserError
from edtrainer.config.rl import RewardOptions
from edtrainer.data.answers.parser import AnswerParser
from edtrainer.data.text.prompts import Prompt
from edtrainer.data.text.requests import text_request
from edtrainer.data.text.tokenizer import load_tokenizer
from edtrainer.evaluation.questions import Question
from edtrainer.evaluation.score_functions import ScoreFunction
from edtrainer.rl.rewards import Rewards
from edtrainer.sharding.hosts import Hosts
from tests.exhaustive import exhaustive
from tests.helpers import records, write_rows, write_weights
from tests.processes import ended, hosts_running
from tests.rl.task import ROWS, task_options

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    return task_options(tmp_path_factory.mktemp("task"))


def steps_of(run, *names):
    return [[line[name] for name in ("step", "reward", "length", *names)] for line in records(run)]


def test_a_tiny_model_learns_an_answer_that_depends_on_the_prompt(options, tmp_path, capsys):
    given = {"rl": options["rl"] | {"prompts": 12, "group_size": 16}, "micro_batch_size": 4}
    edtrainer.train(**options | given, eval_data=options["data"], steps=44, out=tmp_path)
    lines, said = records(tmp_path), capsys.readouterr().err
    rewards = [line["reward"] for line in lines]
    assert np.mean(rewards[:2]) < 0.4 and np.mean(rewards[-5:]) > 0.9
    assert (
        records(tmp_path, "baseline")[0]["scores/right"] <= 0.5
        and records(tmp_path, "eval")[0]["scores/right"] > 0.9
    )
    first, last = lines[0], lines[-1]
    assert first["rewards/right"] == first["reward"] and first["rewards/asked"] == 192
    assert first["entropy"] == pytest.approx(np.log(264), abs=0.05) and last["entropy"] < first["entropy"]
    assert first["completion_tokens"] == round(192 * first["length"]) and 0.5 < first["cut_off"] < 1
    assert last["no_signal"] > first["no_signal"] and last["tokens"] < first["tokens"]
    assert max(line.get("sampler_gap", 0) for line in lines) < 1e-4
    assert (
        "; rewards 1 " in said
        and "of the first answers were cut off" in said
        and "step 44/44  reward" in said
    )
    best, worst = records(tmp_path, "answer")[:2]
    assert (best["reward"], worst["reward"], best["prompt"]) == (1, 0, worst["prompt"])
    page = (tmp_path / "report.html").read_text()
    assert "Best and worst answers" in page and "Better on right" in page and "spikes" not in page


@pytest.mark.slow
def test_a_failed_reward_ends_in_a_save_and_the_resume_is_exact(options, tmp_path, monkeypatch):
    """With LoRA, a KL, replaced groups, and a stop between two iterations on one set of answers."""
    model = write_weights(tmp_path / "model", "float32")
    shutil.copy(f"{options['model']}/generation_config.json", model)
    rl = options["rl"] | {"group_size": 4, "iterations": 2, "beta": 0.05, "resample": 2, "temperature": 1.3}
    given = options | {"model": model, "init": "pretrained", "lora": {"rank": 2}, "rl": rl, "steps": 7}
    edtrainer.train(**given, out=tmp_path / "whole")
    lines = records(tmp_path / "whole")
    assert lines[0]["kl"] == 0 < lines[-1]["kl"] and sum(line["replaced_groups"] for line in lines) > 0
    assert lines[1]["clipped"] > 0 and [line["sampler_gap"] < 1e-4 for line in lines] == [True, False] * 3 + [
        True
    ]

    class Stop:
        def on_step(self, record, control):
            if record["step"] == 5:
                control.stop()

    out = tmp_path / "broken"
    monkeypatch.setenv("HANG_AFTER", "2")
    with pytest.raises(RunFailed, match=r"(?s):right did not return within 1 s.*time.sleep"):
        edtrainer.train(**given, reward_timeout=1, out=out)
    assert (out / "checkpoints" / "2").is_dir()
    monkeypatch.delenv("HANG_AFTER")
    edtrainer.train(**given, callbacks=[Stop()], out=out)
    assert len(records(out)) == 5
    edtrainer.train(**given, out=out)
    assert steps_of(out, "loss", "batch_id", "kl") == steps_of(tmp_path / "whole", "loss", "batch_id", "kl")
    files = [(run / "model" / "model.safetensors").read_bytes() for run in (out, tmp_path / "whole")]
    assert files[0] == files[1]


@pytest.mark.slow
@exhaustive
def test_two_hosts_save_when_the_reward_hangs_or_catches_a_stop_and_sample_as_one(options, tmp_path):
    (config := tmp_path / "run.yaml").write_text(yaml.safe_dump(options | {"steps": 3}))
    command = ["train", "--config", config, "--out", tmp_path / "two", "--reward-timeout", 2]
    with hosts_running(command, command, SWALLOW_AFTER="1") as hosts:
        assert all("Stopped by SIGTERM after step 1" in log for log in ended(hosts, 75))
    with hosts_running(command, command, HANG_AFTER="2") as hosts:
        assert all("did not return within 2 s" in log for log in ended(hosts, 1))
    for name in ("two", "one"):
        edtrainer.train(config, out=tmp_path / name)
    assert [line["step"] for line in records(tmp_path / "two", "launch")] == [0, 1, 2]
    assert steps_of(tmp_path / "two") == steps_of(tmp_path / "one")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": None, "objective": "grpo"}, "needs a reward"),
        ({"objective": "sft", "rl": {}}, "rewards has no effect with the objective sft"),
        ({"objective": "sft"}, r"rl\.\w+ has no effect with the objective sft"),
        ({"batch_size": 8}, "Set --rl.prompts"),
        ({"rl": {"group_size": 1}}, "Give 2 or more"),
        ({"rl": {"loss": "rloo", "beta": 0.1}}, "RLOO takes its KL from the reward"),
        ({"rl": {"max_new_tokens": 32}}, "no room for a prompt in 32 tokens"),
        ({"reward_weights": "1,2"}, "Give one weight for each reward"),
        ({"reward_weights": [1e308]}, "the limit is 1e"),
        ({"rl": {"max_new_tokens": 30}, "on_long": "error"}, "line 9: its prompt has 3 tokens, and 2 fit"),
        ({"rewards": "exact_match"}, "cannot be called.*reference"),
        ({"rewards": lambda completions, answer: []}, "cannot be called.*answer.*remainder"),
        ({"streaming": True}, "holds its prompts in memory"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(options, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        edtrainer.train(**options | changes, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.usefixtures("eight_devices")
def test_plan_counts_the_prompts_and_writes_a_config_for_train(options, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", ROWS * 3)
    given = {name: options[name] for name in ("model", "tokenizer", "rewards", "seq_len")}
    rl = options["rl"] | {"iterations": 2}
    plan = edtrainer.plan(**given, rl=rl, data=data, out=str(tmp_path / "plan.yaml"))
    assert (plan.steps, plan.answers_at_a_time) == (10, 64)
    written = yaml.safe_load(plan.config.read_text())
    assert (written["objective"], written["rl"], "batch_size" in written) == ("grpo", rl, False)


@pytest.mark.slow
@pytest.mark.usefixtures("eight_devices")
@exhaustive
def test_a_fork_between_iterations_takes_its_parents_steps_and_eval_scores_its_prompts(options, tmp_path):
    given = {"rl": options["rl"] | {"iterations": 2}, "checkpoint": {"every": 3}, "steps": 5}
    parent = edtrainer.train(**options | given, out=tmp_path / "parent")
    fork = edtrainer.train(fork=parent.out / "checkpoints/3", out=tmp_path / "fork")
    assert steps_of(fork.out, "loss")[-2:] == steps_of(parent.out, "loss")[3:]
    with pytest.raises(UserError, match=r"rl\.beta is 0"):
        edtrainer.train(fork=parent.out / "checkpoints/3", rl={"beta": 0.1}, out=tmp_path / "beta")

    def is_even(remainder, **columns):
        return [float(each % 2 == 0) for each in remainder]

    asked = {"data": options["data"], "objective": "grpo", "scoring": {"max_new_tokens": 2}}
    found = edtrainer.evaluate(model=fork.out, scores=[is_even], **asked)
    assert found.loss is None and found.metrics["scores/is_even"] == 0.5


@pytest.mark.parametrize("is_async", [False, True])
def test_a_reward_that_exits_is_an_error(is_async):
    def exits(completions):
        raise SystemExit(0)

    async def exits_later(completions):
        raise SystemExit(0)

    with pytest.raises(UserError, match="failed"):
        ScoreFunction("exits", exits_later if is_async else exits, "rewards")({"completions": ["a"]})


def test_a_column_that_a_steps_rows_lack_is_none():
    def has_total(completions, total):
        return [float(each is not None) for each in total]

    rewards = Rewards(RewardOptions(rewards=[has_total]))
    prompt = Prompt("", text_request("Q"), [1])
    parser = AnswerParser(load_tokenizer("bytes"))
    lacking, having = (Question(prompt, None, columns, None, parser) for columns in ({}, {"total": 1}))
    rewards.check([lacking, having])
    answer = SimpleNamespace(text="A", tokens=[1], finish="stop", _replace=dict)
    assert rewards.rate([lacking], [answer], Hosts())[0] == [{"scores": {"has_total": 0.0}, "reward": 0.0}]
