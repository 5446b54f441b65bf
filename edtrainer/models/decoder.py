"""The transformer decoder that every family shares, as pure functions of a flat dict of arrays."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float

from edtrainer.engine.terms import WeightedSum
from edtrainer.kernels.choice import Kernels
from edtrainer.kernels.embedding import look_up
from edtrainer.kernels.softcap import capped
from edtrainer.models.config import DecoderConfig
from edtrainer.models.layers.interface import Layer, PerToken, TokenMixer
from edtrainer.models.layers.linear import Hidden, Scope
from edtrainer.models.layers.lora import Seeds
from edtrainer.models.layers.norms import norm, post_norm, pre_norm, scaled
from edtrainer.models.remat import in_tiles, tile_count
from edtrainer.models.scan import LayerScan, index_in
from edtrainer.models.tuning.tuning import Tuning, assemble, in_layer, stands_for, with_token_rows
from edtrainer.models.weights import Params, Weight, describe_weights
from edtrainer.sharding.mesh import platform_of
from edtrainer.sharding.rules import STORAGE_AXES, constrain

# Runs a token mixer over a cache, or on packed rows, where the cache is what layers lend to later ones:
# (mixer, scope, x, what the mixer prepared, cache) -> (output, cache)
Mix = Callable[[TokenMixer, Scope, Hidden, Any, Any], tuple[Hidden, Any]]


@dataclass(frozen=True)
class Decoder:
    """Embedding, layers, final norm and head. `params` holds the trained and the frozen arrays together."""

    config: DecoderConfig
    mesh: Mesh
    dtype: str = "float32"
    remat: str = "none"
    kernels: Kernels = field(default_factory=Kernels)
    tuning: Tuning = field(default_factory=Tuning)
    # Takes the place of `LayerScan`, to run some other way through the layers.
    scan: Callable | None = None

    @cached_property
    def trained(self) -> dict[str, Weight]:
        return self.tuning.trained(self.config)

    @cached_property
    def frozen(self) -> dict[str, Weight]:
        return self.tuning.frozen(self.config)

    @property
    def trains_head(self) -> bool:
        return any(stands_for(name) == self.config.head_name for name in self.trained)

    def precision(self) -> AbstractContextManager:
        """Trace under this. Accelerators round float32 matmuls to fewer bits unless told not to."""
        return jax.default_matmul_precision("highest" if self.dtype == "float32" else None)

    def hidden(self, params: Params, tokens: PerToken, segments: PerToken, positions: PerToken) -> Hidden:
        """Return the final hidden states. Each token sees the earlier tokens of its own segment."""
        return self.forward(params, tokens, segments, positions)[0]

    def forward(
        self,
        params: Params,
        tokens: PerToken,
        segments: PerToken,
        positions: PerToken,
        seeds: Seeds | None = None,
    ) -> tuple[Hidden, dict[str, WeightedSum]]:
        """Return the final hidden states, and for an MoE the balancing loss and each layer's load."""
        config, lent = self.config, Params()
        for layer in config.blocks:
            lent |= layer.mixer.lent(config, len(tokens), tokens.shape[1], self.dtype)

        def mix(mixer: TokenMixer, scope: Scope, x: Hidden, prepared: Any, lent: Params) -> tuple:
            return mixer.forward_sharing(scope, x, prepared, segments, lent)

        hidden, _, use = self.run(params, tokens, positions, mix, lent, segments > 0, False, seeds)
        if self.config.experts is None or use is None:
            return hidden, {}
        return hidden, self.config.experts.metrics(use, jnp.count_nonzero(segments, axis=1))

    def run(
        self,
        params: Params,
        tokens: PerToken,
        positions: PerToken,
        mix: Mix,
        cache: Any,
        real: Bool[Array, "batch seq"],
        decoding: bool = True,
        seeds: Seeds | None = None,
    ) -> tuple[Hidden, Any, Float[Array, "layers 2 batch experts"] | None]:
        """Return the final hidden states, the cache, and how the `real` tokens used each layer's experts."""
        config, experts = self.config, self.config.experts
        positions = constrain(positions, self.mesh, "batch", "seq")
        layers = config.blocks if decoding else config.training_blocks
        mixers = dict.fromkeys(layer.mixer for layer in layers)
        prepared = {mixer: mixer.prepare(positions) for mixer in mixers}

        def layer(blocks: Layer, arrays: Params, number: Array, carry: tuple) -> tuple:
            (x, cache, use), (mixer, mlp), scope = carry, blocks, self._scope(arrays, number, seeds)
            x = checkpoint_name(x, "layer_input")

            if not mixer.is_absent:
                out, cache = mix(mixer, scope, pre_norm(scope, x, "attention_norm"), prepared[mixer], cache)
                x = checkpoint_name(x + post_norm(scope, out, "attention_output"), "after_attention")
            if mlp.is_absent:
                return scope.residual(x), cache, use

            def feed_forward(x: Hidden, real: Array, seeds: Seeds | None) -> tuple:
                own = replace(scope, seeds=seeds)
                return mlp.forward(own, x if mlp.normalises_input else pre_norm(own, x, "mlp_norm"), real)

            if self.remat == "tiled" and not decoding:
                out, used = in_tiles(feed_forward, tile_count(x.shape[1], self.mesh.shape), x, real, seeds)
            else:
                out, used = feed_forward(x, real, seeds)
            x = scope.residual(x + post_norm(scope, out, "mlp_output"))
            if config.layer_inputs:
                x += config.layer_inputs.forward(scope, x, tokens, embedded, outer)
            if config.layer_scales:
                x = scaled(x, lax.stop_gradient(scope.weight("layer_scale", "float32")))

            if experts and used is not None:
                use = lax.dynamic_update_index_in_dim(use, used, index_in(experts.layers, number), 0)
            return x, cache, use

        outer = self._scope(params, jnp.int32(0))
        use = jnp.zeros((len(experts.layers), 2, len(tokens), experts.count)) if experts else None
        x = outer.residual(self._embed(params, tokens, positions))
        embedded = x.astype(jnp.float32)  # Every layer may add to its gradient.
        scan = LayerScan(layers, self.frozen, self.trained, self.remat, platform_of(self.mesh), decoding)
        is_unrolled = decoding and tokens.shape[1] == 1 and self._decodes_unrolled
        x, cache, use = (self.scan or (scan.unrolled if is_unrolled else scan))(
            layer, params, (x, cache, use)
        )
        x = norm(outer, x, "final_norm")
        # Scaled here, the logits need nothing of the cross-entropy's kernel.
        return x if config.logit_scale == 1 else scaled(x, config.logit_scale), cache, use

    def head(self, params: Params) -> Float[Array, "vocab hidden"]:
        name = self.config.head_name
        head = assemble(params, name, "float32") if self.trains_head else params[name]
        head = self.tuning.lora.merged(head, params, name) if self.tuning.lora else head
        if f"{name}.rows" in params:
            head = with_token_rows(head, jnp.arange(len(head)), self.tuning.tokens, params[f"{name}.rows"])
        return head

    def logits(self, params: Params, hidden: Float[Array, "... hidden"]) -> Float[Array, "... vocab"]:
        head = self.head(params).astype(self.dtype)
        logits = jnp.einsum("...d,vd->...v", hidden, head, preferred_element_type=jnp.float32)
        return capped(logits, self.config.logit_softcap)

    def scores(
        self, params: Params, hidden: Hidden, tokens: PerToken, segments: PerToken
    ) -> Float[Array, "batch seq"]:
        """Return each example's score at the token that gives it, and 0 at every other."""
        assert self.config.score
        places, pad = jnp.arange(tokens.shape[1]), self.config.score.pad
        candidates = jnp.where(tokens != (-1 if pad is None else pad), places, -1)
        last = jax.vmap(lambda row, ids: jax.ops.segment_max(row, ids, len(row) + 1)[ids])(
            candidates, segments
        )
        each = (hidden.astype(jnp.float32) * self.head(params)[0].astype(jnp.float32)).sum(-1)
        return jnp.where(places == last, each, 0)

    @property
    def _decodes_unrolled(self) -> bool:
        """In a loop, a GPU copies each layer's weights for each token. Unrolled, FSDP gathers all at once."""
        return platform_of(self.mesh) == "gpu" and all(self.mesh.shape[axis] == 1 for axis in STORAGE_AXES)

    def _embed(self, params: Params, tokens: PerToken, positions: PerToken) -> Hidden:
        x = look_up(params["embedding"], ("vocab", "hidden"), tokens, self.mesh, self.dtype)
        if (lora := self.tuning.lora) and "embedding.lora_a" in params:
            low = look_up(params["embedding.lora_b"], ("vocab", None), tokens, self.mesh, self.dtype)
            x += lora.scale * low @ params["embedding.lora_a"]
            x = x * lora.gain(params["embedding"], params, "embedding") if lora.dora else x
        if "embedding.rows" in params:
            x = with_token_rows(x, tokens, self.tuning.tokens, params["embedding.rows"])
        x *= self.config.embedding_scale
        if self.config.learned_positions:
            x += look_up(params["positions"], (None, "hidden"), positions, self.mesh, self.dtype)
        return x.astype(self.dtype)

    def _scope(self, arrays: Params, layer: Array, seeds: Seeds | None = None) -> Scope:
        weights = describe_weights(self.config) | self.frozen | self.trained
        axes = {in_layer(name): weight.axes[bool(weight.layers) :] for name, weight in weights.items()}
        shared = self.config, self.mesh, self.dtype, self.kernels
        return Scope(*shared, arrays, axes, self.tuning.lora, assemble, layer, seeds)
