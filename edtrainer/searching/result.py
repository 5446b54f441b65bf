"""A search's trials, the rule that picks the winner, and the result."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from edtrainer.io.errors import RunFailed
from edtrainer.models.tuning.selection import Selection


@dataclass(frozen=True)
class Trial:
    selection: Selection
    trained_weights: int
    peak_bytes: int
    steps: int
    # The metric on held-out data; None if the training diverged.
    value: float | None


@dataclass(frozen=True)
class Rule:
    metric: str
    acceptable_diff: float

    def cost(self, value: float) -> float:
        return -value if self.metric == "accuracy" else value

    def best_first(self, trials: Iterable[Trial]) -> list[Trial]:
        """Without those that diverged."""
        sound = [trial for trial in trials if trial.value is not None]
        return sorted(sound, key=lambda trial: (self.cost(trial.value or 0), trial.peak_bytes))

    def winner(self, trials: Iterable[Trial]) -> Trial:
        """The least memory within `acceptable_diff` of the best. Pairwise, that is not transitive."""
        ranked = self.best_first(trials)
        if not ranked:
            raise RunFailed("Every trial of a round diverged. Lower the learning rate.")
        best = ranked[0].value or 0
        # Accuracies of 0.93 and 0.92 are 0.01 apart, whatever floating point says.
        near = [
            trial for trial in ranked if abs((trial.value or 0) - best) <= self.acceptable_diff * (1 + 1e-9)
        ]
        return min(near, key=lambda trial: trial.peak_bytes)


@dataclass(frozen=True)
class SearchResult:
    selection: Selection
    peak_bytes: int
    metric: str
    # On held-out data, after `steps` steps and before any.
    value: float
    untrained_value: float | None
    steps: int
    # In the order that they ran.
    trials: list[Trial]
    # The selection file and the page of all trials.
    out: Path | None
    report: Path | None
    # For a language model, the options of `train` that `peak_bytes` depends on.
    train_options: dict[str, int | str]

    def best_first(self) -> list[Trial]:
        """The longest trials first, and the best first among those of one length."""
        sign = -1 if self.metric == "accuracy" else 1
        return sorted(
            self.trials, key=lambda trial: (-trial.steps, trial.value is None, sign * (trial.value or 0))
        )

    def is_chosen(self, trial: Trial) -> bool:
        return (trial.selection, trial.steps) == (self.selection, self.steps)
