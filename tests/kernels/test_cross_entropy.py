import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from edtrainer.kernels import cross_entropy
from edtrainer.kernels.cross_entropy import token_losses
from edtrainer.kernels.reference import reference_token_losses
from tests.helpers import mesh_of


def inputs(seed, share, vocab=50, length=18):
    random = np.random.default_rng(seed)
    weights = (random.random((4, length)) < share) * random.choice([0.5, 1, 2], (4, length))
    return (
        random.normal(size=(4, length, 16)).astype(np.float32),
        random.normal(size=(vocab, 16)).astype(np.float32),
        random.integers(0, vocab, (4, length), dtype=np.int32),
        weights.astype(np.float32),
    )


def token_loss(*arguments):
    return cross_entropy.token_loss(*arguments)[0]


def with_gradients(loss, *static):
    return jax.jit(jax.value_and_grad(lambda *arrays: 0.3 * loss(*arrays, *static), argnums=(0, 1)))


def assert_same(got, expected):
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(one, other, atol=3e-5, rtol=3e-5)


def plain_loss(hidden, head, targets, weights, softcap=None):
    return jnp.sum(reference_token_losses(hidden, head, targets, softcap) * weights)


@pytest.mark.parametrize(
    ("sizes", "vocab", "softcap"),
    [
        ({}, 50, None),
        ({"fsdp": 2, "sp": 2, "tp": 2}, 50, 3.0),
        ({"dp": 2, "ep": 2, "tp": 2}, 51, None),
        ({"fsdp": 2, "sp": 4}, 50, None),
    ],
    ids=[
        "one device",
        "vocabulary divided",
        "vocabulary that does not divide",
        "length that does not divide",
    ],
)
def test_loss_and_gradients_match_the_reference(sizes, vocab, softcap):
    fast, plain = (
        with_gradients(token_loss, mesh_of(**sizes), 7, softcap),
        with_gradients(plain_loss, softcap),
    )
    for seed, share in enumerate([0.0, 0.03, 0.4, 1.0]):
        case = inputs(seed, share, vocab)
        assert_same(fast(*case), plain(*case))


@pytest.mark.parametrize(("sizes", "softcap"), [({}, None), ({"fsdp": 2, "sp": 2, "tp": 2}, 3.0)])
def test_each_tokens_loss_matches_the_reference_under_any_cotangent(sizes, softcap):
    def fast(hidden, head, targets, mask):
        return token_losses(hidden, head, targets, mask, mesh_of(**sizes), 7, softcap)

    def plain(hidden, head, targets, mask):
        return reference_token_losses(hidden, head, targets, softcap) * (mask != 0)

    def pulled(losses_of, hidden, head, targets, mask, cotangent):
        losses, pull = jax.vjp(lambda *both: losses_of(*both, targets, mask), hidden, head)
        return losses, pull(cotangent)

    pulled = jax.jit(pulled, static_argnums=0)
    for seed, share in enumerate([0.0, 0.4, 1.0]):
        case = *inputs(seed, share), np.random.default_rng(seed).integers(-2, 3, (4, 18)).astype(np.float32)
        assert_same(pulled(fast, *case), pulled(plain, *case))


def test_hits_are_the_weight_of_the_targets_that_argmax_picks():
    hidden, head, targets, weights = inputs(0, 0.7)
    likeliest = (hidden @ head.T).argmax(-1)
    targets[:, ::3] = likeliest[:, ::3]

    def loss(hidden):
        return cross_entropy.token_loss(hidden, head, targets, weights, mesh_of(fsdp=2, tp=2), 7, 30.0)

    in_training = jax.jit(jax.grad(loss, has_aux=True))(hidden)[1]
    assert in_training == jax.jit(loss)(hidden)[1] == weights[targets == likeliest].sum() > 0


def summed_afterwards(*arguments):
    return jnp.sum(token_losses(*arguments) * arguments[3])


