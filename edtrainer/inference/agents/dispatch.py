"""Send episodes' requests to their tool processes, and decide at which sampler step each reply is taken up.

Tools run on the leader alone, so each runs once. It tells the other hosts the replies, and so all of them
make the same calls of the sampler.

An episode's random numbers never depend on when it goes on. Its logits do, in their last bits, since its slot
in the cache and the shapes of its batch and prefill do (`benchmarks/agents/order.py`). So while the tools
keep up, each reply is taken at a fixed step, and a run can be repeated bit for bit. Once waiting for that has
cost too much, replies are taken as they come. With `wait_for_tools` they are taken in rounds, at any cost.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from edtrainer.inference.agents.episode import Episode
from edtrainer.inference.agents.processes import answered
from edtrainer.inference.agents.toolbox import Toolbox
from edtrainer.inference.agents.worker import Reply
from edtrainer.sharding.hosts import Hosts

# Replies are taken every so many steps, so that they share a prefill and a message between the hosts.
_STEPS_ON_ONE_HOST, _STEPS_ON_SEVERAL = 4, 16
# The devices wait for replies that are due for so many seconds in all, and this share of the time besides.
_PATIENCE_S, _PATIENCE_SHARE = 0.5, 0.05
# With nothing to sample, the hosts still meet this often, to hear of a stop and to show that they are alive.
_IDLE_S = 0.5
# Each round may wait for the slowest tool, so turns that end within so many steps share one.
_ROUND_STEPS = 32


class _Request(NamedTuple):
    episode: Episode
    then: Callable[[Reply], None]
    step: int


class Dispatcher:
    def __init__(self, toolbox: Toolbox, hosts: Hosts) -> None:
        # How long the devices have waited for tools.
        self.waited_s = 0.0
        # Whether every reply so far was taken at its fixed step. Only the leader knows.
        self.is_punctual = True
        # Whether a round's replies are still to come. Until they have, nothing but `step` may be called.
        self.is_waiting = False
        self._toolbox = toolbox
        self._hosts = hosts
        self._every = _STEPS_ON_ONE_HOST if hosts.count == 1 else _STEPS_ON_SEVERAL
        self._requests: list[_Request] = []
        self._step = 0
        self._started_at = time.monotonic()

    def send(self, episode: Episode, then: Callable[[Reply], None], request: str, *arguments: Any) -> None:
        """`then` hears the reply, within a later `step`."""
        self._requests.append(_Request(episode, then, self._step))
        if self._hosts.is_leader:
            episode.process = episode.process or self._toolbox.take()
            episode.process.send(request, *arguments)

    def step(self, sampling: int) -> None:
        """Call it after each step of the sampler, with the number of episodes that are still `sampling`."""
        self._step += 1
        if not self._requests or (sampling and not self._is_due(sampling)):
            return
        started = time.monotonic()
        own = None
        if self._hosts.is_leader:
            own = self._round() if self._toolbox.is_waited_for else self._replies(is_idle=not sampling)
        replies = dict(self._hosts.gather(own)[0])
        self.is_waiting = self._toolbox.is_waited_for and not replies
        self.waited_s += time.monotonic() - started
        requests = self._requests
        self._requests = [each for at, each in enumerate(requests) if at not in replies]
        for at in sorted(replies):
            requests[at].then(Reply(*replies[at]))

    def _is_due(self, sampling: int) -> bool:
        if not self._toolbox.is_waited_for:
            return self._step % self._every == 0
        return len(self._requests) >= sampling and self._step - self._requests[0].step >= _ROUND_STEPS

    def _round(self) -> list[tuple[int, Reply]]:
        """Return all the replies, or none if some have yet to come."""
        processes = [each.episode.process for each in self._requests if each.episode.process]
        until = time.monotonic() + _IDLE_S
        late = set(processes)
        while late and time.monotonic() < until:
            late.difference_update(answered(late, until - time.monotonic()))
        return [] if late else [(at, process.receive()) for at, process in enumerate(processes)]

    def _replies(self, is_idle: bool) -> list[tuple[int, Reply]]:
        """Return some replies, each with its request's place."""
        now = time.monotonic()
        waiting = {
            each.episode.process: at
            for at, each in enumerate(self._requests)
            if each.episode.process and (is_idle or not self.is_punctual or self._step - each.step > 1)
        }
        if self.is_punctual:
            until = now + _PATIENCE_S + _PATIENCE_SHARE * (now - self._started_at) - self.waited_s
        else:
            until = now + _IDLE_S * is_idle
        replies = []
        while waiting:
            for process in answered(waiting, until - time.monotonic()):
                replies.append((waiting.pop(process), process.receive()))
            if time.monotonic() >= until or (replies and not self.is_punctual):
                break
        self.is_punctual &= not waiting
        return replies
