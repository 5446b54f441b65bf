"""An export is read back, and each way in which it could differ from the trainer's model is noticed."""

import json
import shutil

import fsspec
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import edtrainer
from edtrainer.data.tokenizer import load_tokenizer
from edtrainer.io.files import to_path, write_files
from edtrainer.models.hf.remote_tensors import RemoteSafetensors
from edtrainer.models.tuning.tuning import Tuning
from edtrainer.pretrained.proof import Proof
from edtrainer.pretrained.source import ModelSource
from tests.helpers import write_weights

BYTES = load_tokenizer("bytes")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("proof")
    write_files(write_weights(folder / "model"), BYTES.saved_files)
    out = edtrainer.export(model=folder / "model", out=folder / "out").model
    source = ModelSource.open(str(folder / "model"))
    proof = Proof(source.architecture, Tuning(), BYTES, chat=True)
    # A window of one layer, where the export read all at once.
    return out, proof, proof.trainer_logits(source.weights().tensor, window_bytes=1)


def change_json(name, **changes):
    return lambda out: (out / name).write_text(json.dumps(json.loads((out / name).read_text()) | changes))


def transpose_one_matrix(out):
    tensors, name = load_file(out / "model.safetensors"), "model.layers.1.self_attn.o_proj.weight"
    save_file(tensors | {name: tensors[name].T.copy()}, out / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (transpose_one_matrix, "its logits differ"),
        (lambda out: (out / "model.safetensors").write_bytes(b"short"), "not a whole safetensors"),
        (change_json("config.json", rope_theta=5e5), "another model"),
        (change_json("generation_config.json", eos_token_id=3), r"does not stop at '<\|eos\|>'"),
        (lambda out: (out / "chat_template.jinja").write_text("{{ messages[0].content }}"), "other ids"),
    ],
)
def test_an_export_that_differs_fails(exported, tmp_path, damage, message):
    out, proof, logits = exported
    damage(shutil.copytree(out, tmp_path / "copy"))
    with pytest.raises(edtrainer.RunFailed, match=message):
        proof.check_model(tmp_path / "copy", logits)


def test_a_sound_export_is_exact_and_a_rounded_one_says_how_far_it_is(exported, tmp_path, capsys):
    out, proof, logits = exported
    said = "export read back: logits within 0 on 96 tokens, the same ids, stops at '<|eos|>'"
    assert proof.check_model(out, logits) == said
    edtrainer.export(model=out, out=tmp_path, dtype="bfloat16")
    assert 1e-3 < float(capsys.readouterr().err.partition("within ")[2].split()[0]) < 0.3


def test_tensors_in_a_bucket_are_read_by_range(exported):
    fsspec.filesystem("memory").put_file(str(exported[0] / "model.safetensors"), "/ranged/model.safetensors")
    remote = RemoteSafetensors([to_path("memory://ranged/model.safetensors")])
    for name, tensor in load_file(exported[0] / "model.safetensors").items():
        for part in (), (slice(3, 9), slice(2, 5))[: tensor.ndim]:
            np.testing.assert_array_equal(remote.read(name, part), tensor[part], strict=True)
