"""Turn records into token ids with their targets, counting whatever is left out."""

import collections
import dataclasses
import datetime
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from edtrainer.config.rows import DEFAULT_OBJECTIVES, Field, RowShape
from edtrainer.data.conversations.dialects import Chat, Pair
from edtrainer.data.conversations.images import images_of
from edtrainer.data.conversations.segments import Segments
from edtrainer.data.conversations.shapes import PAIR, Example, read_row
from edtrainer.data.conversations.token_ids import Ids
from edtrainer.data.fields import is_blank, read_fields, token_shape, with_fields, without_fields
from edtrainer.data.images.encoder import HasImages
from edtrainer.data.images.pictures import Picture
from edtrainer.data.images.store import ImageFile
from edtrainer.data.labels import check_unread_label, is_good, notice_labels
from edtrainer.data.records import BadRow, Remark, Skipped, SourceRow, TextPart, UnfitTemplate, text_parts
from edtrainer.data.text import with_images
from edtrainer.data.text.branches import Rendered
from edtrainer.data.text.default_system import shared, system_of
from edtrainer.data.text.templated import THINKING_ON, ChatTemplates, Layout
from edtrainer.data.text.tokenise import TARGET, Content, tokenise
from edtrainer.data.text.tokenizer import Tokenizer
from edtrainer.data.values import as_text, parse_json
from edtrainer.io.errors import UserError

# Raise it when the same input would give other tokens. The data is then tokenised again.
PARSER_VERSION = 4

# An example's flags.
DOCUMENT = 1  # Every token but the first is a target, so it may be split anywhere.
CONTINUES = 2  # The next example is more of the same document, and its first token is repeated here.
CHOSEN = 4  # The next example is the rejected answer of the same pair.
BRANCH = 8  # The example before is another branch of the same conversation.

PLAIN_TEXT = "plain text"
MAX_UNUSED_FIELDS = 30
# In a tally: the length of `Encoded.image_files`.
LISTED_IMAGES = "images/listed"


class Encoded(NamedTuple):
    tokens: np.ndarray  # int32 [total], or [total, 1 + fields]: the examples, end to end.
    examples: np.ndarray  # int32 [examples, 3]: size, targets, flags.
    tally: collections.Counter[str]  # Counts under "group/name"; account.py reads them.
    bad_rows: list[str]  # The first few that were skipped.
    records: int
    image_files: Sequence[ImageFile] = ()


class _Draft(NamedTuple):
    """An example that is ready for the tokenizer."""

    content: Content
    flags: int
    values: Sequence[np.ndarray] = ()  # One for each field.
    pictures: Sequence[Picture] = ()


