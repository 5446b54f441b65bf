"""A second, frozen model that runs in the step, on the same mesh and batch as the one that trains."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from edtrainer.models.decoder import Decoder
from edtrainer.models.families import Architecture
from edtrainer.models.tuning.tuning import Tuning
from edtrainer.models.weights import Params, Weight

T = TypeVar("T")
# Its arrays lie among the step's frozen ones, under this prefix.
_PREFIX = "teacher/"


@dataclass(frozen=True)
class Teacher:
    architecture: Architecture
    tuning: Tuning

    @property
    def weights(self) -> dict[str, Weight]:
        return as_teachers(self.tuning.frozen(self.architecture.config))

    def beside(self, decoder: Decoder, params: Params) -> tuple[Decoder, Params]:
        """Return its own decoder and arrays, given the student's decoder and all of the step's arrays."""
        own = {name.removeprefix(_PREFIX): params[name] for name in self.weights}
        # It has no backward pass, so it need keep nothing.
        return replace(decoder, config=self.architecture.config, tuning=self.tuning, remat="full"), own


def as_teachers(arrays: Mapping[str, T]) -> dict[str, T]:
    return {_PREFIX + name: array for name, array in arrays.items()}
