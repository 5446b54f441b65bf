"""`generate` with tools or rewards: play episodes, keep each prompt's best, and write chats for SFT."""

import contextlib
import datetime
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from edtrainer.config.commands.generate import DEFAULT_BEST_OF, GenerateOptions
from edtrainer.config.data import DataOptions
from edtrainer.config.rl import names_model
from edtrainer.data.sources.corpus import resolve
from edtrainer.engine.array_checksums import array_checksums
from edtrainer.evaluation.episodes import check_environments, ended_groups, new_episodes
from edtrainer.evaluation.live_model import LiveModel
from edtrainer.evaluation.questions import Question
from edtrainer.evaluation.reward_model import RewardModel, model_scores
from edtrainer.inference.agents.agent import Agent
from edtrainer.inference.agents.episode import Episode
from edtrainer.inference.agents.runner import EpisodeRunner
from edtrainer.inference.answering import Answering, Completion, GenerateResult
from edtrainer.inference.decoding import Decoding, choose_decoding
from edtrainer.inference.opening import OpenedModel
from edtrainer.inference.placement import fitted, place_decoder
from edtrainer.inference.prompt_file import with_runs_mapping
from edtrainer.inference.requests import RandomKeys
from edtrainer.inference.run_reading import RunReading
from edtrainer.inference.sampler import Sampler
from edtrainer.io import checksums
from edtrainer.io.errors import UserError
from edtrainer.io.terminal import say, warn
from edtrainer.jobs.generate.answer_file import VERSION, AnswerFile, Progress
from edtrainer.jobs.generate.to_file import check_is_no_input
from edtrainer.planning.generation import Generation
from edtrainer.rl.episodes import CallWatch, as_rollout
from edtrainer.rl.prompts import given_prompts, read_prompts
from edtrainer.rl.rewards import Rewards
from edtrainer.sharding.hosts import Hosts

# So many batches of episodes are played, rewarded and saved together.
_BATCHES = 4


class _Best(NamedTuple):
    episode: Episode
    reward: float | None


