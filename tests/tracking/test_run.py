import contextlib
import gzip
import json
import resource
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from edtrainer.config.load import load_options
from edtrainer.config.tracking import TrackedOptions
from edtrainer.io.errors import Interrupted, RunFailed, UserError
from edtrainer.io.paths import to_path
from edtrainer.tracking import appendable
from edtrainer.tracking.diagnosis import explain_out_of_memory
from edtrainer.tracking.reports.history import History
from edtrainer.tracking.reports.summary import summarise
from tests.bucket import run_bucket
from tests.helpers import write_config
from tests.processes import edtrainer_process
from tests.tracking.runs import lines, run_twice, take_steps, tracker, train_record


def check_resumed_run(folder):
    assert [line["step"] for line in lines(folder, "train")] == list(range(1, 11))
    assert [line["step"] for line in lines(folder, "eval")] == [4]
    assert [line["outcome"] for line in lines(folder, "end")] == ["interrupted", "finished"]
    summary = summarise(History(folder / "metrics.jsonl"))
    assert (summary.seconds["step"], summary.seconds["lost to restarts"], summary.saved_step) == (5, 1.5, 4)
    assert "10 of 10" in (folder / "report.html").read_text()


def test_a_resumed_run_has_each_step_once_and_counts_its_lost_work(folder, capsys):
    run_twice(folder)
    check_resumed_run(folder)
    assert "failed" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_is_tracked_through_googles_storage_client(monkeypatch, capsys):
    monkeypatch.setattr(appendable, "PART_BYTES", 300)
    with run_bucket() as server:
        for name, value in server.variables.items():
            monkeypatch.setenv(name, value)
        folder = to_path("gs://bucket/run")
        type(folder.fs).clear_instance_cache()
        run_twice(folder := to_path("gs://bucket/run"))
        check_resumed_run(folder)
        type(folder.fs).clear_instance_cache()
    assert [name for name in server.objects if ".parts" in name] == []
    assert "failed" not in capsys.readouterr().err


def test_other_hosts_write_only_their_own_resources_and_notes(folder):
    with tracker(folder, hosts=2) as leader:
        with tracker(folder, host=1, hosts=2) as other:
            take_steps(other, 1, 10, data_wait_s=0.4)
            other.sync()
        take_steps(leader, 1, 10)
    assert len(lines(folder, "train")) == 10
    assert lines(folder, "train", "hosts/1.jsonl") == []
    assert {line["host"] for line in lines(folder, "resources", "hosts/1.jsonl")} == {1}
    history = History(folder / "metrics.jsonl")
    assert sorted(history.samples) == [0, 1]
    assert summarise(history).notes[-1].startswith("Host 1: The loader is the bottleneck")


def test_the_time_split_agrees_with_a_clock(tmp_path):
    started_at = time.time() - 7
    with tracker(tmp_path, started_at=started_at) as tracked:
        for name in ("compile", "checkpoint"):
            with tracked.phase(name):
                time.sleep(0.05)
        time.sleep(0.03)
        tracked.write(train_record(1, step_time_s=0.03, data_wait_s=0.01))
    seconds = summarise(History(tmp_path / "metrics.jsonl")).seconds
    assert (seconds["step"], seconds["data wait"]) == pytest.approx((0.02, 0.01))
    assert min(seconds["compile"], seconds["checkpoint"]) >= 0.05 and seconds["start-up"] >= 7
    assert sum(seconds.values()) == pytest.approx(lines(tmp_path, "end")[0]["time"] - started_at, abs=0.5)


def test_mfu_is_the_share_of_the_peak_and_absent_where_that_is_unknown(tmp_path):
    for name, peak in (("known", 4e12), ("unknown", None)):
        with tracker(tmp_path / name, flops_per_token=6e9, peak_flops=peak) as tracked:
            take_steps(tracked, 1, 3)
    assert summarise(History(tmp_path / "known/metrics.jsonl")).mfu == pytest.approx(200 * 6e9 / 4e12)
    assert "mfu" not in lines(tmp_path / "unknown", "train")[0]


@pytest.mark.parametrize(
    ("waits", "named"),
    [([0.4] * 30, True), ([0.4] * 5, True), ([0.02] * 30, False), ([0.5] + [0] * 4, False)],
)
def test_the_loader_is_named_once_if_steps_wait_for_it(tmp_path, waits, named):
    with tracker(tmp_path, last_step=None) as tracked:
        for step, wait in enumerate(waits, 1):
            tracked.write(train_record(step, data_wait_s=wait))
    notes = [note["message"] for note in lines(tmp_path, "note") if note["topic"] == "loader"]
    assert ["waited for data 80% of the time" in note for note in notes] == [True] * named


SLOW_LOADER = """
import pathlib, time
import numpy as np
import tensorflow as tf

def batches(context):
    shape = (context.batch_size, context.seq_len)
    log = pathlib.Path(__file__).parent / "run/metrics.jsonl"
    def slowly():
        # Or it would get far ahead while the step compiles.
        while not (log.exists() and '"name": "compile"' in log.read_text()):
            time.sleep(0.1)
        while True:
            time.sleep(0.2)
            yield {"tokens": np.ones(shape, np.int32)}
    return tf.data.Dataset.from_generator(slowly, output_signature={"tokens": tf.TensorSpec(shape, tf.int32)})
"""


