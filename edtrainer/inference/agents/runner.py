"""Play episodes on a sampler: for training, held-out scores, `eval`, `generate` and `chat`.

An episode is a list of tokens that grows: the model's as they were sampled, and after each turn of calls the
template's, with the results. While its tools run it has no row in the batch, and its KV cache is kept.
"""

import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator
from functools import partial

from edtrainer.data.records import BadRow, Message
from edtrainer.inference.agents.agent import Agent
from edtrainer.inference.agents.calls import TurnCalls
from edtrainer.inference.agents.dispatch import Dispatcher
from edtrainer.inference.agents.episode import Episode, Finish
from edtrainer.inference.agents.worker import Reply, error_text
from edtrainer.inference.answer import Answer
from edtrainer.inference.decoding import Decoding
from edtrainer.inference.requests import Token, TokenRequest
from edtrainer.inference.sampler import Sampler
from edtrainer.inference.sampling import NOT_FINITE
from edtrainer.io.errors import UserError
from edtrainer.objectives.rollouts import Branch
from edtrainer.sharding.hosts import Hosts

# A result or an observation may have so many characters for each token that could hold it.
CHARS_PER_TOKEN = 16
# How a token is spelt can depend on so many before it.
_SPELLING_CONTEXT = 8
_NO_TASK = (
    "its reset returned no text, and the row has no prompt. Return the task, or name the column that has it "
    "with --columns prompt=NAME"
)


