"""Call gcloud and kubectl."""

import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from edtrainer.io.errors import RunFailed, UserError
from edtrainer.io.terminal import warn

RETRY_SECONDS = 15.0
ATTEMPTS = 20  # At reaching the cloud or the workers, in a row, before giving up.
T = TypeVar("T")
_HOW_TO_GET = {
    "gcloud": "Install the Google Cloud CLI (https://cloud.google.com/sdk/docs/install), then run "
    "`gcloud auth login`.",
    "kubectl": "Install it (`gcloud components install kubectl`), then run "
    "`gcloud container clusters get-credentials CLUSTER`.",
}


class CallFailed(RunFailed):
    """The program ended with an error: its own, the network's, or that of a command on a worker."""


def call(command: list[str], folder: Path | None = None, given: str = "") -> str:
    """Return what the command printed on standard output. `given` is its standard input."""
    _check_installed(command[0])
    done = subprocess.run(command, cwd=folder, input=given, capture_output=True, text=True, errors="replace")
    if done.returncode:
        last_lines = "\n".join(done.stderr.strip().splitlines()[-20:])
        raise CallFailed(f"`{' '.join(command[:5])}` failed with status {done.returncode}:\n{last_lines}")
    return done.stdout


def stream(command: list[str], on_line: Callable[[str], None]) -> None:
    """Hand over each line as it comes. A failure shows in the lines, or in those that are missing."""
    _check_installed(command[0])
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        try:
            for line in process.stdout or ():
                on_line(line.decode(errors="replace").rstrip("\r\n"))
        except BaseException:
            process.kill()
            raise


def patiently(action: Callable[[], T]) -> T:
    """A run of days must outlast a network that drops, or a zone that is full, for some minutes."""
    for _ in range(ATTEMPTS - 1):
        try:
            return action()
        except CallFailed as error:
            warn(f"{error}\nTrying again.")
            time.sleep(RETRY_SECONDS)
    return action()


def _check_installed(program: str) -> None:
    if not shutil.which(program):
        raise UserError(f"{program} is not on the PATH. {_HOW_TO_GET[program]}")
