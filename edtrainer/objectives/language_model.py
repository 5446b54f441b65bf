"""Next-token prediction. Pretraining and SFT differ only in which tokens their rows make targets."""

from typing import ClassVar

from edtrainer.config.rows import RowShape
from edtrainer.engine.terms import Outcome, WeightedSum
from edtrainer.objectives.interface import Objective
from edtrainer.objectives.policy import Batch, Policy

LOSS = "cross_entropy"


class LanguageModel(Objective):
    rows: ClassVar[RowShape] = "lm"
    recomputes_logits = False

    def loss(self, model: Policy, batch: Batch) -> Outcome:
        weights = batch["weights"]
        loss, accuracy = (WeightedSum(total, weights.sum()) for total in model.summed_loss_and_hits(weights))
        return Outcome({LOSS: loss}, metrics={"token_accuracy": accuracy})


class Supervised(LanguageModel):
    rows = "sft"
