"""The batch source that samples answers from the live weights, has them rewarded, and packs them."""

import collections
import contextlib
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np

from edtrainer.config.training import TrainOptions
from edtrainer.data.images.batches import with_image_arrays, without_image_targets
from edtrainer.data.images.ids import images_in
from edtrainer.data.loader.merge import merge
from edtrainer.engine.feed import Cursor
from edtrainer.engine.reporter import Record
from edtrainer.engine.state import TrainState
from edtrainer.evaluation.episodes import ended_groups, new_episodes
from edtrainer.evaluation.live_model import LiveModel
from edtrainer.evaluation.questions import Question
from edtrainer.evaluation.reward_model import model_scores
from edtrainer.inference.agents.agent import Agent
from edtrainer.inference.agents.episode import Episode
from edtrainer.inference.agents.runner import EpisodeRunner
from edtrainer.inference.decoding import Decoding
from edtrainer.inference.image_features import ImageFeatures
from edtrainer.inference.requests import RandomKeys, Token, TokenRequest, random_keys
from edtrainer.inference.sampler import Sampler
from edtrainer.inference.sampling import NOT_FINITE, Sampling
from edtrainer.io import checksums
from edtrainer.models.weights import Params
from edtrainer.objectives.merged import MergedBatch
from edtrainer.objectives.policy import Batch
from edtrainer.objectives.rollouts import Groups, Rollout, has_signal, packed_rollouts
from edtrainer.rl.dataset import PromptDataset
from edtrainer.rl.episodes import CallWatch, as_rollout, episode_metrics
from edtrainer.rl.metrics import SignalWatch, best_and_worst, rollout_metrics, show_first_groups
from edtrainer.runtime.placement import Placement
from edtrainer.sharding.hosts import Hosts
from edtrainer.sharding.mesh import batch_shards
from edtrainer.sharding.rules import by_batch

# About so many of a run's steps log their best and their worst answer.
_LOGGED_STEPS = 50
# A further iteration on the same answers spends none of these.
_SPENT = ("completion_tokens", "generate_s", "reward_s", "tool_s", "tool_wait_s")


