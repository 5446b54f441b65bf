"""Sigmoid routing's bias moves towards an even load."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import edtrainer
from edtrainer.config.update_rule import UpdateRule
from edtrainer.engine.terms import Outcome
from edtrainer.models.decoder import Decoder
from edtrainer.models.layers.experts import CHOICES, ROUTING_BIAS
from edtrainer.objectives.frozen import Frozen
from edtrainer.objectives.program import train_program
from edtrainer.objectives.routing_bias import with_biases_moved
from edtrainer.sharding.rules import by_batch
from tests.exhaustive import exhaustive
from tests.helpers import (
    architecture,
    mesh_of,
    noisy_params,
    packed_batch,
    text_rows,
    write_config,
    write_rows,
)
from tests.hf.test_quantized_files import BIAS, DEEPSEEK

pytestmark = pytest.mark.usefixtures("one_device")


def test_an_expert_above_its_layers_mean_goes_down_and_one_below_goes_up():
    choices = np.int32([[9, 1, 5, 5], [3, 2, 2, 2], [0, 0, 0, 0]])
    moved = with_biases_moved(0.5, {ROUTING_BIAS: np.ones((3, 4))}, Outcome({}, {CHOICES: choices}))
    assert moved[ROUTING_BIAS].tolist() == [[0.5, 1.5, 1, 1], [0.5, 1.5, 1.5, 1.5], [1, 1, 1, 1]]


@pytest.mark.slow
@exhaustive
def test_it_moves_alike_on_any_mesh_and_micro_batches():
    config, batch = architecture(**DEEPSEEK).config, packed_batch(0)

    def after_a_step(mesh, micro_batches):
        program = train_program(
            Decoder(config, mesh), UpdateRule(routing_bias_rate=0.25), 8, 32, micro_batches
        )
        params = noisy_params(config, mesh)
        before = np.array(params[ROUTING_BIAS])
        state, report = program.step(
            program.start(params, 0), Frozen(), jax.device_put(batch, by_batch(mesh))
        )
        return np.asarray(report.outcome.counts[CHOICES]), np.asarray(state.params[ROUTING_BIAS]) - before

    choices, moves = after_a_step(mesh_of(), 1)
    assert choices.sum() == 2 * np.count_nonzero(batch["segments"])
    np.testing.assert_allclose(moves, 0.25 * np.sign(choices.mean() - choices), atol=1e-6)
    np.testing.assert_equal(after_a_step(mesh_of(dp=2, ep=2), 2), (choices, moves))


@pytest.mark.slow
def test_pretraining_moves_it_by_default_and_a_model_without_one_refuses_a_rate(tmp_path):
    job = {
        "init": "random",
        "tokenizer": "bytes",
        "data": write_rows(tmp_path / "a.jsonl", text_rows(9)),
        "steps": 1,
    }
    run = edtrainer.train(**job, model=write_config(tmp_path / "mixture", **DEEPSEEK), out=tmp_path / "run")
    bias = load_file(run.model / "model.safetensors")[BIAS]
    assert (bias.min(), bias.max()) == pytest.approx((-0.001, 0.001))
    with pytest.raises(edtrainer.UserError, match="routing_bias_rate has no effect"):
        own = {"model": write_config(tmp_path / "dense"), "optimizer": {"routing_bias_rate": 0.1}}
        edtrainer.train(**job, **own, out=tmp_path / "other")
