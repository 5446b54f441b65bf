"""From a command's options to which weights train."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from edtrainer.config.tuning import TuningOptions
from edtrainer.io.errors import UserError
from edtrainer.models.hf.adapters import Adapted
from edtrainer.models.hf.units import ALL_LINEAR, find_targets, sparse_tuning, target_names, units
from edtrainer.models.tuning.selection_file import read_selection
from edtrainer.models.tuning.tuning import BITS, Lora, Tuning
from edtrainer.pretrained.source import ModelSource


def lora_defaults(options: TuningOptions, source: ModelSource) -> dict[str, Any]:
    """Values for the `lora` options that are unset. An adapter goes on training as it was made."""
    given = options.lora
    if not source.base or options.trainable:
        return {"lora.alpha": 2.0 * given.rank, "lora.targets": [ALL_LINEAR]} if given.rank else {}
    weights = source.weights()
    assert isinstance(weights, Adapted)
    own, targets = weights.lora, target_names(source.architecture, weights.lora.targets)
    asked = given.rank, given.alpha, given.targets and find_targets(source.architecture, given.targets)
    if any(value not in (None, kept) for value, kept in zip(asked, vars(own).values(), strict=True)):
        raise UserError(
            f"lora: {source.name} is an adapter with rank {own.rank}, alpha {own.alpha:g} and targets "
            f"{', '.join(targets)}. Leave out the lora options to train it further; or merge it first, "
            "with `edtrainer export`, to start a new one."
        )
    return {"lora.rank": own.rank, "lora.alpha": own.alpha, "lora.targets": targets}


def choose_tuning(options: TuningOptions, source: ModelSource, stored_dtype: Callable[[], str]) -> Tuning:
    """`stored_dtype` is asked only if something is frozen, since the answer may take a download."""
    architecture, lora = source.architecture, options.lora
    if options.trainable:
        # The search saw the model before any tokens were added.
        selection = read_selection(options.trainable, units((source.stored or source).architecture))
        return replace(sparse_tuning(architecture, selection, stored_dtype()), tokens=source.tokens)
    if lora.rank:
        targets = find_targets(architecture, lora.targets or [ALL_LINEAR])
        adapter = Lora(lora.rank, lora.alpha or 2.0 * lora.rank, targets)
        return Tuning(stored_dtype(), BITS[options.quantize], adapter, tokens=source.tokens)
    for name, value in {
        "quantize": options.quantize,
        "lora.alpha": lora.alpha,
        "lora.targets": lora.targets,
    }.items():
        if value:
            raise UserError(f"{name} has no effect without LoRA. Add --lora.rank, such as 16.")
    return Tuning()
