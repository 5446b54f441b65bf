"""Read the rows of `generate`'s prompt file, one at a time, as the model's own run read its data."""

import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from edtrainer.config.commands.generate import GenerateOptions
from edtrainer.config.data import DataOptions
from edtrainer.data.conversations.columns import PROMPT, SYSTEM, Columns, named_columns
from edtrainer.data.formats.cells import IrregularRow, RaggedRow
from edtrainer.data.formats.reader import CorpusReader
from edtrainer.data.formats.tables import EVERY_COLUMN
from edtrainer.data.records import (
    MAX_ROW_CHARS,
    BadRow,
    Remark,
    Skipped,
    SourceRow,
    TextPart,
    too_long,
)
from edtrainer.data.sources.corpus import Corpus, File, resolve
from edtrainer.data.sources.folders import TABLE_SUFFIXES
from edtrainer.data.text.prompts import Prompt, PromptEncoder, naming
from edtrainer.data.text.requests import PROMPT_FIELDS, given_prompts
from edtrainer.data.values import check_depth, fold, parse_json
from edtrainer.inference.run_reading import RunReading
from edtrainer.io.errors import UserError

# The keys of a mapping that make a prompt. The rest are for answers.
_FOR_PROMPTS = (*PROMPT_FIELDS, PROMPT, SYSTEM, "system", "input", "context", "history", "tools")


class PromptRow(NamedTuple):
    place: str
    # As the file has them, even if the row is bad.
    cells: dict[str, Any]
    prompt: Prompt | BadRow


class PromptFile:
    """The prompts of `prompt_file`, or else of `prompt`. They can be read any number of times."""

    def __init__(self, options: GenerateOptions) -> None:
        run = RunReading.of(options.model) if options.prompt_file else RunReading()
        self._given = given_prompts(options.prompt or [], "prompt", options.image or ())
        self._ignored = set(map(fold, options.ignore_fields or run.ignore_fields))
        keeps_system = options.chat and not options.system
        self._trained = [each if keeps_system else _without_system(each) for each in run.mappings]
        self._warnings: dict[str, None] = {}
        self.corpora: list[Corpus] = []
        if options.prompt_file:
            names = ("columns", "prompt_template", "cache_dir")
            own = {name: getattr(options, name) for name in names}
            finding = DataOptions.model_construct(subset=options.prompt_subset, **own)
            self.corpora = resolve(options.prompt_file, finding, options.prompt_split, held_out=False)

    def warnings(self) -> list[str]:
        """Return what was noticed of the rows that have been read."""
        return list(self._warnings)

    def prompts(self, encoder: PromptEncoder) -> list[Prompt]:
        """Return all the prompts. A bad row is an error."""
        prompts = []
        for place, _, prompt in self.rows(encoder):
            with naming(place):
                if isinstance(prompt, BadRow):
                    raise prompt
                prompts.append(prompt)
        return prompts

    def rows(self, encoder: PromptEncoder) -> Iterator[PromptRow]:
        is_empty = True
        for record, mappings, is_optional in self._records():
            is_empty = False
            cells = _unread_cells(record.body)
            try:
                fields = _fields(record.body)
                cells = fields.every_cell if isinstance(fields, IrregularRow) else fields
                columns = _mapping_for(fields, mappings, is_optional, self._warn)
                _check_is_one_column(fields, _prompt_columns(columns))
                prompt = encoder.encode_row(record._replace(body=fields), columns, self._ignored)
            except BadRow as problem:
                yield PromptRow(record.place, cells, problem)
            except UserError as error:  # Such as a token that the model has no row for.
                cause = str(error).removeprefix(f"{record.place}: ").removesuffix(".")
                yield PromptRow(record.place, cells, BadRow(cause))
            else:
                yield PromptRow(record.place, cells, prompt)
        if is_empty:
            raise UserError(f"{self.corpora[0].name}: this file holds no prompt. Put one on each line.")

    def _records(self) -> Iterator[tuple[SourceRow, Sequence[Columns], bool]]:
        """Yield each row, the mappings that may read it, and whether it may do without them."""
        for record in self._given:
            yield record, (), True
        for corpus in self.corpora:
            # Those of a run's config.yaml are still the run's.
            is_own = bool(corpus.columns) and corpus.columns not in map(_without_system, self._trained)
            mappings = [corpus.columns] if is_own else self._trained
            if is_own and any(PROMPT in each for each in self._trained) and PROMPT not in corpus.columns:
                self._warn("the run made its prompts with a --prompt-template, which --columns has replaced.")
            reader = CorpusReader(corpus)
            prompt_columns = sorted(set().union(*map(_prompt_columns, mappings)))
            for item in corpus.inputs:
                for record in read_rows(reader, item, prompt_columns):
                    if isinstance(record.body, Skipped):
                        self._note(record, item)
                    else:
                        yield record, mappings, not is_own

    def _note(self, record: SourceRow, item: Any) -> None:
        assert isinstance(record.body, Skipped)
        reason = record.body.reason
        if isinstance(record.body, Remark):
            self._warn(reason)
        else:
            self._warn(f"{os.path.basename(item.name)}: a line was passed over, as no row ({reason}).")

    def _warn(self, text: str) -> None:
        self._warnings[text] = None


