"""Offloading and tiles leave the result alone. A CPU has one memory, but JAX still tells two kinds apart."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import edtrainer
from edtrainer.config.update_rule import UpdateRule
from edtrainer.engine.offload import without_masters
from edtrainer.engine.optimizers.updates import OwnRates
from edtrainer.models.decoder import Decoder
from edtrainer.objectives.frozen import Frozen
from edtrainer.objectives.program import train_program
from edtrainer.planning.layouts import rank_layouts
from edtrainer.planning.workload import Workload
from edtrainer.sharding.rules import by_batch
from tests.devices import jobs_on
from tests.exhaustive import exhaustive
from tests.helpers import (
    architecture,
    mesh_of,
    noisy_params,
    packed_batch,
    records,
    text_rows,
    write_config,
    write_rows,
)

pytestmark = pytest.mark.usefixtures("one_device")
MIXTURE = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}


def two_steps(decoder, rule, micro_batches=1, **how):
    program = train_program(decoder, rule, 8, 32, micro_batches, **how)
    state, step = program.start(noisy_params(decoder.config, decoder.mesh), 0), program.compile()
    for seed in range(2):
        state, report = step(state, Frozen(), jax.device_put(packed_batch(seed), by_batch(decoder.mesh)))
    return (
        state,
        report,
        lambda batch: step(state, Frozen(), jax.device_put(batch, by_batch(decoder.mesh)))[0],
    )


def test_offloading_changes_no_weight_and_skips_a_bad_step():
    decoder = Decoder(architecture(hidden_size=64).config, mesh_of(fsdp=2), "bfloat16")
    rule = UpdateRule(lr=1e-4, weight_decay=0.1, clip_norm=0.1, state_dtype="int8")
    rates = OwnRates({"up": np.array([0, 2e-4], np.float32)[:, None, None]})
    plain, expected, _ = two_steps(decoder, rule, 2, own_rates=rates)
    state, report, go_on = two_steps(decoder, rule, 2, own_rates=rates, offload=True)
    assert state.params["up"].dtype == "bfloat16"
    large = [state.masters["up"], *(leaf for leaf in jax.tree.leaves(state.optimizer["up"]) if leaf.ndim)]
    assert {leaf.sharding.memory_kind for leaf in large} == {"pinned_host"}
    np.testing.assert_allclose(report.grad_norm, expected.grad_norm, rtol=1e-3)
    before = jax.tree.map(np.array, state._replace(step=None))
    after = go_on(packed_batch(0) | {"weights": np.full((8, 32), np.nan, np.float32)})
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(after._replace(step=None)), before)
    for name, weight in without_masters(after).params.items():
        # Each weight has moved by up to 2e-4. A gradient near 0 may round to the other sign.
        assert np.abs(weight - plain.params[name]).mean() < 2e-6, name


@pytest.mark.slow
def test_int8_state_is_widened_a_weight_at_a_time_with_the_same_result(monkeypatch):
    config = architecture(hidden_size=128, intermediate_size=1024, num_hidden_layers=8).config
    decoder, rule = Decoder(config, mesh_of(), remat="full"), UpdateRule(lr=1e-4, state_dtype="int8")
    scratch = train_program(decoder, rule, 1, 32, 1).compile().memory_analysis().temp_size_in_bytes
    by_weight, _, _ = two_steps(decoder, rule)
    gradients = sum(weight.nbytes for weight in by_weight.params.values())
    assert scratch < 1.6 * gradients  # A float32 copy of one moment would make it 2.
    monkeypatch.setattr("edtrainer.objectives.program.platform_of", lambda mesh: "gpu")
    for name, weight in two_steps(decoder, rule)[0].params.items():
        assert np.abs(weight - by_weight.params[name]).mean() < 1e-7, name


@pytest.mark.parametrize(
    ("settings", "mesh"), [({}, {"sp": 2, "tp": 2}), pytest.param(MIXTURE, {"ep": 2}, marks=pytest.mark.slow)]
)
def test_tiles_change_no_gradient(settings, mesh):
    config, rule = architecture(**settings).config, UpdateRule("sgd", lr=0.1)
    (whole, expected, _), (tiled, report, _) = (
        two_steps(Decoder(config, mesh_of(**mesh), remat=remat), rule) for remat in ("full", "tiled")
    )
    for found, wanted in zip(*map(jax.tree.leaves, [(tiled, report), (whole, expected)]), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5, rtol=1e-5)


@pytest.mark.slow
@exhaustive
def test_a_run_with_int8_state_goes_on_with_or_without_offloading_on_any_mesh(tmp_path, monkeypatch):
    options = {
        "model": write_config(tmp_path / "model", hidden_size=64),
        "data": write_rows(tmp_path / "rows.jsonl", text_rows(60)),
        "optimizer": {"lr": 0.01, "schedule": "constant", "warmup_steps": 0, "state_dtype": "int8"},
        "init": "random",
        "tokenizer": "bytes",
        "batch_size": 8,
        "dtype": "bfloat16",
        "eval_fraction": 0.1,
        "checkpoint": {"every": 1},
        "samples": {"prompts": ["a"], "max_new_tokens": 2},
    }
    monkeypatch.setattr(Workload, "on_cpu", lambda work: work)
    unbroken = edtrainer.train(**options, steps=6, out=tmp_path / "unbroken")

    def offloading(*arguments):
        best = rank_layouts(*arguments)[0]
        return [replace(best, layout=replace(best.layout, offload=True))]

    with monkeypatch.context() as patch:
        patch.setattr("edtrainer.runtime.placement.rank_layouts", offloading)
        edtrainer.train(**options, steps=2, out=tmp_path / "run")
        with jobs_on(devices=8):
            edtrainer.train(**options, steps=4, out=tmp_path / "run", mesh={"fsdp": 2, "tp": 2, "dp": 2})
    resumed = edtrainer.train(**options, steps=6, out=tmp_path / "run")
    found, expected = ([record["loss"] for record in records(run.out)] for run in (resumed, unbroken))
    assert found == pytest.approx(expected, rel=0.01)
    with pytest.raises(edtrainer.UserError, match="state-dtype.* is int8, and a fork cannot change"):
        edtrainer.train(
            fork=resumed.out, out=tmp_path / "fork", steps=8, optimizer={"state_dtype": "float32"}
        )
