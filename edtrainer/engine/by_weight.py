"""Update one weight at a time, for optimizers whose state is a dict with the parameters' keys."""

from functools import partial
from typing import Any

import optax
from jax import Array, lax

from edtrainer.engine.state import TrainState
from edtrainer.engine.terms import PyTree


def update_weight(
    optimizer: optax.GradientTransformation,
    name: str,
    gradient: Array,
    weight: Array,
    moments: PyTree,
    **extra: Any,
) -> tuple[Array, PyTree]:
    """Return one weight and its moments after the update. `extra` has the whole gradient's `norm`."""
    updates, new = optimizer.update({name: gradient}, {name: moments}, {name: weight}, **extra)
    return optax.apply_updates(weight, updates[name]), new[name]


def update_by_weight(
    optimizer: optax.GradientTransformation,
    gradients: dict[str, Array],
    norm: Array,
    is_finite: Array,
    state: TrainState,
) -> TrainState:
    """Give each weight a branch of its own, so that the updates take turns with one scratch memory."""
    params, moments = dict(state.params), dict(state.optimizer)
    for name in params:
        update = partial(update_weight, optimizer, name, gradients[name], step=state.step, norm=norm)
        params[name], moments[name] = lax.cond(
            is_finite, update, lambda *same: same, params[name], moments[name]
        )
    return state._replace(params=params, optimizer=moments)
