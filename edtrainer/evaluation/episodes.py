"""Episodes for questions: making them, playing them in groups, and an environment's own reward."""

import collections
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

from edtrainer.evaluation.live_model import LiveModel
from edtrainer.evaluation.questions import Question
from edtrainer.evaluation.score_functions import ScoreFunction
from edtrainer.inference.agents.agent import Agent
from edtrainer.inference.agents.episode import Episode
from edtrainer.inference.agents.reset_check import Start, check_resets
from edtrainer.inference.agents.runner import EpisodeRunner
from edtrainer.inference.agents.toolbox import Toolbox
from edtrainer.inference.requests import RandomKeys
from edtrainer.io import checksums
from edtrainer.io.errors import UserError
from edtrainer.sharding.hosts import is_leader

_FEWEST_REPEATS = 3


def new_episodes(questions: Sequence[Question], group_size: int, keys: RandomKeys) -> list[Episode]:
    """Return a group for each question, one after the other. They get the keys that single answers would."""
    episodes = []
    for question in questions:
        row = {str(name): value for name, value in question.columns.items()}
        group = [Episode(question.prompt, row, keys.next(question.prompt.tokens)) for _ in range(group_size)]
        for episode in group:
            episode.start_seed = group[0].own_seed + 1
        episodes += group
    return episodes


def check_environments(questions: Sequence[Question], group_size: int = 1) -> None:
    """On the leader, refuse an environment that would give every episode its first task."""
    agent = questions[0].agent
    if agent and agent.toolbox and agent.has_environment and is_leader():
        starts = [Start(each.prompt.tokens, each.columns) for each in questions]
        # A counter may give a whole group one task.
        check_resets(agent.toolbox, starts, max(group_size, _FEWEST_REPEATS))


def ended_groups(
    runner: EpisodeRunner, episodes: Sequence[Episode], group_size: int, live_model: LiveModel
) -> Iterator[slice]:
    """Play the episodes, and yield each group's places once all of it has ended."""
    groups = {episode: at // group_size for at, episode in enumerate(episodes)}
    ended = collections.Counter[int]()
    for newly_ended in runner.play(episodes):
        for episode in newly_ended:
            if episode.finish == "not_finite":
                raise live_model.not_finite(episode.prompt.place)
            group = groups[episode]
            ended[group] += 1
            if ended[group] == group_size:
                yield slice(group * group_size, (group + 1) * group_size)
        live_model.tick()


class EnvironmentReward(ScoreFunction):
    """What an environment's `get_reward` returned. Each of its completions is a row with that number."""

    def check(self, columns: Collection[str]) -> None:
        """It needs none of a row's columns."""

    def fingerprint(self) -> str:
        """Its code is in the fingerprint of the tools."""
        return checksums.digest(self.name)


def environment_rewards(agent: Agent | None, others: Sequence[ScoreFunction]) -> list[ScoreFunction]:
    """As in TRL, each class that has `get_reward` is a reward of its name, with a weight of 1."""
    if not (agent and agent.toolbox):
        return []
    names = list(dict.fromkeys(agent.toolbox.rewards.values()))
    if taken := [each for each in others if each.name in names]:
        raise UserError(f"{taken[0].place}: the environment's own reward has that name too. Rename one.")
    return [
        EnvironmentReward(
            name, partial(_own_rewards, agent.toolbox, name), f"environment: {name}.get_reward", 1.0
        )
        for name in names
    ]


def _own_rewards(
    toolbox: Toolbox, name: str, completions: Sequence[tuple[dict[str, Any], float | None]]
) -> list[float | None]:
    return [
        reward if toolbox.rewards.get(toolbox.environment_of(row)) == name else None
        for row, reward in completions
    ]
