"""A language model's linear layers by their Hugging Face names, for LoRA and sparse training."""

import re
from collections.abc import Iterable

from edtrainer.io.errors import UserError
from edtrainer.models.families import Architecture
from edtrainer.models.families.multimodal import INSIDE
from edtrainer.models.tuning.selection import Selection, Unit
from edtrainer.models.tuning.tuning import Tuning

ALL_LINEAR = "all-linear"


def units(architecture: Architecture) -> dict[str, Unit]:
    """List the linear layers in the order that they run, without experts, routers and a tied head."""
    weights = architecture.weights
    return {
        module: Unit(weights[name].shape[:-3:-1], f"{name}_bias" in weights)
        for module, (name, _) in _places(architecture).items()
    }


def sparse_tuning(architecture: Architecture, selection: Selection, frozen_dtype: str) -> Tuning:
    places = _places(architecture)
    parts = tuple((*place, selection[module]) for module, place in places.items() if module in selection)
    return Tuning(frozen_dtype, parts=parts)


def adaptable(architecture: Architecture) -> dict[str, str]:
    """The matrices that can have an adapter, and each one's path within its layer."""
    return {
        name: module.partition("{}.")[2]
        for name, weight in architecture.weights.items()
        if weight.role == "matrix" and weight.stacked == 1
        if isinstance(module := architecture.family.modules[name], str)
    }


def find_targets(architecture: Architecture, asked: Iterable[str]) -> tuple[str, ...]:
    """As in PEFT, a name stands for every module whose path ends with it."""
    unadapted, found = architecture.family.unadapted, set()
    paths = {name: path for name, path in adaptable(architecture).items() if name not in unadapted}
    for target in asked:
        matches = {name for name, path in paths.items() if target == ALL_LINEAR or _ends_with(path, target)}
        if not matches:
            raise UserError(
                f"lora.targets: this model has no layer {target!r} that can have an adapter. "
                f"Choose from: {', '.join(dict.fromkeys(paths.values()))}, {ALL_LINEAR}."
            )
        found |= matches
    return tuple(name for name in paths if name in found)


def target_names(architecture: Architecture, targets: Iterable[str]) -> list[str]:
    """Names that PEFT matches with `targets` and nothing else, short where that is so."""
    paths, modules = adaptable(architecture), architecture.family.modules
    others = [str(modules[name]) for name in architecture.weights if name in modules and name not in targets]
    names = (
        paths[name] if any(_ends_with(other, last) for other in others) else last
        for name in targets
        for last in [paths[name].rpartition(".")[2]]
    )
    return list(dict.fromkeys(names))


def peft_targets(architecture: Architecture, targets: Iterable[str]) -> list[str] | str:
    """Return PEFT's `target_modules`. Beside towers, whose layers have the same names, it is a regex."""
    modules, paths = architecture.family.modules, adaptable(architecture)
    if not str(modules["embedding"]).startswith(INSIDE):
        return target_names(architecture, targets)
    choices = "|".join(dict.fromkeys(re.escape(paths[name]) for name in targets))
    return rf"{re.escape(INSIDE)}layers\.\d+\.({choices})"


def _ends_with(path: str, end: str) -> bool:
    return f".{path}".endswith(f".{end}")


def _places(architecture: Architecture) -> dict[str, tuple[str, int]]:
    weights, matrices = architecture.weights, adaptable(architecture)
    places = {
        architecture.module(name, (weights[name].layers.index(layer),)): (name, layer)
        for layer in range(architecture.config.layers)
        for name in matrices
        if layer in weights[name].layers
    }
    return places | ({architecture.module("head", ()): ("head", 0)} if "head" in weights else {})
