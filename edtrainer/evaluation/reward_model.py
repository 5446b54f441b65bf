"""A reward model that scores generated answers, on the mesh of the model that wrote them."""

import contextlib
import dataclasses
import datetime
import re
from collections.abc import Collection, Sequence

import numpy as np
from jax.sharding import Mesh

from edtrainer.config.data import DataOptions
from edtrainer.data.answers.stream import ParsedAnswer
from edtrainer.data.records import BadRow
from edtrainer.data.text.masks import TAG
from edtrainer.data.text.prompts import Prompt, PromptEncoder
from edtrainer.data.text.requests import Request
from edtrainer.data.text.tokenizer import load_template
from edtrainer.evaluation.answered import Answered, Written
from edtrainer.evaluation.live_model import LiveModel
from edtrainer.evaluation.questions import Question
from edtrainer.evaluation.score_functions import ScoreFunction
from edtrainer.hf.adapters.base import fingerprint
from edtrainer.hf.reward_model import open_reward_model, reward_name
from edtrainer.hf.teacher import named
from edtrainer.inference.agents.episode import Episode
from edtrainer.inference.forward import sequence_scores
from edtrainer.io import checksums
from edtrainer.io.errors import RunFailed, UserError
from edtrainer.sharding.mesh import batch_shards

# About so many tokens at a time go through each device.
_TOKENS = 4096


class RewardModel:
    """It reads text, so its tokenizer need not be the policy's. Every host calls it."""

    def __init__(self, entry: str, options: DataOptions, date: datetime.date) -> None:
        source, self._model = open_reward_model(entry)
        with named("rewards"):
            tokenizer = source.tokenizer(DataOptions.model_construct(cache_dir=options.cache_dir))
            self._weights = source.weights()
        templates = load_template("plain", tokenizer.adds_bos, options.cache_path) | tokenizer.templates
        self._encoder = PromptEncoder(dataclasses.replace(tokenizer, templates=templates), date)
        self._tokenizer = tokenizer
        added = tokenizer.backend.get_added_tokens_decoder().values()
        self._special = re.compile("|".join(re.escape(each.content) for each in added if each.special) or "$")
        self.__name__ = reward_name(entry)
        self._place = f"rewards: {entry}"
        self._may_cut = options.on_long == "truncate"
        self._most = source.architecture.config.most_positions

    def fingerprint(self) -> str:
        """Of its config, its tokenizer, and the first and last row of each weight in each layer."""
        with named("rewards"):
            weights = fingerprint(self._weights)
        return checksums.digest(
            dict(self._weights.architecture.settings), self._tokenizer.fingerprint, weights
        )

    def check_room(self, prompt: Prompt, new_tokens: int) -> None:
        """Refuse, before step 1, a prompt whose longest answer this model could not read to its end."""
        self._check_length(len(self._tokens(prompt, ParsedAnswer("?"))) - 1 + new_tokens)

    def load(self, mesh: Mesh) -> None:
        self._params = self._weights.frozen(self._model.tuning, mesh)

    def __call__(
        self, live_model: LiveModel, prompts: Sequence[Prompt], answers: Sequence[ParsedAnswer]
    ) -> list[float | None]:
        with live_model.hosts.together():
            inputs = list(map(self._tokens, prompts, answers))
        decoder = self._model.beside(live_model.decoder)
        rows = max(_TOKENS >> (max(map(len, inputs)) - 1).bit_length(), 1) * batch_shards(decoder.mesh.shape)
        scores = sequence_scores(decoder, self._params, inputs, rows, live_model.tick)
        if not np.isfinite(scores).all():
            message = f"{self._place}: its scores are not finite. Its weights may be damaged."
            raise live_model.hosts.shared(RunFailed(message))
        return scores.tolist()

    def _tokens(self, prompt: Prompt, answer: ParsedAnswer) -> list[int]:
        if prompt.pictures:
            raise UserError(
                f"{self._place}: the prompt of {prompt.place} has an image, and a reward model is shown only "
                "text. Call it from a reward function, or leave such rows out."
            )
        try:
            tokens = self._exchange(prompt.request, answer)
        except BadRow as problem:
            raise UserError(f"{self._place}: for the prompt of {prompt.place}, {problem}.") from None
        self._tokenizer.check_ids(tokens, self._place)
        self._check_length(len(tokens))
        return tokens[-self._most :]

    def _exchange(self, request: Request, answer: ParsedAnswer) -> list[int]:
        """Make the answer a turn. If the template refuses that, or leaves out a call, make it text."""

        def encode(turn: ParsedAnswer) -> list[int]:
            content, reasoning = map(self._without_special, (turn.content, turn.reasoning_content))
            cleaned = ParsedAnswer(content, reasoning, turn.tool_calls)
            return self._encoder.encode_answered(request, cleaned.turn())

        with contextlib.suppress(BadRow):
            tokens = encode(answer)
            # A template may print no calls, or only the first. Then the last one's name changes nothing.
            if not answer.tool_calls or tokens != encode(_with_last_call_renamed(answer)):
                return tokens
        with contextlib.suppress(BadRow):
            return encode(ParsedAnswer(answer.readable()))
        return encode(ParsedAnswer(re.sub(TAG, "", answer.readable()).strip() or "..."))

    def _without_special(self, text: str) -> str:
        """Otherwise an answer could end its own turn, and write the next."""
        while (shorter := self._special.sub("", text)) != text:
            text = shorter
        return text

    def _check_length(self, length: int) -> None:
        if length > self._most and not self._may_cut:
            raise UserError(
                f"{self._place} takes {self._most:,} tokens, and a prompt with its answer needs {length:,}. "
                "Lower --rl.max-new-tokens, or pass --on-long truncate to have it read only their end."
            )


def _with_last_call_renamed(answer: ParsedAnswer) -> ParsedAnswer:
    *others, last = answer.tool_calls
    function = last["function"] | {"name": last["function"]["name"] + "_2"}
    return dataclasses.replace(answer, tool_calls=[*others, last | {"function": function}])


class ModelScore(ScoreFunction):
    """One whose function is a `RewardModel`."""

    def check(self, columns: Collection[str]) -> None:
        """It needs none of a row's columns."""

    def fingerprint(self) -> str:
        assert isinstance(self.function, RewardModel)
        return self.function.fingerprint()


def model_scores(
    functions: Sequence[ScoreFunction],
    live_model: LiveModel,
    questions: Sequence[Question],
    answers: Sequence[Written],
) -> dict[str, list[float | None]]:
    """Call the reward models among `functions`. The others are left to the leader."""
    models = [each for each in functions if isinstance(each, ModelScore)]
    if not models:
        return {}
    prompts = [question.prompt for question in questions]
    parsed = list(Answered(questions, answers).parsed)
    lost = set()
    for at, answer in enumerate(answers):
        # Few reward models' templates take tool turns, so the whole episode is one answer.
        if isinstance(answer, Episode) and answer.prompt.request.tools:
            prompts[at] = answer.prompt
            parsed[at] = ParsedAnswer(answer.text or "...")
            lost |= {at} if answer.is_lost else set()
    scores = {each.name: each.function(live_model, prompts, parsed) for each in models}
    return {
        name: [None if at in lost else each for at, each in enumerate(own)] for name, own in scores.items()
    }