class EpisodeRunner:
    """Every host makes the same calls. `decoding.max_new_tokens` covers all of an episode's turns."""

    def __init__(
        self, agent: Agent, sampler: Sampler, decoding: Decoding, hosts: Hosts, is_conversation: bool = False
    ) -> None:
        """In a conversation, the next episode goes on from this one's cache and environment."""
        self._agent = agent
        self._sampler = sampler
        self._decoding = decoding
        self._is_conversation = is_conversation
        self._tools = Dispatcher(agent.toolbox, hosts) if agent.toolbox else None
        # Of each episode that has begun to sample, and has not ended.
        self._requests: dict[Episode, TokenRequest] = {}
        self._episodes: dict[TokenRequest, Episode] = {}
        self._ended: list[Episode] = []

    @property
    def waited_s(self) -> float:
        """How long the devices have waited for tools."""
        return self._tools.waited_s if self._tools else 0.0

    @property
    def is_repeatable(self) -> bool:
        """On the leader, whether the tools' timing has had no effect."""
        return not self._tools or self._tools.is_punctual

    def play(self, episodes: Iterable[Episode]) -> Generator[list[Episode], None, None]:
        """Yield, after each step, the episodes that it ended. Their environments stay until released."""
        upcoming = iter(episodes)
        # With more under way, some would lose their caches while they wait.
        room = self._sampler.sequences
        under_way = 0
        try:
            while True:
                for episode in itertools.islice(upcoming, room - under_way):
                    under_way += 1
                    self._begin(episode)
                if not under_way:
                    return
                for token in self._sampler.step():
                    self._hear(token)
                yield from self._take_replies()
                ended, self._ended = self._ended, []
                under_way -= len(ended)
                yield ended
        except GeneratorExit:
            if self._is_conversation:
                self._interrupt()
            raise

    def _take_replies(self) -> Iterator[list[Episode]]:
        """Yield no episode while a round is awaited, so that the caller can still hear of a stop."""
        while self._tools:
            self._tools.step(len(self._sampler))
            if not self._tools.is_waiting:
                return
            yield []

    def _interrupt(self) -> None:
        for episode, request in list(self._requests.items()):
            if not request.finish:
                self._add_turn(episode, request)
            self._end(episode, "interrupted")

    def _begin(self, episode: Episode) -> None:
        toolbox = self._agent.toolbox
        if not (self._tools and toolbox and toolbox.has_environment) or episode.process:
            self._sample(episode, episode.prompt.tokens)
            return
        name, row = toolbox.reset_arguments(episode.row)
        seeds = episode.own_seed, episode.start_seed
        self._tools.send(episode, partial(self._observe, episode), "reset", name, row, *seeds)

    def _observe(self, episode: Episode, reply: Reply) -> None:
        """As in TRL, the first observation is joined to the prompt's last turn."""
        episode.calls.seconds += reply.seconds
        if reply.error:
            self._lose(episode, reply.error)
            return
        place, request, _ = episode.prompt
        most = self._sampler.slots
        if reply.value:
            *earlier, last = request.turns
            observation = self._agent.template(request).as_text(reply.value[: CHARS_PER_TOKEN * most])
            request = request._replace(turns=[*earlier, last | {"content": last["content"] + observation}])
            try:
                episode.prompt = self._agent.encoder.encode(place, request)
            except (BadRow, UserError) as problem:
                self._lose(episode, f"its first observation cannot be a prompt: {problem}")
                return
        if len(episode.prompt.tokens) >= most or len(reply.value) > CHARS_PER_TOKEN * most:
            self._lose(episode, f"its first observation leaves no room in {most:,} tokens; raise the limit")
        elif not any(turn["content"].strip() for turn in request.turns):
            self._lose(episode, _NO_TASK)
        else:
            self._sample(episode, episode.prompt.tokens)

    def _sample(self, episode: Episode, context: list[int]) -> None:
        """Have the model write its next turn after these tokens."""
        decoding = self._decoding
        room = self._room(episode, context)
        request = self._requests.get(episode)
        seen = episode.branches[-1].tokens if episode.branches else []
        if request and context[: len(seen)] == seen:
            self._sampler.extend(request, context[len(seen) :], room)
            seen += context[len(seen) :]
        else:
            draws = request.draws if request else 0
            self._let_go(episode)
            request = TokenRequest(context, room, decoding.sampling, episode.key, decoding.stop_ids)
            request.draws = draws  # So that no random number is used twice.
            self._requests[episode] = request
            self._episodes[request] = episode
            episode.branches.append(Branch(list(context), [], []))
            self._sampler.submit(request)
        spelt_after = context[-_SPELLING_CONTEXT:]
        episode.answer = Answer(
            self._agent.tokenizer, spelt_after, room, decoding.stop_ids, decoding.stop_texts
        )

    def _room(self, episode: Episode, context: list[int]) -> int:
        return min(self._decoding.max_new_tokens - len(episode.tokens), self._sampler.slots - len(context))

    def _hear(self, token: Token) -> None:
        request = token.request
        episode = self._episodes[request]
        assert episode.answer
        if token.id == NOT_FINITE:
            self._end(episode, "not_finite")
            return
        episode.branches[-1].add(token.id, token.log_prob)
        episode.tokens.append(token.id)
        episode.entropy += token.entropy
        episode.answer.add(token.id)
        if not episode.answer.finish:
            return
        self._add_turn(episode, request)
        makes_calls = episode.parsed.tool_calls or episode.parsed.malformed_calls
        # After a stop text, the turn has no end that a result could follow.
        if self._tools and makes_calls and request.finish == "stop":
            self._call(episode, self._tools)
        else:
            self._end(episode, episode.answer.finish)

    def _add_turn(self, episode: Episode, request: TokenRequest) -> None:
        answer, parser, tools = episode.answer, self._agent.parser, episode.prompt.request.tools
        assert answer
        if not episode.turns:
            episode.cached_tokens = request.cached_tokens
        parsed = episode.parsed = parser.parse(request.prompt, answer.text, tools, answer.finish == "stop")
        episode.turns.append(parsed.turn())
        if self._tools and parsed.malformed_calls:  # TRL would lose the calls beside it, which have run.
            episode.completion.append(parsed.turn())
        else:
            episode.completion.append(parser.turn_as_in_trl(request.prompt, answer.tokens, parsed, tools))

    def _call(self, episode: Episode, tools: Dispatcher) -> None:
        request = episode.prompt.request
        limit = self._agent.max_turns(self._agent.template(request))
        has_room = self._room(episode, episode.branches[-1].tokens) > 0
        if not has_room or (limit and episode.model_turns > limit):
            self._end(episode, "limit")
            return
        calls = TurnCalls(episode.parsed, request.tools)
        then = partial(self._go_on, episode, calls)
        if not calls.sound:
            then(Reply([]))
            return
        most_chars = CHARS_PER_TOKEN * self._decoding.max_new_tokens
        # An environment goes on with the random numbers of its `reset`.
        seed = None if self._agent.has_environment else episode.own_seed + episode.model_turns
        tools.send(episode, then, "call", calls.sound, most_chars, seed)

    def _go_on(self, episode: Episode, calls: TurnCalls, reply: Reply) -> None:
        """Add the results and sample on. As in TRL, results that do not fit are left out, and end it."""
        template = self._agent.template(episode.prompt.request)
        outcomes = [(error_text(reply.error), True)] * len(calls.sound) if reply.error else reply.value
        results = calls.results(outcomes, template, episode.calls)
        episode.calls.seconds += reply.seconds
        if reply.error:
            episode.error = f"a tool failed: {reply.error}"
            episode.is_lost = reply.is_gone and self._agent.has_environment
            if episode.process and not self._agent.has_environment:
                episode.process.kill()  # Its call was cut short, which may have left anything behind.
            self._end(episode, "error")
            return
        seen = episode.branches[-1].tokens
        try:
            added = template.after_calls(episode.parsed.tool_calls, results, seen[-1])
        except BadRow as problem:
            episode.error = f"the chat template refused a result: {problem}"
            self._end(episode, "error")
            return
        context = (template.rewrites_history and self._rendered(episode, results)) or seen + added
        if (
            len(episode.tokens) + len(added) >= self._decoding.max_new_tokens
            or len(context) >= self._sampler.slots
        ):
            self._end(episode, "limit")
            return
        episode.turns += results
        episode.completion += results
        episode.tokens += added
        self._sample(episode, context)

    def _rendered(self, episode: Episode, results: list[Message]) -> list[int] | None:
        """Return the prompt that a server would build, or None if the template refuses the model's turns."""
        place, request, _ = episode.prompt
        with contextlib.suppress(BadRow, UserError):
            whole = request._replace(turns=[*request.turns, *episode.turns, *results])
            return self._agent.encoder.encode(place, whole).tokens
        return None

    def _lose(self, episode: Episode, cause: str) -> None:
        episode.error = f"the environment failed: {cause}"
        episode.is_lost = True
        self._end(episode, "error")

    def _end(self, episode: Episode, finish: Finish) -> None:
        episode.finish = finish
        self._let_go(episode)
        toolbox = self._agent.toolbox
        if self._is_conversation or episode.is_lost or not (self._tools and toolbox):
            self._ended.append(episode)
        elif toolbox.environment_of(episode.row) in toolbox.rewards:
            self._tools.send(episode, partial(self._reward, episode), "get_reward")
        else:
            if not toolbox.has_environment:
                self._agent.release([episode])
            self._ended.append(episode)

    def _reward(self, episode: Episode, reply: Reply) -> None:
        episode.calls.seconds += reply.seconds
        episode.own_reward = reply.value
        if reply.error:
            episode.error = f"the environment failed: {reply.error}"
            episode.is_lost = True
        self._ended.append(episode)

    def _let_go(self, episode: Episode) -> None:
        if request := self._requests.pop(episode, None):
            del self._episodes[request]
            (self._sampler.pause if self._is_conversation else self._sampler.cancel)(request)
