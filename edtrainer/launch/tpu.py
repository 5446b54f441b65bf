"""The flags and actions of `edtrainer launch tpu`."""

import argparse
from collections.abc import Callable
from typing import Any

from edtrainer.io.errors import UserError
from edtrainer.io.terminal import say
from edtrainer.launch import tpu_manage
from edtrainer.launch.command import Command, at_least, print_commands, subcommand
from edtrainer.launch.gcloud import Request, Tpu, accelerator_and_runtime
from edtrainer.launch.job import Job
from edtrainer.launch.tpu_run import TpuRun

_TPU_ACTIONS = {
    "status": "Show the TPU's state, and the job's on each worker.",
    "logs": "Follow the job's log.",
    "stop": "Have the job save and exit. The TPU stays, and is still billed.",
    "delete": "Delete the TPU, with its disks and its queued resource.",
}


def add_command(group: Any) -> None:
    tpu = group.add_parser("tpu", help="Run on a Cloud TPU VM or pod, through gcloud.")
    actions = tpu.add_subparsers(required=True, dest="action")
    add = _tpu_subcommand(actions, "run", "Create or reuse a TPU, and run a command on every worker.")
    add("--accelerator-type", metavar="TYPE", help="As in v6e-16. Creates the TPU if it does not exist.")
    add("--runtime-version", metavar="NAME", help="Default: Google's for that generation.")
    add("--spot", action="store_true", help="Create a spot TPU, and create it again after a preemption.")
    add("--queued", action="store_true", help="Create it as a queued resource, which waits for capacity.")
    add("--create-flag", action="append", default=[], metavar="FLAG", help="As in --create-flag=--reserved.")
    add("--image", metavar="NAME", help="Run this Docker image, instead of installing this code.")
    add("--send", action="append", default=[], metavar="PATH", help="Also send this file or folder.")
    add("--env", action="append", default=[], metavar="NAME", help="Pass on this variable, such as HF_TOKEN.")
    add("--restarts", type=at_least(0), default=20, metavar="N", help="Most restarts of the job; default 20.")
    add("--detach", action="store_true", help="Return once it has started; nothing then restarts it.")
    add("--delete-when-done", action="store_true", help="Delete the TPU when the job has succeeded.")
    for action, summary in _TPU_ACTIONS.items():
        _tpu_subcommand(actions, action, summary)


def _tpu_subcommand(group: Any, name: str, summary: str) -> Callable[..., Any]:
    add = subcommand(
        group, name, summary, _tpu_run if name == "run" else _tpu_manage, needs_command=name == "run"
    )
    add("name", help="The TPU's name.")
    add("--zone", required=True, help="As in us-east5-b.")
    add("--project", help="Default: gcloud's own.")
    add("--internal-ip", action="store_true", help="Reach the workers at their internal addresses.")
    if name in ("run", "delete"):
        add("--yes", action="store_true", help="Create and delete without asking.")
    return add


def _tpu(given: argparse.Namespace) -> Tpu:
    return Tpu(given.name, given.zone, given.project, given.internal_ip)


def _request(given: argparse.Namespace) -> Request | None:
    if given.accelerator_type:
        kind, runtime = accelerator_and_runtime(given.accelerator_type, given.runtime_version)
        return Request(kind, runtime, given.spot, given.queued, given.create_flag)
    for name in ("runtime_version", "spot", "queued", "create_flag"):
        if getattr(given, name):
            raise UserError(f"--{name.replace('_', '-')} is for creating a TPU. Add --accelerator-type.")
    return None


def _tpu_run(given: argparse.Namespace, command: Command) -> int:
    if given.detach and given.delete_when_done:
        raise UserError("--delete-when-done has to follow the job to its end. Leave out --detach.")
    job = Job.gather(*command.check(), given.send, given.env, given.image)
    run = TpuRun(
        _tpu(given), job, _request(given), given.restarts, given.detach, given.delete_when_done, given.yes
    )
    if given.dry_run:
        say(f"Job: {job.describe()}")
        return print_commands(run.commands())
    return run.run()


def _tpu_manage(given: argparse.Namespace, command: Command) -> int:
    tpu = _tpu(given)
    if given.dry_run:
        return print_commands(tpu_manage.commands(tpu, given.action))
    if given.action == "delete":
        return tpu_manage.delete(tpu, given.yes)
    return {"status": tpu_manage.status, "logs": tpu_manage.logs, "stop": tpu_manage.stop}[given.action](tpu)
