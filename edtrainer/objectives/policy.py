"""The model in training, as an objective's loss sees it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Num

from edtrainer.engine.terms import Outcome, WeightedSum
from edtrainer.io.errors import UserError
from edtrainer.kernels import cross_entropy
from edtrainer.kernels.divergence import Divergence
from edtrainer.models.decoder import Decoder
from edtrainer.models.inputs import Images, Inputs
from edtrainer.models.layers.experts import CHOICES
from edtrainer.models.layers.norms import scaled
from edtrainer.models.weights import Params
from edtrainer.objectives.frozen import Frozen
from edtrainer.objectives.merged import Batch, Merge
from edtrainer.objectives.mtp import mtp_terms
from edtrainer.objectives.reference_table import content_keys
from edtrainer.objectives.teacher import Teacher
from edtrainer.sharding.mesh import platform_of

T = TypeVar("T")
PerToken = Float[Array, "batch seq"]
# In the order that each row holds them. A row has a place for as many as it has tokens, and most stay 0.
PerExample = Float[Array, "batch examples"]

_NOTHING_FROZEN = Frozen()


@dataclass(frozen=True)
class Policy:
    """The model applied to one micro-batch. Its layers run once, however much is asked."""

    decoder: Decoder
    params: Params
    batch: Batch
    _frozen: Frozen = _NOTHING_FROZEN
    _teacher: Teacher | None = None
    # In a training step, its key.
    _key: Array | None = None
    # Where the batch's shared prefixes are merged.
    _merge: Merge | None = None

    @cached_property
    def hidden(self) -> Float[Array, "batch seq hidden"]:
        """The final hidden states."""
        return self._spread(self._forward[0])

    def logits(self, hidden: Float[Array, "... hidden"]) -> Float[Array, "... vocab"]:
        """Float32 logits of some hidden states. Those of a whole batch may be more than a chip holds."""
        return self.decoder.logits(self.params, hidden)

    def summed_loss(self, weights: PerToken) -> Float[Array, ""]:
        """Cross-entropy summed over weighted tokens. `weights` must not depend on the model."""
        return self.summed_loss_and_hits(weights)[0]

    def summed_loss_and_hits(self, weights: PerToken, z_loss: float = 0.0) -> tuple[Float[Array, ""], ...]:
        """The same, the summed weight of the tokens whose target is the model's likeliest, and any z-loss."""
        return self._with_head(partial(cross_entropy.token_loss, z_loss=z_loss), weights)

    def token_losses(self, mask: PerToken, temperature: float = 1.0) -> PerToken:
        """Each token's cross-entropy where `mask` is not 0, and 0 elsewhere."""
        return self._with_head(cross_entropy.token_losses, mask, temperature=temperature)

    def log_probs(self) -> PerExample:
        """Each example's log-probability of its targets."""
        return -self.by_example(self.token_losses(self.batch["weights"]) * self.batch["weights"])

    def reference_log_probs(self) -> PerExample:
        """The same under the model that the run started from, for an objective that `needs_reference`."""
        if self._frozen.reference is None:
            raise UserError(
                "objective: its loss calls reference_log_probs, but no reference pass was made. "
                "Set needs_reference = True in its class."
            )
        known = self._frozen.reference.look_up(example_keys(self.batch))
        return jnp.where(self.by_example(self.batch["weights"]) > 0, known, 0)

    @cached_property
    def teacher(self) -> "Policy":
        """The teacher applied to the same micro-batch, for an objective that `needs_teacher`."""
        if self._teacher is None:
            raise UserError("objective: its loss uses a teacher. Set needs_teacher = True in its class.")
        return Policy(
            self._teacher.beside(self.decoder), self._frozen.teacher, self.batch, _merge=self._merge
        )

    @cached_property
    def start(self) -> "Policy":
        """The starting model applied to the same micro-batch, for an objective that `needs_start`."""
        if self.decoder.trained.keys() - self._frozen.start.keys():
            raise UserError(
                "objective: its loss uses the starting model. Set needs_start = True in its class."
            )
        params = self.params | self._frozen.start
        return Policy(
            replace(self.decoder, remat="full"), params, self.batch, self._frozen, _merge=self._merge
        )

    def summed_divergence(
        self, weights: PerToken, beta: float = 0.0, temperature: float = 1.0
    ) -> tuple[Float[Array, ""], ...]:
        """The divergence from the teacher summed over weighted tokens, and the weight of those where both
        find the same token likeliest. `beta` is 0 for the forward KL, 1 for the reverse, and else JSD's."""
        teacher = self.teacher
        divergence = Divergence(beta, temperature, teacher.decoder.config.logit_softcap)
        targets = teacher.hidden, teacher.decoder.head_matrix(teacher.params)
        return self._with_head(
            partial(cross_entropy.token_divergence, divergence=divergence), weights, targets
        )

    def scores(self) -> PerExample:
        """Each example's score, for an objective that `needs_score_head`."""
        if not self.decoder.config.score:
            raise UserError("objective: its loss calls scores. Set needs_score_head = True in its class.")
        tokens, segments = self.batch["tokens"], self.batch["segments"]
        return self.by_example(self.decoder.scores(self.params, self.hidden, tokens, segments))

    def surveyed(self, name: str) -> Float[Array, ""]:
        """The mean over the whole batch of a term of the objective's `survey`; 0 if it has no weight."""
        if name not in self._frozen.surveyed:
            raise UserError(f"objective: its loss asks for `{name}`, which its survey does not return.")
        return self._frozen.surveyed[name]

    def field(self, name: str) -> PerExample:
        """Each example's value of a field that is not per token."""
        return self.by_example(jnp.where(self.batch["positions"] == 0, self.batch[name], 0))

    def by_example(self, values: Num[Array, "batch seq"]) -> PerExample:
        """Sum over each example's tokens."""
        return by_example(values, self.batch["segments"])

    def terms(self, training: bool) -> Outcome:
        """Return what every outcome gains: token counts, and the terms of an MoE and of an MTP module."""
        counts = {
            "tokens": jnp.count_nonzero(self.batch["segments"]),
            "label_tokens": jnp.count_nonzero(self.batch["weights"]),
        }
        if self._merge and training and self._merge.stands_for(self.batch):
            counts["computed_tokens"] = jnp.count_nonzero(self._merge.trees.segments)
        outcome = Outcome({}, counts).joined(self._expert_terms(self._forward[1], training))
        if not self.decoder.config.mtp:
            return outcome
        drafted, metrics = self.decoder.draft(self.params, self._inputs, self._forward[0])
        states, experts = (self._spread(drafted), self.hidden), self._expert_terms(metrics, training)
        return outcome.joined(mtp_terms(self.decoder, self.params, self.batch, *states, experts, training))

    def _expert_terms(self, metrics: dict[str, WeightedSum], training: bool) -> Outcome:
        metrics = dict(metrics)
        choices = metrics.pop(CHOICES, None)
        experts = self.decoder.config.experts
        if not (experts and training):
            return Outcome({}, {}, metrics)
        total, weight = metrics["balance"]
        losses = {"balance": WeightedSum(experts.balance_weight * total, weight)}
        return Outcome(losses, {CHOICES: choices.total} if choices else {}, metrics)

    @cached_property
    def _forward(self) -> tuple[Array, dict[str, WeightedSum]]:
        """Where the batch is merged, these are its trees' states."""
        return self.decoder.forward(self.params, self._inputs)

    @cached_property
    def _used_merge(self) -> Merge | None:
        return self._merge if self._merge and self._merge.stands_for(self.batch) else None

    def _spread(self, states: Array) -> Array:
        return self._used_merge.spread(states, self.decoder.mesh) if self._used_merge else states

    @cached_property
    def _inputs(self) -> Inputs:
        batch, images = self.batch, Images.of(self.batch)
        if self._used_merge:
            return self._used_merge.inputs(batch["segments"], images)
        lora = self.decoder.tuning.lora
        seeds = None
        if lora and lora.dropout and self._key is not None:
            # From the example's content, so that they do not depend on its row or its micro-batch.
            own = jnp.take_along_axis(example_keys(batch)[0], jnp.maximum(batch["segments"] - 1, 0), 1)
            seeds = (own + content_keys(batch)[1]) ^ jax.random.bits(self._key, dtype=jnp.uint32)
        return Inputs(batch["tokens"], batch["segments"], batch["positions"], seeds, images=images)

    def _with_head(
        self, kernel: Callable[..., T], weights: PerToken, targets: Any = None, temperature: float = 1.0
    ) -> T:
        if self.decoder.config.score:
            raise UserError(
                "objective: its loss asks for logits, and with needs_score_head the model has none."
            )
        decoder = self.decoder
        targets = targets or self.batch["targets"]
        chunk = cross_entropy.chunk_tokens(weights.size, platform_of(decoder.mesh), decoder.remat)
        hidden = self.hidden
        softcap = decoder.config.logit_softcap
        if temperature != 1:  # This divides the capped logits.
            hidden = scaled(hidden, 1 / temperature)
            softcap = softcap and softcap / temperature
        settings = softcap, decoder.trains_head, decoder.kernels.matmul_dtype
        return kernel(
            hidden, decoder.loss_head(self.params), targets, weights, decoder.mesh, chunk, *settings
        )


def by_example(values: Num[Array, "batch seq"], segments: Array) -> Num[Array, "batch examples"]:
    return jax.vmap(partial(jax.ops.segment_sum, num_segments=segments.shape[1] + 1))(values, segments)[:, 1:]


def example_keys(batch: Batch) -> tuple[Array, Array]:
    """64 bits for each example that depend on its tokens and targets, and not on where it was packed."""
    high, low = (by_example(half, batch["segments"]) for half in content_keys(batch))
    return high, low
