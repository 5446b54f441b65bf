"""The transformer decoder that every family shares, as pure functions of a flat dict of arrays.

It has three parts, which `forward` runs in turn:

    state = decoder.embed(params, inputs)
    state = decoder.layers(params, inputs, state)
    hidden = decoder.head(params, state)
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh
from jaxtyping import Array, Float

from edtrainer.engine.terms import WeightedSum
from edtrainer.kernels.choice import Kernels
from edtrainer.kernels.cross_entropy import Head, TrainedRows
from edtrainer.kernels.embedding import look_up
from edtrainer.kernels.softcap import capped
from edtrainer.models.config import DecoderConfig
from edtrainer.models.inputs import Images, Inputs, LayerState, tree_problem
from edtrainer.models.layers.attention import Attention
from edtrainer.models.layers.interface import Counts, ExpertUse, FeedForward, Layer, PerToken, TokenMixer
from edtrainer.models.layers.linear import Hidden, Scope
from edtrainer.models.layers.lora import Seeds
from edtrainer.models.layers.norms import norm, scaled
from edtrainer.models.mtp_config import JOIN, MTP
from edtrainer.models.pipeline import Pipeline
from edtrainer.models.remat import TILED, in_tiles, tile_count, with_remat
from edtrainer.models.scan import LayerFn, LayerScan, index_in
from edtrainer.models.stages import Stages
from edtrainer.models.towers.transformer import Features, Pixels, Tower
from edtrainer.models.towers.views import Grid
from edtrainer.models.tuning.tuning import Tuning, assemble, in_layer, stands_for, with_token_rows
from edtrainer.models.vision_config import TOWER
from edtrainer.models.weights import Params, Weight, describe_weights
from edtrainer.sharding.mesh import platform_of, stage_count
from edtrainer.sharding.rules import STORAGE_AXES, constrain


class _Common(NamedTuple):
    """What every layer reads and none changes."""

    inputs: Inputs
    counts: Counts
    # What each token mixer computed once from the positions.
    prepared: Mapping[TokenMixer, Any]
    # The weights outside the layers.
    outer: Scope
    embedded: Hidden | None
    image_additions: Array | None


@dataclass(frozen=True)
class Decoder:
    """Embedding, layers, final norm and head. `params` holds the trained and the frozen arrays together."""

    config: DecoderConfig
    mesh: Mesh
    dtype: str = "float32"
    remat: str = "none"
    kernels: Kernels = field(default_factory=Kernels)
    tuning: Tuning = field(default_factory=Tuning)
    # How many of the first layers are compiled apart, and not scanned.
    unrolled: int = 0

    @cached_property
    def trained(self) -> dict[str, Weight]:
        return self.tuning.trained(self.config)

    @cached_property
    def frozen(self) -> dict[str, Weight]:
        return self.tuning.frozen(self.config)

    @property
    def trains_head(self) -> bool:
        return any(stands_for(name) == self.config.head_name for name in self.trained)

    @property
    def trains_tower(self) -> bool:
        """If not, an image's features stay the same for the whole run."""
        return any(name.startswith(TOWER) for name in self.trained)

    def precision(self) -> AbstractContextManager:
        """Trace under this. Accelerators round float32 matmuls to fewer bits unless told not to."""
        return jax.default_matmul_precision("highest" if self.dtype == "float32" else None)

    def hidden(
        self,
        params: Params,
        tokens: PerToken,
        segments: PerToken,
        positions: PerToken,
        images: Images | None = None,
    ) -> Hidden:
        """Return the final hidden states. Each token sees the earlier tokens of its own segment."""
        return self.forward(params, Inputs(tokens, segments, positions, images=images))[0]

    def forward(self, params: Params, inputs: Inputs) -> tuple[Hidden, dict[str, WeightedSum]]:
        """Return the final hidden states, and for an MoE the balancing loss and each layer's load."""
        state = self.embed(params, inputs)
        state = self.layers(params, inputs, state)
        return self.head(params, state), self._expert_metrics(inputs, state.expert_use)

    def draft(self, params: Params, inputs: Inputs, hidden: Hidden) -> tuple[Hidden, dict[str, WeightedSum]]:
        """Run the module for multi-token prediction on the final hidden states, and return as `forward` does.

        A token's result comes from its embedding and from the state before it, and so stands in for its own
        state, a step early. An example's first token has none.
        """
        config, mtp = self.config, self.config.mtp
        assert mtp
        start, blocks = self.embed(params, inputs), mtp.blocks(config)
        inputs, before = replace(inputs, seeds=None).without_firsts()
        previous = jax.vmap(lambda row, places: row[places])(hidden, before)
        given = (start.x, previous) if mtp.joint else lax.stop_gradient((start.x, previous))
        use = None if start.expert_use is None else start.expert_use[:1]
        common = self._common(params, inputs, LayerState(start.x), [blocks])
        # As the first layer with experts, it enters their use in the one place that there is.
        number = jnp.int32(config.experts.layers[0] if config.experts else 0)

        def run(arrays: Params, embedded: Hidden, previous: Hidden) -> tuple[Hidden, Array | None]:
            scope = self._scope(arrays, number)
            both = norm(scope, embedded, "embedded_norm"), norm(scope, previous, "hidden_norm")
            x = scope.residual(scope.linear(jnp.concatenate(both, -1), JOIN))
            state = self._layer(common, blocks, arrays, number, LayerState(x, expert_use=use))
            return norm(scope, state.x, "final_norm"), state.expert_use

        own = {name.removeprefix(MTP): stack[0] for name, stack in params.items() if name.startswith(MTP)}
        drafted, use = with_remat(run, "full", scanned=False)(own, *given)
        return drafted, self._expert_metrics(inputs, use)

    def embed(self, params: Params, inputs: Inputs) -> LayerState:
        """Return what the first layer is given. To decode, put the cache in it."""
        config = self.config
        experts = self.config.experts
        x, additions = self._look_up(params, self._with_stand_ins(inputs)), None
        if inputs.images:
            x, additions = self._with_images(params, x, inputs)
        x = self._scope(params).residual(x)
        # In float32, since every layer adds to its gradient.
        embedded = x.astype(jnp.float32) if config.layer_inputs else None
        state = LayerState(config.residual.start(self._scope(params), x), embedded, additions)
        if inputs.is_decoding:
            return state
        batch, seq = inputs.tokens.shape
        shared_kv = Params()
        for layer in config.blocks:
            shared_kv |= layer.mixer.shared_kv(config, batch, seq, self.dtype)
        if experts is None or (inputs.tree is not None and inputs.counts is None):
            return replace(state, shared_kv=shared_kv)
        sources = inputs.counts_by_row.shape[-1]
        expert_use = jnp.zeros((len(experts.layers), 2, batch, sources, experts.count))
        return replace(state, shared_kv=shared_kv, expert_use=expert_use)

    def image_features(self, params: Params, pixels: Pixels, grid: Grid) -> Features:
        """Run the vision tower. What it gives for each image token has not been through the projectors."""
        return Tower.of(self._scope(params), self.frozen, self.trained).features(pixels, grid)

    def layers(
        self, params: Params, inputs: Inputs, state: LayerState, span: range | None = None
    ) -> LayerState:
        """Run the consecutive layers in `span`, or all of them, on the state that the one before left."""
        count = self.config.layers
        span = range(count) if span is None else span
        if span.step != 1 or not 0 <= span.start <= span.stop <= count:
            raise ValueError(f"{span} is not a run of consecutive layers among this model's {count}.")
        blocks = self.config.blocks if inputs.is_decoding else self.config.training_blocks
        platform = platform_of(self.mesh)
        scan = LayerScan(blocks, span, self.frozen, self.trained, self.remat, platform, inputs.is_decoding)
        if stage_count(self.mesh.shape) > 1 and not inputs.is_decoding:
            stages = Stages.of(self.config, self.frozen | self.trained, stage_count(self.mesh.shape), span)

            def layer_fn(inputs: Inputs, state: LayerState) -> LayerFn:
                return partial(self._layer, self._common(params, inputs, state, stages.blocks))

            return Pipeline(self.mesh, stages, scan)(layer_fn, params, inputs, state)
        run = scan.unrolled if self._unrolls(inputs) else partial(scan, unrolled=self.unrolled)
        common = self._common(params, inputs, state, blocks[span.start : span.stop])
        # A scan keeps its carry for each layer's backward pass, so what never changes stays out of it.
        last = run(partial(self._layer, common), params, replace(state, embedded=None, image_additions=None))
        return replace(last, embedded=state.embedded, image_additions=state.image_additions)

    def one_layer(
        self, outer: Params, inputs: Inputs, state: LayerState, blocks: Layer, own: Params, number: Array
    ) -> LayerState:
        """Run one layer from its `own` unstacked arrays. With `number` traced, like layers compile once."""
        return self._layer(self._common(outer, inputs, state, [blocks]), blocks, own, number, state)

    def head(self, params: Params, state: LayerState) -> Hidden:
        """Return the final hidden states, from which `logits`, `scores` and the fused losses go on."""
        x = self.config.residual.finish(self._scope(params), state.x)
        # Scaled here, the logits need nothing of the cross-entropy's kernel.
        return x if self.config.logit_scale == 1 else scaled(x, self.config.logit_scale)

    def head_matrix(self, params: Params) -> Float[Array, "vocab hidden"]:
        name = self.config.head_name
        head = assemble(params, name, "float32") if self.trains_head else params[name]
        head = self.tuning.lora.merged(head, params, name) if self.tuning.lora else head
        if f"{name}.rows" in params:
            head = with_token_rows(head, jnp.arange(len(head)), self.tuning.tokens, params[f"{name}.rows"])
        return head

    def loss_head(self, params: Params) -> Head:
        """Return the head as the fused losses take it."""
        name, matrix = self.config.head_name, self.head_matrix(params)
        if [each for each in self.trained if stands_for(each) == name] != [f"{name}.rows"]:
            return matrix
        return TrainedRows(jax.lax.stop_gradient(matrix), params[f"{name}.rows"], self.tuning.tokens)

    def logits(self, params: Params, hidden: Float[Array, "... hidden"]) -> Float[Array, "... vocab"]:
        head = self.head_matrix(params).astype(self.dtype)
        logits = jnp.einsum("...d,vd->...v", hidden, head, preferred_element_type=jnp.float32)
        return capped(logits, self.config.logit_softcap)

    def scores(
        self, params: Params, hidden: Hidden, tokens: PerToken, segments: PerToken
    ) -> Float[Array, "batch seq"]:
        """Return each example's score at the token that gives it, and 0 at every other."""
        assert self.config.score
        places = jnp.arange(tokens.shape[1])
        pad = self.config.score.pad
        candidates = jnp.where(tokens != (-1 if pad is None else pad), places, -1)
        last = jax.vmap(lambda row, ids: jax.ops.segment_max(row, ids, len(row) + 1)[ids])(
            candidates, segments
        )
        each = (hidden.astype(jnp.float32) * self.head_matrix(params)[0].astype(jnp.float32)).sum(-1)
        return jnp.where(places == last, each, 0)

    def _layer(
        self, common: _Common, blocks: Layer, arrays: Params, number: Array, state: LayerState
    ) -> LayerState:
        inputs, residual = common.inputs, self.config.residual
        mixer, mlp = blocks
        config = residual.around(self.config, mixer)
        scope = replace(self._scope(arrays, number, inputs.seeds), config=config)
        x = checkpoint_name(state.x, "layer_input")

        if not mixer.is_absent:
            normed = residual.read(scope, x, "attention")
            out, state = inputs.mix(mixer, scope, normed, common.prepared[mixer], state)
            x = checkpoint_name(residual.add(scope, x, out, "attention"), "after_attention")
        if mlp.is_absent:
            return replace(state, x=scope.residual(x))

        out, used = self._feed_forward(common, mlp, scope, x)
        x = scope.residual(residual.add(scope, x, out, "mlp"))

        if config.layer_inputs:
            assert common.embedded is not None
            x += config.layer_inputs.forward(scope, x, inputs.tokens, common.embedded, common.outer)
        if (additions := common.image_additions) is not None:
            x += jnp.take(additions, number, axis=2, mode="fill", fill_value=0)
        if config.layer_scales:
            x = scaled(x, lax.stop_gradient(scope.weight("layer_scale", "float32")))
        return replace(state, x=x, expert_use=self._with_use(state.expert_use, used, number))

    def _feed_forward(
        self, common: _Common, mlp: FeedForward, scope: Scope, x: Hidden
    ) -> tuple[Hidden, ExpertUse | None]:
        """Run the MLP with its norm; under `remat: tiled`, on a part of the tokens at a time."""

        def run(x: Hidden, counts: Counts, seeds: Seeds | None) -> tuple[Hidden, ExpertUse | None]:
            own = replace(scope, seeds=seeds)
            normed = x if mlp.normalises_input else self.config.residual.read(own, x, "mlp")
            return mlp.forward(own, normed, counts)

        if self.remat in TILED and not common.inputs.is_decoding:
            return in_tiles(run, tile_count(x.shape[1], self.mesh.shape), x, common.counts, scope.seeds)
        return run(x, common.counts, scope.seeds)

    def _expert_metrics(self, inputs: Inputs, expert_use: Array | None) -> dict[str, WeightedSum]:
        if self.config.experts is None or expert_use is None:
            return {}
        tokens = inputs.sum_by_source(inputs.counts_by_row.sum(1)[..., None])[:, 0]
        return self.config.experts.metrics(inputs.sum_by_source(expert_use), tokens)

    def _with_use(self, expert_use: Array | None, used: ExpertUse | None, layer: Array) -> Array | None:
        """Enter how one layer used its experts, if it has any and they are counted."""
        experts = self.config.experts
        if experts is None or expert_use is None or used is None:
            return expert_use
        return lax.dynamic_update_index_in_dim(expert_use, used, index_in(experts.layers, layer), 0)

    def _common(self, params: Params, inputs: Inputs, state: LayerState, layers: Sequence[Layer]) -> _Common:
        if inputs.tree is not None and (problem := tree_problem(self.config, self.kernels.attention_name)):
            raise ValueError(f"The decoder was given a tree of examples, but {problem}.")
        positions = constrain(inputs.positions, self.mesh, "batch", "seq")
        mixers = dict.fromkeys(layer.mixer for layer in layers)
        for_rope = inputs.rope_positions(self.config)
        for_rope = constrain(for_rope, self.mesh, *("batch", "seq", None)[: for_rope.ndim])
        prepared = {
            each: each.prepare(for_rope if isinstance(each, Attention) else positions) for each in mixers
        }
        constants = self._scope(params), state.embedded, state.image_additions
        return _Common(self._with_stand_ins(inputs), inputs.counts_by_row, prepared, *constants)

    def _with_stand_ins(self, inputs: Inputs) -> Inputs:
        """Give the images' tokens an id that every table has a row for."""
        if inputs.images is None:
            return inputs
        if self.config.vision is None:
            raise ValueError("The decoder was given images, but its model was opened without the tower.")
        tokens = jnp.where(inputs.images.slots > 0, self.config.vision.stand_in_token, inputs.tokens)
        return replace(inputs, tokens=tokens)

    def _with_images(self, params: Params, x: Hidden, inputs: Inputs) -> tuple[Hidden, Array | None]:
        """Put the images' embeddings among the text's, and return what DeepStack adds later."""
        vision, images = self.config.vision, inputs.images
        assert vision and images
        if (features := images.features) is None:
            assert images.pixels is not None
            features = self.image_features(params, images.pixels, images.grid)
        elif self.trains_tower and not inputs.is_decoding:
            raise ValueError("The tower trains, so the decoder needs the images' pixels, not their features.")
        scope = replace(self._scope(params), config=vision.encoder, kernels=Kernels())
        parts = jnp.split(features.astype(self.dtype), len(vision.projectors), axis=-1)
        embeddings, *additions = (
            scope.residual(images.in_text(projector.forward(scope, part, prefix)))
            for (prefix, projector), part in zip(vision.projectors.items(), parts, strict=True)
        )
        x = jnp.where(images.slots[..., None] > 0, embeddings, x)
        return x, jnp.stack(additions, axis=2) if additions else None

    def _unrolls(self, inputs: Inputs) -> bool:
        """In a loop, a GPU copies each layer's weights for each token. Unrolled, FSDP gathers all at once."""
        is_one_token = inputs.is_decoding and inputs.tokens.shape[1] == 1
        has_whole_weights = all(self.mesh.shape[axis] == 1 for axis in (*STORAGE_AXES, "pp"))
        return is_one_token and has_whole_weights and platform_of(self.mesh) == "gpu"

    def _look_up(self, params: Params, inputs: Inputs) -> Hidden:
        tokens = inputs.tokens
        x = look_up(params["embedding"], ("vocab", "hidden"), tokens, self.mesh, self.dtype)
        if (lora := self.tuning.lora) and "embedding.lora_a" in params:
            low = look_up(params["embedding.lora_b"], ("vocab", None), tokens, self.mesh, self.dtype)
            x += lora.scale * low @ params["embedding.lora_a"]
            x = x * lora.gain(params["embedding"], params, "embedding") if lora.dora else x
        if "embedding.rows" in params:
            x = with_token_rows(x, tokens, self.tuning.tokens, params["embedding.rows"])
        x *= self.config.embedding_scale
        if self.config.learned_positions:
            positions = constrain(inputs.positions, self.mesh, "batch", "seq")
            x += look_up(params["positions"], (None, "hidden"), positions, self.mesh, self.dtype)
        return x.astype(self.dtype)

    def _scope(self, arrays: Params, layer: Array | None = None, seeds: Seeds | None = None) -> Scope:
        """With no `layer`, `arrays` are those outside the layers."""
        layer = jnp.int32(0) if layer is None else layer
        weights = describe_weights(self.config) | self.frozen | self.trained
        axes = {
            in_layer(name).removeprefix(MTP): weight.axes[bool(weight.layers) :]
            for name, weight in weights.items()
        }
        shared = self.config, self.mesh, self.dtype, self.kernels
        return Scope(*shared, arrays, axes, self.tuning.lora, assemble, layer, seeds)
