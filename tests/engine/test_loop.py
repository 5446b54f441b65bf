"""The engine on a problem that is not text: least squares, with a second term of another weight."""

import contextlib
import functools
import itertools
import json
import os
import signal
import threading
import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from edtrainer.engine import steering
from edtrainer.engine.checkpoints import Checkpoints, saved_steps
from edtrainer.engine.evaluation import mean_outcome
from edtrainer.engine.feed import Feed
from edtrainer.engine.loop import Loop
from edtrainer.engine.state import abstract_state, initial_state
from edtrainer.engine.step import checksum, make_train_step
from edtrainer.engine.terms import Outcome, WeightedSum
from edtrainer.io.errors import Interrupted, RunFailed, UserError
from edtrainer.sharding.hosts import Hosts
from edtrainer.sharding.rules import by_batch
from tests.helpers import mesh_of

OPTIMIZER = optax.sgd(0.05, momentum=0.5)
FROZEN = {"offset": np.float32(0.25)}


def two_terms(params, frozen, batch, key):
    prediction = batch["x"] @ params["w"] + frozen["offset"]
    fit = WeightedSum(jnp.sum(batch["weight"] * (prediction - 1) ** 2), batch["weight"].sum())
    size = WeightedSum(jnp.sum(0.1 * prediction**2), jnp.float32(len(prediction)))
    mean_x = WeightedSum(batch["x"].sum(0), size.weight)
    return Outcome({"fit": fit, "size": size}, {"tokens": jnp.int32(len(prediction))}, {"x": mean_x})


def batch_at(index):
    random = np.random.default_rng(index)
    weight = np.float32([9, 0, 0, 1, 0, 0, 0, 0])
    return {"x": random.normal(size=(8, 4)).astype(np.float32), "weight": random.permutation(weight)}


@functools.cache
def engine(micro_batches=1, **sizes):
    mesh = mesh_of(**sizes)
    params = {
        "w": jax.ShapeDtypeStruct((4,), jnp.float32, sharding=NamedSharding(mesh, PartitionSpec("fsdp")))
    }
    abstract = abstract_state(params, OPTIMIZER, mesh)
    return mesh, abstract, make_train_step(two_terms, OPTIMIZER, mesh, abstract, micro_batches)


class Tracker:
    def __init__(self, write):
        self.write = lambda record: record["kind"] == "saved" or write(record)

    def phase(self, *_):
        return contextlib.nullcontext()

    before_step = sync = phase


def run(folder, last_step, source=batch_at, layout=None, write=None, online=None, **loop):
    mesh, abstract, step = engine(**(layout or {}))
    hosts, written = Hosts(), []
    with Checkpoints(folder, 2, hosts) as checkpoints:
        if checkpoints.newest:
            state, start = checkpoints.restore(abstract)
        else:
            params = {"w": jax.device_put(np.zeros(4, np.float32), abstract.params["w"].sharding)}
            state, start = initial_state(params, OPTIMIZER, 0, abstract), 0
        with Feed(((source(index), index + 1) for index in itertools.count(start)), by_batch(mesh)) as feed:
            parts = mesh, hosts, Tracker(write or written.append), checkpoints, last_step
            loop = Loop(lambda state, batch: step(state, FROZEN, batch), *parts, **{"save_every": 100} | loop)
            state = loop.run(state, online(start) if online else feed)
    return np.asarray(state.params["w"]), written


def by_hand(indices, batch_for=lambda index, w: batch_at(index)):
    w = velocity = np.zeros(4)
    for index in indices:
        batch = batch_for(index, w)
        prediction = batch["x"] @ w + 0.25
        slope = 2 * batch["weight"] * (prediction - 1) / batch["weight"].sum() + 0.2 * prediction / 8
        velocity = 0.5 * velocity + slope @ batch["x"]
        w = w - 0.05 * velocity
    return w


def poisoned(*indices):
    return lambda index: (
        batch_at(index) | ({"x": np.full((8, 4), np.nan, np.float32)} if index in indices else {})
    )


