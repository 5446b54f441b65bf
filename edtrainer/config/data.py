"""Options that say which data to read and how to turn it into rows of tokens."""

import datetime
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, PlainSerializer, PlainValidator, ValidationError, model_validator

from edtrainer.config.base import Names, Options, option, option_of
from edtrainer.config.hosts import DataHostOptions
from edtrainer.config.images import ImageOptions, TrainImageOptions
from edtrainer.config.named_files import CodeOrName, Named, PathOrName
from edtrainer.config.revision import ModelRevision, with_revision
from edtrainer.config.tuning import AddedTokens, TuningOptions
from edtrainer.io.paths import cache_path

DEFAULT_SEQ_LEN = 1024
IN_MEMORY = "<data set in memory>"  # What config.yaml says of a datasets.Dataset, and messages of any.


def _read_columns(value: Any) -> Any:
    """Accept `question=title,answer=body` as well as a mapping."""
    if not isinstance(value, str):
        return value
    pairs = [pair.partition("=") for pair in value.split(",")]
    if "{{" in value:
        raise ValueError("It takes only names. Give a template as --prompt-template or --answer-template")
    if not all(ours.strip() and theirs.strip() for ours, _, theirs in pairs):
        raise ValueError("Write it as question=title,answer=body, with your own names on the right")
    return {ours.strip(): theirs.strip() for ours, _, theirs in pairs}


def is_frame(value: Any) -> bool:
    """Whether this is rows in memory: a DataFrame, or a list of dicts or of conversations."""
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], Mapping | list)
    return any(kind.__name__ == "DataFrame" for kind in type(value).__mro__)


def _is_dataset(value: Any) -> bool:
    return any(kind.__module__.startswith("datasets.") for kind in type(value).__mro__)


def _read_path(value: Any) -> Any:
    if isinstance(value, str | os.PathLike) and os.fspath(value):
        return os.fspath(value)
    if is_frame(value) or _is_dataset(value):
        return value
    raise ValueError(
        "Give a file, glob, folder, URL or Hub id, a datasets.Dataset, a DataFrame or a list of dicts"
    )


def _write_path(value: Any) -> str:
    return value if isinstance(value, str) else IN_MEMORY


Columns = Annotated[dict[str, str] | None, BeforeValidator(_read_columns)]


class Source(Options):
    """One entry of a `data` list. What it leaves out comes from the option of the same name."""

    path: Annotated[Any, PlainValidator(_read_path), PlainSerializer(_write_path)]
    weight: float | None = option(None, "This source's share of the rows, relative to the others.", ge=0)
    split: str | None = option(None, "The split to read.")
    subset: str | None = option(None, "The configuration of a Hub data set.")
    columns: Columns = option(None, "This source's own field names.")
    system: str | None = option(None, "This source's system prompt.")
    prompt_template: str | None = option(None, "This source's template for a prompt.")
    answer_template: str | None = option(None, "This source's template for an answer.")
    limit: int | None = option(None, "Read only this many of this source's first rows.", ge=1)
    revision: str | None = option(None, "The branch, tag or commit of a Hub data set.")

    @model_validator(mode="before")
    @classmethod
    def _pin(cls, values: Any) -> Any:
        return with_revision(values, "path", "revision")

    name: str | None = option(None, "What messages and metrics call this source.", pattern=r"^[\w-]{1,60}$")


def _read_source(entry: Any, number: int) -> Source:
    try:
        is_settings = isinstance(entry, Source) or type(entry) is dict
        return Source.model_validate(entry if is_settings else {"path": entry})
    except ValidationError as error:
        problem = error.errors()[-1]
        name = problem["loc"][0] if problem["loc"] else "revision"
        raise ValueError(
            f"Entry {number}, {name}: {problem['msg'].removeprefix('Value error, ')}. "
            f"An entry has a path, and may have: {', '.join(list(Source.model_fields)[1:])}. "
            'Rows that have a column `path` go in an entry, as {"path": rows}'
        ) from None


def _is_rows(entries: list[Any]) -> bool:
    """Tell a list of rows from a list of sources, which have a `path`."""
    if not (entries and isinstance(first := entries[0], Mapping | list)):
        return False
    if isinstance(first, list):
        return bool(first) and isinstance(first[0], Mapping) and bool(first[0].keys() & {"role", "from"})
    return not (_is_dataset(first) or "path" in first or first.keys() <= Source.model_fields.keys())


