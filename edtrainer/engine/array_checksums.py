"""Checksums of arrays, computed where the arrays lie. Checkpoints store them, so they are a format.

Each is a sum of integers modulo 2^32, which no mesh or order of addition changes.
"""

from collections.abc import Callable
from functools import cache

import jax
import jax.numpy as jnp
from jax import lax

from edtrainer.engine.offload import fetched
from edtrainer.engine.state import is_on_host
from edtrainer.engine.step import scramble
from edtrainer.engine.terms import PyTree

_GOLDEN_RATIO = 0x9E3779B1  # Odd, so that no two of 2^32 places are given the same number.


def array_checksums(tree: PyTree, with_places: bool = True) -> dict[str, int]:
    """Return each leaf's checksum by its path. Without places it is the plain sum of checkpoint format 1."""
    named = {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
    on_devices = {name: leaf for name, leaf in named.items() if not is_on_host(leaf)}
    sums = jax.device_get(_compiled_sums()(on_devices, with_places))
    for name in sorted(named.keys() - sums.keys()):  # One at a time, since the devices may not hold them all.
        sums[name] = int(_compiled_sums()(fetched(named[name]), with_places))
    return {name: int(sums[name]) for name in named}


@cache
def _compiled_sums() -> Callable[[PyTree, bool], PyTree]:
    # On a CPU this pass keeps a sum from fusing: it would hold a copy of every leaf, and take far longer.
    options = (
        {"xla_disable_hlo_passes": "tree_reduction_rewriter"} if jax.default_backend() == "cpu" else None
    )
    return jax.jit(_sums, static_argnums=1, compiler_options=options)


def _sums(tree: PyTree, with_places: bool) -> PyTree:
    words = jax.tree.map(_as_unsigned, tree)
    if not with_places:
        return jax.tree.map(lambda bits: bits.sum(dtype=jnp.uint32), words)
    return jax.tree.map(_sum_with_places, words)


def _as_unsigned(leaf: jax.Array) -> jax.Array:
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    elif jnp.iscomplexobj(leaf):
        leaf = jnp.stack([leaf.real, leaf.imag])
    return leaf.view(f"uint{8 * leaf.itemsize}")


def _sum_with_places(bits: jax.Array) -> jax.Array:
    if bits.itemsize == 8:
        bits = bits ^ scramble((bits >> 32).astype(jnp.uint32))
    # One iota for each axis, and no reshape, so that each device counts only the places of its own shard.
    places = jnp.uint32(0)
    for axis, size in enumerate(bits.shape):
        places = places * jnp.uint32(size) + lax.broadcasted_iota(jnp.uint32, bits.shape, axis)
    return scramble(bits.astype(jnp.uint32) + places * jnp.uint32(_GOLDEN_RATIO)).sum(dtype=jnp.uint32)
