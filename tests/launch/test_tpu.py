"""The launcher from end to end, against a stand-in gcloud that runs the remote commands here."""

import io
import os
import random
import shlex
import signal
from pathlib import Path

import huggingface_hub.constants
import pytest
import yaml

from edtrainer.launch import tpu_run, workers
from tests.launch.cloud import awkward_text, wait_for

POD = ("--accelerator-type", "v6e-16", "--yes")
ONE_VM = ("--accelerator-type", "v5e-8", "--yes")
TRAIN = ("--", "train", "--model", "owner/model", "--data", "owner/rows", "--out", "gs://bucket/run")


def running(cloud, *flags, count=1):
    launcher = cloud.launch_meanwhile("run", *flags, *TRAIN)
    wait_for(lambda: len(cloud.starts) == count or launcher.done())
    return launcher


def test_every_worker_gets_the_code_the_config_and_the_data_and_the_token_stays_secret(
    cloud, monkeypatch, capsys
):
    token = "hf_s3cret 'with' $ odd=signs"
    monkeypatch.setenv("MY_TOKEN", token)
    Path(huggingface_hub.constants.HF_TOKEN_PATH).write_text("hf_s3cret_login\n")
    Path(os.environ["NETRC"]).write_text("machine api.wandb.ai login user password s3cret-key")
    Path("my rows.jsonl").write_text('{"text": "hello"}')
    Path("run.yaml").write_text("model: owner/model\ndata: my rows.jsonl\noptimizer: {lr: 1e-5}\nsteps: 3")
    flags = (*POD, "--env", "MY_TOKEN")
    command = ("--", "train", "--config", "run.yaml", "--steps", 7, "--out", "gs://bucket/run")
    cloud.end_jobs_with(0)

    assert cloud.launch("run", *flags, *command, "--tracking.wandb", "mine") == 0

    assert [start["environment"]["WORKER"] for start in cloud.starts] in (["0", "1"], ["1", "0"])
    for start in cloud.starts:
        assert start["arguments"] == ["train", "--config", "launch.yaml"]
        assert start["files"]["my rows.jsonl"] == '{"text": "hello"}'
        config = yaml.safe_load(start["files"]["launch.yaml"])
        assert (config["steps"], config["optimizer"], config["data"]) == (7, {"lr": 1e-5}, "my rows.jsonl")
        logins = [start["environment"][name] for name in ("MY_TOKEN", "HF_TOKEN", "WANDB_API_KEY")]
        assert logins == [token, "hf_s3cret_login", "s3cret-key"]
    assert sum(call.endswith(".whl[tpu,wandb]") for call in cloud.lines("uv-calls")) == 2
    shown = capsys.readouterr().err
    for line in ("[worker 0] step 1 \\x1b[2J", "[worker 1] last words, with no line break", "tpu delete pod"):
        assert shown.count(line) == 1
    left = [file for file in cloud.folder.rglob("*") if file.is_file() and file.name != "starts"]
    assert "s3cret" not in shown and not [file for file in left if b"s3cret" in file.read_bytes()]


def test_arguments_survive_the_trip_and_repeated_commands_start_one_job(cloud, capsys):
    generator = random.Random(0)
    arguments = ["doctor", "", *(awkward_text(generator) for _ in range(300)), "\n"]
    (cloud.folder / "repeats").touch()
    cloud.end_jobs_with(0)
    assert cloud.launch("run", *ONE_VM, "--", *arguments) == 0
    assert [start["arguments"] for start in cloud.starts] == [arguments]
    assert not list(cloud.folder.rglob("hacked"))
    assert capsys.readouterr().err.count("[worker 0] step 1") == 1


def test_a_dry_run_calls_nothing_and_prints_what_a_real_run_calls(cloud, capsys):
    flags = (*ONE_VM, "--spot", "--project=mine", "--internal-ip", "--create-flag=--labels=a=b c")
    assert cloud.launch("run", *flags, "--delete-when-done", "--dry-run", *TRAIN) == 0
    printed = list(map(shlex.split, capsys.readouterr().out.splitlines()))
    assert cloud.calls == []
    cloud.end_jobs_with(0)
    assert cloud.launch("run", *flags, "--delete-when-done", *TRAIN) == 0
    assert printed == cloud.calls
    assert shlex.join(printed[2]) == (
        "gcloud compute tpus tpu-vm create pod --accelerator-type=v5litepod-8 '--description=Created by "
        "edtrainer' --spot '--labels=a=b c' --version=v2-alpha-tpuv5-lite --zone=us-east5-b --project=mine "
        "--quiet"
    )
    assert cloud.changes == ["tpu-vm create", "tpu-vm delete"]


