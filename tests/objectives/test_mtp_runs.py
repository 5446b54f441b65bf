"""Runs of models that have a module for multi-token prediction."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import edtrainer
from edtrainer.io.errors import UserError
from edtrainer.models.tuning.quantization import dequantize, quantize
from tests.exhaustive import exhaustive
from tests.flaky import flaky_hub, standing_in
from tests.helpers import records, text_rows, write_config, write_rows, write_weights
from tests.jobs.images.shapes import write_colours
from tests.models.families import FAMILIES
from tests.models.towers.tiny import CONFIGS, write_tiny
from tests.objectives.drafting import MODELS, write_with_mtp

pytestmark = pytest.mark.usefixtures("one_device")
DENSE = MODELS["qwen3_5_text"] | {"num_hidden_layers": 1, "full_attention_interval": 1}


def tensors(folder, name="model"):
    return load_file(folder / f"{name}.safetensors")


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_allclose(found[name], tensor, atol=1e-6, err_msg=name)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    data = write_rows(tmp_path_factory.mktemp("data") / "text.jsonl", text_rows(60))
    optimizer = {"lr": 0.01, "schedule": "constant", "warmup_steps": 0}
    return {"data": data, "tokenizer": "bytes", "batch_size": 8, "seq_len": 32, "optimizer": optimizer}


@pytest.mark.slow
def test_a_tuned_module_agrees_with_its_model_more_often_than_the_untouched_one(job, tmp_path):
    def train(name, **options):
        return edtrainer.train(**job | options, out=tmp_path / name)

    config = write_config(tmp_path / "config", **DENSE)
    base = train("base", model=config, init="random", mtp={"weight": 0.3}, steps=60)
    rows = [{"text": row["text"][::-1]} for row in text_rows(80, seed=1)]
    other = {"data": write_rows(tmp_path / "other.jsonl", rows), "eval_fraction": 0.2}
    tuned = train("tuned", model=base.model, **other, steps=60)

    def agreement(name, model):
        run = train(name, model=model, **other, steps=1)
        return records(run.out, "baseline")[0]["mtp_agreement"]

    stale = shutil.copytree(tuned.model, tmp_path / "stale")
    module = {name: tensor for name, tensor in tensors(base.model).items() if name.startswith("mtp.")}
    save_file(tensors(tuned.model) | module, stale / "model.safetensors")
    untouched, trained = agreement("untouched", stale), agreement("trained", tuned.out)
    assert trained == pytest.approx(records(tuned.out, "eval")[-1]["mtp_agreement"])
    assert trained > untouched + 0.2


@pytest.mark.slow
@exhaustive
def test_qlora_trains_the_module_for_the_merged_model_and_leaves_it_out_of_the_adapter(job, tmp_path):
    base = write_with_mtp(tmp_path / "base", MODELS["glm4_moe"])
    lora = {"rank": 2, "keep": "adapter"}
    run = {"model": base, "out": tmp_path / "run", "quantize": "int8", "add_tokens": ["<a>"]}
    edtrainer.train(**job, **run, lora=lora, steps=1, samples={"prompts": ["the"], "max_new_tokens": 2})
    run = edtrainer.train(out=tmp_path / "run", lora={"keep": "all"}, steps=2)
    assert all("mtp_loss" in record for record in records(run.out))
    assert not any("layers.1." in name for name in tensors(run.out / "adapter", "adapter_model"))
    before, after = tensors(base), tensors(run.model)
    assert before.keys() == after.keys()
    join = "model.layers.1.eh_proj.weight"
    added = after[join] - np.asarray(dequantize(*quantize(before[join], 8)))
    assert np.linalg.matrix_rank(added, tol=1e-4) == 2
    assert_same(tensors(edtrainer.export(model=run.out, out=tmp_path / "again").model), after)


@pytest.mark.slow
@exhaustive
def test_the_export_has_the_names_that_came_and_fresh_copies_of_the_tables(job, tmp_path):
    base = write_with_mtp(tmp_path / "base", MODELS["glm4_moe"])
    # Only the module's experts are fused.
    before, stem = tensors(base), "model.layers.1.mlp.experts"
    parts = {
        n: [before.pop(f"{stem}.{e}.{n}_proj.weight") for e in range(12)] for n in ("gate", "up", "down")
    }
    before[f"{stem}.gate_up_proj"] = np.concatenate([parts["gate"], parts["up"]], 1)
    before[f"{stem}.down_proj"] = np.stack(parts["down"])
    save_file(before, base / "model.safetensors")

    run = edtrainer.train(**job, model=base, out=tmp_path / "run", steps=2, freeze="*layers.0.*")
    after = tensors(run.model)
    assert before.keys() == after.keys()
    assert 0 < np.abs(after[f"{stem}.gate_up_proj"] - before[f"{stem}.gate_up_proj"]).max() < 0.03
    for copy, own in {"embed_tokens": "model.embed_tokens", "shared_head.head": "lm_head"}.items():
        assert np.array_equal(after[f"model.layers.1.{copy}.weight"], after[f"{own}.weight"])
        assert not np.array_equal(after[f"{own}.weight"], before[f"{own}.weight"])
    assert_same(tensors(edtrainer.export(model=run.out, out=tmp_path / "again").model), after)
    with pytest.raises(UserError, match=r"trained weights \(.*mtp"):
        edtrainer.train(fork=run.out, out=tmp_path / "fork", steps=3, mtp={"weight": 0})


@pytest.mark.slow
@exhaustive
def test_a_continued_adapter_resumes_with_the_module_that_it_had(job, tmp_path):
    settings = FAMILIES["qwen3_next"] | {"num_hidden_layers": 1, "full_attention_interval": 1}
    base, first, run = write_with_mtp(tmp_path / "base", settings), tmp_path / "first", tmp_path / "run"
    job = job | {"lora": {"keep": "adapter"}, "checkpoint": {"every": 1}}
    edtrainer.train(**job | {"lora": {"rank": 2, "keep": "adapter"}}, model=base, out=first, steps=1)
    edtrainer.train(**job, model=first, out=run, steps=2)
    straight = records(run)[-1]
    shutil.rmtree(run / "checkpoints/2")
    shutil.rmtree(run / "adapter")
    edtrainer.train(out=run)
    resumed = records(run)[-1]
    assert resumed["time"] > straight["time"]
    assert all(resumed[name] == straight[name] for name in ("loss", "mtp_loss", "grad_norm"))


@pytest.mark.slow
@exhaustive
def test_a_run_with_images_that_keeps_only_its_adapter_resumes(tmp_path):
    base, run = write_tiny(tmp_path / "base", "qwen3_5"), tmp_path / "run"
    module = tensors(write_with_mtp(tmp_path / "text", CONFIGS["qwen3_5"]))
    before = module | tensors(base)
    save_file(before, base / "model.safetensors")
    options = {"data": write_colours(tmp_path, 4), "batch_size": 2, "cache_dir": tmp_path / "cache"}
    edtrainer.train(**options, model=base, out=run, lora={"rank": 2, "keep": "adapter"}, steps=1)
    after = tensors(edtrainer.train(out=run, lora={"keep": "all"}, steps=2).model)
    assert before.keys() == after.keys()
    assert not np.array_equal(after["mtp.fc.weight"], before["mtp.fc.weight"])
    assert_same(tensors(edtrainer.export(model=run, out=tmp_path / "again").model), after)


def test_the_module_is_exported_in_the_type_that_is_asked_for(tmp_path):
    base = write_with_mtp(tmp_path / "base", MODELS["glm4_moe"])
    exported = edtrainer.export(model=base, out=tmp_path / "out", dtype="bfloat16").model
    before, after = tensors(base), tensors(exported)
    assert after.keys() == before.keys()
    for name, tensor in before.items():
        is_router = ".mlp.gate." in name  # It stays exact, as in the model's own layers.
        expected = tensor if is_router else tensor.astype("bfloat16")
        assert after[name].tobytes() == expected.tobytes(), name


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_job_that_does_not_fit_is_refused_before_the_download(job, honours_ranges, tmp_path, monkeypatch):
    monkeypatch.setattr("edtrainer.planning.detect._host_memory", lambda: 1000)
    base = write_with_mtp(tmp_path / "base", DENSE)
    with flaky_hub(base) as hub, standing_in(hub, tmp_path / "hub"):
        hub.honours_ranges = honours_ranges
        with pytest.raises(UserError, match="does not fit"):
            edtrainer.train(**job, model="someone/tiny", out=tmp_path / "run", mtp={"weight": 0.1})
    assert bool(list(tmp_path.glob("hub/**/*.safetensors"))) != honours_ranges


def test_a_searched_selection_trains_the_module_only_if_asked(tmp_path):
    base, file = write_with_mtp(tmp_path / "base", DENSE), tmp_path / "trainable.json"
    file.write_text(json.dumps({"format": "edtrainer-trainable", "version": 2, "trainable": "all"}))
    options = {"model": base, "trainable": file, "seq_len": 32, "batch_size": 8}
    default, without, asked = (
        edtrainer.plan(**options, out=tmp_path / f"{weight}.yaml", mtp={"weight": weight}).disk_bytes
        for weight in (None, 0, 0.1)
    )
    assert default == without < asked


def test_a_weight_of_0_carries_the_module_and_the_plan_counts_one_that_trains(job, tmp_path):
    base = write_with_mtp(tmp_path / "base", DENSE)
    run = edtrainer.train(**job, model=base, out=tmp_path / "run", steps=1, mtp={"weight": 0})
    before, after = tensors(base), tensors(run.model)
    assert all(np.array_equal(after[name], before[name]) == name.startswith("mtp.") for name in before)
    assert json.loads((run.out / "run.json").read_text())["tuning"] == {}
    plans = [
        edtrainer.plan(
            model=base, seq_len=32, batch_size=8, out=tmp_path / f"{weight}.yaml", mtp={"weight": weight}
        )
        for weight in (0, None)
    ]
    assert plans[1].disk_bytes > 1.2 * plans[0].disk_bytes


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        (DENSE, {"mtp": {"weight": 0.2}}, r"no whole module .*: mtp\..* is missing"),
        (DENSE, {"mtp": {"joint": True}}, "mtp.joint has no effect"),
        ({}, {"mtp": {"weight": 0.2}}, "is for language models of the types deepseek_v3"),
        (DENSE | {"mtp_num_hidden_layers": 0}, {"init": "random", "mtp": {"weight": 0.2}}, "Set it to 1"),
    ],
)
def test_a_module_that_is_not_there_is_refused(job, settings, options, message, tmp_path):
    with pytest.raises(UserError, match=message):
        edtrainer.train(
            **job, **options, model=write_weights(tmp_path / "m", **settings), out=tmp_path / "run"
        )
