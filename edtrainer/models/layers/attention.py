"""Causal self-attention as a token mixer: GQA, RoPE, sliding windows and a KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from edtrainer.kernels.attention import attend
from edtrainer.kernels.matmul import einsum
from edtrainer.kernels.softcap import capped
from edtrainer.models.layers.interface import Cursor, PerToken, TokenMixer
from edtrainer.models.layers.linear import Hidden, Scope
from edtrainer.models.layers.norms import normalise
from edtrainer.models.layers.weight import Params, Weight
from edtrainer.models.rope import Rope, rotate
from edtrainer.sharding.mesh import platform_of
from edtrainer.sharding.rules import compute_spec, on_each_device

if TYPE_CHECKING:
    from edtrainer.models.config import DecoderConfig

Heads = Float[Array, "batch seq heads head_dim"]
Angles = tuple[Array, Array] | None

# Decoding reads this many slots of the cache at a time.
BLOCK = 128
# A cache's length is a multiple of this. With only one block, XLA's CPU backend copies it in each layer.
_BUCKET = 2 * BLOCK
_MASKED = -1e30  # Finite, so that a block with no visible key gives no NaN.


@dataclass(frozen=True)
class Attention(TokenMixer):
    """Its fields may differ from layer to layer. The sizes are the config's."""

    # None where positions are learned instead.
    rope: Rope | None
    # How many tokens a token sees, itself included.
    window: int | None = None

    def weights(self, config: "DecoderConfig") -> dict[str, Weight]:
        hidden = (config.width, "hidden")
        query, key = config.heads * config.head_size, config.kv_heads * config.head_size
        sizes = {"qkv": query + 2 * key} if config.fused_qkv else {"query": query, "key": key, "value": key}
        weights = {name: Weight.of("matrix", (size, "heads"), hidden) for name, size in sizes.items()}
        if config.head_norms:
            weights |= dict.fromkeys(("query_norm", "key_norm"), Weight.of("norm", (config.head_size, None)))
        return weights | {"output": Weight.of("matrix", hidden, (query, "heads"))}

    def for_training(self, mixers: Sequence[TokenMixer]) -> TokenMixer:
        alike = [
            each
            for each in mixers
            if isinstance(each, Attention)
            and each.rope
            and replace(each, rope=self.rope, window=self.window) == self
        ]
        if not self.rope or len(set(alike)) == 1:
            return self
        return _Alternating(None, None, tuple(each if each in alike else alike[0] for each in mixers))

    def prepare(self, positions: PerToken) -> Angles:
        return self.rope.angles(positions) if self.rope else None

    def forward(self, scope: Scope, x: Hidden, prepared: Angles, segments: PerToken) -> Hidden:
        heads, softcap = _project(scope, x, prepared), scope.config.attention_softcap
        mixed = attend(scope.kernels.attention, scope.mesh, *heads, segments, self.window, softcap)
        return scope.linear(mixed.reshape(*x.shape[:2], -1), "output")

    def cache(
        self, config: "DecoderConfig", batch: int, slots: int, dtype: str, platform: str
    ) -> dict[str, Weight]:
        # To write one bfloat16 slot, XLA's CPU backend would convert the whole stack to float32 and back.
        dtype = "uint16" if dtype == "bfloat16" and platform == "cpu" else dtype
        shape = batch, config.kv_heads, slots + -slots % _BUCKET, config.head_size
        return dict.fromkeys(
            ("keys", "values"), Weight(shape, ("batch", "heads", None, None), "cache", dtype=dtype)
        )

    def step(
        self, scope: Scope, x: Hidden, prepared: Angles, cache: Params, at: Cursor
    ) -> tuple[Hidden, Params]:
        mesh, shape = scope.mesh, cache["keys"].shape
        kernel = partial(_attend_cached, scope.config.attention_softcap)
        if mesh.size > 1:
            stacks = compute_spec(("layers", "batch", "heads", None, None), shape, mesh.shape)
            per_token, heads = PartitionSpec(stacks[1]), PartitionSpec(stacks[1], None, stacks[2])
            in_specs = stacks, PartitionSpec(), PartitionSpec(), per_token, heads, heads, heads
            kernel = on_each_device(kernel, mesh, in_specs, (heads, stacks))  # type: ignore[assignment]
        # Padding sees only itself.
        first = at.slot + jnp.arange(x.shape[1]) - jnp.clip(at.positions, 0, (self.window or shape[3]) - 1)
        mixed, cache = kernel(cache, at.layer, at.slot, first, *_project(scope, x, prepared))
        return scope.linear(mixed.reshape(*x.shape[:2], -1), "output"), cache

    def tensor_parallel_sizes(self, config: "DecoderConfig") -> dict[str, int]:
        return {"attention heads": config.heads, "key-value heads": config.kv_heads}

    def flops(self, config: "DecoderConfig", seq_len: int) -> float:
        # A token sees half of a row on average, or less through a window.
        window = min(self.window or seq_len, seq_len)
        return 4 * config.heads * config.head_size * (window - window**2 / (2 * seq_len))

    def kept(self, config: "DecoderConfig", platform: str | None = None) -> int:
        # A TPU pads each head of the kernel's output to whole lanes.
        out_dim = config.head_size + (-config.head_size % 128 if platform == "tpu" else 0)
        return (config.heads + 2 * config.kv_heads) * config.head_size + config.heads * out_dim