@pytest.mark.parametrize(
    ("flags", "created"),
    [
        (["--reserved"], "compute tpus tpu-vm create pod --reserved"),
        (["--reservation=ours"], "alpha compute tpus tpu-vm create pod --reservation=ours"),
        (["--slices=4"], "compute tpus queued-resources create pod --node-count=4"),
        (
            ["--flex-start", "--max-hours=2"],
            "alpha compute tpus queued-resources create pod --provisioning-model=flex-start "
            "--max-run-duration=9000s --node-id=pod",
        ),
        (
            ["--spot", "--queued", "--autocheckpoint"],
            "alpha compute tpus queued-resources create pod --spot --autocheckpoint-enabled "
            "--provisioning-model=spot --node-id=pod",
        ),
    ],
)
def test_each_flag_goes_to_the_release_track_that_has_it(cloud, capsys, flags, created):
    assert cloud.launch("run", *POD, *flags, "--tunnel-through-iap", "--dry-run", *TRAIN) == 0
    commands = [shlex.split(line)[1:] for line in capsys.readouterr().out.splitlines()]
    usual = ("--accelerator-type", "--description", "--version", "--runtime-version", "--zone", "--quiet")
    assert " ".join(word for word in commands[2] if not word.startswith(usual)) == created
    way = "compute tpus queued-resources" if "--slices=4" in flags else "alpha compute tpus tpu-vm"
    assert all(" ".join(each).startswith(way) and "--tunnel-through-iap" in each for each in commands[5:])


@pytest.mark.parametrize(("group", "notice"), [("tpu-vm", False), ("queued-resources", True)])
def test_a_preempted_tpu_is_made_again_and_runs_the_same_job(cloud, group, notice):
    Path("notes.txt").write_text("as launched")
    flags = ("--spot", "--send", "notes.txt", *["--queued"] * (group != "tpu-vm"))
    launcher = running(cloud, *POD, *flags, count=2)
    Path("notes.txt").write_text("edited since")
    (cloud.folder / "full").touch()  # For one request that does not queue.
    cloud.preempt(notice)
    wait_for(lambda: len(cloud.starts) == 4)
    cloud.end_jobs_with(0)
    assert launcher.result(30) == 0
    verbs = ["create", "delete", "create", *["create"] * (group == "tpu-vm")]
    assert cloud.changes == [f"{group} {verb}" for verb in verbs]
    assert all(start["files"] == cloud.starts[0]["files"] for start in cloud.starts)
    assert cloud.starts[-1]["files"]["notes.txt"] == "as launched"


@pytest.mark.parametrize(
    ("flags", "by", "status"),
    [((), "SERVICE", 75), (("--spot", "--restarts", 0), "SERVICE", 75), (("--spot", "--queued"), "USER", 1)],
)
@pytest.mark.slow
def test_a_tpu_is_not_made_again_without_leave_or_after_a_person_deleted_it(cloud, flags, by, status):
    launcher = running(cloud, *ONE_VM, *flags)
    cloud.preempt(by=by)
    assert launcher.result(30) == status
    assert len(cloud.changes) == len(cloud.starts) == 1


@pytest.mark.slow
def test_a_job_that_a_reboot_or_a_signal_ended_starts_again_on_the_same_tpu(cloud):
    launcher = running(cloud, *ONE_VM)
    for count, number in ((2, signal.SIGKILL), (3, signal.SIGTERM)):
        cloud.signal_jobs(number)
        wait_for(lambda count=count: len(cloud.starts) == count)
    cloud.end_jobs_with(0)
    assert launcher.result(30) == 0
    assert cloud.changes == ["tpu-vm create"]


@pytest.mark.parametrize("status", [1, 2])
@pytest.mark.slow
def test_a_job_that_fails_is_not_run_again_at_once(cloud, monkeypatch, status):
    monkeypatch.setattr(tpu_run, "SETTLE_SECONDS", 0)
    cloud.end_jobs_with(status)
    assert cloud.launch("run", *ONE_VM, "--spot", "--delete-when-done", *TRAIN) == status
    assert (len(cloud.starts), cloud.changes) == (1, ["tpu-vm create"])


