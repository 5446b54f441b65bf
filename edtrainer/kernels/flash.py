"""Attention as Pallas kernels compiled by Triton, for the GPUs and types that cuDNN and tokamax leave out.

Like `blockwise`, a block of queries visits only the keys that its documents reach. Grouped queries read
their shared keys in place. The backward pass is two kernels with no atomics, so it is deterministic.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Int

from edtrainer.kernels.blockwise import RESIDUALS, first_visible
from edtrainer.kernels.sinks import for_each_token, sink_gradient, with_sinks
from edtrainer.kernels.softcap import capped, through_cap

Ref = Any
_HIDDEN = -1e30
_LOG2_E = math.log2(math.e)  # Scores are kept in base 2, the exponential that the hardware has.


class Tiling(NamedTuple):
    """Each kernel holds one block of `outer` tokens while it loops over blocks of `inner` tokens."""

    outer: int
    inner: int
    stages: int


# By the bytes in a head: for the kernels that hold queries, and for the one that holds keys and two sums.
# These are the largest that spill no registers and fit the smallest shared memory, 99 KiB.
_TILINGS = {
    128: (Tiling(128, 64, 3), Tiling(128, 32, 3)),
    256: (Tiling(128, 32, 3), Tiling(64, 32, 2)),
    512: (Tiling(32, 32, 2), Tiling(32, 32, 2)),
    1024: (Tiling(16, 16, 2), Tiling(16, 16, 2)),
}


def _tilings(query: Array, value: Array) -> tuple[Tiling, Tiling]:
    head_bytes = pl.next_power_of_2(max(query.shape[-1], value.shape[-1])) * query.dtype.itemsize
    # Exact float32 matmuls run outside the tensor cores, and need more registers.
    is_wide = query.dtype.itemsize == 4
    queries, keys = _TILINGS[min(max(head_bytes, 256 if is_wide else 128), 1024)]
    return keys if is_wide else queries, keys


def flash_attention(
    query: Float[Array, "batch seq heads head_dim"],
    key: Float[Array, "batch seq kv_heads head_dim"],
    value: Float[Array, "batch seq kv_heads value_dim"],
    segments: Int[Array, "batch seq"],
    window: int | None = None,
    softcap: float | None = None,
    sinks: Float[Array, " heads"] | None = None,
    interpret: bool = False,
) -> Float[Array, "batch seq heads value_dim"]:
    _, length, _, size = value.shape
    rows = (0, 0), (0, -length % _tilings(query, value)[0].outer)
    first = first_visible(jnp.pad(segments, rows), window)
    # Triton's tiles are powers of two, of 16 at least.
    query, key, value = (
        jnp.pad(heads, (*rows, (0, 0), (0, max(16, pl.next_power_of_2(heads.shape[-1])) - heads.shape[-1])))
        for heads in (query, key, value)
    )
    out = _attend(query, key, value, first, for_each_token(sinks, query), softcap, interpret)
    return out[:, :length, :, :size]


def _dot(left: Array, right: Array) -> Array:
    return jnp.dot(left.astype(right.dtype), right, preferred_element_type=jnp.float32)


def _masked(scores: Array, queries: Array, keys: Array, first: Array) -> Array:
    return jnp.where((keys >= first) & (keys <= queries), scores * _LOG2_E, _HIDDEN)


def _key_loop(first_ref: Ref, tiling: Tiling, visit: Any, start: Any) -> Any:
    """Fold `visit(keys' slice, masking function, carry)` over what this block of queries can see."""
    block, first = pl.program_id(0), first_ref[...]
    queries = block * tiling.outer + jnp.arange(tiling.outer)

    def body(index: Array, carry: Any) -> Any:
        keys = index * tiling.inner + jnp.arange(tiling.inner)
        mask = partial(_masked, queries=queries[:, None], keys=keys[None, :], first=first[:, None])
        return visit(pl.ds(index * tiling.inner, tiling.inner), mask, carry)

    end = (block + 1) * (tiling.outer // tiling.inner)
    return lax.fori_loop(lax.div(first_ref[0], tiling.inner), end, body, start)


def _forward_kernel(*refs: Ref, softcap: float | None, tiling: Tiling) -> None:
    q_ref, k_ref, v_ref, first_ref, out_ref, log_ref = refs
    query = q_ref[...]

    def visit(keys: Any, mask: Any, carry: tuple) -> tuple:
        out, peak, total = carry
        scores = mask(capped(_dot(query, k_ref[keys, :].T), softcap))
        new_peak = jnp.maximum(peak, scores.max(-1))
        weights, fade = jnp.exp2(scores - new_peak[:, None]), jnp.exp2(peak - new_peak)
        return out * fade[:, None] + _dot(weights, v_ref[keys, :]), new_peak, total * fade + weights.sum(-1)

    zeros = jnp.zeros(tiling.outer, jnp.float32)
    out, peak, total = _key_loop(
        first_ref, tiling, visit, (jnp.zeros(out_ref.shape, jnp.float32), zeros + _HIDDEN, zeros)
    )
    out_ref[...] = (out / total[:, None]).astype(out_ref.dtype)
    log_ref[...] = peak + jnp.log(total) * _LOG2_E


def _query_gradient_kernel(*refs: Ref, softcap: float | None, tiling: Tiling) -> None:
    q_ref, k_ref, v_ref, first_ref, d_out_ref, log_ref, mean_ref, d_query_ref = refs
    query, d_out, log_total, mean = q_ref[...], d_out_ref[...], log_ref[...], mean_ref[...]

    def visit(keys: Any, mask: Any, d_query: Array) -> Array:
        key = k_ref[keys, :]
        scores = capped(_dot(query, key.T), softcap)
        weights = jnp.exp2(mask(scores) - log_total[:, None])
        d_scores = weights * (_dot(d_out, v_ref[keys, :].T) - mean[:, None])
        return d_query + _dot(through_cap(d_scores, scores, softcap), key)

    d_query = _key_loop(first_ref, tiling, visit, jnp.zeros(query.shape, jnp.float32))
    d_query_ref[...] = d_query.astype(d_query_ref.dtype)


def _key_gradient_kernel(*refs: Ref, softcap: float | None, tiling: Tiling) -> None:
    q_ref, k_ref, v_ref, first_ref, d_out_ref, log_ref, mean_ref, ends_ref, d_key_ref, d_value_ref = refs
    block, key, value = pl.program_id(0), k_ref[...], v_ref[...]
    keys = block * tiling.outer + jnp.arange(tiling.outer)
    start, end = block * (tiling.outer // tiling.inner), ends_ref[block]

    def visit(head: Array, index: Array, carry: tuple) -> tuple:
        part, queries = (
            pl.ds(index * tiling.inner, tiling.inner),
            index * tiling.inner + jnp.arange(tiling.inner),
        )
        query, d_out = q_ref[part, head, :], d_out_ref[part, head, :]
        scores = capped(_dot(key, query.T), softcap)
        masked = _masked(scores, queries[None, :], keys[:, None], first_ref[part][None, :])
        weights = jnp.exp2(masked - log_ref[head, part][None, :])
        d_scores = weights * (_dot(value, d_out.T) - mean_ref[head, part][None, :])
        return carry[0] + _dot(through_cap(d_scores, scores, softcap), query), carry[1] + _dot(weights, d_out)

    def visit_head(head: Array, carry: tuple) -> tuple:
        return lax.fori_loop(start, end, partial(visit, head), carry)

    zeros = jnp.zeros(key.shape, jnp.float32), jnp.zeros(value.shape, jnp.float32)
    d_key, d_value = lax.fori_loop(0, q_ref.shape[1], visit_head, zeros)
    d_key_ref[...], d_value_ref[...] = d_key.astype(d_key_ref.dtype), d_value.astype(d_value_ref.dtype)


def _call(
    kernel: Any, held: Array, softcap: float | None, tiling: Tiling, interpret: bool, **layout: Any
) -> Any:
    """One program for each block of each head of each row of `held`."""
    rows, length, heads, _ = held.shape
    return pl.pallas_call(
        partial(kernel, softcap=softcap, tiling=tiling),
        grid=(length // tiling.outer, heads, rows),
        compiler_params=triton.CompilerParams(num_warps=8, num_stages=tiling.stages),
        interpret=interpret,
        name=f"flash{kernel.__name__}",
        **layout,
    )


def _block(heads: Array, tiling: Tiling) -> pl.BlockSpec:
    """A block of one head."""
    shape = None, tiling.outer, None, heads.shape[-1]
    return pl.BlockSpec(shape, lambda block, head, row: (row, block, head, 0))


def _query_specs(query: Array, key: Array, value: Array, tiling: Tiling) -> list[pl.BlockSpec]:
    """A block of queries, the whole of their key and value head, and each query's first visible key."""
    length, group = query.shape[1], query.shape[2] // key.shape[2]
    whole = [
        pl.BlockSpec((None, length, None, size), lambda _, head, row: (row, 0, lax.div(head, group), 0))
        for size in (key.shape[-1], value.shape[-1])
    ]
    return [
        _block(query, tiling),
        *whole,
        pl.BlockSpec((None, tiling.outer), lambda block, _, row: (row, block)),
    ]


