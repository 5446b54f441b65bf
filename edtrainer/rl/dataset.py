"""The prompts of a run that trains on its own answers, read and checked before any weights load."""

import datetime
import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from edtrainer.config.commands.generate import DecodingOptions
from edtrainer.config.rl import MAX_ANSWERS, MAX_ENVIRONMENTS, RewardOptions, names_model
from edtrainer.config.rows import RowShape
from edtrainer.config.training import TrainOptions
from edtrainer.data.images.pictures import Picture
from edtrainer.data.prepare import evaluation_corpora
from edtrainer.data.prepared import Prepared, Sampled
from edtrainer.data.preparer import source_quotas
from edtrainer.data.sources.corpus import Corpus, resolve
from edtrainer.data.store import order
from edtrainer.data.text.default_system import shared, system_of
from edtrainer.data.text.tokenizer import Tokenizer
from edtrainer.evaluation.episodes import check_environments
from edtrainer.evaluation.measures import HeldOutPrompts
from edtrainer.evaluation.questions import Question
from edtrainer.evaluation.reward_model import RewardModel
from edtrainer.hf.source import ModelSource
from edtrainer.inference.agents.agent import Agent
from edtrainer.inference.decoding import choose_decoding
from edtrainer.io import checksums
from edtrainer.io.errors import UserError
from edtrainer.models.config import DecoderConfig
from edtrainer.objectives.interface import Objective
from edtrainer.objectives.registry import find_objective, option_groups
from edtrainer.rl.prompts import Prompts, given_prompts, held_out_room, questions_by_source, read_prompts
from edtrainer.rl.rewards import Rewards

# Where no data is read, prompts are taken to be this long.
_PLANNED_PROMPT = 512
_SHORTEST_ROW, _ROW_MULTIPLE = 256, 128


def online_objective(options: TrainOptions) -> Objective | None:
    """Return the objective, if it trains on the model's own answers."""
    objective = (
        None if options.objective == "auto" else find_objective(options.objective, *option_groups(options))
    )
    if options.rewards and not (objective and objective.is_online and objective.needs_rewards):
        raise UserError(f"rewards has no effect with the objective {options.objective}. Leave one out.")
    if not (objective and objective.is_online):
        if options.has_tools:
            raise UserError(
                f"tools and environment have no effect with the objective {options.objective}, whose rows "
                "hold their calls' results. Leave one out."
            )
        return None
    objective.check_options()
    if options.batch_size:
        raise UserError(
            f"batch_size has no effect with the objective {objective.name}, whose batch is a step's answers. "
            "Set --rl.prompts and --rl.group-size instead."
        )
    if objective.rl["prompts"] * objective.rl["group_size"] > MAX_ANSWERS:
        raise UserError(f"rl.prompts times rl.group_size is over the limit of {MAX_ANSWERS:,}. Lower one.")
    if options.environment and objective.rl["prompts"] * objective.rl["group_size"] > MAX_ENVIRONMENTS:
        raise UserError(
            f"rl.prompts times rl.group_size is over the limit of {MAX_ENVIRONMENTS:,} environments. "
            "Lower one."
        )
    return objective


def row_sizes(
    seq_len: int | None, config: DecoderConfig, new_tokens: int, longest: int | None
) -> tuple[int, int]:
    """Return the length of a row, and of the longest prompt. By default a row just holds it and an answer."""
    wanted = max((longest or _PLANNED_PROMPT) + new_tokens, _SHORTEST_ROW)
    row = seq_len or min(wanted + -wanted % _ROW_MULTIPLE, config.most_positions)
    if row <= new_tokens:
        raise UserError(
            f"rl.max_new_tokens is {new_tokens:,}, which leaves no room for a prompt in {row:,} tokens "
            f"({'seq_len' if seq_len else 'the most that the model takes'}). Lower --rl.max-new-tokens."
        )
    return row, min(longest or row, row - new_tokens)


