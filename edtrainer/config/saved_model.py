"""Options of the commands that use a model without training it."""

from collections.abc import Mapping
from typing import Any

from edtrainer.config.base import only_in
from edtrainer.config.load import ConfigFile, OptionsT, load_options, options_in
from edtrainer.config.training import TrainOptions
from edtrainer.io.terminal import warn


def load_beside_training(kind: type[OptionsT], config: ConfigFile, given: Mapping[str, Any]) -> OptionsT:
    """Load the options, perhaps from a run's config.yaml: what only training has is passed over."""
    options = load_options(kind, config, given, passed_over=only_in(TrainOptions, kind))
    in_file = options_in(config, TrainOptions)
    if in_file.get("out") and not given.get("model"):
        warn(
            f"the model is {in_file['model']}, which the run in {config} starts from. "
            f"For the trained one, pass --model {in_file['out']}."
        )
    return options
