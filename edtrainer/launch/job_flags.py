"""The flags that `launch tpu run` and `launch gke run` share, and the job that they describe."""

import argparse
import math
from collections.abc import Callable
from typing import Any

from edtrainer.launch.command import Command, at_least
from edtrainer.launch.job import Job

# Takes the topology, where it is known, and the region.
Checks = Callable[[str | None, str | None], None]


def hours(text: str) -> float:
    try:
        if float(text) > 0:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of hours above 0, as in 0.5, 12 or inf")


def add_job_flags(add: Callable[..., Any]) -> None:
    add("--slices", type=at_least(1), default=1, metavar="N", help="TPU slices of that type (multislice).")
    add("--reservation", metavar="NAME", help="Take the machines from this reservation.")
    add("--image", metavar="NAME", help="Run this Docker image, instead of installing this code.")
    add("--send", action="append", default=[], metavar="PATH", help="Also send this file or folder.")
    add("--env", action="append", default=[], metavar="NAME", help="Pass on this variable of yours.")
    add("--no-logins", action="store_true", help="Do not pass on your Hugging Face and W&B logins.")
    add("--no-checks", action="store_true", help="Do not check access and the plan before billing starts.")
    add("--max-hours", type=hours, default=math.inf, metavar="X", help="Then save, and end the billing.")
    add("--yes", action="store_true", help="Create and delete without asking.")


def gather(given: argparse.Namespace, command: Command) -> tuple[Job, Checks]:
    """Return the job, and the checks to make before anything is created for it."""
    arguments, options = command.check()
    job = Job.gather(arguments, options, given.send, given.env, given.image, not given.no_logins)

    def checks(topology: str | None, region: str | None) -> None:
        from edtrainer.launch.preflight import check_job

        if not given.no_checks:
            check_job(options, topology, region, job.variables.get("HF_TOKEN"), command.plan)

    return job, checks
