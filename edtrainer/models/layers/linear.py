"""The linear layer with LoRA, and how a block reads its weights, however they are stored."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh
from jaxtyping import Array, Float

from edtrainer.kernels.choice import Kernels
from edtrainer.kernels.matmul import project
from edtrainer.models.layers.weight import Params
from edtrainer.sharding.rules import Axes, constrain

if TYPE_CHECKING:
    from edtrainer.models.config import DecoderConfig

Hidden = Float[Array, "batch seq hidden"]


@dataclass(frozen=True)
class Scope:
    """What a block runs with: one layer's arrays, and the model's settings."""

    config: "DecoderConfig"
    mesh: Mesh
    dtype: str
    kernels: Kernels
    arrays: Params
    axes: Mapping[str, Axes]
    lora_scale: float
    # (arrays, name, dtype) -> the weight, from its quantised codes or its trained slices.
    assemble: Callable[[Params, str, str], Array]
    # The layer's number.
    layer: Array

    def linear(self, x: Float[Array, "batch seq inputs"], name: str) -> Float[Array, "batch seq outputs"]:
        """Apply the matrix `name`, with its LoRA adapter and its bias if it has them."""
        outputs, inputs = self.axes[name]
        x = constrain(x, self.mesh, "batch", "seq", inputs)
        y = project(x, self.weight(name), self.mesh, self.kernels.matmul_dtype)
        if f"{name}.lora_a" in self.arrays:
            a, b = (self._gathered(f"{name}.lora_{side}", self.dtype) for side in "ab")
            low = checkpoint_name(project(x, a, self.mesh) * self.lora_scale, "lora")
            y += project(low, b, self.mesh)
        if f"{name}_bias" in self.arrays:
            y += self.weight(f"{name}_bias")
        # `residual` shards a block's output, so that tensor parallelism needs only a reduce-scatter.
        return y if outputs == "hidden" else constrain(y, self.mesh, "batch", "seq", outputs)

    def weight(self, name: str, dtype: str | None = None) -> Array:
        """Return a weight, gathered from its FSDP shards."""
        dtype = dtype or self.dtype
        own = {key: self._gathered(key, dtype) for key in self.arrays if key.partition(".")[0] == name}
        return constrain(self.assemble(own, name, dtype), self.mesh, *self.axes[name])

    def residual(self, x: Hidden) -> Hidden:
        """Shard `x` as the residual stream is."""
        return constrain(x, self.mesh, "batch", "residual_seq", "hidden")

    def _gathered(self, key: str, dtype: str) -> Array:
        array = self.arrays[key]
        # Cast before the gather, which then moves half the bytes.
        if not key.endswith((".codes", ".scales")):
            array = array.astype(dtype)
        return constrain(array, self.mesh, *self.axes[key])
