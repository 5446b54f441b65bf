"""What a LoRA run keeps, what it checks of its base, and how its adapter is used and trained further."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import edtrainer
from edtrainer.io.errors import UserError
from edtrainer.jobs.stages import disk
from tests.bucket import run_bucket
from tests.exhaustive import exhaustive
from tests.helpers import records, text_rows, write_rows, write_weights
from tests.processes import edtrainer_process

ADAPTER = "adapter/adapter_model.safetensors"


@pytest.fixture(scope="module")
def inputs(tuning, tmp_path_factory):
    held_out = write_rows(tmp_path_factory.mktemp("inputs") / "held.jsonl", text_rows(9, seed=1))
    return tuning | {"eval_data": held_out, "seq_len": 64}


@pytest.fixture(scope="module")
def qlora(inputs):
    return inputs | {"lora": {"rank": 2}, "quantize": "nf4", "add_tokens": [f"<{n}>" for n in range(9)]}


@pytest.fixture(scope="module")
def whole(qlora, tmp_path_factory):
    """A run that keeps everything."""
    return edtrainer.train(**qlora, steps=3, out=tmp_path_factory.mktemp("runs") / "whole")


def loss_of(model, inputs, **options):
    return edtrainer.evaluate(model=model, data=inputs["eval_data"], seq_len=64, **options).loss


def change_one_matrix(model):
    tensors = load_file(path := model / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][24:] *= 2
    save_file(tensors, path)


@pytest.mark.usefixtures("eight_devices")
def test_a_qlora_adapter_and_its_run_are_held_as_they_trained_and_give_trainings_loss(whole, inputs):
    tokens = np.arange(3, 35)[None]
    merged = edtrainer.load_model(whole.model).logits(tokens)
    for name in (whole.adapter, whole.out):
        assert loss_of(name, inputs) == pytest.approx(whole.eval_loss, abs=1e-6)
        model = edtrainer.load_model(name)
        types = {name: str(array.dtype) for name, array in model.params.items()}
        assert (types["up.codes"], types["embedding"], types["up.lora_a"]) == ("uint8", "bfloat16", "float32")
        np.testing.assert_allclose(model.logits(tokens), merged, atol=1e-4)


def test_the_export_of_a_qlora_adapter_is_the_model_that_trained(whole, tmp_path):
    exported = load_file(edtrainer.export(model=whole.adapter, out=tmp_path).model / "model.safetensors")
    for name, tensor in load_file(whole.model / "model.safetensors").items():
        np.testing.assert_allclose(exported[name], tensor, atol=1e-6)


def test_an_adapter_refuses_a_changed_base_unless_it_has_no_fingerprint(whole, inputs, tmp_path):
    adapter, base = shutil.copytree(whole.adapter, tmp_path / "adapter"), tmp_path / "base"
    config = json.loads((path := adapter / "adapter_config.json").read_text())
    path.write_text(json.dumps(config | {"base_model_name_or_path": str(base)}))
    edtrainer.export(model=inputs["model"], out=base, dtype="float32")
    edtrainer.load_model(adapter)  # The same values, in another type and place.
    change_one_matrix(base)
    with pytest.raises(UserError, match=f"trained on other weights than its base, {base}"):
        loss_of(adapter, inputs)
    (adapter / "adapter_base.json").unlink()
    assert "up" in edtrainer.load_model(adapter).params


def test_a_run_is_compared_with_its_base_after_tokens_were_added(whole, inputs):
    result = edtrainer.evaluate(
        model=whole.out, against=inputs["model"], tokenizer="bytes", data=inputs["eval_data"], seq_len=64
    )
    [source] = result.against.sources.values()
    assert source.metrics["loss"].model == pytest.approx(whole.eval_loss, abs=1e-5)
    # Apart from this, the base has two more rows, and is not quantised.
    assert source.metrics["loss"].base == pytest.approx(
        loss_of(inputs["model"], inputs, tokenizer="bytes"), abs=0.02
    )


def test_a_runs_config_stands_for_the_model_that_it_trained(whole, inputs):
    result = edtrainer.evaluate(whole.out / "config.yaml", data=inputs["eval_data"])
    assert result.loss == pytest.approx(whole.eval_loss, abs=1e-6)


def test_a_run_that_cannot_fit_its_disk_stops_before_it_writes(qlora, tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "free_bytes", lambda folder: 150_000)
    with pytest.raises(UserError, match=r"(?s)146 KiB free.*--lora.keep adapter"):
        edtrainer.train(**qlora | {"lora": {"rank": 2, "keep": "all"}}, steps=3, out=tmp_path / "run")
    with pytest.raises(UserError, match=r"(?s)30 x .* of checkpoints.*--checkpoint.keep-every"):
        edtrainer.train(**qlora, steps=30, checkpoint={"keep_every": 1}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_plan_counts_the_bytes_of_the_arrays_that_the_run_writes(whole, qlora, tmp_path):
    def tensor_bytes(path):
        return sum(tensor.nbytes for tensor in load_file(path).values())

    options = {name: qlora[name] for name in ("model", "tokenizer", "lora", "quantize", "add_tokens")}
    alone, both = (
        edtrainer.plan(**options | {"lora": {"rank": 2, "keep": keep}}, steps=3, out=tmp_path / "plan.yaml")
        for keep in ("adapter", "all")
    )
    # The adapter, and one checkpoint of it with Adam's two moments.
    assert alone.disk_bytes == 4 * tensor_bytes(whole.out / ADAPTER)
    held = edtrainer.load_model(whole.out).params
    frozen = sum(array.nbytes for name, array in held.items() if "lora" not in name and "rows" not in name)
    assert both.disk_bytes - alone.disk_bytes == frozen + tensor_bytes(whole.model / "model.safetensors")


@pytest.mark.slow
def test_short_of_disk_a_run_keeps_the_adapter_alone_and_still_resumes_forks_and_exports(
    whole, qlora, tmp_path, monkeypatch, capsys
):
    base = shutil.copytree(qlora["model"], tmp_path / "base")
    options = qlora | {"model": base, "out": tmp_path / "run"}
    with monkeypatch.context() as patch:
        patch.setattr(disk, "free_bytes", lambda folder: 150_000)
        edtrainer.train(**options, steps=2)
    assert "keeps the adapter alone" in capsys.readouterr().err
    fork = edtrainer.train(fork=tmp_path / "run", steps=3, lora={"keep": "all"}, out=tmp_path / "fork")
    run = edtrainer.train(**options, steps=3)
    assert run.model == run.adapter and not {"model", "start"} & {path.name for path in run.out.iterdir()}
    for other in (run, fork):
        np.testing.assert_equal(load_file(other.out / ADAPTER), load_file(whole.out / ADAPTER))
    assert loss_of(run.out, qlora) == pytest.approx(whole.eval_loss, abs=1e-6)
    answers = [edtrainer.generate(model=m, prompt="the", max_new_tokens=8) for m in (run.out, whole.model)]
    assert answers[0] == answers[1]
    exported = edtrainer.export(model=run.out, out=tmp_path / "merged").model
    np.testing.assert_equal(*(load_file(each / "model.safetensors") for each in (exported, whole.model)))

    change_one_matrix(base)
    for use in (lambda: edtrainer.train(**options, steps=4), lambda: loss_of(run.out, qlora)):
        with pytest.raises(UserError, match=f"the weights of {base} have changed"):
            use()
    assert loss_of(fork.out, qlora) == pytest.approx(whole.eval_loss, abs=1e-6)


@pytest.mark.slow
def test_a_lora_run_as_the_model_goes_on_as_its_adapter_does(whole, inputs, tmp_path):
    given = inputs | {"add_tokens": ["<more>"], "tokenizer": None, "steps": 1}
    from_run, from_adapter = (
        edtrainer.train(**given | {"model": model}, out=tmp_path / model.name)
        for model in (whole.out, whole.adapter)
    )
    ours, theirs = (load_file(run.out / ADAPTER) for run in (from_run, from_adapter))
    assert ours.keys() == theirs.keys() == load_file(whole.out / ADAPTER).keys()
    for name in ours:  # The new row starts from the mean, with or without the rows that trained.
        rows = slice(9 if "token" in name else None)
        np.testing.assert_allclose(ours[name][rows], theirs[name][rows], atol=1e-4)
    for name in ("adapter_config.json", "adapter_base.json"):
        assert (from_run.adapter / name).read_text() == (from_adapter.adapter / name).read_text()
    assert edtrainer.train(**given | {"model": whole.out, "steps": 2}, out=from_run.out).adapter


@pytest.mark.slow
def test_merging_trains_all_weights_and_a_run_that_began_so_unasked_resumes_so(whole, inputs, tmp_path):
    given = inputs | {"tokenizer": None, "steps": 1}
    for model in (whole.adapter, whole.out):
        run = edtrainer.train(**given | {"model": model}, from_adapter="merge", out=tmp_path / model.name)
        assert run.adapter is None
        assert records(run.out, "baseline")[0]["loss"] == pytest.approx(whole.eval_loss, abs=1e-5)

    # As the release without that option wrote it.
    record = json.loads((run.out / "run.json").read_text())
    del record["options"]["from_adapter"]
    (run.out / "run.json").write_text(json.dumps(record))
    config = run.out / "config.yaml"
    config.write_text(config.read_text().replace("from_adapter: merge\n", ""))
    resumed = edtrainer.train(**given | {"model": whole.out, "steps": 2}, out=run.out)
    assert (resumed.steps, resumed.adapter) == (2, None)


@pytest.mark.slow
@exhaustive
def test_an_adapter_on_a_checkpoint_outlives_it_and_so_does_an_export_beside_it(inputs, tmp_path):
    options = inputs | {"checkpoint": {"every": 1}, "out": tmp_path / "full"}
    checkpoint = edtrainer.train(**options, steps=2).out / "checkpoints/1"
    beside = edtrainer.export(model=checkpoint, out=checkpoint.with_name("step-1-hf")).model
    with pytest.raises(UserError, match="may delete it"):
        edtrainer.export(model=checkpoint, out=checkpoint.with_name("150"))
    tuned = edtrainer.train(
        **inputs | {"model": checkpoint}, lora={"rank": 2}, steps=1, out=tmp_path / "lora"
    )
    edtrainer.train(**options, steps=4)
    assert not checkpoint.exists()
    assert loss_of(tuned.adapter, inputs) == pytest.approx(tuned.eval_loss, abs=1e-6)
    assert loss_of(beside, inputs) == pytest.approx(records(tuned.out, "baseline")[0]["loss"], abs=1e-5)


@exhaustive
@pytest.mark.slow
def test_a_run_in_a_bucket_leaves_an_export_among_its_checkpoints(inputs):
    run, export = "gs://bucket/run", "run/checkpoints/step-1-hf"
    train = ["train", "--model", inputs["model"], "--data", inputs["data"], "--tokenizer", "bytes"]
    train += ["--seq-len", 64, "--lora.rank", 2, "--lora.keep", "adapter", "--out", run]
    with run_bucket() as bucket:
        for command in (
            [*train, "--steps", 1],
            ["export", "--model", run, "--out", f"gs://bucket/{export}"],
            [*train, "--steps", 2],
        ):
            done = edtrainer_process(*command, JAX_NUM_CPU_DEVICES="1", **bucket.variables)
            assert not done.returncode, done.stderr
    assert {f"{export}/model.safetensors", "run/checkpoints/2/commit_success.txt"} <= bucket.objects.keys()


@pytest.mark.reference
def test_peft_merges_added_rows_into_a_tied_table_once(inputs, tmp_path):
    import torch
    from peft import AutoPeftModelForCausalLM

    base = write_weights(tmp_path / "base", tie_word_embeddings=True)
    options = inputs | {"model": base, "eval_data": None, "add_tokens": ["cat"], "lora": {"rank": 2}}
    run, tokens = edtrainer.train(**options, steps=2, out=tmp_path / "run"), np.arange(240, 264)[None]
    merged = AutoPeftModelForCausalLM.from_pretrained(run.adapter).merge_and_unload()
    expected = edtrainer.load_model(run.model).logits(tokens)
    np.testing.assert_allclose(merged(torch.tensor(tokens)).logits.detach(), expected, atol=1e-4)