@pytest.mark.slow
def test_following_outlasts_a_dropped_network_and_repeats_no_line(cloud, monkeypatch, capsys):
    monkeypatch.setattr(workers, "FOLLOW_SECONDS", 0.1)
    launcher = running(cloud, *ONE_VM)
    wait_for(lambda: sum("follow" in " ".join(call) for call in cloud.calls) >= 2)
    (cloud.folder / "offline").touch()
    calls = len(cloud.calls)
    wait_for(lambda: len(cloud.calls) > calls + 3)
    (cloud.folder / "offline").unlink()
    cloud.end_jobs_with(0)
    assert launcher.result(30) == 0
    assert capsys.readouterr().err.count("step 1") == 1


@pytest.mark.slow
def test_a_detached_job_can_be_seen_picked_up_stopped_and_deleted(cloud, capsys):
    assert cloud.launch("run", *POD, "--spot", "--detach", *TRAIN) == 0
    wait_for(lambda: len(cloud.starts) == 2)
    assert cloud.launch("status") == 0
    assert capsys.readouterr().out == "TPU pod: v6e-16, READY\nworker 0: running\nworker 1: running\n"

    assert cloud.launch("run", *TRAIN, "--seed", 1) == 2
    assert "is running another job" in capsys.readouterr().err
    launcher = cloud.launch_meanwhile("run", *POD, "--spot", *TRAIN)
    wait_for(lambda: "follow" in " ".join(cloud.calls[-1]))
    assert cloud.launch("stop") == 0
    assert launcher.result(30) == 75
    assert len(cloud.starts) == 2
    capsys.readouterr()

    assert cloud.launch("logs") == 0
    shown = capsys.readouterr()
    assert shown.out == "worker 0: stopped\nworker 1: stopped\n" and "[worker 1] step 1" in shown.err
    assert (cloud.launch("delete"), cloud.changes) == (2, ["tpu-vm create"])
    assert (cloud.launch("delete", "--yes"), cloud.changes[1:]) == (0, ["tpu-vm delete"])
    assert cloud.launch("status") == 2


@pytest.mark.slow
def test_every_worker_of_every_slice_runs_the_job_and_is_found_again_by_name(cloud, capsys):
    launcher = running(cloud, *POD, "--slices", 2, count=4)
    assert cloud.launch("status") == 0
    workers = [f"t1v-n-{number // 2}-w-{number % 2}: running" for number in range(4)]
    assert capsys.readouterr().out.splitlines() == [
        "TPU pod: 2 x v6e-16, READY, queued resource ACTIVE",
        *workers,
    ]
    assert cloud.launch("run", *POD, *TRAIN) == 2 and "has 2 slice(s)" in capsys.readouterr().err
    assert (cloud.launch("stop"), launcher.result(30), cloud.launch("delete", "--yes")) == (0, 75, 0)
    assert cloud.changes == ["queued-resources create", "queued-resources delete"]


@pytest.mark.slow
def test_a_second_job_keeps_the_first_ones_results_but_not_its_inputs(cloud):
    Path("old.txt").write_text("input")
    cloud.end_jobs_with(0)
    assert cloud.launch("run", *ONE_VM, "--send", "old.txt", "--", "doctor") == 0
    (cloud.jobs[0].parent / "work/result.txt").write_text("output")
    assert cloud.launch("run", "--", "doctor") == 0
    assert [start["files"] for start in cloud.starts] == [{"old.txt": "input"}, {"result.txt": "output"}]


