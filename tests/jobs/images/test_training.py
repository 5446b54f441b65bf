"""Whole runs on rows with images."""

import re
import shutil

import numpy as np
import pytest

import edtrainer
from edtrainer import UserError
from tests.exhaustive import exhaustive
from tests.helpers import records, write_rows, write_weights
from tests.jobs.images.shapes import ASKED, LORA, colour_rows, write_colours


def column(run, name="loss"):
    return [line[name] for line in records(run)]


@pytest.fixture
def options(model, tmp_path):
    return {"model": model, "cache_dir": tmp_path / "cache", **LORA}


@pytest.mark.slow
def test_a_model_learns_to_look_and_the_tower_runs_once_on_each_image(
    options, tmp_path, through_tower, capsys
):
    data, held_out = write_colours(tmp_path, 24), write_colours(tmp_path, 6, seed=1)
    run = tmp_path / "run"
    options |= {"data": data, "eval_data": held_out, "scores": "exact_match"}
    edtrainer.train(**options, batch_size=2, steps=80, out=run)
    assert records(run, "baseline")[0]["scores/exact_match"] < 0.5
    assert records(run, "eval")[-1]["scores/exact_match"] == 1
    assert len(through_tower) == len(set(through_tower)) == 30
    # The samples ask the same, so only their images tell them apart.
    assert len(set(re.findall(r'<img src="(data:image/jpeg[^"]+)"', (run / "report.html").read_text()))) == 3

    evaluated = edtrainer.evaluate(model=run)
    assert evaluated.loss == pytest.approx(records(run, "eval")[-1]["loss"], abs=1e-4)
    assert "not the rows" not in capsys.readouterr().err
    answers = edtrainer.generate(model=run, prompt_file=held_out, max_new_tokens=3).completions
    assert "".join(each.content for each in answers) == "rgbrgb"


@pytest.mark.slow
def test_neither_the_cache_the_mesh_nor_a_resume_changes_a_step(options, tmp_path, request, through_tower):
    rows = colour_rows(tmp_path, 90)
    rows += [{"prompt": "<image>or<image>?", "completion": "both", "images": ["0-1.png", "0-2.png"]}]
    rows += [{"prompt": f"Say {number}", "completion": str(number)} for number in range(9)]
    options |= {"data": write_rows(tmp_path / "mixed.jsonl", rows), "batch_size": 4, "seq_len": 128}
    options |= {"steps": 4, "checkpoint": {"every": 2}}
    edtrainer.train(**options, out=(run := tmp_path / "cached"))
    losses, batches = column(run), column(run, "batch_id")
    assert len(through_tower) < 60  # Only those that the run reaches.

    shutil.rmtree(run / "checkpoints/4")
    shutil.rmtree(tmp_path / "cache")
    edtrainer.train(**options, out=run)
    assert (column(run)[-2:], column(run, "batch_id")[-2:]) == (losses[2:], batches[2:])

    request.getfixturevalue("eight_devices")
    other = tmp_path / "pixels"
    edtrainer.train(**options, images={"cache": False}, mesh={"fsdp": 4, "tp": 2}, out=other)
    assert column(other, "batch_id") == batches
    np.testing.assert_allclose(column(other), losses, rtol=2e-4)


@pytest.mark.slow
@exhaustive
def test_dpo_gives_the_same_steps_merged_and_plain(options, tmp_path, through_tower):
    pairs = [
        {"image": row["image"], "prompt": ASKED * 20, "chosen": row["completion"], "rejected": "none"}
        for row in colour_rows(tmp_path, 12)
    ]
    options |= {"data": write_rows(tmp_path / "pairs.jsonl", pairs), "batch_size": 2, "steps": 4}
    for name in "merged", "plain":
        edtrainer.train(**options, share_prefixes=name == "merged", out=tmp_path / name)
    assert column(tmp_path / "plain")[0] == pytest.approx(np.log(2), abs=1e-4)
    assert column(tmp_path / "plain")[-1] < 0.69
    np.testing.assert_allclose(column(tmp_path / "merged"), column(tmp_path / "plain"), rtol=1e-3)
    assert len(through_tower) == len(set(through_tower))


@pytest.mark.slow
@pytest.mark.parametrize("tower", [False, True])
@exhaustive
def test_grpo_trains_on_what_it_sampled_from_the_images(options, tmp_path, through_tower, tower):
    def varied(completion_ids, **_):
        return [ids[0] % 2 for ids in completion_ids]

    rl = {"prompts": 3, "group_size": 4, "max_new_tokens": 3, "iterations": 2}
    options |= {"data": write_colours(tmp_path, 3), "rewards": [varied], "rl": rl, "train_tower": tower}
    edtrainer.train(**options, steps=4, out=(run := tmp_path / "run"))
    # The step finds the sampler's log-probabilities only if both saw the same images.
    assert max(column(run, "sampler_gap")[::2]) < 1e-4 and min(column(run, "grad_norm")) > 0
    assert len(through_tower) == (6 if tower else 3)
    assert "<img src=" in (run / "report.html").read_text()


def test_what_cannot_take_images_says_so(model, tmp_path):
    given = {"data": write_colours(tmp_path, 3), "out": tmp_path / "run", "steps": 1}
    blind = {"model": write_weights(tmp_path / "blind"), "tokenizer": "bytes", "chat_template": "plain"}
    for options, message in [
        (blind, r"line 1: .*`image`(?s:.*)Use a model that takes images"),
        ({"model": model, "streaming": True}, "line 1: this row has an image, and a stream takes only text"),
        ({"model": model, "init": "random", "train_tower": False}, "a frozen tower would stay so"),
        ({"model": model, "teacher": model}, "a teacher is not shown"),
        ({"model": model, "train_tower": True, "images": {"cache": True}}, "the tower trains"),
    ]:
        with pytest.raises(UserError, match=message):
            edtrainer.train(**given, **options)