def _read_sources(value: Any) -> str | list[Source] | None:
    if value is None or isinstance(value, str | os.PathLike):
        return None if value is None else _read_path(value)
    entries = list(value) if isinstance(value, list | tuple) else [value]
    if _is_rows(entries):
        return [Source(path=entries)]
    sources = [_read_source(entry, number) for number, entry in enumerate(entries, 1)]
    if not sources:
        raise ValueError("The list is empty")
    if len({source.weight is None for source in sources}) > 1:
        raise ValueError("Give a weight to every entry, or to none")
    if all(source.weight == 0 for source in sources):
        raise ValueError("Some entry's weight must be greater than 0")
    return sources


def _write_sources(value: str | list[Source] | None) -> str | list[Mapping[str, Any]] | None:
    if isinstance(value, list):
        return [source.model_dump(mode="json", exclude_none=True) for source in value]
    return value


Sources = Annotated[
    str | list[Source] | None, PlainValidator(_read_sources), PlainSerializer(_write_sources), Named.PATH
]


def _by_content(default: Any, description: str, **limits: Any) -> Any:
    """An option that a resumed run may change, since the rows that it gives are compared instead."""
    return option(default, description, may_change=True, **limits)


class LoaderOptions(Options):
    workers: int = option(1, "Background processes that build batches.", ge=1, le=256, may_change=True)
    cache_gb: float = option(
        20.0, "Disk for copies of a bucket's token shards, in GB per host.", gt=0, may_change=True
    )


class TrainLoaderOptions(LoaderOptions):
    factory: CodeOrName | None = option(
        None,
        "`module:function` or `file.py:function` that builds your own tf.data pipeline; replaces `data`.",
    )
    lanes: int = option(64, "With `streaming`: independent readers that hosts and workers share out.", ge=1)


class DataOptions(Options):
    """Shared by every command that reads data."""

    data: Sources = _by_content(None, "A file, glob, folder, URL or Hub id; or a list of them.")
    split: str | None = _by_content(None, "The split of a Hub data set or folder. Default: train.")
    subset: str | None = _by_content(None, "The configuration of a Hub data set.")
    data_revision: str | None = _by_content(
        None, "The branch, tag or commit of a Hub data set; or write owner/name@v2."
    )
    columns: Columns = _by_content(None, "Your own field names, as in question=title,answer=body.")
    prompt_template: str | None = _by_content(
        None, "Makes each row's prompt from its columns, in Jinja, as in 'Title: {{ title }}. {{ body }}'."
    )
    answer_template: str | None = _by_content(
        None, """Makes each row's answer likewise, as in '{"category": {{ category | tojson }}}'."""
    )
    system: str | None = _by_content(
        None, "The system prompt of each row that has none. The trained model keeps it as its default."
    )
    limit: int | None = _by_content(
        None, "Read only this many of the first rows of each source of `data`.", ge=1
    )
    ignore_fields: Names = _by_content(
        None, "Fields of rows or turns to pass over, such as a `label` or an `image` that has no bearing."
    )
    tokenizer: PathOrName | None = _by_content(None, "A Hub id, a folder, or `bytes`. Default: the model's.")
    chat_template: PathOrName | None = _by_content(
        None,
        "`chatml`, `simple`, `plain`, a Jinja file, or a model to take it from. Default: the tokenizer's.",
    )
    template_date: datetime.date | None = _by_content(
        None, "The date that a chat template prints, as YYYY-MM-DD. Default: the day of tokenising."
    )
    objective: CodeOrName = option(
        "auto",
        "`lm` trains on every token, `sft` on the assistant's, `dpo`, `orpo` and `reward` on preference "
        "pairs, `kto` on rows with a `label`, `distill` and `distill_on_policy` toward a teacher, "
        "`grpo` toward `rewards`, and `file.py:name` with your own loss. `auto` goes by the rows' shape.",
        min_length=1,
    )
    seq_len: int | None = option(
        None,
        "Token slots per row. Default: enough for the longest example, within the model's limit; "
        f"{DEFAULT_SEQ_LEN} for long documents.",
        ge=2,
        le=2**24,
    )
    packing: bool = option(True, "Put several examples in a row, isolated from each other.")
    on_long: Literal["truncate", "drop", "error"] = _by_content(
        "error", "What happens to a conversation or a pair longer than a row. Documents are always split."
    )
    on_bad_row: Literal["error", "skip"] = _by_content(
        "error", "Stop at a row that cannot be read, or count it and go on."
    )
    cache_dir: str | None = option(
        None, "Holds token stores and compiled programs. Default: ~/.cache/edtrainer.", may_change=True
    )
    store_dir: str | None = option(
        None, "A folder or bucket URL for token stores. Default: inside `cache_dir`.", may_change=True
    )
    shard_tokens: int = _by_content(2**24, "Tokens per shard of a store, at 4 bytes each.", ge=16, le=2**28)
    images: ImageOptions = ImageOptions()

    @property
    def cache_path(self) -> Path:
        return cache_path(self.cache_dir)

    @model_validator(mode="before")
    @classmethod
    def _pin_data(cls, values: Any) -> Any:
        return with_revision(values, "data", "data_revision")

    @model_validator(mode="after")
    def _check_data(self) -> Self:
        if self.data is None:
            raise ValueError("data is required. Pass --data, or set it in the --config file.")
        return self


