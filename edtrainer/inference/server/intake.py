"""From a request's body to what the sampler is asked, and the reply that will carry its answers."""

import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from edtrainer.data.conversations.images import images_of
from edtrainer.data.records import BadRow
from edtrainer.data.text.prompts import Prompt
from edtrainer.data.text.requests import Request, read_request, text_request
from edtrainer.inference.decoding import Decoding
from edtrainer.inference.grammar import Grammar
from edtrainer.inference.interactive import InteractiveModel, TooLong
from edtrainer.inference.requests import RandomKeys
from edtrainer.inference.server.batcher import Choice
from edtrainer.inference.server.bodies import Body, ChatBody, CompletionBody
from edtrainer.inference.server.constraints import Constraints
from edtrainer.inference.server.errors import invalid, unsupported
from edtrainer.inference.server.replies import ChatReply, CompletionReply
from edtrainer.inference.token_bytes import TokenBytes

# Each is decoded before its tokens can be counted.
MOST_IMAGES = 32


class Intake:
    """One thread uses it. `seed` starts the series of seeds for the requests that have none."""

    def __init__(self, model: InteractiveModel, name: str, seed: int) -> None:
        self._name = name
        self._model = model
        self._seeds = random.Random(seed)
        self._spellings = TokenBytes(model.tokenizer)
        self._constraints = Constraints(model.tokenizer, model.parser, model.decoding.stop_ids)

    def completion(self, body: CompletionBody) -> CompletionReply:
        prompts = [self._encode("prompt", _plain_request, each, chat=False) for each in body.prompts]
        return CompletionReply(self._name, self._choices(body, prompts), body.n, self._spellings_for(body))

    def chat(self, body: ChatBody) -> ChatReply:
        if not self._model.has_template:
            raise invalid("messages", "this model has no chat template. Use /v1/completions.")
        prompt = self._encode("messages", self._chat_request, body, chat=True)
        self._check_tools_shown(body, prompt)
        choices = self._choices(body, [prompt], self._constraints.grammar(body, prompt))
        tools = prompt.request.tools
        parsers = [self._model.parser.stream(prompt.tokens, tools, calls=bool(tools)) for _ in choices]
        return ChatReply(self._name, choices, self._spellings_for(body), parsers, body.parallel_tool_calls)

    def _encode(self, field: str, read: Callable[[Any], Request], given: Any, chat: bool) -> Prompt:
        try:
            return self._model.encode(read(given), chat)
        except TooLong as problem:
            advice = "Shorten it, or start the server with a larger --context-length."
            raise invalid(field, f"{problem}. {advice}", "context_length_exceeded") from None
        except BadRow as problem:
            raise invalid(field, f"{problem}.") from None

    def _chat_request(self, body: ChatBody) -> Request:
        _check_parts(body.messages, takes_images=bool(self._model.tokenizer.images))
        request = read_request(
            {
                "messages": body.messages,
                # A model that sees no tools calls none.
                "tools": body.given_tools if body.callable else [],
                "chat_template_kwargs": self._effort(body.reasoning_effort) | body.chat_template_kwargs,
            }
        )
        if len(images_of(request.turns)) > MOST_IMAGES:
            raise invalid("messages", f"they have over {MOST_IMAGES} images, the limit. Send fewer.")
        if request.answer is not None:
            raise invalid("messages", "the last is the assistant's. To continue a text, use /v1/completions.")
        return request

    def _effort(self, effort: str | None) -> dict[str, Any]:
        """Return the template's variables for `reasoning_effort`."""
        templates = "".join(self._model.tokenizer.templates.values())
        if effort is None:
            return {}
        if "reasoning_effort" in templates:
            return {"reasoning_effort": effort}
        if effort == "none" and "enable_thinking" in templates:
            return {"enable_thinking": False}
        raise unsupported("reasoning_effort", "The model's chat template has no such setting.")

    def _check_tools_shown(self, body: ChatBody, prompt: Prompt) -> None:
        """A template that knows no tools renders the prompt without them, and raises nothing."""
        if body.callable and body.callable[0].name not in self._model.tokenizer.decode(prompt.tokens):
            raise unsupported("tools", "The model's chat template leaves them out of the prompt.")

    def _choices(self, body: Body, prompts: list[Prompt], grammar: Grammar | None = None) -> list[Choice]:
        decoding = self._decoding(body)
        keys = RandomKeys(decoding.seed)
        choices = []
        for prompt in prompts:
            for _ in range(body.n):
                request, answer = self._model.begin(prompt.tokens, decoding, keys.next(prompt.tokens))
                request.top_tokens = body.top_tokens or 0
                request.constraint = grammar.constraint() if grammar else None
                choices.append(Choice(request, answer))
        return choices

    def _decoding(self, body: Body) -> Decoding:
        size = self._model.tokenizer.size
        if not all(0 <= token < size for token in body.logit_bias):
            raise invalid("logit_bias", f"its keys must be ids from 0 to {size - 1:,}.")
        given = {
            "max_new_tokens": body.limit,
            "temperature": body.temperature,
            "top_p": body.top_p,
            "top_k": body.top_k and max(body.top_k, 0),  # vLLM's -1 is all.
            "min_p": body.min_p,
            "repetition_penalty": body.repetition_penalty,
            "seed": self._seeds.getrandbits(64) if body.seed is None else body.seed,
        }
        decoding = self._model.decoding_with({name: each for name, each in given.items() if each is not None})
        sampling = replace(
            decoding.sampling,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            logit_bias=tuple(body.logit_bias.items()),
        )
        return replace(decoding, sampling=sampling, stop_texts=(*decoding.stop_texts, *body.stop))

    def _spellings_for(self, body: Body) -> TokenBytes | None:
        return None if body.top_tokens is None else self._spellings


def _plain_request(prompt: str | list[int]) -> Request:
    if isinstance(prompt, str):
        return text_request(prompt)
    if not prompt:
        raise BadRow("it has no ids, so nothing predicts the first token")
    return Request([], ids=prompt)


def _check_parts(messages: list[dict[str, Any]], takes_images: bool) -> None:
    """A request has no folder, so no file or URL that it names is opened."""
    kinds = ("text", "image_url") if takes_images else ("text",)
    for at, message in enumerate(messages):
        content = message.get("content")
        parts = content if isinstance(content, list) else [content]
        for part in parts:
            if isinstance(part, dict) and part.get("type") not in kinds:
                advice = f"Give text, or parts of the type `{'` or `'.join(kinds)}`."
                raise unsupported(f"messages.{at}.content", advice)
        for name in ("audio", "images"):
            if message.get(name):
                raise unsupported(f"messages.{at}.{name}")
