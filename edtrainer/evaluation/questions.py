"""Read the prompts of held-out rows, with the columns that a score function is given."""

import contextlib
import datetime
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from edtrainer.config.rows import RowShape, RowSpec
from edtrainer.data.answers.parser import AnswerParser
from edtrainer.data.conversations.dialects import Chat, Pair
from edtrainer.data.conversations.messages import read_messages
from edtrainer.data.conversations.shapes import read_row
from edtrainer.data.fields import without_fields
from edtrainer.data.formats import reader
from edtrainer.data.formats.tables import EVERY_COLUMN
from edtrainer.data.labels import is_good
from edtrainer.data.prepared import Prepared, Stored
from edtrainer.data.records import BadRow, Skipped, SourceRow, TextPart
from edtrainer.data.sources.corpus import Corpus
from edtrainer.data.text.encode import BRANCH, PARSER_VERSION, TARGET, Encoder
from edtrainer.data.text.prompts import Prompt, PromptEncoder, naming, with_image_paths
from edtrainer.data.text.requests import Request, trained_request
from edtrainer.data.text.templated import ChatTemplates
from edtrainer.data.text.tokenizer import Tokenizer
from edtrainer.data.values import check_depth, parse_json
from edtrainer.evaluation.built_in_scores import calls_of, text_of
from edtrainer.evaluation.row_columns import column_types, is_table, typed
from edtrainer.inference.agents.agent import Agent
from edtrainer.io.errors import UserError
from edtrainer.io.files import read_array


class Question(NamedTuple):
    """A prompt, with what scores and rewards need to judge an answer to it."""

    prompt: Prompt
    # The row's own answer: of a conversation its last, and of a pair the chosen one. None if it has none.
    reference: Any
    columns: dict[str, Any]
    # What made the prompt, and what reads an answer to it.
    encoder: PromptEncoder
    parser: AnswerParser
    # Whether it asks for a tool call that comes before its row's last answer.
    is_earlier: bool = False
    # Where it is answered by an episode, with tools.
    agent: Agent | None = None

    @property
    def stable_columns(self) -> Any:
        """Its columns, for a fingerprint. Moving the cache, which has its images, does not change them."""
        pictures = self.prompt.pictures
        return pictures[0].encoder.without_store(self.columns) if pictures else self.columns

    def right_answer(self) -> Any:
        """Return the reference as built-in scores judge by it: parsed, if it is a text or a turn."""
        request = self.prompt.request
        turn = request.answer_turn or {}
        given = self._given
        if "tool_calls" not in turn and isinstance(given, list) and given and isinstance(given[-1], dict):
            with contextlib.suppress(BadRow, IndexError):  # A list of other objects is data.
                turn = read_messages(given, "reference", to_train=False)[-1]
                given = turn["content"]
        if "tool_calls" in turn:
            return replace(self.parser.parse_given(turn["content"], None), tool_calls=turn["tool_calls"])
        return self.parser.parse_given(given, request.tools) if isinstance(given, str) else given

    def reference_text(self) -> str | None:
        """Return the right answer for people, without its reasoning."""
        right = self.right_answer()
        if calls_of(right):
            return right.readable()
        if right is None:
            return None
        as_given = text_of(self._given)
        return as_given if as_given.strip() == text_of(right) else text_of(right)

    def earlier_calls(self) -> Iterator["Question"]:
        """Yield a question for each earlier turn of its conversation that calls a tool."""
        request = self.prompt.request
        for at in request.earlier_calls():
            place = f"{self.prompt.place}, turn {at + 1}"
            earlier = request._replace(turns=request.turns[:at], answer_turn=request.turns[at])
            with naming(place):
                prompt = self.encoder.encode(place, earlier)
            yield self._replace(prompt=prompt, reference=earlier.answer, is_earlier=True)

    @property
    def _given(self) -> Any:
        return self.columns.get("reference", self.reference)


class _Row(NamedTuple):
    record: SourceRow
    request: Request
    columns: dict[str, Any]


