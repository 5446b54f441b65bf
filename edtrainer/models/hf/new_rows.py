"""Embedding rows for new tokens, and how to tell a row that was never trained."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import jax
import numpy as np
from jax.sharding import Mesh

from edtrainer.models.families import Architecture
from edtrainer.models.hf.loading import Index, Tensors, WeightSource
from edtrainer.models.tuning.tuning import TABLES

_CHUNK_VALUES = 2**26
# As a share of the median row's length. SmolLM2-135M's <|im_end|> has 0.015, and 0.14 in its Instruct.
_UNTRAINED_DISTANCE = 0.05


class NewRows(WeightSource):
    """A model's weights, in which some rows of the embedding and the head start from their table's mean."""

    def __init__(
        self, base: WeightSource, architecture: Architecture, new: Sequence[int], named: Sequence[int]
    ) -> None:
        """Those rows are the `new` ones, any that `base` lacks, and the untrained ones among `named`."""
        self.architecture, self.dtype = architecture, base.dtype
        self._base, self._new, self._named = base, new, named
        self._stored = base.architecture.config.vocab

    def tensor(self, name: str, index: Index, part: tuple[slice, ...] = ()) -> np.ndarray:
        if name not in self._means:
            return self._base.tensor(name, index, part)
        rows, *rest = part or (slice(None),)
        ids = range(self.architecture.config.vocab)[rows]
        mean = self._means[name][tuple(rest)]
        table = np.tile(mean.astype(self.dtype), (len(ids), *[1] * mean.ndim))
        if kept := range(ids.start, min(ids.stop, self._stored)):
            table[: len(kept)] = self._base.tensor(name, index, (slice(kept.start, kept.stop), *rest))
        table[np.isin(ids, self._from_mean)] = mean
        return table

    def stack(self, name: str, mesh: Mesh, dtype: str) -> jax.Array:
        return (
            super().stack(name, mesh, dtype) if name in self._means else self._base.stack(name, mesh, dtype)
        )

    def carried(self) -> Tensors:
        return self._base.carried()

    @cached_property
    def _means(self) -> dict[str, np.ndarray]:
        names = [name for name in self.architecture.weights if name.removesuffix("_bias") in TABLES]
        return {
            name: np.asarray(sum(rows.sum(0, np.float64) for _, rows in _chunks(self._base, name)))
            / self._stored
            for name in names
        }

    @cached_property
    def _from_mean(self) -> list[int]:
        old = [token for token in self._named if token < self._stored and token not in self._new]
        return [*self._new, *untrained_rows(self._base, old)]


def untrained_rows(weights: WeightSource, ids: Sequence[int]) -> list[int]:
    """Those of `ids` whose row is all but zero, or all but equal to that of a token outside `ids`.

    Tokens that pretraining never saw all get the same gradients and decay, so their rows end up together.
    """
    untrained = np.zeros(len(ids), bool)
    for name in TABLES & weights.architecture.weights.keys() if ids else ():
        own = np.concatenate([weights.tensor(name, (), (slice(at, at + 1),)) for at in ids]).astype(
            np.float32
        )
        nearest = own_squares = np.square(own).sum(1)
        squares = []
        for span, rows in _chunks(weights, name):
            squares.append(np.einsum("vd,vd->v", rows, rows))
            distances = squares[-1][:, None] - 2 * rows @ own.T + own_squares
            nearest = np.minimum(nearest, distances[~np.isin(span, ids)].min(0, initial=np.inf))
        untrained |= nearest < _UNTRAINED_DISTANCE**2 * np.median(np.concatenate(squares))
    return [token for token, flag in zip(ids, untrained, strict=True) if flag]


def _chunks(weights: WeightSource, name: str) -> Iterator[tuple[range, np.ndarray]]:
    config = weights.architecture.config
    size = max(1, _CHUNK_VALUES // config.width)
    for start in range(0, config.vocab, size):
        span = range(start, min(start + size, config.vocab))
        yield span, weights.tensor(name, (), (slice(span.start, span.stop),)).astype(np.float32)
