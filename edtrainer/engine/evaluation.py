"""Add up an evaluation's batches."""

import operator
from collections.abc import Iterable
from itertools import chain, pairwise

import jax
import numpy as np

from edtrainer.engine.reporter import Record, means
from edtrainer.engine.terms import Outcome


def summed_outcome(outcomes: Iterable[Outcome]) -> Outcome:
    """Add the outcomes up on the host, in float64."""
    total = Outcome({}, {})
    # Each outcome is fetched only once the next is queued on the devices.
    for index, (pending, _) in enumerate(pairwise(chain(outcomes, [None]))):
        outcome = jax.tree.map(np.asarray, jax.device_get(pending))
        outcome = jax.tree.map(lambda leaf: leaf.astype(float) if leaf.ndim else leaf.item(), outcome)
        total = jax.tree.map(operator.add, total, outcome) if index else outcome
    return total


def mean_outcome(outcomes: Iterable[Outcome]) -> Record:
    """The loss and the counts over all batches, each token counted once."""
    total = summed_outcome(outcomes)
    loss = sum(term.total / term.weight for term in total.losses.values() if term.weight)
    return {"loss": loss, **total.counts, **means(total)}
