"""From a command's options to which weights train."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from edtrainer.config.tuning import LoraOptions, TuningOptions
from edtrainer.io.errors import UserError
from edtrainer.models.hf.adapters import Adapted
from edtrainer.models.hf.units import (
    ALL_LINEAR,
    find_modules,
    find_targets,
    is_parameter,
    saved_modules,
    sparse_tuning,
    target_names,
    unfrozen,
    units,
)
from edtrainer.models.layers.lora import Lora
from edtrainer.models.tuning.selection_file import LORA, read_trainable
from edtrainer.models.tuning.tuning import BITS, TABLES, Tuning
from edtrainer.pretrained.source import ModelSource


def lora_defaults(options: TuningOptions, source: ModelSource) -> dict[str, Any]:
    """Values for the `lora` options that are unset. An adapter goes on training as it was made."""
    given = options.lora
    if not source.base or options.freeze or (options.trainable and not given.rank):
        return {"lora.alpha": _alpha(given), "lora.targets": [ALL_LINEAR]} if given.rank else {}
    weights, architecture = source.weights(), source.architecture
    assert isinstance(weights, Adapted)
    own, whole = weights.lora, weights.tuning.whole
    # PEFT's rsLoRA is read as plain LoRA with a larger alpha.
    alpha = own.alpha / math.sqrt(own.rank) if given.rslora else own.alpha
    pairs = [
        (given.rank, own.rank),
        (given.alpha and round(given.alpha, 9), round(alpha, 9)),
        (given.targets and find_targets(architecture, given.targets), own.targets),
        (given.dora, own.dora),
        (given.modules_to_save and find_modules(architecture, given.modules_to_save), whole),
    ]
    targets, saved = target_names(architecture, own.targets), saved_modules(architecture, whole)
    if any(asked not in (None, kept) for asked, kept in pairs):
        raise UserError(
            f"lora: {source.name} is an adapter with rank {own.rank}, alpha {own.alpha:g} and targets "
            f"{', '.join(targets)}. Leave out the lora options to train it further; or merge it first, "
            "with `edtrainer export`, to start a new one."
        )
    values = {
        "rank": own.rank,
        "alpha": alpha,
        "targets": targets,
        "dora": own.dora,
        "modules_to_save": saved,
    }
    return {f"lora.{name}": value for name, value in values.items() if value}


def choose_tuning(options: TuningOptions, source: ModelSource, stored_dtype: Callable[[], str]) -> Tuning:
    """`stored_dtype` is asked only if something is frozen, since the answer may take a download."""
    architecture, lora = source.architecture, options.lora
    if options.trainable:
        # The search saw the model before any tokens were added.
        found = read_trainable(options.trainable, units((source.stored or source).architecture))
        if found != LORA and (options.quantize or lora.model_dump(exclude_defaults=True)):
            raise UserError("trainable and lora each say which weights train. Keep one.")
        if found == LORA and not lora.rank:
            raise UserError(
                f'{options.trainable}: it says "{LORA}", and its options give no lora.rank. Add one.'
            )
        if not isinstance(found, str):
            return replace(sparse_tuning(architecture, found, stored_dtype()), tokens=source.tokens)
    if options.freeze:
        whole = unfrozen(architecture, options.freeze)
        return Tuning(stored_dtype(), tokens=source.tokens, whole=whole)
    if lora.rank:
        adapter, whole = _adapter(lora, source), find_modules(architecture, lora.modules_to_save or ())
        return Tuning(stored_dtype(), BITS[options.quantize], adapter, tokens=source.tokens, whole=whole)
    unused = [f"lora.{name}" for name in lora.model_dump(exclude_defaults=True)]
    for name in ["quantize"] * bool(options.quantize) + unused:
        raise UserError(f"{name} has no effect without LoRA. Add --lora.rank, such as 16.")
    return Tuning()


def _alpha(lora: LoraOptions) -> float:
    return lora.alpha or (8.0 if lora.rslora else 2.0 * (lora.rank or 0))


def _adapter(lora: LoraOptions, source: ModelSource) -> Lora:
    """Refuses what PEFT could not load, or no tied model could hold."""
    assert lora.rank
    architecture = source.architecture
    targets = find_targets(architecture, lora.targets or [ALL_LINEAR])
    is_shared = architecture.config.head_name == "embedding" and "embedding" in targets
    if lora.dora and (is_shared or any(map(is_parameter, targets))):
        raise UserError(
            "lora.dora does not apply to experts, routers or an embedding that the head is tied to. "
            "Leave it out, or leave those out of --lora.targets."
        )
    if source.tokens and TABLES.intersection(targets):
        raise UserError(
            "lora.targets: tokens are added, and a table cannot have both new rows and an adapter. Name the "
            "embedding and the head in --lora.modules-to-save instead, or pass --add-tokens none."
        )
    if lora.dropout and all(name in TABLES or is_parameter(name) for name in targets):
        raise UserError(
            "lora.dropout has no effect on experts, routers, the embedding or the head. Leave it out."
        )
    alpha = _alpha(lora) * (math.sqrt(lora.rank) if lora.rslora else 1)
    return Lora(lora.rank, alpha, targets, lora.dropout, bool(lora.dora))
