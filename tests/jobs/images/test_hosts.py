"""Rows with images on two real processes, each with a cache of its own."""

import shutil

import numpy as np
import pytest

from edtrainer.cli.main import main
from tests.exhaustive import exhaustive
from tests.helpers import records, write_rows
from tests.jobs.images.shapes import colour_rows, write_colours
from tests.processes import ended, hosts_running

pytestmark = pytest.mark.slow


def assert_same_run(run, expected):
    for kind in "train", "baseline", "eval":
        lines, wanted = records(run, kind), records(expected, kind)
        for name in "step", "batch_id", "scores/exact_match":
            assert [line.get(name) for line in lines] == [line.get(name) for line in wanted]
        np.testing.assert_allclose(
            [line["loss"] for line in lines], [line["loss"] for line in wanted], atol=1e-4
        )
    found, wanted = (
        [(line["text"], line["images"]) for line in records(each, "sample")] for each in (run, expected)
    )
    assert found == wanted and found


@exhaustive
def test_two_hosts_take_one_hosts_steps_and_one_resumes_their_run(model, tmp_path):
    rows = colour_rows(tmp_path, 20) + [{"prompt": f"Say {n}", "completion": str(n)} for n in range(4)]
    train = ["train", "--model", model, "--data", write_rows(tmp_path / "mixed.jsonl", rows)]
    train += ["--eval-data", write_colours(tmp_path, 3, seed=1), "--scores", "exact_match"]
    train += ["--lora.rank", 4, "--optimizer.lr", 0.01, "--batch-size", 2, "--seq-len", 64]
    train += ["--steps", 4, "--eval-every", 4, "--checkpoint.every", 2]
    one, two = tmp_path / "one", tmp_path / "two"

    def alone(out):
        assert main([str(each) for each in (*train, "--out", out, "--cache-dir", tmp_path / "cache")]) == 0

    alone(one)
    # One host has all the features already, and the other none.
    caches = tmp_path / "cache", tmp_path / "empty"
    with hosts_running(*([*train, "--out", two, "--cache-dir", cache] for cache in caches)) as hosts:
        ended(hosts, 0)
    assert_same_run(two, one)
    first, second = (
        {path.relative_to(cache) for path in cache.glob("image-features/*/*/*")} for cache in caches
    )
    assert first == second and first

    shutil.rmtree(two / "checkpoints/4")
    alone(two)
    assert_same_run(two, one)
