"""Decide whether a run trains the module for multi-token prediction, and how."""

from dataclasses import replace

from edtrainer.config.training import TrainOptions
from edtrainer.hf.source import ModelSource
from edtrainer.hf.weights.carried_mtp import find_mtp, require_mtp
from edtrainer.io.errors import UserError
from edtrainer.io.hub import is_hub_id
from edtrainer.jobs.stages.history import NO_HISTORY, RunHistory
from edtrainer.jobs.stages.site import Site
from edtrainer.models.families import Architecture
from edtrainer.models.families.mtp import MTP_FAMILIES, config_names_mtp, mtp_family, with_mtp
from edtrainer.models.mtp_config import DEFAULT_WEIGHT
from edtrainer.models.tuning.tuning import Tuning


def with_mtp_choice(
    options: TrainOptions, source: ModelSource, tuning: Tuning, site: Site, history: RunHistory = NO_HISTORY
) -> tuple[Architecture, Tuning]:
    """Return the model as the step runs it. `source` stays without the module, as all other jobs see it."""
    asked = options.mtp
    if not _trains_mtp(options, source, site, history):
        if asked.joint is not None:
            raise UserError(
                "mtp.joint has no effect, since no module for multi-token prediction trains. Leave it out; "
                "with --init random, --mtp.weight 0.3 adds one."
            )
        return source.architecture, tuning
    architecture = with_mtp(source.architecture)
    assert architecture.config.mtp
    joint = options.init == "random" if asked.joint is None else asked.joint
    mtp = replace(architecture.config.mtp, loss_weight=asked.weight or DEFAULT_WEIGHT, joint=joint)
    return replace(architecture, config=replace(architecture.config, mtp=mtp)), replace(tuning, mtp=True)


def _trains_mtp(options: TrainOptions, source: ModelSource, site: Site, history: RunHistory) -> bool:
    weight, family = options.mtp.weight, mtp_family(source.architecture)
    if weight and not family:
        raise UserError(
            f"mtp.weight: multi-token prediction is for language models of the types "
            f"{', '.join(MTP_FAMILIES)}, and {source.name} does not train as one. Leave it out."
        )
    if weight == 0 or not family:
        return False
    if history.past:
        return bool(weight or history.past.tuning.get("mtp"))
    if options.init == "random":
        if weight and not config_names_mtp(source.architecture):
            raise UserError(
                f"mtp.weight: the config.json of {source.name} does not set {family.setting}, so no server "
                "would look for the module. Set it to 1."
            )
        return bool(weight)
    if options.trainable and not weight:  # The search that fitted it to a memory limit had no module.
        return False
    if site.is_plan:
        return bool(weight) or _is_likely_there(source)
    if weight:
        require_mtp(with_mtp(source.architecture), source.carried())
    return bool(weight) or _is_there(source)


def _is_there(source: ModelSource) -> bool:
    carried = source.carried()
    return bool(carried) and not find_mtp(with_mtp(source.architecture), carried)[1]


def _is_likely_there(source: ModelSource) -> bool:
    """A plan downloads no weights, and may be made for a folder that has none."""
    if is_hub_id(source.plain_base.files):
        return config_names_mtp(source.architecture)
    try:
        return _is_there(source)
    except UserError:
        return False
