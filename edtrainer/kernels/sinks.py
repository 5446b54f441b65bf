"""Attention sinks: for each head, one more score in the softmax, with no value.

A flash kernel needs no change for them. Its output and its softmax's log-sum are corrected afterwards, and
from those two its usual backward pass gives the right gradients.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

PerHead = Float[Array, "*tokens_and_heads"]


def with_sinks(
    out: Float[Array, "*tokens_and_heads head_dim"], log_total: PerHead, sinks: PerHead | None
) -> tuple[Array, PerHead]:
    """Return the output and the log-sum that the softmax would have given with the sinks in it."""
    if sinks is None:
        return out, log_total
    widened = jnp.logaddexp(log_total, sinks)
    return (out * jnp.exp(log_total - widened)[..., None]).astype(out.dtype), widened


def sink_gradient(out: Array, d_out: Array, log_total: PerHead, sinks: PerHead | None) -> PerHead | None:
    """For each token and head, from what `with_sinks` returned."""
    if sinks is None:
        return None
    return -jnp.exp(sinks - log_total) * jnp.sum(out.astype(jnp.float32) * d_out, -1)


def for_each_token(sinks: Float[Array, " heads"] | None, query: Array) -> PerHead | None:
    return None if sinks is None else jnp.broadcast_to(sinks.astype(jnp.float32), query.shape[:-1])
