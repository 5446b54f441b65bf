"""Read and tokenise the prompts of a run that trains on its own answers. They are held in memory."""

import collections
import datetime
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from edtrainer.config.data import DataOptions
from edtrainer.data.account import counted
from edtrainer.data.answers.parser import AnswerParser
from edtrainer.data.conversations import images
from edtrainer.data.conversations.columns import GIVEN, filled
from edtrainer.data.formats import reader
from edtrainer.data.formats.tables import EVERY_COLUMN
from edtrainer.data.records import BadRow, Remark, Skipped, SourceRow, TextPart
from edtrainer.data.sources.corpus import Corpus
from edtrainer.data.text.prompts import PromptEncoder, naming, with_image_paths
from edtrainer.data.text.requests import RL_PROMPT_FIELDS, Request, read_request
from edtrainer.data.text.tokenizer import Tokenizer
from edtrainer.data.values import check_depth, fold, folded, parse_json
from edtrainer.evaluation.questions import Question
from edtrainer.evaluation.row_columns import ColumnTypes, column_types, is_table, typed
from edtrainer.evaluation.sources import source_names
from edtrainer.inference.agents.agent import Agent
from edtrainer.inference.prompt_file import read_rows
from edtrainer.io import checksums
from edtrainer.io.errors import UserError

# A row's reference answer is in the first of these fields that it has.
_ANSWERS = ("completion", "answer", "output", "response", "solution", "reference_answer")
_MAPPED = (*RL_PROMPT_FIELDS, *_ANSWERS, "input", "history", "system", "tools", *images.MAPPED)
_BAD_ROWS_SHOWN = 3


class Prompts(NamedTuple):
    """The prompts of one source."""

    name: str
    weight: float | None
    questions: list[Question]
    notes: list[str]

    @property
    def tokens(self) -> list[list[int]]:
        return [question.prompt.tokens for question in self.questions]

    def fingerprint(self) -> str:
        """Runs store it, and resume only where it is the same."""
        columns = json.dumps([each.stable_columns for each in self.questions], default=str)
        return checksums.digest(self.weight, self.tokens, columns)

    def describe(self) -> list[str]:
        lengths = [len(each) for each in self.tokens]
        head = (
            f"{self.name}: {counted(len(lengths), 'prompt')} of {min(lengths):,} to {max(lengths):,} tokens"
        )
        return [head, *(f"  {note}" for note in self.notes)]


def read_prompts(
    corpus: Corpus,
    options: DataOptions,
    tokenizer: Tokenizer,
    date: datetime.date,
    room: int | None,
    cells_as_text: bool = False,
    agent: Agent | None = None,
    is_prompt_file: bool = False,
) -> Prompts:
    """`room` is the most tokens that a prompt may have, if there is a limit.

    `cells_as_text` leaves a table's numbers as text, for a run whose record asks for that. The prompt file of
    `generate` may be lines of text, and has no option to skip a row.
    """
    if unknown := corpus.columns.keys() - {*_MAPPED, *GIVEN}:
        raise UserError(
            f"columns: `{min(unknown)}` is no part of a prompt. The fields are: {', '.join(_MAPPED)}."
        )
    table_types = {} if cells_as_text else column_types(corpus, EVERY_COLUMN)
    encoder = PromptEncoder(tokenizer, date)
    parser = AnswerParser(tokenizer)
    ignored = set(map(fold, options.ignore_fields or ()))
    questions = []
    notes = list(corpus.notes)
    skipped = collections.Counter[str]()
    for record, types in _records(corpus, table_types, is_prompt_file):
        if isinstance(record.body, Remark):
            notes.append(record.body.reason)
            continue
        try:
            question = _question(record, types, corpus.columns, ignored, encoder, parser, agent)
        except BadRow as problem:
            if options.on_bad_row != "skip":
                way_out = "remove it" if is_prompt_file else "pass --on-bad-row skip"
                raise UserError(f"{record.place}: {problem}.\nFix the row, or {way_out}.") from None
            skipped["bad row"] += 1
            if skipped["bad row"] <= _BAD_ROWS_SHOWN:
                notes.append(f"{record.place}: {problem}".splitlines()[0])
            continue
        if isinstance(question, Skipped):
            skipped[question.reason] += 1
        elif room is None or (length := len(question.prompt.tokens)) <= room:
            questions.append(question)
        elif options.on_long == "error":
            raise UserError(
                f"{record.place}: its prompt has {length:,} tokens, and {room:,} fit beside an answer. "
                "Raise --seq-len, lower --rl.max-new-tokens, or pass --on-long drop."
            )
        else:
            skipped[f"longer than the {room:,} tokens that seq_len leaves beside rl.max_new_tokens"] += 1
    notes = [*(f"skipped {counted(count, 'row')}: {why}" for why, count in skipped.items()), *notes]
    if not (agent and agent.toolbox) and any(each.prompt.request.tools for each in questions):
        notes.append(
            "its rows list tools, and none will run: an answer ends at its call. To run them, pass --tools"
        )
    if agent and agent.has_environment and questions:
        notes.append(_environment_note(questions))
    if not questions:
        raise UserError("\n  ".join([f"{corpus.name}: it has no prompt to answer.", *notes]))
    return Prompts(corpus.name, corpus.weight, questions, notes)


