"""Find an objective by name. JAX is imported only with one, so `edtrainer data` stays quick."""

import functools
import importlib
import math
from typing import TYPE_CHECKING, get_args

from edtrainer.config.rows import DEFAULT_OBJECTIVES, RowShape, RowSpec
from edtrainer.io.errors import UserError
from edtrainer.io.user_code import file_version, load_reference

if TYPE_CHECKING:
    from edtrainer.config.tuning import PreferenceOptions
    from edtrainer.objectives.interface import Objective

OBJECTIVES = {
    "lm": "language_model:LanguageModel",
    "sft": "language_model:Supervised",
    "dpo": "dpo:DPO",
    "orpo": "orpo:ORPO",
}


def row_spec(name: str) -> RowSpec:
    """Say which rows that objective takes. `auto` takes any."""
    if name == "auto":
        return RowSpec()
    objective = find_objective(name)
    return RowSpec(objective.rows, tuple(objective.fields))


def objective_name(asked: str, shape: RowShape) -> str:
    """Settle `auto` by the shape that the rows turned out to have."""
    return DEFAULT_OBJECTIVES[shape] if asked == "auto" else asked


def find_objective(name: str, preference: "PreferenceOptions | None" = None) -> "Objective":
    """`name` is one of `OBJECTIVES`, or the user's own class as `file.py:name` or `module:name`."""
    objective = _class_of(name)()
    given = preference.model_dump(exclude_none=True) if preference else {}
    for option in given.keys() - objective.preference.keys():
        raise UserError(f"preference.{option} has no effect with the objective {name}. Leave it out.")
    objective.name, objective.preference = name, {**objective.preference, **given}
    return objective


def _class_of(name: str) -> "type[Objective]":
    if name in OBJECTIVES:
        module, _, own = OBJECTIVES[name].partition(":")
        return getattr(importlib.import_module(f"edtrainer.objectives.{module}"), own)
    if ":" not in name:
        raise UserError(
            f"objective: {name!r:.80} is not known. Give auto, {', '.join(OBJECTIVES)}, "
            "or your own as file.py:name."
        )
    return _users_class(name, file_version(name, f"objective {name}"))


# A job asks several times. Only an edit, which changes `version`, runs the user's file again.
@functools.lru_cache(1)
def _users_class(name: str, version: object) -> "type[Objective]":
    from edtrainer.config.tuning import PreferenceOptions
    from edtrainer.data.fields import check_fields
    from edtrainer.objectives.interface import Objective

    found = load_reference(name, place := f"objective {name}")
    if not (isinstance(found, type) and issubclass(found, Objective)) or found.__abstractmethods__:
        raise UserError(
            f"{place}: it must be a subclass of edtrainer.Objective, with a method loss(model, batch)."
        )
    if found.rows not in get_args(RowShape):
        raise UserError(
            f"{place}: its rows are {found.rows!r:.40}. Give one of {', '.join(get_args(RowShape))}."
        )
    if not (isinstance(rate := found.learning_rate, int | float) and 0 < rate < math.inf):
        raise UserError(f"{place}: its learning_rate is {rate!r:.40}. Give a number above 0.")
    check_fields(found.fields, place)
    for option in found.preference.keys() - PreferenceOptions.model_fields.keys():
        raise UserError(
            f"{place}: there is no option preference.{option}. Make it an attribute of the class."
        )
    return found