@pytest.mark.slow
def test_an_image_is_pulled_and_run_in_place_of_an_install(cloud, programs, monkeypatch):
    image = "us-docker.pkg.dev/project/images/edtrainer:tpu"
    monkeypatch.setenv("HF_TOKEN", "s3cret")
    programs.add("sudo", 'exec "$@"')
    programs.add(
        "docker",
        f"""echo "$*" >>"$CLOUD/docker-calls"
        case $1 in
          kill) kill -TERM "$(cat "$HOME/container")" ;;
          run)
            while [ "$1" != {image} ]; do
              if [ "$1" = --env-file ]; then export "$(cat "$2")"; fi
              shift
            done
            shift && echo $$ >"$HOME/container" && exec "$CLOUD/edtrainer" "$@" ;;
        esac""",
    )
    launcher = running(cloud, *ONE_VM, "--image", image, "--env", "HF_TOKEN")
    assert (cloud.launch("stop"), launcher.result(30)) == (0, 75)
    assert [call.split()[0] for call in cloud.lines("docker-calls")] == ["pull", "run", "kill"]
    assert '"auth", "configure-docker", "us-docker.pkg.dev"' in str(cloud.lines("calls-by-workers"))
    assert cloud.starts[0]["environment"]["HF_TOKEN"] == "s3cret"
    assert "s3cret" not in str(cloud.lines("docker-calls")) and cloud.lines("uv-calls") == []


@pytest.mark.slow
def test_a_failed_install_starts_nothing_and_shows_why(cloud, programs, capsys):
    programs.add("uv", "echo 'No space left on device' >&2; exit 1")
    assert cloud.launch("run", *POD, *TRAIN) == 1
    shown = capsys.readouterr().err
    assert "No space left on device" in shown and "billed" in shown and cloud.starts == []


@pytest.mark.parametrize(("answer", "changes"), [(None, []), ("\n", []), ("y\n", ["tpu-vm create"])])
def test_nothing_is_created_without_a_yes(cloud, monkeypatch, capsys, answer, changes):
    typed = io.StringIO(answer or "y\n")
    typed.isatty = lambda: answer is not None
    monkeypatch.setattr("sys.stdin", typed)
    cloud.end_jobs_with(0)
    assert cloud.launch("run", "--accelerator-type", "v4-8", "--spot", *TRAIN) == (0 if changes else 2)
    assert "create it as a spot v4-8" in capsys.readouterr().err and cloud.changes == changes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*POD,), "after `--`"),
        ((*POD, "--", "trian"), "not a command"),
        ((*POD, *TRAIN, "--sed", 1), "Did you mean seed"),
        ((*POD, *TRAIN, "--eval-data", "data/held.jsonl"), "nothing at data/held.jsonl"),
        ((*POD, *TRAIN, "--out", "runs/a"), "other workers cannot see it"),
        ((*ONE_VM, "--spot", *TRAIN, "--out", "runs/a"), "a preemption would erase it"),
        (("--delete-when-done", *TRAIN, "--out", "runs/a"), "would erase it"),
        (("--delete-when-done", *TRAIN, "--out", "/mnt/runs/a"), "would erase it"),
        ((*POD, "--send", "nowhere", *TRAIN), "nothing at nowhere"),
        ((*POD, "--env", "HF_TOKEN=s3cret", *TRAIN), "only a variable's name"),
        ((*POD, "--env", "NEVER_SET", *TRAIN), "NEVER_SET is not set"),
        ((*POD, "--image=--privileged", *TRAIN), "not an image's name"),
        ((*POD, "--detach", "--delete-when-done", *TRAIN), "Leave out --detach"),
        (("--accelerator-type", "h100", *TRAIN), "as in v6e-16"),
        (("--spot", *TRAIN), "Add --accelerator-type"),
        (("--zone", "us-east5", *TRAIN), "not a zone"),
        ((*POD, "--spot", "--flex-start", *TRAIN), "different kinds of capacity"),
        ((*POD, "--flex-start", "--max-hours", 200, *TRAIN), "168 hours at most"),
        ((*ONE_VM, "--flex-start", *TRAIN, "--out", "runs/a"), "the time limit would erase it"),
        ((*POD, "--max-hours", "nan", *TRAIN), "not a number of hours"),
        (("--slices", 2, *TRAIN), "Add --accelerator-type"),
        (TRAIN, "pass --accelerator-type to create it"),
    ],
)
def test_mistakes_are_found_before_anything_is_billed(cloud, capsys, arguments, message):
    assert cloud.launch("run", *arguments) == 2
    shown = capsys.readouterr().err
    assert message in shown and "s3cret" not in shown and cloud.changes == []


def test_a_missing_gcloud_is_named(cloud, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert cloud.launch("status") == 2
    assert "Install the Google Cloud CLI" in capsys.readouterr().err
