"""Under a real SLURM and Open MPI. Run these as `.ci/with-slurm pytest -m slurm`."""

import json
import os
import re
import shlex
import subprocess
import sys
import time

import numpy as np
import pytest
from safetensors.numpy import load_file

from edtrainer.cli.main import main
from tests.helpers import records, text_rows, write_config, write_rows
from tests.processes import command, one_device, steps_logged, wait_for

pytestmark = pytest.mark.slurm
STEPS = 12
# As a sitecustomize.py. At the first launch, the second node takes its time to exit.
SLOW_NODE = """
import atexit, os, sys, time
if os.environ.get("SLURMD_NODENAME") == "node2" and "train" in sys.orig_argv:
    if "SLURM_RESTART_COUNT" not in os.environ:
        atexit.register(time.sleep, 4)
"""
# A callback that keeps the run at step 3 until it has had its signal.
AWAIT_SIGNAL = """
import os, time
class Hold:
    def on_step(self, record, control):
        while record["step"] == 3 and os.path.exists("hold"):
            time.sleep(0.05)
"""
SAY_PLACE = """
import json, os
from edtrainer.sharding.launchers import find_task
task, seen = find_task(os.environ), os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
gpus = task and ([seen[index] for index in task.gpus(os.environ)] or seen)
place = [task.count, task.index, "".join(gpus)] if task else [1, 0, ""]
os.write(1, f"place {json.dumps(place)}\\n".encode())
"""


def run(*words, **arguments):
    done = subprocess.run(words, env=one_device(), capture_output=True, text=True, timeout=300, **arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def submit(*words, flags=()):
    cluster = ["--nodes=2", "--gpus-per-node=0", "--cpus-per-task=1", "--sbatch=--mem=1G", *flags]
    assert main(["launch", "slurm", *cluster, "--", *map(str, words)]) == 0
    return run("sbatch", "--parsable", "--output=log", "edtrainer.sbatch").strip()


def shown(job):
    return dict(re.findall(r"(\w+)=(\S*)", run("scontrol", "show", "job", job)))


def ending(job):
    """The job's last state, its exit status and its restarts."""
    deadline = time.monotonic() + 300
    while (facts := shown(job))["JobState"] not in ("COMPLETED", "FAILED", "CANCELLED"):
        assert time.monotonic() < deadline
        time.sleep(0.5)
    return facts["JobState"], int(facts["ExitCode"].partition(":")[0]), int(facts["Restarts"])


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, data = write_config(tmp_path / "model"), write_rows(tmp_path / "rows.jsonl", text_rows(60))
    start = ["--model", model, "--init=random", "--tokenizer=bytes"]
    return ["train", *start, "--data", data, "--batch-size=4", f"--steps={STEPS}"]


def test_a_signalled_job_with_a_slow_node_requeues_and_ends_as_an_unbroken_mpirun(
    train, tmp_path, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text(SLOW_NODE)
    (tmp_path / "hold.py").write_text(AWAIT_SIGNAL)
    (tmp_path / "hold").touch()
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}")
    # Streaming, since there each host has a place of its own in the data.
    train += ["--streaming", "--loader.lanes=4", "--callbacks=hold.py:Hold"]
    job, out, log = submit(*train, "--out=requeued"), tmp_path / "requeued", tmp_path / "log"
    wait_for(lambda: steps_logged(out) >= 3 or (log.exists() and "srun: error" in log.read_text()))
    run("scancel", "--signal=TERM", job)  # As `--signal` does, this leaves out the batch script.
    wait_for(lambda: log.read_text().count("SIGTERM: saving") == 2 or "srun: error" in log.read_text())
    (tmp_path / "hold").unlink()
    assert ending(job) == ("COMPLETED", 0, 1), log.read_text()
    assert 3 <= int(re.search(r"resuming after step (\d+)", log.read_text())[1]) < STEPS

    run("mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2", *command(*train, "--out=unbroken"))
    runs = out, tmp_path / "unbroken"
    got, expected = (
        [(each["step"], each["batch_id"], each["loss"]) for each in records(run)] for run in runs
    )
    assert got == expected and len(got) == STEPS
    np.testing.assert_equal(*(load_file(run / "model/model.safetensors") for run in runs))


def test_a_mistake_is_not_requeued(train, tmp_path):
    (tmp_path / "rows.jsonl").write_text("{not json\n")
    assert ending(submit(*train, "--out=run")) == ("FAILED", 2, 0)
    assert "rows.jsonl" in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("flags", "gpus"),
    [
        ("--gpus-per-task=2 --ntasks=2 --nodes=1", ["01", "23"]),
        ("--gpus-per-task=1 --ntasks=4 --ntasks-per-node=2", ["0", "1", "0", "1"]),
        ("--gpus-per-node=4 --ntasks=2 --nodes=1", ["01", "23"]),
        ("--gpus-per-node=3 --nodes=2", ["012", "012"]),
    ],
)
def test_each_gpu_goes_to_one_task(flags, gpus):
    said = run("srun", *flags.split(), sys.executable, "-c", SAY_PLACE)
    assert places(said) == [[len(gpus), index, own] for index, own in enumerate(gpus)]


@pytest.mark.parametrize("shell", ["salloc --nodes=2 --ntasks=2", "srun --nodes=2 --wait=0 --pty bash"])
def test_a_command_typed_in_an_allocation_runs_alone_unless_srun_starts_it(shell, tmp_path, monkeypatch):
    monkeypatch.setenv("SHELL", "/bin/sh")  # What salloc starts. Only a login sets it.
    (tmp_path / "place.py").write_text(SAY_PLACE)
    typed = shlex.join([sys.executable, str(tmp_path / "place.py")])
    lines = f"{typed}; srun --overlap {typed} </dev/null; exit\n"
    said = run("script", "--quiet", "--return", "--command", shell, os.devnull, input=lines)
    assert places(said) == [[1, 0, ""], [2, 0, ""], [2, 1, ""]]


def places(said):
    return sorted(json.loads(place) for place in re.findall(r"place (\[.*\])", said))
