"""A fine-tuning run with no flags takes its sizes from its data, and a resume keeps what it had."""

import json
import shutil

import numpy as np
import pytest
import yaml

import edtrainer
from edtrainer.cli.main import main
from tests.devices import jobs_on
from tests.helpers import records, write_rows
from tests.jobs.train.test_added_tokens import CHATML, MARKERS, base_model


def chats(count, answer="ok"):
    return [{"prompt": f"{number:02}", "completion": answer} for number in range(count)]


def column(run, name):
    return [record[name] for record in records(run)]


def config_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def saved(run):
    return sorted(int(path.name) for path in (run / "checkpoints").iterdir())


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    model = base_model(folder / "base", max_position_embeddings=256)
    return {"model": model, "data": write_rows(folder / "chats.jsonl", chats(24))}


@pytest.fixture(scope="module")
def first(job, tmp_path_factory):
    with jobs_on(devices=8):
        return edtrainer.train(**job, out=tmp_path_factory.mktemp("runs") / "first")


@pytest.mark.slow
@pytest.mark.usefixtures("eight_devices")
def test_eight_devices_leave_little_data_its_steps(first, job, tmp_path):
    config = config_of(first.out)
    assert first.steps >= 40 and config["batch_size"] < 8 and config["seq_len"] == 128
    assert sum(column(first.out, "label_tokens")) == config["epochs"] * 24 * len("ok.")
    # With all devices on one row, no row is empty.
    whole = edtrainer.train(first.out / "config.yaml", out=tmp_path, mesh={"tp": 2, "sp": 4})
    assert column(whole.out, "batch_id") == column(first.out, "batch_id")
    np.testing.assert_allclose(column(whole.out, "loss"), column(first.out, "loss"), atol=1e-4)


@pytest.mark.usefixtures("eight_devices")
def test_plan_counts_the_steps_that_train_takes(first, job, tmp_path):
    assert edtrainer.plan(**job, out=tmp_path / "plan.yaml").steps == first.steps


def test_long_rows_are_not_filled_at_the_cost_of_the_steps(job, tmp_path, capsys):
    result = edtrainer.train(**job, out=tmp_path, seq_len=256, batch_size=8)
    config = config_of(result.out)
    assert (config["seq_len"], config["batch_size"]) == (256, 8) and result.steps == 3 * config["epochs"]
    assert sum(column(result.out, "label_tokens")) == config["epochs"] * 24 * len("ok.")
    assert "chosen: at most" in capsys.readouterr().err


def test_a_fork_onto_new_data_gets_rows_and_a_schedule_that_fit_it(first, tmp_path):
    data = write_rows(tmp_path / "long.jsonl", chats(6, "long " * 30))
    call = {"fork": first.out, "data": data, "out": tmp_path / "fork"}
    fork = edtrainer.train(**call)
    rates, config = column(fork.out, "lr"), config_of(fork.out)
    assert sum(column(fork.out, "label_tokens")) == config["epochs"] * 6 * 151 and len(rates) >= 10
    assert max(rates) == max(column(first.out, "lr")) and rates[-1] == pytest.approx(max(rates) / 10, rel=0.2)
    assert edtrainer.train(**call).steps == fork.steps


@pytest.mark.slow
def test_a_fork_on_the_same_data_keeps_its_steps_beside_longer_held_out_rows(job, tmp_path):
    pairs = [{"prompt": row["prompt"], "chosen": "ok", "rejected": "no"} for row in chats(24)]
    data = write_rows(tmp_path / "pairs.jsonl", pairs)
    held = write_rows(tmp_path / "held.jsonl", [pair | {"chosen": "long " * 40} for pair in pairs[:3]])
    parent = edtrainer.train(**job | {"data": data}, out=tmp_path / "a", steps=4, checkpoint={"every": 2}).out
    fork = edtrainer.train(fork=parent / "checkpoints/2", data=data, eval_data=held, out=tmp_path / "b")
    for name in "batch_id", "lr":
        assert column(fork.out, name) == column(parent, name)[2:]
    assert fork.eval_loss == pytest.approx(edtrainer.evaluate(model=fork.out, data=held).loss, abs=1e-4)


