"""Cross-entropy that never holds all the logits.

Each device moves its target tokens to the front and works through them a chunk at a time, so tokens that
are not targets cost no matmul with the head. The gradients are made while a chunk's logits are live:
three matmuls with the head, where recomputing the logits would take four, and two when the head
is frozen. The divergence from a teacher goes the same way, with one more matmul for its logits.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from edtrainer.kernels.divergence import Divergence
from edtrainer.kernels.matmul import cpu_matmul, cpu_operand, einsum
from edtrainer.kernels.softcap import capped, through_cap
from edtrainer.sharding.collectives import gather, scatter_sum
from edtrainer.sharding.mesh import REPLICAS, free_sizes, is_in_replica, platform_of
from edtrainer.sharding.rules import compute_spec, mesh_axes, on_each_device, weight_specs

# In float16, the heaviest token's gradients are made at this weight. At 1, unlikely tokens' would underflow.
_FLOAT16_WEIGHT = 128
# With no gradient to rewrite, a CPU loses little to a short chunk, and pads a few targets less.
_CPU_FORWARD_CHUNK = 128


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TrainedRows:
    """A frozen head in which a few tokens' rows train. Only they get a gradient, which saves a matmul."""

    # With `rows` already in their places.
    matrix: Float[Array, "vocab hidden"]
    rows: Float[Array, "tokens hidden"]
    tokens: tuple[int, ...] = field(metadata={"static": True})


Head = Float[Array, "vocab hidden"] | TrainedRows


def chunk_tokens(tokens: int, platform: str, remat: str | None = None) -> int:
    """Tokens per chunk. Each chunk also rewrites the head's gradient, which a fast chip hides only
    behind a large matmul. A step that recomputes nothing has memory to spare for a larger one."""
    return min(tokens, {"cpu": 256, "gpu": 2048 if remat == "none" else 1024}.get(platform, 1024))


def token_loss(
    hidden: Float[Array, "batch seq hidden"],
    head: Head,
    targets: Int[Array, "batch seq"],
    weights: Float[Array, "batch seq"],
    mesh: Mesh,
    chunk: int,
    softcap: float | None = None,
    train_head: bool = True,
    matmul_dtype: str | None = None,
    z_loss: float = 0.0,
) -> tuple[Float[Array, ""], ...]:
    """Cross-entropy summed over weighted tokens, and the weight of those whose target is the likeliest.

    The first is differentiable in `hidden`, and in `head` if it trains. With `z_loss`, it also holds
    z_loss x log(Z)^2 for each token, and a third sum says how much that is.
    """
    settings = _Settings(mesh, chunk, softcap, train_head, matmul_dtype, z_loss)
    return _summed(settings, hidden, head, targets, weights)


def token_losses(
    hidden: Float[Array, "batch seq hidden"],
    head: Head,
    targets: Int[Array, "batch seq"],
    mask: Float[Array, "batch seq"],
    mesh: Mesh,
    chunk: int,
    softcap: float | None = None,
    train_head: bool = True,
    matmul_dtype: str | None = None,
) -> Float[Array, "batch seq"]:
    """Each token's cross-entropy where `mask` is not 0, and 0 elsewhere.

    The tokens' weights are known only in the backward pass, which therefore makes the logits again.
    """
    return _each(_Settings(mesh, chunk, softcap, train_head, matmul_dtype), hidden, head, targets, mask != 0)


def token_divergence(
    hidden: Float[Array, "batch seq hidden"],
    head: Head,
    teacher: tuple[Float[Array, "batch seq their_hidden"], Float[Array, "their_vocab their_hidden"]],
    weights: Float[Array, "batch seq"],
    mesh: Mesh,
    chunk: int,
    softcap: float | None = None,
    train_head: bool = True,
    matmul_dtype: str | None = None,
    *,
    divergence: Divergence,
) -> tuple[Float[Array, ""], ...]:
    """As `token_loss`, where the targets are the distributions that a teacher's hidden states and head give.

    The rows that only one of the heads has are padding, and are left out.
    """
    settings = _Settings(mesh, chunk, softcap, train_head, matmul_dtype, divergence=divergence)
    theirs = teacher[1][: len(_matrix(head))]
    own = _matrix(head)[: len(theirs)]
    head = replace(head, matrix=own) if isinstance(head, TrainedRows) else own
    return _summed(settings, hidden, head, (teacher[0], theirs), weights)


