"""A TPU's billing ends after a failure and at the time limit, with or without a launcher that follows."""

import time

import pytest

from edtrainer.launch import guard
from tests.launch.cloud import wait_for

pytestmark = pytest.mark.slow
POD = ("--accelerator-type", "v6e-16", "--yes")
ONE_VM = ("--accelerator-type", "v5e-8", "--yes")
TRAIN = ("--", "train", "--model", "owner/model", "--data", "owner/rows", "--out", "gs://bucket/run")
AT_ONCE = ("--keep-hours", 1e-6)


@pytest.fixture(autouse=True)
def quick_guard(cloud, monkeypatch):
    monkeypatch.setattr(guard, "TICK_SECONDS", 0.2)


def test_a_failed_job_has_its_first_worker_delete_the_tpu_though_nobody_follows(cloud):
    cloud.end_jobs_with(1)
    assert cloud.launch("run", *POD, "--queued", "--detach", "--keep-hours", 2 / 3600, *TRAIN) == 0
    wait_for(lambda: not cloud.jobs)
    assert (cloud.changes, cloud.changes_by_workers) == (
        ["queued-resources create"],
        ["queued-resources delete"],
    )


def test_a_disk_that_holds_an_earlier_jobs_results_is_stopped_and_not_deleted(cloud):
    cloud.end_jobs_with(0)
    assert cloud.launch("run", *ONE_VM, *AT_ONCE, *TRAIN, "--out", "runs/a") == 0
    cloud.end_jobs_with(1)
    assert cloud.launch("run", *AT_ONCE, "--detach", *TRAIN) == 0
    assert wait_for(lambda: cloud.changes_by_workers) == ["tpu-vm stop"]


def test_a_tpu_that_someone_else_made_is_left_alone(cloud, capsys):
    cloud.end_jobs_with(1)
    assert cloud.launch("run", *ONE_VM, "--create-flag=--description=Ann's", *AT_ONCE, *TRAIN) == 1
    time.sleep(2.5)
    assert (cloud.changes, cloud.changes_by_workers) == (["tpu-vm create"], [])
    assert "billed for as long as it exists" in capsys.readouterr().err


@pytest.mark.parametrize("trouble", ["no-rights", "firewall"])
def test_the_launcher_deletes_a_tpu_that_cannot_delete_itself(cloud, trouble):
    (cloud.folder / trouble).touch()
    cloud.end_jobs_with(1)
    assert cloud.launch("run", *ONE_VM, *TRAIN) == 1
    assert cloud.changes == ["tpu-vm create", "tpu-vm delete"]


def test_at_the_time_limit_the_job_saves_and_is_not_started_again(cloud, capsys):
    (cloud.folder / "no-rights").touch()
    assert cloud.launch("run", *ONE_VM, "--spot", "--max-hours", 3 / 3600, *TRAIN) == 75
    assert (len(cloud.starts), cloud.changes) == (1, ["tpu-vm create", "tpu-vm delete"])
    assert "Keep it alive" in capsys.readouterr().err


def test_the_time_limit_holds_with_no_launcher(cloud):
    assert cloud.launch("run", *ONE_VM, "--detach", "--max-hours", 2 / 3600, *TRAIN) == 0
    assert wait_for(lambda: cloud.changes_by_workers) == ["tpu-vm delete"]
