"""An export is read back, and each way in which it could differ from the trainer's model is noticed."""

import json
import resource
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import edtrainer
from edtrainer.data.text.tokenizer import load_tokenizer
from edtrainer.hf import checkpoint_weights
from edtrainer.hf.export.proof import Proof
from edtrainer.hf.source import ModelSource, frozen_weights
from edtrainer.hf.weights.writing import export_reads, write_model
from edtrainer.hf.weights.written_weights import WrittenWeights
from edtrainer.io.folders import write_files
from edtrainer.models.tuning.tuning import Tuning
from edtrainer.runs.folder import RunFolder
from tests.helpers import architecture, text_rows, write_rows, write_weights
from tests.hf.test_quantized_files import in_fp8, write_both

pytestmark = pytest.mark.usefixtures("one_device")
BYTES = load_tokenizer("bytes")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("proof")
    write_files(write_weights(folder / "model"), BYTES.saved_files)
    out = edtrainer.export(model=folder / "model", out=folder / "out").model
    source = ModelSource.open(str(folder / "model"))
    proof = Proof(source.architecture, Tuning(), BYTES, chat=True)
    written = WrittenWeights(source.architecture, source.weights().tensor)
    for at in export_reads(source.architecture):
        written.read(*at)
    # All layers in one window, where the read-back takes one at a time.
    return out, proof, written, proof.trainer_logits(source.weights().tensor, window_bytes=2**30)


def change_json(name, **changes):
    return lambda out: (out / name).write_text(json.dumps(json.loads((out / name).read_text()) | changes))


def transpose_one_matrix(out):
    tensors, name = load_file(out / "model.safetensors"), "model.layers.1.self_attn.o_proj.weight"
    save_file(tensors | {name: tensors[name].T.copy()}, out / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (transpose_one_matrix, "layers.1.self_attn.o_proj.weight differs"),
        (lambda out: (out / "model.safetensors").write_bytes(b"short"), "not a whole safetensors"),
        (change_json("config.json", rope_theta=5e5), "another model"),
        (change_json("generation_config.json", eos_token_id=3), r"does not stop at '<\|eos\|>'"),
        (lambda out: (out / "chat_template.jinja").write_text("{{ messages[0].content }}"), "other ids"),
    ],
)
def test_an_export_that_differs_fails(exported, tmp_path, damage, message):
    out, proof, written, logits = exported
    damage(shutil.copytree(out, tmp_path / "copy"))
    with pytest.raises(edtrainer.RunFailed, match=message):
        proof.check_model(tmp_path / "copy", written, logits)


def test_a_sound_export_is_exact_and_a_rounded_one_says_how_far_it_is(exported, tmp_path, capsys):
    out, proof, written, logits = exported
    said = "export read back: logits within 0 on 96 tokens, the same ids, stops at '<|eos|>'"
    assert proof.check_model(out, written, logits) == said
    with pytest.raises(edtrainer.RunFailed, match="its logits differ"):  # As after a wrong merge.
        proof.check_model(out, written, 1.01 * logits)
    edtrainer.export(model=out, out=tmp_path, dtype="bfloat16")
    assert 1e-3 < float(capsys.readouterr().err.partition("within ")[2].split()[0]) < 0.3


def test_a_model_that_memory_cannot_hold_is_compared_by_its_weights(exported, tmp_path, capsys, monkeypatch):
    out, proof, written, _ = exported
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000))
    edtrainer.export(model=out, out=tmp_path / "narrow", dtype="bfloat16")
    assert "read back: the same weights, the same ids" in capsys.readouterr().err
    transpose_one_matrix(shutil.copytree(out, tmp_path / "copy"))
    with pytest.raises(edtrainer.RunFailed, match="layers.1.self_attn.o_proj.weight differs"):
        proof.check_weights(tmp_path / "copy", written)


def test_weights_are_as_readable_as_the_files_beside_them(exported):
    out = exported[0]
    assert (out / "model.safetensors").stat().st_mode == (out / "config.json").stat().st_mode


def test_weights_that_do_not_fit_on_the_disk_leave_no_export(exported, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(edtrainer.RunFailed, match="cannot be written.*File too large"):
            edtrainer.export(model=exported[0], out=tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_one_changed_value_in_one_expert_of_a_rounded_export_is_found(tmp_path):
    source = ModelSource.open(str(write_weights(tmp_path, model_type="mixtral", num_local_experts=4)))
    written = WrittenWeights(source.architecture, source.weights().tensor, "bfloat16")
    write_model(tmp_path, source.architecture, source.config_files(None), written.read, "bfloat16")
    proof = Proof(source.architecture, Tuning(), None)
    assert written.is_rounded and "the same weights" in proof.check_weights(tmp_path, written)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["model.layers.1.block_sparse_moe.experts.3.w2.weight"][5, 7] *= -1
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(edtrainer.RunFailed, match="experts.3.w2.weight differs"):
        proof.check_weights(tmp_path, written)


@pytest.mark.slow
def test_a_run_on_quantised_files_reads_back_though_its_export_is_rounded(tmp_path, capsys):
    model, data = (
        write_both(tmp_path, {}, *in_fp8([8, 8])[1:])[0],
        write_rows(tmp_path / "a.jsonl", text_rows(9)),
    )
    options = {"tokenizer": "bytes", "lora": {"rank": 2}, "optimizer": {"lr": 0.01}, "steps": 1}
    run = edtrainer.train(model=model, data=data, out=tmp_path / "run", **options)
    again = edtrainer.export(model=run.out, out=tmp_path / "again").model
    gaps = [float(said.split()[0]) for said in capsys.readouterr().err.split("logits within ")[1:]]
    assert len(gaps) == 2 and 1e-3 < min(gaps) <= max(gaps) < 0.3
    assert (again / "model.safetensors").read_bytes() == (run.model / "model.safetensors").read_bytes()


def test_a_checkpoint_is_read_once_for_an_export_whose_tensors_are_fused(tmp_path, monkeypatch):
    restored, phi3 = [], architecture(model_type="phi3")

    def restore(folder, abstract):
        restored.extend(abstract)
        return {name: np.zeros(array.shape, array.dtype) for name, array in abstract.items()}

    monkeypatch.setattr(checkpoint_weights, "restore_params", restore)
    monkeypatch.setattr(checkpoint_weights, "read_progress", lambda checkpoint: None)
    monkeypatch.setattr(RunFolder, "read_record", lambda run: SimpleNamespace(tuning={}))
    weights = checkpoint_weights.CheckpointWeights(
        tmp_path / "checkpoints/1", frozen_weights(RunFolder(tmp_path), phi3)
    )
    for name, index in export_reads(phi3):
        weights.tensor(name, index)
    assert sorted(restored) == sorted(phi3.weights)
