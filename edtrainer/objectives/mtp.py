"""The loss of the module for multi-token prediction, which every objective gains where that trains."""

from jax import lax

from edtrainer.engine.terms import Outcome, WeightedSum
from edtrainer.kernels.cross_entropy import chunk_tokens, token_divergence, token_loss
from edtrainer.kernels.divergence import Divergence
from edtrainer.models.decoder import Decoder
from edtrainer.models.inputs import follows
from edtrainer.models.layers.linear import Hidden
from edtrainer.models.mtp_config import MTP
from edtrainer.models.weights import Params
from edtrainer.objectives.merged import Batch
from edtrainer.sharding.mesh import platform_of


def mtp_terms(
    decoder: Decoder,
    params: Params,
    batch: Batch,
    drafted: Hidden,
    hidden: Hidden,
    experts: Outcome,
    training: bool,
) -> Outcome:
    """`drafted` are the module's final states, `hidden` the model's, and `experts` its experts' terms."""
    mtp = decoder.config.mtp
    assert mtp
    weights = batch["weights"] * follows(batch["segments"])
    matmul_dtype = decoder.kernels.matmul_dtype
    how = weights, decoder.mesh, chunk_tokens(weights.size, platform_of(decoder.mesh), decoder.remat), None
    if mtp.joint:
        head = decoder.loss_head(params)
        total, hits = token_loss(drafted, head, batch["targets"], *how, decoder.trains_head, matmul_dtype)
    else:
        hidden, matrix = lax.stop_gradient((hidden, decoder.head_matrix(params)))
        forward_kl = Divergence(0.0, 1.0, None)
        total, hits = token_divergence(
            drafted, matrix, (hidden, matrix), *how, False, matmul_dtype, divergence=forward_kl
        )
    count = weights.sum()
    loss = WeightedSum(total, count)
    metrics = {"loss": loss, "accuracy" if mtp.joint else "agreement": WeightedSum(hits, count)}
    losses = {"loss": loss, **experts.losses} if training else {}
    return Outcome(
        {MTP + name: _only_gradient(term, mtp.loss_weight) for name, term in losses.items()},
        {MTP + name: each for name, each in experts.counts.items()},
        {MTP + name: each for name, each in metrics.items()},
    )


def _only_gradient(term: WeightedSum, scale: float) -> WeightedSum:
    """Its value is 0, so the logged loss stays the model's own, as in a run with no module."""
    return WeightedSum(scale * (term.total - lax.stop_gradient(term.total)), term.weight)