def _matrix(head: Head) -> Array:
    return head.matrix if isinstance(head, TrainedRows) else head


class _Settings(NamedTuple):
    mesh: Mesh
    chunk: int
    softcap: float | None
    train_head: bool
    # Only a CPU heeds it, and only bfloat16: the head never takes 8-bit operands.
    matmul_dtype: str | None
    z_loss: float = 0.0
    # With this, `targets` are a teacher's hidden states and its head.
    divergence: Divergence | None = None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _summed(settings: _Settings, hidden: Array, head: Head, targets: Array, weights: Array) -> tuple:
    per_token = _sharded(settings, hidden, head, targets, weights, with_gradients=False)[0]
    return tuple(jnp.sum(each * weights) for each in per_token)


def _summed_forward(settings: _Settings, hidden: Array, head: Head, targets: Array, weights: Array) -> tuple:
    # The loss scale arrives only in the backward pass, after these gradients are made.
    unit = None
    if hidden.dtype == jnp.float16:
        unit = jnp.maximum(jnp.abs(weights).max(), 1e-30) / _FLOAT16_WEIGHT
    shares = weights if unit is None else weights / unit
    per_token, *gradients = _sharded(settings, hidden, head, targets, shares, with_gradients=True)
    return tuple(jnp.sum(each * weights) for each in per_token), (gradients, unit)


def _summed_backward(settings: _Settings, saved: tuple, scales: tuple) -> tuple:
    gradients, unit = saved
    scale = scales[0] if unit is None else scales[0] * unit
    return *jax.tree.map(lambda gradient: (gradient * scale).astype(gradient.dtype), gradients), None, None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _each(settings: _Settings, hidden: Array, head: Head, targets: Array, mask: Array) -> Array:
    return _sharded(settings, hidden, head, targets, mask, with_gradients=False)[0][0]


def _each_forward(settings: _Settings, *arrays: Array) -> tuple:
    return _each(settings, *arrays), arrays


def _each_backward(settings: _Settings, arrays: tuple, d_losses: Array) -> tuple:
    hidden, head, targets, mask = arrays
    weights = jnp.where(mask, d_losses, 0)
    return *_sharded(settings, hidden, head, targets, weights, with_gradients=True)[1:], None, None


_summed.defvjp(_summed_forward, _summed_backward)
_each.defvjp(_each_forward, _each_backward)


def _sharded(
    settings: _Settings, hidden: Array, head: Head, targets: Array, weights: Array, with_gradients: bool
) -> tuple:
    """The tokens' (losses, hits, any z-loss), and the weighted loss's gradients, or None for each."""
    token_spec = compute_spec(("batch", "seq"), weights.shape, free_sizes(settings.mesh))
    few = head if isinstance(head, TrainedRows) else None
    targets, *heads = (*targets, _matrix(head)) if settings.divergence else (targets, _matrix(head))
    head_specs = [weight_specs(("vocab", "hidden"), each.shape, settings.mesh) for each in heads]
    stored, used = head_specs[-1]
    token_axes, vocab_axes = mesh_axes(token_spec), mesh_axes(used)

    def whole(head: Array, specs: tuple) -> Array:
        narrowest = min(head.dtype, hidden.dtype, key=lambda dtype: dtype.itemsize)
        return gather(head.astype(narrowest), *specs).astype(hidden.dtype)

    def on_device(hidden: Array, heads: list[Array], targets: Array, weights: Array) -> tuple:
        states, ids, shares = (lax.collapse(each, 0, 2) for each in (hidden, targets, weights))
        per_token, d_hidden, d_head = _chunked(
            settings,
            states,
            [*map(whole, heads, head_specs)],
            ids,
            shares,
            token_axes,
            vocab_axes,
            with_gradients,
            few.tokens if few else (),
        )
        if d_hidden is not None:
            d_hidden = lax.psum(d_hidden, vocab_axes).reshape(hidden.shape)
        if d_head is not None and few:
            d_head = lax.psum(d_head, token_axes + vocab_axes).astype(few.rows.dtype)
        elif d_head is not None:
            # Added up in float32 on each device, then sent in the compute type, as other gradients are.
            # But not in float16, since no loss scale would bring this sum into its range.
            if token_axes and hidden.dtype != jnp.float16:
                d_head = d_head.astype(hidden.dtype)
            d_head = scatter_sum(d_head, stored, used, token_axes).astype(heads[-1].dtype)
        return tuple(each.reshape(weights.shape) for each in per_token), d_hidden, d_head

    given = token_spec, [specs[0] for specs in head_specs], token_spec, token_spec
    made = token_spec, token_spec, PartitionSpec() if few else stored
    *others, d_head = on_each_device(on_device, settings.mesh, given, made)(hidden, heads, targets, weights)
    if few and d_head is not None:
        d_head = replace(few, matrix=None, rows=d_head)  # type: ignore[arg-type]
    return *others, d_head


