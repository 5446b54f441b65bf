"""Continue a batch of prompts, a token at a time."""

import collections
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import NamedSharding

from edtrainer.inference.sampling import Sampling, pick
from edtrainer.models.decoder import Decoder
from edtrainer.models.kv_cache import advance, empty_cache
from edtrainer.models.layers.cached_attention import longest_step
from edtrainer.models.weights import Params
from edtrainer.sharding.mesh import platform_of
from edtrainer.sharding.rules import compute_spec

_LEAST_CHUNK = 16


def prefill_chunk(longest: int, platform: str) -> int:
    """Return how many tokens of each prompt are prefilled at a time."""
    return min(max(1 << (longest - 1).bit_length(), _LEAST_CHUNK), longest_step(platform))


def slots_needed(longest: int, new_tokens: int, platform: str) -> int:
    return longest + -longest % prefill_chunk(longest, platform) + new_tokens - 1


def random_keys(seed: int, prompts: Sequence[Sequence[int]]) -> np.ndarray:
    """Derive each prompt's random key from its tokens, not its place. Each copy of a prompt gets its own."""
    copies: collections.Counter[bytes] = collections.Counter()
    digests = []
    for prompt in prompts:
        tokens = np.array(prompt, "<i4").tobytes()
        digests.append(hashlib.sha256(f"{seed} {copies[tokens]} ".encode() + tokens).digest()[:8])
        copies[tokens] += 1
    return np.frombuffer(b"".join(digests), "<u4").reshape(-1, 2)


@dataclass(frozen=True)
class Sampler:
    """Decodes batches of one shape with a KV cache, so it compiles twice: for prefill, and for a token."""

    decoder: Decoder
    sampling: Sampling
    # The ids that may be chosen. An embedding often has more rows than its tokenizer has tokens.
    vocab: int
    batch_size: int
    longest_prompt: int
    new_tokens: int

    def tokens(
        self, params: Params, prompts: Sequence[Sequence[int]], keys: np.ndarray
    ) -> Iterator[list[int]]:
        """Yield the next token of every prompt, `new_tokens` times. All hosts must take as many."""
        decoder, platform = self.decoder, platform_of(self.decoder.mesh)
        chunk, longest = prefill_chunk(self.longest_prompt, platform), max(map(len, prompts))
        end = longest + -longest % chunk
        padded = np.zeros((self.batch_size, end), np.int32)
        starts = np.full(self.batch_size, end - 1, np.int32)
        for row, prompt in enumerate(prompts):
            starts[row] = end - len(prompt)
            padded[row, starts[row] :] = prompt
        keys, seen = np.pad(keys, ((0, self.batch_size - len(prompts)), (0, 0))), self._seen(prompts)
        cache = empty_cache(
            decoder, self.batch_size, slots_needed(self.longest_prompt, self.new_tokens, platform)
        )
        for slot in range(0, end, chunk):
            logits, cache = advance(decoder, params, cache, padded[:, slot : slot + chunk], slot, starts)
        for count in range(self.new_tokens):
            tokens, seen = pick(self.sampling, decoder.mesh, self.vocab, logits, seen, keys, count)
            # The devices work on the next token while the host reads this one.
            if count + 1 < self.new_tokens:
                logits, cache = advance(decoder, params, cache, tokens, end + count, starts)
            yield np.asarray(tokens)[: len(prompts), 0].tolist()

    def _seen(self, prompts: Sequence[Sequence[int]]) -> jax.Array | None:
        if self.sampling.repetition_penalty == 1:
            return None
        seen, mesh = np.zeros((self.batch_size, self.vocab), bool), self.decoder.mesh
        for row, prompt in enumerate(prompts):
            seen[row, prompt] = True
        sharding = NamedSharding(mesh, compute_spec(("batch", None), seen.shape, mesh.shape))
        return jax.make_array_from_callback(seen.shape, sharding, seen.__getitem__)
