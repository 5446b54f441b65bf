"""The tests' side of the stand-in cloud: set it up, disturb it, and see what happened in it."""

import contextlib
import fcntl
import json
import os
import shlex
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from edtrainer.cli.main import main

STAND_INS = Path(__file__).parent / "stand_ins"
PYTHON = shlex.quote(sys.executable)
AWKWARD = [*" \t\n'\"\\$`!*?[]{}()<>|&;#~%=-:,", "$(touch hacked)", "é", "語", "\x1b[2J", "null", "007", "a"]
# Makes an environment whose edtrainer is $CLOUD/edtrainer, and keeps the wheel that it was to install.
UV = """
for last; do :; done
echo "$*" >>"$CLOUD/uv-calls"
case $1 in
  venv) mkdir -p "$last/bin" && ln -s /bin/true "$last/bin/python" ;;
  pip) cp "$CLOUD/edtrainer" venv/bin/ && cp "${last%'['*}" "$HOME/installed.whl" ;;
esac
"""


def awkward_text(random):
    return "".join(random.choices(AWKWARD, k=random.randint(1, 8)))


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def _changes(calls):
    actions = (call[call.index("tpus") + 1 :][:2] for call in calls if "tpus" in call)
    return [" ".join(action) for action in actions if action[1] in ("create", "delete", "stop")]


class Programs:
    def __init__(self, folder):
        self.folder = folder

    def add(self, name, script):
        (self.folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.folder / name).chmod(0o755)


class Cloud:
    def __init__(self, folder, programs):
        self.folder = folder
        self._threads = ThreadPoolExecutor()
        (folder / "state").write_text(json.dumps({"node": None, "queued": None}))
        programs.add("gcloud", f'exec {PYTHON} -IS {shlex.quote(str(STAND_INS / "gcloud.py"))} "$@"')
        programs.add("hostname", 'echo "t1v-n-$((WORKER / 2))-w-$((WORKER % 2))"')
        programs.add("uv", UV)
        self.set_job(f'exec {PYTHON} -IS {shlex.quote(str(STAND_INS / "job.py"))} "$@"')

    def set_job(self, script):
        Programs(self.folder).add("edtrainer", script)

    def launch(self, action, *arguments, checks=False):
        flags = ["--zone", "us-east5-b", *["--no-checks"] * (action == "run" and not checks)]
        return main(["launch", "tpu", action, "pod", *flags, *map(str, arguments)])

    def launch_meanwhile(self, action, *arguments):
        return self._threads.submit(self.launch, action, *arguments)

    def end_jobs_with(self, status):
        (self.folder / "ending.new").write_text(str(status))
        (self.folder / "ending.new").rename(self.folder / "ending")

    def lines(self, name):
        file = self.folder / name
        return file.read_text().split("\n")[:-1] if file.exists() else []

    @property
    def calls(self):
        return list(map(json.loads, self.lines("calls")))

    @property
    def changes(self):
        return _changes(self.calls)

    @property
    def changes_by_workers(self):
        return _changes(map(json.loads, self.lines("calls-by-workers")))

    @property
    def starts(self):
        return list(map(json.loads, self.lines("starts")))

    @property
    def jobs(self):
        return sorted(self.folder.glob("workers/*/.edtrainer/job"))

    @contextlib.contextmanager
    def state(self):
        with (self.folder / "state").open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            state = json.load(file)
            yield state
            file.seek(0)
            file.truncate()
            json.dump(state, file)
            file.flush()

    def signal_jobs(self, number, supervisors_too=True):
        """As a shutdown does. A supervisor leads its job's process group."""
        for job in self.jobs:
            if (job / "pid").exists() and not (job / "status").exists():
                with contextlib.suppress(ProcessLookupError):
                    pid = int((job / "pid").read_text())
                    os.killpg(os.getpgid(pid), number) if supervisors_too else os.kill(pid, number)

    def preempt(self, notice=True, by="SERVICE"):
        # The state is held meanwhile, so that the launcher's next look at it finds the preemption.
        with self.state() as state:
            self.signal_jobs(signal.SIGTERM if notice else signal.SIGKILL)
            if notice:
                wait_for(lambda: all((job / "status").exists() for job in self.jobs), 60)
            if state["queued"]:
                state["node"] = None
                state["queued"]["state"] = {"state": "SUSPENDING", "stateInitiator": by}
            else:
                state["node"]["state"] = "PREEMPTED"

    def close(self):
        with self.state() as state:
            state.update(node=None, queued=None)
            self.signal_jobs(signal.SIGKILL)
            for job in self.jobs:
                (job / "guard").unlink(missing_ok=True)
        (self.folder / "offline").unlink(missing_ok=True)
        self._threads.shutdown()