@pytest.mark.parametrize("layout", [{}, {"fsdp": 2, "micro_batches": 4}], ids=str)
def test_each_term_is_divided_once_by_its_own_global_weight(tmp_path, layout):
    w, written = run(tmp_path, 5, layout=layout)
    np.testing.assert_allclose(w, by_hand(range(5)), atol=1e-6)
    assert [record["step"] for record in written] == [1, 2, 3, 4, 5]


def test_resumes_after_the_last_batch_consumed_on_another_mesh(tmp_path):
    run(tmp_path, 4, save_every=1)
    assert saved_steps(tmp_path) == [3, 4]
    w, written = run(tmp_path, 6, layout={"fsdp": 2, "micro_batches": 4})
    np.testing.assert_allclose(w, by_hand(range(6)), atol=1e-6)
    assert [record["step"] for record in written] == [5, 6]


def test_a_vector_metric_is_a_list_of_means(tmp_path):
    _, written = run(tmp_path, 1, layout={"fsdp": 2, "micro_batches": 4})
    assert written[0]["x"] == pytest.approx(batch_at(0)["x"].mean(0).tolist(), abs=1e-6)
    batches = [batch_at(0), batch_at(1)]
    record = mean_outcome(two_terms({"w": np.zeros(4)}, FROZEN, batch, None) for batch in batches)
    assert record["x"] == pytest.approx(np.mean([batch["x"] for batch in batches], (0, 1)).tolist(), abs=1e-6)


def test_an_online_source_sees_the_live_weights_through_a_save_and_a_resume(tmp_path):
    def rollout(index, w):
        return batch_at(index) | {"x": batch_at(index)["x"] + np.float32(3 * w)}

    class Online:
        def __init__(self, cursor):
            self.cursor = cursor

        def next_batch(self, state):
            batch, self.cursor = rollout(self.cursor, np.array(state.params["w"])), self.cursor + 1
            return batch, self.cursor

    run(tmp_path, 3, online=Online)
    w, written = run(tmp_path, 6, online=Online)
    assert [record["step"] for record in written] == [4, 5, 6]
    np.testing.assert_allclose(w, by_hand(range(6), rollout), atol=1e-6)
    assert not np.allclose(w, by_hand(range(6)), atol=1e-2)


@pytest.mark.parametrize("replicas", [1, 2])
def test_carried_state_passes_through_the_micro_batches_in_order(replicas):
    def centred(params, frozen, batch, key, mean):
        prediction = (batch["x"] - mean) @ params["w"]
        fit = WeightedSum(jnp.sum(batch["weight"] * (prediction - 1) ** 2), batch["weight"].sum())
        return Outcome({"fit": fit}), 0.5 * mean + 0.5 * batch["x"].mean(0), prediction

    mesh, sgd, zeros = mesh_of(dp=replicas), optax.sgd(0.05), np.zeros(4, np.float32)
    params = {"w": jax.device_put(zeros, NamedSharding(mesh, PartitionSpec()))}
    abstract = abstract_state(params, sgd, mesh, zeros)
    step = make_train_step(centred, sgd, mesh, abstract, 4, replica_dtype="float32")
    state, w, mean = initial_state(params, sgd, 0, abstract, zeros.copy()), np.zeros(4), np.zeros(4)
    for batch in map(batch_at, range(2)):
        state, _ = step(state, None, batch)
        gradient = 0
        for rows in np.arange(8).reshape(replicas, 4, -1).swapaxes(0, 1).reshape(4, -1):
            x, weight = batch["x"][rows], batch["weight"][rows]
            gradient += 2 * weight * ((x - mean) @ w - 1) @ (x - mean) / batch["weight"].sum()
            mean = 0.5 * mean + 0.5 * x.mean(0)
        w = w - 0.05 * gradient
    np.testing.assert_allclose(state.params["w"], w, atol=1e-6)
    np.testing.assert_allclose(state.carried, mean, atol=1e-6)