@dataclass(frozen=True)
class _Alternating(Attention):
    """Layers that differ only in RoPE and window, as Gemma's do. They compile once, with a switch."""

    of_layers: tuple[Any, ...] = ()

    def prepare(self, positions: PerToken) -> Any:
        return [rope.angles(positions) for rope in dict.fromkeys(each.rope for each in self.of_layers)]

    def forward(self, scope: Scope, x: Hidden, prepared: Any, segments: PerToken) -> Hidden:
        def choose(values: list) -> tuple[Array, list]:
            distinct = list(dict.fromkeys(values))
            return jnp.array([distinct.index(value) for value in values])[scope.layer], distinct

        rope, _ = choose([each.rope for each in self.of_layers])
        heads = _project(scope, x, jax.tree.map(partial(lax.select_n, rope), *prepared))
        window, windows = choose([each.window for each in self.of_layers])
        kernel = partial(attend, scope.kernels.attention, scope.mesh, softcap=scope.config.attention_softcap)
        mixed = lax.switch(window, [partial(kernel, window=each) for each in windows], *heads, segments)
        return scope.linear(mixed.reshape(*x.shape[:2], -1), "output")


def _project(scope: Scope, x: Hidden, angles: Angles) -> tuple[Heads, Heads, Heads]:
    """Return the queries (scaled), keys and values."""
    config = scope.config
    if config.fused_qkv:
        ends = [(config.heads + count) * config.head_size for count in (0, config.kv_heads)]
        flat = jnp.split(scope.linear(x, "qkv"), ends, axis=-1)
    else:
        flat = [scope.linear(x, name) for name in ("query", "key", "value")]
    query, key, value = (array.reshape(*x.shape[:2], -1, config.head_size) for array in flat)
    scale = config.query_scale or config.head_size**-0.5

    def rotated(heads: Heads, name: str, scale: float = 1.0) -> Heads:
        if config.head_norms:
            # The norm's gradient needs its input, which would cost the matmul again if it were not kept.
            heads = normalise(scope, checkpoint_name(heads, name), f"{name}_norm")
        heads = rotate(heads, angles, platform_of(scope.mesh), scale)
        return heads if config.head_norms else checkpoint_name(heads, name)

    return rotated(query, "query", scale), rotated(key, "key"), checkpoint_name(value, "value")


def _attend_cached(
    softcap: float | None, cache: Params, layer: Array, slot: Array, first: PerToken, *heads: Heads
) -> tuple[Heads, Params]:
    """Cache the new keys and values, and attend from each token's `first` slot up to its own."""
    query, key, value = heads
    batch, seq, kv_heads, head_dim = key.shape
    cache = {
        name: lax.dynamic_update_slice(
            cache[name], new.swapaxes(1, 2)[None].view(cache[name].dtype), (layer, 0, 0, slot, 0)
        )
        for name, new in (("keys", key), ("values", value))
    }
    grouped = query.reshape(batch, seq, kv_heads, -1, head_dim).transpose(0, 2, 3, 1, 4)
    own = slot + jnp.arange(seq)[:, None]

    def visit(block: Array, carry: tuple) -> tuple:
        out, peak, total = carry
        corner, shape = (layer, 0, 0, block * BLOCK, 0), (1, batch, kv_heads, BLOCK, head_dim)
        keys, values = (
            lax.dynamic_slice(stack, corner, shape)[0].view(key.dtype) for stack in cache.values()
        )
        slots = block * BLOCK + jnp.arange(BLOCK)
        visible = (slots >= first[:, None, None, :, None]) & (slots <= own)
        scores = jnp.where(visible, capped(einsum("bkgqd,bksd->bkgqs", grouped, keys), softcap), _MASKED)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        out = out * fade + einsum("bkgqs,bksd->bkgqd", weights.astype(values.dtype), values)
        return out, new_peak, total * fade + weights.sum(-1, keepdims=True)

    zeros = jnp.zeros((*grouped.shape[:-1], 1), jnp.float32)
    start = jnp.zeros(grouped.shape, jnp.float32), zeros + _MASKED, zeros
    # Blocks that no token sees are not read.
    out, _, total = lax.fori_loop(first.min() // BLOCK, (slot + seq - 1) // BLOCK + 1, visit, start)
    return (out / total).astype(query.dtype).transpose(0, 3, 1, 2, 4).reshape(query.shape), cache
