"""Put a launch's arrays on the devices: from the model, from a fork's parent, or from the run's own copy."""

from functools import partial

from edtrainer.data.loader.client import Loader
from edtrainer.engine.state import TrainState
from edtrainer.hf.continued_adapter import ContinuedAdapter
from edtrainer.hf.weights.carried_mtp import WithMtp
from edtrainer.io.errors import UserError
from edtrainer.jobs.stages.fork import Parent
from edtrainer.jobs.train.image_features import with_image_features
from edtrainer.jobs.train.reference_pass import reference_table
from edtrainer.jobs.train.setup import Setup
from edtrainer.jobs.train.starting_point import Load, SavedStart
from edtrainer.models.decoder import Decoder
from edtrainer.models.weights import Params, random_params
from edtrainer.objectives.frozen import Frozen
from edtrainer.objectives.interface import Objective
from edtrainer.runs.folder import RunFolder
from edtrainer.runs.lifecycle import Run


def find_weights(setup: Setup, run: Run[RunFolder]) -> Load:
    """For a run with no checkpoint: check its starting weights now, and return what reads them."""
    earlier, folder = setup.history.earlier, run.folder
    if earlier and earlier.exported_step:
        raise UserError(
            f"out: {folder.path} was trained for {earlier.exported_step:,} steps, but its checkpoints "
            "are gone, so it cannot be continued. To go on from its weights, "
            f"pass --model {folder.adapter if earlier.adapter_only else folder.model} and a new --out."
        )
    if earlier:
        run.say("The run stopped before its first checkpoint, so it starts again from step 1.")
    decoder, seed = setup.placement.decoder, setup.options.seed
    if setup.options.init == "random":
        return partial(_random_start, decoder, seed)
    weights = setup.model.source.weights()
    if decoder.config.mtp:
        weights = weights.with_mtp() if isinstance(weights, ContinuedAdapter) else WithMtp(weights)
    return partial(weights.start, decoder.tuning, decoder.mesh, seed)


def _random_start(decoder: Decoder, seed: int) -> tuple[Params, Params]:
    """Only a tower's constants may be frozen."""
    params = random_params(decoder.config, decoder.mesh, seed)
    return {name: params[name] for name in decoder.trained}, {name: params[name] for name in decoder.frozen}


def copy_parent(setup: Setup, parent: Parent, run: Run[RunFolder], abstract: TrainState) -> None:
    """After this a fork resumes as any run does, and needs its parent no more."""
    decoder = setup.placement.decoder
    kept = decoder.frozen | decoder.trained if _keeps_start(setup.goal.objective) else decoder.frozen
    arrays = SavedStart(parent.folder, decoder, run.hosts).restore(kept)
    SavedStart(run.folder, decoder, run.hosts).save(arrays)
    del arrays  # The devices may not hold them beside the checkpoint.
    run.adopt(parent.checkpoint, abstract, setup.record.data_start)


def read_arrays(
    setup: Setup, run: Run[RunFolder], loader: Loader, load: Load | None
) -> tuple[Setup, Params, Frozen]:
    """Return the trained arrays, unless a checkpoint has them, and all that the step only reads.

    The set-up that comes first has the features of any images.
    """
    decoder = setup.placement.decoder
    objective, teacher = setup.goal
    start = SavedStart(run.folder, decoder, run.hosts)
    if load:
        trained, weights = load()
        start.save(weights | trained if _keeps_start(objective) else weights)
    else:
        trained, weights = {}, start.restore(decoder.frozen)
    frozen = Frozen(
        weights,
        start=start.restore(decoder.trained) if objective.needs_start else {},
        teacher=teacher.read(decoder.mesh) if teacher else {},
    )
    setup = with_image_features(setup, weights, run.hosts)
    if not objective.needs_reference:
        return setup, trained, frozen
    table = reference_table(
        setup, start, loader, lambda: weights | (trained or start.restore(decoder.trained))
    )
    return setup, trained, frozen._replace(reference=table)


def _keeps_start(objective: Objective) -> bool:
    return objective.needs_reference or objective.needs_start
