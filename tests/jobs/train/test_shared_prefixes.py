"""Whole jobs on data that starts alike learn what they do with `share_prefixes` off."""

import json

import pytest

import edtrainer
from tests.exhaustive import exhaustive
from tests.helpers import records, text_rows, write_rows, write_weights
from tests.processes import ended, hosts_running
from tests.rl.task import ROWS, task_options

RULES = "Answer in a few words, and be kind. "
CHATS = [{"prompt": RULES + row["text"][:9], "completion": row["text"][-7:].strip()} for row in text_rows(44)]
PAIRS = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no"} for row in CHATS]
MOE = {"model_type": "mixtral", "num_local_experts": 4, "router_aux_loss_coef": 0.5}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    return {
        "model": write_weights(folder / "model", num_hidden_layers=1, max_position_embeddings=256),
        "tokenizer": "bytes",
        "chat_template": "plain",
        "data": write_rows(folder / "chats.jsonl", CHATS),
        "seq_len": 160,
        "batch_size": 8,
        "steps": 4,
        "optimizer": {"lr": 0.003, "schedule": "constant", "warmup_steps": 0},
    }


def assert_same(merged, plain):
    steps = records(merged)
    assert sum(step["computed_tokens"] for step in steps) < 0.8 * sum(step["tokens"] for step in steps)
    assert not any(step.get("compile_s") for step in steps[1:])
    assert "computed_tokens" not in records(plain)[0]
    for kind in ("train", "eval"):
        for found, expected in zip(records(merged, kind), records(plain, kind), strict=True):
            for name in ("batch_id", "tokens", "label_tokens"):
                assert found.get(name) == expected.get(name)
            assert found.get("balance", 0) == pytest.approx(expected.get("balance", 0), rel=1e-5)
            for name in ("loss", "grad_norm"):
                assert found.get(name, 0) == pytest.approx(expected.get(name, 0), rel=1e-3, abs=1e-5)


def train_both(options, folder):
    for name, shares in {"merged": True, "plain": False}.items():
        edtrainer.train(**options, share_prefixes=shares, out=folder / name)
    assert_same(folder / "merged", folder / "plain")


def test_a_system_prompt_is_computed_once_and_the_run_says_so(job, tmp_path, capsys):
    train_both(job | {"eval_fraction": 0.3}, tmp_path)
    assert capsys.readouterr().err.count("of the tokens are repeats, and are computed once") == 1


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["dpo", "reward"])
def test_pairs_share_their_prompt_even_one_row_at_a_time(job, tmp_path, objective):
    pairs = {"data": write_rows(tmp_path / "pairs.jsonl", PAIRS), "objective": objective}
    # In 64 tokens, a pair fits only with its prompt counted once.
    how = {"eval_fraction": 0.3} if objective == "dpo" else {"micro_batch_size": 1, "seq_len": 64}
    train_both(job | pairs | how, tmp_path)


@pytest.mark.slow
def test_a_stream_is_merged(job, tmp_path):
    train_both(job | {"streaming": True, "loader": {"lanes": 2}}, tmp_path)


@exhaustive
@pytest.mark.slow
@pytest.mark.usefixtures("one_device")
def test_longer_held_out_rows_keep_the_batches_that_ktos_estimate_depends_on(job, tmp_path):
    rows = [row | {"label": number % 2 == 0} for number, row in enumerate(CHATS)]
    longer = [rows[0] | {"prompt": RULES * 5}, *rows[1:20]]
    data = {
        "data": write_rows(tmp_path / "a.jsonl", rows),
        "eval_data": write_rows(tmp_path / "b.jsonl", longer),
    }
    train_both(job | data | {"objective": "kto"}, tmp_path)


@exhaustive
@pytest.mark.slow
def test_hosts_whose_rows_share_unequally_keep_in_step_and_a_resume_may_stop_merging(job, tmp_path):
    unlike = [{"prompt": row["text"][::-1], "completion": "yes"} for row in text_rows(30, seed=1)]
    mixture = [str(job["data"]), str(write_rows(tmp_path / "unlike.jsonl", unlike))]
    options = job | {"batch_size": 16, "eval_fraction": 0.3, "eval_every": 4, "lora": {"rank": 4}}
    options["data"] = [{"path": path, "weight": weight} for path, weight in zip(mixture, (3, 1), strict=True)]
    (config := tmp_path / "run.json").write_text(json.dumps(options, default=str))
    merged, plain = tmp_path / "merged", tmp_path / "plain"
    command = ["train", "--config", config, "--out", merged, "--mesh.dp", 2, "--remat", "tiled"]
    with hosts_running(*[[*command, "--micro-batch-size", 2]] * 2, devices=2) as hosts:
        ended(hosts, 0)
    edtrainer.train(**options, share_prefixes=False, out=plain)
    assert_same(merged, plain)

    for out in (merged, plain):
        edtrainer.train(**options | {"steps": 5}, share_prefixes=False, out=out)
    found, expected = records(merged)[-1], records(plain)[-1]
    assert (found["step"], found["batch_id"]) == (5, expected["batch_id"])
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, MOE], ids=["dense", "moe"])
def test_a_groups_answers_share_their_prompt_and_keep_their_rows(tmp_path, settings):
    model = write_weights(tmp_path / "own", num_hidden_layers=1, max_position_embeddings=256, **settings)
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [*range(226, 258)]}))
    prompts = write_rows(tmp_path / "long.jsonl", [row | {"prompt": row["prompt"] + RULES} for row in ROWS])
    options = task_options(tmp_path) | {"model": model, "init": "pretrained", "data": prompts}
    # One step, since a later batch's id also hashes the rounding in its sampled log-probabilities.
    train_both(options | {"seq_len": 160, "micro_batch_size": "auto", "steps": 1}, tmp_path)
