"""This host's part of each batch, from the loader to the devices."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.sharding import Mesh

from edtrainer.data.prepared import Factory, Prepared
from edtrainer.engine.feed import Cursor, Feed
from edtrainer.loader.client import Loader, merge_cursors
from edtrainer.sharding.hosts import own_blocks, own_rows
from edtrainer.sharding.rules import by_batch


class HostBatches:
    """One stream for each stretch of rows that this host's devices hold, joined."""

    def __init__(self, loader: Loader, data: Prepared, mesh: Mesh, batch_size: int, **order: Any) -> None:
        self._sharding, rows = by_batch(mesh), batch_size
        # A user's pipeline shards its data by an index and a count, so its parts must be of one size.
        stretches = own_blocks if isinstance(data.recipe, Factory) else own_rows
        self._streams = [
            loader.stream(data, batch_size=rows, host_rows=stretch, **order)
            for stretch in stretches(self._sharding, rows)
        ]

    def __iter__(self) -> Iterator[tuple[dict[str, np.ndarray], Cursor]]:
        # Not strict: closing ends the streams one after the other.
        for parts in zip(*self._streams, strict=False):
            batches, cursors = zip(*parts, strict=True)
            joined = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
            yield joined, merge_cursors(cursors)

    def ready(self) -> int:
        return min(stream.ready for stream in self._streams)

    def close(self) -> None:
        for stream in self._streams:
            stream.close()

    def feed(self) -> Feed:
        return Feed(self, self._sharding)