def test_a_resume_from_the_runs_config_still_knows_what_was_chosen(first, tmp_path):
    out = shutil.copytree(first.out, tmp_path / "run")
    edtrainer.train(out / "config.yaml", out=out, steps=first.steps + 1)
    before, after = (json.loads((run / "run.json").read_text())["derived"] for run in (first.out, out))
    assert after | {"epochs": before["epochs"]} == before
    # A fork that only goes back takes the rate that its parent took.
    fork = edtrainer.train(fork=out / f"checkpoints/{first.steps}", out=tmp_path / "fork")
    assert column(fork.out, "lr") == column(out, "lr")[-1:]


def test_a_fork_past_its_parents_decay_starts_a_new_one(finished, tmp_path):
    fork = edtrainer.train(fork=finished.out, out=tmp_path, steps=16)
    assert column(fork.out, "lr") == pytest.approx(column(finished.out, "lr"))


@pytest.mark.usefixtures("eight_devices")
def test_a_resume_keeps_every_option_that_is_left_out(options, tmp_path, capsys):
    out = tmp_path / "run"
    own = {"steps": 4, "skip_steps": "3,6", "checkpoint": {"keep_every": 2, "keep": 1}, "mesh": {"tp": 2}}
    before = config_of(edtrainer.train(**options | own, out=out).out)
    assert main(["train", "--out", str(out), "--steps", "7"]) == 0
    assert config_of(out) == before | {"steps": 7}
    assert column(out, "step") == [1, 2, 4, 5, 7] and saved(out) == [2, 4, 6, 7]
    assert "checkpoint.keep_every" in capsys.readouterr().err

    flags = ["--steps", "9", "--skip-steps", "8", "--checkpoint.keep-every", "null"]
    assert main(["train", "--out", str(out), *flags]) == 0
    assert json.loads((out / "run.json").read_text())["skip_steps"] == ["3", "6", "8"] and saved(out) == [9]


def test_a_resume_drops_a_mesh_that_the_devices_cannot_form(finished, tmp_path):
    out = shutil.copytree(finished.out, tmp_path / "run")
    config = config_of(out)
    (out / "config.yaml").write_text(yaml.safe_dump(config | {"mesh": {"dp": 4, "fsdp": 4}}))
    assert edtrainer.train(out=out, steps=9).steps == 9
    assert config_of(out)["mesh"] == config["mesh"]


def test_the_best_step_stays_exported_when_best_is_left_out(options, tmp_path):
    own = options | {"checkpoint": {"best": "max:loss"}}
    assert edtrainer.train(**own, out=tmp_path).model_step == 3
    assert edtrainer.train(**own | {"checkpoint": {}, "steps": 9}, out=tmp_path).model_step == 3


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_preferences_teach_a_base_model_to_stop_at_a_marker_that_was_no_token(tmp_path, objective):
    (tmp_path / "chatml.jinja").write_text(CHATML)
    pairs = [{"prompt": row["prompt"], "chosen": "ok", "rejected": "no"} for row in chats(16)]
    given = {"data": write_rows(tmp_path / "pairs.jsonl", pairs), "chat_template": tmp_path / "chatml.jinja"}
    model = base_model(tmp_path / "base", max_position_embeddings=128)
    run = edtrainer.train(
        **given, model=model, objective=objective, out=tmp_path / "run", steps=30, optimizer={"lr": 0.01}
    )
    assert config_of(run.out)["add_tokens"] == MARKERS
    [answer] = edtrainer.generate(model=run.model, prompt="03", max_new_tokens=8).completions
    assert (answer.text, answer.finish) == ("ok", "stop")
    assert edtrainer.prepare_data(**given, model=model, objective=objective).tokens == 2 * 16 * len(
        "<user\n00>\n<assistant\nok>\n"
    )
