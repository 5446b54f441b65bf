"""The one way from a request to a prompt's tokens.

`generate`, samples, scores, RL, lm-eval and reward models all come here, and this goes through training's
dialects and templates. So a model is asked in the tokens that it was trained on.
"""

import datetime
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from edtrainer.data.conversations import dialects, images
from edtrainer.data.conversations.dialects import Chat, Fields
from edtrainer.data.images.pictures import Picture, pictures_in
from edtrainer.data.images.sources import GivenImage
from edtrainer.data.records import BadRow, Message, SourceRow
from edtrainer.data.text import with_images
from edtrainer.data.text.branches import Rendered
from edtrainer.data.text.requests import Request, read_request, text_request
from edtrainer.data.text.templated import ChatTemplates
from edtrainer.data.text.tokenizer import Tokenizer
from edtrainer.data.values import as_text, folded, parse_json
from edtrainer.io.errors import UserError


class Prompt(NamedTuple):
    place: str
    request: Request
    tokens: list[int]

    @property
    def text(self) -> str:
        """The text that was given, or the last turn of a conversation."""
        return self.request.turns[-1]["content"]

    @property
    def pictures(self) -> list[Picture]:
        return list(pictures_in(self.tokens)) if images.images_of(self.request.turns) else []


class PromptEncoder:
    """Turns requests into tokens. Methods that take a `Request` raise `BadRow`; the others name the row."""

    def __init__(
        self, tokenizer: Tokenizer, date: datetime.date, *, chat: bool = True, system: str | None = None
    ) -> None:
        """Without `chat` or a template, a text is continued as it is. `system` is for rows that have none."""
        self._tokenizer = tokenizer
        self._templates = ChatTemplates(tokenizer, date)
        self._is_chat = chat and "default" in tokenizer.templates
        self._system = system
        # What `warnings` reports.
        self._answered = 0
        self._lossy = 0
        self._unused: set[str] = set()

    def warnings(self) -> Iterator[str]:
        if self._answered:
            yield f"{self._answered:,} conversations end with an assistant's turn, which is written anew."
        if self._lossy:
            yield f"{self._lossy:,} prompts have characters that the tokenizer has no token for."
        if self._unused:
            yield f"these fields are no part of the prompts: {', '.join(sorted(self._unused)):.200}."

    def encode_rows(self, records: Iterable[SourceRow]) -> list[Prompt]:
        prompts = []
        for record in records:
            with naming(record.place):
                prompts.append(self.encode_row(record))
        return prompts

    def encode_row(
        self, record: SourceRow, columns: Mapping[str, str] = {}, ignored: Collection[str] = ()
    ) -> Prompt:
        """Raises `BadRow`, for callers that go on after one."""
        return self.encode(record.place, self._read(record, columns, ignored))

    def encode(self, place: str, request: Request) -> Prompt:
        """Return the prompt, up to where the model begins its answer."""
        tokenizer = self._tokenizer
        if request.ids is not None:
            if wrong := [token for token in request.ids if not 0 <= token < tokenizer.size]:
                raise BadRow(f"it holds the id {wrong[0]}, and ids run from 0 to {tokenizer.size - 1:,}")
            return Prompt(place, text_request(tokenizer.decode(request.ids)), request.ids)
        text, pictures = self._expanded(self._render(request), request)
        self._lossy += tokenizer.check_text(text)
        tokens = self._started(tokenizer.encode(text))
        if not tokens:
            raise BadRow("it is empty, and the tokenizer has no BOS token to start from")
        tokenizer.check_ids(tokens, place)
        if not pictures:
            return Prompt(place, request, tokens)
        return Prompt(
            place, _with_sources(request, pictures), with_images.with_image_tokens(tokens, pictures)
        )

    def encode_for_rl(self, place: str, request: Request) -> Prompt:
        """As `encode`, but refuse a prompt after which training could not take an answer."""
        turns = request.turns
        if request.ids is not None:
            return self.encode(place, request)
        if not self._is_chat and len(turns) == 1 and not request.tools:  # A base model continues the text.
            return self.encode(place, request._replace(is_text=True))._replace(request=request)
        prompt = self.encode(place, request)
        answer = {"role": "assistant", "content": "?"}
        chat = Chat([*turns, answer], [len(turns)], request.tools, dict(request.variables), set())
        self._templates.for_training(chat.tools, chat.variables).render(chat)
        return prompt

    def encode_pair(self, record: SourceRow, continuation: str | list[int]) -> tuple[list[int], list[int]]:
        """Tokenize a prompt and its continuation as one text, and split the tokens at the join.

        A token that spans the join goes to the continuation, so that all of its text is scored.
        """
        tokenizer = self._tokenizer
        with naming(record.place):
            request = self._read(record)
            if images.images_of(request.turns):
                raise BadRow(
                    "it has an image, and `score` takes only text; `evaluate` gives such a row's loss"
                )
            rendered = self._render(request)
            if isinstance(continuation, str):
                text = rendered + as_text(continuation, "continuation")
                self._lossy += tokenizer.check_text(text)
                whole = tokenizer.backend.encode(text, add_special_tokens=False)
                ends = (end for _, end in whole.offsets)
                join = next((at for at, end in enumerate(ends) if end > len(rendered)), len(whole.ids))
                context, continuation = whole.ids[:join], whole.ids[join:]
            else:
                context = tokenizer.encode(rendered)
            if not (context := self._started(context)):
                if tokenizer.eos_id is None:
                    raise BadRow("it has no token of its own, and the tokenizer no BOS or EOS to start from")
                context = [tokenizer.eos_id]
        tokenizer.check_ids(context + continuation, record.place)
        return context, continuation

    def encode_answered(self, request: Request, answer: Message) -> list[int]:
        """Return the tokens of a prompt with its answer, as a reward model was trained to read them."""
        template = self._templates.for_serving(request.tools, request.variables)
        self._check_can_see(request)
        text, pictures = self._expanded(template.answered(request.turns, request.tools, answer), request)
        tokens = self._tokenizer.encode(text)
        return with_images.with_image_tokens(tokens, pictures) if pictures else tokens

    def check_unused(self, row: Any, request: Request) -> None:
        """Refuse a row that has an image in a field that is no part of its request."""
        if self._tokenizer.images and request.unused and isinstance(row, dict):
            unread = {name: value for name, value in folded(row).items() if name in request.unused}
            with_images.check_no_image_is_unused(unread, request.folder or "")

    def apply_template(self, turns: list[Message], add_generation_prompt: bool) -> str:
        """Render turns whatever their texts hold, as transformers does. Benchmarks must match its figures."""
        return self._templates.compiled(None, {}).render(turns, prompt=add_generation_prompt)

    def _read(
        self, record: SourceRow, columns: Mapping[str, str] = {}, ignored: Collection[str] = ()
    ) -> Request:
        body = record.body
        if isinstance(body, BadRow):
            raise body
        row = parse_json(body) if isinstance(body, str) else body
        request = read_request(row, columns, ignored)._replace(folder=record.folder)
        self.check_unused(row, request)
        self._answered += request.answer is not None
        self._unused.update(request.unused)
        if self._system and request.turns:
            return request._replace(turns=dialects.with_system({"system": self._system}, request.turns))
        return request

    def _render(self, request: Request) -> str:
        turns = request.turns
        tools = request.tools
        if not turns:
            raise BadRow("it has no turn to answer")
        self._check_can_see(request)
        if not self._is_chat:
            if len(turns) > 1 or tools or not request.is_text or "images" in turns[0]:
                fix = "leave out --no-chat" if self._tokenizer.templates else "pass --chat-template"
                raise BadRow(f"turns, tools, images and system prompts need a chat template; {fix}")
            return turns[0]["content"]
        template = self._templates.for_serving(tools, request.variables)
        text = template.prompt(turns, tools)
        first, *rest = turns
        # A template may edit the system prompt, so it is dropped only if another gives the same text.
        may_be_dropped = first["role"] == "system" and first["content"].strip() not in text
        if may_be_dropped and text == template.prompt([first | {"content": "?"}, *rest], tools):
            raise BadRow("the chat template drops its system prompt; put that in the user's turn")
        return text

    def _check_can_see(self, request: Request) -> None:
        if given := images.images_of(request.turns):
            with_images.check_can_see(self._tokenizer, given[0])

    def _expanded(self, text: str, request: Request) -> tuple[str, Sequence[Picture]]:
        """Read a request's images, and write them out in its text."""
        encoder = self._tokenizer.images
        if not (encoder and (given := images.images_of(request.turns))):
            with_images.check_no_placeholder(text, encoder)
            return text, ()
        with_images.check_all_shown(text, len(given), encoder.processor)
        pictures = [encoder.load(image, request.folder) for image in given]
        return with_images.expanded(Rendered(text, []), pictures)[0].text, pictures

    def _started(self, tokens: list[int]) -> list[int]:
        """Add BOS to plain text that is empty, or whose tokenizer adds it. A template writes its own."""
        if self._is_chat or self._tokenizer.bos_id is None:
            return tokens
        return with_bos(self._tokenizer, tokens) or [self._tokenizer.bos_id]


def _with_sources(request: Request, pictures: Sequence[Picture]) -> Request:
    """Name each image by where it now is, so that a prompt that is kept holds no file's content."""
    sources = (picture.source for picture in pictures)
    turns = [
        turn | {"images": [GivenImage(next(sources), each.field) for each in turn["images"]]}
        if "images" in turn
        else turn
        for turn in request.turns
    ]
    return request._replace(turns=turns)


def with_image_paths(row: Fields, prompt: Prompt) -> Fields:
    """Return a prompt's row with a path in place of each image's content, so that many fit in memory."""
    return pictures[0].encoder.with_paths(row) if (pictures := prompt.pictures) else row


def with_bos(tokenizer: Tokenizer, tokens: list[int]) -> list[int]:
    """Start plain text with BOS, once, if its tokenizer does so."""
    bos = tokenizer.bos_id
    return [bos, *tokens] if tokenizer.adds_bos and bos is not None and tokens[:1] != [bos] else tokens


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Turn a `BadRow` into an error that names the prompt."""
    try:
        yield
    except BadRow as problem:
        raise UserError(f"{place}: {problem}. Fix this prompt, or leave it out.") from None
