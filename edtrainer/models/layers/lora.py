"""What a LoRA adapter does to its weight. The arrays may be JAX's or NumPy's."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, UInt32

# What each token's dropout masks are made from.
Seeds = UInt32[Array, "batch seq"]


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    # Our names of the weights.
    targets: tuple[str, ...]
    # Of the inputs of the adapters on the layers' matrices.
    dropout: float = 0.0
    # DoRA: each output also has a trained magnitude, to which its weights are normalised.
    dora: bool = False

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def merged(self, weight: Any, arrays: Mapping[str, Any], name: str) -> Any:
        """Return `weight` with its adapter in it, in float32; or as it is, if `arrays` has none."""
        if f"{name}.lora_a" not in arrays:
            return weight
        summed = self._summed(weight, arrays, name)
        if not self.dora:
            return summed
        gain = self.gain(weight, arrays, name)
        return summed * (gain if name == "embedding" else gain[:, None])

    def gain(self, weight: Any, arrays: Mapping[str, Any], name: str) -> Any:
        """What DoRA multiplies each output by. As in its paper, the norm gets no gradient."""
        norm = magnitudes(self._summed(weight, arrays, name), name)
        norm = lax.stop_gradient(norm) if isinstance(norm, jax.Array) else norm
        return arrays[f"{name}.magnitude"] / (norm + (norm == 0))

    def _summed(self, weight: Any, arrays: Mapping[str, Any], name: str) -> Any:
        summed = arrays[f"{name}.lora_b"] @ arrays[f"{name}.lora_a"]
        # In place, since NumPy would allocate a whole matrix for each operation.
        summed *= self.scale
        summed += weight.astype("float32", copy=False)
        return summed


def magnitudes(weight: Any, name: str) -> Any:
    """The norm of each output's weights. An embedding's outputs are its columns."""
    return (weight.astype("float32") ** 2).sum(-2 if name == "embedding" else -1) ** 0.5


def dropped(x: Float[Array, "batch seq inputs"], rate: float, seeds: Seeds, layer: Array, name: str) -> Array:
    """Apply dropout. The mask is a hash, so no mesh, packing or recomputation changes it."""
    place = _hashed(layer.astype(jnp.uint32) + jnp.uint32(zlib.crc32(name.encode())))
    bits = _hashed(_hashed(seeds ^ place)[..., None] + jnp.arange(x.shape[-1], dtype=jnp.uint32))
    return jnp.where(bits >= jnp.uint32(int(rate * 2**32)), x / (1 - rate), 0)


def _hashed(bits: Array) -> Array:
    for multiplier in (0x21F0AAAD, 0x735A2D97):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(multiplier)
    return bits ^ (bits >> 15)
