"""Whole runs that train the vision tower, and runs that start from others."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import edtrainer
from tests.exhaustive import exhaustive
from tests.helpers import records, text_rows, write_rows
from tests.jobs.images.shapes import LORA, write_colours
from tests.models.towers.tiny import write_tiny

pytestmark = pytest.mark.slow
IN_TOWER = "model.visual.blocks.0.attn.qkv.weight"


def tensors(folder):
    return load_file(folder / "model.safetensors")


@pytest.fixture
def options(tmp_path):
    return {"data": write_colours(tmp_path, 8), "batch_size": 2, "steps": 2}


@exhaustive
def test_a_towers_adapters_train_and_reach_each_export(model, options, tmp_path, capsys):
    edtrainer.train(**options, **LORA, model=model, train_tower=True, out=(run := tmp_path / "run"))
    assert "and an image" in capsys.readouterr().err
    trained = tensors(run / "model")
    assert trained.keys() == tensors(model).keys()
    assert not np.array_equal(trained[IN_TOWER], tensors(model)[IN_TOWER])
    exported = tensors(edtrainer.export(model=run / "adapter", out=tmp_path / "merged").model)
    for name, tensor in trained.items():
        np.testing.assert_allclose(exported[name], tensor, atol=1e-6, err_msg=name)


@exhaustive
def test_a_checkpoint_of_a_run_on_text_goes_on_with_images(model, options, tmp_path):
    text = write_rows(tmp_path / "text.jsonl", text_rows(8))
    edtrainer.train(model=model, data=text, seq_len=32, steps=2, out=(first := tmp_path / "first"))
    edtrainer.train(**options, model=first / "checkpoints/2", out=tmp_path / "second")
    original, after = tensors(model), tensors(tmp_path / "second/model")
    assert after.keys() == original.keys()
    np.testing.assert_array_equal(after[IN_TOWER], original[IN_TOWER])
    projector = "model.visual.merger.linear_fc2.weight"
    assert not np.array_equal(after[projector], original[projector])


@exhaustive
def test_a_fork_may_leave_images_out_but_not_bring_them_in(model, options, tmp_path):
    text = {
        "data": write_rows(
            tmp_path / "text.jsonl", [{"prompt": f"{n}?", "completion": "x"} for n in range(8)]
        )
    }
    edtrainer.train(**options, **LORA, model=model, out=tmp_path / "images")
    edtrainer.train(**text, fork=tmp_path / "images", steps=3, out=tmp_path / "fork")
    assert records(tmp_path / "fork")[-1]["step"] == 3
    edtrainer.train(**options | text, **LORA, model=model, out=tmp_path / "text")
    with pytest.raises(edtrainer.UserError, match="the parent's data had no images"):
        edtrainer.train(data=options["data"], fork=tmp_path / "text", steps=3, out=tmp_path / "refused")


@exhaustive
@pytest.mark.parametrize("model_type", ["qwen3_vl", "gemma4"])
def test_from_random_weights_the_tower_trains_too(model_type, options, tmp_path):
    (write_tiny(tmp_path / "model", model_type) / "model.safetensors").unlink()
    options |= {"model": tmp_path / "model", "init": "random", "out": (run := tmp_path / "run")}
    schedule = {"schedule": "constant", "warmup_steps": 0}
    before = tensors(edtrainer.train(**options | {"steps": 1}, optimizer=schedule).model)
    after = tensors(edtrainer.train(out=run, steps=2).model)
    matrices = [name for name in after if "vis" in name and after[name].ndim == 2]
    assert matrices and not any(np.array_equal(before[name], after[name]) for name in matrices)
