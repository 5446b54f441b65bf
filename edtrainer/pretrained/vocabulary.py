"""Fit a model to the tokens that it will train on: added ones, and its chat template's markers."""

import shlex
from collections.abc import Sequence

from edtrainer.config.training import TrainOptions
from edtrainer.data.markers import add_tokens, marker_ids, split_markers_warning
from edtrainer.data.tokenizer import Tokenizer
from edtrainer.io.terminal import warn
from edtrainer.models.hf.new_rows import untrained_rows
from edtrainer.models.tuning.tuning import Tuning
from edtrainer.pretrained.source import ModelSource


def with_added_tokens(
    source: ModelSource, tokenizer: Tokenizer, tokens: Sequence[str] | None
) -> tuple[ModelSource, Tokenizer]:
    """New tokens take the embedding's spare rows, and it grows if there are too few."""
    if not tokens:
        return source, tokenizer
    grown = add_tokens(tokenizer, tokens)
    ids = grown.added_ids(tokens)
    return source.with_rows(ids, new=[token for token in ids if token >= tokenizer.size]), grown


def check_markers(
    options: TrainOptions, source: ModelSource, tokenizer: Tokenizer, tuning: Tuning
) -> tuple[int, ...] | None:
    """Warn of a chat template's markers that the tokenizer lacks, or that the model never saw.

    Returns the tokens whose rows must train, if `tuning` would leave untrained ones frozen.
    """
    if warning := split_markers_warning(tokenizer, is_borrowed=bool(options.chat_template)):
        warn(warning)
    ids = [token for token in marker_ids(tokenizer) if token not in source.tokens]
    if options.init == "random" or not (untrained := ids and untrained_rows(source.weights(), ids)):
        return None
    tokens = [tokenizer.decode([token]) for token in untrained]
    stay_frozen = tuning.frozen_dtype and options.add_tokens == []
    effect = "Frozen, they may keep it from ever stopping" if stay_frozen else "This run trains them"
    warn(
        f"the model has untrained embeddings for the chat template's {', '.join(tokens)}. {effect}. "
        f"To start them from the mean, pass --add-tokens {shlex.join(tokens)}"
    )
    return tuple(sorted({*tuning.tokens, *untrained})) if tuning.frozen_dtype and not stay_frozen else None
