"""The arrays that a run starts from. Those that it needs again are saved once, outside its checkpoints."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np

from edtrainer.engine.checkpoints import Checkpoints, read_progress, restore_params
from edtrainer.engine.state import TrainState
from edtrainer.io.errors import UserError
from edtrainer.io.files import remove_folder
from edtrainer.models.decoder import Decoder
from edtrainer.models.weights import Params, Weight, abstract, random_params
from edtrainer.pretrained.source import ModelSource
from edtrainer.runs.folder import RunFolder
from edtrainer.sharding.hosts import Hosts
from edtrainer.sharding.rules import replicated

# Gives the trained arrays and the frozen ones.
Load = Callable[[], tuple[Params, Params]]


def starting_arrays(source: ModelSource, decoder: Decoder, init: str, seed: int) -> Load:
    """Checks the weights now, and gives a function that reads them."""
    config, tuning, mesh = decoder.config, decoder.tuning, decoder.mesh
    if init == "random":
        return lambda: (random_params(config, mesh, seed), {})
    return partial(source.weights().start, tuning, mesh, seed)


@dataclass(frozen=True)
class SavedStart:
    run: RunFolder
    decoder: Decoder
    hosts: Hosts

    def save(self, arrays: Params) -> None:
        """Call this before the run's first checkpoint. It replaces what an earlier launch left."""
        self.hosts.from_leader(partial(remove_folder, self.run.start.parent))
        if arrays:
            zero = jax.device_put(np.int32(0), replicated(self.decoder.mesh))
            with Checkpoints(self.run.start.parent, 1, self.hosts) as folder:
                folder.save(0, TrainState(zero, zero, arrays, ()), None)
                folder.completed(wait=True)

    def restore(self, weights: dict[str, Weight]) -> Params:
        with _explained():
            return restore_params(self.run.start, abstract(weights, self.decoder.mesh)) if weights else {}

    def checksums(self) -> dict[str, int]:
        with _explained():
            return read_progress(self.run.start)["checksums"]


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(
            f"{error}\nIt holds the weights that the run started from. Restore it from a copy, or from a "
            "new run of one step with the same options."
        ) from None