def held_out_questions(
    data: Prepared, rows: RowSpec, tokenizer: Tokenizer, date: datetime.date
) -> Iterator[Question]:
    """Yield those of one source, in the order of its files."""
    [corpus] = data.corpora
    [account] = data.accounts
    shape = data.shape if data.shape == "labelled" else rows.shape
    whole = rows.whole or data.parser_version < PARSER_VERSION  # Earlier releases made no branches.
    training = Encoder(tokenizer, shape, corpus.columns, True, date, whole=whole)
    found = _answered_rows(corpus, shape, None if whole else ChatTemplates(tokenizer, date))
    if account.source != corpus.name:
        found = _held_out_fraction(found, data, training)
    encoder = PromptEncoder(tokenizer, date)
    parser = AnswerParser(tokenizer)
    for record, request, columns in found:
        _check_columns(record.place, columns)
        with naming(record.place):
            try:
                prompt = encoder.encode(record.place, request)
            except BadRow:
                if training.count_examples(record):
                    raise
                continue  # The loss skips this row too, and has counted it.
        yield Question(prompt, request.answer, with_image_paths(columns, prompt), encoder, parser)


def _held_out_fraction(rows: Iterator[_Row], data: Prepared, training: Encoder) -> Iterator[_Row]:
    """Only a fraction of the files is held out, and the plan knows those rows by their tokens alone."""
    held = _stored_examples(data)
    for row in rows:
        tokens, examples, *_ = training([row.record])
        count = 1 + len(list(itertools.takewhile(lambda flags: flags & BRANCH, examples[1:, 2])))
        branches = np.split(tokens & ~TARGET, np.cumsum(examples[:, 0]))[:count]
        # Rows may share their first branches, and those that are too long may have been dropped.
        fitting = [branch for branch in branches if len(branch) <= data.seq_len]
        if held[key := (fitting[-1] if fitting else branches[0][: data.seq_len]).tobytes()]:
            held[key] -= 1
            yield row


def _stored_examples(data: Prepared) -> Counter[bytes]:
    assert isinstance(data.recipe, Stored)
    examples: Counter[bytes] = Counter()
    for shard in data.recipe.sources[0]:
        tokens = without_fields(read_array(shard.tokens)) & ~TARGET
        _, starts, lengths, _ = read_array(shard.plan)
        examples.update(tokens[at : at + size].tobytes() for at, size in zip(starts, lengths, strict=True))
    return examples


def _answered_rows(corpus: Corpus, shape: RowShape, templates: ChatTemplates | None) -> Iterator[_Row]:
    """Yield the rows that have an answer. Bad rows were refused or counted with the loss's data."""
    types = column_types(corpus, corpus.columns)
    rows = reader.CorpusReader(corpus)
    for item in corpus.inputs:
        # A table's header is found by the columns.
        for record in rows.read(item, corpus.columns if is_table(item) else EVERY_COLUMN):
            if isinstance(record.body, TextPart):
                break
            if isinstance(record.body, BadRow | Skipped):
                continue
            try:
                row = parse_json(record.body) if isinstance(record.body, str) else record.body
                read = read_row(row, corpus.columns, shape)
                has_label = shape == "labelled" and isinstance(read.example, Chat)
                if has_label and not is_good(read.used.get("label")):
                    continue  # Its answer is no reference.
            except BadRow:
                continue
            request = trained_request(read)
            if request and request.answer is not None:
                request = request._replace(folder=record.folder)
                if templates and isinstance(read.example, Chat | Pair):  # Training may turn thinking on.
                    chats = list(read.example) if isinstance(read.example, Pair) else [read.example]
                    request = request._replace(variables=templates.variables_for(chats))
                columns = row if isinstance(row, dict) else {"messages": row}
                yield _Row(record, request, typed(columns, types) if is_table(item) else columns)


def _check_columns(place: str, columns: dict[str, Any]) -> None:
    try:
        check_depth(columns)
    except BadRow as problem:
        raise UserError(f"{place}: {problem}, so scores cannot be given it. Fix the row.") from None
