"""Run a model of any size on one device, with only one layer's weights on it at a time."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from edtrainer.models.decoder import Decoder
from edtrainer.models.inputs import Images, Inputs, LayerState
from edtrainer.models.tuning.tuning import in_layer
from edtrainer.models.weights import Params, Weight

Arrays = dict[str, np.ndarray]


def read_layers(
    decoder: Decoder, read: Callable[[str, tuple[int, ...]], np.ndarray], window_bytes: int = 0
) -> Iterator[Arrays]:
    """Yield the arrays outside the decoder's layers, and then each layer's. The reads come in a fixed order.

    As many layers as fit in `window_bytes` are read together, stack by stack, as a checkpoint is stored.
    """
    weights: Mapping[str, Weight] = dict(sorted((decoder.frozen | decoder.trained).items()))

    def gathered(name: str, index: tuple[int, ...]) -> np.ndarray:
        weight = weights[name]
        array = np.empty(weight.shape[len(index) :], weight.dtype)
        for expert in np.ndindex(weight.shape[len(index) : weight.stacked]):
            array[expert] = read(name, (*index, *expert))
        return array

    stacks = {name: weight for name, weight in weights.items() if weight.layers and not weight.vision}
    yield {name: gathered(name, ()) for name in weights if name not in stacks}
    layer_bytes = sum(4 * weight.size // len(weight.layers) for weight in stacks.values())
    count = decoder.config.layers
    size = max(1, window_bytes // layer_bytes)
    for start in range(0, count, size):
        window: dict[int, Arrays] = {layer: {} for layer in range(start, min(start + size, count))}
        for name, weight in stacks.items():
            for at, layer in enumerate(weight.layers):
                if layer in window:
                    window[layer][in_layer(name)] = gathered(name, (at,))
        yield from (window.pop(layer) for layer in list(window))


def logits_by_layer(
    decoder: Decoder,
    arrays: Iterator[Arrays],
    tokens: Int[np.ndarray, "batch seq"],
    images: Images | None = None,
) -> Float[np.ndarray, "batch seq vocab"]:
    """Return the logits after each token. `arrays` come from `read_layers`."""
    device = NamedSharding(decoder.mesh, PartitionSpec())

    def put(read: Arrays) -> Params:
        """One at a time, so that no two copies of them all are held."""
        return {name: jax.device_put(read.pop(name), device).block_until_ready() for name in list(read)}

    outer = put(next(arrays))
    positions = np.broadcast_to(np.arange(tokens.shape[1], dtype=np.int32), tokens.shape)
    inputs = Inputs(tokens, np.ones_like(tokens), positions, images=images)  # type: ignore[arg-type]
    with jax.default_matmul_precision("highest"):
        state = jax.device_get(_embed(decoder, outer, inputs))
        for number, blocks in enumerate(decoder.config.training_blocks):
            own = put(next(arrays))
            state = jax.device_get(_one_layer(decoder, outer, inputs, state, blocks, own, np.int32(number)))
            del own  # Before the next layer is read: one of a large MoE takes tens of GiB.
        return np.asarray(_logits(decoder, outer, state))


_embed = jax.jit(Decoder.embed, static_argnames="self")
_one_layer = jax.jit(Decoder.one_layer, static_argnames=("self", "blocks"))


@partial(jax.jit, static_argnames="decoder")
def _logits(decoder: Decoder, outer: Params, state: LayerState) -> Float[Array, "batch seq vocab"]:
    return decoder.logits(outer, decoder.head(outer, state))