@dataclass(frozen=True)
class PromptDataset:
    objective: Objective
    tokenizer: Tokenizer
    sources: list[Prompts]
    held_out_sources: list[Prompts]
    # How many prompts of each source an epoch has. None: each of them once.
    quotas: list[int] | None
    # The length of a row, and of the longest prompt.
    seq_len: int
    longest: int
    stop_ids: frozenset[int]
    agent: Agent | None = None
    rewards: Rewards = field(default_factory=lambda: Rewards(RewardOptions()))

    @classmethod
    def read(
        cls,
        options: TrainOptions,
        objective: Objective,
        source: ModelSource,
        tokenizer: Tokenizer,
        date: datetime.date,
        cells_as_text: bool = False,
    ) -> Self:
        if options.streaming or options.loader.factory:
            raise UserError(
                f"The objective {objective.name} holds its prompts in memory. Pass --data, and leave out "
                "--streaming and --loader.factory."
            )
        config, new_tokens = source.architecture.config, objective.rl["max_new_tokens"]
        _, room = row_sizes(options.seq_len, config, new_tokens, 2**24)
        # Found before any tokenising, so that a wrong path costs no time.
        held_corpora = evaluation_corpora(options)
        agent = Agent.of(options, tokenizer, date)

        def read(corpus: Corpus, room: int | None) -> Prompts:
            return read_prompts(corpus, options, tokenizer, date, room, cells_as_text, agent)

        if options.data is None:
            sources = [_own_tasks(options, agent)]
        else:
            corpora = resolve(options.data, options, options.split, held_out=False)
            sources = [read(corpus, room) for corpus in corpora]
        held_out = [read(corpus, held_out_room(options, room)) for corpus in held_corpora]
        if options.eval_fraction:
            parts = [_divided(each, options.eval_fraction) for each in sources]
            sources = [kept for kept, _ in parts]
            held_out = [left for _, left in parts]
        longest = max(len(tokens) for each in sources + held_out for tokens in each.tokens)
        if agent and agent.has_environment:  # Its observations have all the room that a row leaves.
            longest = options.seq_len or longest + agent.observation_tokens
        seq_len, longest = row_sizes(options.seq_len, config, new_tokens, longest)
        if agent and agent.most_branches > 1:
            _check_is_by_token(objective)
        stop_ids = choose_decoding(DecodingOptions(), source, tokenizer, bool(tokenizer.templates)).stop_ids
        return cls(
            objective, tokenizer, sources, held_out, _quotas(sources), seq_len, longest, stop_ids, agent
        )

    def with_rewards(self, options: TrainOptions, date: datetime.date) -> Self:
        """Load the user's reward functions and models, and check them against the prompts."""
        models = filter(names_model, options.rewards or ())
        rewards = Rewards(options, {entry: RewardModel(entry, options, date) for entry in models}, self.agent)
        if self.objective.needs_rewards and not rewards:
            own = ", or give the environment a method get_reward" if options.environment else ""
            raise UserError(
                f"The objective {self.objective.name} needs a reward. Pass --rewards file.py:function{own}."
            )
        questions = [question for each in self.sources for question in each.questions]
        rewards.check(questions)
        check_environments(questions, self.objective.rl["group_size"])
        longest = max(questions, key=lambda question: len(question.prompt.tokens))
        for model in rewards.models.values():
            model.check_room(longest.prompt, self.objective.rl["max_new_tokens"])
        if self.held_out_sources and not (rewards or options.scores):
            raise UserError("There are held-out prompts, but nothing to measure on them. Pass --scores.")
        return replace(self, rewards=rewards)

    def close(self) -> None:
        if self.agent:
            self.agent.close()

    @property
    def branches(self) -> int:
        return self.agent.most_branches if self.agent else 1

    @cached_property
    def data(self) -> Prepared:
        notes = [line for each in self.sources for line in each.describe()]
        notes += [f"eval {line}" for each in self.held_out_sources for line in each.describe()]
        fingerprint = checksums.digest(order.VERSION, [each.fingerprint() for each in self.sources])
        shape: RowShape = "sft" if self.tokenizer.templates else "lm"
        requests = (question.prompt.request for each in self.sources for question in each.questions)
        system = shared(system_of(request.turns) for request in requests)
        return Prepared(shape, fingerprint, self.seq_len, Sampled(), notes=notes, system=system)

    @property
    def held_out(self) -> HeldOutPrompts | None:
        questions = questions_by_source(self.held_out_sources)
        return HeldOutPrompts(questions, self.seq_len, self.rewards.functions) if questions else None

    @cached_property
    def pictures(self) -> dict[str, Picture]:
        """The images of the prompts that train, by key."""
        prompts = (question.prompt for each in self.sources for question in each.questions)
        return {picture.key: picture for prompt in prompts for picture in prompt.pictures}

    @cached_property
    def row_image_tokens(self) -> int:
        """The most that a row can hold, however short the answers are."""
        prompts = (question.prompt for each in self.sources for question in each.questions)
        shown = ((sum(each.layout.tokens for each in prompt.pictures), prompt.tokens) for prompt in prompts)
        return max(self.seq_len * count // len(tokens) for count, tokens in shown) if self.pictures else 0

    @property
    def count(self) -> int:
        return sum(len(each.questions) for each in self.sources)

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.count // self.objective.rl["prompts"]) * self.objective.rl["iterations"]

    def questions(self, start: int, count: int, seed: int, shuffle: bool) -> list[Question]:
        """Return those from a place on, in the endless order of epochs."""
        sizes = [[len(each.questions)] for each in self.sources]
        places = order.Order(sizes, self.quotas, 1, seed, shuffle).locate(
            range(start, start + count), range(1)
        )
        return [self.sources[source].questions[row] for source, row in places.T]

    def describe(self) -> list[str]:
        rl = self.objective.rl
        lines = [
            f"rollouts: {rl['group_size']:,} answers to each of {rl['prompts']:,} prompts, of up to "
            f"{rl['max_new_tokens']:,} tokens, at temperature {rl['temperature']:g}"
        ]
        lines += self.agent.describe() if self.agent else []
        terms = [
            each.name if each.weight == 1 else f"{each.weight:g} x {each.name}"
            for each in self.rewards.functions
        ]
        if terms:
            lines.append(f"reward: {' + '.join(terms)}")
        return lines


def _own_tasks(options: TrainOptions, agent: Agent | None) -> Prompts:
    """With no data, the environment's `reset` makes up each task."""
    if not (agent and agent.has_environment and options.steps) or options.eval_fraction:
        raise UserError(
            "With no data, the environment makes up its tasks, without end. Pass --steps and no "
            "--eval-fraction, or else --data."
        )
    return given_prompts("the environment's task", [{}], agent)


def _check_is_by_token(objective: Objective) -> None:
    """An episode is then several examples, which may be in different micro-batches."""
    rl = objective.rl
    if rl.get("loss") == "rloo" or (rl.get("loss") == "gspo" and rl["iterations"] > 1):
        option = f"rl.loss {rl['loss']}"
    elif str(rl.get("sampler_correction")).startswith("sequence"):
        option = f"rl.sampler_correction {rl['sampler_correction']}"
    else:
        return
    raise UserError(
        f"{option} takes one ratio for a whole episode, but the chat template rewrites earlier turns, so an "
        "episode is no one sequence. Leave it out, or pass a --chat-template that keeps its history."
    )


def _quotas(sources: list[Prompts]) -> list[int] | None:
    weights = [each.weight for each in sources if each.weight]
    if len(weights) < 2:
        return None
    return source_quotas(
        weights, sum(len(each.questions) for each in sources), [each.name for each in sources]
    )


def _divided(prompts: Prompts, fraction: float) -> tuple[Prompts, Prompts]:
    """Hold out prompts by their tasks alone, so that the copies of one stay together."""
    digests = list(map(_task_digest, prompts.questions))
    distinct = sorted(set(digests))
    held = set(distinct[: round(fraction * len(distinct))])
    if not 0 < len(held) < len(distinct):
        raise UserError(
            f"{prompts.name}: eval_fraction {fraction} of {len(distinct):,} different prompts leaves one "
            "side empty. Change it, or give eval_data."
        )
    kept, left = (
        [each for each, digest in zip(prompts.questions, digests, strict=True) if (digest in held) == side]
        for side in (False, True)
    )
    return prompts._replace(questions=kept), Prompts(prompts.name, None, left, [])


def _task_digest(question: Question) -> str:
    """An environment makes its task from the whole row."""
    if question.agent and question.agent.has_environment:
        return checksums.digest(question.prompt.tokens, json.dumps(question.columns, default=str))
    return checksums.digest(question.prompt.tokens)