@dataclasses.dataclass
class Encoder:
    tokenizer: Tokenizer
    shape: RowShape
    columns: dict[str, str]
    skip_bad_rows: bool
    date: datetime.date
    fields: tuple[Field, ...] = ()  # `columns` must name each one's column.
    whole: bool = False  # Whether a conversation is one example, as its template renders it.
    # What it does with an image: raise `HasImages`, only read it, or also copy it to the store.
    on_image: Literal["stop", "read", "store"] = "read"

    def __post_init__(self) -> None:
        self._image_files: list[ImageFile] = []
        self._templates = ChatTemplates(self.tokenizer, self.date)

    def __call__(self, records: list[SourceRow]) -> Encoded:
        tally: collections.Counter[str] = collections.Counter()
        bad_rows: list[str] = []
        unused: set[str] = set()
        systems: set[str] = set()
        drafts: list[_Draft] = []
        self._image_files = []
        for record in records:
            try:
                drafts += self._drafts(record, tally, unused, systems)
            except BadRow as problem:
                message = f"{record.place}: {problem}."
                if self.shape == "auto":
                    notice_labels(problem, record.place)
                if not self.skip_bad_rows:
                    if not isinstance(problem, UnfitTemplate):
                        message += "\nFix the row, or pass --on-bad-row skip."
                    raise UserError(message) from None
                tally["skipped/bad row"] += 1
                bad_rows = [*bad_rows, message][:3]
        tally.update({f"unused/{name:.40}": 1 for name in sorted(map(str, unused))[:MAX_UNUSED_FIELDS]})
        if self._image_files:
            tally[LISTED_IMAGES] = len(self._image_files)
        if systems:
            tally[f"system/{shared(systems)}"] = 1
        examples = list(self._tokenise(drafts))
        index = [
            (len(tokens), np.count_nonzero(tokens < 0), draft.flags)
            for tokens, draft in zip(examples, drafts, strict=True)
        ]
        stored = [with_fields(tokens, draft.values) for tokens, draft in zip(examples, drafts, strict=True)]
        tokens = np.concatenate([*stored, np.zeros((0, *token_shape(self.fields)), np.int32)])
        ids = without_fields(tokens) & ~TARGET
        self.tokenizer.check_ids(ids, f"{records[0].place} or a row soon after" if records else "")
        sizes = np.array(index, np.int32).reshape(-1, 3)
        for draft, size, end in zip(drafts, sizes[:, 0].tolist(), sizes[:, 0].cumsum().tolist(), strict=True):
            if draft.pictures:
                with_images.give_image_ids(without_fields(tokens)[end - size : end], draft.pictures)
        return Encoded(tokens, sizes, tally, bad_rows, len(records), self._image_files)

    def count_examples(self, record: SourceRow) -> int:
        """How many entries of `Encoded.examples` this record gives. Nothing is tokenised."""
        try:
            return len(self._drafts(record, collections.Counter(), set(), set()))
        except BadRow:
            return 0

    def _drafts(
        self, record: SourceRow, tally: collections.Counter[str], unused: set[str], systems: set[str]
    ) -> list[_Draft]:
        body = record.body
        if isinstance(body, BadRow):
            raise body
        if isinstance(body, Skipped):
            tally[f"{'remark' if isinstance(body, Remark) else 'skipped'}/{body.reason}"] += 1
            return []
        used: dict[str, Any] = {}
        real = None
        if isinstance(body, TextPart):
            as_text(body.text, "text")
            self._check_shape(record, PLAIN_TEXT)
            shape = PLAIN_TEXT
            drafts = self._document([body])
        else:
            row = parse_json(body) if isinstance(body, str) else body
            shape, example, used, left = read_row(row, self.columns, self.shape)
            self._check_shape(record, shape)
            if isinstance(example, Skipped):
                tally[f"skipped/{example.reason}"] += 1
                return []
            if self.shape == "auto" and isinstance(example, Chat) and left:
                check_unread_label(
                    record.place, {name: row[name] for name in left if name in row}, example.answer
                )
            if self.tokenizer.images and isinstance(example, Chat | Pair):
                unread = {name: row[name] for name in left if name in row}
                with_images.check_no_image_is_unused(unread, record.folder)
                asked = example.chosen if isinstance(example, Pair) else example
                with_images.check_no_tag_is_unread(asked.messages, unread, record.folder)
            drafts = self._example(example, record)
            real = example.real if isinstance(example, Ids) else None
            if isinstance(chat := example.chosen if isinstance(example, Pair) else example, Chat):
                systems.add(system_of(chat.messages))
                left = self._unread_by_template(chat, left)
            unused |= left
        self._check_text_is_kept(record, drafts, tally)
        if self.shape == "labelled" and self.fields and drafts:
            drafts = list(self._labelled(drafts, used, real, tally))
        elif self.fields and drafts:
            drafts = list(_with_values(drafts, read_fields(used, self.fields, real)))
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
            tally["note/same answers"] += _are_alike(*drafts[:2])
        if further := sum(bool(draft.flags & BRANCH) for draft in drafts):
            tally.update({"branched/rows": 1, "branched/further": further})
        if pictures := {picture for draft in drafts for picture in draft.pictures}:
            tally.update(with_images.image_tally(pictures))
        noted = [draft.content for draft in drafts if not isinstance(draft.content, TextPart)]
        tally.update({f"note/{note}" for content in noted for note in content.notes})
        return drafts

    def _unread_by_template(self, chat: Chat, fields: set[str]) -> set[str]:
        if not fields:
            return fields
        template = self._templates.for_training(chat.tools, chat.variables).template
        return {name for name in fields if not template.reads(name.partition("[].")[2])}

    def _labelled(
        self,
        drafts: list[_Draft],
        used: dict[str, Any],
        real: np.ndarray | None,
        tally: collections.Counter[str],
    ) -> Iterator[_Draft]:
        """A pair gives a good example and a bad one."""
        if drafts[0].flags & DOCUMENT:
            raise BadRow("it has no prompt and answer, and a label is for an answer")
        parts: list[tuple[bool | None, list[_Draft]]]
        if drafts[0].flags & CHOSEN:
            rejected = next(at for at in range(1, len(drafts)) if not drafts[at].flags & BRANCH)
            parts = [(True, [drafts[0]._replace(flags=0), *drafts[1:rejected]]), (False, drafts[rejected:])]
        else:
            parts = [(None if is_blank(label := used.get("label")) else is_good(label), drafts)]
        for label, part in parts:
            yield from _with_values(part, read_fields(used | {"label": label}, self.fields, real))
            tally["label/good" if label else "label/bad"] += 1

    def _check_text_is_kept(
        self, record: SourceRow, drafts: list[_Draft], tally: collections.Counter[str]
    ) -> None:
        texts = [draft.content.text for draft in drafts if not isinstance(draft.content, Ids)]
        if not any(map(self.tokenizer.lost_share, texts)):
            return
        lost = sorted({piece for text in texts for piece in self.tokenizer.lost_pieces(text)})
        if lost:
            problem = (
                f"{self.tokenizer.name} has no token for {', '.join(f'{each!r:.20}' for each in lost[:8])}, "
                "which would be lost.\nGive each a token with --add-tokens, or pass another --tokenizer"
            )
            body = record.body
            if isinstance(body, TextPart) and body.end - body.start < len(body.text):
                # A part of a file is no row, so it cannot be skipped.
                raise UserError(f"{record.place} or soon after: {problem}.")
            raise BadRow(problem)
        for text in texts:
            self.tokenizer.check_text(text)
        tally["note/control characters"] += 1

    def _check_shape(self, record: SourceRow, shape: str) -> None:
        if self.shape == "pairs" and shape != PAIR.name:
            raise BadRow(f"its shape is {shape}, and preference training needs `chosen` and `rejected`")
        if self.shape in ("lm", "sft") and shape == PAIR.name:
            raise UserError(
                f"{record.place}: objective {self.shape} cannot use a preference pair.\n"
                f"Pass --objective {DEFAULT_OBJECTIVES['pairs']}, or --columns completion=chosen "
                "to train on the chosen answers."
            )

    def _example(self, example: Example, record: SourceRow) -> list[_Draft]:
        everything = self.shape == "lm"
        if isinstance(example, str):
            return self._document(list(text_parts([example])))
        if isinstance(example, Segments):
            return _as_drafts([Rendered(*example)], DOCUMENT if everything else 0) if example.text else []
        if isinstance(example, Pair):
            # With labels, each answer is an example of its own. Otherwise a side must be one.
            chosen, rejected = self._render(
                list(example), "branches" if self.shape == "labelled" else "one_branch"
            )
            sides = _as_drafts(chosen, CHOSEN), _as_drafts(rejected, 0)
            shown = map(self._with_pictures, sides, example, (record, record))
            return [draft for side in shown for draft in side]
        if isinstance(example, Chat):
            example = _last_answer(example) if self.shape == "labelled" else example
            [branches] = self._render([example], "branches")
            return self._with_pictures(_as_drafts(branches, DOCUMENT if everything else 0), example, record)
        wrong = example.ids[(example.ids < 0) | (example.ids >= self.tokenizer.size)]
        if len(wrong):
            raise BadRow(
                f"field `input_ids` holds {wrong[0]}, but the ids of {self.tokenizer.name} "
                f"run from 0 to {self.tokenizer.size - 1}"
            )
        flags = DOCUMENT if everything or example.mask is None else 0
        if example.mask is None and not len(example.cuts) and self.tokenizer.eos_id in example.ids[1:-1]:
            example.notes.add("inner EOS")
        return [_Draft(document, flags) for document in example.documents() if len(document.ids)]

    def _with_pictures(self, branches: list[_Draft], chat: Chat, record: SourceRow) -> list[_Draft]:
        """Write out the images of a conversation in each of its branches."""
        rendered = [branch.content for branch in branches if isinstance(branch.content, Rendered)]
        if not (given := images_of(chat.messages)):
            with_images.check_no_placeholder(rendered[-1].text, self.tokenizer.images)
            return branches
        encoder = self.tokenizer.images
        assert encoder
        if self.on_image == "stop":
            raise HasImages(
                f"{record.place}: this row has an image, and a stream takes only text. Leave out --streaming."
            )
        listed = self._image_files if self.on_image == "store" else None
        pictures = [encoder.load(image, record.folder, listed) for image in given]
        asked = images_of(chat.messages[: max(chat.trained, default=0)])
        with_images.check_all_shown(rendered[-1].text, len(asked), encoder.processor)
        drafts = []
        for branch, text in zip(branches, rendered, strict=True):
            # A document may be split anywhere, and an image may not.
            content, shown = with_images.expanded(text, pictures, trains_all=bool(branch.flags & DOCUMENT))
            drafts.append(_Draft(content, branch.flags & ~DOCUMENT, pictures=shown))
        return drafts

    def _document(self, parts: list[TextPart]) -> list[_Draft]:
        if parts[0].start == 0 and parts[0].end == len(parts[0].text) and not parts[0].text.strip():
            return []
        return [_Draft(part, DOCUMENT | (CONTINUES if part.end < len(part.text) else 0)) for part in parts]

    def _render(self, chats: list[Chat], layout: Layout) -> list[list[Rendered]]:
        """Return the branches of a row's conversation, or of each side of its pair."""
        if given := [image for chat in chats for image in images_of(chat.messages)]:
            with_images.check_can_see(self.tokenizer, given[0])
        tools, variables = chats[0].tools, chats[0].variables
        notes = {"template variables"} if self._templates.variables_read(tools, variables) else set()
        if self.whole or self.shape == "lm":
            layout = "whole"
        elif (variables := self._templates.variables_for(chats)) != chats[0].variables:
            notes.add(THINKING_ON)
        template = self._templates.for_training(tools, variables)
        rendered = []
        for chat in chats:
            if self.shape == "lm" and "turn flag" in chat.notes:
                raise BadRow(
                    "a turn is flagged as not to be trained on, and objective lm trains on every token.\n"
                    "Leave out --objective, or name the flag in --ignore-fields"
                )
            own_notes = chat.notes - {"turn weight"} if self.shape == "lm" else chat.notes
            rendered.append(template.render(chat._replace(notes=own_notes | notes), layout))
            if "marker" in rendered[-1][0].notes:
                template.refuse_markers(chat)
        return rendered

    def _tokenise(self, drafts: list[_Draft]) -> Iterator[np.ndarray]:
        contents = [draft.content for draft in drafts]
        for tokens, draft in zip(tokenise(self.tokenizer, contents), drafts, strict=True):
            if draft.flags & DOCUMENT:
                tokens |= TARGET
            tokens[:1] &= ~TARGET  # Nothing comes before the first token to predict it.
            yield tokens


def _are_alike(chosen: _Draft, rejected: _Draft) -> bool:
    return chosen.content[:2] == rejected.content[:2] and chosen.pictures == rejected.pictures


def _as_drafts(branches: list[Rendered], flags: int) -> list[_Draft]:
    return [_Draft(branches[0], flags), *(_Draft(branch, BRANCH) for branch in branches[1:])]


def _last_answer(chat: Chat) -> Chat:
    """A label is for what answers the user's last turn, so earlier answers are context."""
    turns = chat.messages[: max(chat.trained, default=0)]
    asked = max((at for at, turn in enumerate(turns) if turn["role"] == "user"), default=-1)
    return chat._replace(trained=[at for at in chat.trained if at > asked])


def _with_values(drafts: list[_Draft], values: list[np.ndarray]) -> Iterator[_Draft]:
    """Give each of a row's examples its fields. Packed documents share out those that are per token."""
    start = 0
    for draft in drafts:
        end = start + (len(draft.content.ids) if isinstance(draft.content, Ids) else 0)
        yield draft._replace(values=[value[start:end] if value.ndim else value for value in values])
        start = end
