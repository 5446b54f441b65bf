"""One short job of each objective, as the other tests compile it and as a user's machine does."""

import functools
import json
import math
import os
import subprocess
import sys

import pytest

import edtrainer
from edtrainer.objectives.registry import OBJECTIVES
from tests.devices import jobs_on
from tests.exhaustive import ALL_TESTS, exhaustive_case
from tests.helpers import records, text_rows, write_rows, write_weights
from tests.rl.task import task_options

# `sft` is `lm` on other rows.
NAMES = sorted(OBJECTIVES.keys() - {"lm"})
# Between them these have a reference pass, sampling, and the losses both summed and by token.
OPTIMISED = NAMES if ALL_TESTS else ["dpo", "grpo", "sft"]
# At step 1 the policy is its own reference.
FIRST_LOSS = {"dpo": math.log(2), "kto": 0.5}
TRAIN_EACH = """
import json, sys
import edtrainer
for options in json.load(sys.stdin):
    edtrainer.train(**options)
"""


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    prompts = [row["text"][:9] for row in text_rows(16)]
    answers = [{"prompt": prompt, "completion": "yes"} for prompt in prompts]
    pairs = [{"prompt": prompt, "chosen": "yes", "rejected": "no"} for prompt in prompts]
    shared = {
        "model": write_weights(folder / "student"),
        "tokenizer": "bytes",
        "chat_template": "plain",
        "seq_len": 32,
        "batch_size": 8,
        "optimizer": {"lr": 0.003, "schedule": "constant", "warmup_steps": 0},
    }
    on_answers = shared | {"data": write_rows(folder / "answers.jsonl", answers)}
    on_pairs = shared | {"data": write_rows(folder / "pairs.jsonl", pairs)}
    online = task_options(folder)
    teacher = {"teacher": write_weights(folder / "teacher", num_hidden_layers=3, seed=1)}
    by_name = {
        "sft": on_answers,
        "dpo": on_pairs,
        "orpo": on_pairs,
        "kto": on_pairs,
        "reward": on_pairs,
        "distill": on_answers | teacher,
        "grpo": online,
        "distill_on_policy": online | teacher | {"rewards": None},
    }
    return {name: by_name[name] | {"objective": name, "steps": 3} for name in NAMES}


@pytest.fixture(scope="module")
def plain(jobs, tmp_path_factory):
    """Gives a job's steps on one device, with XLA's optimisations off."""
    folder = tmp_path_factory.mktemp("plain")
    return functools.cache(lambda name: records(edtrainer.train(**jobs[name], out=folder / name).out))


@pytest.fixture(scope="module")
def optimised(jobs, tmp_path_factory):
    """Each job's steps on four devices, in a process with none of the suite's settings for XLA."""
    folder = tmp_path_factory.mktemp("optimised")
    calls = [jobs[name] | {"out": folder / name, "mesh": {"fsdp": 2, "tp": 2}} for name in OPTIMISED]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "XLA_FLAGS": ""}
    del environment["JAX_DISABLE_MOST_OPTIMIZATIONS"]
    script = [sys.executable, "-c", TRAIN_EACH]
    subprocess.run(script, input=json.dumps(calls, default=str), env=environment, text=True, check=True)
    return {name: records(folder / name) for name in OPTIMISED}


@pytest.mark.parametrize("name", NAMES)
def test_a_job_takes_its_steps_and_starts_at_any_loss_known_on_paper(plain, name):
    steps = plain(name)
    assert [step["step"] for step in steps] == [1, 2, 3]
    assert all(math.isfinite(step["loss"]) and step["grad_norm"] > 0 for step in steps)
    if name in FIRST_LOSS:
        assert steps[0]["loss"] == pytest.approx(FIRST_LOSS[name], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name if name == "dpo" else exhaustive_case(name) for name in NAMES])
def test_float16_takes_the_first_step_of_float32_and_goes_on(jobs, plain, name, tmp_path):
    steps = records(edtrainer.train(**jobs[name], dtype="float16", out=tmp_path / "run").out)
    assert all(step["loss_scale"] >= 1 and not step.get("skipped") for step in steps) and len(steps) == 3
    assert steps[0]["loss"] == pytest.approx(plain(name)[0]["loss"], rel=0.01, abs=2e-3)
    assert steps[0]["grad_norm"] == pytest.approx(plain(name)[0]["grad_norm"], rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMISED)
def test_optimised_and_sharded_steps_are_those_of_one_device_with_no_optimisations(optimised, plain, name):
    for found, expected in zip(optimised[name], plain(name), strict=True):
        assert found["label_tokens"] == expected["label_tokens"]
        assert found["loss"] == pytest.approx(expected["loss"], rel=1e-3, abs=1e-5)
        assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name if name == "distill" else exhaustive_case(name) for name in NAMES])
def test_a_pipeline_takes_the_steps_of_one_device(jobs, plain, name, tmp_path):
    with jobs_on(devices=8):
        steps = records(
            edtrainer.train(**jobs[name], mesh={"pp": 2, "fsdp": 2, "tp": 2}, out=tmp_path / "run").out
        )
    for found, expected in zip(steps, plain(name), strict=True):
        assert found["label_tokens"] == expected["label_tokens"]
        assert found["loss"] == pytest.approx(expected["loss"], abs=1e-5)
        assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-3)