def test_a_step_that_is_not_finite_is_reported_and_reaches_no_state(tmp_path, capsys):
    w, written = run(tmp_path, 5, poisoned(2))
    np.testing.assert_allclose(w, by_hand([0, 1, 3, 4]), atol=1e-6)
    assert [record["step"] for record in written if record.get("skipped")] == [3]
    assert "step 3 is not finite" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("last_step", "reported"), [(50, "from step 2 to step 6"), (3, "from step 2 to step 3")]
)
def test_steps_that_stay_non_finite_end_the_run_and_keep_the_sound_checkpoint(tmp_path, last_step, reported):
    with pytest.raises(RunFailed, match=reported):
        run(tmp_path, last_step, poisoned(*range(1, 50)), save_every=1)
    assert saved_steps(tmp_path) == [1]


def test_sigterm_saves_and_the_run_goes_on_unchanged(tmp_path):
    def write(record):
        if record["step"] == 2:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(Interrupted, match="SIGTERM"):
        run(tmp_path, 30, write=write)
    assert 2 <= saved_steps(tmp_path)[-1] < 30
    np.testing.assert_allclose(run(tmp_path, 30)[0], by_hand(range(30)), atol=1e-5)


def test_evaluation_is_periodic_and_after_the_last_step(tmp_path):
    _, written = run(tmp_path, 5, evaluate=lambda state, stop: {"seen": int(state.step)}, eval_every=2)
    assert [(record["step"], record["seen"]) for record in written if record["kind"] == "eval"] == [
        (2, 2),
        (4, 4),
        (5, 5),
    ]


def test_a_slow_source_shows_as_data_wait(tmp_path):
    _, written = run(tmp_path, 12, lambda index: time.sleep(0.03) or batch_at(index))
    assert all(0 <= record["data_wait_s"] <= record["step_time_s"] for record in written)
    assert sum(record["data_wait_s"] for record in written) > 0