def _cross_entropy(
    logits: Float[Array, "tokens vocab_part"],
    target: Int[Array, " tokens"],
    vocab_axes: tuple[str, ...],
    z_loss: float,
    in_one_pass: bool,
) -> tuple[Array, ...]:
    """Return each token's loss, whether its target is the likeliest, any z-loss, and the gradient."""
    part = logits.shape[-1]
    ids = jnp.arange(part) + (lax.axis_index(vocab_axes) * part if vocab_axes else 0)
    is_target = ids == target[:, None]
    if in_one_pass:
        own_peak, total, chosen = _online_softmax(logits, is_target)
        total *= jnp.exp(own_peak - (peak := lax.pmax(own_peak, vocab_axes)))
    else:
        peak = lax.pmax(logits.max(-1), vocab_axes)
        total, chosen = jnp.exp(logits - peak[:, None]).sum(-1), jnp.where(is_target, logits, 0).sum(-1)
    shifted = logits - peak[:, None]
    total, chosen = lax.psum((total, chosen), vocab_axes)
    loss = jnp.log(total) - (chosen - peak)
    softmax = jnp.exp(shifted) / total[:, None]
    if not z_loss:
        return loss, chosen >= peak, softmax - is_target
    log_z = jnp.log(total) + peak
    penalty = z_loss * log_z**2
    return loss + penalty, chosen >= peak, penalty, softmax * (1 + 2 * z_loss * log_z[:, None]) - is_target


def _online_softmax(logits: Array, is_target: Array) -> tuple[Array, Array, Array]:
    """Each token's largest logit, its softmax's sum relative to that, and its target's logit, in one read."""

    def merged(one: tuple, other: tuple) -> tuple:
        peak = jnp.maximum(one[0], other[0])
        fade = jnp.exp(jnp.minimum(one[0], other[0]) - peak)
        total = jnp.where(one[0] >= other[0], one[1] + other[1] * fade, other[1] + one[1] * fade)
        return peak, total, one[2] + other[2]

    each = logits, jnp.ones_like(logits), jnp.where(is_target, logits, 0)
    return lax.reduce(each, (jnp.finfo(logits.dtype).min, *np.zeros(2, logits.dtype)), merged, (1,))


def _own_columns(
    values: Float[Array, "tokens vocab_part"], ids: tuple[int, ...], vocab_axes: tuple[str, ...]
) -> Float[Array, "tokens ids"]:
    """Return the columns of these ids, and 0 for those that another device has."""
    part = values.shape[-1]
    places = jnp.array(ids) - (lax.axis_index(vocab_axes) * part if vocab_axes else 0)
    return jnp.where((places >= 0) & (places < part), values[:, places], 0)