@pytest.mark.slow
def test_a_real_run_names_a_loader_that_was_slowed_on_purpose(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_LOADER)
    done = edtrainer_process(
        *("train", "--model", write_config(tmp_path / "model"), "--init", "random", "--tokenizer", "bytes"),
        *("--loader.factory", f"{tmp_path}/slow.py:batches", "--steps", 20, "--out", tmp_path / "run"),
    )
    assert "The loader is the bottleneck" in done.stderr and "--loader.workers" in done.stderr
    assert "recompiles" not in done.stderr
    assert "The loader is the bottleneck" in (tmp_path / "run/report.html").read_text()
    snapshot = json.loads(edtrainer_process("monitor", tmp_path / "run", "--json").stdout)
    assert (snapshot["state"], snapshot["saved_step"]) == ("finished", 20)
    assert snapshot["seconds"]["data wait"] > snapshot["seconds"]["step"]
    # The workers end before the export.
    seen = [
        [process["name"] for process in line["processes"]] for line in lines(tmp_path / "run", "resources")
    ]
    assert ["trainer", "loader 0"] in seen and seen[-1] == ["trainer"]


@pytest.mark.parametrize("rows", [[2, 2, 2, 2], [2, 2, 3, 3]])
def test_a_step_that_recompiles_is_named(tmp_path, rows):
    @jax.jit
    def my_step(batch):
        return jnp.tanh(batch).sum()

    with tracker(tmp_path) as tracked:
        for step, count in enumerate(rows, 1):
            tracked.before_step(step)
            tracked.write(train_record(step, loss=float(my_step(np.ones(count, np.float32)))))
            with tracked.phase("evaluation"):
                my_step(np.ones(7 + step % 2, np.float32))
    changes = rows[-1] != rows[0]
    assert ["compile_s" in line for line in lines(tmp_path, "train")] == [True, False, changes, False]
    notes = [note["message"] for note in lines(tmp_path, "note") if note["topic"] == "recompile"]
    assert ["my_step) was compiled again at step 3" in note for note in notes] == [True] * changes


def test_the_trace_holds_the_chosen_steps(folder):
    with tracker(folder, profile={"steps": "3-4"}) as tracked:
        for step in range(1, 7):
            tracked.before_step(step)
            with jax.profiler.TraceAnnotation(f"mark {step}"):
                tracked.write(train_record(step))
    assert len(list(folder.glob("profile/plugins/profile/*/*.xplane.pb"))) == 1
    (trace,) = folder.glob("profile/plugins/profile/*/*.trace.json.gz")
    names = {
        event.get("name", "") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    }
    assert {name for name in names if name.startswith("mark")} == {"mark 3", "mark 4"}


@pytest.mark.parametrize("steps", ["0", "5-3", "a", "1-", "3,4", [3, 4], "٣"])
def test_a_bad_span_of_steps_is_refused(steps):
    with pytest.raises(UserError, match="profile.steps.*as in 10-12"):
        load_options(TrackedOptions, None, {"profile.steps": steps})


def test_a_trace_after_the_last_step_is_refused(tmp_path):
    with pytest.raises(UserError, match="the run ends at step 10"):
        tracker(tmp_path, profile={"steps": 11})


def test_running_out_of_memory_is_explained(tmp_path):
    with (
        pytest.raises(RunFailed, match="(?s)out of memory during a step.*smaller batches"),
        tracker(tmp_path),
    ):
        jnp.ones(2**50, jnp.uint8).block_until_ready()
    assert summarise(History(tmp_path / "metrics.jsonl")).state == "failed"
    assert "smaller batches" in (tmp_path / "report.html").read_text()


def test_the_advice_on_memory_leaves_out_what_is_already_set():
    error = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm.")
    thrifty = explain_out_of_memory(error, {"remat": "full", "micro_batch_size": 1}, "a step")
    lavish = explain_out_of_memory(error, {"remat": "none", "micro_batch_size": 8}, "a step")
    for advice in ("--micro-batch-size", "--remat full"):
        assert advice in lavish and advice not in thrifty
    assert explain_out_of_memory(jax.errors.JaxRuntimeError("INTERNAL: other"), {}, "a step") is None


@pytest.mark.parametrize(
    ("error", "outcome"), [(Interrupted("Stopped."), "interrupted"), (KeyError("out of memory"), "failed")]
)
def test_other_endings_are_recorded_and_passed_on(tmp_path, error, outcome):
    with pytest.raises(type(error)), tracker(tmp_path):
        raise error
    assert lines(tmp_path, "end")[0]["outcome"] == outcome


@contextlib.contextmanager
def no_room_beyond(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_fails_the_save_but_loses_no_line_if_room_is_made(tmp_path, capsys):
    with tracker(tmp_path, last_step=100) as tracked:
        with no_room_beyond(5000):
            take_steps(tracked, 1, 100)
            with pytest.raises(RunFailed, match="could not be written"):
                tracked.sync()
        tracked.sync()
    assert [line["step"] for line in lines(tmp_path, "train")] == list(range(1, 101))
