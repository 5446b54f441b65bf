"""Attention on TPUs, through JAX's splash kernel, visiting only the blocks that a document touches.

The kernel reads which blocks to fetch and run from small tables, its mask info, which are built here at run
time from the segments. Pallas can vmap over rows that share tables, but for rows with tables of their own it
falls back to a loop that copies every operand. So such rows are laid end to end, as one long sequence.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from edtrainer.kernels.blockwise import RESIDUALS, first_visible

_LANES = 128
# The one-pass backward kernel takes 5 matmuls a block where two passes take 7, but it writes a whole copy of
# the queries' gradient for each block of keys, skipped or not, which rules out laying rows end to end. From
# four blocks a row, packed rows can skip more matmuls than the second pass adds.
MAX_FUSED_BLOCKS = 3
# The tables grow with the blocks that are laid end to end, and must fit in scalar memory.
MAX_JOINED_BLOCKS = 256


class _Tables(NamedTuple):
    """For each step of the kernel's grid: whether it runs, and the block that it fetches."""

    block_mask: Int[Array, "blocks steps"]
    data_next: Int[Array, "blocks steps"]


class _Layout(NamedTuple):
    """A batch as sequences that share their tables, each made of whole rows laid end to end."""

    blocks: splash.BlockSizes
    padded_seq: int
    # The first key that each query sees.
    first: Int[Array, "sequences tokens"]
    # The most blocks of keys that a block of queries can visit, and the reverse.
    reach: int


def splash_attention(
    query: Float[Array, "batch seq heads head_dim"],
    key: Float[Array, "batch seq kv_heads head_dim"],
    value: Float[Array, "batch seq kv_heads value_dim"],
    segments: Int[Array, "batch seq"],
    window: int | None = None,
    softcap: float | None = None,
    sinks: Float[Array, " heads"] | None = None,
    interpret: bool = False,
    tiled_for: int | None = None,
) -> Float[Array, "batch seq heads value_dim"]:
    """Causal attention within each segment. Queries come scaled, and padding sees only itself.

    `tiled_for` lets a short trial run the very tiles and kernels that rows of that length will get.
    """
    batch, seq, heads, head_dim = query.shape
    layout = _lay_out(segments, window, head_dim * query.dtype.itemsize, tiled_for)

    def by_head(array: Array) -> Array:
        array = _pad_seq(array, layout.padded_seq)
        return array.reshape(*layout.first.shape, *array.shape[2:]).swapaxes(1, 2)

    # A document's id is where it starts, which gives each padding token an id of its own.
    ids = first_visible(_pad_seq(segments, layout.padded_seq), None).reshape(layout.first.shape)
    kernel = _kernel(layout, window, softcap, interpret)
    inputs = by_head(query), by_head(key), by_head(value), splash.SegmentIds(ids, ids)
    out = jax.vmap(partial(kernel, sinks=sinks))(*inputs)
    return out.swapaxes(1, 2).reshape(batch, -1, heads, value.shape[-1])[:, :seq]


def visited_blocks(
    segments: Int[Array, "batch seq"], head_dim: int, dtype: DTypeLike, window: int | None = None
) -> tuple[int, int]:
    """Count the blocks that one head's forward pass visits in this batch, and all its causal blocks."""
    layout = _lay_out(jnp.asarray(segments), window, head_dim * jnp.dtype(dtype).itemsize, None)
    visited = jnp.count_nonzero(_keys_to_visit(layout, layout.blocks.block_q).block_mask)
    per_row = layout.padded_seq // layout.blocks.block_kv
    return len(layout.first) * int(visited), len(segments) * per_row * (per_row + 1) // 2


