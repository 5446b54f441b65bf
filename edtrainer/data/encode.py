"""Turn records into token ids with their targets, counting whatever is left out."""

import bisect
import collections
import dataclasses
import datetime
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from edtrainer.config.rows import DEFAULT_OBJECTIVES, Field, RowShape
from edtrainer.data.fields import is_blank, read_fields, token_shape, with_fields, without_fields
from edtrainer.data.masks import MaskedTemplate, Rendered
from edtrainer.data.messages import as_text, parse_json
from edtrainer.data.records import BadRow, Record, Skipped, TextPart, text_parts
from edtrainer.data.shapes import PAIR, Chat, Example, Ids, Pair, read_row
from edtrainer.data.template import ChatTemplate
from edtrainer.data.tokenizer import Tokenizer
from edtrainer.io.errors import UserError

TARGET = np.int32(-(2**31))  # A stored token is its id, with the sign bit set if it is a target.

# An example's flags.
DOCUMENT = 1  # Every token but the first is a target, so it may be split anywhere.
CONTINUES = 2  # The next example is more of the same document, and its first token is repeated here.
CHOSEN = 4  # The next example is the rejected answer of the same pair.

PLAIN_TEXT = "plain text"
MAX_UNUSED_FIELDS = 30


class Encoded(NamedTuple):
    tokens: np.ndarray  # int32 [total], or [total, 1 + fields]: the examples, end to end.
    examples: np.ndarray  # int32 [examples, 3]: size, targets, flags.
    tally: collections.Counter[str]  # Counts under "group/name"; account.py reads them.
    bad_rows: list[str]  # The first few that were skipped.
    records: int


class _Draft(NamedTuple):
    """An example that is ready for the tokenizer."""

    content: TextPart | Rendered | Ids
    flags: int
    values: Sequence[np.ndarray] = ()  # One for each field.


