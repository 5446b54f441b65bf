"""Optimizers from Optax, applied so that stacking layers does not change what they do."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from edtrainer.optimizers.rule import UpdateRule
from edtrainer.optimizers.schedules import learning_rate

Arrays = Any
# The size of a typical AdamW update. Muon's are scaled to it, so that one learning rate serves both.
_ADAM_RMS = 0.2


@dataclass(frozen=True)
class ParameterKind:
    """Stacking layers makes norms 2-D, so treatment goes by role, not rank."""

    role: str  # "matrix", "embedding", "norm" or "bias"
    # How many leading axes count tensors: layers, and then experts.
    stacked: int


class OwnRates(NamedTuple):
    """For some parameters, an array that broadcasts over the parameter. Where it is NaN, the rule applies."""

    lr: Mapping[str, np.ndarray] = {}
    decay: Mapping[str, np.ndarray] = {}


def build_optimizer(
    rule: UpdateRule, kinds: Mapping[str, ParameterKind], own: OwnRates | None = None
) -> optax.GradientTransformation:
    """Build the optimizer with its clipping, decay and schedule. `update` takes the steps taken as `step`."""
    directions = {name: _direction(rule, kind) for name, kind in kinds.items()}
    own = own or OwnRates()
    decays: dict[str, Any] = {
        name: rule.weight_decay * (kind.role in ("matrix", "embedding")) for name, kind in kinds.items()
    }
    decays |= {name: np.nan_to_num(values, nan=decays[name]) for name, values in own.decay.items()}
    peaks = {name: np.nan_to_num(values, nan=rule.lr) for name, values in own.lr.items()}
    clip = optax.clip_by_global_norm(rule.clip_norm) if rule.clip_norm else optax.identity()

    def init(params: Arrays) -> Arrays:
        return {name: directions[name].init(param) for name, param in params.items()}

    def update(
        gradients: Arrays, state: Arrays, params: Arrays = None, **extra: Any
    ) -> tuple[Arrays, Arrays]:
        gradients, _ = clip.update(gradients, optax.EmptyState())
        # The engine's step, not a count in the state, so that a skipped step does not shift the schedule.
        share = learning_rate(replace(rule, lr=1.0), extra["step"])
        updates, new_state = {}, {}
        for name, param in params.items():
            direction, new_state[name] = directions[name].update(gradients[name], state[name], param)
            decayed = direction + decays[name] * param if np.any(decays[name]) else direction
            updates[name] = -(peaks.get(name, rule.lr) * share) * decayed
        return updates, new_state

    return optax.GradientTransformationExtraArgs(init, update)


def _direction(rule: UpdateRule, kind: ParameterKind) -> optax.GradientTransformation:
    """Return one parameter's update, before decay and the learning rate."""
    given = rule.coefficients()
    match rule.name:
        case "adamw":
            return optax.scale_by_adam(**given)
        case "lion":
            return optax.scale_by_lion(**given)
        case "rmsprop":
            return optax.scale_by_rms(decay=given["b2"], eps=given["eps"], eps_in_sqrt=False)
        case "sgd":
            return optax.trace(given["b1"]) if given["b1"] else optax.identity()
        case "adafactor":
            # `optax.adafactor` fixes the floor. The identities keep its state's layout, which is stored.
            whole = optax.chain(
                optax.scale_by_factored_rms(epsilon=given["eps"]),
                optax.clip_by_block_rms(1.0),
                optax.identity(),
                optax.scale_by_param_block_rms(rule.min_scale or 1e-3),
                optax.identity(),
            )
        case "muon" if kind.role == "matrix":
            whole = optax.contrib.muon(-1.0, beta=given["b1"], eps=given["eps"], consistent_rms=_ADAM_RMS)
        case "muon":
            return optax.scale_by_adam(**given)
        case _:
            raise NotImplementedError(f"The optimizer {rule.name} has no update. Add its case here.")
    # These two look at a whole tensor at once, so they must see one layer at a time.
    for _ in range(kind.stacked):
        whole = optax.GradientTransformation(jax.vmap(whole.init), jax.vmap(whole.update))
    return whole
