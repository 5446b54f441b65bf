"""What an episode is played with besides the weights: the tools, the chat template and the limit on turns."""

import contextlib
import datetime
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from edtrainer.config.rl import REWRITTEN_TURNS, ToolOptions
from edtrainer.data.answers.parser import AnswerParser
from edtrainer.data.conversations.images import images_of
from edtrainer.data.records import BadRow
from edtrainer.data.text.prompts import PromptEncoder
from edtrainer.data.text.requests import RL_PROMPT_FIELDS, Request
from edtrainer.data.text.templated import ChatTemplates, TemplateOnce
from edtrainer.data.text.tokenizer import Tokenizer
from edtrainer.data.values import folded
from edtrainer.inference.agents.context import ToolTemplate
from edtrainer.inference.agents.episode import Episode
from edtrainer.inference.agents.toolbox import Toolbox
from edtrainer.models.config import DecoderConfig
from edtrainer.planning.generation import Generation

# The tokens that a prompt is allowed by default for an environment's first observation.
OBSERVATION_TOKENS = 512


class Agent:
    """With no `toolbox`, each episode is one answer."""

    def __init__(
        self, toolbox: Toolbox | None, tokenizer: Tokenizer, date: datetime.date, max_turns: int | None = None
    ) -> None:
        self.toolbox = toolbox
        self.tokenizer = tokenizer
        self.encoder = PromptEncoder(tokenizer, date)
        self.parser = AnswerParser(tokenizer)
        self.given_turns = max_turns
        self._chat_templates = ChatTemplates(tokenizer, date)
        self._templates: dict[TemplateOnce, ToolTemplate] = {}

    @classmethod
    def of(cls, options: ToolOptions, tokenizer: Tokenizer, date: datetime.date) -> Self | None:
        """Return None if the options name no tools."""
        return cls(Toolbox(options), tokenizer, date, options.rl.max_turns) if options.has_tools else None

    @property
    def has_environment(self) -> bool:
        return bool(self.toolbox and self.toolbox.has_environment)

    @property
    def observation_tokens(self) -> int:
        return OBSERVATION_TOKENS if self.has_environment else 0

    @property
    def most_branches(self) -> int:
        """Of an episode, under the templates of the requests that have been offered tools."""
        rewriting = (each for each in self._templates.values() if each.rewrites_history)
        return 1 + max((self.max_turns(each) or 0 for each in rewriting), default=0)

    def max_turns(self, template: ToolTemplate) -> int | None:
        """The update has room for so many branches, so under a template that makes them there is a limit."""
        return self.given_turns or (REWRITTEN_TURNS if template.rewrites_history else None)

    def sizes(self, count: int, batch_size: int, length: int, config: DecoderConfig) -> Generation:
        """Return the sampler's sizes for so many episodes. `length` is without any first observation."""
        length += self.observation_tokens
        sizes = Generation.for_episodes(count, min(length, config.length_limit or length))
        return sizes._replace(batch_size=min(count, batch_size), kept=count if self.toolbox else 0)

    def with_prompt(self, row: dict[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
        """As in TRL, a row needs no prompt if an environment's first observation gives the task."""
        if not self.has_environment or columns or folded(row).keys() & RL_PROMPT_FIELDS:
            return row
        return row | {"prompt": [{"role": "user", "content": ""}]}

    def offer(self, request: Request, row: Mapping[str, Any]) -> Request:
        """Give a request the tools, or those of them that it lists itself. Raises `BadRow`."""
        if images_of(request.turns):
            raise BadRow("it has an image, and episodes take only text")
        if not self.toolbox:
            return request
        if request.ids is not None:
            raise BadRow("it is already tokenised, so it cannot be offered the tools; give its turns")
        given = self.toolbox.schemas[self.toolbox.environment_of(row)]
        by_name = {tool["function"]["name"]: tool for tool in given}
        names = [tool["function"]["name"] for tool in request.tools or given]
        if unknown := [name for name in names if name not in by_name]:
            raise BadRow(
                f"it lists the tool {unknown[0]!r:.60}, which was not given "
                f"(there is: {', '.join(by_name):.200}). Add it to --tools, or pass --ignore-fields tools"
            )
        request = request._replace(tools=[by_name[name] for name in names], is_text=False)
        self.template(request)
        return request

    def template(self, request: Request) -> ToolTemplate:
        template = self._chat_templates.for_training(request.tools, request.variables)
        if template not in self._templates:
            self._templates[template] = ToolTemplate(template, self.tokenizer)
        return self._templates[template]

    def describe(self) -> list[str]:
        if not self.toolbox:
            return []
        limit = f"; up to {self.given_turns:,} turns of calls" if self.given_turns else ""
        lines = [f"tools: {', '.join(self.toolbox.names):.400}{limit}"]
        if self.most_branches > 1:
            lines.append(
                "  the chat template rewrites earlier turns, so each turn's context is rendered anew, for up "
                f"to {self.most_branches - 1:,} turns of calls (--rl.max-turns)"
            )
        return lines

    def release(self, episodes: Iterable[Episode]) -> None:
        """Let go of their processes, and close their environments."""
        processes = []
        for episode in episodes:
            if episode.process:
                processes.append(episode.process)
                episode.process = None
        if self.toolbox:
            self.toolbox.give_back(processes)

    @contextlib.contextmanager
    def holding(self, episodes: Iterable[Episode]) -> Iterator[None]:
        """Keep their environments for the block, in which they are played and rewarded."""
        try:
            yield
        finally:
            self.release(episodes)

    def close(self) -> None:
        if self.toolbox:
            self.toolbox.close()
