"""Turn the arrays of a tuned model back into plain weights."""

from functools import partial

import jax
import numpy as np

from edtrainer.hf.weights.naming import Index, ReadTensor
from edtrainer.models.config import DecoderConfig
from edtrainer.models.tuning.tuning import Tuning, assemble, in_layer, stands_for
from edtrainer.models.weights import Params, describe_weights
from edtrainer.sharding.mesh import platform_of, stage_count
from edtrainer.sharding.rules import replicated


def read_from_devices(arrays: Params) -> ReadTensor:
    """Gather one tensor at a time from sharded stacks. Every host must make the same reads."""
    mesh = next(iter(arrays.values())).sharding.mesh  # type: ignore[attr-defined]
    if mesh.size == 1 and platform_of(mesh) == "cpu":
        return lambda name, index: np.asarray(arrays[name])[index]  # A view, with nothing to compile.
    stages = stage_count(mesh.shape)

    @partial(jax.jit, out_shardings=replicated(mesh))
    def gather(stack: jax.Array, index: Index) -> jax.Array:
        if stages == 1 or not index or len(stack) % stages:
            return stack[index]
        # To index layers that lie on several stages, the compiler would gather the whole stack.
        stage, layer = divmod(index[0], len(stack) // stages)
        one_from_each = stack.reshape(stages, -1, *stack.shape[1:])[:, layer, *index[1:]]
        return jax.lax.with_sharding_constraint(one_from_each, replicated(mesh))[stage]

    return lambda name, index: np.asarray(gather(arrays[name], index))


def read_merged(config: DecoderConfig, tuning: Tuning, read: ReadTensor) -> ReadTensor:
    """From a reader of the tuned model's arrays, one of its plain weights in float32."""
    whole = describe_weights(config)
    stored = tuning.frozen(config) | tuning.trained(config)

    def merged(name: str, index: Index) -> np.ndarray:
        arrays = {}
        for key, weight in stored.items():
            if stands_for(key) == name and not index:
                arrays[key] = read(key, ())
            elif stands_for(key) == name and (layer := whole[name].layers[index[0]]) in weight.layers:
                arrays[in_layer(key)] = read(key, (weight.layers.index(layer), *index[1:]))
        tensor = np.asarray(assemble(arrays, name, "float32"))  # type: ignore[arg-type]
        if f"{name}.rows" in arrays:
            tensor = tensor.copy()
            tensor[list(tuning.tokens)] = arrays[f"{name}.rows"]
        return tuning.lora.merged(tensor, arrays, name) if tuning.lora else tensor

    return merged