def _per_head(tiling: Tiling) -> pl.BlockSpec:
    return pl.BlockSpec((None, None, tiling.outer), lambda block, head, row: (row, head, block))


def _like(array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _forward(
    query: Array,
    key: Array,
    value: Array,
    first: Array,
    sinks: Array | None,
    softcap: float | None,
    interpret: bool,
) -> tuple:
    (rows, length, heads, _), tiling = query.shape, _tilings(query, value)[0]
    out, log_total = _call(
        _forward_kernel,
        *(query, softcap, tiling, interpret),
        in_specs=_query_specs(query, key, value, tiling),
        out_specs=[_block(value, tiling), _per_head(tiling)],
        out_shape=[
            jax.ShapeDtypeStruct((rows, length, heads, value.shape[-1]), query.dtype),
            jax.ShapeDtypeStruct((rows, heads, length), jnp.float32),
        ],
    )(query, key, value, first)
    if sinks is not None:
        out, natural = with_sinks(out, log_total.mT / _LOG2_E, sinks)
        log_total = natural.mT * _LOG2_E
    out, log_total = checkpoint_name((out, log_total), RESIDUALS)
    return out, (query, key, value, first, sinks, out, log_total)


def _backward(softcap: float | None, interpret: bool, residuals: tuple, d_out: Array) -> tuple:
    query, key, value, first, sinks, out, log_total = residuals
    length, group = query.shape[1], query.shape[2] // key.shape[2]
    tiling, key_tiling = _tilings(query, value)
    mean = jnp.sum(out.astype(jnp.float32) * d_out, -1).swapaxes(1, 2)
    inputs = query, key, value, first, d_out, log_total, mean
    d_query = _call(
        _query_gradient_kernel,
        *(query, softcap, tiling, interpret),
        in_specs=[*_query_specs(query, key, value, tiling), _block(out, tiling), *[_per_head(tiling)] * 2],
        out_specs=_block(query, tiling),
        out_shape=_like(query),
    )(*inputs)

    # For each block of keys, the first block of queries that lies wholly beyond its reach.
    key_ends = jnp.arange(key_tiling.outer, length + 1, key_tiling.outer)
    ends = jnp.sum(first[:, None, :: key_tiling.inner] < key_ends[:, None], -1, dtype=jnp.int32)
    blocks = [_block(key, key_tiling), _block(value, key_tiling)]
    queries, d_outs = (
        pl.BlockSpec((None, length, group, heads.shape[-1]), lambda _, head, row: (row, 0, head, 0))
        for heads in (query, out)
    )
    per_group = pl.BlockSpec((None, group, length), lambda _, head, row: (row, head, 0))
    all_first, all_ends = (
        pl.BlockSpec((None, n), lambda _, __, row: (row, 0)) for n in (length, len(key_ends))
    )
    d_key, d_value = _call(
        _key_gradient_kernel,
        *(key, softcap, key_tiling, interpret),
        in_specs=[queries, *blocks, all_first, d_outs, per_group, per_group, all_ends],
        out_specs=blocks,
        out_shape=[_like(key), _like(value)],
    )(*inputs, ends)
    return d_query, d_key, d_value, None, sink_gradient(out, d_out, log_total.mT / _LOG2_E, sinks)


@partial(jax.custom_vjp, nondiff_argnums=(5, 6))
def _attend(
    query: Array,
    key: Array,
    value: Array,
    first: Array,
    sinks: Array | None,
    softcap: float | None,
    interpret: bool,
) -> Array:
    return _forward(query, key, value, first, sinks, softcap, interpret)[0]


_attend.defvjp(_forward, _backward)