def given_prompts(name: str, rows: Sequence[dict[str, Any]], agent: Agent) -> Prompts:
    """Return the prompts of rows that are in no file."""
    questions = []
    for number, row in enumerate(rows, 1):
        record = SourceRow(f"{name} {number}", row, 0)
        with naming(record.place):
            question = _question(record, {}, {}, set(), agent.encoder, agent.parser, agent)
            if isinstance(question, Skipped):
                raise BadRow("it is blank")
            questions.append(question)
    return Prompts(name, None, questions, [])


def questions_by_source(sources: list[Prompts]) -> dict[str, list[Question]]:
    """Key each source's questions by the name that its metrics carry."""
    names = source_names([each.name for each in sources])
    return {name: each.questions for name, each in zip(names, sources, strict=True)}


def held_out_room(options: DataOptions, room: int) -> int | None:
    """Held-out prompts go into no row, so one that is longer is left out only if the user asks."""
    return None if options.on_long == "error" else room


def _environment_note(questions: Sequence[Question]) -> str:
    """An environment takes any columns, so only this shows a table whose header was misread."""
    names = dict.fromkeys(f"`{name}`" for each in questions for name in each.columns)
    note = f"reset gets {', '.join(names):.300}"
    if blank := sum(not _has_text(each.prompt.request) for each in questions):
        note += f"; the prompt of {counted(blank, 'row')} is empty, so the first observation is the task"
    return note


def _has_text(request: Request) -> bool:
    return any(turn["content"].strip() for turn in request.turns)


def _records(
    corpus: Corpus, table_types: ColumnTypes, takes_lines: bool
) -> Iterator[tuple[SourceRow, ColumnTypes]]:
    rows = reader.CorpusReader(corpus)
    for item in corpus.inputs:
        records = read_rows(rows, item) if takes_lines else rows.read(item, EVERY_COLUMN)
        for record in records:
            if isinstance(record.body, TextPart):
                raise UserError(f"{record.place}: this is plain text. Give rows that have a field `prompt`.")
            yield record, table_types if is_table(item) else {}


def _question(
    record: SourceRow,
    types: ColumnTypes,
    columns: Mapping[str, str],
    ignored: set[str],
    encoder: PromptEncoder,
    parser: AnswerParser,
    agent: Agent | None,
) -> Question | Skipped:
    if isinstance(record.body, BadRow):
        raise record.body
    if isinstance(record.body, Skipped):
        return record.body
    row: Any = parse_json(record.body) if isinstance(record.body, str) else record.body
    row = {"messages": row} if isinstance(row, list) else row
    if not isinstance(row, dict):
        raise BadRow(f"a row must be an object with named fields, not {row!r:.60}")
    check_depth(row)
    row = agent.with_prompt(row, columns) if agent else row
    asked, columns = filled(row, columns)
    request = read_request(asked, columns, ignored, for_rl=True)._replace(folder=record.folder)
    encoder.check_unused(asked, request)
    if not (request.ids or _has_text(request) or (agent and agent.has_environment)):
        return Skipped("empty")
    request = agent.offer(request, row) if agent else request
    prompt = encoder.encode_for_rl(record.place, request)
    # For the rewards. The prompt is made of the cells as they were written.
    values = with_image_paths(typed(row, types), prompt)
    field = _reference_field(row, asked, columns, ignored)
    reference = folded(asked | values).get(field) if field else None
    return Question(prompt, request.answer or reference, values, encoder, parser, agent=agent)


def _reference_field(
    row: dict[str, Any], asked: dict[str, Any], columns: Mapping[str, str], ignored: set[str]
) -> str | None:
    """A field of the row as it was given comes before one that a dialect has renamed."""
    mapped = [fold(theirs) for ours, theirs in columns.items() if ours in _ANSWERS]
    own = [name for name in _ANSWERS if name in folded(row)]
    present = folded(row | asked).keys() - ignored
    return next((name for name in (*mapped, *own, *_ANSWERS) if name in present), None)