def _chunked(
    settings: _Settings,
    hidden: Float[Array, "tokens hidden"],
    heads: list[Float[Array, "vocab_part hidden"]],
    targets: Int[Array, " tokens"] | Float[Array, "tokens their_hidden"],
    weights: Float[Array, " tokens"],
    token_axes: tuple[str, ...],
    vocab_axes: tuple[str, ...],
    with_gradients: bool,
    trained_tokens: tuple[int, ...],
) -> tuple:
    """With `trained_tokens`, the head's gradient has only their rows."""
    tokens = len(hidden)
    on_cpu, on_gpu = (platform_of(settings.mesh) == each for each in ("cpu", "gpu"))
    chunk = min(settings.chunk, tokens)
    if on_cpu and not with_gradients:
        chunk = min(chunk, _CPU_FORWARD_CHUNK)
    order = jnp.argsort(weights == 0, stable=True)
    hidden, targets, weights = (
        jnp.pad(array[order], [(0, -tokens % chunk)] + [(0, 0)] * (array.ndim - 1))
        for array in (hidden, targets, weights)
    )
    multiply = cpu_matmul if on_cpu else einsum
    held = partial(cpu_operand, matmul_dtype=settings.matmul_dtype) if on_cpu else lambda array: array
    *their_head, head = map(held, heads)
    gradient_shape = len(trained_tokens) or len(head), head.shape[1]

    def one_chunk(index: Array, carry: tuple) -> tuple:
        per_token, d_hidden, d_head = carry
        part, target, weight = (
            lax.dynamic_slice_in_dim(array, index * chunk, chunk) for array in (hidden, targets, weights)
        )
        logits = capped(multiply("td,vd->tv", held(part), head), settings.softcap)
        if divergence := settings.divergence:
            theirs = capped(multiply("td,vd->tv", held(target), *their_head), divergence.teacher_softcap)
            loss, *others, d_logits = divergence.of(logits, theirs, vocab_axes)
        else:
            loss, *others, d_logits = _cross_entropy(logits, target, vocab_axes, settings.z_loss, on_gpu)
        found = jnp.where(weight != 0, loss, 0), *others
        write = partial(lax.dynamic_update_slice_in_dim, start_index=index * chunk, axis=0)
        per_token = jax.tree.map(write, per_token, found)
        if d_hidden is None:
            return per_token, None, None
        d_logits = through_cap(d_logits * weight[:, None], logits, settings.softcap).astype(part.dtype)
        # Made once. Otherwise the compiler works the exponentials into both matmuls, tile by tile.
        d_logits = lax.optimization_barrier(held(d_logits))
        d_part = multiply("tv,vd->td", d_logits, head).astype(part.dtype)
        d_hidden = lax.dynamic_update_slice_in_dim(d_hidden, d_part, index * chunk, 0)
        if d_head is None:
            return per_token, d_hidden, None
        if trained_tokens:
            d_logits = _own_columns(d_logits, trained_tokens, vocab_axes)
        if on_cpu:
            return per_token, d_hidden, d_head + multiply("dt,tv->dv", held(part.T), d_logits)
        return per_token, d_hidden, d_head + multiply("tv,td->vd", d_logits, part)

    # All devices make the same number of trips, since the trips hold collectives.
    chunks = lax.pmax(
        -(-jnp.count_nonzero(weights) // chunk), token_axes + ("dp", REPLICAS) * is_in_replica()
    )
    zeros = (
        tuple(
            jnp.zeros(len(hidden), kind) for kind in ("float32", bool, "float32")[: 2 + bool(settings.z_loss)]
        ),
        jnp.zeros_like(hidden) if with_gradients else None,
        jnp.zeros(gradient_shape[:: -1 if on_cpu else 1], jnp.float32)
        if with_gradients and settings.train_head
        else None,
    )
    with jax.named_scope("loss_chunks"):
        *per_token, d_head = lax.fori_loop(0, chunks, one_chunk, zeros)
    places = jnp.argsort(order)
    return *jax.tree.map(
        lambda array: array[places], per_token
    ), d_head.T if on_cpu and d_head is not None else d_head
