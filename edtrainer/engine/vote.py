"""Agree between hosts through the devices, which is quick enough for every step."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from edtrainer.sharding.rules import replicated


class Vote:
    def __init__(self, mesh: Mesh) -> None:
        self._by_device = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self._largest = jax.jit(lambda votes: votes.max(0), out_shardings=replicated(mesh))

    def cast(self, *own: int) -> jax.Array:
        """Queue the maximum of each value over all hosts. Only reading the result waits."""
        shape = (self._by_device.mesh.size, len(own))
        votes = jax.make_array_from_callback(shape, self._by_device, lambda _: np.array([own], np.int32))
        return self._largest(votes)