def _lay_out(
    segments: Int[Array, "batch seq"], window: int | None, head_bytes: int, tiled_for: int | None
) -> _Layout:
    batch, seq = segments.shape
    blocks = _block_sizes(tiled_for or seq, head_bytes)
    per_row = -(-seq // blocks.block_kv)
    padded_seq = per_row * blocks.block_kv
    most = 1 if blocks.use_fused_bwd_kernel else max(MAX_JOINED_BLOCKS // per_row, 1)
    joined = max(rows for rows in range(1, most + 1) if batch % rows == 0)
    first = first_visible(_pad_seq(segments, padded_seq), window).reshape(-1, joined, padded_seq)
    first += padded_seq * jnp.arange(joined)[:, None]
    reach = per_row if window is None else min(per_row, 1 + -(-(window - 1) // blocks.block_kv))
    return _Layout(blocks, padded_seq, first.reshape(len(first), -1), reach)


def _pad_seq(array: Array, seq: int) -> Array:
    if array.shape[1] == seq:
        return array
    return jnp.pad(array, [(0, 0), (0, seq - array.shape[1])] + [(0, 0)] * (array.ndim - 2))


def _kernel(layout: _Layout, window: int | None, softcap: float | None, interpret: bool) -> Any:
    """Build JAX's kernel for a single block, then give it the tables of the whole sequence."""
    blocks = layout.blocks
    shape = (blocks.block_q, blocks.block_kv)
    mask = splash.CausalMask(shape) if window is None else splash.LocalMask(shape, (window - 1, 0), 0)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask]),
        block_sizes=blocks,
        attn_logits_soft_cap=softcap,
        residual_checkpoint_name=RESIDUALS,
        interpret=interpret,
    )

    def mask_info(block_mask: Array, data_next: Array) -> Any:
        # Within a block the kernel computes the mask from `q_sequence`, so there is no `mask_next` to fill.
        return kernel.fwd_mask_info._replace(
            block_mask=block_mask[None],
            data_next=data_next[None],
            q_sequence=jnp.arange(layout.first.shape[1], dtype=jnp.int32),
        )

    kernel.fwd_mask_info = mask_info(*_keys_to_visit(layout, blocks.block_q))
    kernel.dkv_mask_info = mask_info(*(table.T for table in _queries_to_visit(layout)))
    if blocks.block_q_dq:
        kernel.dq_mask_info = mask_info(*_keys_to_visit(layout, blocks.block_q_dq))
    return kernel


def _first_key_blocks(layout: _Layout, block_q: int) -> Int[Array, " query_blocks"]:
    # `first` never decreases, so a block's first query looks the furthest back.
    return layout.first[:, ::block_q].min(axis=0) // layout.blocks.block_kv


def _keys_to_visit(layout: _Layout, block_q: int) -> _Tables:
    """Return the tables of the forward and dQ kernels.

    The diagonal is visited even in padding, since a softmax over no keys is NaN.
    """
    start = _first_key_blocks(layout, block_q)
    diagonal = jnp.arange(len(start)) * block_q // layout.blocks.block_kv
    return _tables(start, diagonal, _steps_up_to(diagonal, layout.reach))


def _queries_to_visit(layout: _Layout) -> _Tables:
    """Return the tables of the dKV kernel, whose blocks are square."""
    first_keys = _first_key_blocks(layout, layout.blocks.block_q)
    diagonal = jnp.arange(len(first_keys))
    end = jnp.sum(first_keys <= diagonal[:, None], axis=1) - 1
    if layout.blocks.use_fused_bwd_kernel:
        # Step i writes the gradient of block i of the queries, as zeros if it is skipped.
        return _tables(diagonal, end, diagonal[None])
    return _tables(diagonal, end, _steps_up_to(end, layout.reach))


def _steps_up_to(end: Int[Array, " blocks"], count: int) -> Int[Array, "blocks steps"]:
    # The skipped steps come first, so that the last step's compute hides the next block's fetches.
    return end[:, None] + jnp.arange(1 - count, 1)


def _tables(start: Int[Array, " blocks"], end: Int[Array, " blocks"], steps: Array) -> _Tables:
    """Run the steps from `start` to `end`, inclusive."""
    # A skipped step names the same block as its neighbour, and Pallas fetches only when the block changes.
    fetched = jnp.clip(steps, start[:, None], end[:, None])
    return _Tables((fetched == steps).astype(jnp.int8), fetched.astype(np.min_scalar_type(-len(start))))


def _block_sizes(seq: int, head_bytes: int) -> splash.BlockSizes:
    # Wider heads need smaller blocks, to stay within the kernel's share of on-chip memory.
    sizes = (1024, 512, 256, _LANES)[(head_bytes > 256) + (head_bytes > 512) :]
    # The largest block that costs little padding.
    block = next((size for size in sizes if -seq % size <= seq // 8), _LANES)
    fused = -(-seq // block) <= MAX_FUSED_BLOCKS
    return splash.BlockSizes(
        block_q=block,
        block_kv=block,
        block_kv_compute=min(block, 512),
        block_q_dkv=block,
        block_kv_dkv=block,
        block_kv_dkv_compute=min(block, 512),
        block_q_dq=None if fused else min(block, 512),
        block_kv_dq=None if fused else block,
        use_fused_bwd_kernel=fused,
    )
