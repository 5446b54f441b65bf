"""The part of a run that one launch takes: all that is left, or in a sweep its first share."""

import math
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from edtrainer.jobs.train.evaluation import has_evaluated
from edtrainer.jobs.train.setup import Setup
from edtrainer.runs.lifecycle import Run
from edtrainer.tracking.run import last_records


@dataclass(frozen=True)
class Leg:
    """A leg that ends early evaluates and saves, and exports nothing. The schedule stays the whole run's."""

    share: Fraction = Fraction(1)
    # A run that began with the same weights, whose baseline is this one's too.
    same_start: Path | None = None
    # Whether to say what the run is, or another has said much the same.
    describes: bool = True
    # If not, the launch only checks that the folder holds this run.
    trains: bool = True
    # Whether other legs will use the same loader.
    shares_loader: bool = False

    def last_step(self, setup: Setup) -> int:
        options, start, steps = setup.options, setup.record.start_step, setup.record.steps
        step = start + math.ceil(self.share * (steps - start))
        if options.eval_every and (options.checkpoint.best or options.early_stop.patience):
            step += -step % options.eval_every  # One more evaluation could change what these choose.
        return min(step, steps)

    def pauses(self, setup: Setup) -> bool:
        return self.last_step(setup) < setup.record.steps

    def is_done(self, setup: Setup, run: Run) -> bool:
        """Whether a run that has not finished has nothing to do in this leg. Only the leader calls it."""
        if not (self.trains and self.pauses(setup)):
            return not self.trains
        step = self.last_step(setup)
        if run.saved_step != step:
            return run.saved_step > step
        return has_evaluated(setup, step, last_records(run.folder.path))