@pytest.mark.parametrize("loss", [token_loss, summed_afterwards])
def test_a_frozen_head_may_be_narrower_and_leaves_the_other_gradient_alone(loss):
    hidden, head, *rest = inputs(0, 0.5)
    head = head.astype(jnp.bfloat16)
    got, (d_hidden, _) = with_gradients(loss, mesh_of(fsdp=2), 7, None, False)(hidden, head, *rest)
    assert_same((got, d_hidden), jax.tree.leaves(with_gradients(plain_loss)(hidden, head, *rest))[:2])


@pytest.mark.parametrize(
    ("loss", "train_head", "products"),
    [
        (token_loss, True, 3),
        (token_loss, False, 2),
        (summed_afterwards, True, 4),
        (summed_afterwards, False, 3),
    ],
)
def test_few_products_and_never_all_the_logits(loss, train_head, products):
    case = inputs(0, 1.0, vocab=4000, length=512)
    lowered = with_gradients(loss, mesh_of(), 64, None, train_head).lower(*case)
    assert len(re.findall("stablehlo.dot_general", lowered.as_text())) == products
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 4 * 512 * 4000 * 4 / 4


@pytest.mark.parametrize("loss", [token_loss, summed_afterwards])
@pytest.mark.parametrize("sizes", [{}, {"fsdp": 2, "sp": 2, "tp": 2}])
def test_a_few_trained_rows_get_their_gradient_with_none_made_for_the_rest(loss, sizes):
    hidden, head, targets, weights = inputs(0, 0.6)
    tokens = 0, 24, 25, 49
    targets[:, ::4] = 25

    def fast(hidden, rows):
        few = cross_entropy.TrainedRows(head, rows, tokens)
        return 0.3 * loss(hidden, few, targets, weights, mesh_of(**sizes), 7, 3.0)

    lowered = jax.jit(jax.value_and_grad(fast, (0, 1))).lower(hidden, head[tokens, :])
    value, (d_hidden, d_head) = with_gradients(plain_loss, 3.0)(hidden, head, targets, weights)
    assert_same(lowered.compile()(hidden, head[tokens, :]), (value, (d_hidden, d_head[tokens, :])))
    assert not re.search(r"dot_general.*-> tensor<16x(50|25)x", lowered.as_text())


def test_tokens_that_are_not_targets_never_meet_the_head():
    hidden, head, targets, weights = inputs(0, 0.0)
    weights[1, :14] = 1
    # Any product with these would show in the head's gradient.
    hidden[weights == 0] = np.nan
    loss, (_, d_head) = with_gradients(token_loss, mesh_of(), 7)(hidden, head, targets, weights)
    assert np.isfinite(loss) and np.isfinite(d_head).all()


def test_z_loss_and_its_gradients_match_the_formula():
    def ours(*arrays):
        total, _, penalty = cross_entropy.token_loss(*arrays, mesh_of(fsdp=2, tp=2), 7, 3.0, z_loss=0.1)
        return total, penalty

    def formula(hidden, head, targets, weights):
        penalty = jnp.sum(0.1 * jax.nn.logsumexp(3 * jnp.tanh(hidden @ head.T / 3), -1) ** 2 * weights)
        return plain_loss(hidden, head, targets, weights, 3.0) + penalty, penalty

    got, expected = (
        jax.jit(jax.value_and_grad(f, (0, 1), has_aux=True))(*inputs(0, 0.6)) for f in (ours, formula)
    )
    assert_same(got, expected)


@pytest.mark.parametrize("sizes", [{}, {"fsdp": 2, "tp": 2}])
def test_a_gpus_single_pass_over_the_logits_matches_the_reference(monkeypatch, sizes):
    monkeypatch.setattr(cross_entropy, "platform_of", lambda _: "gpu")
    fast, plain = with_gradients(token_loss, mesh_of(**sizes), 7), with_gradients(plain_loss)
    for seed in range(3):
        hidden, *rest = inputs(seed, 0.7)
        assert_same(fast(hidden, *rest), plain(hidden, *rest))
    # Logits of some hundreds would overflow any sum that is not relative to the largest.
    np.testing.assert_allclose(fast(50 * hidden, *rest)[0], plain(50 * hidden, *rest)[0], rtol=1e-5)
    assert np.isnan(fast(hidden * np.nan, *rest)[0])