def with_runs_mapping(corpus: Corpus, mappings: Sequence[Columns]) -> Corpus:
    """Give a source the mapping that suits its first row, unless it names columns itself."""
    if not mappings or named_columns(corpus.columns):
        return corpus
    rows = (record.body for item in corpus.inputs for record in read_rows(CorpusReader(corpus), item))
    try:
        first = _fields(next((body for body in rows if not isinstance(body, Skipped)), {}))
    except BadRow:  # Reading the rows says so.
        return corpus
    notes = list(corpus.notes)
    columns = _mapping_for(first, mappings, True, notes.append)
    return corpus._replace(columns={**columns, **corpus.columns}, notes=notes)


def _mapping_for(
    cells: dict[str, Any], mappings: Sequence[Columns], is_optional: bool, note: Callable[[str], None]
) -> Columns:
    """Choose the mapping that finds the most of a row's prompt, and leave out its absent answers."""
    if not mappings:
        return {}
    names = set(map(fold, cells))
    best = max(
        mappings, key=lambda each: (_prompt_columns(each) <= names, len(_prompt_columns(each) & names))
    )
    wanted = _prompt_columns(best)
    if is_optional and wanted and not wanted & names:
        note(
            f"rows without the run's columns ({', '.join(sorted(wanted)):.200}) are read as they are, "
            "and not as the run read its own."
        )
        return {SYSTEM: best[SYSTEM]} if SYSTEM in best else {}
    return {ours: theirs for ours, theirs in best.items() if ours in _FOR_PROMPTS or fold(theirs) in names}


def _without_system(columns: Columns) -> Columns:
    return {ours: theirs for ours, theirs in columns.items() if ours != SYSTEM}


def _prompt_columns(columns: Columns) -> set[str]:
    """Return the folded names of the user's columns that hold the prompt."""
    for keys in (PROMPT,), PROMPT_FIELDS, ("input",):
        if found := named_columns({ours: theirs for ours, theirs in columns.items() if ours in keys}):
            return found
    return set()


def read_rows(reader: CorpusReader, item: Any, prompt_columns: Collection[str] = ()) -> Iterator[SourceRow]:
    """Read one input of a prompt file, which may be plain text with a prompt on each line."""
    return _as_lines(_read(reader, item, prompt_columns), item)


def _read(reader: CorpusReader, item: Any, prompt_columns: Collection[str]) -> Iterator[SourceRow]:
    """Read every column. A table's header is the row that names one of `prompt_columns`, if any does."""
    if isinstance(item, File) and item.suffix in (".txt", *TABLE_SUFFIXES):
        for column in prompt_columns:
            records = reader.read(item, {"text": column})
            try:
                first = list(itertools.islice(records, 1))
            except UserError:  # If the header is not the cause, the last reading raises it again.
                continue
            return itertools.chain(first, records)
    is_text = isinstance(item, File) and item.suffix == ".txt"
    return reader.read(item, {} if is_text else EVERY_COLUMN)


def _as_lines(records: Iterable[SourceRow], item: Any) -> Iterator[SourceRow]:
    """Pass rows on, and make a row of each line of plain text that is not blank."""
    numbers = itertools.count(1)
    unfinished = ""

    def rows(lines: list[str]) -> Iterator[SourceRow]:
        for line, number in zip(lines, numbers, strict=False):
            # Joined files leave a BOM in the middle, and DOS an end mark.
            if (text := line.strip("\ufeff\x1a")).strip():
                yield SourceRow(f"{item.name}, line {number}", {"prompt": text}, 0)

    for record in records:
        if not isinstance(part := record.body, TextPart):
            yield record
            continue
        *lines, unfinished = (unfinished + part.text[part.start : part.end]).split("\n")
        yield from rows(lines)
        if len(unfinished) > MAX_ROW_CHARS:
            raise too_long(f"{item.name}, line {next(numbers)}")
    yield from rows([unfinished])


def _check_is_one_column(fields: dict[str, Any], names: set[str]) -> None:
    if isinstance(fields, IrregularRow) and (twice := names.intersection(map(fold, fields.repeated))):
        raise BadRow(f"it has several columns named `{min(twice)}`; rename all but the prompt's")


def _unread_cells(body: Any) -> dict[str, Any]:
    """Return what a copy of the table keeps of a row that cannot be read."""
    if isinstance(body, RaggedRow):
        return body.every_cell
    return {"unread line": body} if isinstance(body, str) else {}


def _fields(body: Any) -> dict[str, Any]:
    if isinstance(body, BadRow):
        raise body
    row = parse_json(body) if isinstance(body, str) else body
    if not isinstance(row, dict):
        row = {"messages" if isinstance(row, list) else "prompt": row}
    check_depth(row)
    return row