def test_an_error_in_the_source_reaches_the_caller_after_a_save(tmp_path):
    with pytest.raises(ZeroDivisionError):
        run(tmp_path, 5, lambda index: batch_at(index + 0 // (2 - index)))
    assert saved_steps(tmp_path) == [2]
    np.testing.assert_allclose(run(tmp_path, 5)[0], by_hand(range(5)), atol=1e-6)


def test_a_stalled_source_does_not_hold_up_a_stop(tmp_path):
    saved = threading.Event()

    def write(record):
        if record["step"] == 3:
            # To the reporter's own thread, once the loop waits: the kernel may choose any thread.
            saved.wait(0.3)
            signal.raise_signal(signal.SIGTERM)

    def stalls(index):
        while index == 3 and not saved_steps(tmp_path):
            saved.wait(0.05)
        return batch_at(index)

    with pytest.raises(Interrupted, match="after step 3"):
        run(tmp_path, 5, stalls, write=write)
    np.testing.assert_allclose(run(tmp_path, 5)[0], by_hand(range(5)), atol=1e-6)


def test_a_run_whose_last_step_is_not_finite_is_saved_but_no_success(tmp_path):
    with pytest.raises(RunFailed, match="last step"):
        run(tmp_path, 4, poisoned(3))
    assert saved_steps(tmp_path) == [4]


def cut_short(path):
    path.write_bytes(path.read_bytes()[:10])


def flip_a_weight(w):
    return lambda path: path.write_bytes(
        path.read_bytes().replace(w.tobytes(), (-w * [1, -1, -1, -1]).astype("f4").tobytes())
    )


@pytest.mark.parametrize("damage", ["cut", "changed", "removed"])
def test_a_damaged_checkpoint_is_named_passed_over_and_kept(tmp_path, capsys, damage):
    w, _ = run(tmp_path, 2, save_every=1)
    for path in list((tmp_path / "2" / "params").rglob("d/*")):
        {"cut": cut_short, "changed": flip_a_weight(w), "removed": os.remove}[damage](path)
    w, written = run(tmp_path, 3, save_every=1)
    assert [record["step"] for record in written] == [2, 3]
    np.testing.assert_allclose(w, by_hand(range(3)), atol=1e-6)
    assert f"{tmp_path / '2'}: this checkpoint" in capsys.readouterr().err
    assert (tmp_path / "damaged-2-1" / "rest").is_dir()


def test_a_checkpoint_that_is_only_out_of_reach_is_not_passed_over(tmp_path, monkeypatch):
    def unreachable():
        raise ValueError("UNAVAILABLE: 503 from the bucket")

    run(tmp_path, 2, save_every=1)
    monkeypatch.setattr("edtrainer.engine.checkpoints._handler", unreachable)
    with pytest.raises(RunFailed, match="could not be reached"):
        run(tmp_path, 3)
    assert saved_steps(tmp_path) == [1, 2]


def test_with_no_sound_checkpoint_or_one_of_a_later_format_nothing_is_touched(tmp_path):
    run(tmp_path, 2, save_every=1)
    (tmp_path / "2" / "progress" / "metadata").write_text(json.dumps({"version": 99}))
    with pytest.raises(UserError, match="format 99"):
        run(tmp_path, 3)
    for step in "12":
        cut_short(tmp_path / step / "progress" / "metadata")
    with pytest.raises(UserError, match="No checkpoint can be read"):
        run(tmp_path, 3)
    assert saved_steps(tmp_path) == [1, 2]


def test_batch_id_is_pinned_and_sees_values_places_and_fields():
    identify = jax.jit(checksum)
    a, b = np.arange(6, dtype=np.int32).reshape(2, 3), np.ones((2, 3), np.int32)
    variants = [(a, b), (b, a), (a[::-1], b), (a, b + (a == 5)), (a[:, ::-1], b)]
    ids = [int(identify({"x": x, "y": y})) for x, y in variants]
    assert len(set(ids)) == len(ids)

    def scramble(bits):
        for multiplier in (0x85EBCA6B, 0xC2B2AE35):
            bits = (bits ^ bits >> 15) * multiplier % 2**32
        return bits ^ bits >> 16

    total = 0
    for field in (a, b):
        mixed = (
            scramble((scramble(place) + value) % 2**32)
            for place, value in enumerate(field.ravel().tolist(), 1)
        )
        total = (scramble(total) + sum(mixed)) % 2**32
    assert ids[0] == total


def test_skipped_steps_change_nothing_and_later_steps_keep_their_batches(tmp_path):
    run(tmp_path, 3, skipped=[range(2, 4)])
    w, written = run(tmp_path, 5)
    np.testing.assert_allclose(w, by_hand([0, 3, 4]), atol=1e-6)
    assert [record["step"] for record in written] == [4, 5]


def test_callbacks_act_at_the_step_that_they_see(tmp_path):
    seen = []

    class Watch:
        def on_step(self, record, control):
            seen.append(record["step"])
            {2: control.save, 3: control.evaluate, 5: control.stop}.get(record["step"], list)()

        def on_eval(self, record, control):
            seen.append(record)

    w, _ = run(tmp_path, 9, callbacks=[Watch()], evaluate=lambda state, stop: {"at": int(state.step)})
    assert seen == [1, 2, 3, {"kind": "eval", "step": 3, "at": 3}, 4, 5, {"kind": "eval", "step": 5, "at": 5}]
    assert saved_steps(tmp_path) == [2, 5]
    np.testing.assert_allclose(w, by_hand(range(5)), atol=1e-6)


def test_a_callback_that_fails_loses_no_step(tmp_path):
    class Broken:
        def on_step(self, record, control):
            return 1 / (3 - record["step"])

    with pytest.raises(RunFailed, match=r"(?s)Broken.on_step failed at step 3.*ZeroDivisionError"):
        run(tmp_path, 9, callbacks=[Broken()])
    assert saved_steps(tmp_path) == [3]


def test_the_clock_counts_from_the_last_save(tmp_path, monkeypatch):
    now = [0]
    monkeypatch.setattr(steering, "time", types.SimpleNamespace(monotonic=lambda: now[0]))

    class MinutePerStep:
        def on_step(self, record, control):
            now[0] += 60

    run(tmp_path, 8, callbacks=[MinutePerStep()], save_every_s=180, is_milestone=lambda step: step == 4)
    assert saved_steps(tmp_path) == [7, 8]
