"""Next-token prediction. Pretraining and SFT differ only in which tokens their rows make targets."""

from typing import ClassVar

from edtrainer.config.rows import RowShape
from edtrainer.engine.terms import LossFn, Outcome, WeightedSum
from edtrainer.models.decoder import Decoder
from edtrainer.objectives.interface import Objective
from edtrainer.objectives.policy import Batch, Policy

LOSS = "cross_entropy"


class LanguageModel(Objective):
    rows: ClassVar[RowShape] = "lm"
    recomputes_logits = False
    z_loss = 0.0  # An instance has the run's.

    def loss_fn(self, decoder: Decoder, training: bool = True) -> LossFn:
        """Held-out loss has no z-loss in it."""
        return Objective.loss_fn(self if training else type(self)(), decoder, training)

    def loss(self, model: Policy, batch: Batch) -> Outcome:
        weights = batch["weights"]
        totals = model.summed_loss_and_hits(weights, self.z_loss)
        loss, *metrics = (WeightedSum(total, weights.sum()) for total in totals)
        return Outcome({LOSS: loss}, metrics=dict(zip(("token_accuracy", "z_loss"), metrics, strict=False)))


class Supervised(LanguageModel):
    rows = "sft"