@dataclasses.dataclass
class Encoder:
    tokenizer: Tokenizer
    shape: RowShape
    columns: dict[str, str]
    skip_bad_rows: bool
    date: datetime.date
    fields: tuple[Field, ...] = ()  # `columns` must name each one's column.
    _templates: dict[str, MaskedTemplate] = dataclasses.field(default_factory=dict, init=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_templates": {}}

    def __call__(self, records: list[Record]) -> Encoded:
        tally: collections.Counter[str] = collections.Counter()
        bad_rows: list[str] = []
        unused: set[str] = set()
        drafts: list[_Draft] = []
        for record in records:
            try:
                drafts += self._drafts(record, tally, unused)
            except BadRow as problem:
                message = f"{record.place}: {problem}."
                if not self.skip_bad_rows:
                    raise UserError(f"{message}\nFix the row, or pass --on-bad-row skip.") from None
                tally["skipped/bad row"] += 1
                bad_rows = [*bad_rows, message][:3]
        tally.update({f"unused/{name:.40}": 1 for name in sorted(map(str, unused))[:MAX_UNUSED_FIELDS]})
        examples = list(self._tokenise(drafts))
        index = [
            (len(tokens), np.count_nonzero(tokens < 0), draft.flags)
            for tokens, draft in zip(examples, drafts, strict=True)
        ]
        stored = [with_fields(tokens, draft.values) for tokens, draft in zip(examples, drafts, strict=True)]
        tokens = np.concatenate([*stored, np.zeros((0, *token_shape(self.fields)), np.int32)])
        self.tokenizer.check_ids(
            without_fields(tokens) & ~TARGET, f"{records[0].place} or a row soon after" if records else ""
        )
        return Encoded(tokens, np.array(index, np.int32).reshape(-1, 3), tally, bad_rows, len(records))

    def _drafts(self, record: Record, tally: collections.Counter[str], unused: set[str]) -> list[_Draft]:
        body = record.body
        if isinstance(body, BadRow):
            raise body
        if isinstance(body, Skipped):
            tally[f"skipped/{body.reason}"] += 1
            return []
        used: dict[str, Any] = {}
        real = None
        if isinstance(body, TextPart):
            as_text(body.text, "text")
            self._check_shape(record, PLAIN_TEXT)
            shape, drafts = PLAIN_TEXT, self._document([body])
        else:
            row = parse_json(body) if isinstance(body, str) else body
            shape, example, used, left = read_row(row, self.columns, self.shape)
            self._check_shape(record, shape)
            drafts, real = self._example(example), example.real if isinstance(example, Ids) else None
            unused |= left
        self._check_text_is_kept(drafts, tally)
        if self.fields and drafts:
            values = read_fields(used, self.fields, real)
            drafts = [draft._replace(values=values) for draft in drafts]
        if isinstance(body, TextPart) and body.start:  # A later part of a file is no new row.
            return drafts
        if not drafts:
            tally["skipped/empty"] += 1
            return []
        tally[f"shape/{shape}"] += 1
        for field in self.fields:
            tally[f"default/{field.name}"] += is_blank(used.get(field.name))
        tally["objective/lm" if drafts[0].flags & DOCUMENT else "objective/sft"] += 1
        if drafts[0].flags & CHOSEN:
            tally["objective/pairs"] += 1
            tally["note/same answers"] += drafts[0].content == drafts[1].content
        rendered = [draft.content for draft in drafts if isinstance(draft.content, Rendered)]
        tally.update({f"note/{note}" for content in rendered for note in content.notes})
        return drafts

    def _check_text_is_kept(self, drafts: list[_Draft], tally: collections.Counter[str]) -> None:
        texts = (draft.content.text for draft in drafts if not isinstance(draft.content, Ids))
        if (lost := max(map(self.tokenizer.lost_share, texts), default=0)) > 0.5:
            raise BadRow(
                f"{self.tokenizer.name} has no token for {lost:.0%} of its characters, so its text would be "
                "lost; --tokenizer takes another"
            )
        if lost:
            tally["note/text lost"] += 1

    def _check_shape(self, record: Record, shape: str) -> None:
        if self.shape == "pairs" and shape != PAIR.name:
            raise BadRow(f"its shape is {shape}, and preference training needs `chosen` and `rejected`")
        if self.shape in ("lm", "sft") and shape == PAIR.name:
            raise UserError(
                f"{record.place}: objective {self.shape} cannot use a preference pair.\n"
                f"Pass --objective {DEFAULT_OBJECTIVES['pairs']}, or --columns completion=chosen "
                "to train on the chosen answers."
            )

    def _example(self, example: Example) -> list[_Draft]:
        everything = self.shape == "lm"
        if isinstance(example, str):
            return self._document(list(text_parts([example])))
        if isinstance(example, Pair):
            return [_Draft(self._render(example.chosen), CHOSEN), _Draft(self._render(example.rejected), 0)]
        if isinstance(example, Chat):
            return [_Draft(self._render(example), DOCUMENT if everything else 0)]
        wrong = example.ids[(example.ids < 0) | (example.ids >= self.tokenizer.size)]
        if len(wrong):
            raise BadRow(
                f"field `input_ids` holds {wrong[0]}, but the ids of {self.tokenizer.name} "
                f"run from 0 to {self.tokenizer.size - 1}"
            )
        flags = DOCUMENT if everything or example.mask is None else 0
        return [_Draft(example, flags)] if len(example.ids) else []

    def _document(self, parts: list[TextPart]) -> list[_Draft]:
        if parts[0].start == 0 and parts[0].end == len(parts[0].text) and not parts[0].text.strip():
            return []
        return [_Draft(part, DOCUMENT | CONTINUES * (part.end < len(part.text))) for part in parts]

    def _render(self, chat: Chat) -> Rendered:
        templates = self.tokenizer.templates
        name = "tool_use" if chat.tools and "tool_use" in templates else "default"
        if name not in templates:
            raise UserError(
                f"The rows are conversations, but {self.tokenizer.name} has no chat template, as is usual "
                "for a base model.\nPass --chat-template simple (User: and Assistant: headings), plain (the "
                "texts joined as they are), a Jinja file, or a chat model's Hub id. The export keeps it."
            )
        if name not in self._templates:
            special = self.tokenizer.special_tokens
            template = ChatTemplate(templates[name], special, self.date)
            self._templates[name] = MaskedTemplate(template, special.get("eos_token"))
        return self._templates[name].render(*chat)

    def _tokenise(self, drafts: list[_Draft]) -> Iterator[np.ndarray]:
        contents = [draft.content for draft in drafts]
        whole = [part.text for part in contents if isinstance(part, TextPart) and _is_whole(part)]
        placed = [part.text for part in contents if not isinstance(part, Ids) and not _is_whole(part)]
        backend = self.tokenizer.backend
        # Keeping offsets takes time, and a whole document needs none.
        without_offsets = iter(backend.encode_batch_fast(whole, add_special_tokens=False))
        with_offsets = iter(backend.encode_batch(placed, add_special_tokens=False))
        for content, flags, _ in drafts:
            if isinstance(content, TextPart):
                tokens = self._part(content, next(without_offsets if _is_whole(content) else with_offsets))
            elif isinstance(content, Rendered):
                tokens = _with_targets(content, next(with_offsets))
            else:
                tokens = content.ids if content.mask is None else content.ids | (TARGET * content.mask)
            if flags & DOCUMENT:
                tokens |= TARGET
            tokens[:1] &= ~TARGET  # Nothing comes before the first token to predict it.
            yield tokens

    def _part(self, part: TextPart, encoding: Any) -> np.ndarray:
        ids = encoding.ids
        bos, eos = self.tokenizer.bos_id, self.tokenizer.eos_id
        if part.end < len(part.text):
            ids = ids[: _first_token_past(encoding, part.end) + 1]
        elif eos is not None and ids[-1:] != [eos]:
            ids.append(eos)
        if part.start:
            ids = ids[_first_token_past(encoding, part.start) :]
        elif self.tokenizer.adds_bos and ids[:1] != [bos]:
            ids.insert(0, bos)
        return np.array(ids, np.int32)


def _is_whole(content: TextPart | Rendered) -> bool:
    return isinstance(content, TextPart) and content.end - content.start == len(content.text)


def _first_token_past(encoding: Any, position: int, edge: int = 1) -> int:
    """The first token that ends after the character `position`; with `edge` 0, that starts after it."""
    return bisect.bisect_right(range(len(encoding)), position, key=lambda n: encoding.token_to_chars(n)[edge])


def _with_targets(rendered: Rendered, encoding: Any) -> np.ndarray:
    """A token is a target if any of its characters is."""
    tokens = np.array(encoding.ids, np.int32)
    for start, end in rendered.spans:
        tokens[_first_token_past(encoding, start) : _first_token_past(encoding, end - 1, edge=0)] |= TARGET
    return tokens
