"""Attention in plain JAX for any platform, with memory linear in length.

All rows are laid end to end and cut into blocks. A block of queries visits only the blocks of keys that
it can see, so the work follows the examples' lengths and not the row's.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from edtrainer.kernels.masks import Lookahead, Mask, Packing, Tree, is_visible
from edtrainer.kernels.sinks import for_each_token, sink_gradient, with_sinks
from edtrainer.kernels.softcap import capped, through_cap

# Remat presets keep the tensors of this name, so that the backward pass need not run the forward kernel.
RESIDUALS = "attention_residuals"
_HIDDEN = -1e30  # Finite, so that a block with no visible key gives no NaN.

Queries = Float[Array, "blocks kv_heads group*block head_dim"]
Keys = Float[Array, "blocks kv_heads block head_dim"]

_einsum = partial(jnp.einsum, preferred_element_type=jnp.float32)


class _Blocks(NamedTuple):
    """The mask, cut into blocks. Packed documents need only `first`."""

    first: Int[Array, "blocks block"]
    ends: Int[Array, "blocks block"] | None = None
    touched: Bool[Array, "blocks blocks"] | None = None
    last: Int[Array, "blocks block"] | None = None


def blockwise_attention(
    query: Float[Array, "batch seq heads head_dim"],
    key: Float[Array, "batch seq kv_heads head_dim"],
    value: Float[Array, "batch seq kv_heads value_dim"],
    packing: Packing | Lookahead,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Float[Array, " heads"] | None = None,
    block: int | None = None,
) -> Float[Array, "batch seq heads value_dim"]:
    rows, length, heads, _ = query.shape
    kv_heads = key.shape[2]
    tokens = rows * length
    packing, last = packing if isinstance(packing, Lookahead) else (packing, None)
    block = min(block or _block_size(packing, length), length)
    padding = -tokens % block

    def to_blocks(array: Array) -> Array:
        size = array.shape[-1]
        array = jnp.pad(array.reshape(tokens, -1), ((0, padding), (0, 0)))
        array = array.reshape(-1, block, kv_heads, array.shape[1] // (kv_heads * size), size)
        return array.transpose(0, 2, 3, 1, 4).reshape(len(array), kv_heads, -1, size)

    mask = _in_blocks(Mask.of(packing, window).joined(rows), block)
    if last is not None:
        mask = _looking_ahead(mask, (last + length * jnp.arange(rows)[:, None]).ravel())
    if (sinks := for_each_token(sinks, query)) is not None:
        sinks = to_blocks(sinks[..., None])[..., 0]
    out = _attend(to_blocks(query), to_blocks(key), to_blocks(value), mask, sinks, softcap)
    out = out.reshape(len(out), heads, block, -1).swapaxes(1, 2)
    return out.reshape(tokens + padding, -1)[:tokens].reshape(rows, length, heads, -1)


def _block_size(packing: Packing, length: int) -> int:
    """Smaller blocks skip more around short examples and branches. Larger ones keep more cores busy."""
    if isinstance(packing, Tree):
        return 64
    return 128 if length < 2048 else 256


def _in_blocks(mask: Mask, block: int) -> _Blocks:
    """Cut the mask of a single row. The tokens that fill its last block see only themselves."""
    tokens = mask.first.size
    padding = jnp.arange(tokens, tokens + -tokens % block)[None]
    first = jnp.concatenate([mask.first, padding], 1)
    if mask.ends is None:
        return _Blocks(first.reshape(-1, block))
    ends = jnp.concatenate([mask.ends, padding + 1], 1)
    touched = Mask(first, ends).touched_blocks(block, block)[0]
    return _Blocks(first.reshape(-1, block), ends.reshape(-1, block), touched)


def _looking_ahead(mask: _Blocks, last: Int[Array, " tokens"]) -> _Blocks:
    count, block = mask.first.shape
    last = jnp.concatenate([last, jnp.arange(last.size, mask.first.size)]).reshape(count, block)
    if mask.touched is None:
        return mask._replace(last=last)
    blocks = jnp.arange(count)
    ahead = (blocks > blocks[:, None]) & (blocks <= last.max(1, keepdims=True) // block)
    return mask._replace(touched=mask.touched | ahead, last=last)


def _over_keys(mask: _Blocks, query_block: Array, visit: Callable, start: tuple) -> tuple:
    """Fold `visit(key block, masking function, carry)` over the blocks that a block of queries touches."""
    first = mask.first[query_block]
    block = len(first)
    queries = query_block * block + jnp.arange(block)
    last = None if mask.last is None else mask.last[query_block][:, None]

    def visit_masked(key_block: Array, carry: tuple) -> tuple:
        ends = None if mask.ends is None else mask.ends[key_block]
        visible = is_visible(
            queries[:, None], key_block * block + jnp.arange(block), first[:, None], ends, last
        )

        def masked(scores: Array) -> Array:
            return jnp.where(jnp.tile(visible, (scores.shape[1] // block, 1)), scores, _HIDDEN)

        return visit(key_block, masked, carry)

    if mask.touched is None:
        last_block = query_block if last is None else last.max() // block
        return lax.fori_loop(first[0] // block, last_block + 1, visit_masked, start)
    touched = mask.touched[query_block]
    order = jnp.argsort(~touched)
    return lax.fori_loop(0, touched.sum(), lambda step, carry: visit_masked(order[step], carry), start)


def _forward(
    queries: Queries, keys: Keys, values: Keys, mask: _Blocks, sinks: Array | None, softcap: float | None
) -> tuple[Queries, tuple]:
    def one_block(inputs: tuple) -> tuple[Array, Array]:
        index, query = inputs

        def visit(key_block: Array, masked: Callable, carry: tuple) -> tuple:
            out, peak, total = carry
            scores = masked(capped(_einsum("kqd,ksd->kqs", query, keys[key_block]), softcap))
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            out = out * fade + _einsum("kqs,ksd->kqd", weights.astype(values.dtype), values[key_block])
            return out, new_peak, total * fade + weights.sum(-1, keepdims=True)

        zeros = jnp.zeros((*query.shape[:2], 1), jnp.float32)
        start = jnp.zeros((*query.shape[:2], values.shape[-1]), jnp.float32), zeros + _HIDDEN, zeros
        out, peak, total = _over_keys(mask, index, visit, start)
        return (out / total).astype(query.dtype), (peak + jnp.log(total))[..., 0]

    out, log_total = lax.map(one_block, (jnp.arange(len(queries)), queries))
    out, log_total = checkpoint_name(with_sinks(out, log_total, sinks), RESIDUALS)
    return out, (queries, keys, values, mask, sinks, out, log_total)


def _backward(softcap: float | None, residuals: tuple, d_outs: Queries) -> tuple:
    queries, keys, values, mask, sinks, outs, log_totals = residuals

    def one_block(d_keys_values: tuple, inputs: tuple) -> tuple[tuple, Array]:
        index, query, out, log_total, d_out = inputs
        mean = jnp.sum(out.astype(jnp.float32) * d_out, -1, keepdims=True)
        # The keys' and values' gradients add up transposed, or a CPU would transpose each block of scores.
        query_t, d_out_t = query.mT, d_out.mT

        def visit(key_block: Array, masked: Callable, carry: tuple) -> tuple:
            d_query, d_keys, d_values = carry
            key, value = keys[key_block], values[key_block]
            scores = capped(_einsum("kqd,ksd->kqs", query, key), softcap)
            weights = jnp.exp(masked(scores) - log_total[..., None])
            d_scores = weights * (_einsum("kqd,ksd->kqs", d_out, value) - mean)
            d_scores = through_cap(d_scores, scores, softcap).astype(query.dtype)
            return (
                d_query + _einsum("kqs,ksd->kqd", d_scores, key),
                _add_at(d_keys, key_block, _einsum("kdq,kqs->kds", query_t, d_scores)),
                _add_at(d_values, key_block, _einsum("kdq,kqs->kds", d_out_t, weights.astype(query.dtype))),
            )

        start = jnp.zeros(query.shape, jnp.float32), *d_keys_values
        d_query, d_keys, d_values = _over_keys(mask, index, visit, start)
        return (d_keys, d_values), d_query.astype(query.dtype)

    zeros = jnp.zeros(keys.mT.shape, jnp.float32), jnp.zeros(values.mT.shape, jnp.float32)
    inputs = jnp.arange(len(queries)), queries, outs, log_totals, d_outs
    (d_keys, d_values), d_queries = lax.scan(one_block, zeros, inputs)
    d_sinks = sink_gradient(outs, d_outs, log_totals, sinks)
    return d_queries, d_keys.mT.astype(keys.dtype), d_values.mT.astype(values.dtype), None, d_sinks


def _add_at(blocks: Array, index: Array, addend: Array) -> Array:
    return lax.dynamic_update_index_in_dim(blocks, blocks[index] + addend, index, 0)


@partial(jax.custom_vjp, nondiff_argnums=(5,))
def _attend(
    queries: Queries, keys: Keys, values: Keys, mask: _Blocks, sinks: Array | None, softcap: float | None
) -> Queries:
    return _forward(queries, keys, values, mask, sinks, softcap)[0]


_attend.defvjp(_forward, _backward)
