"""What a step's episodes give the update, and what they say about the tools."""

from collections.abc import Sequence
from statistics import fmean

from edtrainer.engine.reporter import Record
from edtrainer.inference.agents.episode import Episode
from edtrainer.io.errors import RunFailed, UserError
from edtrainer.io.terminal import say, warn
from edtrainer.objectives.rollouts import Rollout
from edtrainer.sharding.hosts import Hosts

# Fewer calls may all fail by the model's own fault.
_ENOUGH_CALLS = 4


def as_rollout(episode: Episode) -> Rollout:
    branches = episode.branches
    tokens = [branch.tokens[at] for branch in branches for at in branch.places]
    log_probs = [each for branch in branches for each in branch.log_probs]
    finish = str(episode.finish)
    return Rollout(
        episode.prompt.tokens, tokens, log_probs, episode.entropy, episode.text, finish, branches=branches
    )


def episode_metrics(episodes: Sequence[Episode]) -> Record:
    return {
        "turns": fmean(each.model_turns for each in episodes),
        "calls": fmean(each.calls.made for each in episodes),
        "failed_calls": fmean(each.calls.failed for each in episodes),
        "malformed_calls": fmean(each.calls.malformed for each in episodes),
        "broken_episodes": sum(each.finish == "error" or each.is_lost for each in episodes),
    }


class CallWatch:
    """Stops a run whose tools fail from the start, and warns if they fail later. All hosts call it."""

    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._first: Sequence[Episode] | None = None
        self._warned: set[str] = set()

    def add(self, place: str, episodes: Sequence[Episode]) -> None:
        if all(each.is_lost for each in episodes):
            # The steps would race by, and teach nothing.
            raise self._hosts.shared(RunFailed(f"{place}: in every episode, {episodes[0].error}"))
        if errors := [each.error for each in episodes if each.error]:
            count = f"{len(errors):,} of {len(episodes):,}"
            self._warn("broken", f"{place}: {count} episodes ended early. In the first, {errors[0]}")
        if self._first is None:
            self._first = episodes
        elif failure := _tools_failure(episodes):
            self._warn("failing", f"{place}: {failure}")
        else:
            self._warned.discard("failing")

    def note_slow_tools(self) -> None:
        if "slow" not in self._warned:
            say(
                "the tools are slow, so episodes go on as their results come. To be able to repeat or resume "
                "a run bit for bit, pass --wait-for-tools."
            )
        self._warned.add("slow")

    def check_first(self) -> None:
        episodes, self._first = self._first, ()
        if not episodes:
            return
        if failure := _tools_failure(episodes):
            raise self._hosts.shared(UserError(f"Before the first step, {failure}\nMend the tools."))
        counts = [each.calls for each in episodes]
        advice = "Fine-tune it on a few chats that call them first, or say in the prompt that it should."
        if not any(each.made for each in counts):
            self._warn("none", f"the model called no tool in the first {len(episodes):,} episodes. {advice}")
        elif all(each.failed == each.made for each in counts):
            first = next(each.first_raised or each.first_malformed for each in counts if each.made)
            self._warn("none", f"all of the model's first calls failed. One got {first:.300}. {advice}")

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned and self._hosts.is_leader:
            warn(message)
        self._warned.add(topic)


def _tools_failure(episodes: Sequence[Episode]) -> str | None:
    counts = [each.calls for each in episodes]
    raised = sum(each.raised for each in counts)
    if raised < _ENOUGH_CALLS or any(each.failed < each.made for each in counts):
        return None
    first = next(each.first_raised for each in counts if each.raised)
    return f"all {raised:,} calls that reached a tool failed. The first got {first:.500}"
