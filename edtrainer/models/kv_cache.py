"""Run the decoder a few tokens at a time, over its token mixers' caches (for attention, the KV cache).

Rows are padded on the left, so that all of them write to the same slots of the cache.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Float, Int

from edtrainer.models.config import DecoderConfig
from edtrainer.models.decoder import Decoder
from edtrainer.models.layers.interface import Cursor, TokenMixer
from edtrainer.models.layers.linear import Hidden, Scope
from edtrainer.models.layers.weight import Params, Weight, stack
from edtrainer.models.scan import index_in
from edtrainer.sharding.mesh import platform_of
from edtrainer.sharding.rules import compute_spec, constrain

# Stacked over layers by name, as the weights are.
Cache = Params


def abstract_cache(
    config: DecoderConfig, mesh: Mesh, dtype: str, rows: int, slots: int
) -> dict[str, jax.ShapeDtypeStruct]:
    """Return the shape and sharding of each array in a cache."""
    return {
        name: jax.ShapeDtypeStruct(
            each.shape,
            each.dtype,
            sharding=NamedSharding(mesh, compute_spec(each.axes, each.shape, mesh.shape)),
        )
        for name, each in _describe(config, rows, slots, dtype, platform_of(mesh)).items()
    }


def empty_cache(decoder: Decoder, rows: int, slots: int) -> Cache:
    arrays = abstract_cache(decoder.config, decoder.mesh, decoder.dtype, rows, slots)
    return {name: jnp.zeros(like.shape, like.dtype, device=like.sharding) for name, like in arrays.items()}


@partial(jax.jit, static_argnames="decoder", donate_argnames="cache")
def advance(
    decoder: Decoder,
    params: Params,
    cache: Cache,
    tokens: Int[Array, "batch seq"],
    slot: Int[Array, ""],
    starts: Int[Array, " batch"],
) -> tuple[Float[Array, "batch vocab"], Cache]:
    """Put `tokens` in the cache from `slot` on, and return the logits after the last of them.

    Each row's first token is at its slot in `starts`.
    """
    config, mesh = decoder.config, decoder.mesh
    positions = slot + jnp.arange(tokens.shape[1]) - starts[:, None]
    # Only names, axes and layers are read from these, and none depends on the sizes.
    sizes = 1, 1, decoder.dtype, platform_of(mesh)
    stacks = _describe(config, *sizes)

    def mix(mixer: TokenMixer, scope: Scope, x: Hidden, prepared: Any, cache: Cache) -> tuple[Hidden, Cache]:
        own = {name: cache[name] for name in (*mixer.cache(config, *sizes), *mixer.borrowed)}
        index = index_in(stacks[next(iter(own))].layers, scope.layer) if own else scope.layer
        out, own = mixer.step(scope, x, prepared, own, Cursor(index, slot, positions))
        return out, cache | own

    # Accelerators round float32 matmuls to fewer bits unless told not to.
    with jax.default_matmul_precision("highest" if decoder.dtype == "float32" else None):
        hidden, cache, _ = decoder.run(params, tokens, jnp.maximum(positions, 0), mix, cache, positions >= 0)
        # Sharded as the head is, or the compiler would gather the head and not its far smaller result.
        logits = constrain(decoder.logits(params, hidden[:, -1]), mesh, "batch", "vocab")
    logits = constrain(logits, mesh, "batch", None)
    return logits, {name: constrain(array, mesh, *stacks[name].axes) for name, array in cache.items()}


def _describe(config: DecoderConfig, batch: int, slots: int, dtype: str, platform: str) -> dict[str, Weight]:
    mixers = enumerate(layer.mixer for layer in config.blocks)
    return stack({at: mixer.cache(config, batch, slots, dtype, platform) for at, mixer in mixers})
