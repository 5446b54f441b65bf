"""The `chat` job: one conversation with a model, a turn at a time."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from edtrainer.config.commands.saved_model import load_beside_training
from edtrainer.config.commands.serve import ChatOptions
from edtrainer.config.load import ConfigFile
from edtrainer.data.answers.parser import AnswerParser
from edtrainer.data.answers.stream import AnswerStream, ParsedAnswer
from edtrainer.data.images.pictures import Picture
from edtrainer.data.images.sources import GivenImage
from edtrainer.data.records import BadRow, Message
from edtrainer.data.text.prompts import Prompt
from edtrainer.data.text.requests import read_request
from edtrainer.inference.agents.agent import Agent
from edtrainer.inference.agents.episode import Episode, readable_turn
from edtrainer.inference.agents.runner import EpisodeRunner
from edtrainer.inference.answer import Answer
from edtrainer.inference.interactive import InteractiveModel, TooLong, open_on_one_host
from edtrainer.inference.requests import RandomKeys
from edtrainer.inference.run_reading import warn_of_missing_tools
from edtrainer.io.errors import RunFailed, UserError
from edtrainer.io.terminal import say, warn
from edtrainer.sharding.hosts import Hosts

_NOT_FINITE = "The model's logits are not finite. Its weights may be damaged."


@dataclass(frozen=True)
class Turn:
    """The model's answer to one message."""

    content: str
    reasoning_content: str
    # "stop", "length" or "interrupted"; with tools also "limit" or "error".
    finish: str
    prompt_tokens: int
    # How many of those the KV cache still held.
    cached_tokens: int
    # With tools, all the turns that the message led to.
    messages: list[Message] | None = None


