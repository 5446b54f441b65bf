"""Embedding rows for new tokens, and how to tell a row that was never trained."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

import jax
import numpy as np
from jax.sharding import Mesh

from edtrainer.hf.weights.loading import Index, Tensors, WeightSource
from edtrainer.io.errors import UserError
from edtrainer.models.families import Architecture
from edtrainer.models.families.multimodal import TEXT_CONFIG
from edtrainer.models.tuning.tuning import TABLES

_CHUNK_VALUES = 2**26
# As a share of the median row's length. SmolLM2-135M's <|im_end|> has 0.015, and 0.14 in its Instruct.
_UNTRAINED_DISTANCE = 0.05


def resized(architecture: Architecture, vocab: int) -> Architecture:
    """The architecture with `vocab` rows in its embedding."""
    if vocab == architecture.config.vocab:
        return architecture
    if (inputs := architecture.config.layer_inputs) and vocab > inputs.vocab:
        raise UserError(
            f"add_tokens: this model's per-layer embeddings have {inputs.vocab:,} rows, and cannot grow to "
            f"{vocab:,}. Use tokens that its tokenizer has, such as <unused0>."
        )
    settings = dict(architecture.settings)
    if TEXT_CONFIG in settings:
        settings[TEXT_CONFIG] = settings[TEXT_CONFIG] | {"vocab_size": vocab}
    if TEXT_CONFIG not in settings or "vocab_size" in settings:
        settings["vocab_size"] = vocab
    return replace(architecture, config=replace(architecture.config, vocab=vocab), settings=settings)


class NewRows(WeightSource):
    """A model's weights, in which some rows of the embedding and the head start anew."""

    def __init__(
        self,
        base: WeightSource,
        architecture: Architecture,
        new: Sequence[int],
        if_untrained: Mapping[int, int | None],
    ) -> None:
        """The `new` rows, and any that `base` lacks, start anew; so does one in `if_untrained` that is.

        Each starts as the row of the token that `if_untrained` gives for it, or else from its table's mean.
        """
        self.architecture = architecture
        self.dtype = base.dtype
        self.is_remote = base.is_remote
        self._base = base
        self._new = new
        self._stored = base.architecture.config.vocab
        self._like = if_untrained
        self._old = [token for token in if_untrained if token < self._stored and token not in new]
        self._starts = cache(self._find_starts)

    def tensor(self, name: str, index: Index, part: tuple[slice, ...] = ()) -> np.ndarray:
        if name.removesuffix("_bias") not in TABLES:
            return self._base.tensor(name, index, part)
        rows = (part or (slice(None),))[0]
        rest = part[1:]
        mean, starts = self._starts(name)
        ids = range(self.architecture.config.vocab)[rows]
        table = np.full((len(ids), *mean[rest].shape), mean[rest], self.dtype)
        if kept := range(ids.start, min(ids.stop, self._stored)):
            table[: len(kept)] = self._base.tensor(name, index, (slice(kept.start, kept.stop), *rest))
        for token in filter(ids.__contains__, starts):
            table[ids.index(token)] = starts[token][rest]
        return table

    def stack(self, name: str, mesh: Mesh, dtype: str) -> jax.Array:
        is_table = name.removesuffix("_bias") in TABLES
        return super().stack(name, mesh, dtype) if is_table else self._base.stack(name, mesh, dtype)

    def carried(self) -> Tensors:
        return self._base.carried()

    def _find_starts(self, name: str) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        """Return the table's mean, and the rows that start anew."""
        total = sum(rows.sum(0, np.float64) for _, rows in _chunks(self._base, name))
        mean = np.asarray(total / self._stored)
        untrained = _untrained_in(self._base, name, self._old) if name in TABLES else []
        starts = {}
        for token in (*self._new, *untrained):
            like = self._like.get(token)
            starts[token] = mean if like is None else _row(self._base, name, like)
        return mean, starts


def untrained_rows(weights: WeightSource, ids: Sequence[int]) -> list[int]:
    """Those of `ids` that are untrained in the embedding or in the head."""
    tables = TABLES & weights.architecture.weights.keys()
    return sorted({token for name in tables for token in _untrained_in(weights, name, ids)})


def is_untrained_in_head(weights: WeightSource, token: int) -> bool:
    config = weights.architecture.config
    table = "embedding" if config.tied_head else "head"
    return token >= config.vocab or bool(_untrained_in(weights, table, [token]))


def _untrained_in(weights: WeightSource, name: str, ids: Sequence[int]) -> list[int]:
    """Those of `ids` whose row is all but zero, or all but equal to those of several other tokens.

    Tokens that pretraining never saw all get the same gradients and decay, so their rows end up together.
    """
    if not ids:
        return []
    own = np.stack([_row(weights, name, token) for token in ids])
    own_squares = np.square(own).sum(1)
    squares = []
    distances = []
    for span, rows in _chunks(weights, name):
        squares.append(np.einsum("vd,vd->v", rows, rows))
        distances.append((squares[-1][:, None] - 2 * rows @ own.T + own_squares)[~np.isin(span, ids)])
    near = _UNTRAINED_DISTANCE**2 * np.median(np.concatenate(squares))
    # One neighbour is not enough: a marker may have started as a copy of EOS.
    untrained = (own_squares < near) | ((np.concatenate(distances) < near).sum(0) > 1)
    return [token for token, flag in zip(ids, untrained, strict=True) if flag]


def _row(weights: WeightSource, name: str, token: int) -> np.ndarray:
    return weights.tensor(name, (), (slice(token, token + 1),))[0].astype(np.float32)


def _chunks(weights: WeightSource, name: str) -> Iterator[tuple[range, np.ndarray]]:
    config = weights.architecture.config
    size = max(1, _CHUNK_VALUES // config.width)
    for start in range(0, config.vocab, size):
        span = range(start, min(start + size, config.vocab))
        yield span, weights.tensor(name, (), (slice(span.start, span.stop),)).astype(np.float32)
