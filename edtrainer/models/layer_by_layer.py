"""Run a model of any size on one device, with only one layer's weights on it at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from edtrainer.models.decoder import Decoder
from edtrainer.models.layers.interface import Layer
from edtrainer.models.scan import LayerFn
from edtrainer.models.tuning.tuning import in_layer
from edtrainer.models.weights import Params, Weight

Arrays = dict[str, np.ndarray]
WINDOW_BYTES = 2 * 2**30


def read_layers(
    decoder: Decoder, read: Callable[[str, tuple[int, ...]], np.ndarray], window_bytes: int = WINDOW_BYTES
) -> Iterator[Arrays]:
    """Yield the arrays outside the layers, and then each layer's. The reads come in a fixed order.

    As many layers as fit in `window_bytes` are read together, stack by stack, as a checkpoint is stored.
    """
    weights: Mapping[str, Weight] = dict(sorted((decoder.frozen | decoder.trained).items()))

    def gathered(name: str, index: tuple[int, ...]) -> np.ndarray:
        weight = weights[name]
        array = np.empty(weight.shape[len(index) :], weight.dtype)
        for expert in np.ndindex(weight.shape[len(index) : weight.stacked]):
            array[expert] = read(name, (*index, *expert))
        return array

    yield {name: gathered(name, ()) for name, weight in weights.items() if not weight.layers}
    layer_bytes = sum(4 * weight.size // len(weight.layers) for weight in weights.values() if weight.layers)
    count, size = decoder.config.layers, max(1, window_bytes // layer_bytes)
    for start in range(0, count, size):
        window: dict[int, Arrays] = {layer: {} for layer in range(start, min(start + size, count))}
        for name, weight in weights.items():
            for at, layer in enumerate(weight.layers):
                if layer in window:
                    window[layer][in_layer(name)] = gathered(name, (at,))
        yield from (window.pop(layer) for layer in list(window))


def logits_by_layer(
    decoder: Decoder, arrays: Iterator[Arrays], tokens: Int[np.ndarray, "batch seq"]
) -> Float[np.ndarray, "batch seq vocab"]:
    """Return the logits after each token. `arrays` come from `read_layers`."""
    put = partial(jax.device_put, device=NamedSharding(decoder.mesh, PartitionSpec()))
    outer, carry = put(next(arrays)), None
    with jax.default_matmul_precision("highest"):
        for number, blocks in enumerate(decoder.config.training_blocks):
            inputs = decoder, blocks, outer, tokens, put(next(arrays)), np.int32(number)
            if carry is None:  # A stand-in, so that the first layer needs no program of its own.
                shapes, _ = _one_layer.eval_shape(*inputs, None)
                carry = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
            carry, hidden = jax.device_get(_one_layer(*inputs, carry))
            del inputs  # Before the next layer is read: one of a large MoE takes tens of GiB.
        return np.asarray(_logits(decoder, outer, hidden))


@partial(jax.jit, static_argnums=(0, 1))
def _one_layer(
    decoder: Decoder, blocks: Layer, outer: Params, tokens: Array, own: Params, number: Array, carry: Any
) -> tuple[Any, Array]:
    """Return what passes to the next layer, and the final hidden states if there is none."""

    def scan(layer_fn: LayerFn, _: Params, first: Any) -> Any:
        nonlocal carry
        before = first if carry is None else jax.tree.map(partial(jnp.where, number == 0), first, carry)
        carry = layer_fn(blocks, own, number, before)
        return carry

    positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    hidden = replace(decoder, scan=scan).hidden(outer, tokens, jnp.ones_like(tokens), positions)
    return carry, hidden


_logits = jax.jit(Decoder.logits, static_argnums=0)
