"""`--objective file.py:name`: the user's own loss."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import edtrainer
from edtrainer import UserError
from edtrainer.config.data import DataOptions
from edtrainer.hf.source import ModelSource
from edtrainer.launch.inputs import Inputs
from edtrainer.models.decoder import Decoder
from edtrainer.models.weights import abstract_params
from edtrainer.objectives.frozen import Frozen
from edtrainer.objectives.registry import find_objective, row_spec
from tests.exhaustive import exhaustive
from tests.helpers import architecture, mesh_of, records, text_rows, write_rows, write_weights

EXAMPLE = Path(__file__).parents[2] / "examples/objective/weighted.py"


def write_objective(folder, setting="", returns="None"):
    (folder / "mine.py").write_text(
        "from edtrainer import Field, Objective, Outcome, WeightedSum\n"
        "print('running')\n"
        "class Plain: pass\n"
        "class Lossless(Objective): pass\n"
        f"class Mine(Objective):\n    {setting}\n    def loss(self, model, batch): return {returns}\n"
    )
    return f"{folder}/mine.py:Mine"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("grpo?", "is not known. Give auto, lm"),
        ("absent.py:Mine", "there is no file absent.py"),
        ("mine.py:Min", "there is no Min in it .*Mine"),
        ("mine.py:Plain", "must be a subclass of edtrainer.Objective"),
        ("mine.py:Lossless", "with a method loss"),
    ],
)
def test_a_name_that_is_no_objective_is_refused(tmp_path, monkeypatch, name, cause):
    write_objective(tmp_path)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=cause):
        row_spec(name)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("learning_rate = 0", "its learning_rate is 0. Give a number above 0"),
        ("learning_rate = '1e-5'", "its learning_rate is '1e-5'"),
        ("rows = 'chat'", "Give one of auto, lm"),
        ("fields = (Field('a'))", "must be a tuple of edtrainer.Field"),
        ("fields = [Field('weights')]", "`weights` has the name of one of the batch's own arrays"),
        ("fields = [Field('labels')]", "--columns NEW_NAME=labels"),
        ("fields = [Field('a'), Field('a')]", "another field"),
        ("fields = [Field('a', 'bool')]", "dtype of its field `a`"),
        ("fields = [Field('a', 'int32', default=0.5)]", "by default, field `a` holds 0.5"),
    ],
)
def test_unusable_rows_or_fields_are_refused(tmp_path, setting, cause):
    with pytest.raises(UserError, match=f"objective .*mine.py:Mine: .*{cause}"):
        row_spec(write_objective(tmp_path, setting))


@pytest.mark.parametrize(
    ("returns", "cause"),
    [
        ("batch['weights'].sum()", "returned no Outcome"),
        ("Outcome({})", "at least one loss term"),
        ("Outcome(WeightedSum(1.0, 1.0))", "must hold dicts"),
        ("Outcome({'a': batch['weights'].sum()})", "`a` is no WeightedSum"),
        ("Outcome({'a': WeightedSum(1.0, 1.0)}, metrics={'b': 1.0})", "`b` is no WeightedSum"),
        ("Outcome({'a': WeightedSum(batch['weights'], 1.0)})", r"`a` has the shape \(2, 8\)"),
    ],
)
def test_a_loss_must_return_an_outcome_of_weighted_sums(tmp_path, returns, cause):
    objective, mesh = find_objective(write_objective(tmp_path, returns=returns)), mesh_of()
    config = architecture().config
    arguments = abstract_params(config, mesh), Frozen(), objective.abstract_batch(2, 8, mesh), None
    with pytest.raises(UserError, match=f"mine.py:Mine: .*{cause}"):
        jax.eval_shape(objective.loss_fn(Decoder(config, mesh)), *arguments)


@pytest.mark.parametrize(
    ("returns", "cause"),
    [
        ("model.reference_log_probs()", "Set needs_reference = True"),
        ("Outcome({'a': WeightedSum(1, 1)}, {}, {'step': WeightedSum(1, 1)})", "`step` has a name that"),
        ("Outcome({'a': WeightedSum(1, 1)}, {'tokens': 1})", "`tokens` has a name that"),
    ],
)
def test_a_loss_may_not_use_a_missing_reference_or_the_trainers_names(tmp_path, returns, cause):
    objective, mesh = find_objective(write_objective(tmp_path, returns=returns)), mesh_of()
    config = architecture().config
    arguments = abstract_params(config, mesh), Frozen(), objective.abstract_batch(2, 8, mesh), None
    with pytest.raises(UserError, match=cause):
        jax.eval_shape(objective.loss_fn(Decoder(config, mesh)), *arguments)


def test_the_file_runs_once_until_it_is_edited(tmp_path, capsys):
    name = write_objective(tmp_path, "learning_rate = 1")
    row_spec(name)
    assert [find_objective(name).learning_rate for _ in range(2)] == [1, 1]
    assert capsys.readouterr().out == "running\n"
    assert find_objective(write_objective(tmp_path, "learning_rate = 2")).learning_rate == 2


def test_a_launch_sends_the_file_and_names_it_as_a_worker_finds_it(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    write_objective(tmp_path)
    monkeypatch.chdir(tmp_path / "here")
    inputs = Inputs()
    assert inputs.add_options(DataOptions.model_construct(objective="../mine.py:Mine")) == {
        "objective": "_up/mine.py:Mine"
    }
    assert inputs.add_options(DataOptions.model_construct(objective="package.losses:Mine")) == {
        "objective": "package.losses:Mine"
    }
    assert inputs.files == {"_up/mine.py": Path("../mine.py")}
    with pytest.raises(UserError, match="objective: there is nothing at absent.py"):
        inputs.add_options(DataOptions.model_construct(objective="absent.py:Mine"))


def test_the_data_command_shows_each_examples_fields(tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"text": "a", "stars": "0.5"}])
    options = {"tokenizer": "bytes", "objective": f"{EXAMPLE}:Weighted", "columns": "weight=stars"}
    [example] = edtrainer.prepare_data(data=data, **options).iter_examples()
    assert example == {"input_ids": [97, 257], "loss_mask": [0, 1], "weight": 0.5}


def weighted_loss(folder, rows):
    """Each text in a row of its own, on one device, with the cross-entropy and the weights in NumPy."""
    source = ModelSource.open(str(folder))
    decoder = Decoder(source.architecture.config, mesh_of())
    texts = [[*row["text"].encode(), 257] for row in rows]
    tokens = np.array([text + [0] * (32 - len(text)) for text in texts], np.int32)
    inputs = tokens, (tokens > 0).astype(np.int32), np.broadcast_to(np.arange(32), tokens.shape)
    logits_of = jax.jit(lambda params: decoder.logits(params, decoder.hidden(params, *inputs)))
    logits = np.float64(logits_of(source.weights().params(decoder.mesh)))[:, :-1]
    losses = np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, tokens[:, 1:, None], -1)[..., 0]
    weights = (tokens[:, 1:] > 0) * np.array([[row["weight"]] for row in rows])
    return (losses * weights).sum() / weights.sum()


@exhaustive
@pytest.mark.slow
def test_the_example_trains_lora_on_several_devices_resumes_and_exports(tmp_path):
    assert len(EXAMPLE.read_text().splitlines()) < 40
    rows = [{"text": row["text"][: 5 + n], "weight": n % 4 / 2} for n, row in enumerate(text_rows(20))]
    options = {
        "model": write_weights(tmp_path / "base"),
        "data": write_rows(tmp_path / "rows.jsonl", rows),
        "objective": f"{EXAMPLE}:Weighted",
        "tokenizer": "bytes",
        "lora": {"rank": 2},
        "mesh": {"dp": 2, "fsdp": 2, "tp": 2},
        "dtype": "float32",
        "batch_size": 8,
        "micro_batch_size": 1,
        "steps": 4,
        "checkpoint": {"every": 2, "keep": 2},
        "optimizer": {"lr": 0.01, "schedule": "constant", "warmup_steps": 0},
    }
    # Every batch holds all the rows, so a step's loss is that of the weights before it.
    whole = edtrainer.train(**options, out=tmp_path / "whole")
    losses = [record["loss"] for record in records(whole.out)]
    assert losses[0] == pytest.approx(weighted_loss(options["model"], rows), rel=1e-5)
    edtrainer.export(model=whole.out / "checkpoints/2", out=tmp_path / "export")
    assert losses[2] == pytest.approx(weighted_loss(tmp_path / "export", rows), rel=1e-5)
    assert weighted_loss(whole.model, rows) < losses[3] < losses[0]

    # As a run that was killed after its first checkpoint.
    shutil.copytree(whole.out, stopped := tmp_path / "stopped")
    for later in ("checkpoints/4", "model", "adapter"):
        shutil.rmtree(stopped / later)
    record = json.loads((stopped / "run.json").read_text())
    (stopped / "run.json").write_text(json.dumps(record | {"exported_step": None}))
    resumed = edtrainer.train(**options, out=stopped)
    np.testing.assert_equal(
        *(load_file(run.adapter / "adapter_model.safetensors") for run in (whole, resumed))
    )
