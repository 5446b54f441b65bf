"""Sequences on the devices, each with its cache and the logits of its next token."""

import collections
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Int

from edtrainer.inference.sampling import Logits
from edtrainer.models.cache_rows import RowSources, copy_rows, ring_lengths
from edtrainer.models.decoder import Decoder
from edtrainer.models.kv_cache import empty_cache
from edtrainer.sharding.rules import compute_spec, constrain

Tokens = tuple[int, ...]


class Cached(NamedTuple):
    """Where a sequence is."""

    rows: "CacheRows"
    row: int
    # The slot after its last token.
    end: int
    length: int


class CacheRows:
    """A cache of fixed shape. A sequence that is copied in ends just before `slot`."""

    def __init__(self, decoder: Decoder, count: int, slots: int) -> None:
        mesh = decoder.mesh
        shape = count, decoder.config.vocab
        by_row = NamedSharding(mesh, compute_spec(("batch", None), shape, mesh.shape))
        self.count = count
        self.cache = empty_cache(decoder, count, slots)
        self.logits = jnp.zeros(shape, jnp.float32, device=by_row)
        # Far enough on that no sequence starts at a negative slot.
        self.slot = slots
        self.rings = ring_lengths(decoder, self.cache)
        self._decoder = decoder

    def at(self, row: int, length: int) -> Cached:
        return Cached(self, row, self.slot, length)

    def take(self, sequences: Mapping[int, Cached]) -> None:
        """Copy sequences from other caches into these rows."""
        for other in dict.fromkeys(each.rows for each in sequences.values()):
            table = np.full((3, self.count), -1, np.int32)
            for row, each in sequences.items():
                if each.rows is other:
                    table[:, row] = each.row, each.end, each.length
            self.cache = copy_rows(self._decoder, self.cache, self.slot, other.cache, RowSources(*table))
            self.take_logits(other.logits, table[0])

    def take_logits(self, logits: Logits, sources: Int[np.ndarray, " batch"]) -> None:
        """Give each row whose entry in `sources` is not negative that row of `logits`."""
        self.logits = _replaced(self._decoder.mesh, self.logits, logits, sources)

    def forget_states(self) -> None:
        """Make every row an empty sequence. What is left in a ring is never read."""
        for name, stack in self.cache.items():
            if name not in self.rings:
                self.cache[name] = jnp.zeros(stack.shape, stack.dtype, device=stack.sharding)


class SavedSequences:
    """Sequences whose caches are kept, for prompts that start with them. The least recently used go first."""

    def __init__(self, decoder: Decoder, count: int, slots: int) -> None:
        self.count = count
        self._allocate = partial(CacheRows, decoder, count, slots)
        self._rows: CacheRows | None = None
        self._saved = collections.OrderedDict[Tokens, Cached]()
        # How many requests may still go on from each. Those of a group often write the same tokens.
        self._holders = collections.Counter[Tokens]()

    def save(self, tokens: Tokens, source: Cached) -> None:
        self._holders[tokens] += 1
        self._saved.pop(tokens, None)
        if len(self._saved) == self.count:
            del self._holders[self._saved.popitem(last=False)[0]]
        row = min(set(range(self.count)) - {each.row for each in self._saved.values()})
        self._rows = self._rows or self._allocate()
        self._rows.take({row: source})
        self._saved[tokens] = self._rows.at(row, len(tokens))

    def longest_start(self, prompt: Tokens) -> int:
        """Return the length of the longest sequence here that `prompt` starts with, or 0."""
        return max((len(tokens) for tokens in self._saved if prompt[: len(tokens)] == tokens), default=0)

    def use(self, tokens: Tokens) -> Cached:
        self._saved.move_to_end(tokens)
        return self._saved[tokens]

    def let_go(self, tokens: Tokens) -> None:
        """Once all who saved a sequence have let go of it, it is the next to go."""
        if tokens in self._saved:
            self._holders[tokens] = max(self._holders[tokens] - 1, 0)
            if not self._holders[tokens]:
                self._saved.move_to_end(tokens, last=False)

    def drop(self, tokens: Tokens) -> None:
        """Let go of a sequence, and forget it unless another holds it."""
        self.let_go(tokens)
        if not self._holders[tokens]:
            del self._holders[tokens]
            self._saved.pop(tokens, None)

    def clear(self) -> None:
        self._holders.clear()
        self._saved.clear()
        self._rows = None


@partial(jax.jit, static_argnames="mesh")
def _replaced(mesh: Mesh, logits: Logits, others: Logits, sources: Int[Array, " batch"]) -> Logits:
    return constrain(jnp.where(sources[:, None] >= 0, others[sources], logits), mesh, "batch", None)
