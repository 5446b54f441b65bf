"""End a TPU's billing after a failure, or at its time limit.

The guard in `worker.sh` does it from the TPU itself, so that it needs no launcher that stays alive.
"""

import dataclasses
import math
import re
import shlex
import time
from dataclasses import dataclass, field

from edtrainer.io.terminal import say, warn
from edtrainer.launch.gcloud import State, Tpu
from edtrainer.launch.manage import STOP_SECONDS
from edtrainer.launch.programs import CallFailed, call

TICK_SECONDS = 30.0
_NEVER = 2**31


@dataclass
class Guard:
    tpu: Tpu
    keep_hours: float  # After a failure.
    max_hours: float
    # What the workers said when the job was sent. None until then.
    has_rights: bool | None = field(default=None, init=False)
    _holds_results: bool = field(default=False, init=False)
    _started: float | None = field(default=None, init=False)

    def seconds_left(self) -> int:
        """The clock starts at the first call, when the TPU is first ready."""
        now = time.monotonic()
        self._started = self._started or now
        return round(min(self.max_hours * 3600 - (now - self._started), _NEVER))

    def arguments(self, state: State) -> list[str]:
        keep = round(min(self.keep_hours * 3600, _NEVER)) if state.is_ours else _NEVER
        delete = self.tpu.delete_command(state.queued_resource)
        # A pod's own disks hold no run, since a run on a pod needs a folder that all workers see.
        spare_disk = self.tpu.power_off_command() if state.workers <= 1 else delete
        probe = dataclasses.replace(self.tpu, iap=False).list_commands()[0]
        numbers = (keep, self.seconds_left(), STOP_SECONDS, TICK_SECONDS)
        return [*map(str, numbers), *map(shlex.join, (probe, delete, spare_disk))]

    def hear(self, printed: str, state: State) -> None:
        answers = re.findall(r"edtrainer-guard (\w+) (\w+)", printed)
        self.has_rights = any(rights == "allowed" for rights, _ in answers)
        self._holds_results = state.workers <= 1 and any(disk == "results" for _, disk in answers)
        if not self.has_rights and (self._acts_on_failure(state) or self.max_hours < math.inf):
            warn(
                "the TPU's service account cannot manage TPUs (roles/tpu.admin), so only this command can "
                "end the billing. Keep it alive; after a failure it does so at once."
            )

    def after_failure(self, state: State, is_new: bool) -> bool:
        """Return whether the billing has ended. `is_new`: nothing has run on this TPU."""
        if not self._acts_on_failure(state) or (self._holds_results and state.queued_resource):
            return False
        if self.has_rights:
            fate = "stopped, with its disk kept," if self._holds_results else "deleted"
            say(
                f"Unless another job starts, the TPU will be {fate} {self.keep_hours:g} hours after the "
                "failure, or an hour later if the job never started (--keep-hours)."
            )
            return False
        return (is_new or self.has_rights is False) and self.release(state)

    def at_time_limit(self, state: State) -> bool:
        say(f"The limit of {self.max_hours:g} hours is reached. The same command resumes the run.")
        # Whether the disk holds results is known only to the launcher that sent the job, and to the guard.
        return (self.has_rights is not None or state.workers > 1) and self.release(state)

    def release(self, state: State) -> bool:
        stops = self._holds_results
        say(f"{'Stopping' if stops else 'Deleting'} TPU {self.tpu.name}.")
        try:
            call(self.tpu.power_off_command() if stops else self.tpu.delete_command(state.queued_resource))
        except CallFailed as error:
            warn(str(error))
            return False
        return True

    def _acts_on_failure(self, state: State) -> bool:
        return state.is_ours and self.keep_hours < math.inf
