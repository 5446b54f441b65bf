"""Run an attention kernel on each device's shard of the batch and heads."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float

from edtrainer.kernels.blockwise import blockwise_attention
from edtrainer.kernels.masks import Lookahead, Packing
from edtrainer.sharding.mesh import free_sizes
from edtrainer.sharding.rules import compute_spec, on_each_device

# (query, key, value, packing, window, softcap, sinks) -> output, as `reference_attention`.
Kernel = Callable[..., Array]
# An image's patches all see each other, so smaller blocks would skip little, in slower matmuls.
_LOOKAHEAD_BLOCK = 512


def attend(
    kernel: Kernel,
    mesh: Mesh,
    query: Float[Array, "batch seq heads head_dim"],
    key: Float[Array, "batch seq kv_heads head_dim"],
    value: Float[Array, "batch seq kv_heads value_dim"],
    packing: Packing | Lookahead,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Float[Array, " heads"] | None = None,
) -> Float[Array, "batch seq heads value_dim"]:
    """The fused kernels are all causal, so a `Lookahead` goes to the blockwise one in place of `kernel`."""
    if isinstance(packing, Lookahead):
        kernel = partial(blockwise_attention, block=_LOOKAHEAD_BLOCK)

    def bound(
        query: Array, key: Array, value: Array, packing: Packing | Lookahead, sinks: Array | None
    ) -> Array:
        return kernel(query, key, value, packing, window, softcap, sinks)

    if mesh.size == 1:
        return bound(query, key, value, packing, sinks)
    sizes = free_sizes(mesh)
    spec = compute_spec(("batch", "seq", "heads", None), key.shape, sizes)
    in_specs = spec, spec, spec, compute_spec(("batch", None), query.shape[:2], sizes), PartitionSpec(spec[2])
    sharded = on_each_device(partial(_on_device, bound, sizes["sp"]), mesh, in_specs, spec)
    return sharded(query, key, value, packing, sinks)


def _on_device(
    kernel: Kernel, sp: int, query: Array, key: Array, value: Array, packing: Packing, sinks: Array | None
) -> Array:
    """Context parallelism (Ulysses): trade a shard of the sequence for a shard of the heads, and back.

    Every device then has the same mask, so causal work is balanced however the rows are packed.
    """
    if sp == 1:
        return kernel(query, key, value, packing, sinks)
    heads, kv_heads = query.shape[2], key.shape[2]
    copies = kv_copies(heads, kv_heads, sp)

    def to_heads(array: Array) -> Array:
        array = jnp.pad(array, ((0, 0), (0, 0), (0, -array.shape[2] % sp), (0, 0)))
        return lax.all_to_all(array, "sp", split_axis=2, concat_axis=1, tiled=True)

    key, value = (to_heads(jnp.repeat(array, copies, axis=2)) for array in (key, value))
    if sinks is not None:
        sinks = jnp.pad(sinks, (0, -heads % sp)).reshape(sp, -1)[lax.axis_index("sp")]
    out = kernel(to_heads(query), key, value, packing, sinks)
    return lax.all_to_all(out, "sp", split_axis=1, concat_axis=2, tiled=True)[:, :, :heads]


def kv_copies(heads: int, kv_heads: int, sp: int) -> int:
    """Count the copies of each KV head that give all `sp` devices whole GQA groups."""
    group = heads // kv_heads
    fitting = (count for count in range(1, group) if group % count == 0 and kv_heads * count % sp == 0)
    return next(fitting, group)