@dataclass
class RolloutSource:
    """A `BatchSource`. Every host samples all the answers, so none has any to send."""

    online: PromptDataset
    options: TrainOptions
    placement: Placement
    frozen: Params
    hosts: Hosts
    write: Callable[[Record], None]
    last_step: int
    # `prompt` is the next place in the order. Between `iterations`, it has their answers too, and a
    # fingerprint of what rewarded them. Checkpoints store its keys.
    cursor: Cursor
    _metrics: dict[int, Record] = field(default_factory=dict)
    _watch: SignalWatch = field(default_factory=SignalWatch)
    _checked: tuple[Groups, Record] | None = None  # What `check` sampled, for the first step.

    def __post_init__(self) -> None:
        self._calls = CallWatch(self.hosts)
        for model in self.online.rewards.models.values():
            model.load(self.placement.decoder.mesh)
        self._rewarded_by = self.hosts.from_leader(lambda: checksums.digest(self.online.rewards.inputs))
        if self.cursor.get("rewarded_by", self._rewarded_by) != self._rewarded_by:
            self.cursor = {name: self.cursor[name] for name in ("batch", "prompt")}

    def check(self, state: TrainState) -> None:
        """Sample the first step's answers now, show some, and warn of what will keep it from learning."""
        if "groups" in self.cursor:  # A fork goes on with its parent's.
            return
        asked, groups, metrics = self._sample_step(state)
        self._checked = groups, metrics
        if self.hosts.is_leader:
            show_first_groups(asked, groups, metrics, self.online.objective.rl)
        self._calls.check_first()

    def next_batch(self, state: TrainState) -> tuple[Batch | MergedBatch, Cursor]:
        step = int(state.step) + 1
        rl = self.online.objective.rl
        cursor = self.cursor
        if "groups" in cursor:
            groups = [[Rollout(*each) for each in group] for group in cursor["groups"]]
            metrics = cursor["figures"]
            place = cursor["prompt"]
            used = cursor["used"] + 1
        else:
            groups, metrics = self._checked or self._sample_step(state)[1:]
            self._checked = None
            place = cursor.get("prompt", 0) + rl["prompts"]
            used = 1
        self.cursor = {"batch": cursor["batch"] + 1, "prompt": place}
        # The leader's cursor is the one that is saved, so the others keep theirs small.
        saved = self.cursor.copy()
        if used < rl["iterations"]:
            again = metrics | {name: 0 for name in _SPENT if name in metrics}
            self.cursor |= {
                "used": used,
                "groups": groups,
                "figures": again,
                "rewarded_by": self._rewarded_by,
            }
        self._metrics[step] = metrics | {"data_wait_s": 0.0}
        return self._batch(groups), self.cursor if self.hosts.is_leader else saved

    def describe_step(self, step: int) -> Record:
        return self._metrics.pop(step)

    def _sample_step(self, state: TrainState) -> tuple[list[Question], Groups, Record]:
        online = self.online
        rl = online.objective.rl
        step = int(state.step) + 1
        online.rewards.state.global_step = step - 1
        online.rewards.state.max_steps = self.last_step
        live_model = LiveModel.of(self.placement.decoder, self.frozen | state.params, self.hosts)
        count = rl["prompts"]
        spent = collections.Counter[str]()
        asked = online.questions(self.cursor.get("prompt", 0), count, self.options.seed, self.options.shuffle)
        groups, own = self._groups(live_model, asked, (step, 0), spent)
        # Of the prompts as they come: replacements would bias these.
        metrics = rollout_metrics(groups) | own
        if self.hosts.is_leader:
            self._watch.add(step, metrics)
            self._log_answers(step, asked, groups)
        if rl.get("resample"):
            metrics["replaced_groups"] = self._resample(live_model, step, asked, groups, spent)
        return asked, groups, metrics | spent

    def _log_answers(self, step: int, asked: list[Question], groups: Groups) -> None:
        iterations = self.online.objective.rl["iterations"]
        every = max(self.last_step // iterations // _LOGGED_STEPS, 1)
        if (step - 1) // iterations % every == 0:
            for record in best_and_worst(asked, groups):
                self.write({"kind": "answer", "step": step, **record})

    def _resample(
        self, live_model: LiveModel, step: int, asked: list[Question], groups: Groups, spent: Any
    ) -> int:
        """Replace, in place, groups whose rewards are all equal (dynamic sampling), and count them."""
        rounds = self.online.objective.rl["resample"]
        count = len(groups)
        replaced = 0
        for draw in range(1, 1 + rounds):
            idle = [at for at, group in enumerate(groups) if not has_signal(group)]
            if not idle:
                break
            wanted = min(count, -(-len(idle) * count // max(count - len(idle), 1)))
            # From an order of their own, so that no later step's prompts depend on these rewards.
            others = self.online.questions(
                (step * rounds + draw) * count, wanted, self.options.seed + 2**32, True
            )
            drawn, _ = self._groups(live_model, others, (step, draw), spent)
            useful = [pair for pair in zip(others, drawn, strict=True) if has_signal(pair[1])]
            for at, pair in zip(idle, useful, strict=False):
                asked[at], groups[at] = pair
                replaced += 1
        return replaced

    def _groups(
        self, live_model: LiveModel, asked: list[Question], draw: tuple[int, int], spent: Any
    ) -> tuple[Groups, Record]:
        """Return the rewarded groups, and the rewards' and tools' metrics. `asked` gains observations."""
        size = self.online.objective.rl["group_size"]
        agent, rewards = self.online.agent, self.online.rewards
        seed = self.options.seed << 64 | draw[0] << 16 | draw[1]
        each = [question for question in asked for _ in range(size)]
        episodes = new_episodes(asked, size, RandomKeys(seed)) if agent else []
        rewards.forget_logged()
        started = time.perf_counter()
        metrics: Record = {}
        with agent.holding(episodes) if agent else contextlib.nullcontext():
            if agent:
                spent["tool_wait_s"] += self._play(live_model, agent, each, episodes)
                spent["tool_s"] += sum(episode.calls.seconds for episode in episodes)
                self._calls.add(f"step {draw[0]:,}", episodes)
                asked[:] = [
                    own._replace(prompt=first.prompt)
                    for own, first in zip(asked, episodes[::size], strict=True)
                ]
                metrics = episode_metrics(episodes)
            answers = list(map(as_rollout, episodes)) or self._answers(live_model, each, seed)
            answered = time.perf_counter()
            if rewards:
                known = model_scores(rewards.functions, live_model, each, episodes or answers)
                answers, logged = rewards.rate(each, answers, self.hosts, known, episodes)
                metrics |= {f"rewards/{name}": value for name, value in logged.items()}
        tokens = sum(len(answer.tokens) for answer in answers)
        spent.update(
            completion_tokens=tokens, generate_s=answered - started, reward_s=time.perf_counter() - answered
        )
        return [answers[at : at + size] for at in range(0, len(answers), size)], metrics

    def _sampler(self, live_model: LiveModel) -> Sampler:
        """It draws from all of the head's rows, as the loss takes its softmax over them."""
        decoder = live_model.decoder
        return Sampler(decoder, live_model.params, decoder.config.vocab, self.placement.generation)

    def _play(
        self, live_model: LiveModel, agent: Agent, asked: list[Question], episodes: list[Episode]
    ) -> float:
        """Return how long the devices waited for tools."""
        rl = self.online.objective.rl
        sampling = Sampling(temperature=rl["temperature"])
        decoding = Decoding(
            sampling, self.options.seed, rl["max_new_tokens"], self.online.stop_ids, (), "", ()
        )
        runner = EpisodeRunner(agent, self._sampler(live_model), decoding, self.hosts)
        for group in ended_groups(runner, episodes, rl["group_size"], live_model):
            if self.hosts.is_leader:
                self.online.rewards.start(asked[group], episodes[group])
        if not runner.is_repeatable:
            self._calls.note_slow_tools()
        return runner.waited_s

    def _answers(self, live_model: LiveModel, asked: list[Question], seed: int) -> list[Rollout]:
        rl = self.online.objective.rl
        prompts = [question.prompt.tokens for question in asked]
        sampling = Sampling(temperature=rl["temperature"])
        sampler = self._sampler(live_model)
        drawn: dict[TokenRequest, list[Token]] = {}
        for prompt, key in zip(prompts, random_keys(seed, prompts), strict=True):
            request = TokenRequest(prompt, rl["max_new_tokens"], sampling, key, self.online.stop_ids)
            sampler.submit(request)
            drawn[request] = []
        while tokens := sampler.step():
            for token in tokens:
                if token.id == NOT_FINITE:
                    raise live_model.not_finite(asked[list(drawn).index(token.request)].prompt.place)
                drawn[token.request].append(token)
            live_model.tick()
        return list(itertools.starmap(self._rollout, zip(prompts, drawn.values(), strict=True)))

    def _rollout(self, prompt: list[int], drawn: list[Token]) -> Rollout:
        tokens = [token.id for token in drawn]
        log_probs = [token.log_prob for token in drawn]
        entropies = [token.entropy for token in drawn]
        stopped = tokens[-1] in self.online.stop_ids
        decode = self.online.tokenizer.decode
        # How a token is spelt can depend on those before it.
        text = decode(prompt[-8:] + tokens[: len(tokens) - stopped])[len(decode(prompt[-8:])) :]
        return Rollout(prompt, tokens, log_probs, sum(entropies), text, "stop" if stopped else "length")

    def _batch(self, groups: Groups) -> Batch | MergedBatch:
        objective = self.online.objective
        placement = self.placement
        packed = partial(
            packed_rollouts,
            [answer for group in groups for answer in group],
            objective.answer_fields(groups),
            objective.fields,
            (placement.batch_size, placement.seq_len),
            batch_shards(placement.decoder.mesh.shape),
            self.options.packing,
        )
        if not (merging := placement.merging):
            return self._on_devices(self._with_images(packed()))
        rows = self._on_devices(without_image_targets(packed()))
        # Tight rows mix the groups, so every micro-batch would hold most of the prompts.
        merged = merge(self._with_images(packed(in_order=placement.work.may_repack)), merging)
        return MergedBatch.of(self._on_devices(merged), merging).in_place_of(rows)

    def _with_images(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        if not (shape := self.placement.work.image_shape):
            return batch
        pictures = self.online.pictures
        if not shape.is_cached:
            return with_image_arrays(batch, shape, lambda key: pictures[key].arrays())
        shown = (pictures[image.key] for image in images_in(batch["tokens"].ravel()))
        features = ImageFeatures(self.placement.decoder, self.frozen).of(shown)
        return with_image_arrays(batch, shape, features.__getitem__)

    def _on_devices(self, arrays: dict[str, np.ndarray]) -> Batch:
        sharding = by_batch(self.placement.decoder.mesh)
        return {
            name: jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
            for name, array in arrays.items()
        }
