import json
import shutil
import subprocess
import sys
import types

import pytest

from edtrainer.cli.main import main
from edtrainer.data.loader.processes import WorkerProcess
from edtrainer.jobs.doctor import checks, devices, disk, versions
from edtrainer.jobs.doctor.devices import Accelerator
from tests.exhaustive import exhaustive

TPU = Accelerator("tpu", "4 TPU chip(s)", "tpu")
GPU = Accelerator("gpu", "1 x H100 with driver 535", "cuda12")
ON_THE_CPU = """print('["cpu", "cpu", 1]')"""


@pytest.mark.parametrize(
    ("fitted", "variables", "probe", "detail", "fix"),
    [
        (GPU, {}, ON_THE_CPU, "JAX runs on the CPU", "pip install 'jax[cuda12]=="),
        (TPU, {}, ON_THE_CPU, "has 4 TPU chip(s)", "pip install 'jax[tpu]=="),
        (GPU, {"JAX_PLATFORMS": "cpu"}, ON_THE_CPU, "JAX runs on the CPU", "unset JAX_PLATFORMS"),
        (GPU, {"CUDA_VISIBLE_DEVICES": ""}, ON_THE_CPU, "JAX runs on the CPU", "unset CUDA_VISIBLE_DEVICES"),
        (Accelerator("gpu", "an old GPU", None), {}, ON_THE_CPU, "an old GPU", "driver 525"),
        (TPU, {}, "exit('The TPU is already in use by process with pid 7')", "pid 7", "sudo lsof"),
        (TPU, {}, "import time; time.sleep(60)", "did not start in 0.5 s", "run doctor on all at once"),
        (None, {}, "exit('libstdc++.so.6: cannot open shared object file')", "JAX failed", "libstdc++6"),
        (None, {}, "import os; os.kill(os.getpid(), 9)", "exit status -9", "pip install jax=="),
    ],
)
def test_each_fault_of_the_devices_comes_with_its_fix(
    tmp_path, monkeypatch, fitted, variables, probe, detail, fix
):
    monkeypatch.setattr(devices, "_PROBE", probe)
    for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    finding = devices.check_devices(fitted, 0.5 if "sleep" in probe else 60, tmp_path)
    assert finding.verdict == "fault" and detail in finding.detail and fix in finding.fix


def test_a_busy_tpu_is_traced_to_its_process(tmp_path):
    for pid, device in (("71", "/dev/vfio/0"), ("72", "/dev/vfio/vfio"), ("73", "/dev/null")):
        (tmp_path / "proc" / pid / "fd").mkdir(parents=True)
        (tmp_path / "proc" / pid / "fd/5").symlink_to(device)
        (tmp_path / "proc" / pid / "comm").write_text("python\n")
    finding = devices.check_devices(TPU, 60, tmp_path)
    assert finding.detail == "the TPU is in use by process 71 (python)" and finding.fix.endswith("kill 71")


def test_a_dependency_that_is_too_old_or_missing_is_named(monkeypatch):
    installed = versions.installed
    monkeypatch.setattr(
        versions, "installed", lambda name: {"jax": "0.4.35", "rich": None}.get(name, installed(name))
    )
    faults = [finding.detail.partition(",")[0] for finding in versions.check_versions() if finding.fix]
    assert faults == ["jax is 0.4.35", "rich is missing"]


@pytest.mark.parametrize(("free", "verdict"), [(50e9, "ok"), (5e9, "warning"), (1e8, "fault")])
def test_free_space_is_judged_where_the_folder_would_be(tmp_path, monkeypatch, free, verdict):
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: types.SimpleNamespace(free=free * (path == tmp_path))
    )
    assert disk.check_disk("run disk", str(tmp_path / "runs/new"), "--out").verdict == verdict
    (tmp_path / "file").touch()
    assert "is not a folder" in disk.check_disk("run disk", str(tmp_path / "file/new"), "--out").detail


@pytest.mark.slow
def test_this_machine_is_healthy(monkeypatch, capsys):
    monkeypatch.setattr(checks, "find_accelerator", lambda: None)  # The tests keep JAX on the CPU.
    assert main(["doctor", "--json"]) == 0
    found = {finding["check"]: finding for finding in json.loads(capsys.readouterr().out)["findings"]}
    assert found["devices"]["detail"].startswith("8 x cpu") and found["loader"]["verdict"] == "ok"


@pytest.mark.slow
def test_a_broken_tensorflow_fails_the_round_trip(tmp_path, monkeypatch, capsys):
    (tmp_path / "tensorflow.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    # A worker that the tests keep has imported the real one.
    monkeypatch.setattr("edtrainer.data.loader.client.WorkerProcess", WorkerProcess)
    monkeypatch.setattr(devices, "_PROBE", ON_THE_CPU)
    assert main(["doctor"]) == 1
    assert "fault   loader" in capsys.readouterr().out


@pytest.mark.slow
@exhaustive
def test_the_full_checks_end_in_one_table_and_leave_nothing_behind(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(checks, "find_accelerator", lambda: None)
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    assert main(["doctor", "--full", "--out", str(tmp_path / "runs")]) == 0
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()]
    assert {len(row) for row in rows} == {3} and not list(tmp_path.iterdir())
    details = {row[0].removeprefix("| "): row[2] for row in rows}
    assert {"blockwise attention, window", "loop experts", "tensor parallelism", "save and resume"} < set(
        details
    )
    assert "fsdp=2" in details["FSDP"] and "tokens/s" in details["speed"]


def test_the_full_checks_import_no_pydantic_tensorflow_or_datasets():
    program = """
import sys
import edtrainer.jobs.doctor.full, edtrainer.engine.checkpoints
from edtrainer.jobs.doctor.synthetic import llama, workload
workload(llama(64, 1, 64, 2), 2, 16, "float32")
print(*{"pydantic", "tensorflow", "datasets"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []


def test_a_wrong_kernel_and_a_crash_are_faults_that_name_their_check(tmp_path, monkeypatch):
    from edtrainer.jobs.doctor import full

    monkeypatch.setattr(full.choice, "attention_kernel", lambda *_: lambda query, *rest: query)
    finding = next(full.findings(tmp_path))
    assert (finding.check, finding.verdict) == ("blockwise attention, packed", "fault")
    [hang] = devices.check_training(None, tmp_path, 0.2)
    assert hang.verdict == "fault" and "did not end in 0.2 s" in hang.detail
    monkeypatch.setenv("XLA_FLAGS", "--xla_no_such_flag")
    [crash] = devices.check_training(None, tmp_path, 60)
    assert crash.verdict == "fault" and "xla_no_such_flag" in crash.detail