@dataclass(frozen=True)
class _Job:
    agent: Agent
    questions: list[Question]
    rewards: Rewards
    decoding: Decoding
    group_size: int
    sizes: Generation
    model: LiveModel

    def best_episodes(self, done: int) -> Iterator[list[_Best]]:
        """Yield each prompt's best, some at a time, after the first `done` prompts."""
        keys = RandomKeys(self.decoding.seed)
        watch = CallWatch(self.model.hosts)
        count = max(_BATCHES * self.sizes.batch_size // self.group_size, 1)
        for question in self.questions[:done]:  # A copy of a prompt has keys of its own.
            new_episodes([question], self.group_size, keys)
        for first in range(done, len(self.questions), count):
            asked = self.questions[first : first + count]
            episodes = new_episodes(asked, self.group_size, keys)
            repeated = [each for each in asked for _ in range(self.group_size)]
            with self.agent.holding(episodes):
                self._play(repeated, episodes)
                if self.agent.toolbox:
                    watch.add(f"from {asked[0].prompt.place}", episodes)
                rewards = self._rewards(repeated, episodes)
            played = list(map(_Best, episodes, rewards))
            yield [
                max(played[at : at + self.group_size], key=_rank)
                for at in range(0, len(played), self.group_size)
            ]

    def _play(self, asked: list[Question], episodes: list[Episode]) -> None:
        model = self.model
        sampler = Sampler(model.decoder, model.params, self.agent.tokenizer.size, self.sizes)
        runner = EpisodeRunner(self.agent, sampler, self.decoding, model.hosts)
        for group in ended_groups(runner, episodes, self.group_size, model):
            if model.hosts.is_leader:
                self.rewards.start(asked[group], episodes[group])

    def _rewards(self, asked: list[Question], episodes: list[Episode]) -> list[float | None]:
        if not self.rewards:
            return [None] * len(episodes)
        known = model_scores(self.rewards.functions, self.model, asked, episodes)
        rated, _ = self.rewards.rate(
            asked, list(map(as_rollout, episodes)), self.model.hosts, known, episodes
        )
        return [each.reward for each in rated]


def generate_episodes(options: GenerateOptions, opened: OpenedModel, hosts: Hosts) -> GenerateResult:
    with hosts.together():
        target = AnswerFile(options.out) if options.out else None
        earlier = target.earlier() if target and hosts.is_leader else None
    if (date := hosts.from_leader(lambda: earlier and earlier.template_date)) and not options.template_date:
        opened.date = datetime.date.fromisoformat(date)
    with hosts.together():
        opened.require_template()
        agent = Agent.of(options, opened.tokenizer, opened.date) or Agent(None, opened.tokenizer, opened.date)
    with contextlib.closing(agent):
        job, facts = _set_up(options, opened, hosts, agent, target)
        if target:
            fresh = Progress(VERSION, facts, str(opened.date), len(job.questions))
            return _write(job, target, fresh, options.min_reward)
        return GenerateResult([_completion(best) for some in job.best_episodes(0) for best in some])


def _set_up(
    options: GenerateOptions, opened: OpenedModel, hosts: Hosts, agent: Agent, target: AnswerFile | None
) -> tuple[_Job, dict[str, object]]:
    """Return the job with its weights loaded, and all that its episodes depend on."""
    names = ("columns", "prompt_template", "cache_dir", "system", "ignore_fields")
    reading = DataOptions.model_construct(
        subset=options.prompt_subset, **{name: getattr(options, name) for name in names}
    )
    with hosts.together():
        questions = _questions(options, reading, opened, agent, target)
        models = {
            each: RewardModel(each, reading, opened.date)
            for each in filter(names_model, options.rewards or ())
        }
        rewards = Rewards(options, models, agent)
        rewards.check(questions)
        if not rewards and (options.best_of or options.min_reward is not None):
            raise UserError(
                "best_of and min_reward choose by a reward, and the environment has none. Pass --rewards."
            )
        group_size = options.best_of or (DEFAULT_BEST_OF if rewards else 1)
        check_environments(questions, group_size)
        decoding = _decoding(options, opened, group_size)
        answering = Answering(opened.config, opened.tokenizer, [each.prompt for each in questions], decoding)
        length = answering.longest + decoding.max_new_tokens
        sizes = agent.sizes(len(questions) * group_size, options.batch_size, length, opened.config)
        decoder, placement = place_decoder(options, opened.source, sizes)
        sizes = fitted(decoder, sizes)
        weights = opened.source.weights()
    facts = (
        answering.facts()
        | rewards.inputs
        | {
            "the rows": checksums.digest(json.dumps([each.columns for each in questions], default=str)),
            "best_of, min_reward and rl.max_turns": [group_size, options.min_reward, options.rl.max_turns],
            "dtype": decoder.dtype,
        }
    )
    hosts.require_same(facts | opened.facts(decoder, sizes.batch_size))
    if hosts.is_leader:
        warnings = (f"warning: {text}" for text in answering.warnings)
        say("\n".join([placement, decoding.description, *agent.describe(), *warnings]))
    params = weights.load(decoder.tuning, decoder.mesh)
    for model in models.values():
        model.load(decoder.mesh)
    if target:
        facts["the model's weights"] = checksums.digest(array_checksums(params))
    live_model = LiveModel.of(decoder, params, hosts)
    return _Job(agent, questions, rewards, decoding, group_size, sizes, live_model), facts


def _questions(
    options: GenerateOptions,
    reading: DataOptions,
    opened: OpenedModel,
    agent: Agent,
    target: AnswerFile | None,
) -> list[Question]:
    """Rows are read as `train` reads its prompts, so that the same rewards take them."""
    if not options.prompt_file:
        system = {"system": options.system} if options.system else {}
        return given_prompts(
            "prompt", [{"prompt": each} | system for each in options.prompt or ()], agent
        ).questions
    corpora = resolve(options.prompt_file, reading, options.prompt_split, held_out=False)
    if target:
        check_is_no_input(target, options, corpora)
    run = RunReading.of(options.model)
    reading = reading.model_copy(update={"ignore_fields": options.ignore_fields or run.ignore_fields})
    read = partial(read_prompts, room=None, agent=agent, is_prompt_file=True)
    corpora = [with_runs_mapping(each, run.mappings) for each in corpora]
    sources = [read(each, reading, opened.tokenizer, opened.date) for each in corpora]
    say("\n".join(line for each in sources for line in each.describe()))
    return [question for each in sources for question in each.questions]


def _decoding(options: GenerateOptions, opened: OpenedModel, group_size: int) -> Decoding:
    decoding = choose_decoding(options, opened.source, opened.tokenizer, chat=True)
    if group_size == 1 or decoding.sampling.temperature:
        return decoding
    if options.temperature == 0:
        raise UserError(
            f"At temperature 0, all {group_size:,} answers to a prompt are one. Pass --best-of 1."
        )
    return choose_decoding(
        options.model_copy(update={"temperature": 1.0}), opened.source, opened.tokenizer, True
    )


def _rank(best: _Best) -> tuple[object, ...]:
    """An episode that can be trained on comes first. Among equals, the one with the fewest mistakes."""
    episode, reward = best
    return _is_whole(episode), reward is not None, reward or 0, -episode.calls.failed, -len(episode.tokens)


def _is_whole(episode: Episode) -> bool:
    """SFT would teach a malformed call, and an answer that does not end."""
    is_well_formed = not (episode.calls.malformed or episode.parsed.malformed_calls)
    return episode.finish == "stop" and is_well_formed and not episode.is_lost


def _write(job: _Job, target: AnswerFile, fresh: Progress, min_reward: float | None) -> GenerateResult:
    """A prompt that is left out counts as a failed row."""
    hosts = job.model.hosts

    def is_kept(episode: Episode, reward: float | None) -> bool:
        if not job.rewards or not _is_whole(episode):
            return _is_whole(episode)
        return reward is not None and (reward > 0 if min_reward is None else reward >= min_reward)

    with contextlib.ExitStack() as stack:
        with hosts.together():
            writer = stack.enter_context(target.opened(fresh, b"")) if hosts.is_leader else None
        done = hosts.from_leader(lambda: writer.progress.rows if writer else 0)
        for some in job.best_episodes(done):
            if writer:
                for best in some:
                    writer.add(_line(best) if is_kept(*best) else b"", has_failed=not is_kept(*best))
                writer.save()
                say(f"{writer.progress.rows:,} of {fresh.all_rows:,} prompts")
    left_out = hosts.from_leader(lambda: writer.progress.failed_rows if writer else 0)
    if writer:
        say(f"{target.name} has {fresh.all_rows - left_out:,} chats")
        if left_out:
            bar = "above 0" if min_reward is None else f"of {min_reward:g} or more"
            rewarded = f" and a reward {bar} (--min-reward)" if job.rewards else ""
            warn(
                f"{left_out:,} prompts are left out: none of their episodes has an end, "
                f"well-formed calls{rewarded}."
            )
    return GenerateResult([], str(target.path), fresh.all_rows, left_out)


def _line(best: _Best) -> bytes:
    request = best.episode.prompt.request
    row: dict[str, object] = {"messages": [*request.turns, *best.episode.turns]}
    extras: Sequence[tuple[str, object]] = [
        ("tools", request.tools),
        ("chat_template_kwargs", dict(request.variables)),
    ]
    row |= {name: value for name, value in extras if value}
    return json.dumps(row, ensure_ascii=False, default=str).encode(errors="replace") + b"\n"


def _completion(best: _Best) -> Completion:
    episode = best.episode
    return Completion(
        prompt=episode.prompt.text,
        text=episode.text,
        tokens=episode.tokens,
        prompt_tokens=len(episode.prompt.tokens),
        finish=episode.finish,
        probabilities=None,
        error=episode.error,
        messages=episode.turns,
        reward=best.reward,
        **vars(episode.parsed),
    )
