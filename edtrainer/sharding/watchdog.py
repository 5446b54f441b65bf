"""End every host when one has failed, died or stalled.

A host that waits in a collective for one that is gone cannot be interrupted, so the process is ended.
Nothing is lost by that: records are flushed as they are written, and checkpoints appear whole or not at all.
"""

import json
import os
import sys
import threading
import time
from typing import NoReturn

from edtrainer.io.terminal import say
from edtrainer.sharding.hosts import Hosts

_BEAT_S = 0.5
# The host that serves the store stays until the others have read why they must end.
LINGER_S = 4 * _BEAT_S
_CLEAN_UP_S = 10
_ADVICE = "The same command resumes from the newest checkpoint."


def end_process(status: int, message: str = "") -> NoReturn:
    if message:
        say(f"error: {message}")
    sys.stdout.flush()
    os._exit(status)


class Watchdog:
    def __init__(self, hosts: Hosts, timeout: float, stall_timeout: float) -> None:
        self._hosts, self._timeout, self._stall_timeout = hosts, timeout, stall_timeout
        self._ending, self._beats = f"{hosts.prefix}/ending", f"{hosts.prefix}/beats"
        self._done = threading.Event()
        self._passing_on = threading.Lock()  # Held from the report of another host's error to the end.
        self._heard_at = time.monotonic()
        # For each host: its last beat and when that was new, and since when it has been behind at what count.
        self._beat_at: dict[int, tuple[int, float]] = {}
        self._behind_at: dict[int, tuple[int, float]] = {}
        self._furthest_at = 0, self._heard_at
        self._threads = [
            threading.Thread(target=target, name="edtrainer-watchdog", daemon=True)
            for target in (self._talk, self._await_answers)
        ]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._done.set()
        for thread in self._threads:
            thread.join()

    def announce(self, status: int, message: str) -> None:
        """Tell the others that this host is ending, and end it if its own clean-up hangs."""
        with self._passing_on:
            self._done.set()
        timer = threading.Timer(_CLEAN_UP_S, end_process, (status, message))
        timer.daemon = True
        timer.start()
        self._publish(status, f"host {self._hosts.index}: {message}")

    def _publish(self, status: int, message: str) -> None:
        self._hosts.store.key_value_set(
            f"{self._ending}/{self._hosts.index}", json.dumps([status, message]), True
        )

    def _talk(self) -> None:
        hosts, beat = self._hosts, 0
        while not self._done.wait(_BEAT_S):
            beat += 1
            try:
                state = json.dumps([hosts.index, beat, hosts.dispatched])
                hosts.store.key_value_set(f"{self._beats}/{hosts.index}", state, True)
                if hosts.serves_store and (fault := self._find_fault()):
                    self._publish(1, f"{fault}. {_ADVICE}")
                endings = hosts.store.key_value_dir_get(self._ending)
            except RuntimeError:
                continue  # The other thread decides when silence has lasted too long.
            self._heard_at = time.monotonic()
            with self._passing_on:
                if endings and not self._done.is_set():
                    status, message = json.loads(endings[0][1])
                    say(f"error: {message}")
                    time.sleep(LINGER_S * hosts.serves_store)
                    end_process(status)

    def _await_answers(self) -> None:
        """A call to a store that has frozen never returns, so another thread must keep the time."""
        while not self._done.wait(_BEAT_S):
            if time.monotonic() - self._heard_at > self._timeout and not self._hosts.serves_store:
                end_process(
                    1, f"the coordinator has been silent for {self._timeout} s (hosts.timeout). {_ADVICE}"
                )

    def _find_fault(self) -> str | None:
        now = time.monotonic()
        states = dict.fromkeys(range(self._hosts.count), (0, 0))
        for _, text in self._hosts.store.key_value_dir_get(self._beats):
            index, beat, dispatched = json.loads(text)
            states[index] = beat, dispatched
        furthest = max(dispatched for _, dispatched in states.values())

        def unchanged_too_long(seen: dict[int, tuple[int, float]], index: int, value: int) -> bool:
            if index not in seen or seen[index][0] != value:
                seen[index] = value, now
            return now - seen[index][1] > self._timeout

        too_long = f"for {self._timeout} s (hosts.timeout)"
        for index, (beat, dispatched) in states.items():
            if unchanged_too_long(self._beat_at, index, beat):
                return f"host {index} has been silent {too_long}"
            if dispatched < furthest and unchanged_too_long(self._behind_at, index, dispatched):
                return f"host {index} has taken no step, while others wait, {too_long}"
        if furthest != self._furthest_at[0] or not self._hosts.expects_steps:
            self._furthest_at = furthest, now
        if now - self._furthest_at[1] > self._stall_timeout:
            return f"no host has taken a step for {self._stall_timeout} s (hosts.stall_timeout)"
        return None
