"""`freeze`, and the adapters beyond plain LoRA, from the options to the export."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import edtrainer
from edtrainer.hf.weights.units import unfrozen
from edtrainer.io.errors import UserError
from tests.devices import jobs_on
from tests.exhaustive import exhaustive
from tests.helpers import architecture, records


def changed(tuning, run):
    before, after = (weights_in(folder) for folder in (tuning["model"], run.model))
    return {name for name in before if not np.array_equal(before[name], after[name])}


def weights_in(folder):
    return {
        name: tensor.astype(np.float32) for name, tensor in load_file(folder / "model.safetensors").items()
    }


@pytest.mark.usefixtures("eight_devices")
def test_frozen_weights_stay_and_have_no_state(tuning, tmp_path):
    globs = ["*embed*", "model.layers.0.*", "*.up_proj.weight"]
    run = edtrainer.train(**tuning, steps=2, freeze=globs, out=tmp_path / "run")
    moved, names = changed(tuning, run), weights_in(tuning["model"])
    assert moved == {name for name in names if not any(part in name for part in ("embed", ".0.", "up_proj"))}
    saved = json.loads((run.out / "checkpoints/2/progress/metadata").read_text())["checksums"]
    assert not [name for name in saved if "embedding" in name or "/up" in name]
    edtrainer.export(model=run.out, out=tmp_path / "again")
    np.testing.assert_equal(weights_in(tmp_path / "again"), weights_in(run.model))


@exhaustive
@pytest.mark.slow
def test_dora_with_whole_modules_and_new_tokens_starts_as_the_model_resumes_and_trains_on(tuning, tmp_path):
    saved = ["embed_tokens", "lm_head", "layers.1.mlp"]
    lora = {"rank": 4, "dora": True, "rslora": True, "dropout": 0.1, "modules_to_save": saved}
    tokens = [f"<new{number}>" for number in range(9)]
    options = tuning | {"lora": lora, "add_tokens": tokens, "quantize": "int8", "eval_data": tuning["data"]}
    whole = edtrainer.train(**options, steps=3, out=tmp_path / "whole")
    edtrainer.train(**options, steps=2, out=tmp_path / "resumed")
    resumed = edtrainer.train(**options, steps=3, out=tmp_path / "resumed")
    assert [line["loss"] for line in records(whole.out)] == [line["loss"] for line in records(resumed.out)]
    untrained = edtrainer.evaluate(model=tuning["model"], tokenizer="bytes", data=tuning["data"]).metrics
    assert records(whole.out, "baseline")[0]["loss"] == pytest.approx(untrained["loss"], rel=0.01)
    config = json.loads((whole.adapter / "adapter_config.json").read_text())
    assert (config["lora_alpha"], config["lora_dropout"], config["use_dora"]) == (16, 0.1, True)

    data = {name: options[name] for name in ("data", "eval_data", "quantize")}
    with jobs_on(devices=8):
        further = edtrainer.train(model=whole.adapter, **data, steps=1, out=tmp_path / "further")
    assert records(further.out, "baseline")[0]["loss"] == pytest.approx(whole.eval_loss, rel=1e-4)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"freeze": "embed_tokens"}, r"embed_tokens matches no weight.*model\.embed_tokens\.weight"),
        ({"freeze": "*"}, "leaves no weight"),
        ({"freeze": "*norm*", "lora": {"rank": 2}}, "Keep one"),
        ({"lora": {"rank": 2, "modules_to_save": "head"}}, "no module 'head'.*lm_head"),
        ({"lora": {"rank": 2, "targets": "experts"}}, "no layer 'experts'"),
        ({"lora": {"rank": 2, "targets": "lm_head", "dropout": 0.1}}, "dropout has no effect"),
        ({"lora": {"rank": 2, "targets": "lm_head"}, "add_tokens": "<x>"}, "modules-to-save instead"),
        ({"lora": {"dora": True}}, "lora.dora has no effect without LoRA"),
    ],
)
def test_a_choice_that_would_not_do_what_it_says_is_refused(tuning, tmp_path, given, message):
    with pytest.raises(UserError, match=message):
        edtrainer.train(**tuning, **given, steps=1, out=tmp_path)


def test_freeze_takes_the_published_names_of_experts_and_refuses_some_of_them():
    model = architecture(model_type="mixtral", num_local_experts=4)
    left = dict(unfrozen(model, ["model.layers.0.block_sparse_moe.*", "*.w2.weight"]))
    assert (left["router"], left["experts_up"]) == ((1,), (1,)) and "experts_down" not in left
    with pytest.raises(UserError, match="only some of the experts"):
        unfrozen(model, ["*.experts.0.*"])
