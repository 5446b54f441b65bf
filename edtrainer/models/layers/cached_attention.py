"""Attention over a KV cache, for decoding. The cache is a ring, which a sliding window keeps short."""

from functools import partial

import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from edtrainer.kernels.matmul import einsum
from edtrainer.kernels.sinks import with_sinks
from edtrainer.kernels.softcap import capped
from edtrainer.models.layers.interface import Cursor, PerToken
from edtrainer.models.layers.linear import Scope
from edtrainer.models.layers.weight import Params, Weight
from edtrainer.sharding.mesh import platform_of
from edtrainer.sharding.rules import compute_spec, on_each_device

Heads = Float[Array, "batch seq heads head_dim"]

_MASKED = -1e30  # Finite, so that a block with no visible key gives no NaN.
_AXES = ("batch", "heads", "slots", None)


def longest_step(platform: str) -> int:
    """Return the most tokens of a row that go in at a time. A CPU gains nothing from more."""
    return 64 if platform == "cpu" else 512


def describe_cache(
    batch: int, heads: int, slots: int, size: int, window: int | None, dtype: str, platform: str
) -> Weight:
    # To write one bfloat16 slot, XLA's CPU backend would convert the whole stack to float32 and back.
    dtype = "uint16" if dtype == "bfloat16" and platform == "cpu" else dtype
    slots = min(slots, _ring(window, platform)) if window else slots
    # With only one block, XLA's CPU backend copies the cache in each layer.
    slots += -slots % (2 * _block(platform))
    return Weight((batch, heads, slots, size), _AXES, "cache", dtype=dtype)


def attend_cached(
    scope: Scope,
    cache: Params,
    at: Cursor,
    query: Heads,
    new: dict[str, Heads],
    window: int | None = None,
    sinks: Float[Array, " heads"] | None = None,
) -> tuple[Heads, Params]:
    """Write `new` to its stacks, and attend. In order of name, `cache` has keys first and values last."""
    mesh, shape, seq = scope.mesh, cache[min(cache)].shape, query.shape[1]
    is_ring = window is not None and shape[3] >= _ring(window, platform_of(mesh))
    if window and is_ring and window + seq - 1 > shape[3]:
        raise ValueError(f"{seq} tokens at once would overwrite the window. Keep to `longest_step`.")
    kernel = partial(_on_device, scope.config.attention_softcap, is_ring, _block(platform_of(mesh)))
    if mesh.size > 1:
        stacks = compute_spec(("layers", *_AXES), shape, mesh.shape)
        # Queries that all share one key head are divided even so.
        by_head = compute_spec(("heads",), query.shape[2:3], mesh.shape)[0] if shape[2] == 1 else stacks[2]
        queries, keys = (PartitionSpec(stacks[1], None, heads) for heads in (by_head, stacks[2]))
        whole, per_token = PartitionSpec(), PartitionSpec(stacks[1])
        in_specs = stacks, whole, whole, per_token, queries, keys, PartitionSpec(by_head)
        kernel = on_each_device(kernel, mesh, in_specs, (queries, stacks))  # type: ignore[assignment]
    # Padding sees only itself.
    first = at.slot + jnp.arange(seq) - jnp.clip(at.positions, 0, (window or shape[3]) - 1)
    return kernel(cache, at.layer, at.slot, first, query, new, sinks)


def _block(platform: str) -> int:
    """Return how many slots are read at a time. A CPU copies them first, so it wants few to spare."""
    return 32 if platform == "cpu" else 128


def _ring(window: int, platform: str) -> int:
    """The first token of a step must still find its window once the last one is written."""
    return window + longest_step(platform) - 1


def _written(stack: Array, new: Heads, layer: Array, slot: Array, is_ring: bool) -> Array:
    new, length, seq = new.swapaxes(1, 2).view(stack.dtype), stack.shape[3], new.shape[1]
    if is_ring and seq > 1:
        # They may wrap round, so the whole ring is rewritten.
        padded = jnp.pad(new, ((0, 0), (0, 0), (0, length - seq), (0, 0)))
        is_new = (jnp.arange(length)[:, None] - slot) % length < seq
        new, slot = jnp.where(is_new, jnp.roll(padded, slot, axis=2), stack[layer]), jnp.zeros_like(slot)
    return lax.dynamic_update_slice(stack, new[None], (layer, 0, 0, slot % length, 0))


def _on_device(
    softcap: float | None,
    is_ring: bool,
    size: int,
    cache: Params,
    layer: Array,
    slot: Array,
    first: PerToken,
    query: Heads,
    new: dict[str, Heads],
    sinks: Array | None,
) -> tuple[Heads, Params]:
    """Attend from each token's `first` slot up to its own."""
    cache = cache | {name: _written(cache[name], heads, layer, slot, is_ring) for name, heads in new.items()}
    (_, batch, kv_heads, length, head_dim), seq = cache[min(cache)].shape, query.shape[1]
    grouped = query.reshape(batch, seq, kv_heads, -1, head_dim).transpose(0, 2, 3, 1, 4)
    own = slot + jnp.arange(seq)[:, None]

    def visit(block: Array, carry: tuple) -> tuple:
        out, peak, total = carry
        corner, shape = (layer, 0, 0, block * size % length, 0), (1, batch, kv_heads, size, head_dim)
        keys, values = (
            lax.dynamic_slice(cache[name], corner, shape)[0].view(query.dtype)
            for name in (min(cache), max(cache))
        )
        slots = block * size + jnp.arange(size)
        visible = (slots >= first[:, None, None, :, None]) & (slots <= own)
        scores = jnp.where(visible, capped(einsum("bkgqd,bksd->bkgqs", grouped, keys), softcap), _MASKED)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        out = out * fade + einsum("bkgqs,bksd->bkgqd", weights.astype(values.dtype), values)
        return out, new_peak, total * fade + weights.sum(-1, keepdims=True)

    zeros = jnp.zeros((*grouped.shape[:-1], 1), jnp.float32)
    start = jnp.zeros(grouped.shape, jnp.float32), zeros + _MASKED, zeros
    # Blocks that no token sees are not read.
    out, peak, total = lax.fori_loop(first.min() // size, (slot + seq - 1) // size + 1, visit, start)
    sinks = None if sinks is None else sinks.reshape(kv_heads, -1, 1)
    out, _ = with_sinks(out / total, (peak + jnp.log(total))[..., 0], sinks)
    return out.astype(query.dtype).transpose(0, 3, 1, 2, 4).reshape(query.shape), cache