class Conversation:
    def __init__(self, config: ConfigFile, given: dict[str, Any]) -> None:
        """Options are those of `edtrainer chat`."""
        options = load_beside_training(ChatOptions, config, given)
        opened = open_on_one_host(options, "chat")
        if "default" not in opened.tokenizer.templates:
            raise UserError(
                f"{options.model} has no chat template, as is usual for a base model. Pass --chat-template, "
                "or continue a text with `generate`."
            )
        warn_of_missing_tools(options.model, options)
        self._agent = Agent.of(options, opened.tokenizer, opened.date)
        # The episode of the last message, which has the environment.
        self._episode: Episode | None = None
        self._model = InteractiveModel(opened, options, batch_size=1, kept=1)
        self._keys = RandomKeys(options.seed)
        self._turns: list[Message] = []
        # The files that go with the next message.
        self._images: list[bytes] = []

    def attach(self, path: str) -> Picture:
        """Show an image with the next message. It is read now, so the file may change later."""
        if not (encoder := self._model.tokenizer.images):
            raise UserError("This model takes no images.")
        try:
            picture = encoder.load(GivenImage(path, "image"), folder="")
        except BadRow as problem:
            raise UserError(f"This cannot be shown: {problem}.") from None
        self._images.append(picture.content())
        return picture

    def clear(self) -> None:
        self._turns = []
        self._images = []
        if self._agent and self._episode:
            self._agent.release([self._episode])

    def close(self) -> None:
        self.clear()
        if self._agent:
            self._agent.close()

    def answer(
        self, text: str, show: Callable[[ParsedAnswer], None], is_interrupted: Callable[[], bool]
    ) -> Turn:
        """`show` hears what the answer gains with each token. A message that is refused changes nothing."""
        model = self._model
        shown: Message = {"images": self._images} if self._images else {}
        turns = [*self._turns, {"role": "user", "content": text, **shown}]
        prompt = self._encode(turns)
        self._images = []
        if self._agent:
            return self._play(self._agent, prompt, show, is_interrupted)
        request, answer = model.begin(prompt.tokens, model.decoding, self._keys.next(prompt.tokens))
        stream = model.parser.stream(prompt.tokens, None, calls=False)
        model.sampler.submit(request)
        while not (answer.finish or is_interrupted()):
            for token in model.sampler.step():
                before = len(answer.text)
                answer.add(token.id)
                show(stream.feed(answer.text[before:]))
        model.sampler.pause(request)
        if answer.finish == "not_finite":
            raise RunFailed(_NOT_FINITE)
        show(stream.finish(answer.finish == "stop"))
        parsed = stream.answer
        # With its white space as it was written, the next prompt starts with the tokens in the cache.
        is_plain = parsed.content == answer.text.strip()
        self._turns = [*turns, parsed.turn() | ({"content": answer.text} if is_plain else {})]
        finish = answer.finish or "interrupted"
        return Turn(
            parsed.content, parsed.reasoning_content, finish, len(prompt.tokens), request.cached_tokens
        )

    def _play(
        self,
        agent: Agent,
        prompt: Prompt,
        show: Callable[[ParsedAnswer], None],
        is_interrupted: Callable[[], bool],
    ) -> Turn:
        """Answer with an episode. The conversation has one environment, which its first message resets."""
        model = self._model
        process = self._episode.process if self._episode else None
        row = {"prompt": prompt.request.turns}
        key = self._keys.next(prompt.tokens)
        episode = self._episode = Episode(prompt, row, key, int(key[0]), process)
        runner = EpisodeRunner(agent, model.sampler, model.decoding, Hosts(), is_conversation=True)
        follower = _Follower(episode, model.parser, show)
        with contextlib.closing(runner.play([episode])) as steps:
            for _ in steps:
                follower.catch_up()
                if is_interrupted():
                    break
        if episode.finish == "not_finite":
            raise RunFailed(_NOT_FINITE)
        if episode.error:
            warn(episode.error)
        if episode.process and (episode.is_lost or episode.process.is_busy or episode.process.is_gone):
            agent.release([episode])
        turns = list(episode.turns)
        if turns and turns[-1]["role"] == "assistant":
            # Calls that got no results would spoil the next prompt.
            turns[-1] = {name: part for name, part in turns[-1].items() if name != "tool_calls"}
        if turns:
            self._turns = [*episode.prompt.request.turns, *turns]
        parsed = episode.parsed
        finish = episode.finish or "interrupted"
        counts = len(episode.prompt.tokens), episode.cached_tokens
        return Turn(parsed.content, parsed.reasoning_content, finish, *counts, episode.turns)

    def _encode(self, turns: list[Message]) -> Prompt:
        try:
            request = read_request({"messages": turns})
            return self._model.encode(self._agent.offer(request, {}) if self._agent else request, chat=True)
        except TooLong as problem:
            advice = "Start again with /new, or raise --context-length."
            raise UserError(f"The conversation is too long: {problem}. {advice}") from None
        except BadRow as problem:
            raise UserError(f"This message cannot be sent: {problem}.") from None


class _Follower:
    """Shows an episode as it grows: the model's words through `show`, and calls and results as remarks."""

    def __init__(self, episode: Episode, parser: AnswerParser, show: Callable[[ParsedAnswer], None]) -> None:
        self._episode = episode
        self._parser = parser
        self._show = show
        self._turn: tuple[Answer, AnswerStream] | None = None
        self._shown_text = self._shown_turns = 0
        self._last: Answer | None = None

    def catch_up(self) -> None:
        episode = self._episode
        self._show_text()
        for turn in episode.turns[self._shown_turns :]:
            if remark := readable_turn(turn if turn["role"] == "tool" else turn | {"content": ""}):
                say(remark)
        self._shown_turns = len(episode.turns)
        if episode.answer and episode.answer is not self._last:
            answer = self._last = episode.answer
            whole = episode.branches[-1].tokens
            context = whole[: len(whole) - len(answer.tokens)]
            self._turn = answer, self._parser.stream(context, episode.prompt.request.tools)
            self._shown_text = 0
            self._show_text()

    def _show_text(self) -> None:
        if not self._turn:
            return
        answer, stream = self._turn
        self._show(stream.feed(answer.text[self._shown_text :]))
        self._shown_text = len(answer.text)
        if answer.finish:
            self._show(stream.finish(answer.finish == "stop"))
            self._turn = None
