"""Add up an evaluation's batches."""

import operator
from collections.abc import Iterable
from itertools import chain, pairwise

import jax

from edtrainer.engine.reporter import Record, means
from edtrainer.engine.terms import Outcome


def mean_outcome(outcomes: Iterable[Outcome]) -> Record:
    """The loss and the counts over all batches, each token counted once. Sums are kept in float64."""
    total = Outcome({}, {})
    # Each outcome is fetched only once the next is queued on the devices.
    for index, (pending, _) in enumerate(pairwise(chain(outcomes, [None]))):
        outcome = jax.device_get(pending)
        outcome = jax.tree.map(lambda leaf: leaf.astype(float) if leaf.ndim else leaf.item(), outcome)
        total = jax.tree.map(operator.add, total, outcome) if index else outcome
    loss = sum(term.total / term.weight for term in total.losses.values() if term.weight)
    return {"loss": loss, **total.counts, **means(total)}
