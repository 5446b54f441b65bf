"""A loaded model that answers prompts as they come, for `chat` and `serve`."""

from collections.abc import Sequence
from typing import Any

import jax

from edtrainer.config.commands.generate import DecodingOptions
from edtrainer.config.commands.serve import (
    DEFAULT_CONTEXT_LENGTH,
    DEFAULT_CPU_CONTEXT_LENGTH,
    InteractiveOptions,
)
from edtrainer.data.answers.parser import AnswerParser
from edtrainer.data.conversations.dialects import with_system
from edtrainer.data.records import BadRow
from edtrainer.data.text.prompts import Prompt
from edtrainer.data.text.requests import Request
from edtrainer.inference.answer import Answer
from edtrainer.inference.decoding import Decoding, DecodingDefaults
from edtrainer.inference.opening import OpenedModel
from edtrainer.inference.placement import fitted, place_decoder
from edtrainer.inference.requests import Key, RandomKeys, TokenRequest
from edtrainer.inference.sampler import Sampler
from edtrainer.io.errors import UserError
from edtrainer.io.terminal import say, warn
from edtrainer.models.config import DecoderConfig
from edtrainer.planning.generation import Generation
from edtrainer.sharding.joining import joined

# About twice what a token of ordinary text holds.
_PROBED_CHARS_PER_TOKEN = 8


class TooLong(BadRow):
    """A prompt leaves no room for an answer."""


def open_on_one_host(options: InteractiveOptions, command: str) -> OpenedModel:
    """Requests reach one host, and the others would have to repeat each of its steps."""
    with joined(options.hosts) as hosts:
        if hosts.count > 1:
            raise hosts.shared(
                UserError(
                    f"`{command}` runs on one host, and this job has {hosts.count:,}. Start it on one "
                    "machine, or use `generate`, which runs on several."
                )
            )
        return OpenedModel(options, hosts)


class InteractiveModel:
    """`kept` is how many ended answers keep their KV caches, for prompts that go on from them."""

    def __init__(self, opened: OpenedModel, options: InteractiveOptions, batch_size: int, kept: int) -> None:
        """Check the options, read the weights, and compile."""
        opened.add_tower_if_whole()
        self.tokenizer = opened.tokenizer
        self.has_template = "default" in self.tokenizer.templates
        if options.system and not self.has_template:
            raise UserError(
                f"system needs a chat template, and {options.model} has none. Pass --chat-template."
            )
        self.parser = AnswerParser(self.tokenizer)
        self.context_length = _context_length(options.context_length, opened.config)
        self._options = options.model_copy(
            update={"max_new_tokens": options.max_new_tokens or self.context_length}
        )
        self._defaults = DecodingDefaults(opened.source, self.tokenizer, self.has_template)
        self._encoders = {chat: opened.encoder(chat) for chat in (False, True)}
        self.decoding = self.decoding_with({})

        sizes = Generation.open_ended(batch_size, self.context_length, kept)
        try:
            self._decoder, placement = place_decoder(options, opened.source, sizes)
        except UserError as error:  # Here it is the context that sizes the cache.
            raise UserError(str(error).replace("--max-new-tokens", "--context-length")) from None
        self._sizes = fitted(self._decoder, sizes)
        self.batch_size = self._sizes.rows(self._decoder.mesh.shape)
        say(f"{placement}\n{self.decoding.description}\ncontext: {self.context_length:,} tokens")
        for text in self.decoding.warnings:
            warn(text)
        self._params = opened.source.weights().load(self._decoder.tuning, self._decoder.mesh)
        self.reset()
        self._warm_up()

    def reset(self) -> None:
        """Start again with no request and no cache."""
        self.sampler = Sampler(self._decoder, self._params, self.tokenizer.size, self._sizes)

    def decoding_with(self, given: dict[str, Any]) -> Decoding:
        """`given` are values of `DecodingOptions`, which win over the command's and the model's."""
        own = self._options.model_dump(include=set(DecodingOptions.model_fields))
        return self._defaults.merged(DecodingOptions.model_construct(**own | given))

    def encode(self, request: Request, chat: bool) -> Prompt:
        """Without `chat`, a text is continued as it is. Raises `BadRow`."""
        if chat and self._options.system:
            request = request._replace(turns=with_system({"system": self._options.system}, request.turns))
        self._refuse_far_too_long(request)
        try:
            prompt = self._encoders[chat].encode("the prompt", request)
        except UserError as error:
            raise BadRow(str(error).removesuffix(".")) from None
        if len(prompt.tokens) >= self.context_length:
            raise TooLong(
                f"its {len(prompt.tokens):,} tokens leave no room for an answer in a context of "
                f"{self.context_length:,}"
            )
        return prompt

    def begin(self, prompt: Sequence[int], decoding: Decoding, key: Key) -> tuple[TokenRequest, Answer]:
        """Return what to submit to the sampler, and the answer to add its tokens to."""
        room = min(decoding.max_new_tokens, self.context_length - len(prompt))
        request = TokenRequest(prompt, room, decoding.sampling, key, decoding.stop_ids)
        return request, Answer(self.tokenizer, prompt, room, decoding.stop_ids, decoding.stop_texts)

    def _refuse_far_too_long(self, request: Request) -> None:
        """Tokenising a megabyte takes a second and 100 MB, so look at the start of a long prompt first."""
        # A template may leave out parts of the assistant's turns.
        text = "".join(turn["content"] for turn in request.turns if turn["role"] != "assistant")
        start = text[: _PROBED_CHARS_PER_TOKEN * self.context_length]
        if len(start) < len(text) and len(self.tokenizer.encode(start.strip())) > self.context_length:
            raise TooLong(
                f"its {len(text):,} characters do not fit a context of {self.context_length:,} tokens"
            )

    def _warm_up(self) -> None:
        """So the first user does not wait for the compiler, and a lack of memory shows at once."""
        prompt = [0]
        room = min(2, self.context_length - 1)
        request = TokenRequest(prompt, room, self.decoding.sampling, RandomKeys(0).next(prompt))
        self.sampler.submit(request)
        while self.sampler.step():
            pass
        self.sampler.cancel(request)


def _context_length(asked: int | None, config: DecoderConfig) -> int:
    if not asked:
        usual = DEFAULT_CPU_CONTEXT_LENGTH if jax.default_backend() == "cpu" else DEFAULT_CONTEXT_LENGTH
        return min(usual, config.length_limit or config.max_length)
    if config.length_limit and asked > config.length_limit:
        raise UserError(f"context_length is {asked:,}, and this model takes at most {config.length_limit:,}.")
    if asked > config.max_length:
        warn(
            f"context_length goes beyond the model's max_position_embeddings ({config.max_length:,}); "
            "it has not seen such positions."
        )
    return asked
