"""Look at or stop a job from any terminal, on TPU VMs and GKE alike. Each action returns an exit status."""

import sys
from dataclasses import dataclass
from typing import Protocol

from edtrainer.io.errors import RunFailed, UserError
from edtrainer.io.terminal import printable, say

FOLLOW_SECONDS = 300  # Between looks at the machines' state, while the connection holds.
STOP_SECONDS = 600  # For a job to save.


@dataclass(frozen=True)
class Report:
    """One worker's state.

    That is an exit status, or: idle, waiting, running, stopped (on request), expired, lost (as in a reboot).
    """

    state: str
    job: str = ""
    detail: str = ""

    def __str__(self) -> str:
        state = f"exit status {self.state}" if self.state.isdigit() else self.state
        return f"{state} ({self.detail})" if self.detail else state


Reports = dict[str, Report]  # By a worker's label. One that cannot be reached has no entry.


class Remote(Protocol):
    """The machines of a job that exists."""

    def status(self) -> tuple[str, Reports]:
        """Return a line about the whole, and the reports."""

    def follow(self) -> tuple[bool, Reports]:
        """Show the log lines not yet shown, for a while. Return whether more may come, and the reports."""

    def stop(self) -> Reports:
        """Signal the job, and wait for up to STOP_SECONDS."""


def status(remote: Remote) -> int:
    line, reports = remote.status()
    print(printable(line))
    show(reports)
    return 0


def logs(remote: Remote) -> int:
    goes_on = True
    try:
        while goes_on:
            goes_on, reports = remote.follow()
    except KeyboardInterrupt:
        return 0
    show(reports)
    return 0


def stop(remote: Remote) -> int:
    say("Waiting for the job to save and exit.")
    show(reports := remote.stop())
    if any_running(reports):
        raise RunFailed(f"The job is still running after {STOP_SECONDS} s. See its log.")
    return 0


ACTIONS = {"status": status, "logs": logs, "stop": stop}


def confirm(plan: str) -> None:
    if not sys.stdin.isatty():
        raise UserError(f"{plan}\nThere is no terminal to ask at. Pass --yes to agree.")
    say(f"{plan}\nGo on? [y/N]")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise UserError("Not agreed, so nothing was changed.")


def any_running(reports: Reports) -> bool:
    return any(report.state == "running" for report in reports.values())


def show(reports: Reports) -> None:
    for worker in sorted(reports, key=lambda label: (len(label), label)):
        print(printable(f"{worker}: {reports[worker]}"))
