"""The module for multi-token prediction, which all but training know only as carried tensors."""

from collections.abc import Collection
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from edtrainer.hf.weights.carried_tower import CarriedFiles
from edtrainer.hf.weights.loading import Tensors, Unread, WeightSource, start_trained
from edtrainer.hf.weights.naming import Index, Naming, ReadTensor
from edtrainer.hf.weights.writing import export_dtype, rounded
from edtrainer.io.errors import UserError
from edtrainer.models.families import Architecture
from edtrainer.models.families.mtp import mtp_family, with_mtp
from edtrainer.models.mtp_config import MTP
from edtrainer.models.tuning.tuning import Tuning
from edtrainer.models.weights import Params


def find_mtp(architecture: Architecture, carried: Tensors) -> tuple[Naming, list[str]]:
    """Return the naming that fits the module's tensors best, and what does not fit it.

    It need not be the model's own: Qwen3.5 fuses the model's experts, and not the module's.
    """
    tried = []
    for naming in Naming.possible(architecture):
        problems = []
        for name in _tensor_names(naming):
            if name not in carried:
                problems.append(f"{name} is missing")
            elif carried[name].shape != naming.shape(name):
                problems.append(f"{name} has shape {carried[name].shape}, not {naming.shape(name)}")
        tried.append((naming, problems))
        if not problems:
            break
    return min(tried, key=lambda each: len(each[1]))


def require_mtp(architecture: Architecture, carried: Tensors) -> Naming:
    naming, problems = find_mtp(architecture, carried)
    if problems:
        raise UserError(
            f"mtp.weight: the model has no whole module for multi-token prediction: {problems[0]}. "
            "Leave the option out, or use the model's original files."
        )
    return naming


def with_mtp_as(dtype: str | None, model: Architecture, carried: Tensors) -> Tensors:
    """Give the module among the `carried` tensors the type that is asked for the model, if any is."""
    if not (dtype and (family := mtp_family(model))):
        return carried
    naming, problems = find_mtp(with_mtp(model), carried)
    if problems:
        return carried
    names = [name for name in _tensor_names(naming) if not naming.is_exact(name)]
    names += carried.keys() & {pattern.format(model.config.layers) for pattern in family.copies.values()}

    def cast(name: str) -> np.ndarray:
        return rounded(name, carried[name].read(), dtype)

    return carried | {name: Unread(carried[name].shape, partial(cast, name)) for name in names}


def trained_tensors(architecture: Architecture, read: ReadTensor, before: Tensors) -> Tensors:
    """Return the module as `read` gives it, under the names that it had among the tensors `before`."""
    naming, problems = find_mtp(architecture, before)
    naming = Naming.published(architecture) if problems else naming
    config, family = architecture.config, mtp_family(architecture)
    assert family
    dtype = jnp.dtype(export_dtype(architecture, None) or "float32")

    def gathered(name: str) -> np.ndarray:
        return np.asarray(naming.gather(name, read), None if naming.is_exact(name) else dtype, order="C")

    def table(name: str) -> np.ndarray:
        return np.asarray(read(config.head_name if name == "head" else name, ()), dtype, order="C")

    tensors = {name: Unread(naming.shape(name), partial(gathered, name)) for name in _tensor_names(naming)}
    for ours, pattern in family.copies.items():
        # Servers read these in place of the model's own.
        if (name := pattern.format(config.layers)) in before or problems:
            tensors[name] = Unread((config.vocab, config.width), partial(table, ours))
    return tensors


def _tensor_names(naming: Naming) -> list[str]:
    return [name for name, held in naming.sources.items() if held[0][0].startswith(MTP)]


class WithMtp(WeightSource):
    """A model's weights, and the module's from the tensors that it carries."""

    def __init__(self, model: WeightSource) -> None:
        self._model, self.architecture = model, with_mtp(model.architecture)
        carried = model.carried()
        self._files = CarriedFiles(carried)
        self._naming = require_mtp(self.architecture, carried)

    def tensor(self, name: str, index: Index, part: tuple[slice, ...] = ()) -> np.ndarray:
        if name.startswith(MTP):
            return self._naming.read(self._files, name, index, part)
        return self._model.tensor(name, index, part)

    def carried(self) -> Tensors:
        return self._model.carried()

    def frozen(self, tuning: Tuning, mesh: Mesh, names: Collection[str] | None = None) -> Params:
        names = tuning.frozen(self.architecture.config) if names is None else names
        own = super().frozen(tuning, mesh, _of_module(names))
        return own | self._model.frozen(tuning, mesh, [name for name in names if name not in own])

    def start(self, tuning: Tuning, mesh: Mesh, seed: int = 0) -> tuple[Params, Params]:
        config = self.architecture.config
        trained, frozen = self._model.start(tuning, mesh, seed)
        frozen |= self.frozen(tuning, mesh, _of_module(tuning.frozen(config)))
        names = _of_module(tuning.trained(config))
        if not tuning.lora:
            return trained | {name: self.stack(name, mesh, "float32") for name in names}, frozen
        return trained | start_trained(config, tuning, frozen, mesh, seed, names), frozen


def _of_module(names: Collection[str]) -> list[str]:
    return [name for name in names if name.startswith(MTP)]
