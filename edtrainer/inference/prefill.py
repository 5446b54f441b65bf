"""Read waiting prompts into caches, ahead of the rows that will answer them.

A prompt goes on from the longest cache that it starts with: that of a start which it shares with its
neighbours, such as a system prompt, or that of an earlier turn. Copies in a row are read once.
"""

import collections
import itertools
from collections.abc import Sequence

import numpy as np

from edtrainer.inference.image_features import ImageFeatures
from edtrainer.inference.prefill_chunks import prefill_chunks
from edtrainer.inference.requests import TokenRequest, common_length
from edtrainer.inference.rows import Cached, CacheRows, SavedSequences, Tokens
from edtrainer.models.decoder import Decoder
from edtrainer.models.kv_cache import Advance
from edtrainer.planning.generation import WORTH_A_PROGRAM, Generation, PrefillShape
from edtrainer.sharding.mesh import batch_shards, platform_of

# A shared start is looked for in at least so many of the next prompts, and in so many of the last.
_UPCOMING, _RECENT = 64, 16
_SHORTEST_START = 16


class Prefiller:
    def __init__(
        self,
        decoder: Decoder,
        advance: Advance,
        sizes: Generation,
        is_thrifty: bool,
        images: ImageFeatures | None = None,
    ) -> None:
        """Unless it `is_thrifty`, it compiles no further program to compute fewer tokens."""
        mesh = decoder.mesh
        self._decoder = decoder
        self._advance = advance
        self._images = images
        self._platform = platform_of(mesh)
        self._shards = batch_shards(mesh.shape)
        self._is_thrifty = is_thrifty
        self._lookahead = max(_UPCOMING, sizes.rows(mesh.shape))
        self._wide = sizes.prefill(mesh.shape, self._platform)
        self._narrow = sizes.narrow_prefill(mesh.shape, self._platform)
        self._pools: dict[PrefillShape, CacheRows] = {}
        starts = sizes.saved_starts(mesh.shape, self._platform)
        self._starts = SavedSequences(decoder, starts, sizes.longest_prompt)
        self.paused = SavedSequences(decoder, sizes.kept_rows(mesh.shape), sizes.longest_prompt)
        self._waiting = collections.OrderedDict[TokenRequest, Tokens]()
        self._ready = collections.OrderedDict[TokenRequest, Cached]()
        self._recent = collections.deque[Tokens](maxlen=_RECENT)

    def __len__(self) -> int:
        return len(self._waiting) + len(self._ready)

    def __contains__(self, request: TokenRequest) -> bool:
        return request in self._waiting or request in self._ready

    def add(self, request: TokenRequest) -> None:
        self._waiting[request] = tuple(request.prompt)

    def remove(self, request: TokenRequest) -> None:
        self._waiting.pop(request, None)
        self._ready.pop(request, None)

    def take(self, most: int) -> list[tuple[TokenRequest, Cached]]:
        """Return some of the next requests, in order. Their caches last until the next call."""
        if not self._ready:
            self._prefill_next()
        return [self._ready.popitem(last=False) for _ in range(min(most, len(self._ready)))]

    def forget(self) -> None:
        """Drop every cache. The prompts that were ready wait again."""
        again = [(request, tuple(request.prompt)) for request in self._ready]
        self._waiting = collections.OrderedDict([*again, *self._waiting.items()])
        for each in self._ready, self._pools, self._starts, self.paused:
            each.clear()

    def _prefill_next(self) -> None:
        copies = itertools.groupby(self._waiting, self._waiting.__getitem__)
        groups = [(prompt, list(group)) for prompt, group in itertools.islice(copies, self._lookahead)]
        upcoming = [prompt for prompt, _ in groups]
        prompts = upcoming[: self._wide.rows]
        if self._is_thrifty:
            self._save_shared_starts(prompts, [*self._recent, *upcoming])
        known = list(map(self._known, prompts))
        shape = self._shape_for([len(prompt) - length for prompt, length in zip(prompts, known, strict=True)])
        prefilled = self._prefill(shape, prompts[: shape.rows])
        for (prompt, requests), length, cached in zip(groups, known, prefilled, strict=False):
            self._recent.append(prompt)
            earlier_turns = prompt[: self.paused.longest_start(prompt)]
            for request in requests:
                self.paused.let_go(earlier_turns)
                del self._waiting[request]
                request.cached_tokens = length
                self._ready[request] = cached

    def _save_shared_starts(self, prompts: Sequence[Tokens], neighbours: Sequence[Tokens]) -> None:
        """Prefill the starts that these prompts share, but no more of them than can be kept."""
        room = self._starts.count
        for prompt in prompts:
            while room and (length := self._best_start(prompt, neighbours)):
                start = prompt[:length]
                [cached] = self._prefill(self._narrow or self._wide, [start])
                self._starts.save(start, cached)
                room -= 1

    def _best_start(self, prompt: Tokens, neighbours: Sequence[Tokens]) -> int:
        """Return the length of the start whose cache would save the most, or 0 if none is worth it."""
        known = self._known(prompt)
        least = known + _SHORTEST_START
        if len(prompt) < least:
            return 0
        alike = (other for other in neighbours if other[known:least] == prompt[known:least])
        # The first of these is the prompt itself.
        lengths = sorted((common_length(prompt, other) for other in alike), reverse=True)
        savings = [
            ((length - known) * (others // self._shards), length)
            for others, length in enumerate(lengths)
            if length >= least
        ]
        saved, length = max(savings)
        return length if saved >= WORTH_A_PROGRAM[self._platform] else 0

    def _known(self, prompt: Tokens) -> int:
        return max(self._starts.longest_start(prompt), self.paused.longest_start(prompt))

    def _shape_for(self, lengths: Sequence[int]) -> PrefillShape:
        """Choose the narrow shape for prompts that would leave most of the wide one to padding."""
        if not (self._narrow and self._is_thrifty):
            return self._wide
        wide, narrow = (
            each.cost(lengths, self._shards, self._platform) for each in (self._wide, self._narrow)
        )
        return self._narrow if wide - narrow >= WORTH_A_PROGRAM[self._platform] else self._wide

    def _prefill(self, shape: PrefillShape, prompts: Sequence[Tokens]) -> list[Cached]:
        """Read each prompt into a row. What is known of it ends at the pool's slot, and the rest follows.

        Where images that must go in whole overlap, only the first of the prompts are read.
        """
        if shape not in self._pools:
            self._pools[shape] = CacheRows(self._decoder, shape.rows, shape.slots)
        pool = self._pools[shape]
        known = {row: start for row, prompt in enumerate(prompts) if (start := self._saved_start(prompt))}
        tokens = np.zeros((shape.rows, shape.slots), np.int32)
        starts, ends = np.full((2, shape.rows), pool.slot, np.int32)
        for row, prompt in enumerate(prompts):
            skipped = known[row].length if row in known else 0
            tokens[row, : len(prompt) - skipped] = prompt[skipped:]
            starts[row] -= skipped
            ends[row] += len(prompt) - skipped
        rests = [prompt[pool.slot - starts[row] :] for row, prompt in enumerate(prompts)]
        chunks = prefill_chunks(tokens, rests, shape.chunk, self._images)
        if chunks is None:
            return self._prefill(shape, prompts[: len(prompts) // 2])
        pool.forget_states()
        pool.take(known)
        rows = np.arange(shape.rows, dtype=np.int32)
        for first, end, chunk, images in chunks:
            slot, last = pool.slot + first, pool.slot + end
            logits, pool.cache = self._advance(
                pool.cache, chunk, slot, starts, np.minimum(ends, last) if images else ends, None, images
            )
            if (ends_here := (ends > slot) & (ends <= last)).any():
                pool.take_logits(logits, np.where(ends_here, rows, np.int32(-1)))
        return [Cached(pool, row, int(ends[row]), len(prompt)) for row, prompt in enumerate(prompts)]

    def _saved_start(self, prompt: Tokens) -> Cached | None:
        shared = self._starts.longest_start(prompt)
        earlier_turns = self.paused.longest_start(prompt)
        if earlier_turns > shared:
            return self.paused.use(prompt[:earlier_turns])
        return self._starts.use(prompt[:shared]) if shared else None
