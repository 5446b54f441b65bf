"""The model stage: its config and tokenizer, the form in which it trains, and which of its weights do."""

from typing import NamedTuple

from edtrainer.config.training import TrainOptions
from edtrainer.data.text.tokenizer import Tokenizer
from edtrainer.hf.heads import with_head_for
from edtrainer.hf.source import ModelSource
from edtrainer.hf.tuning_choice import (
    adapter_defaults,
    choose_tuning,
    frozen_dtype,
    lora_defaults,
    with_adapter_choice,
)
from edtrainer.hf.vocabulary import with_added_tokens
from edtrainer.io.errors import UserError
from edtrainer.io.redaction import redact
from edtrainer.io.terminal import warn
from edtrainer.jobs.stages.history import NO_HISTORY, RunHistory
from edtrainer.jobs.stages.settings import JobSettings
from edtrainer.jobs.stages.site import Site
from edtrainer.models.config import DecoderConfig
from edtrainer.models.tuning.tuning import Tuning


class ModelSpec(NamedTuple):
    """A model whose weights have not been read."""

    source: ModelSource
    tokenizer: Tokenizer

    @property
    def config(self) -> DecoderConfig:
        return self.source.architecture.config


def open_source(options: TrainOptions) -> ModelSource:
    source = ModelSource.open_any(options.model)
    if not options.long_rope:
        return source
    source = source.with_long_rope()
    if not source.architecture.has_long_rope:
        raise UserError(f"long_rope has no effect, since {source.name} has no LongRoPE. Leave it out.")
    return source


def open_model(options: TrainOptions, history: RunHistory = NO_HISTORY) -> ModelSpec:
    """Open the model as it is stored. If it has gone, a run goes on with its own copy of the config."""
    past, run = history.past, history.past_folder
    try:
        source = open_source(options)
        return ModelSpec(source, source.tokenizer(options, bool(past and past.imposed_tokenizer)))
    except UserError as error:
        if not (past and run and run.saved_steps() and redact(options.model) == past.options["model"]):
            raise
        source = ModelSource.open_any(str(run.base))
        model = ModelSpec(source, source.tokenizer(options))
        warn(f"{str(error).splitlines()[0]} Going on with the config and tokenizer in {run.base}.")
        return model


def for_training(
    settings: JobSettings, model: ModelSpec, history: RunHistory = NO_HISTORY
) -> tuple[JobSettings, ModelSpec]:
    """Merge or continue the model's adapter, and give it the objective's head and the added tokens."""
    settings, source = with_adapter_and_head(settings, model.source, model.tokenizer, history)
    return settings, ModelSpec(*with_added_tokens(source, model.tokenizer, settings.options.add_tokens))


def with_adapter_and_head(
    settings: JobSettings, source: ModelSource, tokenizer: Tokenizer | None, history: RunHistory = NO_HISTORY
) -> tuple[JobSettings, ModelSource]:
    """The part of `for_training` that a plan can do with no tokenizer."""
    options = settings.options
    source = with_head_for(options.objective, with_adapter_choice(options, source, history.past), tokenizer)
    if history.past:
        return settings, source
    return settings.fill(adapter_defaults(options, source)), source


def what_trains(
    settings: JobSettings, source: ModelSource, site: Site, history: RunHistory = NO_HISTORY
) -> tuple[JobSettings, Tuning]:
    if (past := history.past) and history.steps_taken:
        # It has its own copy of the frozen weights, and reads none of the model's.
        return settings, choose_tuning(
            settings.options, source, lambda: past.tuning.get("frozen_dtype", "float32")
        )
    if settings.options.init == "random":
        settings = _for_random_start(settings, source)
        return settings, choose_tuning(settings.options, source, lambda: "float32")
    settings = settings.fill(lora_defaults(settings.options, source))
    options = settings.options
    return settings, choose_tuning(options, source, lambda: frozen_dtype(options, source, not site.is_plan))


def _for_random_start(settings: JobSettings, source: ModelSource) -> JobSettings:
    if source.base:
        raise UserError(
            f"init is random, but {source.name} is an adapter. Give its model, or leave out --init."
        )
    if not source.architecture.config.vision:
        return settings
    if settings.options.train_tower is False:
        raise UserError("init is random, and a frozen tower would stay so. Leave out --no-train-tower.")
    return settings.fill({"train_tower": True})