class TrainDataOptions(DataOptions):
    """What only training adds: evaluation data and the order of the rows."""

    eval_data: Sources = _by_content(None, "Held-out examples, in any form that `data` takes.")
    eval_split: str | None = _by_content(None, "The split to evaluate on, of `eval_data` or else of `data`.")
    eval_fraction: float | None = _by_content(None, "Hold out this share of `data` instead.", gt=0, lt=1)
    row_fill: int | None = option(
        None,
        "Pack at most this many tokens into a row; a longer example has a row to itself. Default: a whole "
        "row, unless that leaves too few steps.",
        ge=1,
    )
    seed: int = option(0, "Seeds the order of the rows and random weights.", ge=0, lt=2**32)
    shuffle: bool = option(True, "Shuffle the rows afresh in each epoch.")
    streaming: bool = option(False, "Tokenise while training, with no token store. Needs `steps`.")
    loader: TrainLoaderOptions = TrainLoaderOptions()
    images: TrainImageOptions = TrainImageOptions()

    @model_validator(mode="after")
    def _check_data(self) -> Self:
        # An environment may make up its own tasks.
        if self.data is None and not (self.loader.factory or getattr(self, "environment", None)):
            raise ValueError("data is required. Pass --data, or set it in the --config file.")
        if self.loader.factory and (self.data is not None or self.streaming):
            raise ValueError("loader.factory makes the batches itself. Leave out data and streaming.")
        if self.eval_fraction and (self.eval_data is not None or self.eval_split):
            raise ValueError("eval_fraction holds out part of data. Leave out eval_data and eval_split.")
        if self.eval_fraction and (self.streaming or self.loader.factory):
            raise ValueError("eval_fraction needs a token store. Give eval_data instead.")
        if self.row_fill and (self.streaming or self.loader.factory or not self.packing):
            raise ValueError("row_fill is only for packed rows from a token store. Leave it out.")
        sources = self.data if isinstance(self.data, list) else []
        if self.streaming and (self.limit or any(source.limit for source in sources)):
            raise ValueError(
                "limit takes the first rows, and a stream reads its files in parts. Leave one out."
            )
        if self.eval_split and self.eval_data is None and self.data is None:
            raise ValueError("eval_split names a split, but of what? Give eval_data too.")
        return self


class PrepareDataOptions(DataOptions, ModelRevision):
    """The options of `edtrainer data`."""

    model: PathOrName | None = option(
        None, "A Hub id or a folder; only its tokenizer, image processor and length limit are read."
    )
    add_tokens: AddedTokens = option_of(TuningOptions, "add_tokens")
    row_fill: int | None = option_of(TrainDataOptions, "row_fill")
    samples: int = option(3, "Examples to show, with their targets marked.", ge=0)
    run: PathOrName | None = option(None, "A run folder: show the batch of its `step`, with files and lines.")
    step: int | None = option(None, "With `run`: the step whose batch to show.", ge=1)
    hosts: DataHostOptions = DataHostOptions()

    @model_validator(mode="after")
    def _check_data(self) -> Self:
        if bool(self.run) != bool(self.step):
            raise ValueError("run and step go together. Pass both, as in --run runs/first --step 43.")
        if self.data is None and not self.run:
            raise ValueError("data is required. Pass --data, or set it in the --config file.")
        return self
